"""A simulated machine in the current folder, and the programs that run on it."""

import json
import os
import subprocess
import time
from pathlib import Path

from benchmarks.race.tools import ROOT, RaceError, output_of

CARD_MIB = 11264
OFFERED_MIB = 11172  # the driver keeps the rest


def until(condition, what: str, timeout_s: float = 90) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise RaceError(f"Timed out waiting for {what}.")
        time.sleep(0.05)


class Machine:
    def __init__(self, cards: int, prefix: Path):
        self.cards, self.folder = cards, Path.cwd()
        output_of(ROOT / "simgpu/create", self.folder, *[CARD_MIB] * cards)
        # Nothing is inherited, so that no setting of the person who runs the race reaches a queue.
        self.environment = {
            "PATH": f"{prefix}/bin:{self.folder}/bin:/usr/sbin:{os.defpath}",
            "LD_LIBRARY_PATH": f"{self.folder}/lib",
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            "LANG": "C.UTF-8",
        }
        self._options = {"env": self.environment, "stdin": subprocess.DEVNULL}

    def run(self, *argv) -> None:
        # To a file: a server that the command leaves behind would hold a pipe open.
        with Path("commands.log").open("w+") as log:
            if subprocess.call(list(map(str, argv)), stdout=log, stderr=log, **self._options):
                raise RaceError(f"{argv[0]} failed: {Path(log.name).read_text()}")

    def answer(self, *argv) -> str | None:
        """What the command prints, or None if it fails."""
        done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **self._options)
        return None if done.returncode else done.stdout

    def spawn(self, *argv) -> None:
        """The process ends with the lane's namespace."""
        with Path("daemons.log").open("a") as log:
            subprocess.Popen(list(map(str, argv)), stdout=log, stderr=log, start_new_session=True, **self._options)

    def ledger(self) -> list[dict]:
        lines = Path("ledger.jsonl").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]
