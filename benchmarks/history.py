"""Fills a box's queue and history, faster than running that many jobs would."""

import os
import random
import time

from gpuq.client.connection import Client
from gpuq.protocol import Submitted
from gpuq.records.job import Job
from gpuq.store.attempt_queue import connect
from gpuq.store.records import CHUNK, Changes, Store
from gpuq.store.server import RedisServer

FIRST_UID = 61000
YEAR_S = 360 * 86400


def fill_history(box, ended):
    """Runs one real job, and stores copies of its record spread over a year. Leaves the daemon stopped."""
    argv = ["simjob", "--mib", "2000", "--seconds", "0.5", "--tag", "experiments/resnet50/lr-0.1-seed-1"]
    model_id = box.ended(box.start().queue(argv, 4096)).id
    box.gpuq("daemon", "stop")
    connection = connect(box.home)
    server, store = RedisServer(box.home, connection), Store(connection)
    server.ensure()
    bookmarks, (model,) = store.load().bookmarks, store.jobs([model_id])
    chance, now = random.Random(1), time.time()
    for start in range(0, ended, CHUNK):
        numbers = range(start, min(start + CHUNK, ended))
        jobs = [_copy(model, model_id + 1 + n, now - YEAR_S * (1 - n / ended), chance) for n in numbers]
        changes = Changes(jobs={job.id: (None, job) for job in jobs}, bookmarks=bookmarks.but(last_id=jobs[-1].id))
        store.commit(changes)
    server.stop()


def _copy(model: Job, job_id: int, ended_at: float, chance: random.Random) -> Job:
    started_at, uid = ended_at - chance.expovariate(1 / 1200), FIRST_UID + chance.randrange(12)
    job = model.with_attempt(model.attempt.but(started_at=started_at, ended_at=ended_at, gpus=(chance.randrange(4),)))
    account = model.account.but(name=str(uid), uid=uid)
    return job.but(id=job_id, account=account, submitted_at=started_at - 60, ended_at=ended_at)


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
