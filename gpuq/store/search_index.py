"""An SQLite index of the records in Redis, by which jobs are searched.

It holds nothing that Redis lacks. Each change comes with Redis's stamp from before and after it, so an index that has
missed one, or is damaged or absent, is noticed and built again. All work is done in one thread, in the order of the
commits, and SQLite releases the GIL while it searches.
"""

import heapq
import json
import logging
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, cycle, islice, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from redis import RedisError

from gpuq.errors import Unavailable
from gpuq.models.job import ANY_HOST, UNPOSTED, Job, Stub, job_or_stub
from gpuq.models.request import PLACEHOLDER, Grid
from gpuq.models.search import Criteria, as_glob, name_matcher
from gpuq.models.sweep import Sweep

# Part of the stamp, so that a change of the tables builds them again.
_LAYOUT = 1
_COLUMNS = "id INTEGER PRIMARY KEY, uid, user, name, state, reason, submitted_at, ended_at, sweep, folder"
_SCHEMA = f"""
PRAGMA locking_mode = EXCLUSIVE;  -- needs no shared memory, which NFS lacks
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -512;
PRAGMA wal_autocheckpoint = 256;
PRAGMA journal_size_limit = 1048576;
PRAGMA temp_store = MEMORY;
CREATE TABLE IF NOT EXISTS stamp (id INTEGER PRIMARY KEY, stamp);
CREATE TABLE IF NOT EXISTS jobs ({_COLUMNS});
CREATE TABLE IF NOT EXISTS sweeps ({_COLUMNS});
-- One row for all of a sweep's members that have no record, with the ranges of their ids.
CREATE TABLE IF NOT EXISTS unmade ({_COLUMNS}, ranges, name_varies);
CREATE INDEX IF NOT EXISTS by_name ON jobs (name);
CREATE INDEX IF NOT EXISTS by_sweep ON jobs (sweep) WHERE sweep IS NOT NULL;
"""
_TABLES = ("jobs", "sweeps", "unmade")

log = logging.getLogger(__name__)


class Records(Protocol):
    """What the index reads from the store."""

    def every_job(self) -> Iterator[Job]: ...
    def every_sweep(self) -> Iterator[Sweep]: ...
    def sweep_around(self, any_id: int) -> tuple[Sweep, Grid] | None: ...


class Query(NamedTuple):
    criteria: Criteria
    uid: int | None  # only this user's jobs
    before: int | None
    offset: int
    limit: int


class Hits(NamedTuple):
    ids: list[int]
    total: int | None


