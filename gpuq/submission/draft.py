"""A submission as the command line or Python gives it, before anything is checked or copied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuq.models.request import Batch
from gpuq.models.spec import JobSpec
from gpuq.submission.command import current_folder


class Script(NamedTuple):
    """A Slurm script, as it will be run."""

    at: int  # its index in argv
    text: str


@dataclass(kw_only=True)
class Draft:
    argv: tuple[str, ...]
    spec: JobSpec
    environment: dict[str, str]
    submit_folder: str = field(default_factory=current_folder)
    parameters: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of a sweep
    array: tuple[tuple[str, ...], int | None] | None = None  # the indices, and how many may run at once
    commands: tuple[tuple[str, ...], ...] = ()  # from --file
    dry_run: bool = False
    warnings: list[str] = field(default_factory=list)  # for the caller to show
    # Only a script's directives set these.
    script: Script | None = None
    batch: Batch | None = None
    chdir: str | None = None
    held: bool = False
    lines: dict[str, str] = field(default_factory=dict)  # by option, the line of the script that set it
    ram_as_written: str | None = None  # the #SBATCH option that set --ram

    def set_default(self, option: str, line: str, **fields: Any) -> None:
        """Sets fields of the spec from a line of a script, unless they have been given already."""
        if new := {name: value for name, value in fields.items() if name not in self.spec.given()}:
            self.spec = self.spec.but(**new)
            self.lines[option] = line
