"""Applies Slurm's options to a draft. Flags override #GPUQ lines, which override #SBATCH lines."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from itertools import pairwise
from typing import BinaryIO

from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.host.accounts import user_name
from gpuq.models.request import ARRAY_PARAMETER, Batch
from gpuq.models.spec import MAX_DEPENDENCIES, parse_spec
from gpuq.moments import parse_moment
from gpuq.protocol import Look
from gpuq.slurm import values
from gpuq.slurm.directives import GPUQ, VARIABLES, Header, read_header
from gpuq.slurm.options import Directive, override
from gpuq.slurm.site import PARTITION, node_name
from gpuq.slurm.variables import AT_START, OF_AN_ARRAY
from gpuq.submission.command import Draft, Script, find_program, named_output
from gpuq.submission.sweeps import parse_array
from gpuq.units import format_size
lazy from gpuq.client.slurm_jobs import own_ids
lazy from gpuq.models.views import Status
lazy from gpuq.slurm.rows import parse_references

type Directives = Mapping[str, Directive]

MAX_BYTES = 1024 * 1024
PREEMPTIBLE = "preemptible"  # as a --qos or a --partition
_FOLLOWED = {
    *values.ALLOCATION_OPTIONS,
    *("job-name", "time", "array", "dependency", "output", "error", "open-mode", "chdir", "signal", "export"),
    *("hold", "wait", "begin", "requeue", "no-requeue", "gpu-bind", "parsable", "exclusive"),
}
# These are refused, because ignoring them would run something other than what the user meant.
_IMPOSSIBLE = {
    "input": "A job's stdin is empty: redirect it in the script, with <.",
    "export-file": "gpuq does not read --export-file: source that file in the script.",
    "container": "gpuq starts no container: start it in the script.",
    "wrap": "--wrap has no place in a script: write its command below the directives.",
    "test-only": "--test-only would be passed over: take it out, and use `gpuq submit --dry-run`.",
    "uid": "A job runs as whoever submits it: take --uid out.",
}
# Each #GPUQ option, and the options on sbatch's command line that override it.
_SAME_AS = {
    "name": ("job-name",),
    "time": ("time",),
    "begin": ("begin",),
    "signal": ("signal",),
    "ram": values.RAM_OPTIONS,
}
_OF_A_STEP = re.compile(r"SLURM_(NTASKS\w*|NPROCS|PROCID|LOCALID|STEP\w+|GPUS_PER_TASK|GPU_BIND)")
# Tools write each script to a file with a random name, and remove it at once.
_GENERATED = re.compile(r"\.submission_file_\w+\.sh|tmp\w{8}(\.\w+)?")


def follow_directives(draft: Draft) -> None:
    """The draft's program must be a script with directives."""
    text = read_script(draft.argv[0], draft.submit_folder)
    header = read_header(text, draft.argv[0])
    if header.for_slurm:
        _follow_script(draft, text, header, {})
    else:
        _follow_header(draft, header)  # It runs in place like any program, and so finds the files beside it.


def follow_script(draft: Draft, text: str, given: Directives) -> Header:
    """For sbatch, with the options on its command line. The draft has no argv if the script came from stdin."""
    header = read_header(text, draft.argv[0] if draft.argv else "The input")
    _follow_script(draft, text, header, given)
    return header


def follow_command(draft: Draft, command: str, given: Directives) -> None:
    """For sbatch --wrap."""
    given = {"job-name": Directive("job-name", "wrap"), **given}
    if f"{{{ARRAY_PARAMETER}}}" in command:  # in an argument, an array would fill that in
        _follow_script(draft, f"{command}\n", Header(interpreter=("/bin/sh",)), given)
    else:
        draft.argv = ("/bin/sh", "-c", command)
        _follow_sbatch(draft, _overridden({}, given, draft), command, "The command")


def follow_srun(draft: Draft, given: Directives) -> None:
    """For srun outside a job, which has no log."""
    found = values.allocate(given)
    _tell_ignored(draft, _follow_resources(draft, found, given, "The command"))
    _follow_job_control(draft, given)
    draft.batch = Batch(variables=_variables(draft, found, given, ()))


