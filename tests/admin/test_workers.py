"""Workers under a systemd that misbehaves, played by a script. scripts/test-systemd has a real one."""

import pytest

from tests.box import until


@pytest.mark.parametrize("busctl", ["echo Access denied >&2; exit 1", "exit 0"], ids=["refused", "never moved"])
def test_a_worker_takes_no_job_outside_a_scope_of_its_own(make_box, busctl):
    box = make_box()
    program = box.simgpu / "bin/busctl"
    program.write_text(f"#!/bin/sh\n{busctl}\n")
    program.chmod(0o755)
    box.environment["GPUQ_SYSTEMD"] = "user"
    box.start()
    job = box.queue(["true"], gpus=0)
    (offer,) = box.home.attempts.glob(f"{job}-*.offered")
    until(lambda: len(box.processes("worker")) == 3, "the workers")
    if "denied" in busctl:
        until(lambda: "Access denied" in box.home.daemon_log.read_text(), "the reason to be logged")
    box.gpuq("status")  # takes far longer than a worker needs to claim
    assert offer.exists()

    box.gpuq("cancel", job)
    assert box.ended(job).state == "cancelled"
