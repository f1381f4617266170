"""Reads config.toml."""

import difflib
import json
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gpuq.errors import Refused
from gpuq.models.settings import Quota, Section, Settings


def read_settings(path: Path) -> Settings:
    return settings_from(read_table(path), path)


def read_table(path: Path) -> dict[str, Any]:
    """Returns the values as they were typed, not yet validated."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise Refused(f"{path} cannot be read ({error.strerror}): check its owner and mode.") from None
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path} is not TOML in UTF-8 ({error}): correct it and save it again.") from None


def settings_from(table: dict[str, Any], path: Path) -> Settings:
    try:
        return Settings.model_validate(table)
    except ValidationError as error:
        first = error.errors()[0]
        place = [str(part) for part in first["loc"]]
        key = ".".join(place)
        if first["type"] == "extra_forbidden":
            raise Refused(f"{path}: there is no key {key}; the nearest is {_nearest(place)}.") from None
        if first["type"] in ("model_type", "dict_type"):
            raise Refused(f"{path}: {key} must be a table: {_how_to_write(place, first['input'])}.") from None
        problem = first["msg"].removeprefix("Value error, ").removesuffix(".")
        raise Refused(f"{path}: {key}: {problem[0].lower()}{problem[1:]}.") from None


def _how_to_write(place: Sequence[str], value: object) -> str:
    if len(place) == 1:
        return f"write `[{place[0]}]`, with its keys on the lines below"
    name, line = "NAME", f"gpus = {value if type(value) is int else 2}"
    if len(place) > 2 and place[2] in _keys(Quota):  # the heading lacks a name
        line = f"{place[2]} = {json.dumps(value, default=str)}"
    elif len(place) > 2:
        name = toml_key(place[2])
    return f"write `[{place[0]}.{place[1]}.{name}]`, with `{line}` on the line below"


def toml_key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)


def _keys(section: type[Section]) -> list[str]:
    return [field.alias or name for name, field in section.model_fields.items()]


def _nearest(place: Sequence[str]) -> str:
    """Looks in every section, since a right key under a wrong heading is a common mistake."""
    if len(place) > 2:
        full_names = {key: ".".join([*place[:-1], key]) for key in _keys(Quota)}
    else:
        full_names = {}
        for name, section in Settings():
            full_names |= {name: f"[{name}]"} | {key: f"{name}.{key}" for key in _keys(type(section))}
    return full_names[difflib.get_close_matches(place[-1].lower(), full_names, n=1, cutoff=0)[0]]
