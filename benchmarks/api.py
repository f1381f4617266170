"""Measures the Python API on a simulated machine.

Usage: python -m benchmarks.api
"""

import compileall
import statistics
import sys

from benchmarks.costs import new_box, occupy, report
from tests.box import ROOT

IMPORT = "import time; start = time.perf_counter(); import gpuq; print(time.perf_counter() - start)"
SUBMITS = """
import sys, time, gpuq
gpuq.submit(["true"], mem="8G")
start = time.perf_counter()
for seed in range(1000):
    gpuq.submit([sys.executable, "train.py", "--seed", seed], mem="8G")
print(1000 / (time.perf_counter() - start))
"""


def median_of(box, code, runs):
    return statistics.median(float(box.popen(sys.executable, "-c", code).communicate()[0]) for _ in range(runs))


if __name__ == "__main__":
    compileall.compile_dir(ROOT / "gpuq", quiet=1)
    with new_box() as box:
        occupy(box.start())
        (box.work / "train.py").write_text("pass\n" * 2000)
        report("import gpuq", 1000 * median_of(box, IMPORT, 15), "ms")
        report("Single gpuq.submit calls", median_of(box, SUBMITS, 3), "a second")
