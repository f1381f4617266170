"""Reruns and edits keep jobs in order across hosts, or are refused."""

from tests.cluster.site import USER


def test_what_another_host_may_have_rerun_is_not_taken_for_done(site):
    a, b = site.run("ab", [11264])
    train = b.submit("true", user=USER)
    evaluate = a.ended(a.submit("--after", train, "true", user=USER)).id
    blocker = b.submit("sleep", "600", user=USER)
    b.worker_of(blocker)
    again = int(b.gpuq("rerun", "-q", train, user=USER).stdout)
    assert "give --after" in a.refusal("rerun", evaluate, user=USER)
    follower = int(a.gpuq("rerun", "-q", evaluate, "--after", again, user=USER).stdout)
    assert a.show(follower).message == f"after job {again}"
    assert "across hosts" in a.refusal("edit", follower, "--after", blocker, user=USER)
    a.gpuq("edit", again, "--name", "elsewhere", user=USER)
    b.gpuq("cancel", blocker, user=USER)
    assert a.ended(follower).state == "succeeded" and a.show(follower).started_at >= a.show(again).ended_at
