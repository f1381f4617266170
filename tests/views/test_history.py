"""The sums behind reports and timelines, on a clock of the test's own."""

import asyncio
import json
import time
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from gpuq.cli.report import spreadsheet_cell
from gpuq.daemon import accounting as accounting_module
from gpuq.daemon.accounting import Accounting
from gpuq.daemon.configuration import Configuration
from gpuq.home import Home
from gpuq.models.accounting import Report, Use
from gpuq.models.attempt_files import ControlFile
from gpuq.models.job import Result
from gpuq.models.states import Reason, State
from gpuq.models.timeline import AllocationIntervals
from gpuq.store import accounting as store_module
from gpuq.store.attempt_queue import connect
from gpuq.store.records import Store
from gpuq.store.server import RedisServer
from gpuq.ui.web.timeline import Period, rows_by_card
from tests.views.past import PlainJournal, ended_job

HOUR, DAY = 3600, 86400
NOW = time.time() // DAY * DAY


@pytest.fixture
def past(tmp_path):
    home = Home(tmp_path)
    home.redis.mkdir(parents=True)
    connection = connect(home)
    server = RedisServer(home, connection)
    server.ensure()
    journal = PlainJournal(Store(connection))

    def reopen():
        journal.commit()
        return Accounting(journal, Configuration(home.config))

    def timeline(since, until):
        journal.commit()
        return AllocationIntervals.bundled(*journal.store.history.intervals(since, until), since, until)

    yield SimpleNamespace(
        reopen=reopen, timeline=timeline, redis=connection, journal=journal, history=journal.store.history
    )
    server.stop()
    connection.close()


def test_a_long_job_is_charged_only_for_the_part_in_the_period(past):
    accounting, job = past.reopen(), ended_job(1, "root", NOW - 30 * DAY, 30 * DAY)
    run = SimpleNamespace(
        timed_job=job.with_attempt(job.attempt.but(ended_at=None, result=None)), control=ControlFile()
    )
    for day in range(30, 0, -1):
        accounting.copy_totals([run], NOW - day * DAY)
    accounting.note_attempt(job)
    totals = past.reopen().totals([], NOW)
    (line,) = Report.between(past.history.totals_at(NOW - 7 * DAY + 60), totals, None).people
    assert (line.reserved_gpu_hours, line.started, line.succeeded) == (pytest.approx(7 * 24), 0, 1)


def test_history_past_its_retention_is_forgotten(past):
    accounting = past.reopen()
    for job_id, days_ago in enumerate((6, 2), 1):
        accounting.copy_totals([], NOW - days_ago * DAY)
        accounting.note_attempt(ended_job(job_id, "root", NOW - days_ago * DAY, HOUR))
    past.journal.commit()
    asyncio.run(accounting.forget_old(NOW - 3 * DAY))
    accounting = past.reopen()
    report = Report.between(past.history.totals_at(NOW - 365 * DAY), accounting.totals([], NOW), None)
    assert (report.since, report.total.succeeded) == (NOW - 2 * DAY, 1)
    assert [interval.first_job for interval in past.timeline(NOW - 7 * DAY, NOW).intervals] == [2]


def test_any_day_shows_what_overlaps_it_however_long_that_is(past):
    accounting, day = past.reopen(), NOW - 200 * DAY
    spans = [(-40 * DAY, 90 * DAY), (-HOUR, 2 * HOUR), (DAY - 5, 20), (DAY - 60, HOUR), (-HOUR, 60), (DAY + 1, HOUR)]
    for job_id, (start, seconds) in enumerate(spans, 1):
        accounting.note_attempt(ended_job(job_id, "root", day + start, seconds))
    assert {interval.first_job for interval in past.timeline(day, day + DAY).intervals} == {1, 2, 3, 4}


def test_the_first_releases_intervals_are_kept(past):
    past.redis.hset("gpuq:stints", "key", json.dumps([0, "root", NOW, NOW + 100, 3, 7, "train.py"]))
    past.reopen()
    ((bar,),) = [row.bars for row in rows_by_card(past.timeline(NOW, NOW + HOUR), NOW)[0]]
    assert "job 7, train.py and 2 others" in bar.words and not past.redis.exists("gpuq:stints")


def test_intervals_and_people_are_bounded(past, monkeypatch):
    monkeypatch.setattr(store_module, "MAX_ON_SHELF", 5)
    monkeypatch.setattr(accounting_module, "MAX_PEOPLE", 3)
    accounting = past.reopen()
    for job_id in range(1, 11):
        accounting.note_attempt(ended_job(job_id, str(job_id), NOW + job_id, HOUR))
    accounting = past.reopen()
    asyncio.run(accounting.forget_old(0))
    assert [interval.first_job for interval in past.timeline(NOW, NOW + HOUR).intervals] == [6, 7, 8, 9, 10]
    counts = {user: use.succeeded for user, use in accounting.totals([], NOW).people.items()}
    assert counts == {"1": 1, "2": 1, "3": 1, "(others)": 7}


def test_totals_never_fall_when_a_job_turns_out_to_have_ended_earlier(past):
    accounting, job = past.reopen(), ended_job(1, "root", NOW, 100)
    run = SimpleNamespace(
        timed_job=job.with_attempt(job.attempt.but(ended_at=None, result=None)), control=ControlFile()
    )
    assert accounting.totals([run], NOW + 101).people["root"].reserved_s == 101
    accounting.note_attempt(job)
    assert accounting.totals([], NOW + 102).people["root"].reserved_s == 101


def test_a_restarted_job_is_one_wait_and_one_ending():
    job = ended_job(1, "root", NOW, 60).but(queued_at=NOW - 2 * HOUR)
    again = job.attempt.but(result=Result(state=State.FAILED, reason=Reason.OUT_OF_MEMORY, again="restart"))
    first, second = job.but(attempts=(again,)), job.but(attempts=(again, job.attempt))
    use = Use.of_attempt(first, NOW).plus(Use.of_attempt(second, NOW))
    assert (sum(use.waits), use.waited_s, use.reserved_s) == (1, 2 * HOUR, 120)
    assert (use.succeeded, use.failed, use.out_of_memory) == (1, 0, 1)


@pytest.mark.parametrize("most_read", [100, 10_000])
def test_a_timeline_of_very_many_jobs_has_few_bars_and_zooms_in_to_each(past, monkeypatch, most_read):
    monkeypatch.setattr(store_module, "MAX_READ", most_read)
    accounting = past.reopen()
    for job_id in range(1, 1001):
        accounting.note_attempt(ended_job(job_id, f"user{job_id % 2}", NOW - 500 * job_id, 400))
    accounting.note_attempt(ended_job(1001, "root", NOW - 3 * DAY, DAY))
    found = past.timeline(NOW - 7 * DAY, NOW)
    assert [interval.first_job for interval in found.intervals] == [1001]
    assert sum(bundle.intervals for bundle in found.bundles) == 1000
    assert {bundle.jobs is None for bundle in found.bundles} == {most_read < 1000}
    for _ in range(3):
        address = rows_by_card(found, NOW + DAY)[0][0].bars[-1].address
        if address.startswith("/jobs/"):
            break
        period = Period.parse(dict(parse_qsl(urlsplit(address).query)))
        found = past.timeline(period.until - period.length_s, period.until)
    assert address.startswith("/jobs/") and not found.bundles


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1"])
def test_names_stay_text_in_a_spreadsheet(name):
    assert spreadsheet_cell(name) == f"'{name}"
    assert spreadsheet_cell(f"\t{name}") == f"\\t{name}"
