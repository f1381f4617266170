"""Requests from the client that holds an attached job."""

from dataclasses import dataclass

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.lookup import Lookup
from gpuq.daemon.run import RunningAttempt
from gpuq.daemon.scheduler import Scheduler
from gpuq.daemon.views import ViewerFor
from gpuq.errors import Refused
from gpuq.models.attempt_files import LaunchFile
from gpuq.models.views import Shown
from gpuq.protocol import Attach, Detach


@dataclass
class Attachments:
    job_table: JobTable
    lookup: Lookup
    attempts: Attempts
    scheduler: Scheduler
    viewer_for: ViewerFor

    def _held(self, caller: Caller, job_id: int) -> RunningAttempt | None:
        run = self.attempts.by_job.get(job_id)
        if run and not (caller.owns(run.job) and run.job.holder and run.job.holder[0] == caller.pid):
            raise Refused(f"Job {job_id} is not held by this process: `gpuq cancel {job_id}` ends it from elsewhere.")
        return run

    async def attach(self, caller: Caller, request: Attach) -> LaunchFile:
        # Nothing may run on a start that a crash of the daemon could take back.
        await self.job_table.flush()
        run = self._held(caller, request.id)
        if run and not run.job.attempt.stop:
            return run.launch
        raise Refused(f"Job {request.id} was stopped before it could start: see `gpuq show {request.id}`.")

    async def detach(self, caller: Caller, request: Detach) -> Shown:
        if run := self._held(caller, request.id):
            self.attempts.report_exit(run, request.code, request.framework, request.error)
            # While the holder is still the parent of whatever is left.
            self.scheduler.step()
            await self.job_table.flush()
        return self.viewer_for(caller).shown(await self.lookup.find(request.id))
