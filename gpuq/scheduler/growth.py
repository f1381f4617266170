"""How far each `--mem auto` job on a card may grow: by its part of the room that is promised to nobody."""

from collections.abc import Sequence

from gpuq.scheduler.capacity import promised_mib
from gpuq.scheduler.snapshot import Card, RunningJob


def allowances(card: Card, running: Sequence[RunningJob]) -> dict[int, int]:
    """By job. They can all be used at once. The parts go by the jobs' sizes, since jobs grow by a factor."""
    promised = {job.id: promised_mib(job, card) for job in running}
    room_mib = max(0, card.capacity_mib - sum(promised.values()) - sum(outsider.mib for outsider in card.outsiders))
    automatic = [job for job in running if job.resources.auto_mem and card.index in job.gpus]
    growing = {job.id: promised[job.id] for job in automatic if not job.fixed_cap}
    total_mib = max(1, sum(growing.values()))
    return {job.id: promised[job.id] + room_mib * growing.get(job.id, 0) // total_mib for job in automatic}
