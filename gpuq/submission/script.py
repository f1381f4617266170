"""Applies a script's directives to a draft. Flags override #GPUQ lines, which override #SBATCH lines."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise

from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.host.accounts import user_name
from gpuq.models.request import Batch
from gpuq.models.spec import parse_spec
from gpuq.models.views import Status
from gpuq.protocol import Look
from gpuq.slurm import values
from gpuq.slurm.directives import GPUQ, VARIABLES, Directive, read_header
from gpuq.slurm.variables import AT_START, OF_AN_ARRAY
from gpuq.submission.command import Draft, Script, named_output
from gpuq.submission.sweeps import parse_array
from gpuq.units import format_size

MAX_BYTES = 1024 * 1024
_FOLLOWED = {
    *values.ALLOCATION_OPTIONS,
    *("job-name", "time", "array", "dependency", "output", "error", "open-mode", "chdir", "signal", "export"),
    *("hold", "wait"),
}
# These are refused, because ignoring them would run something other than what the user meant.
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


def follow_directives(draft: Draft) -> None:
    """The draft's program must be a script with directives."""
    path = draft.argv[0]
    text = _read_script(path, draft.submit_folder)
    header = read_header(text, path)
    draft.warnings += header.warnings
    # A #GPUQ --notify-on line must not narrow a --notify that was given as a flag.
    draft.spec = draft.spec.but(notify_on=draft.spec.occasions or None)
    for directive in header.gpuq.values():
        _follow_gpuq(draft, directive)
    if not header.for_slurm:
        return  # It runs in place like any program, and so finds the files beside it.
    _follow_sbatch(draft, header.sbatch, text)
    interpreter = header.interpreter or ("bash",)
    draft.script = Script(len(interpreter), text)
    in_job = os.path.normpath(os.path.join(draft.submit_folder, path)) if draft.chdir else path
    draft.argv = (*interpreter, in_job, *draft.argv[1:])
    draft.spec = draft.spec.but(name=draft.spec.name or os.path.basename(path)[:100])


def _read_script(name: str, folder: str) -> str:
    """Returns the text with Unix line ends and no byte order mark, however it was saved."""
    path = os.path.join(folder, name)
    if os.path.getsize(path) > MAX_BYTES:
        raise Refused(f"{name} is over the limit of 1M for a script: move its data to a file of its own.")
    with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        text = file.read()
    if "\0" in text:
        raise Refused(f"{name} is not plain text: save it as UTF-8.")
    # Where there are line feeds, a lone carriage return is the script's own data.
    return re.sub("\r+\n" if "\n" in text else "\r", "\n", text)


def _follow_gpuq(draft: Draft, directive: Directive) -> None:
    name = directive.name
    with directive.parsing() as text:
        if text and name in GPUQ.flags:
            raise Refused(f"--{name} takes no value: take ={text} out.")
        stated = parse_spec({name.replace("-", "_"): name in GPUQ.flags or text})
    draft.set_default(name, directive.place, **stated.given())


def _follow_sbatch(draft: Draft, written: Mapping[str, Directive], text: str) -> None:
    directives = dict(written)
    for variable, name in VARIABLES.items():
        if value := draft.environment.get(variable):
            directives.pop(name, None)
            directives[name] = Directive(name, value, f"${variable}")
    for name, directive in directives.items():
        if name in _IMPOSSIBLE and (name, directive.value.lower()) != ("begin", "now"):
            raise directive.refusal(_IMPOSSIBLE[name])
    ignored = [f"--{name}" for name in directives if name not in _FOLLOWED]
    found = values.allocate(directives, draft.spec.gpus)
    _check_tasks(found, draft.argv[0], text)
    ignored += _follow_resources(draft, found, directives)
    ignored += _follow_export(draft, directives.get("export"))
    _follow_job_control(draft, directives)
    draft.batch = _batch(draft, found, directives)
    if ignored:
        draft.warnings.append(f"Ignored, as they mean nothing here: {', '.join(ignored)}.")
    at_start = (*AT_START, *(OF_AN_ARRAY if draft.array else ()))
    given = {*at_start, *draft.batch.variables, *draft.environment, *re.findall(r"\b(SLURM_\w+)=", text)}
    if unset := sorted(set(re.findall(r"\$\{?(SLURM_\w+)\b(?!:?[-=+])", _code(text))) - given):
        draft.warnings.append(f"{draft.argv[0]} reads {', '.join(unset)}, which will not be set.")


