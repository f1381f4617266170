"""Every option of a job, each declared once, on the field that holds its value.

The command line, #GPUQ lines and the Python API all read these declarations. The class that a field is in decides
where the daemon stores it. A field's default means that the option was not given.
"""

import re
from collections.abc import Callable, Mapping
from enum import Flag, auto
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import Field, ValidationError

from gpuq.errors import Refused
from gpuq.models.base import Record, first_problem
from gpuq.models.signals import EarlySignal, parse_signal
from gpuq.moments import parse_moment
from gpuq.units import MAX_MIB, MAX_SECONDS, parse_duration, parse_ids, parse_integer, parse_numbers, parse_size

MAX_DEPENDENCIES = 10_000
RESOURCES, MANY_JOBS = "Resources", "Many jobs"  # headings in --help

Size = Annotated[int, Field(gt=0, le=MAX_MIB)]
Seconds = Annotated[float, Field(gt=0, le=MAX_SECONDS)]
Id = Annotated[int, Field(ge=1, lt=2**53)]
Dependencies = Annotated[tuple[Id, ...], Field(max_length=MAX_DEPENDENCIES)]
Name = Annotated[str, Field(min_length=1, max_length=100)]
Occasion = Literal["end", "fail", "idle"]
OCCASIONS: tuple[Occasion, ...] = get_args(Occasion)


class Use(Flag):
    """Where an option can be given."""

    SUBMIT = auto()
    RUN = auto()
    RERUN = auto()
    EDIT = auto()
    EDIT_RUNNING = auto()  # `gpuq edit` of a job that has started
    CHECK = auto()  # `gpuq check` and gpuq.require
    SCRIPT = auto()  # a #GPUQ line
    PYTHON = auto()  # gpuq.submit and gpuq.sweep
    RESERVE = auto()  # gpuq.reserve
    BOOK = auto()  # `gpuq book` and gpuq.book
    ADOPT = auto()

    NEW_JOB = SUBMIT | SCRIPT | PYTHON
    QUEUED = NEW_JOB | RERUN | EDIT
    ANY_JOB = QUEUED | RUN | RESERVE | ADOPT | EDIT_RUNNING
    SWEEP = SUBMIT | SCRIPT | RERUN | EDIT  # gpuq.sweep has its own parameter, which gpuq.submit lacks
    ORDER = SUBMIT | PYTHON | RERUN | EDIT  # a script cannot know the ids
    PLACEMENT = QUEUED | RUN | RESERVE | CHECK
    CARDS = PLACEMENT | BOOK


class Option(NamedTuple):
    """How people give a field its value."""

    flag: str
    # None for a switch. An ID option can be repeated. From Python, ID and LIST take lists, and N takes a number.
    metavar: str | None
    help: str | None  # None keeps the option out of --help
    use: Use = Use.QUEUED
    parse: Callable[[str, str], object] = lambda text, _flag: text  # takes the text and the flag, or raises Refused
    panel: str | None = None  # the heading in --help

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--")

    @property
    def keyword(self) -> str:
        return self.name.replace("-", "_")


def _strip(text: str, _flag: str) -> str:
    return text.strip()


def _parse_mem(text: str, flag: str) -> int | str:
    word = text.strip().lower()
    return word if word in ("auto", "whole") else parse_size(text, flag)


def _parse_gpus(text: str, flag: str) -> int:
    if re.fullmatch(r"[0-9]+(,[0-9]+)+", word := text.strip()):
        raise Refused(f"{flag} is how many GPUs: write {flag} {word.count(',') + 1} --gpu-ids {word} for those.")
    if not re.fullmatch("[0-9]{1,9}", word):
        raise Refused(f"{flag} {text!r} is not a number of GPUs: write it like 2, or 0 for none.")
    return int(word)


def _parse_ids(text: str, _flag: str) -> tuple[int, ...]:
    return parse_ids([text], MAX_DEPENDENCIES)


