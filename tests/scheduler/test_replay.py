from statistics import fmean

import pytest

from benchmarks.replay.baselines import Baseline
from benchmarks.replay.driver import Gpuq
from benchmarks.replay.machine import replay
from benchmarks.replay.streams import burst, lab


def test_a_month_of_a_lab_beats_whole_gpus_and_plain_packing() -> None:
    jobs = lab(seed=1)
    ours = replay(jobs, Gpuq())
    packed = replay(jobs, Baseline("fair share", "most room"))
    assert ours.mean_completion_s <= replay(jobs, Baseline("fair share", "whole")).mean_completion_s / 2
    assert ours.mean_completion_s <= packed.mean_completion_s / 1.5
    assert ours.test_wait_s <= packed.test_wait_s / 10
    assert ours.last_end_s <= 1.03 * packed.last_end_s
    assert ours.long_completion_s <= 1.15 * packed.long_completion_s


@pytest.mark.parametrize(("name", "gain"), [("sweep", 2), ("mixed", 1.2)])
def test_automatic_sizes_beat_whole_gpus_from_an_empty_history(name: str, gain: float) -> None:
    streams = [burst(name, seed) for seed in range(1, 4)]
    whole = fmean(replay(jobs, Baseline("arrival", "whole")).last_end_s for jobs in streams)
    assert fmean(replay(jobs, Gpuq(auto_mem=True)).last_end_s for jobs in streams) <= whole / gain
