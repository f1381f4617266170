"""Decodes many stored jobs, and reads what they have in common only once."""

from pydantic_core import from_json

from gpuq.models.job import Job
from gpuq.models.packed import MAX_KINDS, PackedJob, can_pack


def _split(text: bytes) -> tuple[tuple[bytes, ...], bytes]:
    """The parts that a packed job shares, and a JSON list of its own values.

    Quotes are escaped inside strings, so each mark can only be a key. The names of a job's variables are keys too,
    but they come after the first five marks and before the last two.
    """
    name, _, rest = text.removeprefix(b'{"name":').partition(b',"priority":')
    options, _, rest = rest.partition(b',"id":')
    job_id, _, rest = rest.partition(b',"account":')
    request, _, rest = rest.partition(b'{"argv":')
    argv, _, rest = rest.partition(b',"folder":')
    command, _, rest = rest.rpartition(b',"submitted_at":')
    times, _, status = rest.partition(b',"front":')
    own = b"[%b,%b,%b,%b]" % (name, job_id, argv, times.replace(b'"queued_at":', b""))
    return (options, request, command, status), own


class AlikeDecoder:
    def __init__(self) -> None:
        self._likes: dict[tuple[bytes, ...], Job] = {}

    def decode(self, text: bytes) -> Job | PackedJob:
        shared, own = _split(text)
        try:  # unlike the json module, this parser shares equal strings
            name, job_id, argv, submitted_at, queued_at = from_json(own, allow_inf_nan=False)
        except ValueError:  # an earlier gpuq wrote the fields in another order, or an argument is not UTF-8
            return Job.decode(text)
        if (like := self._likes.get(shared)) and _are_valid(name, job_id, argv, submitted_at, queued_at):
            return PackedJob(like, name, job_id, tuple(argv), submitted_at, queued_at)
        job = Job.decode(text)
        if can_pack(job):
            self._likes[shared] = job
            if len(self._likes) > MAX_KINDS:
                del self._likes[next(iter(self._likes))]
        return job


def _are_valid(name: object, job_id: object, argv: object, submitted_at: object, queued_at: object) -> bool:
    """A damaged record must get the full check, which refuses it."""
    return (
        (type(name), type(job_id), type(submitted_at), type(queued_at)) == (str, int, float, float)
        and type(argv) is list
        and set(map(type, argv)) == {str}
    )
