"""Remarks on a submit that can work, and is more likely a mistake."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile, islice, pairwise

from gpuq.execution.code import MAX_LOOKUPS, named_files, read_small
from gpuq.models.request import ARRAY_PARAMETER, Command, Grid, sweep_variable
from gpuq.submission.order import Order
from gpuq.submission.sweeps import filled_in

_SIZE = r"[0-9.]+[mg](i?b)?"
# Each interpreter's common options that take no value. After any other, the next word need not be the script.
_INTERPRETERS = {"python": "-[bBOquvx]+", "bash": "-[euvx]+", "sh": "-[euvx]+", "Rscript": "--vanilla", "julia": "-q"}
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")


def likely_mistakes(order: Order, command: Command, grid: Grid | None) -> Iterator[str]:
    yield from _late_options(order, command)
    yield from islice(_missing_scripts(order, command.folder, grid), 1)
    yield from _odd_values(order)
    yield from _unused_index(order, command)


def _in_code(order: Order, command: Command, *words: str) -> bool:
    """Whether one of the scripts that the command names has one of the words."""
    # Those of --snapshot and --file are not watched.
    named = islice(chain.from_iterable(map(named_files, order.commands or [order.argv])), MAX_LOOKUPS)
    paths = {file.path for file in command.watched} | {os.path.join(command.folder, name) for name in named}
    texts = (read_small(path) or b"" for path in paths)
    return any(word.encode() in text for text in texts for word in words)


def _late_options(order: Order, command: Command) -> Iterator[str]:
    asked = order.asked
    # For each option, what was given in the right place, and what gpuq's values look like.
    options = {
        "--mem": (asked.mem, f"{_SIZE}|auto|whole"),
        "--ram": (asked.ram_mib, _SIZE),
        "--time": (asked.time_s, r"([0-9.]+[smhd])+|[-0-9]+:[0-9]+:[0-9]+"),
        "--gpus": (asked.gpus, "[2-9]"),
        "--gpu-type": (asked.gpu_type, r"\w.*"),
        "--sweep": (None, r"\w+=.+"),
        "--array": (order.array, "[0-9]+[-,].+"),
    }
    late = []
    for word, following in pairwise((*order.argv[1:], "")):
        option, _, value = word.partition("=")
        if option not in options:
            continue
        (given, form), value = options.pop(option), value or following
        if given is not None or not re.fullmatch(form, value, re.IGNORECASE):
            continue
        if option == "--gpus":
            # Many programs have a --gpus of their own, and those need the cards too.
            yield f"--gpus {value} goes to your program, and the job gets one GPU: for more, put it before the command."
        elif not _in_code(order, command, option):
            late.append(f"{option} {value}")
    if late:
        yield f"{' '.join(late)} goes to your program: gpuq's own options go before the command."


def _missing_scripts(order: Order, folder: str, grid: Grid | None) -> Iterator[str]:
    """No refusal, since the script can be written while the job waits, or be on another host."""
    scripts = dict.fromkeys(filter(None, map(_script_of, order.commands[:MAX_LOOKUPS] or [order.argv])))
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


def _odd_values(order: Order) -> Iterator[str]:
    for name, values in order.parameters.items():
        first, last = values[0], values[-1]
        ends = re.fullmatch("([0-9]{1,9})[-:]([0-9]{1,9})", first)
        if len(values) == 1 and ends and int(ends[1]) < int(ends[2]):
            yield f"--sweep {name}={first} is one value: for a range, write {name}={ends[1]}..{ends[2]}."
        elif first[:1] + last[-1:] in ("{}", "[]", "()") and last[-1] not in first:
            yield f"--sweep {name} has the values {first} and {last}, brackets included: list them with commas alone."


def _unused_index(order: Order, command: Command) -> Iterator[str]:
    """No refusal, since a module that the script imports can read the variable."""
    if not order.array or len(order.array[0]) == 1:
        return
    variable = "SLURM_ARRAY_TASK_ID" if order.batch else sweep_variable(ARRAY_PARAMETER)
    uses = f"{{{ARRAY_PARAMETER}}}", sweep_variable(ARRAY_PARAMETER), variable
    words = chain.from_iterable(order.commands or [order.argv])
    if not any(use in word for word in words for use in uses) and not _in_code(order, command, *uses[1:]):
        way_out = "use it in the script" if order.batch else f"put {uses[0]} in the command"
        yield f"The array's jobs are all the same, unless your code reads ${variable}: {way_out}."
