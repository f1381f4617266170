"""The job gets what its submitter typed, and bad input is refused with the way out."""

import json
import os
import resource
import shutil
import signal
import sys

import pytest

from tests.box import GATE, GPUQ, ROOT, alive, simjob, until

REPORT = (
    "import json, os, sys; json.dump([sys.argv[1:], os.getcwd(), dict(os.environ), os.umask(0)], open('seen', 'w'))"
)


def script(path, text, mode=0o755):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text)
    path.chmod(mode)


def test_the_first_command_starts_the_daemon_and_says_where_the_job_runs(make_box):
    box = make_box()
    said = box.gpuq("submit", "--mem", "8G", *simjob(6000, 1)).stdout
    assert said.startswith("Job 1 started on GPU 0.")
    box.gpuq("wait", 1)
    assert box.gpuq("logs").stdout.splitlines()[-1].endswith("; peak 7.2G of 8G asked")
    shown = json.loads(box.gpuq("show", 1, "--json").stdout)
    wanted = {"id": 1, "state": "succeeded", "reason": None, "exit_code": 0, "gpus": [0], "peak_mem_mib": 7387}
    assert {key: shown[key] for key in wanted} == wanted


def test_argv_folder_environment_and_umask_arrive_unchanged(box):
    words = ["a b", "", "$HOME", "*", "a && b", "--mem", "3", "'\"", "line\nbreak", "caf\udce9", "--help", "--", "{id}"]
    folder = box.work / "a folder é"
    folder.mkdir()
    variables = {"TOKEN": "s3 cr\net=", "EMPTY": "", "RAW": "\udcff", "CUDA_VISIBLE_DEVICES": "3"}
    job = box.submit("--mem", "1G", sys.executable, "-c", REPORT, *words, cwd=folder, env=variables, umask=0o027)
    assert box.ended(job).state == "succeeded"
    argv, cwd, environment, umask = json.loads((folder / "seen").read_text())
    assert (argv, cwd, umask) == (words, str(folder), 0o027)
    given = {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    wanted = box.environment | variables | given | {"GPUQ_JOB_ID": str(job), "GPUQ_ATTEMPT": "1"}
    wanted.pop("PYTHONPATH", None)
    wanted["PATH"] = box.job_path()
    assert {name: environment.get(name) for name in wanted} == wanted


def test_resource_limits_are_the_submitters(box):
    job = box.submit("sh", "-c", "ulimit -n", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (77, 99)))
    box.ended(job)
    assert box.log(job).startswith("77\n")


def test_each_job_runs_its_submitters_python_though_the_daemon_has_a_bare_path(make_box):
    box = make_box()
    bare = box.work / "bare"
    bare.mkdir()
    (bare / "redis-server").symlink_to(shutil.which("redis-server") or shutil.which("valkey-server"))
    box.gpuq("daemon", "start", env={"PATH": str(bare)})
    for name in ("one", "conda env two"):
        script(box.work / name / "python", f"#!/bin/sh\necho {name}\n".encode())
        job = box.submit("python", env={"PATH": f"{box.work / name}:/usr/bin"})
        box.ended(job)
        assert box.log(job).startswith(f"{name}\n")


def test_sizes_mean_the_same_however_they_are_typed(box):
    for typed, mib in {"8G": 8192, "8g": 8192, "8GB": 8192, "8GiB": 8192, "8192M": 8192, " 7.5 G": 7680}.items():
        assert box.show(box.submit("--mem", typed, "true")).resources.mem_mib == mib


REFUSALS = [
    (["--mem", "8", "true"], "write 8G"),
    (["--mem", "lots", "true"], "like 8G"),
    (["--time", "soon", "true"], "like 90s"),
    (["--gpus", "-1", "true"], "--gpus"),
    (["--gpus", "5", "true"], "--gpus 4"),
    (["--mem", "12G", "true"], "--mem 10.9G"),
    (["--mem", "11G", "true"], "--mem 10.9G"),
    (["--gpus", "0", "--mem", "1G", "true"], "--ram"),
    (["--ram", "60T", "true"], "the most that fits"),
    (["--gpu-type", "A100", "true"], "1080 Ti"),
    (["--name", "a\x1b[2J", "true"], "control character"),
    (["--gpus", "0", "--gpu-ids", "1", "true"], "leave out"),
    (["--gpu-type", "t" * 98, "true"], "96 characters"),
    (["--name", "\udcff", "true"], "not UTF-8"),
    (["--array", "1-2", "sh", "-c", "echo ${index}"], "$GPUQ_SWEEP_INDEX"),
    (["--name", "n" * 101, "true"], "100 characters"),
    (["--output", "missing/out.log", "true"], "create it first"),
    (["--output", ".", "true"], "not a plain file"),
    (["--after", "99", "true"], "no job 99"),
    (["--memory", "8G", "true"], "--mem"),
    ([], "gpuq submit --mem 8G"),
    (["pyhton", "train.py"], "no program 'pyhton'"),
    (["./t.sh > out"], "bash -c './t.sh > out'"),
    (["VAR=1", "python", "t.py"], "`env`"),
    (["train.py"], "`python train.py`"),
    (["./windows.sh"], "dos2unix"),
    (["./bare.sh"], "no #! line"),
    (["./orphan.py"], "/no/python"),
]


