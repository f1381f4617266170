"""The race's workloads, scoring and reports, with no queue running."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.race.chart import chart
from benchmarks.race.scoring import score_hand_overs, score_lone_submits, score_no_ops, score_workload
from benchmarks.race.standings import costs, matches
from benchmarks.race.tables import tables
from benchmarks.race.tools import ROOT
from benchmarks.race.workloads import jobs_of


def ledger(*lines):
    return [{"t": at, "event": event, "tag": tag} for at, event, tag in lines]


def heat(seed, times, losers=()):
    scores = {name: {"jobs": 4, "done": 3 if name in losers else 4, "last_end_s": at} for name, at in times.items()}
    return {"workload": "squatter", "seed": seed, "scores": scores}


@pytest.mark.parametrize(("workload", "light", "heavy"), [("sweep", 48, 0), ("mixed", 24, 8), ("heavy", 0, 16)])
def test_a_workload_depends_only_on_its_seed(workload, light, heavy):
    jobs = jobs_of(workload, 1, 8)
    assert jobs == jobs_of(workload, 1, 8) != jobs_of(workload, 2, 8)
    assert (sum(job.util <= 45 for job in jobs), sum(job.util >= 90 for job in jobs)) == (light, heavy)
    assert all(0 <= job.declared_mib - job.mem_mib < 1024 for job in jobs)


def test_the_outsider_is_all_that_sets_squatter_apart():
    assert jobs_of("squatter", 3, 8) == jobs_of("mixed", 3, 8)


def test_a_restarted_job_is_done_once_and_a_dead_one_is_not():
    events = ledger(
        *[(101, "start", tag) for tag in "abc"],
        (102, "oom", "a"),
        (103, "start", "a"),
        (104, "end", "b"),
        (110, "end", "a"),
        (111, "oom", "c"),
    )
    assert score_workload(4, 100, events) == {
        "jobs": 4,
        "done": 2,
        "out_of_memory": 2,
        "last_end_s": 10,
        "mean_end_s": 7,
    }


def test_costs_leave_out_the_time_that_jobs_run():
    events = ledger((1, "start", "0"), (2, "end", "0"), (2.01, "start", "1"), (5, "end", "1"))
    assert score_hand_overs(ledger=events) == {"hand_over_ms": 10}
    submits = {"0": [0.9, 0.95], "1": [1.91, 1.96], "2": [6, 6.05]}
    assert score_lone_submits(submits, events) == {"submit_ms": 50, "start_ms": 100}


def test_a_stalled_queue_is_charged_for_standing_still():
    events = ledger((1, "start", "0"), (1.1, "start", "1"), (1.2, "end", "0"), (1.5, "end", "1"))
    assert score_no_ops(2, 5, events) == {"no_ops_a_second": 4}
    assert score_no_ops(200, 5, events) == {"no_ops_a_second": 0.5}
    assert score_no_ops(200, 5, []) == {"no_ops_a_second": None}


def test_costs_are_medians_of_the_rounds_that_gave_a_figure():
    rounds = [{"scores": {"gflow": {"start_ms": ms, "hand_over_ms": None}}} for ms in (1, None, 2, 90)]
    assert costs(rounds) == {"gflow": {"start_ms": 2, "hand_over_ms": None}}


def test_a_peer_cannot_win_by_losing_jobs():
    times = {"gpuq:declared": 40, "slurm:declared": 30, "gflow:declared": 60}
    (match,) = matches([heat(1, times, losers=["slurm:declared"]), heat(2, times)])
    assert (match.best_peer.queue, match.lead, match.leads_by_seed) == ("gflow", 1.5, [1.5, 0.75])


def test_gpuq_cannot_either():
    heats = [heat(1, {"gpuq:declared": 10, "slurm:whole": 30}, losers=["gpuq:declared"])]
    assert matches(heats)[0].lead is None
    assert "loses 1 of 4" in tables({"heats": heats, "cost_rounds": [], "versions": {"gpuq": "", "slurm": ""}})[0]
    assert "loses 1 of 4 jobs" in "".join(ElementTree.fromstring(chart(heats)).itertext())


def test_gpuq_meets_the_peers_that_were_told_no_more_than_it():
    times = {"gpuq:whole": 1, "gpuq:auto": 50, "gpuq:declared": 40, "slurm:whole": 100, "slurm:declared": 40}
    assert [(match.gpuq.mode, match.lead) for match in matches([heat(1, times)])] == [("auto", 2), ("declared", 1)]


def test_the_docs_show_the_recorded_results(tmp_path):
    recorded = ROOT / "benchmarks/race/results.json"
    argv = [sys.executable, "-m", "benchmarks.race", "--report", recorded, "--output", tmp_path]
    printed = subprocess.run(argv, cwd=ROOT, check=True, capture_output=True, encoding="utf-8").stdout
    page = (ROOT / "docs/benchmarks.md").read_text()
    for table in printed.split("\n\n"):
        assert table in page
    assert (tmp_path / "race.svg").read_text() == (ROOT / "docs/images/race.svg").read_text()
