"""The shim's two ways to be heard of: a line in the job's log, and becoming the real program."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from gpuq.text import printable


def remark(text: str) -> None:
    print(f"gpuq: {printable(text)}", file=sys.stderr, flush=True)


def hand_over(program: str, words: Sequence[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *words])
