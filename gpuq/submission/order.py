"""A submit as the command line or Python gives it, before anything is checked or copied."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuq.models.request import Batch
from gpuq.models.spec import Occasion
from gpuq.protocol import Amendment
from gpuq.submission.command import current_folder


@dataclass(frozen=True)
class Script:
    """A script with directives, as it will be run."""

    at: int  # its place in argv
    text: str


@dataclass(kw_only=True)
class Order:
    argv: tuple[str, ...]
    asked: Amendment
    environment: dict[str, str]
    here: str = field(default_factory=current_folder)  # the folder that it is submitted from
    output: str | None = None
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    parameters: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    array: tuple[tuple[str, ...], int | None] | None = None  # the indices, and how many may run at once
    commands: tuple[tuple[str, ...], ...] = ()
    snapshot: bool = False
    notify: tuple[Occasion, ...] = ()
    dry_run: bool = False
    # Only a script's directives set these.
    script: Script | None = None
    batch: Batch | None = None
    folder: str | None = None
    held: bool = False
    places: dict[str, str] = field(default_factory=dict)  # for each of gpuq's options, the line that stands for it
    ram_as_written: str | None = None  # the #SBATCH option that stands for --ram
    remarks: list[str] = field(default_factory=list)

    def fall_back_on(self, option: str, place: str, **fields: Any) -> None:
        """Fills in the parts of the request that have not been given yet."""
        for name, value in fields.items():
            if value is not None and getattr(self.asked, name) is None:
                self.asked = self.asked.but(**{name: value})
                self.places[option] = place
