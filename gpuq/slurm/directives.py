"""Finds a script's #SBATCH and #GPUQ lines, and splits them into options by sbatch's rules."""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuq.errors import Refused
from gpuq.models.spec import Use, options_for

_DIRECTIVE = re.compile(r"#(SBATCH|GPUQ)(?=\s|-|$)(.*)")
_NEAR_MISS = re.compile(r"\s*#(?:S[BATCH]{4,6}|GPUQ)\s+-", re.IGNORECASE)
_OPENS_TEXT = re.compile(r"""[^#]*(?:<<|"{3}|'{3})""")
_PIECE = re.compile(r"""(?P<space>\s+)|(?P<comment>#.*)|\\(?P<escaped>.?)|(?P<quoted>"[^"]*"|'[^']*')|[^\s"'#\\]+|.""")


class Dialect(NamedTuple):
    """The options that one kind of directive can name."""

    valued: frozenset[str]
    flags: frozenset[str]  # a value, if any, must follow an equals sign
    short: Mapping[str, str]
    has_site_options: bool


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SBATCH = Dialect(
    valued=_names("""
        account acctg-freq array batch bb bbf begin chdir cluster cluster-constraint clusters comment constraint
        container container-image core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot
        dependency distribution error exclude export export-file extra-node-info gid gpu-bind gpu-freq gpus
        gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input job-name kill-on-invalid-dep licenses
        mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes
        ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition power prefer
        priority profile qos reservation signal sockets-per-node switches tasks-per-node thread-spec threads-per-core
        time time-min tmp uid wait-all-nodes wckey workdir wrap
    """),
    flags=_names("""
        contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue overcommit oversubscribe parsable
        propagate quiet reboot requeue spread-job test-only use-min-nodes verbose wait
    """),
    short=dict(
        pair.split("=")
        for pair in _names("""
            A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir d=dependency e=error
            F=nodefile G=gpus H=hold i=input J=job-name k=no-kill L=licenses M=clusters m=distribution N=nodes n=ntasks
            O=overcommit o=output p=partition Q=quiet q=qos S=core-spec s=oversubscribe t=time v=verbose W=wait
            w=nodelist x=exclude
        """)
    ),
    has_site_options=True,
)
GPUQ = Dialect(
    valued=frozenset(option.name for option in options_for(Use.SCRIPT).values() if option.metavar),
    flags=frozenset(option.name for option in options_for(Use.SCRIPT).values() if not option.metavar),
    short={},
    has_site_options=False,
)
ALIASES = {"container-image": "container", "tasks-per-node": "ntasks-per-node", "workdir": "chdir"}
# These environment variables override the script, as they do for sbatch.
VARIABLES = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_ERROR": "error",
    "SBATCH_EXPORT": "export",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
    "SBATCH_GRES": "gres",
    "SBATCH_JOB_NAME": "job-name",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_OUTPUT": "output",
    "SBATCH_SIGNAL": "signal",
    "SBATCH_TIMELIMIT": "time",
}


@dataclass(frozen=True)
class Directive:
    name: str
    value: str
    place: str  # such as "job.sh, line 4"

    @contextmanager
    def parsing(self) -> Iterator[str]:
        """Yields the value. A refusal raised in the block gets the directive's file and line."""
        try:
            yield self.value
        except Refused as error:
            raise self.refusal(str(error)) from None

    def refusal(self, problem: str) -> Refused:
        return Refused(f"{self.place}: {problem}")


@dataclass
class Header:
    """What the top of a script says. If an option is given twice, the later line wins."""

    interpreter: tuple[str, ...] = ()
    sbatch: dict[str, Directive] = field(default_factory=dict)
    gpuq: dict[str, Directive] = field(default_factory=dict)
    for_slurm: bool = False
    warnings: list[str] = field(default_factory=list)


