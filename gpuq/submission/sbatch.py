"""What each #SBATCH option comes to on one machine."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise

from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.host.accounts import user_name
from gpuq.models.request import Batch
from gpuq.models.views import Status
from gpuq.protocol import Look
from gpuq.slurm import allocation, values
from gpuq.slurm.allocation import Allocation
from gpuq.slurm.directives import Directive
from gpuq.slurm.options import VARIABLES
from gpuq.slurm.variables import AT_START, OF_AN_ARRAY
from gpuq.submission.order import Order
from gpuq.submission.sweeps import parse_array
from gpuq.units import format_size

_FOLLOWED = {
    *allocation.OPTIONS,
    *("job-name", "time", "array", "dependency", "output", "error", "open-mode", "chdir", "signal", "export", "hold"),
}
# To ignore these would run something else than was meant.
_IMPOSSIBLE = {
    "begin": "gpuq cannot start a job at a set time: write --hold, and `gpuq release` it then.",
    "input": "A job's stdin is empty: redirect it in the script, with <.",
    "export-file": "gpuq does not read --export-file: source that file in the script.",
    "container": "gpuq starts no container: start it in the script.",
    "wrap": "--wrap has no place in a script: write its command below the directives.",
    "test-only": "--test-only would be passed over: take it out, and use `gpuq submit --dry-run`.",
    "uid": "A job runs as whoever submits it: take --uid out.",
}
_SRUN = re.compile(r"^[^#]*(?<![\w./-])srun\s")
_ONE_TASK = re.compile(r"\s(-n\s*|--ntasks[= ])1\b")


def follow_sbatch(order: Order, written: Mapping[str, Directive], text: str) -> None:
    directives = dict(written)
    for variable, name in VARIABLES.items():
        if value := order.environment.get(variable):
            directives.pop(name, None)
            directives[name] = Directive(name, value, f"${variable}")
    for name, directive in directives.items():
        if name in _IMPOSSIBLE and (name, directive.value.lower()) != ("begin", "now"):
            raise directive.refusal(_IMPOSSIBLE[name])
    ignored = [f"--{name}" for name in directives if name not in _FOLLOWED]
    found = allocation.allocate(directives, order.asked.gpus)
    _check_tasks(found, order.argv[0], text)
    ignored += _follow_resources(order, found, directives)
    ignored += _follow_export(order, directives.get("export"))
    _follow_flow(order, directives)
    order.batch = _batch(order, found, directives)
    if ignored:
        order.remarks.append(f"Ignored, as they mean nothing here: {', '.join(ignored)}.")
    at_start = (*AT_START, *(OF_AN_ARRAY if order.array else ()))
    given = {*at_start, *order.batch.variables, *order.environment, *re.findall(r"\b(SLURM_\w+)=", text)}
    if unset := sorted(set(re.findall(r"\$\{?(SLURM_\w+)\b(?!:?[-=+])", _code(text))) - given):
        order.remarks.append(f"{order.argv[0]} reads {', '.join(unset)}, which will not be set.")


def _code(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*", "", text)


def _check_tasks(found: Allocation, script: str, text: str) -> None:
    """Without srun, --ntasks only counts CPUs."""
    for number, line in enumerate(text.split("\n") if found.tasks > 1 else (), 1):
        if _SRUN.search(line) and not _ONE_TASK.search(line):
            raise Refused(
                f"{script}, line {number}: srun would start {found.tasks} tasks, and gpuq's starts one: "
                "ask for one task, and start the processes with torchrun."
            )


def _follow_resources(order: Order, found: Allocation, directives: Mapping[str, Directive]) -> list[str]:
    """Returns what it ignored."""
    if time := directives.get("time"):
        with time.blamed() as text:
            order.fall_back_on("time", time.place, time_s=values.parse_time(text))
    if (ram := found.ram_from) and found.ram_mib and not order.asked.ram_mib:
        order.fall_back_on("ram", ram.place, ram_mib=found.ram_mib)
        in_all = "" if ram.name == "mem" else f", or {format_size(found.ram_mib)} in all,"
        order.ram_as_written = f"--{ram.name}={ram.value}{in_all}"
    if found.gpus_from:
        order.fall_back_on("gpus", found.gpus_from.place, gpus=found.gpus)
    asked = order.asked
    if asked.gpus is None and not (asked.mem or asked.gpu_type or asked.gpu_ids):
        order.asked = asked.but(gpus=0)
        order.remarks.append(f"{order.argv[0]} names no GPU, so it gets none: for one, add `#SBATCH --gpus=1`.")
    ignored = [f"--gres={other}" for other in found.other_gres]
    if found.gpu_types and order.asked.gpus and not asked.gpu_type:
        if len(found.gpu_types) == 1 and (part := _part_of_a_name(found.gpu_types[0])):
            order.asked = order.asked.but(gpu_type=part)
        else:
            ignored += [f"GPU type {kind}" for kind in found.gpu_types]
    return ignored


def _part_of_a_name(kind: str) -> str | None:
    """How a card here spells a site's label, such as rtx_3090."""
    pattern = r"[\W_]*".join(re.findall("[a-z0-9]", kind.lower()))
    names = (gpu.name for gpu in ask(Look(waiting=0, ended=0), Status).gpus)
    return next((match[0] for name in names if (match := re.search(rf"{pattern}(?![0-9])", name, re.I))), None)


