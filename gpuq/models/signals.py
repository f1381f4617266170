"""The signal on which a job saves its work, from `--signal` or from `#SBATCH --signal`."""

import re
from typing import Annotated
lazy import signal

from pydantic import Field

from gpuq.errors import Refused
from gpuq.models.base import Record
from gpuq.units import MAX_SECONDS, format_duration, parse_duration


class EarlySignal(Record):
    number: Annotated[int, Field(ge=1, le=64)]
    before_s: Annotated[float, Field(ge=0, le=MAX_SECONDS)] = 0  # the time limit
    # Slurm's choice between the script's shell and what `srun` started. With None it goes to whatever handles it.
    to_shell: bool | None = None

    @property
    def name(self) -> str:
        return next((each.name for each in signal.Signals if each == self.number), f"signal {self.number}")

    def __str__(self) -> str:
        return f"{self.name}, {format_duration(self.before_s)} before its time limit" if self.before_s else self.name


def signal_number(word: str) -> int | None:
    """From a name or a number, in any case, with or without SIG."""
    name = word.strip().upper().removeprefix("SIG")
    number = int(name) if re.fullmatch("[0-9]{1,8}", name) else signal.Signals.__members__.get(f"SIG{name}", 0)
    return int(number) if 0 < number <= signal.SIGRTMAX else None


def parse_signal(text: str, flag: str) -> EarlySignal:
    """As in Slurm, a bare number after the @ is seconds, and B: means the job's first process."""
    name, at, before = (part.strip() for part in text.upper().partition("@"))
    if not (number := signal_number(name.removeprefix("B:"))) or (at and not before):
        raise Refused(f"{flag} {text[:100]!r} is not SIGNAL[@TIME]: write it like USR1, or USR1@90s.")
    if number in (signal.SIGKILL, signal.SIGSTOP):
        raise Refused(f"{flag} {name} cannot be handled, so the job could save nothing: choose one such as USR1.")
    before_s = parse_duration(f"{before}s" if before.isdecimal() else before, f"The time in {flag}") if at else 0
    return EarlySignal(number=number, before_s=before_s, to_shell=name.startswith("B:") or None)
