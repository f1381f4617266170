"""The request that finds jobs, and the index behind it."""

import csv
import json
import time
from datetime import date, datetime

import pytest

from gpuq.client.history import parse_criteria, parse_past
from gpuq.errors import Refused
from gpuq.models.found import Found
from gpuq.models.request import Grid
from gpuq.models.search import Criteria
from gpuq.protocol import Cancel, Hold, Message, Search
from tests.box import until


def found(box, offset=0, limit=200, before=None, public=False, **criteria):
    request = Search(criteria=Criteria(**criteria), offset=offset, limit=limit, before=before, public=public)
    return box.ask(request, Found)


def ids(box, **criteria):
    page = found(box, **criteria)
    assert [job.id for job in page.jobs] == list(page.ids) and page.total == len(page.ids)
    return list(page.ids)


def test_jobs_are_found_in_every_state_and_by_every_criterion(box):
    good, bad = (box.ended(box.queue([word], name=name)) for word, name in [("true", "Träin[1]"), ("false", "eval")])
    box.gpuq("drain")
    grid = Grid(parameters={"lr": ("0.1", "0.2"), "seed": tuple(map(str, range(40)))})
    sweep = box.queue(["true"], name="lr{lr}-{seed}{x}", grid=grid)
    request = box.request(["true"], name="eval-2", held=True)
    held = box.queue(["true"], name="eval-2", held=True, command=request.command.but(folder=f"{box.work}2"))
    box.ask(Hold(ids=(sweep + 60,)), Message)
    members = list(range(sweep + 80, sweep, -1))
    everything = [held, *members, bad.id, good.id]

    assert ids(box) == everything
    for offset in (0, 20, 45, 80, 90):
        page = found(box, offset=offset, limit=10)
        assert (list(page.ids), page.total) == (everything[offset : offset + 10], len(everything))
    assert list(found(box, before=sweep + 62, limit=3).ids) == [sweep + 61, sweep + 60, sweep + 59]
    assert ids(box, names=["TRÄIN[1]"]) == [good.id]
    assert ids(box, names=["ev?l*", "none"]) == [held, bad.id]
    assert ids(box, names=["lr*-7{x}"]) == [sweep + 48, sweep + 8]
    assert ids(box, states=["held"]) == [held, sweep + 60]
    assert ids(box, reasons=["error"]) == [bad.id]
    assert ids(box, users=["nobody"]) == [] and ids(box, users=[good.user], mine=True) == everything
    assert ids(box, since=bad.ended_at, until=bad.ended_at) == [bad.id]
    assert ids(box, sweep=sweep) == ids(box, ids=[sweep]) == members
    assert ids(box, ids=[good.id, sweep + 70]) == [sweep + 70, good.id]
    assert ids(box, folder=str(box.work)) == everything[1:] and ids(box, folder="/") == everything
    whole = found(box, whole_sweeps=True, states=["queued", "failed"])
    assert (whole.ids, whole.sweeps[0].size) == ((sweep, bad.id), 80)

    mine, public = (found(box, ids=[sweep + 48], public=public).jobs[0] for public in (False, True))
    assert (mine.parameters, mine.folder) == ({"lr": "0.2", "seed": "7"}, str(box.work))
    assert (public.parameters, public.folder, public.argv, public.log) == ({}, None, None, None)
    assert ids(box, folder="/", public=True) == []

    box.ask(Cancel(ids=(sweep,)), Message)
    assert ids(box, states=["cancelled"]) == members
    assert found(box, ids=[sweep + 80]).jobs[0].parameters == {"lr": "0.2", "seed": "39"}
    again = int(box.gpuq("rerun", sweep, "--failed", "--quiet").stdout)
    assert ids(box, names=["lr0.2-39*"]) == [again + 80, sweep + 80]


@pytest.mark.parametrize("fault", ["absent", "damaged", "behind"])
def test_the_index_is_built_again_and_forgets_what_the_history_does(make_box, fault):
    box = make_box(history={"keep_environments": "1s"}).start()
    first = box.ended(box.queue(["true"])).id
    assert ids(box) == [first]
    earlier = {path: path.read_bytes() for path in box.home.private.glob("search.sqlite*")}
    second = box.ended(box.queue(["true"])).id
    assert ids(box) == [second, first]
    box.kill("daemon")
    for path, content in earlier.items():
        path.unlink() if fault == "absent" else path.write_bytes(content if fault == "behind" else b"x" * 9000)
    box.start()
    assert ids(box) == [second, first]
    box.configure(history={"keep_jobs": 1})
    until(lambda: found(box).total == 1, "the first to be pruned")
    assert ids(box) == [second]


def test_periods_and_states_are_read_as_people_write_them():
    midnight = datetime.combine(date.today(), datetime.min.time()).timestamp()
    assert parse_past(" Yesterday ", "--until", end_of_day=True) == parse_past("today", "--since") == midnight
    assert parse_past("0:30", "--since") == midnight + 1800
    assert parse_past("2027-01-05t08:00Z", "--since") == 1799136000
    assert parse_past("2 hours ago", "--since") == pytest.approx(time.time() - 7200, abs=60)
    assert parse_criteria(states=["Waiting, FAILED"]).states == ("queued", "held", "failed")
    assert parse_criteria(states=["OUT_OF_MEMORY"]).reasons == ("out-of-memory",)
    for bad in ({"since": "3"}, {"until": "2027-13-01"}, {"since": "1h", "until": "2h"}, {"states": ["x"]}):
        with pytest.raises(Refused):
            parse_criteria(**bad)


def test_history_prints_a_table_json_and_csv_and_keeps_commands_private(lab):
    sweep = lab.submit("--hold", "--name", "=cmd|{index}", "--array", "1-250", "echo", "secret", user="daemon")
    own = lab.submit("--hold", "true", user="bin")
    done = lab.gpuq("history", user="bin")
    assert [line.split()[:3] for line in done.stdout.splitlines()[1:3]] == [
        [str(own), "bin", "true"],
        [str(sweep + 250), "daemon", "=cmd|250"],
    ]
    assert done.stdout.count("\n") == 31 and "of 251 jobs" in done.stderr
    exported = lab.gpuq("history", "--user", "Daemon", "--all", "--csv", user="bin").stdout
    rows = list(csv.DictReader(exported.splitlines()))
    assert [row["name"] for row in rows] == [f"'=cmd|{n}" for n in range(250, 0, -1)] and "secret" not in exported
    for user, total in (("bin", 1), (None, 251)):
        listed = json.loads(lab.gpuq("history", "--folder", ".", "--json", "-n", "1", user=user).stdout)
        assert (listed["total"], [job["id"] for job in listed["jobs"]]) == (total, [own])
    assert "no job of yours" in lab.refusal("cancel", "true")
    assert "only they" in lab.refusal("compare", sweep, user="bin")
