"""What is done to one queue. A trial prepares, calls `at_the_line`, and returns times for scoring.py to read."""

import fcntl
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.race.machine import until
from benchmarks.race.queues import CLIENTS, Queue, Request
from benchmarks.race.workloads import OUTSIDER_MIB, arrival_times, jobs_of, simjob

SETTLE_S = 1.5  # longer than any queue's poll
RETRY_S = 3  # for a queue to restart a job that died
LONE_SUBMITS = 8
HAND_OVERS, HAND_OVER_JOB_S = 20, 0.1
NO_OPS = 200
PATIENCE_S = 4
LONG_FACTOR, SHORT_MIB = 8, 6000


@contextmanager
def gate(queue: Queue):
    """Holds every GPU, so that the time it takes to fill the queue is not counted."""
    folder, cards = queue.machine.folder, queue.machine.cards
    script = folder / "gate"
    script.write_text(f"#!/bin/sh\ntouch {folder}/held.$$\nexec flock --shared {folder}/gate.lock true\n")
    script.chmod(0o755)
    holders = 1 if queue.has_multi_gpu_jobs else cards
    with Path("gate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(holders):
            queue.submit(Request([str(script)], gpus=cards // holders, uses_gpu=False))
        until(lambda: len(list(folder.glob("held.*"))) == holders, "the gate job to start")
        yield


def workload(queue: Queue, at_the_line, name: str, seed: int, seconds: float) -> dict:
    machine, jobs = queue.machine, jobs_of(name, seed, seconds)
    requests = [
        Request(
            simjob(tag, job.mem_mib, job.util, job.duration_s, job.warmup_s, job.late_mib),
            job.declared_mib if queue.mode == "declared" else None,
        )
        for tag, job in enumerate(jobs)
    ]
    with gate(queue):
        if name == "squatter":
            machine.spawn("env", "CUDA_VISIBLE_DEVICES=0", *simjob("outsider", OUTSIDER_MIB, seconds=86400))
        queue.fill(requests)
        at_the_line()
        time.sleep(SETTLE_S)
        opened_at = time.time()
    stalled_s = 15 + 5 * max(job.duration_s for job in jobs)
    while True:
        time.sleep(1)
        events = [event for event in machine.ledger() if event["tag"] != "outsider"]
        latest = {event["tag"]: event["event"] for event in events}
        all_over = len(latest) == len(jobs) and "start" not in latest.values()
        if time.time() - (events[-1]["t"] if events else opened_at) > (RETRY_S if all_over else stalled_s):
            return {"jobs": len(jobs), "opened_at": opened_at, "ledger": events}


def arrivals(queue: Queue, at_the_line, seed: int, seconds: float) -> dict:
    """Short jobs arrive while every card has a long one."""
    machine, long_s = queue.machine, LONG_FACTOR * seconds
    at_the_line()
    for card in range(machine.cards):
        queue.submit(Request([sys.executable, str(CLIENTS / "long_job.py"), f"long{card}", str(long_s)]))
    until(lambda: len(machine.ledger()) == machine.cards, "the long jobs to start")
    opened_at, submits = time.time(), {}
    for number, at in enumerate(arrival_times(seed, long_s)):
        time.sleep(max(0, opened_at + at - time.time()))
        submits[f"short{number}"] = time.time()
        queue.submit(Request(simjob(f"short{number}", SHORT_MIB, 50, seconds / 4), short=True))
    jobs = machine.cards + len(submits)
    while sum(event["event"] in ("end", "oom") for event in machine.ledger()) < jobs:
        if time.time() > opened_at + 3 * long_s:
            break
        time.sleep(1)
    return {"jobs": jobs, "opened_at": opened_at, "submits": submits, "ledger": machine.ledger()}


def lone_submits(queue: Queue, at_the_line) -> dict:
    """One job at a time into an idle queue."""
    at_the_line()
    submits = {}
    for number in range(LONE_SUBMITS):
        # Uneven, so that submits do not fall in step with a queue's poll.
        time.sleep(0.2 + number % 4 * 0.07)
        began = time.time()
        queue.submit(Request(simjob(number), uses_gpu=False))
        submits[number] = (began, time.time())
        if not _wait_for_ends(number + 1):
            break
    return {"submits": submits, "ledger": queue.machine.ledger()}


def hand_overs(queue: Queue, at_the_line) -> dict:
    """On a machine with one GPU."""
    return _backlog(queue, at_the_line, HAND_OVERS + 1, HAND_OVER_JOB_S)


def no_ops(queue: Queue, at_the_line) -> dict:
    return _backlog(queue, at_the_line, NO_OPS, 0)


def _backlog(queue: Queue, at_the_line, count: int, seconds: float) -> dict:
    with gate(queue):
        queue.fill([Request(simjob(number, seconds=seconds), uses_gpu=False) for number in range(count)])
        at_the_line()
        time.sleep(SETTLE_S)
    _wait_for_ends(count)
    return {"jobs": count, "stopped_at": time.time(), "ledger": queue.machine.ledger()}


def _wait_for_ends(count: int) -> bool:
    """A slow queue is judged on what it did in `PATIENCE_S`."""
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if Path("ledger.jsonl").read_text().count('"end"') >= count:
            return True
    return False


TRIALS = {trial.__name__: trial for trial in (workload, arrivals, lone_submits, hand_overs, no_ops)}
