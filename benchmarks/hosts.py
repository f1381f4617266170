"""Measures one queue across simulated hosts, each in a network namespace. It takes root.

Usage: python -m benchmarks.hosts [sweep] [SIZE]...    by default: sweep 1 3 8 16
`sweep` races three hosts against one. A SIZE measures hand-over and load with that many hosts; 1 has no shared Redis.
"""

import os
import pwd
import random
import statistics
import sys
import time
from contextlib import ExitStack, closing, contextmanager

from benchmarks.costs import report
from benchmarks.race.workloads import jobs_of, simjob
from gpuq.client.connection import Client
from gpuq.protocol import Cancel, Drain, Message, Resume, Submitted
from tests.box import Box, until
from tests.cluster.site import USER, Site, can_make_networks, glance

CARDS = [11264] * 4
SETTINGS = {"limits": {"requests_a_second": 100_000}}
SEEDS, JOB_S = (1, 2, 3), 8
ENDINGS_A_SECOND = 2  # in the whole lab, whatever its size
GATE_S, SETTLE_S, IDLE_S, BUSY_S = 1.5, 4, 8, 25


@contextmanager
def lab(size):
    """Yields its hosts, and the shared Redis if it has one."""
    if size == 1:
        with closing(Box(CARDS, lab=True, **SETTINGS)) as box:
            yield [box.start()], None
    else:
        with closing(Site()) as site:
            yield site.run([f"h{number}" for number in range(size)], CARDS, **SETTINGS), site.redis


@contextmanager
def users_client(box):
    """No host takes another's job for root."""
    with ExitStack() as stack:
        os.seteuid(pwd.getpwnam(USER).pw_uid)
        try:
            client = stack.enter_context(Client(box.home))
        finally:
            os.seteuid(0)
        yield client


def submit(box, host, jobs):
    """`jobs` are pairs of a command and its memory."""
    with users_client(box) as client:
        for argv, mem_mib in jobs:
            request = box.request(argv, mem_mib)
            command = request.command.but(output="/dev/null")
            client.call(request.but(command=command, resources=request.resources.but(host=host)), Submitted)


@contextmanager
def gate(boxes):
    """So that the time it takes to fill the queue is not counted."""
    for box in boxes:
        box.ask(Drain(), Message)
    yield
    time.sleep(GATE_S)
    for box in boxes:
        box.ask(Resume(), Message)


def events(boxes, kind):
    return [line for box in boxes for line in box.ledger() if line["event"] == kind]


def sweep_seconds(size, seed):
    """From the opening of the gate to the last end, of one copy of the workload for each host."""
    jobs = [
        (simjob(tag, job.mem_mib, job.util, job.duration_s, job.warmup_s), job.declared_mib)
        for tag, job in enumerate(jobs_of("sweep", seed, JOB_S) * size)
    ]
    with lab(size) as (boxes, _):
        with gate(boxes):
            submit(boxes[0], "any", jobs)
            opened_at = time.time() + GATE_S
        while glance(boxes[0]).counts:
            time.sleep(1)
        until(lambda: len(events(boxes, "end")) == len(jobs), "every job to have ended well")
        return max(line["t"] for line in events(boxes, "end")) - opened_at


def sweep():
    for seed in SEEDS:
        alone = report(f"seed {seed}: 48 jobs on one host", sweep_seconds(1, seed), "s")
        report(f"seed {seed}: 144 jobs on three hosts", sweep_seconds(3, seed), "s", alone)


def counters(boxes, redis):
    daemons_s = sum(sum(process.cpu_times()[:2]) for box in boxes for process in box.processes("daemon"))
    figures = {("a daemon's CPU", "%"): 100 * daemons_s / len(boxes)}
    if redis:
        info = redis.info()
        figures["shared Redis, CPU", "%"] = 100 * (info["used_cpu_sys"] + info["used_cpu_user"])
        figures["shared Redis, commands", "a second"] = info["total_commands_processed"]
        figures["shared Redis, sent", "KiB/s"] = info["total_net_output_bytes"] / 1024
    return time.monotonic(), figures


def report_load(label, boxes, redis, seconds):
    began, before = counters(boxes, redis)
    time.sleep(seconds)
    ended, after = counters(boxes, redis)
    for (what, unit), value in after.items():
        report(f"{label}: {what}", (value - before[what, unit]) / (ended - began), unit)


def hand_overs_ms(boxes, since):
    """From a job's end to the next start on its card."""
    gaps = []
    for box in boxes:
        freed_at = {}
        for line in box.ledger():
            (card,) = line["gpus"]
            if line["event"] == "end" and line["t"] > since:
                freed_at[card] = line["t"]
            elif line["event"] == "start" and card in freed_at:
                gaps.append(1000 * (line["t"] - freed_at.pop(card)))
    return gaps


def keep_busy(label, boxes, redis, host):
    """Each job takes a whole card, and more always wait."""
    chance, mean_s = random.Random(1), len(CARDS) * len(boxes) / ENDINGS_A_SECOND
    each = 3 * len(CARDS) + 2 * ENDINGS_A_SECOND * (SETTLE_S + BUSY_S) // len(boxes)
    with gate(boxes):
        for box in boxes:
            submit(box, host, [(simjob(0, seconds=mean_s * chance.uniform(0.1, 1.9)), None) for _ in range(each)])
    time.sleep(SETTLE_S)
    since = time.time()
    report_load(label, boxes, redis, BUSY_S)
    gaps = hand_overs_ms(boxes, since)
    report(f"{label}: hand-over, median of {len(gaps)}", statistics.median(gaps), "ms")
    report(f"{label}: hand-over, 90th percentile", statistics.quantiles(gaps, n=10)[-1], "ms")
    with users_client(boxes[0]) as client:
        client.call(Cancel(all_mine=True), Message)
    until(lambda: not glance(boxes[0]).counts, "the lab to empty")


def scale(size):
    with lab(size) as (boxes, redis):
        time.sleep(SETTLE_S)
        report_load(f"{size} hosts, idle", boxes, redis, IDLE_S)
        for host in ("here", "any") if redis else ("here",):
            keep_busy(f"{size} hosts, --host {host}", boxes, redis, host)
        if redis:
            report(f"{size} hosts: shared Redis, peak memory", redis.info()["used_memory_peak"] / 2**20, "MiB")


def main(parts):
    if not can_make_networks():
        sys.exit("Network namespaces take root and iproute2: run this with sudo.")
    if not all(part == "sweep" or (part.isdecimal() and int(part)) for part in parts):
        sys.exit(__doc__)
    for part in parts:
        sweep() if part == "sweep" else scale(int(part))


if __name__ == "__main__":
    main(sys.argv[1:] or ["sweep", "1", "3", "8", "16"])
