import json
import os
from pathlib import Path
from typing import Any

import pytest

from gpuq.models.usage import FrameworkPeak, OutOfMemory

from .jobs import read_peaks


def write(path: Path, during: tuple[float, float], mib: int, gpu: str = "0", **changes: Any) -> None:
    sizes = {"tensors": {gpu: mib * 2**20}, "pool": {gpu: 2 * mib * 2**20}}
    times = {"first_s": during[0], "last_s": during[1]}
    path.write_text(json.dumps({"framework": "PyTorch"} | times | sizes | changes))


def test_only_processes_that_overlap_on_one_gpu_add_up(tmp_path: Path) -> None:
    write(tmp_path / "long.json", (0, 100), 100)
    write(tmp_path / "first.json", (10, 20), 300)
    write(tmp_path / "second.json", (21, 30), 200)
    write(tmp_path / "elsewhere.json", (0, 100), 350, gpu="1")
    assert read_peaks(tmp_path) == FrameworkPeak(framework="PyTorch", tensors_mib=400, pool_mib=800, total_mib=1800)


def test_two_frameworks_are_named_for_the_larger_and_a_partly_known_pool_is_unknown(tmp_path: Path) -> None:
    write(tmp_path / "a.json", (0, 9), 100)
    write(tmp_path / "b.json", (5, 5), 300, framework="TensorFlow", pool={})
    assert read_peaks(tmp_path) == FrameworkPeak(framework="TensorFlow", tensors_mib=400, total_mib=1500)


def test_measured_contexts_count_also_where_a_process_has_no_tensors(tmp_path: Path) -> None:
    write(tmp_path / "rank0.json", (0, 9), 100, context={"0": 1300 * 2**20})
    write(tmp_path / "rank1.json", (0, 9), 100, gpu="1", context={"0": 800 * 2**20, "1": 1300 * 2**20})
    peak = read_peaks(tmp_path)
    assert peak and (peak.total_mib, peak.context_mib) == (200 + 1300 + 800, 1300)


@pytest.mark.parametrize(("measured_mib", "kept_mib"), [(300, None), (900, 900)])
def test_a_context_measured_only_at_the_start_can_only_raise_the_allowance(
    tmp_path: Path, measured_mib: int, kept_mib: int | None
) -> None:
    write(tmp_path / "a.json", (0, 9), 100, framework="TensorFlow", pool={}, context={"0": measured_mib * 2**20})
    peak = read_peaks(tmp_path)
    assert peak and (peak.total_mib, peak.context_mib) == (100 + (kept_mib or 500), kept_mib)


@pytest.mark.parametrize(
    "changes",
    [
        {"framework": "\x1b[2J"},
        {"tensors": {"0": -1}},
        {"tensors": {"0": 10**400}},
        {"tensors": {"0": 0}},
        {"tensors": []},
        {"first_s": float("nan")},
        {"first_s": 10**400},
        {"first_s": 2},
    ],
)
def test_impossible_figures_are_no_peak(tmp_path: Path, changes: dict[str, Any]) -> None:
    write(tmp_path / "a.json", (0, 1), 100, **changes)
    assert read_peaks(tmp_path) is None


def test_junk_is_skipped(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "fifo.json")
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "link.json").symlink_to("real.json")
    (tmp_path / "binary.json").write_bytes(b"\xff\xfe\x00")
    (tmp_path / "deep.json").write_text("[" * 4000)
    (tmp_path / "huge.json").touch()
    os.truncate(tmp_path / "huge.json", 2**40)
    write(tmp_path / "real.json", (0, 1), 100)
    assert read_peaks(tmp_path) == FrameworkPeak(framework="PyTorch", tensors_mib=100, pool_mib=200, total_mib=700)
    assert read_peaks(tmp_path / "fifo.json") is None


def test_a_failure_counts_the_processes_beside_it_and_notes_those_after_it(tmp_path: Path) -> None:
    failure = {"gpu": "0", "at_s": 8, "tried": 700 * 2**20, "live": 100 * 2**20, "pool": 150 * 2**20, "limit": "cap"}
    write(tmp_path / "failed.json", (0, 9), 100, failure=failure)
    write(tmp_path / "beside.json", (0, 9), 200, needed={"0": 200 * 2**20}, context={"0": 400 * 2**20})
    expected = OutOfMemory(tried_mib=700, live_mib=1200, held_mib=1250, limit="cap")
    assert (peak := read_peaks(tmp_path)) and peak.out_of_memory == expected
    write(tmp_path / "later.json", (10, 11), 100)
    assert (peak := read_peaks(tmp_path)) and peak.out_of_memory == expected.but(went_on=True)


def test_an_uncaught_error_shows_that_any_framework_ran_out(tmp_path: Path) -> None:
    error = "jaxlib.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes."
    write(tmp_path / "a.json", (0, 9), 0, framework="JAX", error=error)
    assert (peak := read_peaks(tmp_path)) and peak.out_of_memory == OutOfMemory(
        tried_mib=8192, live_mib=500, held_mib=500
    )
    write(tmp_path / "a.json", (0, 9), 0, framework="JAX", error="builtins.KeyError: 'label'")
    assert read_peaks(tmp_path) is None
