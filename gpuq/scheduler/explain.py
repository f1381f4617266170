"""Why jobs wait, when they will start, and which smaller request would start now."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from gpuq.models.request import Resources
from gpuq.scheduler.admission import gpu_quota, suits
from gpuq.scheduler.backfill import BackfillReservation
from gpuq.scheduler.backlog import request_key
from gpuq.scheduler.bookings import barring
from gpuq.scheduler.capacity import as_running, held_mib, promised_mib
from gpuq.scheduler.fairshare import advanced
from gpuq.scheduler.order import candidate_for, first_in_order
from gpuq.scheduler.plan import Obstacle, Round, Shortage, plan
from gpuq.scheduler.predictions import duration, time_left
from gpuq.scheduler.reclaim import Reclaimer, resting_mib
from gpuq.scheduler.sizing import Need, need_of
from gpuq.scheduler.snapshot import Booking, Card, Explanation, Outsider, RunningJob, Snapshot, WaitingJob
from gpuq.text import count, name_gpus
from gpuq.units import format_duration, format_room, format_size

MAX_BLOCKERS = 2


def queue_order(snapshot: Snapshot, now: float, limit: int) -> list[WaitingJob]:
    return list(first_in_order(snapshot, now, limit))


def explain(state: Round, job_ids: Iterable[int], detail: bool) -> dict[int, Explanation]:
    """`state` is a finished round. Ids that are not in the backlog are left out."""
    snapshot = state.snapshot
    jobs = [job for job in map(snapshot.backlog.get, job_ids) if job]
    if snapshot.paused or not jobs:
        return {job.id: Explanation(reason=snapshot.paused or "") for job in jobs}
    starting = {start.job for start in state.plan.starts}
    reasons = {job.id: "starting" if job.id in starting else reason_for(job, state) for job in jobs}
    # The members of a sweep differ only in their arguments, so one answer does for all.
    blocked = [job for job in reversed(jobs) if job.id not in starting and job.id not in state.awaited]
    alike = {(job.user, request_key(job)): job for job in blocked}
    advise = smaller_request if detail else _time_that_pauses
    advice = {key: advise(job, state) for key, job in alike.items()}
    instead = {job.id: advice[job.user, request_key(job)] for job in blocked}
    if not detail:
        return {job_id: Explanation(reason=reason, instead=instead.get(job_id)) for job_id, reason in reasons.items()}
    times = start_times(snapshot, state.now, reasons)
    holders = {key: _holders(job, state) for key, job in {(job.user, request_key(job)): job for job in jobs}.items()}
    return {
        job.id: Explanation(
            reason=reasons[job.id],
            holders=holders[job.user, request_key(job)],
            starts_at=times.get(job.id),
            instead=instead.get(job.id),
        )
        for job in jobs
    }


def reason_for(job: WaitingJob, state: Round) -> str:
    snapshot = state.snapshot
    if victims := state.awaited.get(job.id):
        verb = "stop" if victims[0].resources.preemptible else "pause"
        return f"needs {f'job {victims[0].id}' if len(victims) == 1 else count(len(victims), 'job')} to {verb} first"
    need = need_of(job, snapshot)
    found = state.open_gpus(job, need, duration(job, snapshot).seconds)
    if not isinstance(found, Obstacle):
        ahead = snapshot.backlog.first_alike(job)
        if ahead is job:
            (ahead,) = snapshot.backlog.first(job.user, 1)
        return f"behind its owner's job {ahead.id}"
    if found.reservation:
        return _reserved(found.shortage, found.reservation)
    match found.shortage:
        case Shortage.SWEEP:
            return f"its sweep is at --max-running {job.max_running}"
        case Shortage.QUOTA:
            return f"quota of {count(int(gpu_quota(job.user, job.groups, snapshot.rules)), 'GPU')} at once"
        case Shortage.RAM:
            needed, free = format_size(job.resources.ram_mib or 0), format_room(state.node.ram_mib)
            return f"needs {needed} of RAM; {free} is free"
        case Shortage.CPU:
            return f"limit of {count(snapshot.rules.cpu_jobs or snapshot.cores, 'CPU job')} at once"
        case Shortage.ROOM:
            return _lasting_obstacle(job, need, state) or _no_room(job, need, state)


def _reserved(shortage: Shortage, reservation: BackfillReservation) -> str:
    if shortage is Shortage.ROOM:
        verb = "is" if len(reservation.cards) == 1 else "are"
        return f"{name_gpus(sorted(reservation.cards))} {verb} kept for job {reservation.job.id}"
    return f"{'RAM' if shortage is Shortage.RAM else 'quota'} is kept for job {reservation.job.id}"


def _lasting_obstacle(job: WaitingJob, need: Need, state: Round) -> str | None:
    """What would stop the job even if all of this queue's jobs ended."""
    if not state.snapshot.cards:
        return "the NVIDIA driver has listed no GPU yet"
    capacities = state.node.gpus_for(job)
    if sum(capacity.would_fit(need) for capacity in capacities) >= job.resources.gpus:
        return None
    for booking in barring(job, state.snapshot, state.now):
        if any(card.index in booking.gpus and suits(job.resources, card) for card in state.snapshot.cards):
            return _booked(booking, state.now)
    for card in state.snapshot.cards:
        if suits(job.resources, card) and card.index not in state.node.capacities:
            return f"GPU {card.index}: {card.unavailable or 'not read yet'}"
    for capacity in capacities:
        if capacity.card.outsiders and not capacity.would_fit(need) and (need.mib or 0) <= capacity.card.capacity_mib:
            outsider = max(capacity.card.outsiders, key=lambda outsider: outsider.mib)
            return f"{_name(outsider)} holds {format_size(outsider.mib)} of GPU {capacity.card.index}"
    return "no GPUs here fit it any more"


