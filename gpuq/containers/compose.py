"""What the shim does with `docker compose run`: the same as with `docker run`, for that one service.

`run` has no option for GPUs, so compose is given a changed copy of the configuration that it has itself resolved.
"""

import json
import os
import tempfile
from collections.abc import Sequence
from typing import Any

from gpuq.containers.command_line import CommandLine, split_options
from gpuq.containers.docker import is_local, read_image, run_watched, tie_to_job
from gpuq.containers.engine import Engine
from gpuq.containers.folder import ContainerFolder
from gpuq.containers.gpu_request import CDI, as_csv, request_fields
from gpuq.containers.handover import hand_over, remark

_SWITCHES = "--all-resources --compatibility --dry-run --help --verbose --no-ansi"
_SWITCHES_OF_RUN = (
    "-d -i -t -T -P -q --detach --interactive --tty --no-TTY --no-tty --service-ports --quiet --quiet-build "
    "--quiet-pull --build --no-deps --remove-orphans --rm --use-aliases --help"
)
_AS_OPTIONS = ("--env", "--label", "--volume")


def carry_out(program: str, words: Sequence[str], before: list[str], folder: ContainerFolder) -> int:
    """`before` are docker's own options."""
    engine = Engine.as_called(program, before)
    own, rest = split_options(words[len(before) + 1 :], _SWITCHES)
    verb, *rest = rest or [""]
    line = CommandLine(["compose"], verb, *split_options(rest, _SWITCHES_OF_RUN))
    whole = CommandLine([], "compose", own, [])
    if verb in ("up", "start", "exec") or (verb == "run" and engine.is_podman):
        remark(f"what `compose {verb}` starts is not part of the job: use `docker compose run --rm SERVICE`.")
    elif verb == "run" and line.operands and is_local(engine, line):
        # With the caller's whole environment, which compose files can refer to.
        reader, name = engine.but(environment=dict(os.environ)), line.operands[0]
        # If it fails, so will the command itself, which gives the reason.
        if resolved := reader.ask(*whole.words, "--profile=*", "config", "--format=json"):
            project = json.loads(resolved)
            if name in project["services"]:
                return _run(reader, whole, line, project, folder)
    return hand_over(program, words)


def _run(
    reader: Engine, whole: CommandLine, line: CommandLine, project: dict[str, Any], folder: ContainerFolder
) -> int:
    name, engine = line.operands[0], Engine.as_called(reader.argv[0], reader.argv[1:])
    service = project["services"][name]
    plain = _as_docker_run(service, service.get("image") or f"{project['name']}-{name}")
    plain.options += line.options
    if "build" in service and not engine.inspect("image", plain.operands[0]):
        os.spawnv(os.P_WAIT, engine.argv[0], [*engine.argv, *whole.words, "build", name])
    earlier = {option: len(plain.values(option)) for option in _AS_OPTIONS}
    token = tie_to_job(engine, plain, read_image(engine, plain), folder)
    for option in _AS_OPTIONS:
        line.add(option, *plain.values(option)[earlier[option] :])
    _apply(plain, service)
    # A file with no name, since it holds the project's secrets.
    with tempfile.TemporaryFile("w") as file:
        json.dump(project, file)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    for option in ("-f", "--file"):
        whole.drop(option)
    whole.add("--file", f"/proc/{os.getpid()}/fd/{descriptor}")
    line.before = [*engine.argv[1:], *whole.words]
    return run_watched(engine, line.words, {token: None}, line.is_on("--detach"), folder)


def _as_docker_run(service: dict[str, Any], image: str) -> CommandLine:
    """The parts of a service that gpuq looks at. Its requests for GPUs are taken out of it."""
    line = CommandLine([], "run", [], [image])
    resources = service.setdefault("deploy", {}).setdefault("resources", {})
    devices = resources.setdefault("reservations", {}).setdefault("devices", [])
    requests = [
        device for device in devices if "gpu" in device.get("capabilities", ()) or device.get("driver") == "nvidia"
    ]
    devices[:] = [device for device in devices if device not in requests]
    for request in (*requests, *service.pop("gpus", ())):
        named, count = request.get("device_ids") or [], request.get("count", -1)
        if request.get("driver") == "cdi":
            line.add("--device", *named)
            continue
        fields = {"device": ",".join(named)} if named else {"count": "all" if count in (-1, "all") else str(count)}
        line.add("--gpus", as_csv(fields | {"capabilities": ",".join(request.get("capabilities") or ["gpu"])}))
    listed = service.pop("devices", [])
    sources = [device if isinstance(device, str) else device["source"] for device in listed]
    line.add("--device", *sources)
    service["devices"] = [device for device, source in zip(listed, sources, strict=True) if not source.startswith(CDI)]
    # Resolved values have their dollar signs doubled.
    variables = service.get("environment", {}).items()
    line.add("--env", *(f"{name}={value.replace('$$', '$')}" for name, value in variables if value is not None))
    line.add("--cap-drop", *service.get("cap_drop", ()))
    memory = service.get("mem_limit") or resources.get("limits", {}).get("memory")
    settings = {f"--{key}": service.get(key) for key in ("privileged", "runtime", "user", "platform")}
    settings |= {"--memory": memory, "--pull": "never" if "build" in service else service.get("pull_policy")}
    line.options += [(option, str(value)) for option, value in settings.items() if value]
    return line


def _apply(line: CommandLine, service: dict[str, Any]) -> None:
    """Puts in the service what `compose run` has no option for."""
    resources = service["deploy"]["resources"]
    for fields in map(request_fields, line.values("--gpus")):
        request = {"device_ids": fields["device"].split(","), "capabilities": fields["capabilities"].split(",")}
        resources["reservations"]["devices"].append({"driver": "nvidia"} | request)
    service["devices"] += [device for device in line.values("--device") if device.startswith(CDI)]
    service["group_add"] = [*service.get("group_add", ()), *line.values("--group-add")]
    if limit := line.last("--memory-swap"):
        resources.get("limits", {}).pop("memory", None)
        service["mem_limit"] = service["memswap_limit"] = limit
