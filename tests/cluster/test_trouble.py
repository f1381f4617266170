"""Other versions, odd servers, long queues, and hosts that are away."""

import json

import pytest

from gpuq.cluster import store as shared
from gpuq.cluster.messages import Question, Response
from gpuq.errors import Unavailable
from gpuq.models.request import Account
from gpuq.protocol import Cancel
from tests.box import DEADLINE_S, GATED, GPUQ, until
from tests.cluster.site import OTHER_USER, USER, glance
from tests.cluster.test_hosts import ONE_GPU, running

SHARED_QUEUE = "rq:queue:waiting-any"


def test_records_of_another_version_and_a_redis_without_config_stop_nothing(site):
    site.kill_redis()
    site.start_redis("--rename-command", "CONFIG", "")
    newer = json.dumps({"format": 99})
    site.redis.xadd(shared.PAST_RUNS, {"host": "z", "lesson": newer})
    site.redis.hset(shared.HEARTBEATS, "z", newer)
    site.redis.hset(shared.FORWARDED_JOBS, 900, newer)
    site.redis.rpush(SHARED_QUEUE, "900-1")
    (a,) = site.run("a", ONE_GPU, hosts={"default": "any"})
    job = a.ended(a.submit("true", user=USER))
    assert (job.state, job.resources.host) == ("succeeded", "any")
    assert "Another version of gpuq runs on z" in a.gpuq("status").stdout
    assert a.gpuq("run", "echo", "here", user=USER).stdout == "here\n" and a.show(job.id + 1).resources.host is None

    site.redis.delete(shared.LAST_ID)
    assert int(until(lambda: a.gpuq("submit", "--quiet", "true", code=None).stdout, "a submit")) == job.id + 2


def test_hosts_join_an_emptied_redis_again_and_still_wait_for_each_others_jobs(site):
    a, b = site.run("ab", ONE_GPU)
    first = b.submit(*GATED, user=USER)
    second = a.submit("--after", first, "true", user=USER)
    until(lambda: site.redis.scard(shared.WANTED + "b"), "a to ask for the ending")
    # As a host finds it after a quick restart, if another has joined again first.
    site.redis.pipeline().flushall().set(shared.LAST_ID, second).execute()
    until(lambda: site.redis.hlen(shared.MEMBERS) == site.redis.hlen(shared.HEARTBEATS) == 2, "both to join again")
    (site.work / "go").touch()
    assert a.ended(second).state == "succeeded"


def test_a_restart_of_the_daemon_passes_no_quota(site):
    a, b = site.run("ab", ONE_GPU, scheduling={"user_quotas": {USER: {"gpus": 1}}})
    first = b.submit(*GATED, user=USER)
    until(lambda: any(line.id == first and line.started_at for line in glance(a).jobs), "a to hear of it")
    second = a.submit("true", user=USER)
    a.gpuq("daemon", "stop")
    assert "quota" in (site.start(a).show(second).message or "")

    a.gpuq("daemon", "stop")
    site.kill_redis()
    assert site.start(a).ended(second).state == "succeeded"  # cut off, it carries on
    assert "shared Redis" in a.refusal("submit", "--host", "b", "true", code=1)
    site.start_redis()


def test_a_job_that_has_left_this_hosts_history_cannot_be_waited_for(site):
    a, b = site.run("ab", ONE_GPU)
    b.configure(history={"keep": "1s"})
    b.gpuq("daemon", "stop")
    site.start(b)
    job = a.submit("--host", "b", "true", user=USER)
    until(lambda: "no longer in the history" in b.gpuq("show", job, code=None).stderr, "b to forget it")
    assert "no longer in the history" in b.refusal("submit", "--after", job, "true")


def test_a_host_claims_no_change_to_a_job_that_has_just_left_it(site):
    a, _ = site.run("ab", ONE_GPU)
    job = running(a, a.submit("--host", "b", "sleep", "600", user=USER)).id
    root, body = Account(name="root", uid=0, gid=0, groups=()), Cancel(ids=(job,)).encode().decode()
    late = Question(token="t", sender="c", account=root, is_admin=True, label="Cancel", body=body)
    with site.redis.pubsub() as channel:
        channel.subscribe(shared.RESPONSES + "c")
        until(channel.get_message)
        site.redis.publish(shared.QUESTIONS + "a", late.encode())
        assert "has moved" in (Response.decode(until(channel.get_message)["data"]).failure or "")


def test_a_relayed_request_with_an_unknown_field_is_refused(site):
    (a,) = site.run("a", ONE_GPU)
    job = running(a, a.submit("sleep", "600", user=USER)).id
    root, body = Account(name="root", uid=0, gid=0, groups=()), f'{{"ids": [{job}], "only_if_idle": true}}'
    newer = Question(token="t", sender="c", account=root, is_admin=True, label="Cancel", body=body)
    with site.redis.pubsub() as channel:
        channel.subscribe(shared.RESPONSES + "c")
        until(channel.get_message)
        site.redis.publish(shared.QUESTIONS + "a", newer.encode())
        refusal = Response.decode(until(channel.get_message)["data"]).refusal
    assert "On a: This daemon knows no only_if_idle" in (refusal or "")
    running(a, job)


