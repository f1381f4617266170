"""Requests from the client that holds an attached job."""

from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests.admit import acknowledge
from gpuq.daemon.requests.lookup import find
from gpuq.daemon.run import RunningAttempt
from gpuq.daemon.views import Viewer
from gpuq.errors import Refused
from gpuq.models.attempt_files import LaunchFile
from gpuq.models.views import Shown
from gpuq.protocol import Attach, Detach


def _held(daemon: Daemon, caller: Caller, job_id: int) -> RunningAttempt | None:
    run = daemon.attempts.by_job.get(job_id)
    if run and not (caller.owns(run.job) and run.job.holder and run.job.holder[0] == caller.pid):
        raise Refused(f"Job {job_id} is not held by this process: `gpuq cancel {job_id}` ends it from elsewhere.")
    return run


async def attach(daemon: Daemon, caller: Caller, request: Attach) -> LaunchFile:
    # Nothing may run on a start that a crash of the daemon could take back.
    await acknowledge(daemon)
    run = _held(daemon, caller, request.id)
    if run and not run.job.attempt.stop:
        return run.launch
    raise Refused(f"Job {request.id} was stopped before it could start: see `gpuq show {request.id}`.")


async def detach(daemon: Daemon, caller: Caller, request: Detach) -> Shown:
    if run := _held(daemon, caller, request.id):
        daemon.attempts.report_exit(run, request.code, request.framework, request.error)
        # While the holder is still the parent of whatever is left.
        daemon.scheduler.step()
        await acknowledge(daemon)
    return Viewer(daemon, caller).shown(await find(daemon, request.id))
