"""Finds likely mistakes in a submission. Most get a warning; a log that would destroy a file is refused."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, dropwhile, islice, pairwise

from gpuq.errors import Refused
from gpuq.execution.code import CODE_SUFFIXES, MAX_LOOKUPS, SHELL_SUFFIXES, named_files, read_small
from gpuq.models.request import ARRAY_PARAMETER, Command, Grid, sweep_variable
from gpuq.submission.command import Draft, find_program
from gpuq.submission.sweeps import filled_in
lazy from gpuq.submission.containers import container_warnings, library_warnings

_SIZE = r"[0-9.]+[mg](i?b)?"
# Each interpreter's common options that take no value. After any other, the next word need not be the script.
_INTERPRETERS = {"python": "-[bBOquvx]+", "bash": "-[euvx]+", "sh": "-[euvx]+", "Rscript": "--vanilla", "julia": "-q"}
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_LOG_TAIL_BYTES = 4096


def likely_mistakes(draft: Draft, command: Command, grid: Grid | None) -> Iterator[str]:
    yield from _late_options(draft, command)
    yield from islice(_missing_scripts(draft, command.folder, grid), 1)
    yield from _odd_values(draft)
    yield from _unused_index(draft, command)
    yield from _possible_deadlock(draft)
    yield from container_mistakes(draft, command)


def container_mistakes(draft: Draft, command: Command) -> Iterator[str]:
    commands = draft.commands[:MAX_LOOKUPS] or [draft.argv]
    named = islice(chain.from_iterable(map(named_files, commands)), MAX_LOOKUPS)
    scripts = {os.path.join(command.folder, name) for name in (*named, draft.argv[0])}
    texts, others = [draft.script.text] if draft.script else [], list[str]()
    for path in scripts.union(file.path for file in command.watched):
        text = os.fsdecode(read_small(path) or b"")
        (texts if path.endswith(SHELL_SUFFIXES) or re.match(r"#![^\n]*sh\b", text) else others).append(text)
    texts += [shlex.join(argv) for argv in commands]
    if any("docker" in text or "podman" in text for text in (*texts, *others)):
        yield from container_warnings(texts, wants_gpus=draft.spec.gpus != 0)
        yield from library_warnings([*texts, *others])


def _possible_deadlock(draft: Draft) -> Iterator[str]:
    """A job keeps its GPUs while it waits for a job that it has submitted, which may need them."""
    parent, spec = os.environ.get("GPUQ_JOB_ID", ""), draft.spec
    if parent in map(str, spec.after + spec.after_any):
        if draft.wait:
            raise Refused(f"Job {parent} would wait for a job that runs after it: leave out --wait or --after.")
    elif parent and os.environ.get("GPUQ_JOB_GPUS") and spec.gpus != 0:
        waits = "waits" if draft.wait else "may wait"
        yield (
            f"Job {parent} holds a GPU and {waits} for a job that needs one, which can deadlock the queue: "
            f"give the submitting job --gpus 0, or write --after {parent} and do not wait."
        )


def _in_code(draft: Draft, command: Command, *words: str) -> bool:
    """Whether one of the scripts that the command names has one of the words."""
    # With --snapshot or --file, the scripts are not among the watched files.
    named = islice(chain.from_iterable(map(named_files, draft.commands or [draft.argv])), MAX_LOOKUPS)
    paths = {file.path for file in command.watched} | {os.path.join(command.folder, name) for name in named}
    texts = (read_small(path) or b"" for path in paths)
    return any(word.encode() in text for text in texts for word in words)


def _late_options(draft: Draft, command: Command) -> Iterator[str]:
    """Warns of gpuq's options that were typed after the command, where the program gets them."""
    spec = draft.spec
    # For each option, what was given in the right place, and what gpuq's values look like.
    options = {
        "--mem": (spec.mem, f"{_SIZE}|auto|whole"),
        "--ram": (spec.ram_mib, _SIZE),
        "--time": (spec.time_s, r"([0-9.]+[smhd])+|[-0-9]+:[0-9]+:[0-9]+"),
        "--gpus": (spec.gpus, "[2-9]"),
        "--gpu-type": (spec.gpu_type, r"\w.*"),
        "--sweep": (None, r"[\w.-]+=.+"),
        "--array": (draft.array, "[0-9]+[-,].+"),
    }
    late = []
    for word, following in pairwise((*draft.argv[1:], "")):
        option, _, value = word.partition("=")
        if option not in options:
            continue
        (given, form), value = options.pop(option), value or following
        if given is not None or not re.fullmatch(form, value, re.IGNORECASE):
            continue
        if option == "--gpus":
            # Many programs have a --gpus of their own, and those need the cards too.
            yield f"--gpus {value} goes to your program, and the job gets one GPU: for more, put it before the command."
        elif not _in_code(draft, command, option):
            late.append(f"{option} {value}")
    if late:
        yield f"{' '.join(late)} goes to your program: gpuq's own options go before the command."


