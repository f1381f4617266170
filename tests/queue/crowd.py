"""Users for a chaos run, whose jobs pause, grow and are preempted, and who requeue, cancel and pause them at random."""

import os
import pwd
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from gpuq.client.connection import Client
from gpuq.errors import Refused, Unavailable
from gpuq.models.request import Resources
from gpuq.models.signals import EarlySignal
from gpuq.models.views import Status
from gpuq.protocol import Amendment, Cancel, Edit, Look, Message, Pause, Release, Requeue, Submitted
from tests.box import DEADLINE_S, GPUQ, simjob, until
from tests.pausing.jobs import training

# The jobs' own account of what ran. Every process of an attempt holds the lock.
WITNESS = """#!/bin/sh
mkdir launched-$GPUQ_JOB_ID-$GPUQ_ATTEMPT || touch twice-$GPUQ_JOB_ID
echo $GPUQ_JOB_PEAKS >> folders-$GPUQ_JOB_ID
exec 9> lock-$GPUQ_JOB_ID
flock -n 9 || touch twice-$GPUQ_JOB_ID
"$@" && touch finished-$GPUQ_JOB_ID
"""
MOST_OPEN_A_BOX = 12
SHORT_S = 600
# How an attempt may end, other than the last, with no blow to explain it.
HARMLESS = "requeued by|preempted: |reached its time limit|that gpuq estimated"
LOGGED = "paused for job", "paused by", "preempted: ", "requeued by", "time limit of", "gpuq estimated"


def connect(box, user):
    """The effective uid is shared by all threads."""
    try:
        if user:
            os.seteuid(pwd.getpwnam(user).pw_uid)
        return Client(box.home)
    finally:
        os.seteuid(os.getuid())


