"""Whose a card's utilisation is, when its figure lags."""

from gpuq.host.reading import GpuProcess, GpuReading
from gpuq.host.utilisation import LAG_S, UtilisationSplitter

JOB, OUTSIDER = 1, 2


def card(util, figures):
    processes = tuple(GpuProcess(pid=pid, mib=500, util=own, graphics=False) for pid, own in figures.items())
    return GpuReading(index=0, util=util, processes=processes)


def test_a_busy_outsider_keeps_only_its_own_part_after_a_job_ends():
    splitter = UtilisationSplitter()
    assert splitter.split(card(90, {JOB: 60, OUTSIDER: 30}), {JOB}, False, 0) == {JOB: 60, OUTSIDER: 30}
    assert splitter.split(card(85, {OUTSIDER: 30}), (), False, 1) == {OUTSIDER: 30}


def test_with_no_figures_an_outsider_stays_as_it_was_until_the_lag_is_over():
    splitter = UtilisationSplitter()
    assert splitter.split(card(10, {OUTSIDER: None}), (), False, 0) == {OUTSIDER: 10}
    assert splitter.split(card(90, {JOB: None, OUTSIDER: None}), {JOB}, False, 1) == {JOB: 80, OUTSIDER: 10}
    assert splitter.split(card(70, {OUTSIDER: None}), (), False, 2) == {OUTSIDER: 10}
    assert splitter.split(card(70, {OUTSIDER: None}), (), False, 2 + LAG_S) == {OUTSIDER: 70}


def test_a_job_too_short_to_be_seen_still_explains_the_figure():
    assert UtilisationSplitter().split(card(50, {OUTSIDER: 0}), (), True, 0) == {OUTSIDER: 0}
