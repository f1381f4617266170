"""The figures that a job reports in its log.

It prints a line such as `gpuq-result loss=0.12 accuracy=0.9`, which takes no library in any language.
"""

import math
import os
import re
import time
from collections.abc import Iterator
from typing import BinaryIO

MARK = b"gpuq-result"
BLOCK = 1024 * 1024
LONGEST_LINE = 64 * 1024
MAX_FIGURES = 100

_NUMBER = r"[-+]?(?:(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eE][-+]?[0-9]{1,4})?|(?i:nan|inf(?:inity)?))"
# A number ends here, so that 1.2.3, 3rd and info are not numbers.
_END = r"(?!\w|[.,][0-9])"
# PyTorch prints tensor(0.5), and NumPy np.float32(0.5).
_WRAPPER = r"(?:(?:tensor|np\.\w+|Array)\()?"
FIGURE = rf"{_WRAPPER}(?>({_NUMBER})){_END}"
_REPORTED = re.compile(rf"(?<![\w./@-])([^\W\d][\w./@-]{{0,63}}) *= *{FIGURE}")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

type Figures = dict[str, float]


def as_number(text: str) -> float | None:
    if not re.fullmatch(_NUMBER, word := text.strip()):
        return None
    return int(word) if word.lstrip("+-").isdecimal() else float(word)


def blocks_from_end(file: BinaryIO, back_to: int = 0) -> Iterator[bytes]:
    """Each is whole lines, unless a line is longer than any that holds a result."""
    end = os.fstat(file.fileno()).st_size
    while end > back_to:
        start = max(0, end - BLOCK)
        block = os.pread(file.fileno(), end - start, start)
        line_end = re.search(rb"[\r\n]", block[:LONGEST_LINE]) if start else None
        skipped = line_end.start() if line_end else 0
        yield block[skipped:]
        end = start + skipped


def plain_lines(block: bytes) -> list[str]:
    return [line[:LONGEST_LINE] for line in _COLOUR.sub("", block.decode(errors="replace")).splitlines()]


def reported(file: BinaryIO, back_to: int = 0, deadline: float = math.inf) -> Figures:
    """The last value of each name. It reads from the end to at least `back_to`, or until the monotonic `deadline`."""
    figures: Figures = {}
    for block in blocks_from_end(file, back_to):
        end = len(block)
        while (start := block.rfind(MARK, 0, end)) >= 0:
            line_end = block.find(b"\n", start, end)
            rest = plain_lines(block[start : min(end if line_end < 0 else line_end, start + LONGEST_LINE)])[0]
            for name, text in dict(_REPORTED.findall(rest)).items():
                if name not in figures and len(figures) < MAX_FIGURES and (number := as_number(text)) is not None:
                    figures[name] = number
            end = start
        if time.monotonic() > deadline:
            break
    return figures


def as_report(figures: Figures) -> bytes:
    """One line that reports them all, to stand for lines that are removed."""
    pairs = "".join(f" {name}={value}" for name, value in figures.items())
    return MARK + f"{pairs}\n".encode() if figures else b""
