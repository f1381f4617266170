"""The checks of `gpuq doctor --gpu`: small jobs, through the queue, on the real cards."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuq import __version__
from gpuq.admin import gpu_trial
from gpuq.admin.findings import Finding, Level, ok, problem, warning
from gpuq.caps.diagnosis import diagnose
from gpuq.client.connection import ask
from gpuq.errors import GpuqError, Refused
from gpuq.execution.exit_classification import OTHER_BUILD
from gpuq.home import Home
from gpuq.host.cuda_probe import REMEDY
from gpuq.host.reading import Reading
from gpuq.models.base import Record
from gpuq.models.request import Resources
from gpuq.models.states import Reason
from gpuq.models.usage import TOLERANCE_MIB
from gpuq.models.views import Fit, GpuView, JobView, Shown, Status
from gpuq.protocol import Cancel, Check, Look, Message, Pause, Release, Show, Submit, Submitted
from gpuq.submission.command import capture
from gpuq.units import format_size

FRAMEWORKS = {"torch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX", "cupy": "CuPy"}
CUDA_MIB, FRAMEWORK_MIB = 1024, 3072
# A trial starts only where this much more is free, so that even a cap which fails takes nobody's room.
SPARE_MIB = 512
# The first import of a framework from a network folder can alone take a minute.
DEADLINE_S = 180
# The longest that the daemon takes to sample a trial after it has stopped allocating.
SAMPLED_WITHIN_S = 1.5
REPORT_IT = "Please report this, with the block below."


class _Figures(Record):
    """What gpu_trial.py writes."""

    uuid: str | None = None
    version: str = ""
    sees_a_gpu: bool = True
    allocated_mib: int = 0
    context_mib: int | None = None
    error: str | None = None


@dataclass
class _Trial:
    subject: str  # "cuda", "pause", or a framework's module
    python: str
    resources: Resources
    file: Path
    gpu: GpuView | None = None
    job: JobView | None = None
    figures: _Figures | None = None
    figures_at: float = 0
    held_mib: int | None = None  # the driver's figure, once the trial had stopped allocating
    obstacle: str | None = None  # why it has not run
    paused_mib: int | None = None  # the driver's figure in its pause
    not_paused: str = ""  # the daemon's refusal

    @property
    def running(self) -> bool:
        return self.job is not None and not self.job.ended_at


def find_python(named: str | None) -> str:
    """Returns the named Python, or else the one that the user's jobs would run."""
    if named is None:
        return shutil.which("python") or shutil.which("python3") or sys.executable
    if found := shutil.which(os.path.expanduser(named)):
        return os.path.abspath(found)
    raise Refused(f"--python {named} is no program: give the path of a Python, such as ~/envs/torch/bin/python.")


def examine_gpus(home: Home, python: str) -> list[Finding]:
    deadline = time.monotonic() + DEADLINE_S
    installed = _installed_frameworks(python)
    with tempfile.TemporaryDirectory(prefix="gpuq-doctor-") as folder:
        status = ask(Look(waiting=0, ended=0), Status)
        trials = [
            _Trial("cuda", sys.executable, _asking(CUDA_MIB, gpu.index), Path(folder, f"{gpu.index}.json"), gpu)
            for gpu in status.gpus_of(status.here)
        ]
        trials += [_Trial(name, python, _asking(FRAMEWORK_MIB), Path(folder, f"{name}.json")) for name in installed]
        if "torch" in installed:
            trials.append(_Trial("pause", python, _asking(FRAMEWORK_MIB), Path(folder, "pause.json")))
        try:
            _run(trials, home, deadline)
        finally:
            if left := tuple(trial.job.id for trial in trials if trial.job and trial.running):
                with suppress(GpuqError):  # they may have ended by themselves
                    ask(Cancel(ids=left), Message)
    findings = [finding for trial in trials for finding in _judge(trial)]
    if not installed:
        text = f"The Python that was checked has none of {', '.join(FRAMEWORKS.values())}, so no cap was tried."
        remedy = f"It was {python}: activate the environment that you train in, or name its Python with --python."
        findings.append(warning("cap", text, remedy))
    return findings


