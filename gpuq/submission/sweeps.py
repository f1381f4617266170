"""Sweeps, as people type them."""

import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import TextIO

from gpuq.errors import Refused
from gpuq.execution.code import MAX_LOOKUPS
from gpuq.models.request import ARRAY_PARAMETER, PARAMETER_NAME, PLACEHOLDER, Grid, sweep_variable
from gpuq.submission.command import SHELL_SYNTAX, check_programs

MAX_VALUES = 1_000_000
MAX_PARAMETERS = 31
MAX_FILE_CHARACTERS = 16 * 1024 * 1024

_SHELL = ("bash", "-c")
_QUOTED_OR_HARD_SPACE = re.compile(r"""(\\.|"(?:\\.|[^"\\])*"|'[^']*')|\xa0""")
_NUMBER = r"\s*(-?[0-9]{1,18})\s*"


def parse_sweeps(texts: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """From `lr=0.1,0.01`, `seed=1..5` and `size=0..100..10`."""
    return named_values(map(_parse_sweep, texts))


def _parse_sweep(text: str) -> tuple[str, tuple[str, ...]]:
    name, _, listed = (part.strip() for part in text.partition("="))
    if not name or not listed:
        raise Refused(f"--sweep {text!r} is not NAME=VALUES: write it like lr=0.1,0.01 or seed=1..5.")
    values = _values(listed, rf"{_NUMBER}\.\.{_NUMBER}(?:\.\.{_NUMBER})?", f"--sweep {name}")
    if vague := [value for value in values if ".." in value and re.fullmatch(r"-?[0-9][-0-9.e]*", value)]:
        raise Refused(f"--sweep {name}={vague[0]} is not a range of whole numbers: list the values with commas.")
    return name, values


def named_values(listed: Iterable[tuple[str, Iterable[str]]]) -> dict[str, tuple[str, ...]]:
    parameters: dict[str, tuple[str, ...]] = {}
    for name, values in listed:
        if not re.fullmatch(PARAMETER_NAME, name):
            raise Refused(f"{name!r} cannot name a parameter: use letters, digits and _ . -, as in optim.lr.")
        if sweep_variable(name) in map(sweep_variable, ("id", *parameters)):
            raise Refused(f"The name {name} is taken: list its values in one --sweep with no braces, or rename it.")
        parameters[name] = tuple(islice(values, MAX_VALUES + 1))
        if not 0 < len(parameters[name]) <= MAX_VALUES or len(parameters) > MAX_PARAMETERS:
            raise Refused(
                f"A sweep takes up to {MAX_PARAMETERS} parameters of 1 to {MAX_VALUES:,} values: change {name}."
            )
    return parameters


def parse_array(text: str) -> tuple[tuple[str, ...], int | None]:
    """Slurm's form, `0-99`, `1,3,5-9:2` or `0-99%4`: the indices, and how many may run at once."""
    match = re.fullmatch(r"([^%]*)(?:%\s*([1-9][0-9]{0,8}))?", text.strip())
    values = _values(match[1], rf"{_NUMBER}(?:-|\.\.){_NUMBER}(?::{_NUMBER})?", "--array") if match else ()
    if not match or not all(re.fullmatch("[0-9]+", value) for value in values):
        raise Refused(f"--array {text!r} is not a list of indices: write it like 0-99 or 1,3,5.")
    return values, int(match[2]) if match[2] else None


def _split(listed: str, option: str) -> list[str]:
    """Splits at the commas outside brackets, so that `[1,2],[3,4]` is two values."""
    items, depth, start = [], 0, 0
    for match in re.finditer(r"[][(){},]", listed):
        if match[0] != ",":
            depth = depth + 1 if match[0] in "([{" else max(0, depth - 1)
        elif not depth:
            items.append(listed[start : match.start()])
            start = match.end()
    if depth and "," in listed[start:]:
        raise Refused(f"{option} has a bracket that is never closed: close it, or take it out.")
    return [*items, listed[start:]]


def _values(listed: str, range_pattern: str, option: str) -> tuple[str, ...]:
    values: list[str] = []
    for item in map(str.strip, _split(listed, option)):
        if not item:
            raise Refused(f"{option} has an empty value: remove the extra comma.")
        if not (match := re.fullmatch(range_pattern, item)):
            values.append(item)
            continue
        first, last, step = map(int, match.groups("1"))
        if last < first or step < 1:
            raise Refused(f"{option} {item} does not count upward: put the smaller number first.")
        numbers = range(first, last + 1, step)
        if len(values) + len(numbers) > MAX_VALUES:
            raise Refused(f"{option} has more than {MAX_VALUES:,} values: split it into smaller sweeps.")
        width = len(match[1]) if match[1].startswith("0") else 0
        values += (str(number).zfill(width) for number in numbers)
    return tuple(values)


def read_commands(file: TextIO, name: str) -> tuple[tuple[str, ...], ...]:
    """Reads one command a line. Only a line that needs a shell gets one, so the others keep their program's name."""
    text = file.read(MAX_FILE_CHARACTERS + 1)
    if len(text) > MAX_FILE_CHARACTERS:
        raise Refused(f"{name} is over the limit of 16M: split it into smaller files.")
    if "\0" in text:
        raise Refused(f"{name} is not plain text: save it as UTF-8.")
    commands: list[tuple[str, ...]] = []
    programs = {_SHELL[0]}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if "\xa0" in line:  # pasted from a page, it looks like a space
            line = _QUOTED_OR_HARD_SPACE.sub(lambda match: match[1] or " ", line)
        try:
            if SHELL_SYNTAX.search(line):
                commands.append((*_SHELL, line))
            else:
                commands.append(tuple(shlex.split(line) if re.search(r"""["'\\]""", line) else line.split()))
        except ValueError:
            raise Refused(
                f"{name}, line {number}, has an open quote or ends in \\: put each command on one line."
            ) from None
        # A program with a placeholder is checked once the sweep's values are known.
        if (program := commands[-1][0]) not in programs and "{" not in program:
            programs.add(program)
            try:
                check_programs(commands[-1])
            except Refused as error:
                raise Refused(f"{name}, line {number}: {error}") from None
    if not commands:
        raise Refused(f"{name} has no commands: write one on each line.")
    return tuple(commands)


def check_stray_values(argv: Sequence[str], parameters: Mapping[str, tuple[str, ...]], array: bool) -> None:
    """Refuses a command that is really a sweep's value, which the shell split off from its option."""
    name, equals, value = argv[0].partition("=")
    if "{" in value:
        return  # a variable, as in seed={seed}
    if equals and name in parameters:
        way_out = f"the shell splits braces and spaces, so write it like --sweep {name}={parameters[name][0]},{value}"
    elif equals and parameters and any(f"{{{name}}}" in word for word in argv):
        way_out = "put --sweep before each parameter"
    elif (parameters or array) and re.fullmatch("[0-9][-0-9.,e]*", argv[0]):
        way_out = "list the values with commas, and with no braces or spaces"
    else:
        return
    if not shutil.which(argv[0]):
        raise Refused(f"{argv[0]} was taken for the command: {way_out}.")


def filled_in(word: str, grid: Grid | None) -> Iterator[str]:
    """Yields the word with a sweep's values filled in, for up to MAX_LOOKUPS combinations."""
    used = {name: values for name, values in grid.parameters.items() if f"{{{name}}}" in word} if grid else {}
    for values in islice(product(*used.values()), MAX_LOOKUPS):
        yield Grid.fill(word, dict(zip(used, values, strict=True)))


def make_grid(
    argv: Sequence[str],
    parameters: Mapping[str, tuple[str, ...]],
    indices: tuple[str, ...] | None,
    commands: tuple[tuple[str, ...], ...],
    output: str | None,
) -> Grid | None:
    """Returns None for a single job."""
    text = "\0".join(word for words in commands or [argv] for word in words)
    filled = set(PLACEHOLDER.findall(text))
    unused = {
        name for name in (*parameters, ARRAY_PARAMETER) if name not in filled and sweep_variable(name) not in text
    }
    for name in (*parameters, *([ARRAY_PARAMETER] if indices else [])):
        if name in unused and f"${{{name}}}" in text:
            raise Refused(f"gpuq does not fill in ${{{name}}}: write {{{name}}}, or ${sweep_variable(name)}.")
    for name in parameters:
        if name in unused:
            raise Refused(
                f"--sweep {name} changes nothing, so every job would be the same: put {{{name}}} in the command."
            )
        in_a_shell = any(words[:2] == _SHELL and name in PLACEHOLDER.findall(words[-1]) for words in commands)
        if in_a_shell and (unsafe := [value for value in parameters[name] if shlex.quote(value) != value]):
            raise Refused(
                f'The shell would take {unsafe[0]!r} apart: in --file, write "${sweep_variable(name)}" for {{{name}}}.'
            )
    if indices:
        if ARRAY_PARAMETER in parameters:
            raise Refused(f"--array sets {{{ARRAY_PARAMETER}}}: give the --sweep another name.")
        parameters = {**parameters, ARRAY_PARAMETER: indices}
    if not parameters and not commands:
        return None
    told_apart = not commands and set(PLACEHOLDER.findall(output or "")).issuperset(parameters)
    if output not in (None, "/dev/null") and "{id}" not in str(output) and not told_apart:
        raise Refused("The sweep's jobs would overwrite one --output file: put {id} in its name.")
    return Grid(parameters=dict(parameters), commands=commands)
