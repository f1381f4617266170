"""What the shim passes to each engine. The engines here are stand-ins that print what they were given."""

import os
import shlex
import subprocess
import sys

import pytest

from gpuq.caps.environment import job_environment
from gpuq.containers.command_line import CommandLine
from gpuq.containers.engine import Engine
from gpuq.containers.folder import ContainerFolder, ContainerRecord
from gpuq.containers.gpu_request import give_gpus
from gpuq.containers.running import JobContainers
from gpuq.containers.shims import SHIMS
from gpuq.home import Home
from gpuq.host.processes import ProcessId
from gpuq.models.spec import JobSpec
from gpuq.submission.command import Draft, capture
from gpuq.submission.containers import container_warnings
from gpuq.submission.mistakes import container_mistakes

STAND_IN = """#!/bin/sh
case $1 in
image) echo '[{"Config": {"Env": ["PYTHONPATH=/app"]}}]' ;;
ps) ;;
*) printf '%s\\n' "$@"; env ;;
esac
"""


def variables(peaks):
    """Of a job that has the host's GPUs 3 and 1."""
    sizes = {"capacities_mib": (8000, 8000), "reserved_mib": 4000, "may_share": False, "context_mib": 500}
    submitted = {"TOKEN": "secret"}
    return job_environment(
        submitted, gpus=(3, 1), uuids=("GPU-c", "GPU-a"), peaks_folder=str(peaks), preload="/gpuq.so", **sizes
    )


@pytest.fixture
def call(tmp_path):
    (tmp_path / "peaks").mkdir()

    def call(command, **changes):
        engine = command.split()[0]
        (tmp_path / engine).write_text(STAND_IN)
        (tmp_path / engine).chmod(0o755)
        environment = variables(tmp_path / "peaks") | {
            "PATH": f"{SHIMS}/{engine}:{tmp_path}:/usr/bin:/bin",
            "DOCKER_HOST": f"unix://{tmp_path}/none.sock",
            "GPUQ_JOB_PYTHON": sys.executable,
        }
        options = {"env": environment | changes, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        return subprocess.run(shlex.split(command), check=True, **options).stdout.splitlines()

    return call


def test_podman_gets_cdi_devices_and_the_hook_but_none_of_the_submitters_variables(call):
    given = call("podman run -it --rm --device nvidia.com/gpu=all -eA=1 image python -t --gpus all")
    words = given[: given.index("image")]
    assert given[len(words) :][:5] == ["image", "python", "-t", "--gpus", "all"]
    assert [word for word in words if word.startswith("--device")] == [f"--device=nvidia.com/gpu=GPU-{n}" for n in "ac"]
    assert {"--interactive", "--env=A=1", "--env=PYTHONPATH=/.gpuq/hook:/app", "--env=GPUQ_JOB_MEM_MIB=4000"} <= {
        *words
    }
    assert not any("--tty" in word or "secret" in word or "LD_PRELOAD" in word for word in words)


def test_apptainer_keeps_the_jobs_gpus_through_cleanenv(call, tmp_path):
    given = call("apptainer exec --nv --cleanenv image.sif python", APPTAINER_BIND="/data")
    assert given[:5] == ["exec", "--nv", "--cleanenv", "image.sif", "python"]
    assert {"APPTAINERENV_CUDA_VISIBLE_DEVICES=3,1", f"APPTAINER_BIND=/data,{tmp_path}/peaks"} <= {*given}
    hook = f"{tmp_path}/peaks/containers/hook"
    assert f"APPTAINERENV_PYTHONPATH={hook}:${{PYTHONPATH:-{hook}}}" in given
    assert f"PYTHONPATH={hook}" in call("apptainer exec --nv image.sif python -e")
    assert not any(line.startswith("LD_PRELOAD") for line in given)


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        ("docker build -t run .", {}),
        ("docker run --gpus=all image", {"DOCKER_HOST": "ssh://elsewhere"}),
        ("docker run --gpus all image", {"GPUQ_JOB_PEAKS": "/of/a/job/that/has/ended"}),
        ("docker run --gpus all image", {"GPUQ_JOB_PYTHON": ""}),
    ],
)
def test_what_is_not_a_container_of_the_job_is_left_as_it_is(call, command, changes):
    words = command.split()[1:]
    assert call(command, **changes)[: len(words)] == words