def _follow_export(order: Order, export: Directive | None) -> list[str]:
    """A job always gets the whole environment: there is no login on a compute node to build another."""
    items = export.value.split(",") if export else ["ALL"]
    for name, equals, value in (item.partition("=") for item in items):
        if name and equals:
            order.environment[name] = value
    return [f"--export={items[0]}"] if items[0].upper() in ("NONE", "NIL") else []


def _follow_flow(order: Order, directives: Mapping[str, Directive]) -> None:
    name = directives["job-name"].value.strip() if "job-name" in directives else ""
    order.asked = order.asked.but(name=order.asked.name or name[:100] or None)
    order.held = "hold" in directives
    if (array := directives.get("array")) and not order.array:
        with array.blamed() as text:
            order.array = parse_array(re.sub(r"[][]|%0+$", "", text))
    if order.array:
        # To Slurm these are a set of numbers.
        order.array = tuple(map(str, sorted(set(map(int, order.array[0]))))), order.array[1]
    if (dependency := directives.get("dependency")) and not (order.after or order.after_any):
        with dependency.blamed() as text:
            order.after, order.after_any = values.parse_dependency(text)
    if chdir := directives.get("chdir"):
        order.folder = os.path.normpath(os.path.join(order.here, chdir.value))
        if not os.path.isdir(order.folder):
            raise chdir.refusal(f"There is no folder {order.folder} here: create it, or change --chdir.")


def _batch(order: Order, found: Allocation, directives: Mapping[str, Directive]) -> Batch:
    here, host = order.here, os.uname().nodename.partition(".")[0]
    name = order.asked.name or os.path.basename(order.argv[0])

    def pattern(text: str, folder: str) -> str:
        # sbatch leaves ~ as it is, but here a folder of that name would be made.
        path = values.file_pattern(os.path.expanduser(text), name, user_name(os.getuid()), host)
        return os.path.join(values.literal(folder), path)

    def stated(option: str) -> str | None:
        if not (directive := directives.get(option)) or not directive.value:
            return None
        path = pattern(os.devnull if directive.value.lower() == "none" else directive.value, order.folder or here)
        with directive.blamed():
            return _check_place(path)

    if order.output is not None:
        order.output, error = _check_place(pattern(order.output, here)), None
    else:
        default = "slurm-%A_%a.out" if order.array and not order.parameters else "slurm-%j.out"
        order.output, error = stated("output") or _check_place(pattern(default, order.folder or here)), stated("error")
    signal = None
    if directive := directives.get("signal"):
        with directive.blamed() as text:
            signal = values.parse_signal(text)
    mode = directives.get("open-mode")
    if mode and mode.value.lower() not in ("append", "truncate"):
        raise mode.refusal(f"--open-mode {mode.value!r} is not known: write append or truncate.")
    variables = {"SLURM_SUBMIT_DIR": here, "SLURM_SUBMIT_HOST": host} | _counts(found, order)
    return Batch(error=error, append=bool(mode and mode.value.lower() == "append"), signal=signal, variables=variables)


def _check_place(pattern: str) -> str:
    """Missing folders are made when the job starts, so the nearest one that exists must allow that."""
    existing = path = pattern.replace("%%", "%")
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if os.path.isdir(path) or path.endswith("/"):
        raise Refused(f"{path} is a folder: name a file in it, such as slurm-%j.out.")
    if not os.access(existing, os.W_OK) or (existing != path and not os.path.isdir(existing)):
        raise Refused(f"{path} is not yours to write: choose another file, or give `gpuq submit --output`.")
    return pattern


def _counts(found: Allocation, order: Order) -> dict[str, str]:
    counts = {"SLURM_CPUS_ON_NODE": found.cpus, "SLURM_JOB_CPUS_PER_NODE": found.cpus}
    if found.cpus_per_task:
        counts["SLURM_CPUS_PER_TASK"] = found.cpus_per_task
    if order.array:
        indices = list(map(int, order.array[0]))
        steps = {later - earlier for earlier, later in pairwise(indices)}
        counts |= {
            "SLURM_ARRAY_TASK_COUNT": len(indices),
            "SLURM_ARRAY_TASK_MIN": indices[0],
            "SLURM_ARRAY_TASK_MAX": indices[-1],
            "SLURM_ARRAY_TASK_STEP": steps.pop() if len(steps) == 1 else 1,
        }
    return {name: str(number) for name, number in counts.items()}
