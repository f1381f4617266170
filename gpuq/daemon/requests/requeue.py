"""Sending running jobs back to the queue."""

from dataclasses import dataclass

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.requests.change import JobChanges, name_jobs
from gpuq.daemon.run import RunningAttempt
from gpuq.errors import Refused
from gpuq.models.job import Stop, Stub
from gpuq.models.states import Reason, State
from gpuq.protocol import Message, Requeue


@dataclass
class Requeues:
    job_table: JobTable
    attempts: Attempts
    changes: JobChanges

    async def requeue(self, caller: Caller, request: Requeue) -> Message:
        subjects = await self.changes.find_own(caller, request.ids)
        runs: dict[int, RunningAttempt] = {}
        waiting, elsewhere = [], []
        for subject in subjects:
            if subject.ended_at:
                name = name_jobs(subject).capitalize()
                raise Refused(f"{name} has ended: `gpuq rerun {subject.id}` queues it again, under a new id.")
            ids = self.job_table.members.get(subject.id, [subject.id])
            found = {run.job.id: run for run in map(self.attempts.by_job.get, sorted(ids)) if run}
            # One member that is being cancelled must not keep the rest of a sweep from being requeued.
            runs |= {job_id: run for job_id, run in found.items() if job_id == subject.id or not _obstacle(run)}
            # The cluster passes the request on to the hosts of these.
            away = [each for each in self.job_table.members_of(subject.id) if isinstance(each, Stub)]
            elsewhere += (taken := [stub.record for stub in away if stub.state is State.RUNNING])
            waiting += [] if found or taken else [subject]
        if obstacle := next(filter(None, map(_obstacle, runs.values())), None):
            raise Refused(obstacle)
        for run in runs.values():
            inside = any(process.id.pid == caller.pid for process in run.processes.find(refresh=len(runs) == 1))
            by = "at its own request" if inside else f"by {caller.account.name}"
            self.attempts.stop(run, Stop(reason=Reason.REQUEUED, message=f"requeued {by}"))
            if inside:
                self.attempts.tell(run, saved=True)
        await self.job_table.flush()
        requeued = sorted([*(run.job for run in runs.values()), *elsewhere], key=lambda job: job.id)
        sentences = [f"Requeued {name_jobs(*requeued)}."] if requeued else []
        if waiting:
            sentences.append(
                f"{name_jobs(*waiting).capitalize()} {'are' if len(waiting) > 1 else 'is'} already waiting."
            )
        return Message(text=" ".join(sentences) or "There is no job to requeue.")


def _obstacle(run: RunningAttempt) -> str | None:
    job, stop = run.job, run.job.attempt.stop
    if job.holder:
        return f"Job {job.id} runs in a terminal or a notebook, so the queue cannot start it again: cancel it."
    if stop and stop.reason not in (Reason.PREEMPTED, Reason.REQUEUED, Reason.TIMEOUT):
        return f"Job {job.id} is being stopped ({stop.message}): once it has ended, run `gpuq rerun {job.id}`."
    if not run.understands(Reason.REQUEUED):
        return f"Job {job.id} started before gpuq was upgraded, so it cannot be requeued: cancel it, and run it again."
    return None
