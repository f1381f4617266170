"""The base of every record, and its one encoding."""

import json
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from gpuq.text import printable

# Of job records, attempt files and the protocol. A new field with a default keeps the version.
FORMAT = 1


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    place = printable(".".join(map(str, first["loc"]))[:100]) or "request"
    if first["type"] == "extra_forbidden":
        return f"This daemon knows no {place}: run `gpuq daemon restart` after an upgrade."
    if first["type"] == "string_unicode":
        return f"The {place} is not UTF-8 text: type it again, or check the terminal's encoding."
    return f"The {place} is not valid: {first['msg'].lower()}."


class Record(BaseModel):
    # A command pays only for the schemas that it uses.
    # An alias is the name under which format 1 stores a field.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def but(self, **changes: Any) -> Self:
        """A copy with these changes, checked like a new record. scripts/mypy_records.py gives mypy their types."""
        return self.model_validate(self.__dict__ | changes, by_name=True)

    def encode(self, *, defaults: bool = True) -> bytes:
        # pydantic's own writer and parser are twice as fast, but only the json module carries arguments and paths
        # that are not UTF-8. The writer refuses those in a value, and puts U+FFFD for them in a key.
        with suppress(ValueError):
            text = self.model_dump_json(exclude_none=True, exclude_defaults=not defaults, ensure_ascii=True)
            if "\\ufffd" not in text:
                return text.encode()
        fields = self.model_dump(exclude_none=True, exclude_defaults=not defaults)
        return json.dumps(fields, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes | str, *, strict: bool = False) -> Self:
        """A later gpuq may have added fields. They are dropped from what it stored or answered, but a request is
        read strictly, since leaving out a part would do something else than was asked."""
        if not strict:
            with suppress(ValueError):
                return cls.model_validate_json(data, extra="ignore")
        return cls.model_validate(json.loads(data), extra="forbid" if strict else "ignore")
