"""`gpuq adopt`."""

import json
import os
import platform
import subprocess

import pytest

from gpuq.host.exit_event import exit_status, listen_for_exit
from gpuq.host.exit_watch import ExitWatch
from gpuq.host.processes import read_process
from tests.box import alive, simjob, until

KEEPS_EXIT_CODES = tuple(map(int, platform.release().split(".")[:2])) >= (6, 15)


@pytest.mark.skipif(not KEEPS_EXIT_CODES, reason="the job could end as lost")
def test_a_running_process_becomes_a_job_that_others_wait_for(box):
    shell = box.popen("sh", "-c", f"CUDA_VISIBLE_DEVICES=2 {' '.join(simjob(3000, spike_mib=0))}; exit 0")
    neighbour = box.queue(simjob(1000), 4096, resources=box.request(["x"], 4096).resources.but(gpu_ids=(2,)))
    until(lambda: box.status().gpus[2].outside_mib == 3000 and box.show(neighbour).started_at, "both to run")
    assert "ask for --mem 3G or more" in box.refusal("adopt", shell.pid, "--mem", "2G")
    assert "ask for at most --mem 6.9G" in box.refusal("adopt", shell.pid, "--mem", "8G")

    job = json.loads(box.gpuq("adopt", shell.pid, "--mem", "5G", "--name", "mine", "--json").stdout)["id"]
    assert box.on_gpu(job).gpus == (2,) and box.status().gpus[2].reserved_mib == 9216
    assert not box.status().gpus[2].outsiders
    process = next(line["pid"] for line in box.ledger() if line["mib"] == 3000)
    assert f"job {job} already" in box.refusal("adopt", process)

    following = box.queue(["true"], gpus=0, after=(job,))
    box.kill("daemon")
    box.start()
    assert box.on_gpu(job).state == "running" and box.show(following).state == "queued"
    os.kill(process, 15)
    assert "succeeded" in box.gpuq("wait", job).stdout
    assert box.ended(job).peak_mem_mib == 3000 and box.ended(following).state == "succeeded"


def test_only_its_owner_can_adopt_a_process_and_a_cancel_stops_it(lab):
    theirs, idle = lab.outsider(0, simjob(2000), user="nobody"), lab.popen("sleep", "600", user="nobody")
    assert "is not yours" in lab.refusal("adopt", theirs.pid, user="daemon")
    assert "is on no GPU" in lab.refusal("adopt", idle.pid, user="nobody")
    assert "with all of GPU 0" in lab.gpuq("adopt", theirs.pid, user="nobody").stdout
    lab.gpuq("cancel", 1, user="nobody")
    assert lab.ended(1).state == "cancelled" and not alive(theirs.pid)


@pytest.mark.parametrize("reaped", [False, True])
def test_the_exit_code_of_anothers_child(reaped):
    with subprocess.Popen(["sh", "-c", "read line; exit 3"], stdin=subprocess.PIPE) as child:
        watch = ExitWatch(read_process(child.pid).id)
        assert not watch.wait(0) and watch.code() is None
        child.stdin.close()
        assert watch.wait()
        if reaped:
            child.wait()
        assert watch.code() == (3 if KEEPS_EXIT_CODES or not reaped else None)


def test_older_kernels_send_the_exit_status_as_an_event():
    with subprocess.Popen(["sleep", "600"]) as child:
        events = listen_for_exit(child.pid)
        subprocess.run(["false"])
        child.kill()
    if not events:
        pytest.skip("the process connector is closed to this account or container")
    with events:
        assert exit_status(events) == 9