def within_ram[Answer](draft: Draft, send: Callable[[], Answer]) -> Answer:
    """Sends the draft. If it asks for a cluster node's RAM, it is sent again with no limit."""
    try:
        return send()
    except Refused as error:
        if error.option == "mem" and "gpumem" in draft.lines:
            # The daemon's advice names gpuq's --mem, which to sbatch is host RAM.
            text = re.sub("--mem (?=[0-9])", "--gres=gpumem:", str(error)).replace("--mem", "gpumem")
            raise Directive("gres", "", draft.lines["gpumem"]).refusal(text) from None
        if error.option != "ram" or not draft.ram_as_written:
            raise
    place = draft.lines.pop("ram", "")
    warning = f"{draft.ram_as_written} is more RAM than this machine has, so the job gets what there is."
    draft.warnings.append(f"{place}: {warning}" if place else warning)
    draft.spec = draft.spec.but(ram_mib=None)
    return send()


def read_script(name: str, folder: str) -> str:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return decode_script(file, name)
    except OSError as error:
        raise Refused(f"{name} cannot be read ({error.strerror}): check its path.") from None


def decode_script(file: BinaryIO, name: str) -> str:
    """Returns the text with Unix line ends and no byte order mark, however it was saved."""
    data = file.read(MAX_BYTES + 1)
    if data.startswith(b"\x7fELF"):
        raise Refused(f"{name} is a program, not a script: give the whole command to --wrap.")
    if len(data) > MAX_BYTES:
        raise Refused(f"{name} is over the limit of 1M for a script: move its data to a file of its own.")
    text = data.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise Refused(f"{name} is not plain text: save it as UTF-8.")
    if not text.strip():
        raise Refused(f"{name} is empty: give a script.")
    # Where there are line feeds, a lone carriage return is the script's own data.
    return re.sub("\r+\n" if "\n" in text else "\r", "\n", text)


def _follow_script(draft: Draft, text: str, header: Header, given: Directives) -> None:
    path, *arguments = draft.argv or ("",)
    _follow_header(draft, header, given)
    directives = _overridden(header.sbatch, given, draft)
    default_name = os.path.basename(path)[:100] or "sbatch"
    interpreter = header.interpreter or ("bash",)
    if not find_program(interpreter[0], draft.environment.get("PATH"), draft.submit_folder):
        raise Refused(f"{path or 'The script'} needs {interpreter[0]}, which is missing: correct its #! line.")
    draft.argv = (path or default_name, *arguments)
    _follow_sbatch(draft, directives, text, path or "The script")
    draft.spec = draft.spec.but(name=draft.spec.name or default_name)
    draft.script = Script(len(interpreter), text)
    if not path or _GENERATED.fullmatch(default_name):
        # The job runs a copy in place of this word, and --mem auto learns by it.
        path = f"({draft.spec.name})"
    elif draft.chdir:
        path = os.path.normpath(os.path.join(draft.submit_folder, path))
    draft.argv = (*interpreter, path, *arguments)


def _follow_header(draft: Draft, header: Header, given: Directives | None = None) -> None:
    draft.warnings += header.warnings
    # A #GPUQ --notify-on line must not narrow a --notify that was given as a flag.
    draft.spec = draft.spec.but(notify_on=draft.spec.occasions or None)
    overridden = {name for name, others in _SAME_AS.items() if given and given.keys() & others}
    if given:
        asked = values.allocate(given)
        overridden |= {name for name, value in {"gpus": asked.gpus_from, "mem": asked.gpu_memory}.items() if value}
    for directive in header.gpuq.values():
        if directive.name not in overridden:
            _follow_gpuq(draft, directive)


def _follow_gpuq(draft: Draft, directive: Directive) -> None:
    name = directive.name
    with directive.parsing() as text:
        if text and name in GPUQ.flags:
            raise Refused(f"--{name} takes no value: take ={text} out.")
        stated = parse_spec({name.replace("-", "_"): name in GPUQ.flags or text})
    draft.set_default(name, directive.place, **stated.given())


def _overridden(written: Directives, given: Directives, draft: Draft) -> Directives:
    """The script's directives, then the SBATCH_* variables, then the command line."""
    directives = dict(written)
    variables = (Directive(name, draft.environment.get(each, ""), f"${each}") for each, name in VARIABLES.items())
    for directive in (*(variable for variable in variables if variable.value), *given.values()):
        override(directives, directive)
    return directives


