"""Attempts that a client started itself, since only it has the terminal, or that are the client itself."""

from gpuq.daemon.run import RunningAttempt
from gpuq.host.processes import ProcessId, ProcessTable, owner_of
from gpuq.models.job import Job


def holder_lives(job: Job) -> bool:
    return job.holder is not None and ProcessId(*job.holder).alive


class AttachedRun(RunningAttempt):
    def find_members(self, table: ProcessTable) -> None:
        assert self.job.holder
        holder = ProcessId(*self.job.holder)
        roots = [known.pid for known in (holder, *(process.id for process in self.members)) if known.alive]
        is_itself_the_job = self.job.command.attached == "process"
        self.members = [
            process
            for process in table.trees(roots)
            # What the user started with sudo is not theirs to signal, so neither is it gpuq's.
            if owner_of(process.id.pid) == self.job.account.uid and (is_itself_the_job or process.id != holder)
        ]