class SearchIndex:
    def __init__(self, path: Path, records: Records) -> None:
        self._path, self._records = path, records
        self._thread = ThreadPoolExecutor(1)
        self._database: sqlite3.Connection | None = None
        self._indexed: str | None = None  # the stamp of what the file holds
        self._stored = ""  # the latest stamp of Redis

    def open(self, stamp: str) -> None:
        self._thread.submit(self._open, stamp)

    def update(
        self, before: str, after: str, jobs: Collection[Job], sweeps: Collection[Sweep], removed: Collection[int] = ()
    ) -> None:
        """Follows a change that has taken Redis from one stamp to the other."""
        self._thread.submit(self._update, before, after, jobs, sweeps, removed)

    def refresh(self) -> Future[None]:
        """Builds the index again if it is behind, so that no search has to wait for that."""
        return self._thread.submit(self._guarded, lambda _: None)

    def search(self, query: Query) -> Future[Hits]:
        return self._thread.submit(self._guarded, lambda database: self._search(database, query))

    def close(self) -> None:
        self._thread.submit(self._disconnect)
        self._thread.shutdown()

    def _open(self, stamp: str) -> None:
        self._stored = stamp
        with suppress(sqlite3.Error):
            if self._connect().execute("SELECT 1 FROM stamp WHERE stamp = ?", [f"{_LAYOUT} {stamp}"]).fetchone():
                self._indexed = stamp

    def _connect(self) -> sqlite3.Connection:
        self._database = sqlite3.connect(self._path)
        self._database.executescript(_SCHEMA)
        return self._database

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()

    def _update(
        self, before: str, after: str, jobs: Iterable[Job], sweeps: Iterable[Sweep], removed: Collection[int]
    ) -> None:
        self._stored = after
        if self._database and self._indexed == before:
            self._indexed = None
            with suppress(sqlite3.Error):  # the next search reports what still fails
                self._write(self._database, jobs, sweeps, removed)

    def _write(
        self, database: sqlite3.Connection, jobs: Iterable[Job], sweeps: Iterable[Sweep], removed: Collection[int] = ()
    ) -> None:
        with database:
            for job in jobs:
                if _is_listed_here(job):
                    _put(database, "jobs", _row(job))
                else:
                    database.execute("DELETE FROM jobs WHERE id = ?", [job.id])
            for sweep in sweeps:
                _put_sweep(database, sweep)
            for table in _TABLES if removed else ():
                database.executemany(f"DELETE FROM {table} WHERE id = ?", zip(removed))
            _put(database, "stamp", (0, f"{_LAYOUT} {self._stored}"))
        self._indexed = self._stored

    def _build(self) -> sqlite3.Connection:
        """Redis may change meanwhile. Those changes are queued behind this, and are written over what it read."""
        self._indexed = None
        self._disconnect()
        for suffix in ("", "-wal"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        database = self._connect()
        self._write(database, self._records.every_job(), self._records.every_sweep())
        return database

    def _guarded[Result](self, task: Callable[[sqlite3.Connection], Result]) -> Result:
        try:
            if self._database and self._indexed == self._stored:
                try:
                    return task(self._database)
                except sqlite3.DatabaseError as error:
                    log.warning("The search index cannot be read, and is built again: %s", error)
            return task(self._build())
        except (sqlite3.Error, OSError) as error:
            raise Unavailable(f"Jobs cannot be searched, as their index cannot be written ({error}).") from None
        except RedisError:
            raise Unavailable("Jobs cannot be searched while Redis does not answer: try again soon.") from None

    def _search(self, database: sqlite3.Connection, query: Query) -> Hits:
        where, values = _conditions(query)
        select, sweeps = f"SELECT id FROM jobs WHERE {where}", f"SELECT id FROM sweeps WHERE {where}"
        whole = set()
        if query.criteria.whole_sweeps:
            select += f" AND (sweep IS NULL OR sweep NOT IN ({sweeps})) UNION ALL {sweeps}"
            whole = {sweep_id for (sweep_id,) in database.execute(sweeps, values)}
        unmade = list(self._unmade(database, query, whole))
        # Members with no record come in between, so all that is skipped must then be read.
        skipped = 0 if unmade else query.offset
        wanted = query.offset + query.limit - skipped
        rows = database.execute(f"{select} ORDER BY id DESC LIMIT {wanted} OFFSET {skipped}", values)
        recorded = [job_id for (job_id,) in rows]
        merged = heapq.merge(recorded, chain.from_iterable(map(reversed, unmade)), reverse=True) if unmade else recorded
        ids = list(islice(merged, query.offset - skipped, wanted))
        if query.before:
            return Hits(ids, None)
        if len(recorded) < wanted and (recorded or not skipped):
            total = skipped + len(recorded)
        else:
            (total,) = database.execute(f"SELECT count(*) FROM ({select})", values).fetchone()
        return Hits(ids, total + sum(map(len, unmade)))

    def _unmade(self, database: sqlite3.Connection, query: Query, left_out: set[int]) -> Iterator[Sequence[int]]:
        """The matching members that have no record: runs of rising ids, the latest run first."""
        criteria = query.criteria
        where, values = _conditions(query._replace(criteria=criteria.but(names=(), ids=())))
        named, matches = set(criteria.ids), name_matcher(criteria.names)
        rows = database.execute(
            f"SELECT id, name, name_varies, ranges FROM unmade WHERE {where} ORDER BY 1 DESC", values
        )
        for sweep_id, name, name_varies, ranges in rows.fetchall():
            if sweep_id in left_out:
                continue
            if criteria.names and not (_may_match(name, criteria.names) if name_varies else matches(name)):
                continue
            chosen = self._named_members(sweep_id, matches) if criteria.names and name_varies else None
            for first, stop in reversed(json.loads(ranges)):
                ids: Sequence[int] = range(first, min(stop, query.before or stop))
                if named and sweep_id not in named:
                    ids = sorted(filter(ids.__contains__, named))
                yield ids if chosen is None else list(filter(chosen.__contains__, ids))

    def _named_members(self, sweep_id: int, matches: Callable[[str], object]) -> set[int]:
        if not (found := self._records.sweep_around(sweep_id)):
            return set()
        sweep, grid = found
        places = {name: f"{{{place}}}" for place, name in enumerate(grid.parameters)}
        # Filling in each name as `Sweep.member` does would take ten times as long.
        parts = PLACEHOLDER.split(sweep.template.name)
        form = "".join(
            places.get(part, f"{{{{{part}}}}}") if odd % 2 else part.replace("{", "{{").replace("}", "}}")
            for odd, part in enumerate(parts)
        )
        if grid.only is None:
            rows: Iterable[Iterable[str]] = cycle(product(*grid.parameters.values()))  # once for each command
        else:
            rows = (reversed(grid.values_at(position).values()) for position in range(sweep.size))
        names = (form.format(*values)[:100].casefold() for values in rows)
        return {job_id for job_id, name in zip(sweep.member_ids, names, strict=False) if matches(name)}


def _may_match(template: str, patterns: Iterable[str]) -> bool:
    """A quick test, by the text before the first placeholder or wildcard."""
    fixed = template.partition("{")[0]
    starts = (pattern.casefold().replace("?", "*").partition("*")[0] for pattern in patterns)
    return any(start.startswith(fixed) or fixed.startswith(start) for start in starts)


def _is_listed_here(job: Job) -> bool:
    """The host that has a job lists it. One that no host has taken is listed by the host that posted it."""
    if not isinstance(stub := job_or_stub(job), Stub):
        return True
    return bool(stub.route.number) and stub.place in (ANY_HOST, UNPOSTED) and not job.ended_at


def _text(text: str) -> str:
    """SQLite takes only UTF-8."""
    return text.encode(errors="replace").decode()


def _folder(path: str) -> bytes:
    return (path.rstrip("/") + "/").encode(errors="surrogatepass")


def _row(job: Job) -> tuple[Any, ...]:
    reason = job.result.reason if job.result and job.ended_at else None
    names = _text(job.account.name.casefold()), _text(job.name.casefold())
    times = job.submitted_at, job.ended_at
    return job.id, job.account.uid, *names, job.state, reason, *times, job.sweep, _folder(job.command.folder)


def _put(database: sqlite3.Connection, table: str, row: Sequence[Any]) -> None:
    database.execute(f"INSERT OR REPLACE INTO {table} VALUES ({','.join('?' * len(row))})", row)


def _put_sweep(database: sqlite3.Connection, sweep: Sweep) -> None:
    _, uid, user, name, state, reason, submitted_at, ended_at, _, folder = _row(sweep.template)
    head, tail = (sweep.id, uid, user, name), (sweep.id, folder)
    _put(database, "sweeps", (*head, sweep.result, None, submitted_at, sweep.ended_at, *tail))
    if not sweep.unmade:
        database.execute("DELETE FROM unmade WHERE id = ?", [sweep.id])
        return
    edges = pairwise(sweep.id + 1 + position for position in (sweep.made - 1, *sweep.made_early, sweep.size))
    ranges = json.dumps([(low + 1, high) for low, high in edges if low + 1 < high])
    name_varies = bool(PLACEHOLDER.search(sweep.template.name))
    _put(database, "unmade", (*head, state, reason, submitted_at, ended_at, *tail, ranges, name_varies))


def _conditions(query: Query) -> tuple[str, dict[str, Any]]:
    criteria, values = query.criteria, dict[str, Any]()

    def bound(*items: object) -> str:
        """The names under which these values are passed."""
        fresh = {f"v{number}": item for number, item in enumerate(items, len(values))}
        values.update(fresh)
        return ",".join(f":{name}" for name in fresh)

    tests = ["1"]
    if criteria.names:
        tests.append(" OR ".join(f"name GLOB {bound(as_glob(pattern))}" for pattern in criteria.names))
    if criteria.users:
        tests.append(f"user IN ({bound(*map(str.casefold, criteria.users))})")
    if query.uid is not None:
        tests.append(f"uid = {bound(query.uid)}")
    if criteria.states:
        open_sweeps = "" if all(state.ended for state in criteria.states) else " OR state IS NULL"
        tests.append(f"state IN ({bound(*criteria.states)}){open_sweeps}")
    if criteria.reasons:
        tests.append(f"reason IN ({bound(*criteria.reasons)})")
    if criteria.since is not None:
        tests.append(f"ended_at IS NULL OR ended_at >= {bound(criteria.since)}")
    if criteria.until is not None:
        tests.append(f"submitted_at <= {bound(criteria.until)}")
    if criteria.folder is not None:
        folder = _folder(criteria.folder)
        tests.append(f"folder >= {bound(folder)} AND folder < {bound(folder[:-1] + b'0')}")  # 0 follows the slash
    if criteria.sweep:
        tests.append(f"sweep = {bound(criteria.sweep)}")
    if criteria.ids:
        listed = f"(SELECT value FROM json_each({bound(json.dumps(criteria.ids))}))"
        tests.append(f"id IN {listed} OR sweep IN {listed}")
    if query.before:
        tests.append(f"id < {bound(query.before)}")
    return " AND ".join(f"({test})" for test in tests), values