def bug_report(reading: Reading, findings: Sequence[Finding], gpu_findings: Sequence[Finding]) -> str:
    """The other findings' texts are left out, since they name users, hosts and folders."""
    system = f"Python {platform.python_version()}, Linux {platform.release()} {platform.machine()}"
    lines = [f"gpuq {__version__}, {system}, NVIDIA driver {reading.version or 'unknown'}"]
    for gpu in reading.gpus:
        facts = [gpu.name or "unnamed", gpu.problem or f"offers {gpu.capacity_mib} of {gpu.total_mib} MiB"]
        facts += ["persistence mode off"] * (gpu.persistent is False) + ["exclusive mode"] * gpu.one_process
        lines.append(f"GPU {gpu.index}: {', '.join(facts)}")
    lines += [f"{finding.level} {finding.check}" for finding in findings if finding.level is not Level.OK]
    lines += [f"{finding.level} {finding.check}: {finding.text}" for finding in gpu_findings]
    return "\n".join(lines)


def _asking(mib: int, gpu: int | None = None) -> Resources:
    return Resources(mem_mib=mib, gpu_ids=None if gpu is None else (gpu,), time_s=2 * DEADLINE_S, host="here")


def _installed_frameworks(python: str) -> list[str]:
    search = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
    try:
        done = subprocess.run([python, "-c", search, *FRAMEWORKS], cwd="/", capture_output=True, check=True, timeout=20)
    except OSError, subprocess.SubprocessError:
        raise Refused(f"{python} does not run as Python 3: name another with --python.") from None
    return [name for name in FRAMEWORKS if name.encode() in done.stdout.split()]


def _run(trials: Sequence[_Trial], home: Home, deadline: float) -> None:
    """Trials that do not fit side by side take turns, but none waits for someone else's job."""
    while time.monotonic() < deadline:
        for trial in trials:
            if trial.running:
                _follow(trial)
        for trial in trials:
            if not trial.job:
                _start_if_room(trial, home)
        if not any(trial.running for trial in trials):
            return
        time.sleep(0.1)


def _start_if_room(trial: _Trial, home: Home) -> None:
    roomy = trial.resources.but(mem_mib=(trial.resources.mem_mib or 0) + SPARE_MIB, host=None)
    if not (fit := ask(Check(resources=roomy), Fit)).fits:
        trial.obstacle = fit.message.removeprefix("Not now: ").removesuffix(".")
        return
    argv = [trial.python, gpu_trial.__file__, trial.subject, str(trial.file)]
    command = capture(argv, None, home, str(trial.file.parent))
    request = Submit(
        resources=trial.resources, command=command, environment=dict(os.environ), name=f"doctor {trial.subject}"
    )
    trial.job = ask(Show(id=ask(request, Submitted).id, brief=True), Shown).job


def _follow(trial: _Trial) -> None:
    assert trial.job
    trial.job = job = ask(Show(id=trial.job.id, brief=True), Shown).job or trial.job
    trial.obstacle = job.message if job.state.waiting else None
    if not trial.figures and trial.file.exists():
        trial.figures, trial.figures_at = _Figures.decode(trial.file.read_bytes()), time.monotonic()
    elif trial.figures and trial.file.exists() and time.monotonic() > trial.figures_at + SAMPLED_WITHIN_S:
        trial.held_mib = job.mem_mib
        if trial.subject == "pause" and not trial.figures.error:
            _pause_and_release(trial, job.id)
        trial.file.unlink()


def _pause_and_release(trial: _Trial, job_id: int) -> None:
    try:
        ask(Pause(ids=(job_id,)), Message)  # it answers once the pause has been measured
        job = ask(Show(id=job_id, brief=True), Shown).job
        trial.paused_mib = job.mem_mib if job and job.paused else None
        ask(Release(ids=(job_id,)), Message)
    except Refused as error:
        trial.not_paused = str(error)


