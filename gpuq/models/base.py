"""The base of every record, and its one encoding."""

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from gpuq.text import printable

# Of stored records, attempt files and the protocol. A new field with a default keeps the version.
FORMAT = 1


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    place = printable(".".join(map(str, first["loc"]))[:100]) or "request"
    if first["type"] == "string_unicode":
        return f"The {place} is not UTF-8 text: type it again, or check the terminal's encoding."
    return f"The {place} is not valid: {first['msg'].lower()}."


class Record(BaseModel):
    # A command pays only for the schemas that it uses.
    # An alias is the name under which format 1 stores a field.
    model_config = ConfigDict(
        frozen=True, defer_build=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    # The json module, unlike pydantic's own writer, carries arguments and paths that are not UTF-8.
    def encode(self) -> bytes:
        return json.dumps(self.model_dump(exclude_none=True), separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes | str) -> Self:
        return cls.model_validate(json.loads(data))
