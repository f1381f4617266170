"""A submission as the caller gives it, and the checks that refuse a command which could not start."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.request import ARRAY_PARAMETER, PLACEHOLDER, SWEEP_PREFIX, Batch, Command, Grid
from gpuq.models.spec import JobSpec

_BOM = b"\xef\xbb\xbf"
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_HEAD_BYTES = 64 * 1024
_DIRECTIVE = rb"(?i)(?:^|[\r\n])[ \t]*#(?:SBATCH|GPUQ)[\s-]"
_RUNNERS = {".py": "python", ".R": "Rscript", ".jl": "julia"}
_SET_UP_WORDS = {"cd", "pushd", "source", ".", "export", "unset", "set", "alias", "ulimit", "umask"}
_SHELL_WORDS = {"time", "exec", "eval", "command"}
_OPERATORS = {"&&", "||", ";", "|", "&", "<", ">", ">>", "2>", "2>&1"}
SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?~\[\n]|(^|\s)#|^\s*\w+=")


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise Refused("The current folder has been deleted: cd to one that exists.") from None


def current_environment() -> dict[str, str]:
    """Inside a job, this leaves out its sweep's values. The new job's launch undoes the rest of what gpuq set."""
    environment = dict(os.environ)
    if "GPUQ_JOB_ID" not in environment:
        return environment
    return {name: value for name, value in environment.items() if not name.startswith(SWEEP_PREFIX)}


def find_program(program: str, search_path: str | None, folder: str) -> str | None:
    return shutil.which(os.path.join(folder, program) if "/" in program else program, path=search_path)


def has_directives(program: str, search_path: str | None = None, folder: str = "") -> bool:
    """Whether it names a script with #SBATCH or #GPUQ lines."""
    if "\0" in program or not os.path.isfile(path := os.path.join(folder, program)):
        return False
    # `gpuq submit python x.py` means Python, whatever files the folder has.
    if (found := find_program(program, search_path, folder)) and not os.path.samefile(found, path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith(_UTF16_MARKS):
            head = head[2:].replace(b"\0", b"")  # so that the refusal names the encoding
        return b"\0" not in head and bool(re.search(_DIRECTIVE, head.removeprefix(_BOM)))
    return False


def capture(argv: Sequence[str], output: str | None, home: Home, folder: str | None = None) -> Command:
    folder = folder or current_folder()
    return Command(
        argv=tuple(argv),
        folder=folder,
        umask=_umask(),
        nice=max(0, os.nice(0)),
        log_folder=str(home.log_folder),
        output=None if output is None else _check_output(os.path.join(folder, os.path.expanduser(output))),
    )


def make_private_folder(folder: Path) -> None:
    """Unlike `mkdir(parents=True)`, it makes any missing parents private too."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(0o700, exist_ok=True)


def _umask() -> int:
    """os.umask can read it only by changing it, which other threads would notice."""
    with suppress(OSError), open("/proc/self/status", "rb") as file:
        if match := re.search(rb"(?m)^Umask:\s*([0-7]+)", file.read()):
            return int(match[1], 8)
    os.umask(umask := os.umask(0o077))
    return umask


def named_output(output: str, draft: Draft, name: str) -> str:
    """Fills in {name}, unless a sweep has that parameter, and refuses a placeholder that nothing would fill."""
    known = dict.fromkeys(["id", "name", *draft.parameters, *([ARRAY_PARAMETER] if draft.array else [])])
    for match in PLACEHOLDER.finditer(output):
        folder, slash, _ = output[match.end() :].partition("/")
        path = os.path.join(draft.submit_folder, os.path.expanduser(output[: match.end()] + folder))
        if match[1] not in known and not (slash and os.path.isdir(path)):
            choices = ", ".join(f"{{{each}}}" for each in known)
            raise Refused(f"--output has {match[0]}, which nothing fills in: choose among {choices}.", "output")
    return output if "name" in draft.parameters else Grid.fill(output, {"name": name.strip().replace("/", "_")})


def _check_output(path: str) -> str:
    folder = os.path.dirname(path)
    if os.path.exists(path) and not os.path.isfile(path) and path != os.devnull:
        raise Refused(f"--output {path} is not a plain file: name a file, such as out.log.")
    if "{" not in folder and not os.path.isdir(folder):
        raise Refused(f"--output needs the folder {folder}, which does not exist: create it first.")
    if "{" not in path and not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise Refused(f"--output {path} is not yours to write: choose another file.")
    return path


def check_programs(
    argv: Sequence[str], grid: Grid | None = None, search_path: str | None = None, folder: str = ""
) -> None:
    first_values = grid.values_at(0) if grid else {}
    for words in {words[0]: words for words in (grid and grid.commands) or [argv]}.values():
        _check_program([Grid.fill(word, first_values) for word in words], search_path, folder)


def _check_program(argv: Sequence[str], search_path: str | None, folder: str) -> None:
    if any("\0" in word for word in argv):
        raise Refused("The command has a NUL character, which no program can be given: take it out.")
    program, file = argv[0], os.path.join(folder, argv[0])
    if program.endswith(".ipynb") and os.path.isfile(file):
        runner = "jupyter nbconvert --to notebook --execute"
        raise Refused(f"{program} is a notebook, not a command: submit `{runner} {shlex.quote(program)}`.")
    path = find_program(program, search_path, folder)
    if _sets_up_the_shell(argv, bool(path)):
        raise Refused(_how_to_set_up(argv))
    if path:
        _check_first_line(program, path, folder)
    elif program in _SHELL_WORDS:
        raise Refused(f"{program} is part of the shell, not a program: submit `{_in_bash(argv)}`.")
    elif os.path.isfile(file) and not os.path.getsize(file):
        raise Refused(f"{program} is empty: save it, or copy it here again.")
    elif os.path.isfile(file):
        runner = _RUNNERS.get(os.path.splitext(program)[1], "bash")
        other = f"write ./{program}" if os.access(file, os.X_OK) else f"run chmod +x {shlex.quote(program)}"
        raise Refused(f"{program} is a file but not a command: submit `{runner} {shlex.join(argv)}`, or {other}.")
    elif program.startswith("CUDA_VISIBLE_DEVICES=") and len(argv) > 1:
        raise Refused(f"gpuq sets CUDA_VISIBLE_DEVICES itself: {_instead_of_devices(program.partition('=')[2])}.")
    elif re.fullmatch(r"\w+=.*", program, re.DOTALL) and len(argv) > 1:
        raise Refused(f"{program.partition('=')[0]}= is shell syntax: put it before `gpuq`, or put `env` before it.")
    elif len(argv) == 1 and (" " in program.strip() or SHELL_SYNTAX.search(program)):
        # Without its quotes, shell syntax would be carried out by the caller's shell, outside the queue.
        plain = not SHELL_SYNTAX.search(program) and program.split()[0] not in _SHELL_WORDS | _SET_UP_WORDS
        other = ", or drop the quotes" if plain else ""
        raise Refused(f"The command is one quoted word: submit `bash -c {shlex.quote(program)}`{other}.")
    elif "/" in program:
        raise Refused(f"There is no program {program}: check the path from the current folder.")
    elif program == "python" and shutil.which("python3", path=search_path):
        raise Refused("There is no program 'python' on your PATH: write python3, or activate your environment.")
    else:
        raise Refused(f"There is no program {program!r} on your PATH: check its spelling, or activate its environment.")


def _sets_up_the_shell(argv: Sequence[str], is_program: bool) -> bool:
    """Some systems have programs named cd or ulimit, and conda is one. As a job, they would do nothing."""
    if argv[0] in ("conda", "mamba", "micromamba"):
        return tuple(argv[1:2]) in (("activate",), ("deactivate",))
    return argv[0] in _SET_UP_WORDS or (argv[0] == "module" and not is_program)


def _how_to_set_up(argv: Sequence[str]) -> str:
    if end := next((place for place, word in enumerate(argv[:-1]) if word in ("&&", ";")), None):
        steps = f"run `{shlex.join(argv[:end])}` first, then submit `{_as_one_command(argv[end + 1 :])}`"
    else:
        steps = f"run `{shlex.join(argv)}` first, then submit your command"
    return f"{argv[0]} changes only a shell, and a job gets your folder and environment: {steps}."


def _as_one_command(argv: Sequence[str]) -> str:
    return shlex.join(argv) if _OPERATORS.isdisjoint(argv) else _in_bash(argv)


def _in_bash(argv: Sequence[str]) -> str:
    return shlex.join(["bash", "-c", " ".join(word if word in _OPERATORS else shlex.quote(word) for word in argv)])


def _instead_of_devices(listed: str) -> str:
    if listed in ("", "-1"):
        return "for no GPU, write --gpus 0 in its place"
    ids = listed if re.fullmatch("[0-9]+(,[0-9]+)*", listed) else "0"
    several = f" --gpus {ids.count(',') + 1}" if "," in ids else ""
    return f"leave it out, or write --gpu-ids {ids}{several} in its place"


def _check_first_line(program: str, path: str, folder: str) -> None:
    try:
        with open(path, "rb") as file:
            line = file.readline(256)
    except OSError:
        return  # A program can be executable and not readable.
    if line.startswith(_BOM) or (line.startswith(b"#!") and line.endswith(b"\r\n")):
        raise Refused(f"{program} was saved for Windows, so its #! line does not work: run dos2unix on it.")
    if line.startswith(b"#!"):
        interpreter = os.fsdecode(b"".join(line[2:].split()[:1]))
        if not os.path.isfile(os.path.join(folder, interpreter)):
            raise Refused(f"{program} needs {interpreter or 'an interpreter'}, which is missing: correct its #! line.")
    elif b"\0" not in line and not line.startswith(b"\x7fELF"):
        raise Refused(f"{program} has no #! line: add one, or put `bash` or `python` before it.")


class Script(NamedTuple):
    """A Slurm script, as it will be run."""

    at: int  # its index in argv
    text: str


@dataclass(kw_only=True)
class Draft:
    argv: tuple[str, ...]
    spec: JobSpec
    environment: dict[str, str]
    submit_folder: str = field(default_factory=current_folder)
    parameters: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of a sweep
    array: tuple[tuple[str, ...], int | None] | None = None  # the indices, and how many may run at once
    commands: tuple[tuple[str, ...], ...] = ()  # from --file
    dry_run: bool = False
    wait: bool = False  # the caller is to wait for the job's end
    warnings: list[str] = field(default_factory=list)  # for the caller to show
    # Only a script's directives set these.
    script: Script | None = None
    batch: Batch | None = None
    chdir: str | None = None
    lines: dict[str, str] = field(default_factory=dict)  # by option, the line of the script that set it
    ram_as_written: str | None = None  # the #SBATCH option that set --ram

    def set_default(self, option: str, line: str, **fields: Any) -> None:
        """Sets fields of the spec from a line of a script, unless they have been given already."""
        if new := {name: value for name, value in fields.items() if name not in self.spec.given()}:
            self.spec = self.spec.but(**new)
            self.lines[option] = line
