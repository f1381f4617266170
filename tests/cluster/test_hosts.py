"""One queue across hosts."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from gpuq.cluster.store import CARDS
from gpuq.protocol import NOTHING_TO_CANCEL, Submitted
from tests.box import DEADLINE_S, GATE, GATED, GPUQ, peak_of, simjob, until
from tests.cluster.site import OTHER_USER, USER, glance

ONE_GPU = [11264]


def running(box, job):
    return box.when(job, lambda view: view.state == "running", "to start")


def test_jobs_run_where_they_are_told_and_any_host_answers_for_them(site):
    a, b, c = site.run("abc", ONE_GPU)
    here = a.submit("sleep", "600", user=USER)
    there = a.submit("--host", " B", "sh", "-c", "id -un; echo $TOKEN; exit 3", user=USER, env={"TOKEN": "hush"})
    c.gpuq("wait", there, user=USER, code=3)
    assert (here, there, c.show(here).host, c.show(there).host) == (1, 2, "a", "b")
    assert c.gpuq("logs", there, user=USER).stdout.startswith(f"{USER}\nhush\n")
    assert json.loads(c.gpuq("show", there, "--json", user=OTHER_USER).stdout)["argv"] is None
    assert f"is {USER}'s" in c.refusal("cancel", here, user=OTHER_USER)
    until(lambda: [line.id for line in c.status().jobs] == [here, there], "both to show on a third host")
    again = int(c.gpuq("rerun", there, "--quiet", user=USER).stdout)
    assert again == 3 and a.ended(again).host == "b"
    b.gpuq("cancel", here, user=USER)
    assert b.ended(here).state == "cancelled"
    (person,) = json.loads(c.gpuq("report", "--json").stdout)["people"]
    assert (person["user"], person["failed"], person["cancelled"]) == (USER, 2, 1)
    assert "There is no host d" in a.refusal("submit", "--host", "d", "true", user=USER)
    assert "no job 99" in a.refusal("show", 99)
    assert not site.redis.hlen("gpuq:lab:environments")


def test_a_sweep_spreads_and_dependencies_and_learned_memory_span_hosts(site):
    a, b, c = site.run("abc", ONE_GPU)
    first = b.submit(*GATED, user=USER)
    options = f"--host any --after {first} --array 1-40 --mem 5G".split()
    (site.work / "gated.sh").write_text('until [ -e spread ]; do sleep 0.05; done; exec "$@"')
    gated = "sh", "gated.sh"
    sweep = a.submit(*options, *gated, *simjob(2000, 0.3, tag="{index}"), user=USER)
    last = c.submit("--after", sweep, "--mem", "auto", *gated, *simjob(2000, 0.1, tag=0), user=USER)
    doomed = c.submit("--after", b.submit("--gpus", "0", "false", user=USER), "true", user=USER)
    assert c.ended(doomed).reason == "dependency" and not site.ledger()
    (site.work / "go").touch()
    until(lambda: a.show(sweep).counts == {"running": 6, "queued": 34}, "every host to fill")
    (site.work / "spread").touch()
    assert b.gpuq("wait", sweep).stdout == f"Sweep {sweep} ended: 40/40 succeeded.\n"
    assert c.ended(last).reserved_mib < 1.5 * peak_of(2000)
    starts = [line for line in site.ledger() if line["event"] == "start"]
    assert sorted(int(line["tag"]) for line in starts) == list(range(41))
    assert len({line["host"] for line in starts}) == 3


def test_jobs_in_the_shared_queue_can_be_seen_changed_and_cancelled_from_anywhere(site):
    a, b = site.run("ab", ONE_GPU)
    sweep = a.submit("--host", "any", "--array", "1-100", "--mem", "8G", "sleep", "600", user=USER)
    until(lambda: a.show(sweep).counts == {"running": 2, "queued": 98}, "both hosts to fill")
    job = a.submit("--host", "any", "--mem", "9G", "true", user=USER)
    b.when(job, lambda view: view.message.startswith("a, b: needs 9G"), "to say why")
    assert site.redis.llen("rq:queue:waiting-any") == 33
    assert f"is {USER}'s" in b.refusal("hold", job, user=OTHER_USER)
    b.gpuq("hold", job, user=USER)
    assert a.show(job).state == "held"
    a.gpuq("edit", job, "--mem", "1G", "--time", "1m", user=USER)
    a.gpuq("release", job, user=USER)
    assert a.ended(job).state == "succeeded"
    assert b.gpuq("show", sweep, "--all", user=USER).stdout.count("  running  ") == 2
    assert b.gpuq("cancel", sweep, user=USER).stdout == f"Cancelled sweep {sweep}.\n"
    assert b.ended(sweep).counts == {"cancelled": 100}
    for asker, whose in ((USER, []), (None, ["--user", USER])):
        jobs = [box.submit("--host", "any", "sleep", "600", user=USER) for box in (a, a, b, b)]
        a.gpuq("cancel", "--all", *whose, user=asker)
        assert [b.ended(job).state for job in jobs] == ["cancelled"] * 4
    until(lambda: not a.status().counts and not b.status().counts, "nothing to be left")


def test_a_host_leaves_what_could_not_run_there_and_says_why(site):
    a, b = site.run("ab", ONE_GPU)
    for disk in (site.folder / "local", a.folder / "local"):
        (disk / "project").mkdir()
        (disk / "tool").write_text("#!/bin/sh\n")
        (disk / "tool").chmod(0o755)
    reasons = {
        a.submit("--host", "b", "true"): "b: root is a system account",
        a.submit("--host", "b", "true", user=USER, cwd=site.folder / "local/project"): "b: its folder is not there",
        a.submit("--host", "b", site.folder / "local/tool", user=USER): "b: its program is not there",
    }
    (site.work / "script.sh").write_text("#SBATCH --gpus=1\ntrue\n")
    (site.folder / "local/state").mkdir()
    (site.folder / "local/state").chmod(0o777)
    as_user = ["env", f"XDG_STATE_HOME={site.folder}/local/state", GPUQ, "submit", "--quiet", "--host", "b"]
    copied = int(a.popen(*as_user, "./script.sh", user=USER).communicate()[0])
    reasons[copied] = "b: its code's copy is not there"
    for job, reason in reasons.items():
        a.when(job, lambda view, reason=reason: view.message == reason, f"to say {reason}")
    anywhere = a.submit("--host", "any", site.folder / "local/tool", user=USER)
    assert a.ended(anywhere).host == "a"
    b.gpuq("edit", 1, "--name", "renamed")
    a.when(1, lambda view: view.name == "renamed" and view.message == reasons[1], "to be posted again")
    assert "system account" in b.refusal("rerun", a.ended(a.submit("true")).id)

    (b.folder / "local/out").mkdir(0o777)
    (b.folder / "local/out").chmod(0o777)
    (site.folder / "local/out").mkdir()
    (site.folder / "local/out").chmod(0o777)
    unseen = a.ended(a.submit("--host", "b", "--output", site.folder / "local/out/log", "true", user=USER))
    assert "is on b" in a.refusal("logs", unseen.id, user=USER)
    (site.folder / "local/out/log").write_text("of another job, long ago")
    os.utime(site.folder / "local/out/log", (0, 0))
    assert "is on b" in a.refusal("logs", unseen.id, user=USER)


@pytest.mark.slow
def test_quotas_fair_share_and_a_sweeps_bound_span_hosts(site):
    a, b, c = site.run("abc", ONE_GPU, scheduling={"user_quotas": {USER: {"gpus": 2}}})
    limited = a.submit("--host", "any", "--array", "1-6", *simjob(100, tag="{index}"), user=USER)
    a.when(limited, lambda view: view.message and "quota of 2" in view.message, "to meet the quota")
    assert len(until(lambda: (lines := site.ledger())[1:] and lines, "two to start")) == 2
    a.gpuq("cancel", limited)
    a.ended(limited)
    brief = simjob(200, 0.2, tag="one")
    bounded = b.submit("--host", "any", "--array", "1-3", "--max-running", "1", *brief, user=OTHER_USER)
    b.ended(bounded)
    events = [line["event"] for line in sorted(site.ledger(), key=lambda line: line["t"]) if line["tag"] == "one"]
    assert events == ["start", "end"] * 3

    gate = c.submit(*GATED)
    heavy = a.submit("sleep", "600", user=OTHER_USER)
    later, sooner = c.submit("true", user=OTHER_USER), c.submit("true", user=USER)
    until(lambda: heavy in [line.id for line in glance(c).jobs] and running(c, gate), "the use to be known")
    (site.work / "go").touch()
    assert c.ended(sooner).started_at < c.ended(later).started_at


def test_jobs_submitted_on_several_hosts_at_once_share_one_quota(site):
    boxes = site.run("abc", ONE_GPU, scheduling={"user_quotas": {"root": {"gpus": 1}}})
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda box: box.ask(box.request(GATED), Submitted), boxes))
    # `gpuq run` and `reserve` go by this answer when they may not wait.
    assert sorted(reply.state for reply in replies) == ["queued", "queued", "running"]
    for box, reply in zip(boxes, replies, strict=True):
        if reply.state == "queued":
            box.when(reply.id, lambda view: "quota of 1" in (view.message or ""), "to meet the quota")
    (site.work / "go").touch()
    jobs = [box.ended(reply.id) for box, reply in zip(boxes, replies, strict=True)]
    jobs.sort(key=lambda job: job.started_at)
    assert all(earlier.ended_at <= later.started_at for earlier, later in pairwise(jobs))


def test_cards_that_a_host_claimed_before_it_died_are_given_back(site):
    a, b = site.run("ab", ONE_GPU, scheduling={"user_quotas": {USER: {"gpus": 1}}})
    b.gpuq("daemon", "stop")
    site.redis.hset(CARDS + USER, "b", 1)
    job = a.submit("true", user=USER)
    assert a.show(job).state == "queued" and a.ended(a.submit("true", user=OTHER_USER)).state == "succeeded"
    site.start(b)
    assert a.ended(job).state == "succeeded"


@pytest.mark.slow
def test_a_host_that_is_cut_off_carries_on_and_settles_up(site):
    a, b = site.run("ab", ONE_GPU)
    job = a.submit("--host", "b", "sh", "-c", f"echo ran >> ran; {GATE}", user=USER)
    running(a, job)
    dependent, next_there = a.submit("--after", job, "true", user=USER), b.submit("true", user=USER)
    waiter = a.popen(GPUQ, "wait", job)
    site.link(b, up=False)
    until(lambda: any("b is unreachable" in (gpu.unavailable or "") for gpu in a.status().gpus), "b to show as cut off")
    assert "unreachable" in a.refusal("cancel", job, code=1)
    assert "Nothing was submitted" in b.refusal("submit", "true", code=1)
    report = a.gpuq("report", "--json")
    assert json.loads(report.stdout)["missing"] == ["b"] and "No word from b" in report.stderr
    assert "unreachable for" in a.gpuq("status").stdout
    assert a.gpuq("cancel", "--all", user=OTHER_USER).stdout == f"{NOTHING_TO_CANCEL}\n"
    (site.work / "go").touch()
    assert b.ended(next_there).state == "succeeded" and a.show(dependent).state == "queued"
    site.link(b, up=True)
    assert a.ended(dependent).state == "succeeded" and waiter.wait(DEADLINE_S) == 0
    assert (site.work / "ran").read_text() == "ran\n"


def test_a_lab_moves_over_whole_and_only_with_tls(site):
    old, other = site.add("old", ONE_GPU), site.add("other", ONE_GPU)
    for box in (old, other):
        site.start(box).ended(box.submit("true"))
    holding, waiting = old.submit(*GATED, user=USER), old.submit("true", user=USER)
    for box in (old, other):
        box.gpuq("daemon", "stop")
    assert "must use TLS" in site.join(old, redis="redis://10.77.0.1:6379").refusal("daemon", "start", "--lab", code=1)
    site.start(site.join(old))
    (new,) = site.run(["new"], ONE_GPU)
    assert [new.show(job).state for job in (1, holding, waiting)] == ["succeeded", "running", "queued"]
    new.gpuq("edit", waiting, "--host", "any", user=USER)
    assert new.ended(waiting).host == "new" and new.submit("true") == waiting + 1
    assert "only the first host" in site.start(site.join(other)).refusal("submit", "true", code=1)