def _booked(booking: Booking, now: float) -> str:
    begun = booking.begins_at <= now
    when = (
        f"for {format_duration(booking.ends_at - now)}" if begun else f"in {format_duration(booking.begins_at - now)}"
    )
    return f"{name_gpus(booking.gpus)} booked by {booking.user} {when}"


def _no_room(job: WaitingJob, need: Need, state: Round) -> str:
    for booking in barring(job, state.snapshot, state.now):
        if any(each.fits(need) for index, each in state.node.capacities.items() if index in booking.gpus):
            return _booked(booking, state.now)
    capacities, wanted = state.node.gpus_for(job), job.resources.gpus
    fitting = sum(capacity.fits(need) for capacity in capacities)
    if need.mib is not None:
        size = format_size(need.mib)
        if wanted == 1:
            return f"needs {size}; the most free is {format_room(max(capacity.room_mib for capacity in capacities))}"
        return f"needs {size} on {wanted} GPUs; {fitting or 'none'} {'have' if fitting > 1 else 'has'} it"
    cards = "a whole GPU" if wanted == 1 else f"{wanted} whole GPUs"
    return f"needs {cards}; {fitting or 'none'} {'are' if fitting > 1 else 'is'} free"


def blocking_notices(state: Round, user: str) -> list[str]:
    """Tells a user of their jobs that hold up a larger one, and for which no end is in sight."""
    if state.snapshot.paused or all(job.user != user for job in state.snapshot.running):
        return []
    notices: dict[int, str] = {}
    for reservation in state.unforeseen:
        waiting = reservation.job
        # On a full machine everyone is in someone's way, and that is no news.
        for job in reservation.endless if len(reservation.endless) <= MAX_BLOCKERS else ():
            shares_its_card = job.reserved_mib is not None and not reservation.at_quota
            if job.user == user and (shares_its_card or waiting.resources.gpus > len(job.gpus)):
                whose = "your" if waiting.user == user else f"{waiting.user}'s"
                notices.setdefault(
                    job.id,
                    f"Your job {job.id} has no time limit, and keeps {whose} job {waiting.id} waiting: "
                    f"end it if you are done, or say when it will end with `gpuq edit {job.id} --time`.",
                )
    return list(notices.values())


def _name(outsider: Outsider) -> str:
    return f"{outsider.user}'s {outsider.what}" if outsider.user else outsider.what


def _reclaimer(job: WaitingJob, state: Round) -> Reclaimer:
    return Reclaimer(candidate_for(job, state.snapshot), need_of(job, state.snapshot), state.node, state.giving_way)


def _holders(job: WaitingJob, state: Round) -> tuple[str, ...]:
    """A line for each card that the job could use. The owner of a short job will wonder why nothing pauses."""
    expects_pause = candidate_for(job, state.snapshot).short and job.id not in state.awaited
    reclaimer = _reclaimer(job, state) if expects_pause else None
    cards = [card for card in state.snapshot.cards if job.resources.gpus and suits(job.resources, card)]
    return tuple(_holders_of(card, state, reclaimer) for card in cards)


def _if_paused(job: RunningJob, card: Card, reclaimer: Reclaimer) -> str:
    if cause := reclaimer.why_not(job):
        return f", and {cause}"
    return "" if job.pause else f", and would keep {format_size(resting_mib(job, card))} if paused"


def _holders_of(card: Card, state: Round, reclaimer: Reclaimer | None) -> str:
    capacity = state.node.capacities.get(card.index)
    if capacity is None:
        return f"GPU {card.index}: {card.unavailable or 'not read yet'}"
    parts = [f"{format_room(capacity.room_mib)} free"]
    for job in capacity.jobs:
        mib = held_mib(job, card)
        held = "all" if mib >= card.capacity_mib else format_size(mib)
        left = time_left(job, state.snapshot, state.now)
        until = f" for about {format_duration(left.seconds)}" if left.reliable else ""
        paused = f" while paused, and then {format_size(promised_mib(job, card))}" if job.pause else ""
        pausing = "" if reclaimer is None else _if_paused(job, card, reclaimer)
        parts.append(f"{job.user}'s job {job.id} holds {held}{paused}{until}{pausing}")
    for outsider in card.outsiders:
        pid = f" (pid {outsider.pid})" if outsider.pid else ""
        parts.append(f"{_name(outsider)}{pid} holds {format_size(outsider.mib)} outside the queue")
    parts += [
        f"kept for job {reservation.job.id}" for reservation in state.reservations if card.index in reservation.cards
    ][:1]
    return f"GPU {card.index}: {'; '.join(parts)}"