def test_bad_input_gets_one_sentence_and_queues_nothing(box):
    script(box.work / "train.py", b"print(1)\n", 0o644)
    script(box.work / "windows.sh", b"#!/bin/sh\r\necho\r\n")
    script(box.work / "bare.sh", b"echo\n")
    script(box.work / "orphan.py", b"#!/no/python\n")
    for arguments, way_out in REFUSALS:
        assert way_out in box.refusal("submit", *arguments), arguments
    assert box.submit("true") == 1


def test_without_redis_the_message_gives_both_ways_to_install_it(make_box):
    said = make_box().refusal("status", env={"PATH": "/nowhere"}, code=1)
    assert "apt install redis-server" in said and "conda install" in said


def test_without_a_driver_only_jobs_with_no_gpu_are_taken(make_box):
    box = make_box()
    box.fault("no-driver")
    assert "no NVIDIA driver" in box.refusal("submit", "true")
    assert "no NVIDIA driver" in box.refusal("check", code=1)
    assert box.ended(box.submit("--gpus", "0", "true")).state == "succeeded"


def test_a_job_whose_folder_was_deleted_fails_and_says_so(box):
    folder = box.work / "gone"
    folder.mkdir()
    box.configure(jobs={"start_patience": "1s"})
    box.gpuq("drain")
    job = box.submit("true", cwd=folder)
    folder.rmdir()
    box.gpuq("resume")
    assert f"its folder {folder} cannot be entered" in box.gpuq("wait", job, code=1).stdout
    assert "cannot be entered" in box.log(job)


def test_a_job_that_reads_stdin_gets_end_of_file(box):
    assert box.ended(box.submit("cat", input="never seen")).state == "succeeded"


def test_a_hangup_of_the_submitting_shell_harms_nothing(make_box):
    box = make_box()
    line = f"{GPUQ} submit -q sh -c '{GATE}'; sleep 600"
    shell = box.popen("sh", "-c", line, start_new_session=True)
    assert shell.stdout.readline() == "1\n"
    (daemon,) = box.processes("daemon")
    os.killpg(shell.pid, signal.SIGHUP)
    shell.wait()
    (box.work / "go").touch()
    assert box.ended(1).state == "succeeded" and alive(daemon.pid)


@pytest.mark.parametrize(("line", "code"), [("exit 7", 7), ("kill -SEGV $$", 139)])
def test_wait_exits_with_the_jobs_code(box, line, code):
    box.gpuq("wait", box.submit("true"), box.submit("sh", "-c", line), code=code)


def test_the_default_log_is_private_and_an_output_file_follows_the_umask(box):
    default, named = box.submit("true", umask=0o022), box.submit("--output", "out-{id}.txt", "echo", "hi", umask=0o022)
    assert os.stat(box.ended(default).log).st_mode & 0o777 == 0o600
    assert box.ended(named).log == str(box.work / "out-2.txt")
    assert os.stat(box.work / "out-2.txt").st_mode & 0o777 == 0o644


def test_submitting_loads_neither_redis_nor_nvml_nor_rich(box):
    imports = box.gpuq("submit", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "gpuq.protocol" in loaded
    assert not loaded & {"redis", "rq", "pynvml", "rich", "psutil", "asyncio"}


@pytest.mark.extended
def test_commands_started_together_share_one_daemon(make_box):
    box = make_box()
    clients = [box.popen(GPUQ, "submit", "-q", "true") for _ in range(5)]
    assert sorted(int(client.communicate()[0]) for client in clients) == [1, 2, 3, 4, 5]
    until(lambda: len(box.processes("daemon")) == len(box.processes("redis")) == 1, "one daemon to be left")


def test_a_home_too_deep_for_a_socket_path_works(make_box):
    box = make_box()
    deep = {"GPUQ_HOME": str(box.folder / ("d" * 150))}
    try:
        box.gpuq("wait", box.submit("--gpus", "0", "true", env=deep), env=deep)
    finally:
        assert box.gpuq("daemon", "stop", env=deep).stdout == "Stopped the daemon.\n"


def test_a_module_in_the_current_folder_does_not_replace_one_of_gpuqs(make_box):
    box = make_box()
    (box.work / "redis.py").write_text("raise SystemExit('the wrong redis')")
    assert box.ended(box.submit("true")).state == "succeeded"


@pytest.mark.timeout(180)
@pytest.mark.extended
def test_the_demo_runs_the_main_job(make_box):
    if not (ROOT / ".venv").exists():
        pytest.skip("the demo uses the environment that scripts/setup makes")
    box = make_box()
    demo = box.popen(ROOT / "scripts/demo", "--simulated", env={"TMPDIR": str(box.work)})
    said, errors = demo.communicate()
    assert demo.returncode == 0, errors
    assert "simulated" in said and "is queued: needs" in said and "Job 6 succeeded" in said
