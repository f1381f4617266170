"""Many jobs under one id. Its members take the ids that follow its own."""

from bisect import bisect_left

from pydantic import Field

from gpuq.models.base import FORMAT, Record
from gpuq.models.job import Job
from gpuq.models.request import Grid, sweep_variable
from gpuq.models.states import State


class Sweep(Record):
    """A member gets its own record only shortly before it can start, so submitting any sweep takes one write."""

    format: int = FORMAT
    id: int
    template: Job  # its state and result are those of the members that have no record yet
    size: int
    max_running: int | None = None
    made: int = 0  # members before this position have records
    made_early: tuple[int, ...] = ()  # sorted positions of later members that got records, to be changed singly
    ended: dict[State, int] = Field(default_factory=dict)  # among members with records
    ended_at: float | None = None

    @property
    def unmade(self) -> int:
        return self.size - self.made - len(self.made_early)

    @property
    def member_ids(self) -> range:
        return range(self.id + 1, self.id + 1 + self.size)

    def has_record(self, job_id: int) -> bool:
        position = job_id - self.id - 1
        place = bisect_left(self.made_early, position)
        return position < self.made or self.made_early[place : place + 1] == (position,)

    def count(self, state: State) -> int:
        """How many members have ended in this state."""
        return self.ended.get(state, 0) + (self.unmade if self.template.state is state else 0)

    @property
    def result(self) -> State | None:
        if sum(self.count(state) for state in State if state.ended) < self.size:
            return None
        return next(state for state in (State.FAILED, State.CANCELLED, State.SUCCEEDED) if self.count(state))

    def member(self, grid: Grid, job_id: int) -> Job:
        position, first_run = job_id - self.id - 1, self.template.rerun_of
        values = grid.values_at(position)
        command = self.template.command
        argv = grid.argv_at(position, command.argv)
        output = command.output and grid.fill(command.output, values)
        variables = {sweep_variable(name): value for name, value in values.items()}
        return self.template.but(
            id=job_id,
            name=grid.fill(self.template.name, values)[:100],
            sweep=self.id,
            rerun_of=first_run and first_run + 1 + grid.combination(position),
            command=command.but(argv=argv, output=output),
            variables=variables,
        )
