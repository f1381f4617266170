"""Splits words into options by the rules of Slurm's commands. Every srun loads this, so it imports little."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple
lazy import difflib

from gpuq.errors import Refused
from gpuq.text import split_lists


class Dialect(NamedTuple):
    """The options that one command, or one kind of directive, can name."""

    name: str
    valued: frozenset[str]
    flags: frozenset[str]  # a value, if any, must follow an equals sign
    short: Mapping[str, str]
    has_site_options: bool = False


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


def split_outside_brackets(text: str) -> list[str]:
    """At commas and spaces, so that `7_[1,3],8` is two items."""
    return re.findall(r"(?:[^\s,[]|\[[^]]*\]?)+", text)


SBATCH = Dialect(
    "sbatch",
    valued=names("""
        account acctg-freq array batch bb bbf begin chdir cluster cluster-constraint clusters comment constraint
        container container-image core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot
        dependency distribution error exclude export export-file extra-node-info gid gpu-bind gpu-freq gpus
        gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input job-name kill-on-invalid-dep licenses
        mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes
        ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition power prefer
        priority profile qos reservation signal sockets-per-node switches tasks-per-node thread-spec threads-per-core
        time time-min tmp uid wait-all-nodes wckey workdir wrap
    """),
    flags=names("""
        contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue overcommit oversubscribe parsable
        propagate quiet reboot requeue spread-job test-only use-min-nodes verbose wait
    """),
    short=pairs("""
        A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir d=dependency e=error
        F=nodefile G=gpus H=hold i=input J=job-name k=no-kill L=licenses M=clusters m=distribution N=nodes n=ntasks
        O=overcommit o=output p=partition Q=quiet q=qos S=core-spec s=oversubscribe t=time v=verbose W=wait
        w=nodelist x=exclude
    """),
    has_site_options=True,
)
ALIASES = pairs("container-image=container tasks-per-node=ntasks-per-node workdir=chdir cpu_bind=cpu-bind")


class Directive(NamedTuple):
    """An option with its value, from a script, a variable or the command line."""

    name: str
    value: str
    place: str = ""  # such as "job.sh, line 4"; empty for the command line

    @contextmanager
    def parsing(self) -> Iterator[str]:
        """Yields the value. A refusal raised in the block gets the directive's file and line."""
        try:
            yield self.value
        except Refused as error:
            raise self.refusal(str(error)) from None

    def refusal(self, problem: str) -> Refused:
        return Refused(f"{self.place}: {problem}" if self.place else problem)


def override(options: dict[str, Directive], later: Directive) -> None:
    """The later of two wins, and moves to the end."""
    earlier = options.pop(later.name, None)
    # Slurm would drop the GPUs of a script to which someone has added a line for GPU memory.
    if earlier and later.value.lower() != "none" and (_is_gpu_memory(earlier) or _is_gpu_memory(later)):
        later = later._replace(value=f"{earlier.value},{later.value}")
    options[later.name] = later


def _is_gpu_memory(option: Directive) -> bool:
    return option.name == "gres" and all(item.startswith("gpumem:") for item in option.value.lower().split(","))


class AskedForHelp(Exception):
    """--help, --usage or --version came among a command's own options."""

    def __init__(self, dialect: Dialect, version: bool) -> None:
        self.dialect, self.version = dialect, version