def _follow_sbatch(draft: Draft, directives: Directives, text: str, subject: str) -> None:
    for name, directive in directives.items():
        if name in _IMPOSSIBLE:
            raise directive.refusal(_IMPOSSIBLE[name])
    # Submitted from a step, here or under a real Slurm, the job would otherwise take its tasks for its own.
    draft.environment = {name: value for name, value in draft.environment.items() if not _OF_A_STEP.fullmatch(name)}
    ignored = [f"--{name}" for name, directive in directives.items() if not _is_followed(directive)]
    found = values.allocate(directives, draft.spec.gpus)
    ignored += _follow_resources(draft, found, directives, subject)
    ignored += _follow_export(draft, directives.get("export"))
    _follow_job_control(draft, directives)
    # Those with a default, as in ${SLURM_NTASKS:-1}, do without.
    read = set(re.findall(r"\$\{?(SLURM_\w+)\b(?!:?[-=+])", re.sub(r"(?m)^[ \t]*#.*", "", text)))
    draft.batch = _batch(draft, directives).but(variables=_variables(draft, found, directives, read))
    _tell_ignored(draft, ignored)
    at_start = (*AT_START, "SLURM_TMPDIR", *(OF_AN_ARRAY if draft.array else ()))
    known = {*at_start, *draft.batch.variables, *draft.environment, *re.findall(r"\b(SLURM_\w+)=", text)}
    # In quotes, a script can leave these for srun's tasks to expand.
    if unset := sorted(name for name in read - known if not ("srun" in text and name.startswith("SLURM_STEP"))):
        draft.warnings.append(f"{subject} reads {', '.join(unset)}, which will not be set.")


def _is_followed(directive: Directive) -> bool:
    if directive.name in ("qos", "partition"):
        return directive.value.lower() in (PREEMPTIBLE, PARTITION)
    return directive.name in _FOLLOWED


def _tell_ignored(draft: Draft, ignored: list[str]) -> None:
    if ignored:
        draft.warnings.append(f"Ignored, as they mean nothing here: {', '.join(ignored)}.")


def _set_default(draft: Draft, option: str, directive: Directive, **fields: object) -> None:
    draft.set_default(option, directive.place or f"--{directive.name}={directive.value}", **fields)


def _follow_resources(draft: Draft, found: values.Allocation, directives: Directives, subject: str) -> list[str]:
    """Returns the directives that it ignored."""
    if time := directives.get("time"):
        with time.parsing() as text:
            _set_default(draft, "time", time, time_s=values.parse_time(text))
    if (ram := found.ram_from) and found.ram_mib and not draft.spec.ram_mib:
        draft.set_default("ram", ram.place, ram_mib=found.ram_mib)
        is_total = found.ram_mib == values.parse_ram(ram.value, ram.name)
        in_all = "" if is_total else f", or {format_size(found.ram_mib)} in all,"
        draft.ram_as_written = f"--{ram.name}={ram.value}{in_all}"
    if found.gpus_from:
        _set_default(draft, "gpus", found.gpus_from, gpus=found.gpus)
    if found.gpu_memory and draft.spec.gpus != 0:
        draft.set_default("gpumem", directives["gres"].place, mem=found.gpu_memory)
    spec = draft.spec
    if spec.gpus is None and not (spec.mem or spec.gpu_type or spec.gpu_ids):
        draft.spec = spec.but(gpus=0)
        option = "--gpus=1" if subject == "The command" else "`#SBATCH --gpus=1`"
        draft.warnings.append(f"{subject} names no GPU, so it gets none: for one, add {option}.")
    if (exclusive := directives.get("exclusive")) and draft.spec.gpus != 0:
        _set_default(draft, "mem", exclusive, mem="whole")  # also where the lab's default is to share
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
    text = export.value if export else "ALL"
    draft.environment |= values.exported(text)
    return [f"--export={first}"] if (first := text.partition(",")[0]).upper() in ("NONE", "NIL") else []


def _follow_dependency(draft: Draft, text: str) -> None:
    needed, singleton = values.parse_dependency(text)
    if max(map(len, needed.values()), default=0) > MAX_DEPENDENCIES:
        raise Refused(f"A job can wait for at most {MAX_DEPENDENCIES:,} others: wait for an array's id instead.")
    ids = {field: tuple(dict.fromkeys(own_ids(parse_references(words)))) for field, words in needed.items()}
    draft.spec = draft.spec.model_validate(draft.spec.__dict__ | ids).but(
        singleton=draft.spec.singleton or singleton or None
    )


