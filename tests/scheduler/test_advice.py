from typing import Any

from gpuq.execution.receipt import advise
from gpuq.models.job import Result
from gpuq.models.request import Resources
from gpuq.models.states import State
from gpuq.models.usage import FrameworkPeak, GpuUsage, OutOfMemory, Usage

from .attempts import attempt
from .lab import CAPACITY, G


def advice(*peaks_mib: int, util: int = 80, state: State = State.SUCCEEDED, auto: bool = False, **usage: Any) -> str:
    """On an attempt of 100 s that had a whole card for each peak."""
    gpus = {index: GpuUsage(peak_mib=mib, measured_s=100, busy_s=util) for index, mib in enumerate(peaks_mib)}
    ended = attempt(
        gpus=tuple(gpus),
        capacities_mib=(CAPACITY,) * len(gpus),
        ended_at=100,
        result=Result(state=state),
        usage=Usage(gpus=gpus, watched_s=100).but(**usage),
    )
    return advise(Resources(gpus=len(gpus), auto_mem=auto), ended, 100) or ""


def test_an_untouched_gpu_is_reported_only_after_long_enough() -> None:
    assert advice(0).startswith("it never touched its GPU")
    assert not advice(0, watched_s=3)


def test_unused_gpus_are_counted() -> None:
    assert advice(9 * G, 0, 0, 0) == "it asked for 4 GPUs and used 1: --gpus 1 would have done"


def test_a_starved_gpu_needs_a_pegged_core_as_evidence() -> None:
    assert advice(9 * G, util=12, cpu_s=99).startswith("its GPU was 12% busy while a CPU core was pegged")
    assert not advice(9 * G, util=12, cpu_s=30)


def test_a_smaller_size_is_advised_after_a_success_that_left_much_unused() -> None:
    assert advice(2500).startswith("--mem 3G would have done")
    assert not advice(8 * G)
    assert not advice(2500, state=State.FAILED)
    assert not advice(2500, auto=True)


def test_the_frameworks_own_peak_corrects_the_drivers() -> None:
    greedy = FrameworkPeak(framework="TensorFlow", tensors_mib=2000, total_mib=2500, need_mib=2548)
    assert advice(9 * G, framework=greedy).startswith("--mem 3G")
    brief_spike = FrameworkPeak(framework="PyTorch", tensors_mib=4000, pool_mib=4500, total_mib=5000)
    assert advice(2000, framework=brief_spike).startswith("--mem 6G")
    with_cache = FrameworkPeak(framework="PyTorch", tensors_mib=2000, pool_mib=8000, total_mib=8500, need_mib=2560)
    assert advice(8500, framework=with_cache).startswith("--mem 3G")
    ran_out = with_cache.but(out_of_memory=OutOfMemory(tried_mib=9 * G, live_mib=2500, held_mib=2500))
    assert not advice(8500, framework=ran_out)