@dataclass
class Crowd:
    boxes: list
    users: tuple
    chance: object

    def __post_init__(self):
        self.work = self.boxes[0].work
        self.acknowledged, self.cancelled, self.paused_by_hand = [], set(), set()
        self.training, self.clients, self.trainers = [], [], 0

    def act(self, times):
        for _ in range(times):
            time.sleep(self.chance.uniform(0, 0.3))  # the pace of the users
            self._act()

    def _act(self):
        """One thing that somebody does. A blow may keep it from being done, or only from being answered."""
        box = self.chance.choice(self.boxes)
        with suppress(Refused, Unavailable):
            jobs = box.ask(Look(waiting=200, ended=0), Status).jobs
            running = [job for job in jobs if job.started_at and job.state == "running"]
            if len(jobs) < MOST_OPEN_A_BOX * len(self.boxes) and self.chance.random() < 0.6:
                self._submit(box, self.chance.choice(self.users))
            elif running:
                # A pause is the most awkward moment for anything else.
                weights = [4 if job.paused else 1 for job in running]
                self._change(box, self.chance.choices(running, weights)[0])

    def _submit(self, box, user):
        chance = self.chance
        kind = chance.choice(["trainer", "trainer", "short", "short", "preemptible", "growing", "attached"])
        mib, seconds = chance.choice([1000, 3000, 5000, 7000]), chance.uniform(0.1, 1.5)
        argv, fields = simjob(mib, seconds), {"retries": 5}
        asked = {"mem_mib": mib, "host": chance.choice(["any", None]) if self.boxes[1:] else None}
        if kind == "trainer":
            self.trainers += 1
            kind = f"trainer{self.trainers}"  # a program of its own, or earlier runs would make it look short
            self.training.append(kind)
            argv = training(kind, chance.choice(["plain", "checkpoint", "greedy"]), mib)
            asked = chance.choice([{}, {"mem_mib": mib + 2000}, {"mem_mib": mib + 2000}, {"auto_mem": True}])
            asked |= chance.choice([{}, {}, {}, {"preemptible": True}, {"time_s": 4}])
            fields |= {"signal": chance.choice([None, EarlySignal(number=15)])}
            fields |= {"continuations": 1000} if "time_s" in asked else {}
        elif kind == "short":
            asked |= {"time_s": SHORT_S, "mem_mib": chance.choice([mib, mib, None])}
        elif kind == "preemptible":
            argv, asked["preemptible"] = simjob(mib, 3 * seconds), True
        elif kind == "growing":
            # A new program now and then, since one that is known to grow gets its full size at once.
            kind += str(len(self.acknowledged) // 10)
            late_mib = chance.choice([1500, 1500, 3000, 6000])
            argv = simjob(1500, 2 * seconds, late_mib=late_mib, **chance.choice([{}, {}, {"doubling": True}]))
            asked |= {"mem_mib": None, "auto_mem": True}
        program = self.work / f"{kind}.sh"
        if not program.exists():
            program.write_text(WITNESS)
            program.chmod(0o755)
        if kind == "attached":
            command = GPUQ, "run", "--time", "10m", "--mem", f"{mib}M", program, *argv
            self.clients += [box.popen(*command, user=user)] if not self.boxes[1:] else []
            return
        request = box.request([str(program), *argv], resources=Resources(**asked), **fields)
        request = request.but(command=request.command.but(log_folder=str(self.work / f"logs-{user}")))
        with connect(box, user) as client:
            self.acknowledged.append(client.call(request, Submitted).id)

    def _change(self, box, job):
        box.show(job.id)
        if job.resources.time_s and job.resources.time_s < SHORT_S and self.chance.random() < 0.3:
            box.ask(Edit(id=job.id, amendment=Amendment(time_s=self.chance.choice([2, 4, 8]))), Message)
        if self.clients and self.chance.random() < 0.03:
            self.clients[-1].kill()
        kind = self.chance.choice([Requeue, Cancel, Pause, Release, Release, None, None])
        if not kind or len(self.training) > 5 * len(self.boxes):
            self._end_training(self.training[:1])
        if kind is Cancel:
            self.cancelled.add(job.id)
        elif kind is Pause:
            self.paused_by_hand.add(job.id)
        if kind:
            box.ask(kind(ids=(job.id,)), Message)

    def _end_training(self, names):
        for name in names:
            (self.work / f"{name}.done").touch()
            self.training.remove(name)

    def leave(self):
        """Undoes the pauses by hand. Every other pause must end by itself, or the queue never empties."""
        self._end_training(list(self.training))

        def all_gone():
            jobs = [job for box in self.boxes for job in box.status().jobs if not job.ended_at]
            for job in jobs:
                if job.state == "held" or job.id in self.paused_by_hand:
                    with suppress(Refused, Unavailable):
                        self.boxes[0].ask(Release(ids=(job.id,)), Message)
            left[:] = [(job.id, job.state, job.message) for job in jobs]
            return not any(box.status().counts for box in self.boxes)

        left = []
        until(all_gone, left, 5 * DEADLINE_S)

    def check(self, struck):
        """`struck` says whether a blow explains why that attempt of that job failed."""
        assert not list(self.work.glob("twice-*"))
        for client in self.clients:
            assert "Traceback" not in (errors := client.communicate()[1]), errors
        for job in self.acknowledged:
            view = self.boxes[0].show(job)
            endings = [ending for ending in view.earlier if "no longer listed" not in ending]
            for attempt, ending in zip(view.attempts, endings, strict=False):
                assert re.search(HARMLESS, ending) or struck(view, attempt), repr(view)
            succeeded = view.state == "succeeded" and (self.work / f"finished-{job}").exists()
            assert succeeded or (job in self.cancelled and view.state == "cancelled"), repr(view)
        until(lambda: not self._left_behind(), self._left_behind())

    def events(self):
        """How often each thing happened that the run is meant to disturb."""
        logs = "".join(file.read_text() for file in self.work.glob("logs-*/*.log"))
        return {words: logs.count(words) for words in LOGGED}

    def _left_behind(self):
        folders = [folder for file in self.work.glob("folders-*") for folder in file.read_text().split()]
        homes = [box.home for box in self.boxes]
        files = [
            file for home in homes for each in (home.attempts, home.pauses, home.allowances) for file in each.glob("*")
        ]
        return [*filter(os.path.exists, folders), *files]
