"""What a submitter asks for."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from gpuq.records.base import Record
from gpuq.units import MAX_MIB, MAX_SECONDS

Size = Annotated[int, Field(gt=0, le=MAX_MIB)]
Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS)]


class Resources(Record):
    """The part of a request that placement reads, and that every user may see."""

    gpus: Annotated[int, Field(ge=0)] = 1
    mem_mib: Size | None = None  # on each GPU; with neither this nor auto_mem, whole GPUs
    auto_mem: bool = False
    ram_mib: Size | None = None
    time_s: Seconds | None = None
    gpu_type: Annotated[str, Field(max_length=96)] | None = None  # part of the card's name, in any case
    gpu_ids: Annotated[tuple[int, ...], Field(max_length=64)] | None = None  # choose among these only
    host: Annotated[str, Field(max_length=63)] | None = None  # another host's name, or "any"


class Command(Record):
    """What to run and how. Only its owner and administrators see it."""

    argv: Annotated[tuple[str, ...], Field(min_length=1)]
    folder: str
    umask: Annotated[int, Field(ge=0, le=0o777)]
    limits: dict[int, tuple[int, int]] = Field(default_factory=dict, max_length=32)  # RLIMIT_*: soft, hard
    log_folder: str
    output: str | None = None  # --output, in place of a file in log_folder
    # No worker runs these: the client starts the command in its own terminal, or is itself the job.
    attached: Literal["terminal", "process"] | None = None


class Grid(Record):
    """The members of a sweep: each command, with every combination of the parameters' values."""

    parameters: dict[str, tuple[str, ...]] = Field(default_factory=dict, max_length=32)
    commands: tuple[tuple[str, ...], ...] = ()  # from --file, in place of the one command
    only: tuple[int, ...] | None = None  # the combinations left in by `rerun --failed`

    @property
    def size(self) -> int:
        if self.only is not None:
            return len(self.only)
        return max(1, len(self.commands)) * math.prod(map(len, self.parameters.values()))

    def combination(self, position: int) -> int:
        return position if self.only is None else self.only[position]

    def values_at(self, position: int) -> dict[str, str]:
        """The last parameter changes fastest, like the innermost of nested loops."""
        rest, values = self.combination(position), {}
        for name, choices in reversed(self.parameters.items()):
            rest, choice = divmod(rest, len(choices))
            values[name] = choices[choice]
        return values

    def argv_at(self, position: int, argv: tuple[str, ...]) -> tuple[str, ...]:
        if self.commands:
            each = math.prod(map(len, self.parameters.values()))
            argv = self.commands[self.combination(position) // each % len(self.commands)]
        values = self.values_at(position)
        return tuple(self.fill(word, values) for word in argv)

    @staticmethod
    def fill(text: str, values: Mapping[str, str]) -> str:
        """One pass, so a value is never read as a placeholder. Braces that name no parameter stay."""
        return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), text)


class Account(Record):
    """Who a job runs as, by the kernel's word."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
