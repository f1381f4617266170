"""A waiting job's place in line."""

import json
import re
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuq.daemon.job_table import JobTable
from gpuq.daemon.places import Places
from gpuq.models.request import Grid
from gpuq.models.settings import Scheduling
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.scheduler.estimator import Estimator
from gpuq.scheduler.snapshot import Snapshot
from gpuq.store.records import Changes, Saved, SavedState
from tests.box import GPUQ, simjob
from tests.views.past import ended_job
from tests.views.viewers import Dashboard, Terminal

WAITING = ended_job(1, "root", 0, 0).but(state=State.QUEUED, attempts=(), result=None, ended_at=None)
# A user, a priority, a number of jobs, and whether they are a sweep.
SUBMITS = st.tuples(st.sampled_from("abc"), st.integers(0, 1), st.integers(1, 60), st.booleans())


@settings(max_examples=25)
@given(st.lists(SUBMITS, min_size=1, max_size=5))
def test_each_place_is_given_once_and_in_its_owners_order(submits):
    table = JobTable(SimpleNamespace(changes=Changes()), Saved(SavedState(), [], [], [], [], []), lambda _: None)
    jobs, last_id = [], 0
    for user, priority, number, as_sweep in submits:
        job = WAITING.but(account=WAITING.account.but(name=user), priority=priority)
        if as_sweep:
            last_id += 1
            sweep = Sweep(id=last_id, template=job.but(id=last_id), size=number)
            table.add_sweep(sweep, Grid(parameters={"n": tuple(map(str, range(number)))}))
        for job_id in range(last_id + 1, last_id + 1 + number):
            jobs.append((user, -priority, job_id, sweep.id if as_sweep else None))
            if not as_sweep:
                table.put(job.but(id=job_id))
        last_id += number
    nothing = {"cards": (), "running": (), "cores": 1, "ram_mib": 1}
    places = Places(Snapshot(backlog=table.backlog, estimator=Estimator(), rules=Scheduling(), **nothing), 0, table)
    singly = {job_id: places.of(job_id, sweep_id) for _, _, job_id, sweep_id in sorted(jobs)}
    assert sorted(singly.values()) == list(range(1, len(jobs) + 1))
    for user in "abc":
        own = {job_id: singly[job_id] for owner, _, job_id, _ in sorted(jobs) if owner == user}
        assert list(own.values()) == sorted(own.values())
        assert places.of_user(user) == {job_id: place for job_id, place in own.items() if job_id in table.jobs}


def test_every_view_gives_the_same_places_and_jobs_start_in_that_order(make_box):
    box = make_box([11264]).start()
    blocker = box.queue(simjob(500))
    held = box.queue(["true"], held=True)
    jobs = [box.queue(["true"], priority=number % 3, name=f"n{number}") for number in range(60)]
    expected = sorted(jobs, key=lambda job: (-(jobs.index(job) % 3), job))
    places = {job: place for place, job in enumerate(expected, 1)}
    dashboard = Dashboard(box)

    listed = json.loads(box.gpuq("status", "--json").stdout)["jobs"][1:]
    assert [(job["id"], job["place"]) for job in listed] == [*places.items(), (held, None)]
    for options, number in (([], 10), (["--all"], 60)):
        rows = re.findall(r"(?m)^ +(\d+) +(\d+)  \S+ +n\d+ ", box.gpuq("status", *options).stdout)
        assert [(int(job), int(place)) for job, place in rows] == list(places.items())[:number]
    assert {job: box.show(job).place for job in jobs} == places
    assert "60 in line" in box.gpuq("show", expected[-1]).stdout
    assert "60 in line" in dashboard.words(f"/jobs/{expected[-1]}")
    for path, number in (("/", 20), ("/jobs?state=waiting", 50)):
        rows = re.findall(r"(\d+) n\d+ \S+ (?:\S+ \S+ asks 1 GPU queued #)?(\d+) ", dashboard.words(path))
        assert len(rows) == number and all(places[int(job)] == int(place) for job, place in rows)
    with Terminal(box, GPUQ, "top") as top:
        top.shows(rf"(?m)^ *{expected[1]} .* queued #2 ")

    box.gpuq("cancel", blocker, *expected[3:])
    started = [box.ended(job).started_at for job in expected[:3]]
    assert started == sorted(started)