def _parse_occasions(text: str, flag: str) -> tuple[Occasion, ...]:
    words = text.lower().replace(",", " ").split()
    if not words or set(words) - set(OCCASIONS):
        raise Refused(f"{flag} {text!r} is not known: choose among {', '.join(OCCASIONS)}, as in fail,idle.")
    return tuple(occasion for occasion in OCCASIONS if occasion in words)


class _Options(Record):
    def given(self, part: type[Record] | None = None) -> dict[str, Any]:
        """The options that were given, by field: all of them, or those that `part` declares."""
        return self.model_dump(include=set(part.model_fields) if part else None, exclude_defaults=True)


class ResourceOptions(_Options):
    """Stored in `job.resources`, which the scheduler reads and every user may see."""

    gpus: Annotated[
        int | None,
        Field(ge=0),
        Option("--gpus", "N", "How many GPUs; 0 for none.", Use.CARDS, _parse_gpus, RESOURCES),
    ] = None
    time_s: Annotated[
        Seconds | None,
        Option("--time", "TIME", "Time limit, such as 2h or 3d.", Use.ANY_JOB | Use.BOOK, parse_duration, RESOURCES),
    ] = None
    # gpuq.reserve has no such limit, because gpuq never signals the process that calls it.
    ram_mib: Annotated[
        Size | None,
        Option("--ram", "SIZE", "Host memory limit, such as 32G.", Use.QUEUED | Use.RUN, parse_size, RESOURCES),
    ] = None
    gpu_type: Annotated[
        str | None,
        Field(min_length=1, max_length=96),
        Option("--gpu-type", "TEXT", "Only GPUs with this in their name.", Use.CARDS, _strip, RESOURCES),
    ] = None
    gpu_ids: Annotated[
        tuple[int, ...] | None,
        Field(max_length=64),
        Option("--gpu-ids", "LIST", "Choose among these GPUs, such as 0,2.", Use.CARDS, parse_numbers, RESOURCES),
    ] = None
    preemptible: Annotated[
        bool | None,
        Option(
            "--preemptible", None, "Use idle room cheaply; stop and queue again when it is needed.", panel=RESOURCES
        ),
    ] = None
    no_pause: Annotated[
        bool | None,
        Option(
            "--no-pause",
            None,
            "Never pause it to let a short job run.",
            Use.QUEUED | Use.RUN | Use.RESERVE,
            panel=RESOURCES,
        ),
    ] = None
    # A host's name, "here" or "any". It has no help, because most labs have one machine.
    host: Annotated[
        str | None,
        Field(min_length=1, max_length=63),
        Option("--host", "NAME", None, parse=lambda text, _: text.strip().lower()),
    ] = None


class JobOptions(_Options):
    """Stored on the job, under the same names."""

    name: Annotated[
        Name | None, Option("--name", "TEXT", "Shown to everyone; by default, the script's.", Use.ANY_JOB)
    ] = None
    priority: Annotated[
        int | None,
        Field(ge=-1000, le=1000),
        Option("--priority", "N", "Higher goes first, among your own jobs.", parse=parse_integer),
    ] = None
    retries: Annotated[
        int | None,
        Field(ge=0, le=100),
        Option(
            "--retries", "N", "Run it again up to N times if it fails.", Use.QUEUED | Use.EDIT_RUNNING, parse_integer
        ),
    ] = None
    grace_s: Annotated[
        Seconds | None,
        Option("--grace", "TIME", "Time to save its work when it is stopped.", Use.QUEUED | Use.RUN, parse_duration),
    ] = None
    signal: Annotated[
        EarlySignal | None,
        Option("--signal", "SIG[@TIME]", "It saves on this, sent TIME before its time limit.", parse=parse_signal),
    ] = None
    continuations: Annotated[
        int | None,
        Field(ge=0, le=10_000),
        Option("--continuations", "N", "Queue it again at its time limit, up to N times.", parse=parse_integer),
    ] = None
    begin_at: Annotated[
        float | None,
        Field(gt=0, lt=2**33),
        Option(
            "--begin", "WHEN", "Start no sooner than this, such as 2h or 18:00.", Use.QUEUED | Use.BOOK, parse_moment
        ),
    ] = None
    after: Annotated[
        Dependencies, Option("--after", "ID", "Start once these have succeeded.", Use.ORDER, _parse_ids)
    ] = ()
    after_any: Annotated[
        Dependencies, Option("--after-any", "ID", "Start once these have ended.", Use.ORDER, _parse_ids)
    ] = ()
    after_failure: Annotated[
        Dependencies,
        Option("--after-failure", "ID", "Start only if these do not succeed.", Use.SUBMIT | Use.PYTHON, _parse_ids),
    ] = ()
    singleton: Annotated[
        bool | None, Option("--singleton", None, "Start once my earlier jobs of this name have ended.", Use.NEW_JOB)
    ] = None