@pytest.mark.parametrize(
    ("options", "typed", "request_", "visible"),
    [
        ("--gpus all", {}, '"device=GPU-a,GPU-c"', "0,1"),
        ("--gpus 1", {}, "device=GPU-c", "0"),
        ("--gpus device=1", {}, "device=GPU-a", "0"),
        ("--gpus device=0", {}, "device=GPU-c", "0"),
        ("--gpus device=GPU-another", {}, "device=GPU-c", "0"),
        ("--gpus '\"device=4,5,6\"'", {}, '"device=GPU-a,GPU-c"', "0,1"),
        ("--gpus 'all,\"capabilities=compute,video\"'", {}, '"capabilities=compute,video","device=GPU-a,GPU-c"', "0,1"),
        ("--gpus all --privileged", {}, '"device=GPU-a,GPU-c"', "GPU-a,GPU-c"),
        ("--gpus all", {"CUDA_VISIBLE_DEVICES": "3,1"}, '"device=GPU-a,GPU-c"', "0,1"),
        ("--gpus all", {"CUDA_VISIBLE_DEVICES": "1"}, '"device=GPU-a,GPU-c"', "1"),
        ("--gpus all", {"CUDA_VISIBLE_DEVICES": ""}, '"device=GPU-a,GPU-c"', ""),
        ("--runtime nvidia", {"NVIDIA_VISIBLE_DEVICES": "0,1,2,3"}, None, "0,1"),
    ],
)
def test_a_request_for_gpus_becomes_the_jobs(monkeypatch, options, typed, request_, visible):
    monkeypatch.setattr(os, "environ", variables("/none"))
    line = CommandLine.parse(shlex.split(f"-H unix:///x container run {options} image"))
    given = give_gpus(line, typed, podman=False)
    assert (line.last("--gpus"), given["CUDA_VISIBLE_DEVICES"]) == (request_, visible)
    assert given["NVIDIA_VISIBLE_DEVICES"] == given["GPUQ_JOB_UUIDS"] in (request_ or "GPU-a,GPU-c")
    assert line.words[:3] == ["-H", "unix:///x", "run"]


def test_a_record_alone_makes_no_process_the_jobs(tmp_path):
    folder, own = ContainerFolder(str(tmp_path)), ProcessId.own()
    folder.create()
    engine = Engine(argv=("false",), environment={})
    folder.write("claim.json", ContainerRecord(engine=engine, client=own, watcher=own, init=own).encode())
    folder.write("broken.json", b"[")
    os.mkfifo(f"{folder.path}/pipe.json")
    os.symlink("claim.json", f"{folder.path}/link.json")
    assert len(folder.records(os.getuid())) == 1 and not folder.records(os.getuid() + 1)
    assert not JobContainers(str(tmp_path), os.getuid()).running()


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("docker run --rm \\\n  --gpus all image", None),
        ("docker run $OPTIONS image", None),
        ("# sudo docker run image\ndocker ps; sudo docker pull image; cd /src/docker && make run", None),
        ("docker run -d --gpus all --name a1 image; docker exec a1 python", None),
        ("docker compose -f gpu.yml run --rm train", None),
        ("docker run --rm image python --gpus 2", "add --gpus all"),
        ("bash -c 'sudo -E docker run --gpus all image'", "leave out sudo"),
        ("/usr/bin/docker run --gpus all image", "write plain `docker`"),
        ("docker compose up", "`docker compose run --rm SERVICE`"),
        ("docker-compose run train", "`docker-compose run`"),
        ("docker exec -it dev python train.py", "use `docker run`"),
    ],
)
def test_submit_names_what_would_escape_the_job(text, warning):
    warnings = list(container_warnings([text], wants_gpus=True))
    assert [warning in each for each in warnings] == [True] if warning else not warnings


@pytest.mark.parametrize(
    ("code", "warns"),
    [
        ("import os, docker\ndocker.from_env().containers.run('image')", True),
        ("from docker import APIClient\nAPIClient().create_container('image')", True),
        ("import docker\nprint(docker.from_env().images.list())", False),
        ("# import docker\nlab.containers.run('docker')", False),
    ],
)
def test_submit_names_the_python_sdk(tmp_path, code, warns):
    (tmp_path / "start.py").write_text(code)
    for argv in (("python", "start.py"), ("python", "-c", code.replace("# ", "\n# "))):
        command = capture(argv, None, Home(tmp_path), str(tmp_path))
        warnings = container_mistakes(Draft(argv=argv, spec=JobSpec(), environment={}), command)
        assert ["Docker's Python SDK" in each for each in warnings] == [True] * warns


@pytest.mark.parametrize(("uid", "lingers", "warned"), [(1000, False, True), (1000, True, False), (0, False, False)])
def test_a_user_whose_logout_would_stop_podman_is_told(monkeypatch, uid, lingers, warned):
    monkeypatch.setattr("os.getuid", lambda: uid)
    monkeypatch.setattr("gpuq.submission.containers.systemd_runs", lambda: True)
    monkeypatch.setattr("gpuq.submission.containers.lingers", lambda: lingers)
    warnings = container_warnings(["podman run --gpus all image"], wants_gpus=True)
    assert any("enable-linger" in warning for warning in warnings) is warned
