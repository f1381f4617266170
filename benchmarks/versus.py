"""Sets this checkout's own costs against those of an earlier commit, taking turns, with the same libraries.

Usage: python -m benchmarks.versus COMMIT [ROUNDS]
"""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile

from tests.box import ROOT

# Run in each tree, so it uses only names that both have.
ROUND = """
import json, statistics, time
from benchmarks.costs import ONE_GPU, hand_over_ms, jobs_a_second, new_box

def command_ms(box, *words):
    times = []
    for _ in range(15):
        began = time.perf_counter()
        box.gpuq(*words)
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)

figures = {}
with new_box(ONE_GPU) as box:
    figures["Job end to next start, ms"] = hand_over_ms(box.start())
with new_box() as box:
    figures["No-op jobs a second"] = jobs_a_second(box.start())
    box.gpuq("drain")
    figures["gpuq submit, ms"] = command_ms(box, "submit", "--mem", "1G", "true")
    figures["gpuq status, ms"] = command_ms(box, "status")
print(json.dumps(figures))
"""


def measure(tree):
    environment = os.environ | {"PYTHONPATH": str(tree)}
    return json.loads(subprocess.check_output([sys.executable, "-c", ROUND], cwd=tree, env=environment))


def main(commit, rounds="3"):
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(["tar", "--extract", "--directory", earlier], input=archive, check=True)
        for tree in (earlier, ROOT):
            compileall.compile_dir(f"{tree}/gpuq", quiet=1)
        pairs = [(measure(earlier), measure(ROOT)) for _ in range(int(rounds))]
    print(f"{'':<28}{commit:>10}{'now':>10}")
    for name in pairs[0][0]:
        then, now = (statistics.median(pair[side][name] for pair in pairs) for side in (0, 1))
        print(f"{name:<28}{then:10.1f}{now:10.1f}{now / then:8.2f}x")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