def read_header(text: str, script: str) -> Header:
    header, late, unread = Header(), [], []
    in_body = False
    for number, line in enumerate(text.split("\n"), 1):
        if match := _DIRECTIVE.match(line):
            header.for_slurm |= match[1] == "SBATCH"
            if in_body:
                late.append(number)
                continue
            found, dialect = (header.sbatch, SBATCH) if match[1] == "SBATCH" else (header.gpuq, GPUQ)
            place = f"{script}, line {number}"
            with Directive(match[1], match[2], place).parsing() as written:
                for name, value in _options(split_words(written), dialect):
                    found.pop(name, None)  # keeps the dict in the order of the winning lines
                    found[name] = Directive(name, value, place)
        elif _OPENS_TEXT.match(line):
            break  # any directives below belong to a script that this one writes
        elif in_body:
            continue
        elif line.startswith("#!") and not header.interpreter:
            # The kernel passes everything after the interpreter as one argument.
            header.interpreter = tuple(line[2:].strip().split(maxsplit=1))
        elif _NEAR_MISS.match(line):
            header.for_slurm |= "GPUQ" not in line.upper()
            unread.append(number)
        else:
            in_body = bool(line.strip()) and not line.lstrip().startswith("#")
    if unread:
        header.warnings.append(
            f"{_lines(script, unread)}: not read, as a directive begins with exactly #SBATCH or #GPUQ."
        )
    if late:
        header.warnings.append(f"{_lines(script, late)}: not read, as directives end at the first command.")
    return header


def _lines(script: str, numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:10])) + (" and more" if len(numbers) > 10 else "")
    return f"{script}, line{'s' if len(numbers) > 1 else ''} {listed}"


def split_words(text: str) -> list[str]:
    """Unlike a shell, sbatch starts a comment in mid-word, and expands nothing."""
    words: list[str] = []
    in_word = False
    for piece in _PIECE.finditer(text):
        if piece[0] in ("'", '"'):
            raise Refused(f"A {piece[0]} is never closed: close it, or take it out.")
        if piece.lastgroup in ("space", "comment"):
            in_word = False
            continue
        if not in_word:
            words.append("")
        in_word = True
        words[-1] += piece[0][1:-1] if piece["quoted"] else piece["escaped"] if piece[0][0] == "\\" else piece[0]
    return words


def _options(words: list[str], dialect: Dialect) -> Iterator[tuple[str, str]]:
    pending = words[::-1]
    while pending:
        word = pending.pop()
        value: str | None
        if match := re.fullmatch("--([^=]+)(?:=(.*))?", word):
            name, value = _full_name(match[1], dialect), match[2]
        elif word[:1] == "-" and word[1:2] in dialect.short:
            name, value = dialect.short[word[1]], word[2:] or None
            if value and name in dialect.flags:
                pending.append(f"-{value}")
                value = None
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
        yield ALIASES.get(name, name), value or ""


def _stray(word: str) -> str:
    if word.lower() in ("hetjob", "packjob", ":"):
        return "A job of several parts cannot run here: submit each part as a script of its own."
    if re.match("-?[\u2010-\u2015\u2212]", word):
        return f"{word} begins with a typographic dash: type plain hyphens instead."
    if word.endswith(("\u201d", "\u2019")):
        return f"{word} ends with a typographic quote: type plain quotes instead."
    return f"{word!r} is not an option: quote a value that has spaces, or put # before a comment."


def _full_name(given: str, dialect: Dialect) -> str:
    """sbatch takes any abbreviation that names one option."""
    known = dialect.valued | dialect.flags
    if given in known:
        return given
    longer = sorted(name for name in known if name.startswith(given))
    if len(longer) == 1:
        return longer[0]
    # A misspelt --gres must not pass for one of a site's own options.
    if likely := longer or difflib.get_close_matches(given.lower(), known, n=1, cutoff=0.75):
        raise Refused(f"There is no option --{given}: write {' or '.join(f'--{name}' for name in likely)}.")
    if not dialect.has_site_options:
        raise Refused(f"#GPUQ has no option --{given}: it takes {', '.join(f'--{name}' for name in sorted(known))}.")
    return given