def _judge(trial: _Trial) -> Iterator[Finding]:
    if trial.subject == "pause":
        check, subject = "pause", "PyTorch's pause"
    else:
        check, subject = ("cuda", f"GPU {trial.gpu.index}") if trial.gpu else ("cap", FRAMEWORKS[trial.subject])
    job, figures = trial.job, trial.figures
    if not job or job.state.waiting:
        yield warning(check, f"{subject} was not tried: {trial.obstacle}.", "Run this again when there is room.")
    elif not (figures and job.ended_at):
        cause = job.message if job.ended_at else f"it took over {DEADLINE_S} s"
        yield problem(check, f"The trial of {subject} did not finish: {cause}.", f"See `gpuq logs {job.id}`.")
    elif trial.gpu:
        yield _judge_cuda(trial, trial.gpu, figures)
    elif trial.subject == "pause":
        yield _judge_pause(trial, job, figures)
    else:
        yield from _judge_framework(trial, job, figures, f"{subject} {figures.version}".strip())


def _judge_cuda(trial: _Trial, gpu: GpuView, figures: _Figures) -> Finding:
    if figures.error:
        text = f"CUDA does not work on GPU {gpu.index} ({_first_line(figures.error)})."
        return problem("cuda", text, f"If it did before, {REMEDY}.")
    if figures.uuid != gpu.uuid:
        return problem("cuda", f"A job given GPU {gpu.index} ({gpu.uuid}) ran on {figures.uuid}.", REPORT_IT)
    text = f"CUDA starts on GPU {gpu.index}, the card that NVML named"
    if not trial.held_mib:
        remedy = "Caps then go by jobs.context. In a container, run the daemon with the host's process ids."
        return warning("cuda", f"{text}, but the driver does not tell which memory is a job's.", remedy)
    return ok("cuda", f"{text}; a bare context takes {trial.held_mib - figures.allocated_mib} MiB.")


def _judge_pause(trial: _Trial, job: JobView, figures: _Figures) -> Finding:
    if figures.error:
        text = f"No pause was tried, since PyTorch made no step on the GPU ({_first_line(figures.error)})."
        return warning("pause", text, "Try it outside the queue.")
    if trial.paused_mib is None:
        return warning("pause", f"A PyTorch job did not pause. {trial.not_paused}".strip(), "Short jobs will wait.")
    if job.exit_code:
        return problem("pause", f"A PyTorch job failed after its pause: {job.message}.", REPORT_IT)
    text = f"A pause took a PyTorch job from {trial.held_mib} MiB to {trial.paused_mib} MiB"
    if (trial.held_mib or 0) - trial.paused_mib < figures.allocated_mib:
        return problem("pause", f"{text}, which leaves it some of its cache.", REPORT_IT)
    return ok("pause", f"{text}, and it went on.")


def _judge_framework(trial: _Trial, job: JobView, figures: _Figures, name: str) -> Iterator[Finding]:
    reserved = f"--mem {format_size(FRAMEWORK_MIB)}"
    context = f"its context takes {figures.context_mib} MiB" if figures.context_mib else "its context is not known"
    if not figures.sees_a_gpu:
        yield warning("cap", f"{name} finds no GPU, so its cap was not tried.", "Install a build for CUDA.")
        return
    cause = diagnose(figures.error or "", near_cap=bool(figures.allocated_mib))
    if cause is Reason.UNSUPPORTED_GPU:
        yield problem("cap", f"{name} was built with no kernels for this GPU.", f"To use it, {OTHER_BUILD}.")
        return
    if figures.error and cause is not Reason.OUT_OF_MEMORY:
        yield problem("cap", f"{name} fails on the GPU ({_first_line(figures.error)}).", "Try it outside the queue.")
        return
    if figures.error and (trial.held_mib or 0) <= FRAMEWORK_MIB + TOLERANCE_MIB:
        yield ok("cap", f"{name} was stopped at {figures.allocated_mib} MiB of tensors under {reserved}; {context}.")
    else:
        remedy = f"If that is more than jobs.context in config.toml, raise the setting. Otherwise: {REPORT_IT.lower()}"
        yield problem("cap", f"{name} went past {reserved}; {context}.", remedy)
    peak_mib, least_mib = job.peak_mem_mib or 0, max(figures.allocated_mib, trial.held_mib or 0)
    text = f"{name} held {least_mib} MiB, and its logged peak is {peak_mib} MiB."
    yield ok("peak", text) if peak_mib >= least_mib else problem("peak", text, REPORT_IT)


def _first_line(error: str) -> str:
    return error.partition("\n")[0][:200]
