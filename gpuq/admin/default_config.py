"""config.toml as an install first writes it: every key, commented out, so that upgrades can improve defaults."""

import json
import textwrap
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from gpuq.config import toml_key
from gpuq.models.settings import Settings
from gpuq.units import format_duration, format_size

_HEAD = """\
# gpuq's settings. Each key is shown with its default: remove the # before one to change it.
# The daemon reads this file again when it changes. After a mistake it keeps the earlier settings, and
# `gpuq status` and `gpuq doctor` say what is wrong.
"""


def default_config() -> str:
    lines = [_HEAD]
    for name, section in Settings():
        if name == "hosts":  # a lab with one machine need not know of it
            continue
        lines.append(f"[{name}]")
        for attribute, field in type(section).model_fields.items():
            lines += _describe(name, attribute, field, getattr(section, attribute))
    return "\n".join(lines)


def as_written(attribute: str, value: object) -> object:
    """A setting's value with its unit, as people type it."""
    if isinstance(value, int | float) and attribute.endswith("_s"):
        return format_duration(value) if value >= 1 else f"{value}s"
    return format_size(value) if isinstance(value, int) and attribute.endswith("_mib") else value


def _describe(section: str, attribute: str, field: FieldInfo, default: object) -> Iterator[str]:
    description, value = field.description or "", as_written(attribute, default)
    if default in (None, {}, ()) and field.examples:
        description, value = f"{description} Not set by default; this is an example.", field.examples[0]
    yield from (f"## {line}" for line in textwrap.wrap(description, 100, break_on_hyphens=False))
    if isinstance(value, dict):
        for name, table in value.items():
            yield f"# [{section}.{attribute}.{toml_key(name)}]"
            yield from (f"# {key} = {json.dumps(each)}" for key, each in table.items())
    elif value is not None:
        yield f"# {field.alias or attribute} = {json.dumps(value)}"
    yield ""
