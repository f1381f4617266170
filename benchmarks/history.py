"""Fills a box's queue and history, faster than submitting and running that many jobs would, and times searches.

Usage: python -m benchmarks.history [ENDED [WAITING]]    by default, 100,000 of each
"""

import asyncio
import compileall
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from gpuq.client.connection import Client
from gpuq.daemon.accounting import Accounting
from gpuq.daemon.configuration import Configuration
from gpuq.models.found import Found
from gpuq.models.job import Job
from gpuq.models.request import Account
from gpuq.models.search import Criteria
from gpuq.models.states import State
from gpuq.protocol import Search, Submitted
from gpuq.store.attempt_queue import connect
from gpuq.store.records import CHUNK, Store
from gpuq.store.server import RedisServer
from tests.box import GPUQ, ROOT, Box, simjob
from tests.views.past import PlainJournal

FIRST_UID, USERS = 61000, 20
YEAR_S = 360 * 86400


def fill_store(box, ended, waiting=0):
    """Stores copies of a real job: ended ones spread over a year, and waiting ones behind jobs that fill the cards.

    Leaves the daemon stopped, and returns the id of a real job that has ended.
    """
    argv = [*simjob(2000, seconds=0.5), "--tag", "experiments/resnet50/lr-0.1-seed-1"]
    box.start()
    _, model_id = [box.ended(box.queue(argv, 4096)).id for _ in range(2)]
    for job in [box.queue(simjob(7000, seconds=86400), 8192) for _ in box.status().gpus if waiting]:
        box.on_gpu(job)
    box.gpuq("daemon", "stop")
    connection = connect(box.home)
    server, journal = RedisServer(box.home, connection), PlainJournal(Store(connection, box.home.search_index))
    server.ensure()
    connection.delete("gpuq:accounts", *connection.keys("gpuq:totals:*"))  # of the real jobs, which came last
    saved_state, (model,) = journal.store.load().saved_state, journal.store.jobs([model_id])
    accounting = Accounting(journal, Configuration(box.home.config))
    uids = range(FIRST_UID, FIRST_UID + USERS)
    accounts = [model.account.but(name=str(uid), uid=uid) for uid in uids] if box.lab else [model.account]
    copies = chain(_ended(model, accounts, ended), _waiting(model, accounts, waiting))
    jobs = (job.but(id=job_id) for job_id, job in enumerate(copies, saved_state.last_id + 1))
    while chunk := list(islice(jobs, CHUNK)):
        for job in (job for job in chunk if job.ended_at):
            accounting.copy_totals([], job.ended_at)
            accounting.note_attempt(job)
        journal.changes.jobs = {job.id: (None, job) for job in chunk}
        journal.changes.saved_state = saved_state.but(last_id=chunk[-1].id)
        journal.commit()
        # As the daemon does each minute. Redis's file would otherwise hold a year of copies of the totals.
        asyncio.run(accounting.forget_old(0))
    journal.store.index.close()
    server.stop()
    return model_id


def _ended(model: Job, accounts: list[Account], number: int) -> Iterator[Job]:
    chance, now = random.Random(1), time.time()
    for place in range(number):
        ended_at = now - YEAR_S * (1 - place / number)
        started_at = ended_at - chance.expovariate(1 / 1200)
        attempt = model.attempt.but(started_at=started_at, ended_at=ended_at, gpus=(chance.randrange(4),))
        times = dict.fromkeys(("submitted_at", "queued_at"), started_at - 60)
        yield model.with_attempt(attempt).but(account=chance.choice(accounts), ended_at=ended_at, **times)


def _waiting(model: Job, accounts: list[Account], number: int) -> Iterator[Job]:
    """Each has a name and arguments of its own, and asks for one of seven sizes."""
    chance, now = random.Random(2), time.time()
    for place in range(number):
        yield model.but(
            name=f"run-{place}",
            account=chance.choice(accounts),
            resources=model.resources.but(mem_mib=1024 * chance.randint(4, 10)),
            command=model.command.but(argv=(*model.command.argv[:-1], f"experiments/resnet50/seed-{place}")),
            **dict.fromkeys(("submitted_at", "queued_at"), now - 86400 * (1 - place / number)),
            state=State.QUEUED,
            attempts=(),
            result=None,
            ended_at=None,
        )


def fill_queue(box, argv, jobs, users=1, **fields):
    """Separate jobs, taking turns among users. More than one user takes a lab box. Returns the ids."""
    request, clients = box.request(argv, **fields), []
    for uid in range(FIRST_UID, FIRST_UID + users):
        try:
            if users > 1:
                os.seteuid(uid)
            client = Client(box.home)
        finally:
            os.seteuid(os.getuid())
        clients.append((client, request.but(command=request.command.but(log_folder=str(box.work / f"logs-{uid}")))))
    ids = [client.call(own, Submitted).id for client, own in (clients[place % users] for place in range(jobs))]
    for client, _ in clients:
        client.socket.close()
    return ids


def _median_ms(*calls, rounds=9):
    """They take turns, so that a change in the machine's speed touches them alike."""
    took = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, took, strict=True):
            began = time.perf_counter()
            call()
            times.append(1000 * (time.perf_counter() - began))
    return [statistics.median(times) for times in took]


def _time_requests(box, total):
    user, day_ago = box.show(1).user, time.time() - 86400
    for name, request in {
        "everything": Search(),
        "the middle page": Search(offset=total // 2),
        "a name": Search(criteria=Criteria(names=("run-7",))),
        "a wildcard": Search(criteria=Criteria(names=("*-77*",))),
        "a user and a state": Search(criteria=Criteria(users=(user,), states=(State.SUCCEEDED,))),
        "a day": Search(criteria=Criteria(since=day_ago - 86400, until=day_ago)),
        "a folder, with no match": Search(criteria=Criteria(folder="/nowhere")),
    }.items():
        (took_ms,) = _median_ms(partial(box.ask, request, Found))
        print(f"| A page of 50: {name} | {took_ms:.0f} ms | |", flush=True)


def _time_commands(box, total):
    def run(*argv):
        streams = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(list(map(str, argv)), env=box.environment, check=True, **streams)

    for arguments, floor, rounds in [
        ("", "rows --number 30", 9),
        ("--name sim* --state succeeded --since 30d", "rows --number 30", 9),
        ("--json", "json --number 30", 9),
        ("--csv", "rows --number 30", 9),
        ("--all --json", f"json --number {total}", 1),
    ]:
        least = partial(run, sys.executable, ROOT / "benchmarks/breadth/floors.py", *floor.split())
        took_ms, floor_ms = _median_ms(partial(run, GPUQ, "history", *arguments.split()), least, rounds=rounds)
        print(f"| `gpuq history {arguments}` | {took_ms:,.0f} ms | {took_ms / floor_ms:.2f}x |", flush=True)


def main(ended=100_000, waiting=100_000):
    compileall.compile_dir(ROOT / "gpuq", quiet=1)  # as in an installed copy
    box = Box(history={"keep_jobs": 2 * ended + 10})
    try:
        fill_store(box, ended, waiting)
        box.start()
        print(f"| {ended:,} ended, {waiting:,} waiting | Time | Against its floor |\n|---|---|---|")
        _time_requests(box, ended + waiting)
        _time_commands(box, ended + waiting)
        box.gpuq("daemon", "stop")
        box.home.search_index.unlink()
        box.start()
        (took_ms,) = _median_ms(partial(box.gpuq, "history"), rounds=1)
        print(f"| The first search of a history with no index | {took_ms:,.0f} ms | |")
    finally:
        box.close()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