class JobSpec(JobOptions, ResourceOptions):
    """All the options. Those declared here are converted to something else before they are stored."""

    # Becomes `mem_mib` and `auto_mem` in the job's resources.
    mem: Annotated[
        Size | Literal["auto", "whole"] | None,
        Option(
            "--mem",
            "SIZE",
            "GPU memory on each GPU, such as 8G; auto, to learn it; or whole.",
            Use.PLACEMENT | Use.ADOPT,
            _parse_mem,
            RESOURCES,
        ),
    ] = None
    # Stored on a sweep, and not on its jobs.
    max_running: Annotated[
        int | None,
        Field(ge=1),
        Option("--max-running", "N", "Run at most N of a sweep's jobs at once.", Use.SWEEP, parse_integer, MANY_JOBS),
    ] = None
    # Becomes the job's first state.
    hold: Annotated[
        bool | None, Option("--hold", None, "Do not start until `gpuq release`.", Use.NEW_JOB | Use.RERUN)
    ] = None
    # The client turns these into parts of the job's command.
    output: Annotated[
        str | None,
        Option("--output", "FILE", "Write the log here; {id} and {name} are filled in.", Use.SUBMIT | Use.PYTHON),
    ] = None
    snapshot: Annotated[
        bool | None, Option("--snapshot", None, "Run the code in this folder as it is now.", Use.NEW_JOB)
    ] = None
    notify: Annotated[
        bool | None, Option("--notify", None, "Tell me when it ends, fails or leaves its GPU idle.", Use.NEW_JOB)
    ] = None
    notify_on: Annotated[
        tuple[Occasion, ...] | None,
        Option(
            "--notify-on", "LIST", "Tell me of only these: end, fail, idle.", Use.SUBMIT | Use.SCRIPT, _parse_occasions
        ),
    ] = None

    @property
    def occasions(self) -> tuple[Occasion, ...]:
        """When the job's owner wants a notification."""
        return self.notify_on or (OCCASIONS if self.notify else ())


def parse_spec(values: Mapping[str, object]) -> JobSpec:
    """Takes values by keyword, such as {"ram": "32G"}. Text goes through the option's parser, and None is skipped."""
    options = options_for(~Use(0))
    fields = {
        field: option.parse(value, option.flag) if isinstance(value, str) else value
        for field, option in options.items()
        if (value := values.get(option.keyword)) is not None
    }
    try:
        return JobSpec.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        option = options[str(first["loc"][0])]
        if first["type"] == "string_unicode":
            raise Refused(first_problem(error), option.name) from None
        raise Refused(f"{option.flag} is not valid: {first['msg'].lower()}.", option.name) from None


def options_for(use: Use) -> dict[str, Option]:
    """The options that can be given there, by field."""
    return {
        name: option
        for name, field in JobSpec.model_fields.items()
        for option in field.metadata
        if isinstance(option, Option) and use & option.use
    }
