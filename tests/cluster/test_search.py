"""Searches, names and calls of functions across hosts."""

import asyncio
import json
import sys
from types import SimpleNamespace

from gpuq.cluster.search import search_all_hosts
from gpuq.models.found import Found
from gpuq.protocol import Search
from tests.box import until
from tests.cluster.site import USER

CALLS = """
import gpuq
with gpuq.Executor(host="b") as executor:
    future = executor.submit(abs, -1)
    print(future.result(), future.job.info().host, *executor.map(lambda x: 2 * x, range(3)))
"""


def test_a_job_that_moves_while_a_silent_host_is_awaited_is_found():
    listed_here = [7]

    async def ask_here(*_):
        return Found(ids=tuple(listed_here), total=len(listed_here))

    async def ask_all(*_):
        answers = {"b": [Found(total=0)]}
        await asyncio.sleep(0)
        listed_here.clear()  # b has taken it
        return answers

    async def search():
        link = SimpleNamespace(roster=SimpleNamespace(unreadable=(), heartbeats=dict.fromkeys("bc")))
        here, relay = SimpleNamespace(ask=ask_here), SimpleNamespace(ask_all=ask_all)
        return await anext(search_all_hosts(here, link, relay, None, Search()))

    found = asyncio.run(search())
    assert (found.ids, found.silent_hosts) == ((7,), ("c",))


def test_each_job_is_found_once_from_any_host(site):
    a, b = site.run("ab", [11264])
    report = ["sh", "-c", "echo gpuq-result n={index}"]
    sweep = a.submit("--host", "b", "--name", "far", "--array", "1-3", *report, user=USER)
    a.gpuq("wait", "far", user=USER)
    rows = json.loads(a.gpuq("compare", "far", "--json", user=USER).stdout)["jobs"]
    assert [row["n"] for row in rows] == [1, 2, 3]
    assert a.popen(sys.executable, "-c", CALLS, user=USER).communicate(timeout=60) == ("1 b 0 2 4\n", "")

    handles = "trap 'echo saved' USR1; echo ready; while :; do sleep 0.1; done"
    busy = a.submit("--host", "b", "--name", "busy", "--array", "1-2", "sh", "-c", handles, user=USER)
    a.printed(busy + 1, "ready")
    assert "USR1" in a.gpuq("cancel", "--signal", "USR1", "busy", user=USER).stdout
    a.printed(busy + 1, "saved")
    everything = [any_id for any_id in range(busy + 2, 0, -1) if any_id not in (sweep, sweep + 5, busy)]
    for box in (a, b):
        until(lambda box=box: box.ask(Search(), Found).total == len(everything), "each job to be counted once")
        page = box.ask(Search(offset=1, limit=4), Found)
        assert [job.id for job in page.jobs] == everything[1:5] and page.jobs[0].state == "running"

    site.link(b, up=False)
    assert "no word from b" in a.gpuq("history", code=1).stderr
    assert "No word from b" in a.refusal("clean", "--older-than", "1s", "--yes", user=USER, code=1)
