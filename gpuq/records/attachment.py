from typing import Annotated

from pydantic import Field

from gpuq.protocol import Id
from gpuq.records.base import Record
from gpuq.records.peaks import FrameworkPeak


class Attach(Record):
    """From the holder of an attached job that has started. Answered with its `Launch`."""

    id: Id


class Detach(Record):
    """From the holder of an attached job, when its part is over. Answered with a `Shown`."""

    id: Id
    code: Annotated[int, Field(ge=-64, le=255)] = 0  # negative after a signal
    framework: FrameworkPeak | None = None
