"""Decodes many stored jobs, and reads what they have in common only once."""

import re
from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter

from gpuq.models.job import Job
from gpuq.models.packed import MAX_KINDS, PackedJob, can_pack

_NAME = re.compile(rb'\{"name":("(?:[^"\\]++|\\.)*+")')
_TIMES = re.compile(rb'([^,]+),"queued_at":([^,}]+)')
_OWN_VALUES = tuple[str, int, Annotated[tuple[str, ...], Field(min_length=1)], float, float]


def _split(text: bytes) -> tuple[tuple[bytes, ...], bytes]:
    """The parts that a packed job shares, and a JSON list of its own values.

    Quotes are escaped inside strings, so each mark can only be a key. The names of a job's variables are keys too,
    but they come after its folder and before its times.
    """
    head, _, rest = text.partition(b',"id":')
    job_id, _, rest = rest.partition(b',"account":')
    request, _, rest = rest.partition(b'{"argv":')
    argv, _, rest = rest.partition(b',"folder":')
    command, _, tail = rest.rpartition(b',"submitted_at":')
    if not ((name := _NAME.match(head)) and (times := _TIMES.match(tail))):
        raise ValueError("the fields are in another order")
    own = b"[%b,%b,%b,%b,%b]" % (name[1], job_id, argv, times[1], times[2])
    return (head[name.end() :], request, command, tail[times.end() :]), own


class AlikeDecoder:
    def __init__(self) -> None:
        self._likes: dict[tuple[bytes, ...], Job] = {}
        # Unlike the json module, this parser shares equal strings.
        self._read_own = TypeAdapter(_OWN_VALUES, config=ConfigDict(allow_inf_nan=False)).validator.validate_json

    def decode(self, text: bytes) -> Job | PackedJob:
        try:
            shared, own = _split(text)
            if like := self._likes.get(shared):
                name, job_id, argv, at, queued_at = self._read_own(own)
                return PackedJob(like, name, job_id, argv, at, at if queued_at == at else queued_at)  # one float less
        except ValueError:  # an earlier gpuq wrote it, an argument is not UTF-8, or it is damaged
            return Job.decode(text)
        job = Job.decode(text)
        if can_pack(job):
            self._likes[shared] = job
            if len(self._likes) > MAX_KINDS:
                del self._likes[next(iter(self._likes))]
        return job
