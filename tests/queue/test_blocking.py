"""Jobs and clients that would hold up everyone else."""

import signal

import psutil
import pytest

from tests.box import GATE, GATED, GPUQ, until


def deadlocks(box):
    return [notice for notice in box.status().notices if notice.startswith("Deadlock")]


@pytest.mark.parametrize(
    "child", ["wait $({} submit --quiet true)", "wait $({} submit --quiet --array 1-2 true)", "run true"]
)
@pytest.mark.extended
def test_status_names_jobs_that_wait_for_children_which_cannot_start(make_box, child):
    box = make_box([11264, 11264]).start()
    script = f"{GPUQ} {child.format(GPUQ)}"
    first, second = box.queue(["sh", "-c", f"{GATE}; {script}"]), box.queue(["sh", "-c", script])
    until(lambda: box.status().waiting, "the first child")
    assert not deadlocks(box)  # one parent still works, and may end
    (box.work / "go").touch()
    (notice,) = until(lambda: deadlocks(box), "the deadlock to be named")
    assert f"job {first} waits for" in notice and f"job {second} waits for" in notice
    assert "Deadlock" in box.gpuq("status").stdout
    box.gpuq(*notice.split("`")[1].split()[1:])
    assert box.ended(first).state == "succeeded" and not deadlocks(box)


def test_a_suspended_run_takes_no_card_and_starts_once_resumed(make_box):
    box = make_box([11264]).start()
    gate = box.queue(GATED)
    client = box.popen(GPUQ, "run", "true")
    until(lambda: box.status().waiting, "the run to wait")
    client.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(client.pid).status() == psutil.STATUS_STOPPED, "the run to be suspended")
    later = box.queue(["true"])
    (box.work / "go").touch()
    assert box.ended(later).state == "succeeded"
    run = box.show(gate + 1)
    assert run.state == "queued" and "suspended" in run.message
    client.send_signal(signal.SIGCONT)
    assert client.wait(40) == 0
