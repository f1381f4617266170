"""A long queue is loaded and kept in packed form, which must change nothing but its cost."""

import json
import time
import tracemalloc
from types import SimpleNamespace
from typing import get_args

import pytest

from gpuq.daemon import scheduler_inputs
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.scheduler_inputs import as_waiting
from gpuq.models.base import Record
from gpuq.models.job import Job, Result
from gpuq.models.packed import PackedJob, PackedJobs, unpacked
from gpuq.models.request import Account, Batch, Command, Resources, Watched
from gpuq.models.states import State
from gpuq.store.alike import AlikeDecoder
from gpuq.store.records import Changes, Saved, SavedState

COMMAND = Command(argv=("python", "train.py"), folder="/work", umask=0, log_folder="/logs", limits={7: (1024, 4096)})
MARKS = ("priority", "id", "account", "argv", "folder", "submitted_at", "queued_at", "front")
LIKE_JSON = "".join(f',"{mark}":1{{"{mark}":' for mark in MARKS)
KINDS = [
    {},
    {"state": State.HELD},
    {"priority": 3},
    {"after": (1, 500)},
    {"singleton": True, "name": "one at a time"},
    {"begin_at": time.time() + 86400},
    {"resources": Resources(mem_mib=1024)},
    {"account": Account(name="bob", uid=1001, gid=0, groups=(1,))},
    {"name": LIKE_JSON[:100], "variables": dict.fromkeys(MARKS, "1")},
    {"command": COMMAND.but(argv=(LIKE_JSON, "café"), batch=Batch(variables=dict.fromkeys(MARKS, "1")))},
    {"command": COMMAND.but(argv=("echo", "not UTF-8: \udcff"))},
    {"command": COMMAND.but(watched=(Watched(path="train.py", checksum=5),))},
    {"command": COMMAND.but(watched=(Watched(path="train.py"),))},
    {"command": COMMAND.but(argv=("python", "other.py"))},
    {"command": COMMAND.but(argv=("sh", "-c"), folder="/inline")},
    {"name": 'ends with \\",'},
]


def waiting_job(job_id, command=COMMAND, **fields):
    usual = {
        "name": f"run-{job_id}",
        "account": Account(name="ann", uid=1000, gid=0, groups=()),
        "resources": Resources(),
    }
    times = {"submitted_at": 1000.5 + job_id, "queued_at": 2000 + job_id}
    command = command.but(argv=(*command.argv, f"--seed={job_id}"))
    return Job(**usual | fields, **times, id=job_id, command=command, environment="0-digest-100")


def mixed_jobs():
    return [waiting_job(job_id, **KINDS[job_id % len(KINDS)]) for job_id in range(1, 4 * len(KINDS))]


def table_of(jobs):
    return JobTable(SimpleNamespace(changes=Changes()), Saved(SavedState(), jobs, [], [], [], []), lambda _: None)


def contents(table):
    return {
        "jobs": list(table.jobs.items()),
        "singles": {user: list(ids) for user, ids in table.singles.items()},
        "backlog": [table.backlog.get(job_id) for job_id in table.jobs],
        "lines": {user: sorted(table.backlog.lines(user)) for user in table.backlog.users()},
        "order": {user: table.backlog.sort_keys(user) for user in table.backlog.users()},
        "unmet": [table.dependencies.unmet(job_id) for job_id in table.jobs],
        "counts": (vars(table.counters), table.accounts, table.early),
    }


@pytest.mark.parametrize("defaults", [False, True])
def test_a_packed_load_gives_the_same_table_as_adding_each_job(defaults):
    jobs, added = mixed_jobs(), table_of([])
    for job in jobs:
        added.put(job)
    entries = list(map(AlikeDecoder().decode, (job.encode(defaults=defaults) for job in jobs)))
    assert list(map(unpacked, entries)) == jobs
    assert sum(isinstance(entry, PackedJob) for entry in entries) > len(jobs) / 2
    assert list(added.jobs.values()) == jobs
    loaded = table_of(entries)
    assert contents(loaded) == contents(added)
    assert all(loaded.backlog.get(job.id) in (None, as_waiting(job, None)) for job in jobs)


def test_jobs_that_were_never_looked_at_leave_the_backlog_after_their_group_is_renamed(monkeypatch):
    jobs = mixed_jobs()
    table = table_of(list(map(AlikeDecoder().decode, map(Job.encode, jobs))))
    monkeypatch.setattr(scheduler_inputs, "group_names", lambda _: ("renamed",))
    for job in reversed(jobs):
        table.withdraw(job.id, Result(state=State.CANCELLED))
    assert not (table.backlog or table.backlog.users() or table.jobs)


def test_the_defaults_that_stored_jobs_leave_out_stay_as_they_are():
    """To change one of these would change the meaning of what is stored."""

    def not_empty(kind):
        for name, field in kind.model_fields.items():
            if not field.is_required() and field.default_factory is None and field.default:
                yield f"{kind.__name__}.{name}", field.default
        for inner in records_in([field.annotation for field in kind.model_fields.values()]):
            yield from not_empty(inner)

    def records_in(types):
        for each in types:
            yield from [each] if isinstance(each, type) and issubclass(each, Record) else records_in(get_args(each))

    assert dict(not_empty(Job)) == {"Job.format": 1, "Job.state": State.QUEUED, "Resources.gpus": 1}


def test_records_with_their_fields_in_another_order_are_read_whole():
    jobs = mixed_jobs()
    texts = [json.dumps(json.loads(job.encode()), sort_keys=True, separators=(",", ":")).encode() for job in jobs]
    assert [unpacked(entry) for entry in map(AlikeDecoder().decode, texts)] == jobs


@pytest.mark.parametrize(("sound", "damaged"), [(b'"id":2', b'"id":null'), (b'"--seed=2"', b"2"), (b"1002.5", b"NaN")])
def test_a_damaged_record_is_refused_although_it_is_like_a_sound_one(sound, damaged):
    decoder = AlikeDecoder()
    decoder.decode(waiting_job(1).encode())
    with pytest.raises(ValueError, match="validation error"):
        decoder.decode(waiting_job(2).encode().replace(sound, damaged))


def test_a_job_that_is_like_the_last_takes_little_memory():
    jobs = PackedJobs()
    jobs.add(waiting_job(1))
    tracemalloc.start()
    try:
        for job_id in range(2, 1002):
            jobs.add(waiting_job(job_id))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held / 1000 < 1500
