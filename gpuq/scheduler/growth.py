"""How far each `--mem auto` job on a card may grow: by its part of the room that is promised to nobody."""

from collections.abc import Sequence

from gpuq.scheduler.capacity import held_mib, promised_mib
from gpuq.scheduler.snapshot import Card, RunningJob


def allowances(card: Card, running: Sequence[RunningJob]) -> dict[int, int]:
    """By job. They can all be used at once. The parts go by the jobs' sizes, since jobs grow by a factor."""
    promised = {job.id: promised_mib(job, card) for job in running}
    room_mib = card.capacity_mib - sum(outsider.mib for outsider in card.outsiders)
    automatic = [job for job in running if job.resources.auto_mem and card.index in job.gpus]
    growing = {job.id: promised[job.id] for job in automatic if not job.fixed_cap}
    guests = {job.id for job in running if job.short and not job.pause and card.index in job.gpus}
    if guests and sum(promised.values()) > card.capacity_mib:
        # A paused job cannot go on until they leave, so they may have all that it has given back.
        growing = {job_id: mib for job_id, mib in growing.items() if job_id in guests}
        room_mib = max(0, room_mib - sum(held_mib(job, card) for job in running))
    else:
        room_mib = max(0, room_mib - sum(promised.values()))
    total_mib = max(1, sum(growing.values()))
    return {job.id: promised[job.id] + room_mib * growing.get(job.id, 0) // total_mib for job in automatic}
