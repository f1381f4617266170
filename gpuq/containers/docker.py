"""What the shim does with a docker or podman command."""

import grp
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from gpuq.caps.hook.card_guard import visible_uuids
from gpuq.containers.command_line import CommandLine
from gpuq.containers.engine import Engine
from gpuq.containers.folder import INSIDE, ContainerFolder
from gpuq.containers.gpu_request import asks_for_gpus, give_gpus
from gpuq.containers.handover import hand_over, remark
from gpuq.containers.variables import hook_variables, job_variables
from gpuq.containers.watcher import LABEL, Watcher
from gpuq.units import MIB

# systemd leaves these gids unused, and a user namespace of the usual size has them.
_SPARE_GIDS = range(65520, 65534)
_LEAST_MEMORY_MIB = 6


def carry_out(program: str, words: Sequence[str], line: CommandLine, folder: ContainerFolder) -> int:
    engine = Engine.as_called(program, line.before)
    if line.is_on("--interactive") and not line.is_on("--detach") and not os.isatty(0):
        line.drop("--tty")
    if not is_local(engine, line):
        remark("this container runs on another machine, so it is not part of the job.")
    elif line.verb in ("run", "create"):
        return _run(engine, line, folder)
    elif line.verb == "exec":
        _exec(engine, line, folder)
    else:
        return _start(engine, words, line, folder)
    return hand_over(program, line.words)


def is_local(engine: Engine, line: CommandLine) -> bool:
    if engine.is_podman:
        address = os.environ.get("CONTAINER_HOST")
    else:
        address = line.host or os.environ.get("DOCKER_HOST")
        address = address or engine.ask("context", "inspect", "--format={{.Endpoints.docker.Host}}")
    with suppress(ValueError):
        url = urlsplit((address or "").strip())
        return url.scheme not in ("tcp", "ssh") or url.hostname in (None, "localhost", "127.0.0.1", "::1")
    return True


def _run(engine: Engine, line: CommandLine, folder: ContainerFolder) -> int:
    if line.verb == "run" and _is_whole_job() and not line.is_on("--interactive"):
        line.drop("--detach")  # the job is in the background already, and so it gets the output and the exit code
    if set(line.drop("--restart")) - {"no"}:
        remark("--restart is left out, since the container ends with the job: gpuq's --retries runs a job again.")
    token = tie_to_job(engine, line, read_image(engine, line), folder)
    if line.verb == "create":
        hand_over(engine.argv[0], line.words)
    return run_watched(engine, line.words, {token: None}, line.is_on("--detach"), folder)


def tie_to_job(engine: Engine, line: CommandLine, image: dict[str, Any], folder: ContainerFolder) -> str:
    """Gives a `run` command the job's GPUs, variables, hook and RAM limit. Returns the token in its label."""
    if asks_for_gpus(line) and not os.environ["GPUQ_JOB_GPUS"]:
        remark("this job has no GPU, so its container gets none.")
    typed, token = _typed_variables(line), secrets.token_hex(8)
    folder.create()
    own = dict(entry.partition("=")[::2] for entry in image.get("Env") or ()) | typed
    variables = {name: value for name, value in job_variables().items() if name not in typed}
    variables |= give_gpus(line, typed, engine.is_podman) | hook_variables(folder.mount_point, INSIDE, token, own)
    line.add("--env", *(f"{name}={value}" for name, value in variables.items()))
    line.add("--label", f"{LABEL}={token}", f"gpuq.job={os.environ.get('GPUQ_JOB_ID', '')}")
    # Not --mount, with which `docker cp` from the container would fail once the job's folder is gone.
    line.add("--volume", f"{folder.peaks}:{folder.mount_point}:z")
    line.add("--volume", *(f"{folder.path}:{inside}:ro" for inside in (f"{folder.mount_point}/containers", INSIDE)))
    _let_report(line, image, folder)
    if not engine.is_podman:  # without root, it may have no cgroup to limit; the supervisor's count holds for all
        _limit_ram(line)
    return token


def _start(engine: Engine, words: Sequence[str], line: CommandLine, folder: ContainerFolder) -> int:
    own = {}
    for name in line.operands:
        found = engine.inspect("container", name)
        if found and (token := _own_token(found, folder)):
            if line.verb == "restart":
                engine.ask("stop", found["Id"], timeout_s=3600)
            elif found["State"]["Pid"]:
                continue
            own[token] = found["Id"]
        elif found:
            remark(f"{name} was made outside this job, so it keeps its own GPUs and outlives it: use `docker run`.")
    attached = line.is_on("--attach") or line.is_on("--interactive")
    return run_watched(engine, words, own, not attached, folder)


