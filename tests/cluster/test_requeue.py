"""Requeueing, preemptible jobs and bookings across hosts."""

from tests.box import until
from tests.cluster.site import USER

COUNTER = ["sh", "-c", "echo attempt $GPUQ_ATTEMPT of {index}; exec sleep 600"]


def test_a_preemptible_sweep_passes_the_quota_and_is_requeued_on_every_host(site):
    a, b = site.run("ab", [11264], scheduling={"user_quotas": {USER: {"gpus": 1}}})
    sweep = a.submit("--host", "any", "--preemptible", "--begin", "1s", "--array", "1-2", *COUNTER, user=USER)
    members = (sweep + 1, sweep + 2)

    def running(attempt):
        views = [a.show(job) for job in members]
        return all((view.state, view.attempt) == ("running", attempt) for view in views) and [v.host for v in views]

    hosts = until(lambda: running(1), "both to run")
    assert sorted(hosts) == ["a", "b"]
    assert "cannot pause now" in a.refusal("pause", members[hosts.index("b")], user=USER)
    assert b.gpuq("requeue", sweep, user=USER).stdout == f"Requeued jobs {members[0]}, {members[1]}.\n"
    assert until(lambda: running(2), "both to run again") == hosts

    booking = a.gpuq("book", "--begin", "1h", "--time", "1h", user=USER).stdout.split()[1].rstrip(":")
    until(lambda: "GPU 0 of a" in b.gpuq("book").stdout, "the other host to hear of the booking")
    assert [each.host for each in b.status().bookings] == ["a"]
    assert "quota of 1" in b.refusal("book", "--begin", "90m", "--time", "1h", user=USER)
    assert "cancel it there" in b.refusal("book", "--cancel", booking, user=USER)
