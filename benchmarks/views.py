"""Measures what live views cost, on four simulated GPUs, with 10,000 waiting and 100,000 ended jobs.

Usage: python -m benchmarks.views [PATH_OF_NVITOP]    it queues jobs as twenty users, which takes root
"""

import compileall
import select
import shutil
import signal
import statistics
import sys
import threading
import time
from contextlib import ExitStack
from itertools import pairwise

import psutil

from benchmarks.costs import STAMP, new_box, report, stamps
from benchmarks.history import fill_queue, fill_store
from tests.box import GPUQ, ROOT, simjob
from tests.views.past import write_month_of_samples
from tests.views.viewers import Dashboard, Terminal

WAITING, ENDED, VIEWERS = 10_000, 100_000, 20


def discard_output(terminals, seconds):
    deadline = time.monotonic() + seconds
    while (left_s := deadline - time.monotonic()) > 0:
        for terminal in select.select(terminals, [], [], left_s)[0]:
            terminal.discard()


def cpu(box, nvitop, seconds=40):
    programs = {"gpuq top": [GPUQ, "top"], "gpuq status --watch": [GPUQ, "status", "--watch"]}
    programs |= {"nvitop": [nvitop]} if nvitop else {}
    with ExitStack() as stack:
        terminals = [stack.enter_context(Terminal(box, *argv, columns=120, lines=40)) for argv in programs.values()]
        processes = [psutil.Process(terminal.process.pid) for terminal in terminals] + box.processes("daemon")
        discard_output(terminals, 8)
        before = [sum(process.cpu_times()[:2]) for process in processes]
        discard_output(terminals, seconds)
        for name, process, earlier_s in zip([*programs, "the daemon meanwhile"], processes, before, strict=True):
            report(f"CPU of {name}", 100 * (sum(process.cpu_times()[:2]) - earlier_s) / seconds, "% of a core")


def browse(dashboard, seconds):
    """Each viewer reloads the first page every two seconds, as its script does."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        dashboard.get("/")
        time.sleep(2 / VIEWERS)


def hand_over(box, dashboard, rounds=12, seconds=2):
    """On one GPU. The kinds of viewer take turns, so that a change in the machine's speed touches all alike."""
    periods = {"no viewer": [], f"{VIEWERS} browsers": [], f"{VIEWERS} of gpuq top": []}
    with ExitStack() as stack:
        tops = []
        for _ in range(VIEWERS):
            tops.append(stack.enter_context(Terminal(box, GPUQ, "top")))
            tops[-1].shows("waiting")
            tops[-1].process.send_signal(signal.SIGSTOP)
        box.gpuq("cancel", box.status().jobs[0].id)
        for kind in list(periods) * rounds:
            fill_queue(box, STAMP, WAITING - box.status().waiting, users=20)
            watching = tops if "top" in kind else []
            for top in watching:
                top.process.send_signal(signal.SIGCONT)
                time.sleep(2 / VIEWERS)  # people do not all look in step
            browser = threading.Thread(target=browse, args=(dashboard, seconds * ("browsers" in kind)))
            browser.start()
            started = time.time()
            discard_output(watching, seconds)
            periods[kind].append((started, time.time()))
            browser.join()
            for top in watching:
                top.process.send_signal(signal.SIGSTOP)
    box.gpuq("drain")
    moments = stamps(box)
    for measure in (statistics.median, statistics.mean):
        alone_ms = None
        for kind, spans in periods.items():
            within = [[at for at in moments if start < at < end] for start, end in spans]
            ms = 1000 * measure(later - earlier for part in within for earlier, later in pairwise(part))
            report(f"Job end to next start, {measure.__name__}, {kind}", ms, "ms", alone_ms)
            alone_ms = alone_ms or ms


def main(nvitop):
    compileall.compile_dir(ROOT / "gpuq", quiet=1)  # as in an installed copy
    with new_box(lab=True, history={"keep_jobs": 2 * ENDED}) as box:
        size = write_month_of_samples(box.home, fill_store(box, ENDED), every_s=1)
        report("A 30-day job's samples, at their largest", size / 1000, "kB")
        for job in [box.queue(simjob(7000), 8192) for _ in box.start().status().gpus]:
            box.on_gpu(job)
        fill_queue(box, STAMP, WAITING, users=20)
        dashboard = Dashboard(box)
        cpu(box, nvitop)
        hand_over(box, dashboard)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else shutil.which("nvitop"))