def _missing_scripts(draft: Draft, folder: str, grid: Grid | None) -> Iterator[str]:
    """This is only a warning, since the script can be written while the job waits, or be on another host."""
    scripts = dict.fromkeys(filter(None, map(_script_of, draft.commands[:MAX_LOOKUPS] or [draft.argv])))
    for script in islice(chain.from_iterable(filled_in(script, grid) for script in scripts), MAX_LOOKUPS):
        if not os.path.exists(os.path.join(folder, script)):
            yield f"There is no {script}, so the job fails unless it is there by then: check its name and your folder."


def _script_of(argv: Sequence[str]) -> str | None:
    program, *words = argv
    if program == "env":
        program, *words = list(dropwhile(lambda word: "=" in word, words)) or [""]
    if flags := _INTERPRETERS.get(os.path.basename(program).rstrip("0123456789.")):
        first = next((word for word in words if not re.fullmatch(flags, word)), "-")
        return None if first.startswith(("-", "+")) else first
    if os.path.basename(program) in _LAUNCHERS and not {"-m", "--module"} & set(words):
        return next((word for word in words if word.endswith(".py") and "=" not in word), None)
    return None


def _odd_values(draft: Draft) -> Iterator[str]:
    for name, values in draft.parameters.items():
        first = values[0]
        ends = re.fullmatch("([0-9]{1,9})[-:]([0-9]{1,9})", first)
        if len(values) == 1 and ends and int(ends[1]) < int(ends[2]):
            yield f"--sweep {name}={first} is one value: for a range, write {name}={ends[1]}..{ends[2]}."
        elif len(values) == 1 and first[:1] + first[-1:] in ("{}", "[]", "()") and "," in first:
            yield f"--sweep {name}={first} is one value, brackets included: for several, list them with commas alone."


def _unused_index(draft: Draft, command: Command) -> Iterator[str]:
    """This is only a warning, since a module that the script imports can read the variable."""
    if not draft.array or len(draft.array[0]) == 1:
        return
    variable = "SLURM_ARRAY_TASK_ID" if draft.batch else sweep_variable(ARRAY_PARAMETER)
    uses = f"{{{ARRAY_PARAMETER}}}", sweep_variable(ARRAY_PARAMETER), variable
    words = chain.from_iterable(draft.commands or [draft.argv])
    if not any(use in word for word in words for use in uses) and not _in_code(draft, command, *uses[1:]):
        way_out = "use it in the script" if draft.batch else f"put {uses[0]} in the command"
        yield f"The array's jobs are all the same, unless your code reads ${variable}: {way_out}."


def check_logs(draft: Draft, command: Command, grid: Grid | None) -> None:
    """A job empties its log file when it starts, so that file must not be the job's own code or input."""
    for option, pattern in (("--output", command.output), ("--error", draft.batch and draft.batch.error)):
        if not pattern:
            continue
        if draft.batch:
            pattern = re.sub("%[%a]", lambda match: "%" if match[0] == "%%" else f"{{{ARRAY_PARAMETER}}}", pattern)
        for path in filter(_is_worth_keeping, filled_in(pattern, grid)):
            is_code = os.path.realpath(path).endswith(CODE_SUFFIXES)
            if is_code or any(
                _is_same(path, os.path.join(command.folder, name)) for name in _possible_paths(draft, grid)
            ):
                what = "is code" if is_code else "the command names"
                raise Refused(f"{option} would write the log over {path}, which {what}: choose another file.")


def _is_worth_keeping(path: str) -> bool:
    """An earlier job's log is not, even if the command names it, as in `--log out.txt`."""
    if not os.path.isfile(path) or not (size := os.path.getsize(path)):
        return False
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, size - _LOG_TAIL_BYTES))
        return not re.search(rb"(?m)^gpuq: job [0-9]+ ", file.read(_LOG_TAIL_BYTES))
    return True


def _possible_paths(draft: Draft, grid: Grid | None) -> Iterator[str]:
    """Every part of the command that could be a path, also after an equals sign or inside a shell line."""
    yield find_program(draft.argv[0], draft.environment.get("PATH"), draft.submit_folder) or ""
    for written in set(chain.from_iterable(draft.commands or [draft.argv])):
        for word in filled_in(written, grid):
            yield from {word, word.partition("=")[2], *re.split(r"""[\s"';|&<>()=,]+""", word)}


def _is_same(path: str, other: str) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samefile(path, other)
    return False