@pytest.mark.slow
def test_the_tail_of_a_long_queue_waits_at_home_and_holds_up_nobody(site):
    a, b = site.run("ab", ONE_GPU, limits={"requests_a_second": 10_000})
    request = a.request(["true"])
    for _ in range(100):  # root's, which b never takes
        a.queue(["true"], resources=request.resources.but(host="b"))
    assert a.ended(a.submit("--host", "b", "true", user=USER)).state == "succeeded"
    assert site.redis.llen(SHARED_QUEUE) == 64
    until(lambda: glance(b).waiting == 100, "every job to be counted once")
    assert [host.counts for host in glance(b).hosts] == [{"queued": 100}, {}]
    b.gpuq("cancel", "--all")
    until(lambda: not glance(a).counts and not site.redis.llen(SHARED_QUEUE), "all to be cancelled")


@pytest.mark.slow
def test_a_waiter_follows_a_job_to_another_host_and_here_is_where_it_is_typed(site):
    a, b = site.run("ab", ONE_GPU)
    a.gpuq("drain")
    job = a.submit("sh", "-c", "exit 7", user=USER)
    follower = a.popen(GPUQ, "logs", "--follow", job, user=USER)
    waiter = a.popen(GPUQ, "wait", job)
    assert "has not started" in follower.stderr.readline()
    a.gpuq("status")  # by when the waiter has connected too
    b.gpuq("edit", job, "--host", "here", user=USER)
    assert waiter.wait(DEADLINE_S) == 7 and follower.wait(DEADLINE_S) == 0 and a.show(job).host == "b"


@pytest.mark.slow
def test_a_cancel_does_all_it_can_while_a_host_or_redis_is_away(site):
    a, b, c = site.run("abc", ONE_GPU)
    sweep = a.submit("--host", "any", "--array", "1-50", "sleep", "600", user=USER)
    a.when(sweep, lambda view: view.counts.get("running") == 3, "to fill every host")
    until(lambda: len(glance(a).jobs) == 3, "a to hear of it")
    site.link(b, up=False)
    until(lambda: any(host.silence for host in glance(a).hosts), "b to be missed")
    assert "on b, which is unreachable" in a.refusal("cancel", "--all", user=USER, code=1)
    a.when(sweep, lambda view: view.counts == {"running": 1, "cancelled": 49}, "to end everywhere but on b")

    others = c.submit("--host", "any", "--array", "1-50", "sleep", "600", user=OTHER_USER)
    until(lambda: (jobs := glance(c).jobs) and [j for j in jobs if j.host == "c" and j.sweep == others], "c to fill")
    site.kill_redis()
    assert "try again later" in c.refusal("cancel", others, user=OTHER_USER, code=1)
    until(lambda: not glance(c).here.counts.get("running"), "the member on c to end")
    site.start_redis()


@pytest.mark.slow
def test_a_job_that_was_taken_and_not_stored_runs_once_its_host_is_back(site):
    a, b = site.run("ab", ONE_GPU)
    b.kill("daemon")
    job = a.submit("--host", "b", "sh", "-c", "echo $TOKEN >> ran; sleep 600", user=USER, env={"TOKEN": "kept"})
    until(lambda: site.redis.llen(SHARED_QUEUE), "the job to be posted")
    assert site.redis.eval(shared._TAKE, 0, "b", job, 1, USER, 0, "")  # as if b had died of the answer
    site.start(b)
    running(b, job)
    assert until(lambda: (ran := site.work / "ran").exists() and ran.read_text()) == "kept\n"
    until(lambda: not site.redis.hlen(shared.ENVIRONMENTS), "the environment to be erased")


@pytest.mark.slow
def test_a_host_that_will_not_return_is_retired_and_its_name_is_free_again(site):
    a, b = site.run("ab", ONE_GPU)
    job = a.submit("--host", "b", "sleep", "600", user=USER)
    running(a, job)
    after, next_there = a.submit("--after-any", job, "true"), a.submit("--host", "b", "true", user=USER)
    assert "still answers" in a.refusal("retire", "b")
    assert "Only an administrator" in a.refusal("retire", "b", user=USER)
    assert "no host z" in a.refusal("retire", "z")
    b.kill(None)
    until(lambda: any(host.silence for host in glance(a).hosts), "b to be missed")
    a.gpuq("retire", " B")
    assert a.ended(after).state == "succeeded" and "retired" in a.refusal("wait", job)
    a.when(next_there, lambda view: "b is retired" in view.message, "to say why it waits")
    until(lambda: [host.name for host in glance(a).hosts] == ["a"], "b to leave the status")
    site.redis.srem(shared.RETIRED, "b")  # as a new b does on joining, before a has heard of it
    with pytest.raises(Unavailable, match="unreachable"):
        a.show(job)
    site.start(site.join(site.add("new", ONE_GPU), name="b"))
    assert a.ended(next_there).host == "b"
    assert " of b. " in a.gpuq("rerun", next_there, user=USER).stdout


@pytest.mark.slow
def test_a_cancel_of_all_claims_no_job_that_it_could_not_reach(site):
    a, b = site.run("ab", ONE_GPU)
    running(a, a.submit("--host", "b", "sleep", "600", user=USER))
    b.kill("daemon")
    assert a.refusal("cancel", "--all", user=USER, code=1).startswith("gpuq: Jobs on b")
