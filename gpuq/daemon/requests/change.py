"""Cancelling, holding and editing."""

import asyncio
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.guests import refuse_to_prolong
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.lookup import Lookup, job_of
from gpuq.daemon.requests.admit import Admission, check_name
from gpuq.daemon.requests.signals import send_signal
from gpuq.daemon.run import RunningAttempt
from gpuq.errors import Refused
from gpuq.models.job import Job, Result, Stop
from gpuq.models.signals import EarlySignal
from gpuq.models.spec import JobOptions, JobSpec, Use, options_for
from gpuq.models.states import Reason, State
from gpuq.models.sweep import Sweep
from gpuq.protocol import NOTHING_TO_CANCEL, Amendment, Cancel, Edit, Hold, Message, Release
from gpuq.text import count
from gpuq.units import format_duration

LISTED_IDS = 8
CHUNK = 500


@dataclass
class JobChanges:
    job_table: JobTable
    lookup: Lookup
    attempts: Attempts
    admission: Admission

    async def find_own(self, caller: Caller, ids: Sequence[int]) -> list[Job | Sweep]:
        """Finds all of them, and refuses unless the caller may change every one."""
        subjects: dict[int, Job | Sweep] = {}
        for start in range(0, len(ids), CHUNK):
            if start:  # never last, or the caller would act on jobs that have since started or ended
                await asyncio.sleep(0)
            subjects |= (found := await self.lookup.find_all(ids[start : start + CHUNK]))
            for subject in found.values():
                caller.must_own(job_of(subject))
        return list(subjects.values())

    async def _change_each(self, subjects: Sequence[Job | Sweep], change: Callable[[int], None]) -> None:
        """Works in chunks of one transaction each, so that a long list does not hold up other requests."""
        job_table, ids = self.job_table, [subject.id for subject in subjects]
        records = accumulate(1 + len(job_table.members.get(any_id, ())) for any_id in ids)
        chunks: dict[int, list[int]] = defaultdict(list, {0: []})
        for any_id, so_far in zip(ids, records, strict=True):
            chunks[so_far // CHUNK].append(any_id)
        for chunk in chunks.values():
            job_table.single_out(chunk)
            sweeps = {job.sweep or 0 if (job := job_table.jobs.get(any_id)) else any_id for any_id in chunk}
            for any_id in chunk:
                change(any_id)
            for sweep_id in sweeps:
                job_table.fill(sweep_id)
            await self.job_table.flush()

    def end(self, any_id: int, why: str) -> None:
        job_table = self.job_table
        for job_id in sorted(job_table.members.get(any_id, [any_id])):
            if run := self.attempts.by_job.get(job_id):
                self.attempts.stop(run, Stop(reason=Reason.CANCELLED, message=why))
        job_table.withdraw(any_id, Result(state=State.CANCELLED, reason=Reason.CANCELLED, message=why))

    async def cancel(self, caller: Caller, request: Cancel) -> Message:
        job_table, ids = self.job_table, list(request.ids)
        if request.all_of not in (None, caller.account.name):
            caller.must_be_admin("cancel other people's jobs")
        if request.all_mine or request.all_of:
            jobs = chain((sweep.template for sweep in job_table.sweeps.values()), job_table.jobs.values())
            ids += [job.id for job in jobs if not job.sweep and caller.clears(request, job)]
        subjects = await self.find_own(caller, ids)
        if request.signal and request.signal != signal.SIGKILL:
            return self._signal(subjects, request.signal, request.steps_only)
        cancelled = [subject for subject in subjects if not subject.ended_at]
        # Running ones last, or their places would go to jobs that are about to be cancelled.
        in_order = sorted(cancelled, key=lambda subject: job_of(subject).state is State.RUNNING)
        await self._change_each(in_order, lambda any_id: self.end(any_id, f"cancelled by {caller.account.name}"))
        for run in self._runs(cancelled) if request.signal else ():
            run.processes.signal(signal.SIGKILL)
        sentences = [f"Cancelled {name_jobs(*cancelled)}."] if cancelled else []
        if ended := [subject for subject in subjects if subject.ended_at]:
            sentences.append(f"{name_jobs(*ended).capitalize()} had already ended.")
        return Message(text=" ".join(sentences) or NOTHING_TO_CANCEL)

    def _runs(self, subjects: Sequence[Job | Sweep]) -> list[RunningAttempt]:
        ids = {subject.id for subject in subjects}
        return [run for run in self.attempts.all if not ids.isdisjoint((run.job.id, run.job.sweep))]

    def _signal(self, subjects: Sequence[Job | Sweep], number: int, steps_only: bool) -> Message:
        self.attempts.read_claims()
        name = EarlySignal(number=number).name
        reached = [run.job for run in send_signal(self._runs(subjects), number, steps_only)]
        # The cluster passes the request on for a sweep's jobs on other hosts, and drops their answers.
        away = {stub.record.sweep for stub in self.job_table.stubs.values() if stub.state is State.RUNNING}
        covered = away | {any_id for job in reached for any_id in (job.id, job.sweep)}
        named = [*reached, *(subject for subject in subjects if subject.id in away)]
        sentences = [f"Sent {name} to {name_jobs(*named)}."] if named else []
        if others := [subject for subject in subjects if subject.id not in covered]:
            sentences.append(f"Nothing of {name_jobs(*others)} is running here.")
        return Message(text=" ".join(sentences) or f"There is no job to send {name} to.")

    async def hold(self, caller: Caller, request: Hold) -> Message:
        return Message(text=f"Held {await self._set_state(caller, request.ids, State.HELD)}.")

    async def release(self, caller: Caller, request: Release) -> Message:
        return Message(text=f"Released {await self._set_state(caller, request.ids, State.QUEUED)}.")

    async def _set_state(self, caller: Caller, ids: Sequence[int], state: State) -> str:
        job_table, now = self.job_table, time.time()
        subjects = await self.find_own(caller, ids)
        for subject in subjects:
            if subject.ended_at or not job_of(subject).state.waiting:
                running = not subject.ended_at and job_of(subject).state is State.RUNNING
                way_out = "`gpuq cancel` stops it" if running else "`gpuq rerun` queues it"
                if running and state is State.HELD:
                    way_out = f"`gpuq pause` pauses it, and {way_out}"
                raise Refused(
                    f"{name_jobs(subject).capitalize()} is not waiting, so it cannot be held or released: {way_out}."
                )

        # An administrator's hold on their own job is an ordinary one.
        by = caller.account.name if state is State.HELD and caller.is_admin else None
        for subject in () if caller.is_admin else subjects:
            members = job_table.waiting_under(subject.id)
            sweep = job_table.sweeps.get(job_of(subject).sweep or 0)
            # A member that was queued again is held because its sweep is.
            held = [job_of(subject), *members, *([sweep.template] if sweep and job_of(subject).attempts else [])]
            if admin := next((job.held_by for job in held if job.held_by), None):
                raise Refused(
                    f"{name_jobs(subject).capitalize()} is held by {admin}: ask an administrator to release it."
                )

        def moved(job: Job) -> Job:
            queued_at = job.queued_at if job.state is state else now
            return job.but(state=state, queued_at=queued_at, held_by=None if caller.owns(job) else by)

        def move(any_id: int) -> None:
            if (sweep := job_table.sweeps.get(any_id)) and sweep.template.state.waiting:
                job_table.put_sweep(sweep.but(template=moved(sweep.template)))
            for job in job_table.waiting_under(any_id):
                job_table.put(moved(job))

        await self._change_each(subjects, move)
        return name_jobs(*subjects)

    async def edit(self, caller: Caller, request: Edit) -> Message:
        amendment, job_table = request.amendment, self.job_table
        needs = amendment.after + amendment.after_any
        elsewhere = await self.admission.cluster.find_elsewhere(needs)
        found = await self.lookup.find_all(any_id for any_id in (request.id, *needs) if any_id not in elsewhere)
        subject = found[request.id]
        caller.must_own(job_of(subject))
        if subject.ended_at:
            raise Refused(
                f"{name_jobs(subject).capitalize()} has ended: `gpuq rerun {subject.id}` takes the same options."
            )
        if amendment.max_running and isinstance(subject, Job):
            raise Refused(f"Job {subject.id} is not a sweep: leave out --max-running, or give the sweep's id.")
        if needs and subject.id not in self.attempts.by_job:
            self._check_order(subject, amendment, found)

        def changed(job: Job) -> Job:
            return self.admission.admit(amended(job, amendment, caller), reroute=bool(amendment.host))

        if isinstance(subject, Sweep):
            members = [changed(job) for job in job_table.waiting_under(subject.id)]
            max_running = amendment.max_running or subject.max_running
            template = changed(subject.template)
            self._add_dependencies(subject.template, template)
            job_table.put_sweep(subject.but(template=template, max_running=max_running))
            for member in members:
                self._add_dependencies(job_table.jobs[member.id], member)
                job_table.put(member)
        elif run := self.attempts.by_job.get(subject.id):
            if amendment.given().keys() - (changeable := options_for(Use.EDIT_RUNNING)).keys():
                *flags, last = (option.flag for option in changeable.values())
                raise Refused(f"Job {subject.id} is running: only its {', '.join(flags)} and {last} can change.")
            if (amendment.time_s or 0) > (short_s := self.admission.configuration.settings.scheduling.short_s):
                limit = f"its --time can be at most {format_duration(short_s)}: a longer run must wait for its own room"
                refuse_to_prolong(run, self.attempts.all, limit)
            # Admitting it again would apply a quota's time limit that was configured after its start.
            self.attempts.amend(run, changed(subject) if amendment.time_s else amended(subject, amendment, caller))
        else:
            job = changed(subject)
            job_table.single_out([job.id])
            self._add_dependencies(subject, job)
            job_table.put(job)
        await self.job_table.flush()
        return Message(text=f"Changed {name_jobs(subject)}.")

    def _check_order(self, subject: Job | Sweep, amendment: Amendment, found: Mapping[int, Job | Sweep]) -> None:
        """Refuses new dependencies that could never be met, or that this host could not keep."""
        job, job_table, needs = job_of(subject), self.job_table, amendment.after + amendment.after_any
        if job.sweep:
            raise Refused(f"Job {job.id} is part of sweep {job.sweep}: give --after to the whole sweep.")
        # Another host's job could itself be waiting for this one, and a posted job's dependencies count as met.
        members = job_table.members_of(job.id)
        routes = [job.route, *(member.route for member in members)]
        foreign = (
            any_id not in found or ((route := job_of(found[any_id]).route) and not route.origin) for any_id in needs
        )
        if any(route and route.number for route in routes) or any(foreign):
            raise Refused(
                f"The order cannot be changed across hosts: run `gpuq cancel {job.id}`, "
                f"then `gpuq rerun {job.id}` with --after."
            )
        for needed in map(found.__getitem__, amendment.after):
            if (needed.result if isinstance(needed, Sweep) else needed.state) in (State.FAILED, State.CANCELLED):
                raise Refused(f"Job {needed.id} did not succeed, so job {job.id} would never start: write --after-any.")
        job_table.single_out(needs)
        own, seen, pending = {job.id, *(member.id for member in job_table.members_of(job.id))}, set(needs), list(needs)
        while pending:
            if (any_id := pending.pop()) in own:
                raise Refused(f"Job {job.id} would wait for itself: name only jobs that do not run after it.")
            earlier = {*job_table.dependencies.unmet(any_id), *job_table.members.get(any_id, ())} - seen
            seen |= earlier
            pending += earlier

    def _add_dependencies(self, old: Job, new: Job) -> None:
        """Call this before the new record is stored, since only a job with none unmet goes to the scheduler."""
        if (new.after, new.after_any) != (old.after, old.after_any):
            job_table = self.job_table
            job_table.dependencies.add(new.id, new, job_table.is_open)
            job_table.counters.count_bytes(new, 1)
            job_table.counters.count_bytes(old, -1)


def name_jobs(*subjects: Job | Sweep) -> str:
    parts = []
    for kind in (Job, Sweep):
        noun, ids = kind.__name__.lower(), [str(subject.id) for subject in subjects if isinstance(subject, kind)]
        if len(ids) > LISTED_IDS:
            parts.append(count(len(ids), noun))
        elif ids:
            parts.append(f"{noun}{'s' * (len(ids) > 1)} {', '.join(ids)}")
    return " and ".join(parts)


def amended(job: Job, amendment: Amendment, caller: Caller) -> Job:
    if amendment.front:
        caller.must_be_admin("move a job past other people's")
    if fixed := amendment.given(JobSpec).keys() - options_for(Use.EDIT | Use.RERUN).keys():
        raise Refused(f"A job's {min(fixed)} cannot be changed: submit a new job.")
    changes = amendment.given(JobOptions) | amendment.model_dump(include={"front"}, exclude_none=True)
    for field in changes.keys() & {"after", "after_any"}:
        changes[field] = tuple(dict.fromkeys(getattr(job, field) + changes[field]))
    if amendment.name:
        changes["name"] = check_name(amendment.name)
    return job.but(resources=job.resources.amended(amendment), **changes)
