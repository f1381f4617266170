"""Finds a script's #SBATCH and #GPUQ lines, and splits them into options by sbatch's rules."""

import re
from dataclasses import dataclass, field

from gpuq.errors import Refused
from gpuq.models.spec import Use, options_for
from gpuq.slurm.options import SBATCH, Dialect, Directive, override, read_options

_DIRECTIVE = re.compile(r"#(SBATCH|GPUQ)(?=\s|-|$)(.*)")
_NEAR_MISS = re.compile(r"\s*#(?:S[BATCH]{4,6}|GPUQ)\s+-", re.IGNORECASE)
_OPENS_TEXT = re.compile(r"""[^#]*(?:<<|"{3}|'{3})""")
_PIECE = re.compile(r"""(?P<space>\s+)|(?P<comment>#.*)|\\(?P<escaped>.?)|(?P<quoted>"[^"]*"|'[^']*')|[^\s"'#\\]+|.""")


GPUQ = Dialect(
    "#GPUQ",
    valued=frozenset(option.name for option in options_for(Use.SCRIPT).values() if option.metavar),
    flags=frozenset(option.name for option in options_for(Use.SCRIPT).values() if not option.metavar),
    short={},
)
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
                for name, value in read_options(split_words(written), dialect):
                    override(found, Directive(name, value, place))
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
