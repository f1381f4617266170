"""Measures the queue's own costs on a simulated machine.

Usage: python -m benchmarks.costs [dispatch] [idle] [scale] [large]    by default, all but the last
`scale` and `large` queue jobs as twenty users, which takes root.
"""

import compileall
import statistics
import sys
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from benchmarks.history import fill_queue, fill_store
from gpuq.client.waiting import follow
from gpuq.protocol import Submitted
from tests.box import ROOT, Box, simjob, until

STAMP = ["date", "+%s.%N"]
ONE_GPU = [11264]


@contextmanager
def new_box(*arguments, **options):
    box = Box(*arguments, limits={"requests_a_second": 100_000}, **options)
    try:
        yield box
    finally:
        box.close()


def report(what, value, unit, against=None):
    ratio = f"  {value / against:5.2f}x" if against else ""
    print(f"{what:<62}{value:9.1f} {unit}{ratio}", flush=True)
    return value


def wait(box, any_id):
    *_, last = follow(any_id, box.home)
    return last.subject


def stamps(box):
    lines = [log.read_text().partition("\n")[0] for log in box.work.glob("logs-*/*.log")]
    return sorted(float(line) for line in lines if line[:1].isdigit())


def hand_over_ms(box, waiting=300, users=1):
    """From one job's clock reading to the next one's on the same GPU, so it includes the job itself."""
    box.gpuq("drain")
    fill_queue(box, STAMP, waiting, users)
    box.gpuq("resume")
    while len(stamps(box)) < 300:
        time.sleep(1)
    box.gpuq("drain", "0")
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(stamps(box)))


def start_delay_ms(box):
    delays = []
    for _ in range(30):
        time.sleep(0.3)  # so that each submit needs a new reading of the driver
        request = box.request(STAMP, 8192)
        sent_at = time.time()
        job = wait(box, box.ask(request, Submitted).id)
        delays.append(float(Path(job.log).read_text().partition("\n")[0]) - sent_at)
    return 1000 * statistics.median(delays)


def jobs_a_second(box, jobs=1000):
    box.gpuq("drain")
    ids = fill_queue(box, ["true"], jobs)
    box.gpuq("resume")
    return jobs / (wait(box, ids[-1]).ended_at - box.show(ids[0]).started_at)


def dispatch():
    with new_box(ONE_GPU) as box:
        report("Job end to next start", hand_over_ms(box.start()), "ms")
    with new_box() as box:
        report("Submit sent to job start, idle machine", start_delay_ms(box.start()), "ms")
        report("No-op jobs on 4 GPUs", jobs_a_second(box), "a second")


def own_processes(box):
    return [process for part in ("daemon", "redis", "sampler", "template", "worker") for process in box.processes(part)]


def pss_mib(box):
    return sum(process.memory_full_info().pss for process in own_processes(box)) / 2**20


def core_percent(box, seconds=65):
    """Long enough to take in the work that is done once a minute."""
    processes = own_processes(box)

    def cpu_s():
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    before = cpu_s()
    time.sleep(seconds)
    return 100 * (cpu_s() - before) / seconds


def idle():
    with new_box() as box:
        wait(box, box.start().queue(["true"]))
        until(lambda: len(box.processes("worker")) == 2, "the spare workers to be trimmed")
        report("Idle: memory of gpuq and Redis (PSS)", pss_mib(box), "MiB")
        report("Idle: CPU", core_percent(box), "% of a core")
        for job in [box.queue(simjob(2000, util=20), 2500) for _ in range(16)]:
            box.when(job, lambda view: view.started_at and time.time() > view.started_at + 11, "to be past its start")
        report("Watching 16 jobs: CPU", core_percent(box), "% of a core")
        report("Watching 16 jobs: memory (PSS)", pss_mib(box), "MiB")


def scale(waiting=10_000):
    with new_box(ONE_GPU, lab=True) as box:
        empty = report("Job end to next start, empty history", hand_over_ms(box.start()), "ms")
    with new_box(ONE_GPU, lab=True) as box:
        report(f"  with {waiting:,} waiting from 20 users", hand_over_ms(box.start(), waiting, 20), "ms", empty)
        report("  memory (PSS)", pss_mib(box), "MiB")
    with new_box(ONE_GPU, lab=True) as box:
        fill_store(box, 100_000)
        report("  with 100,000 ended", hand_over_ms(box.start()), "ms", empty)
        report("  memory (PSS)", pss_mib(box), "MiB")


def large():
    scale(100_000)


if __name__ == "__main__":
    # As in an installed copy.
    compileall.compile_dir(ROOT / "gpuq", quiet=1)
    parts = {part.__name__: part for part in (dispatch, idle, scale, large)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {unknown.pop()}: choose among {', '.join(parts)}.")
    for name in sys.argv[1:] or list(parts)[:-1]:
        parts[name]()