def _follow_job_control(draft: Draft, directives: Directives) -> None:
    name = directives["job-name"].value.strip() if "job-name" in directives else ""
    draft.spec = draft.spec.but(name=draft.spec.name or name[:100] or None)
    if hold := directives.get("hold"):
        _set_default(draft, "hold", hold, hold=True)
    draft.wait |= "wait" in directives
    if (array := directives.get("array")) and not draft.array:
        with array.parsing() as text:
            draft.array = parse_array(re.sub(r"[][]|%0+$", "", text))
    if draft.array:
        # Slurm treats the indices as a set of numbers: no repeats, and no leading zeros.
        draft.array = tuple(map(str, sorted(set(map(int, draft.array[0]))))), draft.array[1]
    spec = draft.spec
    if (dependency := directives.get("dependency")) and not (spec.after or spec.after_any or spec.after_failure):
        with dependency.parsing() as text:
            _follow_dependency(draft, text)
    if begin := directives.get("begin"):
        with begin.parsing() as text:
            _set_default(draft, "begin", begin, begin_at=parse_moment(text, "--begin", past_ok=True))
    for place in (directives[name] for name in ("qos", "partition") if name in directives):
        if place.value.lower() == PREEMPTIBLE:
            _set_default(draft, "preemptible", place, preemptible=True)
    if chdir := directives.get("chdir"):
        draft.chdir = os.path.normpath(os.path.join(draft.submit_folder, chdir.value))
        if not os.path.isdir(draft.chdir):
            raise chdir.refusal(f"There is no folder {draft.chdir} here: create it, or change --chdir.")


def _batch(draft: Draft, directives: Directives) -> Batch:
    here, host = draft.submit_folder, node_name()
    name = draft.spec.name or os.path.basename(draft.argv[0])

    def pattern(text: str, folder: str) -> str:
        # sbatch leaves ~ as it is, but here a folder of that name would be made.
        path = values.file_pattern(os.path.expanduser(text), name, user_name(os.getuid()), host)
        return os.path.join(values.literal(folder), path)

    def stated(option: str) -> str | None:
        if not (directive := directives.get(option)) or not directive.value:
            return None
        path = pattern(os.devnull if directive.value.lower() == "none" else directive.value, draft.chdir or here)
        # A script often names a folder of the cluster that it was written for. A command line is meant for here.
        if directive.place and not (os.path.exists(folder := os.path.dirname(path)) or _is_usable_folder(folder)):
            instead = "the default file" if option == "output" else "the output's file"
            draft.warnings.append(f"{directive.place}: There is no folder {folder} here, so --{option} is {instead}.")
            return None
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
    append = bool(mode and mode.value.lower() == "append")
    return Batch(error=error, append=append, signal=signal, no_requeue="no-requeue" in directives)


def _is_usable_folder(pattern: str) -> bool:
    """Missing folders are made when the job starts. sbatch expands no variable, and none is to be named $HOME."""
    existing = path = pattern.replace("%%", "%")
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    return "$" not in path[len(existing) :] and os.path.isdir(existing) and os.access(existing, os.W_OK)


def _check_log_path(pattern: str) -> str:
    path = pattern.replace("%%", "%")
    if os.path.isdir(path) or path.endswith("/"):
        raise Refused(f"{path} is a folder: name a file in it, such as slurm-%j.out.")
    if not (os.access(path, os.W_OK) if os.path.exists(path) else _is_usable_folder(os.path.dirname(pattern))):
        raise Refused(f"{path} is not yours to write: choose another file, or give `gpuq submit --output`.")
    return pattern


def _variables(draft: Draft, found: values.Allocation, directives: Directives, read: Collection[str]) -> dict[str, str]:
    """The SLURM_* variables that are known at submit. `read` are those that the script itself reads."""
    counts: dict[str, object] = {"SLURM_SUBMIT_DIR": draft.submit_folder, "SLURM_SUBMIT_HOST": node_name()}
    counts |= {"SLURM_CPUS_ON_NODE": found.cpus, "SLURM_JOB_CPUS_PER_NODE": found.cpus}
    counts["SLURM_TASKS_PER_NODE"] = found.tasks
    for name in ("cpus-per-task", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task", "gpu-bind"):
        if name in directives:
            counts[f"SLURM_{name.upper().replace('-', '_')}"] = directives[name].value
    # Lightning and JAX take these to mean that srun has started the other ranks, and would wait for them for ever.
    ranks = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    if directives.keys() & values.TASK_OPTIONS:
        ranks |= {"SLURM_NTASKS": found.tasks, "SLURM_NPROCS": found.tasks}
    if ranks.keys() & read:
        counts |= ranks
    if found.ram_mib and "SLURM_MEM_PER_NODE" in read:
        counts["SLURM_MEM_PER_NODE"] = found.ram_mib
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
