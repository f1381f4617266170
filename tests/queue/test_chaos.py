"""Jobs from several users, through seeded kills and stalls, judged by the simulator's ledger."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from gpuq.errors import Unavailable
from gpuq.protocol import Submitted
from tests.box import CAPACITY_MIB, alive, simjob, until
from tests.queue.crowd import Crowd, connect

PARTS = ("daemon", "sampler", "redis", "worker", "worker", "template")


class Chaos:
    def __init__(self, box, seed):
        self.box, self.seed = box, seed
        self.users = ("daemon", "bin", "nobody") if box.lab else (None,)
        self.acknowledged = {}  # id -> tag, exit code
        self.bereaved = set()  # ids whose own worker was killed
        self.identity = threading.Lock()  # the effective uid is shared by all threads

    def connect(self, user):
        with self.identity:
            return connect(self.box, user)

    def submit(self, jobs, blows_struck):
        chance, tag = random.Random(self.seed), 0
        while len(self.acknowledged) < jobs:
            until(lambda: blows_struck() >= len(self.acknowledged) / jobs - 0.05, "the next blow")
            tag, user = tag + 1, chance.choice(self.users)
            mib, code = chance.choice([1000, 3000, 5000, 9000]), chance.choice([0, 0, 0, 3, 77])
            argv = simjob(mib, chance.uniform(0.05, 0.6), warmup=chance.choice([0, 0.2]), tag=tag, exit=code)
            with self.identity:
                request = self.box.request(argv, mib, gpus=chance.choice([1, 1, 1, 1, 2]))
            folder = self.box.work / f"logs-{user}"
            request = request.but(command=request.command.but(log_folder=str(folder)))
            try:
                with self.connect(user) as client:
                    self.acknowledged[client.call(request, Submitted).id] = str(tag), code
            except Unavailable:
                time.sleep(0.05)

    def jobs_of(self, worker_pid):
        claims = [name for name in os.listdir(self.box.home.attempts) if name.split(".")[2:3] == [str(worker_pid)]]
        return {int(name.partition("-")[0]) for name in claims}

    def strike(self, chance):
        part, stall_s = chance.choice(PARTS), chance.choice([0, 0, 0, 0.1, 0.5, 4 * chance.random()])
        with self.identity, suppress(psutil.NoSuchProcess, IndexError):
            victim = chance.choice(self.box.processes(part))
            victim.suspend()
            if stall_s:
                timer = threading.Timer(stall_s, _resume, [victim])
                timer.start()
                return timer
            if self.jobs_of(victim.ppid()):  # a job's process, which looks like its worker until it runs the command
                victim.resume()
                return None
            self.bereaved |= self.jobs_of(victim.pid)
            victim.send_signal(signal.SIGKILL)
            if part == "daemon":
                until(lambda: not alive(victim.pid), "the daemon to die")
                self.box.start()
        return None


def _resume(process):
    with suppress(psutil.NoSuchProcess):
        process.resume()


@contextmanager
def trouble(box, chance):
    """A fault of the driver, or an outsider who takes room that is promised."""
    gpu = chance.randrange(3)
    if fault := chance.choice([f"lost-{gpu}", f"lost-{gpu}", "hang", "mismatch", "no-process-memory", None, None]):
        box.fault(fault)
        yield
        box.fault(fault, on=False)
    else:
        with box.popen(*simjob(4000), env={"CUDA_VISIBLE_DEVICES": str(gpu)}) as outsider:
            try:
                yield
            finally:
                outsider.kill()


def most_held_mib(ledger):
    held, most = Counter(), 0
    for line in sorted(ledger, key=lambda line: line["t"]):
        for gpu in line["gpus"]:
            held[gpu] += line["mib"] if line["event"] == "start" else -line["mib"]
            most = max(most, held[gpu])
    return most


@pytest.mark.parametrize(
    ("jobs", "blows"),
    [
        pytest.param(120, 30, marks=pytest.mark.extended),
        pytest.param(1000, 200, marks=[pytest.mark.slow, pytest.mark.timeout(3600)]),
    ],
)
def test_no_job_is_lost_repeated_or_overbooked(make_box, jobs, blows):
    seed = int(os.environ.get("CHAOS_SEED", "1"))
    box = make_box(lab=os.geteuid() == 0).start()
    chaos, chance, stalls = Chaos(box, seed), random.Random(-seed), []
    with ThreadPoolExecutor(1) as pool:
        submitting = pool.submit(chaos.submit, jobs, lambda: len(stalls) / blows)
        for _ in range(blows):
            time.sleep(chance.uniform(0.05, 0.6))  # the pace of the blows
            stalls.append(chaos.strike(chance))
        submitting.result()
    for timer in filter(None, stalls):
        timer.join()
    until(lambda: not box.status().counts, "the queue to empty", 60 + jobs / 2)

    ledger = box.ledger()
    starts = Counter(line["tag"] for line in ledger if line["event"] == "start")
    ids = {tag: job for job, (tag, _) in chaos.acknowledged.items()}
    assert max(starts.values()) == 1, [box.show(ids[tag]).earlier for tag in ids if starts[tag] > 1]
    assert not [line for line in ledger if line["event"] == "oom"] and most_held_mib(ledger) <= CAPACITY_MIB
    lost = 0
    for job, (tag, code) in chaos.acknowledged.items():
        view = box.show(job)
        lost += view.reason == "lost"
        assert starts[tag] == 1, view
        assert view.exit_code == code or (job in chaos.bereaved and view.reason == "lost"), view
    print(f"{len(chaos.acknowledged)} jobs through {blows} blows; {lost} lost their exit code with their worker")


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_no_job_is_lost_or_left_paused_while_room_is_lent_and_taken_back(make_box):
    seed, blows = int(os.environ.get("CHAOS_SEED", "1")), 150
    box = make_box([11264] * 3, lab=os.geteuid() == 0).start()
    chaos, chance, stalls, outages = Chaos(box, seed), random.Random(seed), [], []
    crowd = Crowd([box], chaos.users, chance)
    for _ in range(blows):
        crowd.act(chance.randint(2, 10))
        stalls.append(chaos.strike(chance))
        if chance.random() < 0.1:
            began = time.time()
            with trouble(box, chance):
                crowd.act(chance.randint(1, 12))
            outages.append((began, time.time()))
        elif chance.random() < 0.05:
            box.gpuq("daemon", "restart")
    for timer in filter(None, stalls):
        timer.join()

    def struck(view, attempt):
        # Its trouble can be over before the daemon has looked, and a GPU that goes renumbers the others.
        in_outage = any(attempt.started_at < ended and attempt.ended_at > began for began, ended in outages)
        return in_outage or view.id in chaos.bereaved

    crowd.leave()
    crowd.check(struck)
    print(f"{len(crowd.acknowledged)} jobs through {blows} blows: {crowd.events()}")
    assert all(crowd.events().values())
