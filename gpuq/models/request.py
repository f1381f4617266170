"""The parts of a submitted job: its resources, its command, a sweep's grid and its account."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from gpuq.models.base import Record
from gpuq.models.signals import EarlySignal as EarlySignal
from gpuq.models.spec import JobSpec, Occasion, ResourceOptions
from gpuq.models.spec import Size as Size

MAX_WATCHED = 8
ARRAY_PARAMETER = "index"
SWEEP_PREFIX = "GPUQ_SWEEP_"
PARAMETER_NAME = r"[A-Za-z_][A-Za-z0-9_.-]*"
# ${name} belongs to the shell or to Hydra.
PLACEHOLDER = re.compile(rf"(?<!\$)\{{({PARAMETER_NAME})\}}")


class Resources(ResourceOptions):
    """The part of a request that the scheduler reads, and that every user may see."""

    gpus: Annotated[int, Field(ge=0)] = 1
    mem_mib: Size | None = None  # on each GPU; with neither this nor auto_mem, the job gets whole GPUs
    auto_mem: bool = False

    def amended(self, spec: JobSpec) -> Resources:
        """A copy with the options that `spec` gives."""
        changes = spec.given(ResourceOptions)
        if spec.mem is not None:
            changes |= {"mem_mib": None if isinstance(spec.mem, str) else spec.mem, "auto_mem": spec.mem == "auto"}
        # Otherwise --gpus 0 would be refused for options that the user did not give this time.
        dropped = {"mem_mib", "auto_mem", "gpu_type", "gpu_ids"} if spec.gpus == 0 else None
        return Resources.model_validate(self.model_dump(exclude=dropped) | changes)


class Watched(Record):
    """A file of the job's code. The job gets a note if the file changes before it starts."""

    path: str
    checksum: int | None = None  # None after `rerun`, which goes by the file's date instead
    copied: bool = False  # the job runs a copy, so the change does not reach it


class ScriptCopy(Record):
    path: str
    at: Annotated[int, Field(ge=0, le=2)]  # the index in argv of the word that the copy replaces


class Batch(Record):
    """The settings of a script with #SBATCH lines. `error` and the command's `output` are Slurm file patterns."""

    error: str | None = None
    append: bool = False
    no_requeue: bool = False  # gpuq never restarts it unasked
    signal: EarlySignal | None = None
    variables: dict[str, str] = Field(default_factory=dict, max_length=32)  # the SLURM_* known at submit


class Command(Record):
    """What to run and how. Only its owner and administrators see it."""

    argv: Annotated[tuple[str, ...], Field(min_length=1)]
    folder: str
    umask: Annotated[int, Field(ge=0, le=0o777)]
    limits: dict[int, tuple[int, int]] = Field(default_factory=dict, max_length=32)  # the daemon sets these
    nice: Annotated[int, Field(ge=0, le=19)] = 0
    log_folder: str
    output: str | None = None  # --output, in place of a file in log_folder
    # No worker runs these: the client starts the command in its own terminal, is itself the job, or names a process.
    attached: Literal["terminal", "process", "adopted"] | None = None
    script: ScriptCopy | None = None
    batch: Batch | None = None
    watched: Annotated[tuple[Watched, ...], Field(max_length=MAX_WATCHED)] = ()
    snapshot: str | None = None  # the folder with the copy of its code
    notify: Annotated[tuple[Occasion, ...], Field(max_length=3)] = ()


def sweep_variable(parameter: str) -> str:
    """The environment variable that gives a sweep's job the value of that parameter."""
    return f"{SWEEP_PREFIX}{re.sub('[.-]', '_', parameter).upper()}"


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
        """Replaces placeholders in one pass, so a value is never read as one. Other braces stay."""
        return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


class Account(Record):
    """The user that a job runs as, taken from the socket's peer credentials."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
