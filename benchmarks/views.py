"""Measures the views on four simulated GPUs, with 10,000 waiting and 100,000 ended jobs.

Usage: python -m benchmarks.views [PATH_OF_NVITOP]    it queues jobs as twenty users, which takes root
"""

import asyncio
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

from benchmarks.costs import STAMP, new_box, occupy, report, stamps, wall_ms
from benchmarks.history import fill_history, fill_queue
from gpuq.daemon.chronicle import Chronicle
from gpuq.daemon.configuration import Configuration
from gpuq.store.attempt_queue import connect
from gpuq.store.records import CHUNK, Store
from gpuq.store.server import RedisServer
from tests.box import GPUQ, ROOT
from tests.views.past import PlainJournal, write_month_of_samples
from tests.views.viewers import Dashboard, Terminal

WAITING, ENDED, VIEWERS = 10_000, 100_000, 20
MONTH_LONG_JOB = 1


def fill_chronicle(box):
    """Passes the stored jobs through the daemon's own bookkeeping, in the order in which they ended."""
    connection = connect(box.home)
    server, journal = RedisServer(box.home, connection), PlainJournal(Store(connection))
    server.ensure()
    connection.delete("gpuq:accounts", *connection.keys("gpuq:totals:*"))  # of the real job, which came last
    chronicle = Chronicle(journal, Configuration(box.home.config))
    for first in range(2, ENDED + 2, CHUNK):
        for job in journal.store.jobs(range(first, first + CHUNK)):
            chronicle.copy_totals([], job.ended_at)
            chronicle.note_attempt(job)
        journal.commit()
    asyncio.run(chronicle.forget_old(0))
    journal.commit()
    keys = ["gpuq:accounts", "gpuq:stints", *connection.keys("gpuq:totals:*")]
    report("Reports and timelines in Redis", sum(connection.memory_usage(key, 0) for key in keys) / 2**20, "MiB")
    server.stop()


def commands(box):
    size = write_month_of_samples(box.home, MONTH_LONG_JOB, every_s=1)
    report("A 30-day job's samples, at their largest", size / 1000, "kB")
    lines = ["report --since 365d", "usage 1", "usage 1 --plot month.png", "usage 1 --csv", "status", "status --all"]
    for line, ms in wall_ms(box, {line: [GPUQ, *line.split()] for line in lines}, runs=5).items():
        report(f"gpuq {line}", ms, "ms")


def pages(dashboard):
    """Each page's first answer, which no cache has yet, and then answers past the cache's time."""
    for path in ("/", "/timeline?last=week", "/people?last=year", f"/jobs/{MONTH_LONG_JOB}", "/metrics"):
        times = []
        for _ in range(3):
            started = time.perf_counter()
            assert dashboard.get(path)[0] == 200
            times.append(1000 * (time.perf_counter() - started))
            time.sleep(10.1 if "timeline" in path else 1.1)
        report(f"GET {path}, first", times[0], "ms")
        report("  later", statistics.mean(times[1:]), "ms")


def first_frame_ms(box):
    with Terminal(box, GPUQ, "top") as top:
        while b"waiting" not in top.written:
            assert top.process.poll() is None, top.text
            top.drain(0.005)
        return 1000 * (time.monotonic() - top.started_at)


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
        fill_history(box, ENDED)
        fill_chronicle(box)
        occupy(box.start())
        fill_queue(box, STAMP, WAITING, users=20)
        commands(box)
        report("gpuq top's first frame", statistics.median(first_frame_ms(box) for _ in range(7)), "ms")
        dashboard = Dashboard(box)
        pages(dashboard)
        cpu(box, nvitop)
        hand_over(box, dashboard)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else shutil.which("nvitop"))
