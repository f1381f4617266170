"""Sets this checkout's own costs against those of an earlier commit, with the same libraries.

Usage: python -m benchmarks.versus COMMIT [ROUNDS]

Both daemons run throughout. The two versions take turns call by call, and swap who goes first, so that other load on
the machine touches them alike. A ratio is the median over those pairs of calls.
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack

from tests.box import ROOT

# The trials of versus_trials.py, and how often each is run in a round.
ROUND = {"hand_over": 1, "no_op_jobs": 1, "python_start": 1, "submit": 3, "status": 3}


class Version:
    def __init__(self, tree, stack):
        compileall.compile_dir(f"{tree}/gpuq", quiet=1)  # as in an installed copy
        command = [sys.executable, "-P", ROOT / "benchmarks/versus_trials.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        process = subprocess.Popen(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}, **pipes)
        self._process = stack.enter_context(process)
        self.figures = defaultdict(list)

    def run(self, trial):
        print(trial, file=self._process.stdin)
        for name, value in json.loads(self._process.stdout.readline()).items():
            self.figures[name].append(value)


def main(commit, rounds="15"):
    with ExitStack() as stack:
        earlier = stack.enter_context(tempfile.TemporaryDirectory())
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(["tar", "--extract", "--directory", earlier], input=archive, check=True)
        then, now = versions = [Version(tree, stack) for tree in (earlier, ROOT)]
        for trial in ("start", "idle"):
            for version in versions:
                version.run(trial)
        for trial, calls in ROUND.items():
            for _ in range(calls * int(rounds)):
                versions.reverse()
                for version in versions:
                    version.run(trial)
    print(f"| | {commit} | Now | Ratio |\n|---|---|---|---|")
    for name, before in then.figures.items():
        ratio = statistics.median(new / old for old, new in zip(before, now.figures[name], strict=True))
        print(
            f"| {name} | {statistics.median(before):.1f} | {statistics.median(now.figures[name]):.1f} | {ratio:.2f}x |"
        )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
