"""The check of `gpuq doctor --gpu` for Docker: one small job that runs `nvidia-smi -L` in a container."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuq.admin.findings import Finding, ok, problem, warning
from gpuq.client.connection import ask
from gpuq.client.waiting import follow
from gpuq.containers.engine import Engine
from gpuq.containers.shims import find_engine
from gpuq.errors import GpuqError
from gpuq.home import Home
from gpuq.models.request import Resources
from gpuq.models.views import Fit, JobView, Status
from gpuq.protocol import Cancel, Check, Look, Message, Submit, Submitted
from gpuq.submission.command import capture

CHECK = "container"
DEADLINE_S = 40
# Makers' images with glibc, which nvidia-smi needs. Doctor pulls nothing, and runs no image of a lab member's own.
_KNOWN_IMAGE = re.compile(
    r"(?m)^(?:ubuntu|debian|nvidia/cuda|nvcr\.io/nvidia/[\w/-]+|pytorch/pytorch|tensorflow/tensorflow):\w[\w.-]*$"
)
_NO_HOOK = "no-hook"
_RESOURCES = Resources(mem_mib=256, time_s=DEADLINE_S)


def examine_containers(home: Home) -> Iterator[Finding]:
    """Nothing, for someone who cannot use Docker."""
    program = find_engine("docker", os.environ)
    images = program and Engine.as_called(program, ()).ask("images", "--format={{.Repository}}:{{.Tag}}")
    if images is None:
        return
    if not (known := _KNOWN_IMAGE.search(images)):
        yield warning(CHECK, "Docker has no image to try.", "Run `docker pull ubuntu`, and then this again.")
    elif not (fit := ask(Check(resources=_RESOURCES), Fit)).fits:
        yield warning(CHECK, f"Docker was not tried. {fit.message}", "Run this again when there is room.")
    else:
        with tempfile.TemporaryDirectory(prefix="gpuq-doctor-") as folder:
            log = Path(folder, "log")
            job = _run(known[0], home, log)
            yield _judge(job, log.read_text(errors="replace") if log.exists() else "")


def _run(image: str, home: Home, log: Path) -> JobView | None:
    script = f'nvidia-smi -L && {{ test -f "$GPUQ_JOB_HOOK/sitecustomize.py" || echo {_NO_HOOK}; }}'
    argv = ["docker", "run", "--rm", "--pull=never", "--network=none", "--gpus=all", "--entrypoint=sh", image, "-c"]
    command = capture([*argv, script], str(log), home, str(log.parent))
    resources = _RESOURCES.but(host="here")
    request = Submit(resources=resources, command=command, environment=dict(os.environ), name="doctor container")
    job_id, job = ask(request, Submitted).id or 0, None
    try:
        with suppress(TimeoutError):
            job = list(follow(job_id, home, DEADLINE_S))[-1].job
    finally:
        if not job:
            with suppress(GpuqError):  # it may have ended by itself
                ask(Cancel(ids=(job_id,)), Message)
    return job


def _judge(job: JobView | None, log: str) -> Finding:
    if not job:
        return problem(CHECK, f"A container took over {DEADLINE_S} s.", "See whether `docker run` works outside gpuq.")
    if job.exit_code != 0:
        said = [line for line in log.splitlines() if line.strip() and not line.startswith(("gpuq:", "Run '", "See '"))]
        text = f"A container cannot use a GPU ({(said[0] if said else job.message or '')[:200]})."
        return problem(CHECK, text, "Install NVIDIA's container toolkit, and restart Docker.")
    status = ask(Look(waiting=0, ended=0), Status)
    given = [gpu.uuid for gpu in status.gpus_of(status.here) if gpu.index in job.gpus]
    if (seen := re.findall(r"UUID: (GPU-[\w-]+)", log)) != given:
        text = f"A container that was given {given[0]} saw {', '.join(seen) or 'no GPU'}."
        return problem(CHECK, text, "Please report this, with the block below.")
    if _NO_HOOK in log:
        text = "Docker cannot mount a folder in /tmp, so Python in a container has no cap."
        return warning(CHECK, text, "Install Docker from a package, and not as a snap.")
    return ok(CHECK, f"A container sees GPU {job.gpus[0]}, which its job was given, and no other.")
