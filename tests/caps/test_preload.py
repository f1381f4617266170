"""The cap through scripts that replace PYTHONPATH, and the word that a job gets where it has no cap."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.box import simjob, until_go

from .jobs import STAND_IN

SHOW = "import torch; torch.allocate(1); print('capped on', len(torch.fractions))"
RELAY = f"import os, subprocess, sys; subprocess.run(sys.argv[1:], env=dict(os.environ, PYTHONPATH='{STAND_IN}'))"


def test_the_hook_outlives_every_way_of_replacing_the_path(box):
    (box.work / "own").mkdir()
    (box.work / "own/sitecustomize.py").write_text("print('own hook ran')")
    python = f'{sys.executable} -c "{SHOW}"'
    ways = [
        ["bash", "-c", f"PYTHONPATH={STAND_IN} {python}"],
        ["sh", "-c", f"export PYTHONPATH={STAND_IN}; {python}"],
        ["sh", "-c", f"unset PYTHONPATH; cd {STAND_IN}; {python}"],
        ["env", f"PYTHONPATH={STAND_IN}", sys.executable, "-c", SHOW],
        [sys.executable, "-c", RELAY, sys.executable, "-c", SHOW],
        ["sh", "-c", f"PYTHONPATH=own:{STAND_IN}:$PYTHONPATH {python}"],
    ]
    for job in [box.queue(argv, 2048) for argv in ways]:
        assert box.ended(job).state == "succeeded" and "capped on 1\n" in box.log(job)
    assert "own hook ran" in box.log(job)
    assert box.gpuq("run", "--mem", "2G", *ways[0]).stdout == "capped on 1\n"


def test_other_programs_and_the_submitters_own_preload_are_left_alone(box):
    job = box.submit("sh", "-c", "PYTHONPATH=src printenv PYTHONPATH LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"})
    box.ended(job)
    assert box.log(job).startswith(f"src\nlibm.so.6:{box.home.folder}/preload-")


def test_a_program_built_with_address_sanitizer_still_starts(box):
    build = ["cc", "-fsanitize=address", "-xc", "-", "-o", box.work / "checked"]
    if subprocess.run(build, input="int main(void) { return 7; }", text=True, capture_output=True).returncode:
        pytest.skip("the compiler has no AddressSanitizer")
    assert box.ended(box.queue(["./checked"])).exit_code == 7


def test_a_program_with_no_cap_is_named_once_in_the_log_and_in_show(box):
    uncapped, capped = box.queue(simjob(1000, ignore_cap=True), 2048), box.queue(simjob(1000), 2048)
    brief, whole = (box.queue(until_go(simjob(1000, ignore_cap=True)), mib) for mib in (2048, None))
    for job in (brief, whole):
        box.on_gpu(job)
    box.finish(brief)
    box.printed(uncapped, "gpuq: simjob has no cap")
    assert "simjob has no cap" in box.gpuq("show", uncapped).stdout
    box.gpuq("daemon", "restart")
    box.gpuq("cancel", uncapped, capped)
    for job, times in {uncapped: 1, brief: 1, capped: 0, whole: 0}.items():
        assert len(box.ended(job).notes) == box.log(job).count("has no cap") == times


def test_with_no_compiler_jobs_run_and_doctor_names_the_gap(make_box):
    box = make_box()
    (box.work / "redis-server").symlink_to(shutil.which("redis-server") or shutil.which("valkey-server"))
    bare = {"PATH": str(box.work)}
    box.gpuq("daemon", "start", env=bare)
    assert box.ended(box.queue(simjob(1000, 0.1), 2048)).state == "succeeded"
    findings = json.loads(box.gpuq("doctor", "--json", code=None, env=bare).stdout)["findings"]
    (finding,) = (finding for finding in findings if finding["check"] == "caps")
    assert "PYTHONPATH" in finding["text"] and "Install gcc" in finding["remedy"]
