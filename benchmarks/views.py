"""Measures what views cost, on four simulated GPUs. It queues jobs as twenty users, which takes root.

Usage: python -m benchmarks.views [PATH_OF_NVITOP]    live views, with 10,000 waiting and 100,000 ended jobs
       python -m benchmarks.views pages [JOBS]        each page, with JOBS waiting and as many ended; by default 100,000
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
from benchmarks.history import FIRST_UID, fill_queue, fill_store
from gpuq.ui.web.job_list import PAGE
from gpuq.ui.web.server import LIVE_S
from gpuq.ui.web.timeline import LONGEST_S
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


def pages(jobs=100_000, rounds=5):
    """The median of requests that the dashboard's cache cannot answer."""
    with new_box(lab=True, history={"keep_jobs": 2 * jobs}) as box:
        sampled = fill_store(box, jobs, waiting=jobs)
        write_month_of_samples(box.home, sampled, every_s=60)
        last = box.start().queue(["true"])
        dashboard, long_ago = Dashboard(box), time.strftime("%F", time.localtime(time.time() - 200 * 86400))
        paths = [
            *("/", "/metrics", "/people?last=year", f"/jobs/{sampled}", f"/jobs/{last - 1}"),
            *(f"/timeline?{query}" for query in ("last=hour", "last=day", "last=week", f"day={long_ago}")),
            f"/timeline?last={LONGEST_S}",
            *(f"/jobs?{query}" for query in ("", "state=waiting", "state=succeeded", f"user={FIRST_UID}")),
            *(f"/jobs?{query}" for query in ("name=run-77", f"until={long_ago}", f"page={jobs // PAGE}")),
        ]
        took = {path: [] for path in paths}
        for _ in range(rounds):
            time.sleep(LIVE_S)
            for path in paths:
                started = time.perf_counter()
                status, page = dashboard.get(path)
                took[path].append(1000 * (time.perf_counter() - started))
                assert status == 200, page
                if path == "/":
                    time.sleep(LIVE_S)  # the metrics would reuse its status
        for path, times in took.items():
            report(f"GET {path}", statistics.median(times), "ms")


def live(nvitop):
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
    compileall.compile_dir(ROOT / "gpuq", quiet=1)  # as in an installed copy
    if sys.argv[1:2] == ["pages"]:
        pages(*map(int, sys.argv[2:3]))
    else:
        live(sys.argv[1] if sys.argv[1:] else shutil.which("nvitop"))
