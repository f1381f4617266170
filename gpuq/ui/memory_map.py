"""A card's memory from end to end, split by who has it."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from gpuq.models.views import GpuView


class Kind(StrEnum):
    USED = "used"
    RESERVED = "reserved"  # and not in use
    OUTSIDE = "outside"


class Part(NamedTuple):
    kind: Kind
    start: float  # as fractions of the card
    end: float
    mib: int
    job: int | None
    owner: str


def memory_map(gpu: GpuView) -> list[Part]:
    """The memory after the last part is free. If the parts exceed the card, they are scaled to fit."""
    pieces = [piece for piece in _pieces(gpu) if piece[1] > 0]
    whole_mib = max(gpu.capacity_mib or 0, sum(piece[1] for piece in pieces))
    parts, before_mib = [], 0
    for kind, mib, job, owner in pieces:
        parts.append(Part(kind, before_mib / whole_mib, (before_mib + mib) / whole_mib, mib, job, owner))
        before_mib += mib
    return parts


def _pieces(gpu: GpuView) -> Iterator[tuple[Kind, int, int | None, str]]:
    for holding in gpu.holdings:
        yield Kind.USED, holding.used_mib or 0, holding.job, holding.user
        yield Kind.RESERVED, holding.reserved_mib - (holding.used_mib or 0), holding.job, holding.user
    # What a paused job has given back, and no guest is in, is still promised to it.
    if paused := next((holding for holding in gpu.holdings if holding.paused), None):
        unlent_mib = (gpu.reserved_mib or 0) - sum(holding.reserved_mib for holding in gpu.holdings)
        yield Kind.RESERVED, max(0, unlent_mib), paused.job, paused.user
    for outsider in gpu.outsiders:
        yield (
            Kind.OUTSIDE,
            outsider.mib or 0,
            None,
            f"{outsider.user}: {outsider.what}" if outsider.user else outsider.what,
        )