def _exec(engine: Engine, line: CommandLine, folder: ContainerFolder) -> None:
    found = engine.inspect("container", line.operands[0])
    if found and not _own_token(found, folder):
        remark(f"{line.operands[0]} was started outside this job, so a cancel cannot stop this: use `docker run`.")
        line.add("--env", f"CUDA_VISIBLE_DEVICES={','.join(visible_uuids())}")


def _own_token(container: dict[str, Any], folder: ContainerFolder) -> str | None:
    token = (container["Config"].get("Labels") or {}).get(LABEL, "")
    mounted = any(mount["Destination"] == folder.mount_point for mount in container.get("Mounts") or ())
    return token if mounted and token.isalnum() else None


def run_watched(
    engine: Engine, words: Sequence[str], containers: dict[str, Any], detached: bool, folder: ContainerFolder
) -> int:
    """`containers` are their ids by token, where they exist already."""
    watchers = []
    for token, container in containers.items():
        watchers.append(Watcher(folder, token))
        watchers[-1].start(engine, container, detached)
    if not (detached and watchers):
        hand_over(engine.argv[0], words)
    code = subprocess.call([engine.argv[0], *words], close_fds=False)
    for watcher in watchers:
        watcher.wait_for_record()
    if not code and _is_whole_job():
        code = max(watcher.wait() for watcher in watchers)
    return code if code >= 0 else 128 - code


def _is_whole_job() -> bool:
    return os.getsid(0) == os.getpid() and str(os.getppid()) == os.environ.get("GPUQ_JOB_WORKER")


def read_image(engine: Engine, line: CommandLine) -> dict[str, Any]:
    """Its settings, since gpuq must add to its PYTHONPATH. So this does the pull that `run` would do."""
    if line.is_on("--rootfs"):
        return {}
    name, policy = line.operands[0], line.last("--pull")
    found = engine.inspect("image", name)
    if policy == "always" or (not found and policy != "never"):
        passed_on = (f"{option}={value}" for option in ("--platform", "--authfile") for value in line.values(option))
        # If it fails, `run` tries again and gives the reason.
        subprocess.call([*engine.argv, "pull", *passed_on, name], stdout=sys.stderr, stderr=subprocess.DEVNULL)
        found = engine.inspect("image", name)
    return (found or {}).get("Config") or {}


def _typed_variables(line: CommandLine) -> dict[str, str]:
    entries = []
    for path in filter(os.path.isfile, line.values("--env-file")):  # a pipe can be read only once
        with suppress(OSError), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            entries += [entry.lstrip() for entry in file.read().splitlines()]
    named = (entry.partition("=") for entry in (*entries, *line.values("--env")))
    return {
        name: value if equals else os.environ[name] for name, equals, value in named if equals or name in os.environ
    }


def _let_report(line: CommandLine, image: dict[str, Any], folder: ContainerFolder) -> None:
    """A container that runs as neither root nor the user gets a group that can write to the peaks folder."""
    user = (line.last("--user") or image.get("User") or "0").partition(":")[0]
    if user in ("0", "root", str(os.getuid())) and not line.values("--cap-drop"):
        return
    for gid in _SPARE_GIDS:
        try:
            grp.getgrgid(gid)
        except KeyError:
            with suppress(OSError):  # it is then capped, but reports nothing
                folder.open_to_group(gid)
                line.add("--group-add", str(gid))
            return


def _limit_ram(line: CommandLine) -> None:
    if limit_mib := os.environ.get("GPUQ_JOB_RAM_MIB"):
        limit = max(int(limit_mib), _LEAST_MEMORY_MIB) * MIB
        asked = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt]?)i?b?", (line.last("--memory") or "").lower())
        if not asked or not 0 < float(asked[1]) * 1024 ** " kmgt".index(asked[2] or " ") <= limit:
            line.add("--memory", str(limit))
            line.add("--memory-swap", str(limit))
        else:
            del os.environ["GPUQ_JOB_RAM_MIB"]  # so that the watcher does not blame --ram for the user's own limit
