"""The sums behind reports and timelines, on a clock of the test's own."""

import asyncio
import time
from types import SimpleNamespace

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
from gpuq.models.timeline import AllocationInterval
from gpuq.store.attempt_queue import connect
from gpuq.store.records import Store
from gpuq.store.server import RedisServer
from gpuq.ui.web.timeline import lanes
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

    yield SimpleNamespace(reopen=reopen, journal=journal, history=journal.store.history)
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
    assert [interval.first_job for interval in accounting.intervals([], 0, NOW)] == [2]


def test_short_jobs_in_a_row_are_one_stint_and_long_ones_stay_apart(past):
    accounting = past.reopen()
    for job_id in range(1, 101):
        accounting.note_attempt(ended_job(job_id, "root", NOW + 10 * job_id, 9))
    for job_id in (101, 102):
        accounting.note_attempt(ended_job(job_id, "root", NOW + 1010 + (job_id - 101) * HOUR, HOUR))
    intervals = past.reopen().intervals([], 0, NOW)
    assert [(interval.first_job, interval.jobs) for interval in intervals] == [(1, 100), (101, 1), (102, 1)]


def test_intervals_and_people_are_bounded(past, monkeypatch):
    monkeypatch.setattr(accounting_module, "MAX_INTERVALS", 5)
    monkeypatch.setattr(accounting_module, "MAX_PEOPLE", 3)
    accounting = past.reopen()
    for job_id in range(1, 11):
        accounting.note_attempt(ended_job(job_id, str(job_id), NOW + job_id, HOUR))
    accounting = past.reopen()
    assert [interval.first_job for interval in accounting.intervals([], 0, NOW)] == [6, 7, 8, 9, 10]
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


def test_a_timeline_of_very_many_jobs_has_few_bars_and_loses_none():
    intervals = [
        AllocationInterval(0, "root", 60 * number, 60 * number + 5, 1, number, "x") for number in range(1, 10_001)
    ]
    ((_, bars),) = lanes(intervals, 0, 7 * DAY)[0]
    assert [bar.job for bar in bars] == [1]
    assert "9,999 others" in bars[0].title


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1"])
def test_names_stay_text_in_a_spreadsheet(name):
    assert spreadsheet_cell(name) == f"'{name}"
    assert spreadsheet_cell(f"\t{name}") == f"\\t{name}"
