"""A past, made without waiting for it."""

from gpuq.models.job import Attempt, Job, Result
from gpuq.models.request import Account, Command, Resources
from gpuq.models.states import State
from gpuq.models.usage import GpuUsage, Sample, Usage
from gpuq.store.records import Changes
from gpuq.store.samples import SampleFiles
from tests.box import CAPACITY_MIB

MONTH_S = 30 * 86400
SPIKE_MIB = 9999


def ended_job(job_id, user, started_at, seconds, gpu=0):
    result, ended_at = Result(state=State.SUCCEEDED, exit_code=0), started_at + seconds
    attempt = Attempt(
        gpus=(gpu,),
        capacities_mib=(CAPACITY_MIB,),
        why="it was free",
        boot_id="an earlier boot",
        started_at=started_at,
        ended_at=ended_at,
        usage=Usage(gpus={gpu: GpuUsage(peak_mib=4000, measured_s=seconds, busy_s=seconds * 0.6)}),
        result=result,
    )
    return Job(
        id=job_id,
        name="train.py",
        account=Account(name=user, uid=0, gid=0, groups=()),
        resources=Resources(),
        command=Command(argv=("python", "train.py"), folder="/", umask=0o022, log_folder="/"),
        environment="0-0-0",
        submitted_at=started_at,
        queued_at=started_at,
        state=result.state,
        attempts=(attempt,),
        result=result,
        ended_at=ended_at,
    )


def write_month_of_samples(home, job_id, every_s):
    """Steady at 4000 MiB and half busy, but for one sample on the third day. Returns the file's largest size."""
    files, largest = SampleFiles(home.samples), 0
    for start in range(0, MONTH_S, 1000 * every_s):
        moments = range(start, min(MONTH_S, start + 1000 * every_s), every_s)
        sizes = [SPIKE_MIB if at == 2 * 86400 else 4000 for at in moments]
        rows = zip(moments, sizes, strict=True)
        files.append(job_id, [Sample(1.7e9 + at, every_s, 0, mib, mib, 11264, 50, 50, 20) for at, mib in rows])
        largest = max(largest, (home.samples / str(job_id)).stat().st_size)
    return largest


class PlainJournal:
    """The journal's part of a daemon, with no event loop: it commits when told to."""

    def __init__(self, store):
        self.store, self.changes = store, Changes()

    def commit(self):
        self.store.commit(self.changes)
        self.changes = Changes()

    async def between_commits(self, task):
        return task(self.store)