LEAST_MIB = 1024  # little but a CUDA context fits in less
STEP_MIB = 512
LEAST_S = 60
ROUND_TIMES_S = (1800, 600, 300, 60)


def smaller_request(job: WaitingJob, state: Round) -> str | None:
    """The options to change so that the job would start now."""
    smaller = _smaller(job, need_of(job, state.snapshot), state)
    return _time_that_pauses(job, state) or next(
        (options for options, resources in smaller if _would_start(replace(job, resources=resources), state)), None
    )


def _would_start(job: WaitingJob, state: Round) -> bool:
    candidate, need = candidate_for(job, state.snapshot), need_of(job, state.snapshot)
    found = state.open_gpus(job, need, candidate.duration.seconds)
    return not isinstance(found, Obstacle) or state.reclaim(candidate, need) is not None


def _time_that_pauses(job: WaitingJob, state: Round) -> str | None:
    """The longest round time limit with which other jobs would pause for it."""
    short_s = state.snapshot.rules.short_s
    for seconds in (short_s, *(each for each in ROUND_TIMES_S if each < short_s)) if state.reclaims else ():
        if seconds < (job.resources.time_s or math.inf):
            changed = replace(job, resources=job.resources.but(time_s=seconds))
            if state.reclaim(candidate_for(changed, state.snapshot), need_of(changed, state.snapshot)):
                return f"--time {format_duration(seconds)}"
    return None


def _smaller(job: WaitingJob, need: Need, state: Round) -> Iterator[tuple[str, Resources]]:
    """Smaller requests to try, the smallest change first."""
    asked, node = job.resources, state.node
    windows = [reservation.window_s for reservation in state.reservations]
    windows += [booking.begins_at - state.now for booking in barring(job, state.snapshot, state.now)]
    for window_s in sorted(windows, reverse=True):
        # A tenth is left over, so that the advice still holds by the time that it is typed.
        step_s = 3600 if window_s > 6 * 3600 else LEAST_S
        seconds = window_s * 0.9 // step_s * step_s
        if 0 < seconds < (asked.time_s or window_s):
            yield f"--time {format_duration(seconds)}", asked.but(time_s=seconds)
    if state.snapshot.bookings and (short_s := state.snapshot.rules.short_s) < (asked.time_s or math.inf):
        yield f"--time {format_duration(short_s)}", asked.but(time_s=short_s)
    if asked.ram_mib and LEAST_MIB <= (ram_mib := _rounded(node.ram_mib)) < asked.ram_mib:
        yield f"--ram {format_size(ram_mib)}", asked.but(ram_mib=ram_mib)
    rooms = {_rounded(capacity.room_mib) for capacity in node.gpus_for(job)}
    reclaimer = _reclaimer(job, state)
    rooms |= {_rounded(reclaimer.most_room(capacity)) for capacity in node.gpus_for(job)}
    rooms |= {
        _rounded(vacancy.spare_mib) for reservation in state.reservations for vacancy in reservation.cards.values()
    }
    sizes = [mib for mib in sorted(rooms, reverse=True) if LEAST_MIB <= mib < (need.mib or mib + 1)]
    for gpus in range(asked.gpus, 0, -1):
        fewer = [f"--gpus {gpus}"] if gpus < asked.gpus else []
        if fewer:
            yield fewer[0], asked.but(gpus=gpus)
        for mib in sizes:
            options = " ".join([*fewer, f"--mem {format_size(mib)}"])
            yield options, asked.but(gpus=gpus, mem_mib=mib, auto_mem=False)


def _rounded(mib: float) -> int:
    return int(max(0, mib) // STEP_MIB) * STEP_MIB


# Each round of looking ahead costs time, and is less accurate than the last.
MOST_ROUNDS = 40


def start_times(snapshot: Snapshot, now: float, job_ids: Collection[int]) -> dict[int, float]:
    """A job with no reliable duration is assumed never to end, so the jobs that wait for it get no estimate."""
    estimates = {job.id: time_left(job, snapshot, now) for job in snapshot.running}
    ends = {job_id: now + estimate.seconds for job_id, estimate in estimates.items() if estimate.reliable}
    recent = replace(snapshot.recent, at=now)
    running = list(snapshot.running)
    starts: dict[int, float] = {}
    for _ in range(MOST_ROUNDS):
        for start in plan(replace(snapshot, running=tuple(running), recent=recent), now, starts).starts:
            job = snapshot.backlog[start.job]
            starts[job.id] = now
            running.append(as_running(job, start.gpus, start.reserved_mib, now))
            if (estimate := duration(job, snapshot)).reliable:
                ends[job.id] = now + estimate.seconds
        if not ends or all(job_id in starts for job_id in job_ids):
            break
        now = min(ends.values())
        recent = advanced(recent, snapshot.cards, running, now, snapshot.rules)
        running = [job for job in running if job.id not in ends or ends[job.id] > now]
        ends = {job_id: at for job_id, at in ends.items() if at > now}
    return starts