class CommandLine:
    def __init__(self, words: Sequence[str], dialect: Dialect, *, takes_command: bool = False) -> None:
        """With `takes_command`, the options end at the first other word."""
        self.options: dict[str, Directive] = {}  # if one is given twice, the later wins
        self.operands: list[str] = []
        self._all: list[Directive] = []
        pending, strict = list(words[::-1]), dialect._replace(has_site_options=False)
        while pending:
            word = pending[-1]
            if word in ("--help", "--usage", "--version", "-V") or (word == "-h" and "h" not in dialect.short):
                raise AskedForHelp(dialect, word in ("--version", "-V"))
            if word != "--" and re.match("-.|[\u2010-\u2015\u2212]", word):
                self._all.append(option := Directive(*_take_option(pending, strict)))
                override(self.options, option)
            elif word == "--" or takes_command:
                self.operands += pending[::-1][word == "--" :]
                break
            else:
                self.operands.append(pending.pop())

    def __contains__(self, name: str) -> bool:
        return name in self.options

    def value(self, name: str, default: str = "") -> str:
        return self.options[name].value if name in self.options else default

    def values(self, *names: str) -> list[str]:
        """Each value of an option that can be repeated."""
        return [option.value for option in self._all if option.name in names]

    def listed(self, *names: str) -> list[str]:
        """The items of an option that takes a list with commas, and can be repeated."""
        items = (item.strip() for value in self.values(*names) for item in value.split(","))
        return list(filter(None, items))

    def words(self, *names: str) -> list[str]:
        """Like `listed`, for items that have no spaces of their own."""
        return split_lists(self.listed(*names))

    def refuse_operands(self) -> None:
        if self.operands:
            raise Refused(f"{self.operands[0]!r} is not an option: for a job, write -j ID.")


def read_options(words: Sequence[str], dialect: Dialect) -> Iterator[tuple[str, str]]:
    """The options of a directive, which has no other words."""
    pending = list(words[::-1])
    while pending:
        yield _take_option(pending, dialect)


def _take_option(pending: list[str], dialect: Dialect) -> tuple[str, str]:
    """`pending` has the next word last."""
    word = pending.pop()
    value: str | None
    if match := re.fullmatch("--([^=]+)(?:=(.*))?", word, re.DOTALL):
        name, value = _full_name(match[1], dialect), match[2]
    elif word[:1] == "-" and word[1:2] in dialect.short:
        name, value = dialect.short[word[1]], word[2:] or None
        if value and name in dialect.flags and not value.isdecimal():
            pending.append(f"-{value}")
            value = None
    elif re.match("-[A-Za-z]", word) and not dialect.has_site_options:
        raise _unsupported(word[:2], dialect)
    else:
        raise Refused(_stray(word))
    if value is None and name in dialect.valued:
        if not pending:
            raise Refused(f"--{name} has no value: write one after it.")
        value = pending.pop()
    elif value is None and name not in dialect.flags and pending and not pending[-1].startswith("-"):
        value = pending.pop()
    if value == "=" and pending:
        raise Refused(f"--{name} has spaces around its =: take them out.")
    return ALIASES.get(name, name), value or ""


def _stray(word: str) -> str:
    if word.lower() in ("hetjob", "packjob", ":"):
        return "A job of several parts cannot run here: submit each part as a script of its own."
    if re.match("-?[\u2010-\u2015\u2212]", word):
        return f"{word} begins with a typographic dash: type plain hyphens instead."
    if word.endswith(("\u201d", "\u2019")):
        return f"{word} ends with a typographic quote: type plain quotes instead."
    return f"{word!r} is not an option: quote a value that has spaces, or put # before a comment."


def _full_name(given: str, dialect: Dialect) -> str:
    """Slurm takes any abbreviation that names one option."""
    known = dialect.valued | dialect.flags
    if given in known:
        return given
    longer = sorted(name for name in known if name.startswith(given))
    if len(longer) == 1:
        return longer[0]
    # A misspelt --gres must not pass for one of a site's own options.
    # The listing commands lack some of Slurm's options, and a near name there means something else.
    near = difflib.get_close_matches(given.lower(), known, n=1, cutoff=0.75) if "gpus" in known else []
    if likely := longer or near:
        raise Refused(f"There is no option --{given}: write {' or '.join(f'--{name}' for name in likely)}.")
    if not dialect.has_site_options:
        raise _unsupported(f"--{given}", dialect)
    return given


def _unsupported(option: str, dialect: Dialect) -> Refused:
    if dialect.name.startswith("#"):
        known = ", ".join(f"--{name}" for name in sorted(dialect.valued | dialect.flags))
        return Refused(f"{dialect.name} has no option {option}: it takes {known}.")
    return Refused(f"gpuq's {dialect.name} does not support {option}: `{dialect.name} --help` lists what it does.")
