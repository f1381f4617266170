"""The job table keeps a job that is on another host as a stub."""

from types import SimpleNamespace

import pytest

from gpuq.daemon.job_table import JobTable
from gpuq.models.job import Job, Route
from gpuq.models.states import State
from gpuq.store.records import Changes
from tests.scheduler.attempts import job

WAITING = job(attempts=(), environment="1000-digest-10")


def table_with_stub(place):
    """As format 1 stores it: a queued job whose trip names the place."""
    stored = f'{{"trip":{{"origin":"a","number":1,"away":"{place}"}},'.encode() + WAITING.encode()[1:]
    saved = SimpleNamespace(jobs=[Job.decode(stored)], sweeps=[], recent=[], recent_sweeps=[])
    return JobTable(SimpleNamespace(changes=Changes()), saved, lambda _: None)


@pytest.mark.parametrize(
    ("place", "state"), [("b", State.RUNNING), ("any", State.QUEUED), ("(unposted)", State.QUEUED)]
)
def test_a_stored_stub_has_its_true_state_and_is_no_job_of_this_host(place, state):
    table = table_with_stub(place)
    assert (table.stubs[7].place, table.stubs[7].state) == (place, state)
    assert table.is_open(7) and not table.jobs and not table.backlog and not table.counters.totals(None)


def test_a_job_that_this_host_takes_replaces_its_stub():
    table = table_with_stub("any")
    table.put(WAITING.but(route=Route(origin="a", number=1, taken=True)))
    assert not table.stubs and table.backlog.get(7) and table.counters.waiting("ann") == 1
