"""A job may change between the steps of one read."""

import asyncio
import json
from types import SimpleNamespace

from gpuq.cli import status as command
from gpuq.client.connection import Client
from gpuq.daemon.lookup import Lookup
from gpuq.daemon.requests.search import Searches
from gpuq.models.states import State
from gpuq.protocol import Search
from gpuq.store.search_index import Hits
from tests.test_packed import table_of, waiting_job


def test_status_lists_a_job_that_leaves_the_queue_between_its_requests(box, monkeypatch, capsys):
    ids = [box.queue(["true"], held=True) for _ in range(12)]
    requests, send = [], Client.send

    def cancel_before_the_second(client, request):
        requests.append(request)
        if len(requests) == 2:
            box.gpuq("cancel", ids[-1])
        send(client, request)

    monkeypatch.setenv("GPUQ_HOME", str(box.home.folder))
    monkeypatch.setattr(Client, "send", cancel_before_the_second)
    monkeypatch.setattr(command, "JOBS_A_WRITE", 5)
    monkeypatch.setattr(command, "gc", SimpleNamespace(disable=lambda: None))
    command.status(json=True)
    listed = [(job["id"], job["state"]) for job in json.loads(capsys.readouterr().out)["jobs"]]
    assert listed == [*((job_id, "held") for job_id in ids[:-1]), (ids[-1], "cancelled")]


def test_a_search_describes_a_job_as_it_is_after_the_last_read(monkeypatch):
    job = waiting_job(2, sweep=1, variables={"GPUQ_SWEEP_SEED": "1"})
    table = table_of([job])

    async def hits(*_):
        return Hits([job.id], 1)

    async def hold_while_reading(*_):
        table.put(job.but(state=State.HELD))
        return {}

    def line_fields(jobs):
        fields = {"id", "name", "state", "resources", "submitted_at"}
        return [each.model_dump(include=fields) | {"user": each.account.name} for each in jobs]

    monkeypatch.setattr(Searches, "_hits", hits)
    viewer = SimpleNamespace(line_fields=line_fields, sweeps=list)
    caller = SimpleNamespace(for_viewing=lambda _: caller, may_see=lambda _: True, owns=lambda _: True)
    searches = Searches(SimpleNamespace(read=hold_while_reading), Lookup(None, None, table), lambda _: viewer)
    found = asyncio.run(searches.search(caller, Search()))
    assert [each.state for each in found.jobs] == [State.HELD]
