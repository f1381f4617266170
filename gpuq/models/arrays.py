"""A large array in few words, for Slurm's commands, which tools run every few seconds."""

from gpuq.models.base import Record
from gpuq.models.found import FoundJob
from gpuq.models.spec import Id


class GroupArray(Record):
    """Answered with `ArrayGroups`, of the array's jobs on this host. Any that are in no group must be searched for."""

    id: Id
    succeeded: bool = False  # also group those, though their times differ


class JobGroup(Record):
    """Jobs of an array with the same name and state. Their commands, logs and messages can differ."""

    first: FoundJob
    indices: dict[int, int]  # by id

    def job(self, job_id: int) -> FoundJob:
        return self.first.model_copy(update={"id": job_id, "array_index": self.indices[job_id]})


class ArrayGroups(Record):
    groups: tuple[JobGroup, ...] = ()
