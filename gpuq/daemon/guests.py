"""A guest is a short job that runs in a paused job's room. It must not stay there for longer than a short job may."""

from collections.abc import Sequence

from gpuq.daemon.run import RunningAttempt
from gpuq.errors import Refused


def refuse_to_prolong(guest: RunningAttempt, runs: Sequence[RunningAttempt], consequence: str) -> None:
    if paused := _lender(guest, runs):
        raise Refused(f"Job {guest.job.id} runs in the room of job {paused.job.id}, which is paused, so {consequence}.")


def _lender(guest: RunningAttempt, runs: Sequence[RunningAttempt]) -> RunningAttempt | None:
    attempt = guest.job.attempt
    for index, capacity_mib in zip(attempt.gpus, attempt.capacities_mib, strict=False) if attempt.short else ():
        here = [run for run in runs if index in run.job.attempt.gpus]
        if sum(run.job.attempt.reserved_mib or capacity_mib for run in here) > capacity_mib:
            for run in here:
                if (pausing := run.control.pausing) and not pausing.resumed and pausing.began_s < guest.started_at:
                    return run
    return None
