"""What earlier jobs say about the memory, utilisation and duration of the next one."""

import posixpath
import re
from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import Annotated

from pydantic import Field

from gpuq.models.base import Record

Words = tuple[str, ...]

MAX_WORDS = 64
MAX_PROGRAMS = 2000
PAST_RUNS_A_PROGRAM = 40
FAILURES_A_PROGRAM = 8  # kept apart, so that a run of failures erases nothing
NEAREST = 8  # how many runs a memory estimate is based on
# A job that failed sooner than this may not have reached its peak.
EARLY_FAILURE_S = 300
SAID_SHORT_S = 3600

_ASSIGNMENT = re.compile(r"\w+=")
_INTERPRETER = re.compile(r"(python|pypy|ipython)[\d.]*|(ba|da|z|k)?sh|Rscript|julia|perl|node")
_SCRIPT = re.compile(r"[^\s=]+\.(py|sh)")
_INTERPRETER_VALUE_OPTIONS = {"-W", "-X", "-o", "-O+", "--check-hash-based-pycs"}
_ENV_VALUE_OPTIONS = {"-u", "--unset", "-C", "--chdir"}
# These have too many options to parse, so the first word that looks like a script is taken.
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"),
    *("mpirun", "mpiexec", "horovodrun", "uv", "poetry", "pixi", "conda", "mamba", "micromamba"),
    *("nice", "nohup", "time", "timeout", "stdbuf", "taskset", "numactl", "xvfb-run"),
    *("docker", "podman", "apptainer", "singularity"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Signature:
    """Identifies a command, so that earlier runs of it can predict the next."""

    user: str
    program: str  # digest of the folder and the script or module
    words: tuple[str, ...]  # a short digest of each argument, to find runs with similar arguments
    version: str = ""  # digest of the script and the configuration files that the command names

    @property
    def command(self) -> tuple[Words, str]:
        """Equal for runs of one program that should behave alike."""
        return self.words, self.version


def _program_at(argv: Sequence[str], at: int = 0) -> int:
    """The position of the script or module, behind any interpreters and launchers."""
    while (inner := _inner(argv, at)) is not None:
        at = inner
    return at


def _inner(argv: Sequence[str], at: int) -> int | None:
    name = argv[at].rpartition("/")[2]
    rest = range(at + 1, min(len(argv), MAX_WORDS))
    if name == "gpuq_call.py":  # gpuq.Executor names the function next
        return next(iter(rest), None)
    if name == "env":
        for place in rest:
            word = argv[place]
            if word.startswith(("-S", "--split-string")):
                return None
            if not (word.startswith("-") or "=" in word or argv[place - 1] in _ENV_VALUE_OPTIONS):
                return place
    elif _INTERPRETER.fullmatch(name):
        for place in rest:
            word = argv[place]
            if word == "-" or re.match(r"-[A-Za-z]*c|--eval|--command", word):
                return None
            if not name.endswith("sh") and re.match(r"-[A-Za-z]*[eEp]", word):
                return None
            if not (word.startswith("-") or argv[place - 1] in _INTERPRETER_VALUE_OPTIONS):
                return place
    elif name in _LAUNCHERS:
        for place in rest:
            word = argv[place]
            if _SCRIPT.fullmatch(word) or _INTERPRETER.fullmatch(posixpath.basename(word)):
                return place
    return None


def program_name(argv: Sequence[str]) -> str:
    """A job's default name, which every user sees: never an argument, nor the text after `-c`."""
    words = [word for word in argv[_program_at(argv)].split() if not _ASSIGNMENT.match(word)]
    path = argv[_program_at(argv)]
    return posixpath.basename(path if _SCRIPT.fullmatch(posixpath.basename(path)) else "".join(words[:1])) or "job"


def program_words(argv: Words) -> Words | None:
    """The first words of a command, if every command that begins with them has the same program."""
    words = argv[: _program_at(argv) + 1]
    # If they end with an interpreter or a launcher, a later word decides.
    return words if _program_at([*words, "next.py"]) < len(words) < MAX_WORDS else None


def _digest(text: str, size: int) -> str:
    return blake2b(text.encode(errors="backslashreplace"), digest_size=size).hexdigest()


def _with_option(before: str, word: str) -> str:
    """A value means something only with its option: --batch 64 and --width 64 are not alike."""
    return f"{before} {word}" if before.startswith("-") else word


# These two are cached because jobs come from loops, and most of their words are the same.
@lru_cache(256)
def _word_digest(before: str, word: str) -> str:
    return _digest(_with_option(before, word), 4)


@lru_cache(256)
def _program(folder: str, word: str) -> tuple[str, str, bool]:
    """Its path, its digest, and whether it is an interpreter."""
    path = posixpath.normpath(posixpath.join(folder, word))
    return path, _digest(f"{folder}\0{path}", 8), bool(_INTERPRETER.fullmatch(posixpath.basename(word)))


def signature_of(user: str, folder: str, argv: Sequence[str], version: str = "") -> Signature:
    at = _program_at(argv)
    program, digest, is_interpreter = _program(folder, argv[at])
    arguments = [*argv[:at], *argv[at + 1 :]]
    if at + 1 < len(argv) and is_interpreter:
        # Inline code (`python -c`) has no file name, so the code itself identifies the program.
        program += "\0".join(arguments)
        digest = _digest(f"{folder}\0{program}", 8)
    befores = ["", *arguments]
    words = tuple(map(_word_digest, befores, arguments[:MAX_WORDS], strict=False))
    if len(arguments) > MAX_WORDS:
        rest = map(_with_option, befores[MAX_WORDS - 1 :], arguments[MAX_WORDS - 1 :], strict=False)
        words = *words[:-1], _digest("\0".join(rest), 4)
    return Signature(user=user, program=digest, words=words, version=version)


class RunStats(Record):
    """The measurements of one ended attempt."""

    signature: Annotated[Signature, Field(alias="kin")]
    gpus: int
    seconds: float
    succeeded: bool
    need_mib: Annotated[int | None, Field(alias="peak_mib")] = None  # on one card
    early_need_mib: int | None = None  # when it first worked steadily
    reserved_mib: int | None = None
    pausable: bool = False  # its framework can be paused
    said_short: bool = False  # it had a --time of up to SAID_SHORT_S
    context_mib: int | None = None  # of one process, if it was measured
    util: float | None = None  # its own mean share of a card
    out_of_memory_at_mib: int | None = None

    @property
    def representative(self) -> bool:
        """Whether it ran far enough for its figures to be those of real work."""
        return (self.succeeded or self.seconds >= EARLY_FAILURE_S) and self.out_of_memory_at_mib is None


class Program:
    """The latest runs of one user's program. What planning derives from them is cached."""

    def __init__(self, past_runs: Sequence[RunStats] = ()) -> None:
        self.past_runs = past_runs  # oldest first
        self._nearest: dict[tuple[Words, str], list[RunStats]] = {}

    @cached_property
    def seconds(self) -> list[float]:
        """Shortest first. Runs that were said to be short tell nothing of one of which that is not said."""
        return sorted(run.seconds for run in self.past_runs if run.representative and not run.said_short)

    @cached_property
    def seconds_by_command(self) -> dict[tuple[Words, str], list[float]]:
        found: dict[tuple[Words, str], list[float]] = {}
        for run in self.past_runs:
            if run.representative:
                insort(found.setdefault(run.signature.command, []), run.seconds)
        return found

    @cached_property
    def finished(self) -> set[tuple[Words, str]]:
        """The commands that have run to their end. A run that was cut off shows only how long one takes at least."""
        return {run.signature.command for run in self.past_runs if run.succeeded}

    @cached_property
    def _sized(self) -> list[RunStats]:
        """The runs that say something of memory. A shortage is forgotten once its command has run to the end."""
        runs = [run for run in self.past_runs if run.out_of_memory_at_mib or (run.representative and run.need_mib)]
        last_whole = {run.signature.words: place for place, run in enumerate(runs) if run.representative}
        return [
            run
            for place, run in enumerate(runs)
            if run.representative or place > last_whole.get(run.signature.words, -1)
        ]

    def runs_near(self, signature: Signature) -> list[RunStats]:
        """The latest runs of this command that say something of memory, or else of the most similar commands."""
        if not self.past_runs:
            return []
        if signature.command not in self._nearest:
            shared_with = set(signature.words).intersection
            same = [run for run in self._sized if run.signature.command == signature.command]
            similar = same or sorted(self._sized, key=lambda run: len(shared_with(run.signature.words)))
            self._nearest[signature.command] = similar[-NEAREST:]
        return self._nearest[signature.command]

    @cached_property
    def context_mib(self) -> int | None:
        return next((run.context_mib for run in reversed(self.past_runs) if run.context_mib), None)

    @cached_property
    def utils(self) -> list[tuple[Words, int | None, float]]:
        """The arguments, peak memory and utilisation of each run."""
        return [
            (run.signature.words, run.need_mib, run.util)
            for run in self.past_runs
            if run.representative and run.util is not None
        ]


_NEW_PROGRAM = Program()


class Estimator:
    """The latest run statistics of the programs that were run most recently."""

    def __init__(self) -> None:
        self._programs: dict[tuple[str, str], Program] = {}
        self._users: dict[str, Program] = {}

    def learn(self, run: RunStats) -> None:
        user = run.signature.user
        key = user, run.signature.program
        self._programs[key] = _extended(self._programs.pop(key, _NEW_PROGRAM), run)
        self._users[user] = _extended(self.all_programs(user), run)
        if len(self._programs) > MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]

    def program(self, signature: Signature) -> Program:
        return self._programs.get((signature.user, signature.program), _NEW_PROGRAM)

    def all_programs(self, user: str) -> Program:
        """The user's latest runs, of whatever program."""
        return self._users.get(user, _NEW_PROGRAM)


def _extended(program: Program, run: RunStats) -> Program:
    runs = [*program.past_runs, run]
    alike = [each for each in runs if _kind(each) == _kind(run)]
    if len(alike) > (PAST_RUNS_A_PROGRAM if run.representative else FAILURES_A_PROGRAM):
        runs = [each for each in runs if each is not alike[0]]
    return Program(runs)


def _kind(run: RunStats) -> tuple[bool, bool, bool]:
    return run.representative, run.out_of_memory_at_mib is not None, run.said_short
