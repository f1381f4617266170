import json
import os
import re
import sys

import pytest

from gpuq.admin.checkup import check_driver, judge_logout
from gpuq.host.reading import GpuReading, Reading
from tests.box import simjob

SESSION = "0::/user.slice/user-1000.slice/session-3.scope"
USER_SERVICE = "0::/user.slice/user-1000.slice/user@1000.service/app.slice/gpuq.service"
CRON = "0::/system.slice/cron.service"
SYSTEM_SERVICE = "0::/system.slice/gpuq.service"


def doctor(box, level, **options):
    """The findings of one level, by check. What logind does depends on the machine that runs the tests."""
    done = box.gpuq("doctor", "--json", code=None, **options)
    checkup = json.loads(done.stdout)
    assert done.returncode == (not checkup["healthy"]) == any(f["level"] == "problem" for f in checkup["findings"])
    assert all(bool(finding["remedy"]) == (finding["level"] != "ok") for finding in checkup["findings"])
    return {f["check"]: f for f in checkup["findings"] if f["level"] == level and f["check"] != "logind"}


def test_a_sound_machine_passes_and_no_daemon_is_started(make_box):
    box = make_box()
    assert set(doctor(box, "ok")) == {"driver", "gpus", "persistence", "config", "socket", "redis", "disk"}
    assert not box.processes("daemon") and not box.home.private.exists()


def test_gpu_tries_each_card_that_has_room_and_leaves_running_jobs_alone(make_box):
    box = make_box([11264] * 3).start()
    box.fault("fastest-first")
    whole, part = box.queue(simjob(1000)), box.queue(simjob(1000), 8192)
    done = box.gpuq("doctor", "--python", sys.executable, code=None, env={"SIMCUDA_CONTEXT_MIB": "700"})
    report = done.stdout.split("```")[1]
    assert "NVIDIA driver 580.95.05" in report and str(box.home.folder) not in report
    assert "warning cuda: GPU 0 was not tried: needs 1.5G; the most free is 0" in report
    for gpu in (1, 2):
        assert f"ok cuda: CUDA starts on GPU {gpu}, the card that NVML named; a bare context takes 700 MiB" in report
    assert "has none of PyTorch" in report
    assert {job.id for job in box.status().jobs if not job.ended_at} == {whole, part}
    assert "is no program" in box.refusal("doctor", "--python", "no-such-python")
    assert "does not run as Python" in box.refusal("doctor", "--python", "false")


def test_gpu_says_when_cuda_does_not_start(box):
    box.fault("no-cuda")
    assert "problem cuda: CUDA does not work on GPU 3" in box.gpuq("doctor", "--gpu", code=1).stdout


def test_it_loads_nothing_slow(box):
    imports = box.gpuq("doctor", code=None, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "gpuq.admin.checkup" in imports and not re.findall(r"(?m)\| +(redis|rq|asyncio|psutil)$", imports)


def test_each_problem_is_named(make_box):
    box = make_box(limits={"free_disk": "63T"})
    box.fault("lost-2")
    box.home.lab_marker.touch()
    problems = doctor(box, "problem", env={"PATH": str(box.work)})
    assert set(problems) == {"gpus", "disk", "socket", "redis"}
    assert "GPU 2" in problems["gpus"]["text"]
    assert "daemon start --lab" in problems["socket"]["remedy"]
    assert "apt install redis-server" in problems["redis"]["remedy"]


def test_a_hung_driver_does_not_hang_it(make_box):
    box = make_box(host={"driver_timeout": "1s"})
    box.fault("hang")
    assert set(doctor(box, "problem")) == {"driver"}


def test_a_running_daemon_is_asked_what_troubles_it(box):
    box.configure(jobs={"grase": "1s"})
    said = box.gpuq("doctor", code=1).stdout
    assert "the nearest is jobs.grace" in said and "The earlier settings still hold" in said


def test_unknown_users_and_groups_in_the_settings_are_named(make_box):
    quotas = {name: {"gpus": 1} for name in ("*", "root", "no-such")}
    box = make_box(scheduling={"user_quotas": quotas, "group_quotas": quotas}, host={"admin_group": "no\0such"})
    assert re.findall(r"warning +config +(\S+) names the \w+ '(.*)'", box.gpuq("doctor", code=None).stdout) == [
        ("scheduling.user_quotas", "no-such"),
        ("scheduling.group_quotas", "*"),
        ("scheduling.group_quotas", "no-such"),
        ("host.admin_group", r"no\x00such"),
    ]


def test_a_personal_queue_from_before_the_labs_is_pointed_out(make_box):
    box = make_box()
    box.home.lab_marker.touch()
    personal = box.work / "state/gpuq" / os.uname().nodename
    (personal / "private").mkdir(parents=True)
    assert f"`GPUQ_HOME={personal} gpuq status`" in doctor(box, "warning")["personal"]["remedy"]


def test_persistence_mode_is_advised_where_it_is_off():
    reading = Reading(gpus=(GpuReading(index=0, persistent=True), GpuReading(index=1, persistent=False)))
    (finding,) = (finding for finding in check_driver(reading) if finding.check == "persistence")
    assert "off on GPU 1" in finding.text and "nvidia-smi -pm 1" in finding.remedy


@pytest.mark.parametrize(
    ("cgroup", "facts", "level", "remedy"),
    [
        (SYSTEM_SERVICE, "lab kills", "ok", ""),
        (SYSTEM_SERVICE, "lab removes_ipc lingering", "warning", "RemoveIPC=no"),
        (SESSION, "", "ok", ""),
        (SESSION, "removes_ipc", "ok", ""),
        (SESSION, "lab removes_ipc", "warning", "RemoveIPC=no"),
        (CRON, "removes_ipc", "warning", "enable-linger"),
        (CRON, "removes_ipc lingering", "ok", ""),
        (SESSION, "kills lingering", "problem", "gpuq install --user"),
        (USER_SERVICE, "", "problem", "enable-linger"),
        (USER_SERVICE, "kills removes_ipc lingering", "ok", ""),
    ],
)
def test_what_a_logout_would_do(cgroup, facts, level, remedy):
    flags = {name: name in facts.split() for name in ("lab", "removes_ipc", "kills", "lingering")}
    finding = judge_logout(cgroup=cgroup, **flags)
    assert finding.level == level and remedy in (finding.remedy or "")
