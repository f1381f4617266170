"""Fills a box's queue and history, faster than submitting and running that many jobs would."""

import asyncio
import os
import random
import time
from collections.abc import Iterator
from itertools import chain, islice

from gpuq.client.connection import Client
from gpuq.daemon.accounting import Accounting
from gpuq.daemon.configuration import Configuration
from gpuq.models.job import Job
from gpuq.models.request import Account
from gpuq.models.states import State
from gpuq.protocol import Submitted
from gpuq.store.attempt_queue import connect
from gpuq.store.records import CHUNK, Store
from gpuq.store.server import RedisServer
from tests.box import simjob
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
    asyncio.run(accounting.forget_old(0))
    journal.commit()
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