def _code(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*", "", text)


def _check_tasks(found: values.Allocation, script: str, text: str) -> None:
    """Refuses an srun of several tasks. In a script without srun, --ntasks only counts CPUs."""
    for number, line in enumerate(text.split("\n") if found.tasks > 1 else (), 1):
        if _SRUN.search(line) and not _ONE_TASK.search(line):
            raise Refused(
                f"{script}, line {number}: srun would start {found.tasks} tasks, and gpuq's starts one: "
                "ask for one task, and start the processes with torchrun."
            )


def _follow_resources(draft: Draft, found: values.Allocation, directives: Mapping[str, Directive]) -> list[str]:
    """Returns the directives that it ignored."""
    if time := directives.get("time"):
        with time.parsing() as text:
            draft.set_default("time", time.place, time_s=values.parse_time(text))
    if (ram := found.ram_from) and found.ram_mib and not draft.spec.ram_mib:
        draft.set_default("ram", ram.place, ram_mib=found.ram_mib)
        in_all = "" if ram.name == "mem" else f", or {format_size(found.ram_mib)} in all,"
        draft.ram_as_written = f"--{ram.name}={ram.value}{in_all}"
    if found.gpus_from:
        draft.set_default("gpus", found.gpus_from.place, gpus=found.gpus)
    spec = draft.spec
    if spec.gpus is None and not (spec.mem or spec.gpu_type or spec.gpu_ids):
        draft.spec = spec.but(gpus=0)
        draft.warnings.append(f"{draft.argv[0]} names no GPU, so it gets none: for one, add `#SBATCH --gpus=1`.")
    ignored = [f"--gres={other}" for other in found.other_gres]
    if found.gpu_types and draft.spec.gpus and not spec.gpu_type:
        if len(found.gpu_types) == 1 and (part := _part_of_a_name(found.gpu_types[0])):
            draft.spec = draft.spec.but(gpu_type=part)
        else:
            ignored += [f"GPU type {kind}" for kind in found.gpu_types]
    return ignored


def _part_of_a_name(kind: str) -> str | None:
    """Finds a cluster's GPU type, such as rtx_3090, in the name of a GPU here, and returns it as spelt there."""
    pattern = r"[\W_]*".join(re.findall("[a-z0-9]", kind.lower()))
    names = (gpu.name for gpu in ask(Look(waiting=0, ended=0), Status).gpus)
    return next((match[0] for name in names if (match := re.search(rf"{pattern}(?![0-9])", name, re.I))), None)


def _follow_export(draft: Draft, export: Directive | None) -> list[str]:
    """A job always gets the whole environment: there is no login on a compute node to build another."""
    items = export.value.split(",") if export else ["ALL"]
    for name, equals, value in (item.partition("=") for item in items):
        if name and equals:
            draft.environment[name] = value
    return [f"--export={items[0]}"] if items[0].upper() in ("NONE", "NIL") else []


def _follow_job_control(draft: Draft, directives: Mapping[str, Directive]) -> None:
    name = directives["job-name"].value.strip() if "job-name" in directives else ""
    draft.spec = draft.spec.but(name=draft.spec.name or name[:100] or None)
    if hold := directives.get("hold"):
        draft.set_default("hold", hold.place, hold=True)
    draft.wait |= "wait" in directives
    if (array := directives.get("array")) and not draft.array:
        with array.parsing() as text:
            draft.array = parse_array(re.sub(r"[][]|%0+$", "", text))
    if draft.array:
        # Slurm treats the indices as a set of numbers: no repeats, and no leading zeros.
        draft.array = tuple(map(str, sorted(set(map(int, draft.array[0]))))), draft.array[1]
    if (dependency := directives.get("dependency")) and not (draft.spec.after or draft.spec.after_any):
        with dependency.parsing() as text:
            after, after_any = values.parse_dependency(text)
        draft.spec = draft.spec.but(after=after, after_any=after_any)
    if chdir := directives.get("chdir"):
        draft.chdir = os.path.normpath(os.path.join(draft.submit_folder, chdir.value))
        if not os.path.isdir(draft.chdir):
            raise chdir.refusal(f"There is no folder {draft.chdir} here: create it, or change --chdir.")


def _batch(draft: Draft, found: values.Allocation, directives: Mapping[str, Directive]) -> Batch:
    here, host = draft.submit_folder, os.uname().nodename.partition(".")[0]
    name = draft.spec.name or os.path.basename(draft.argv[0])

    def pattern(text: str, folder: str) -> str:
        # sbatch leaves ~ as it is, but here a folder of that name would be made.
        path = values.file_pattern(os.path.expanduser(text), name, user_name(os.getuid()), host)
        return os.path.join(values.literal(folder), path)

    def stated(option: str) -> str | None:
        if not (directive := directives.get(option)) or not directive.value:
            return None
        path = pattern(os.devnull if directive.value.lower() == "none" else directive.value, draft.chdir or here)
        with directive.parsing():
            return _check_log_path(path)

    if draft.spec.output is not None:
        output, error = (
            _check_log_path(pattern(named_output(draft.spec.output, draft, values.literal(name)), here)),
            None,
        )
    else:
        default = "slurm-%A_%a.out" if draft.array and not draft.parameters else "slurm-%j.out"
        output, error = stated("output") or _check_log_path(pattern(default, draft.chdir or here)), stated("error")
    draft.spec = draft.spec.but(output=output)
    signal = None
    if directive := directives.get("signal"):
        with directive.parsing() as text:
            signal = values.parse_signal(text)
    mode = directives.get("open-mode")
    if mode and mode.value.lower() not in ("append", "truncate"):
        raise mode.refusal(f"--open-mode {mode.value!r} is not known: write append or truncate.")
    variables = {"SLURM_SUBMIT_DIR": here, "SLURM_SUBMIT_HOST": host} | _counts(found, draft)
    return Batch(error=error, append=bool(mode and mode.value.lower() == "append"), signal=signal, variables=variables)


def _check_log_path(pattern: str) -> str:
    """Missing folders are made when the job starts, so the nearest one that exists must allow that."""
    existing = path = pattern.replace("%%", "%")
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if os.path.isdir(path) or path.endswith("/"):
        raise Refused(f"{path} is a folder: name a file in it, such as slurm-%j.out.")
    if not os.access(existing, os.W_OK) or (existing != path and not os.path.isdir(existing)):
        raise Refused(f"{path} is not yours to write: choose another file, or give `gpuq submit --output`.")
    return pattern


def _counts(found: values.Allocation, draft: Draft) -> dict[str, str]:
    counts = {"SLURM_CPUS_ON_NODE": found.cpus, "SLURM_JOB_CPUS_PER_NODE": found.cpus}
    if found.cpus_per_task:
        counts["SLURM_CPUS_PER_TASK"] = found.cpus_per_task
    if draft.array:
        indices = list(map(int, draft.array[0]))
        steps = {later - earlier for earlier, later in pairwise(indices)}
        counts |= {
            "SLURM_ARRAY_TASK_COUNT": len(indices),
            "SLURM_ARRAY_TASK_MIN": indices[0],
            "SLURM_ARRAY_TASK_MAX": indices[-1],
            "SLURM_ARRAY_TASK_STEP": steps.pop() if len(steps) == 1 else 1,
        }
    return {name: str(number) for name, number in counts.items()}
