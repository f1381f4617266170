"""What a submitter asks for."""

from typing import Annotated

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


class Command(Record):
    """What to run and how. Only its owner and administrators see it."""

    argv: Annotated[tuple[str, ...], Field(min_length=1)]
    folder: str
    umask: Annotated[int, Field(ge=0, le=0o777)]
    limits: dict[int, tuple[int, int]] = Field(default_factory=dict, max_length=32)  # RLIMIT_*: soft, hard
    log_folder: str
    output: str | None = None  # --output, in place of a file in log_folder


class Account(Record):
    """Who a job runs as, by the kernel's word."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
