"""What an attempt needed, as opposed to what it took."""

import pytest

from gpuq.models.usage import FrameworkPeak, Share, Usage, add_sample


def sampled(sizes_mib: list[int], every_s: float, framework: FrameworkPeak | None = None) -> Usage:
    usage = Usage()
    for mib in sizes_mib:
        usage = add_sample(usage, (0,), {0: Share(mib=mib, util=50, load=50)}, every_s, 0, 0, framework)
    return usage


@pytest.mark.parametrize(
    ("sizes_mib", "every_s", "need_mib"),
    [
        ([0, 2500, 2500, *[2000] * 5, 0], 0.2, 2000),
        ([*[2000] * 5, *[4000] * 5, *[2000] * 5], 0.2, 4000),
        ([2000, 4000, 2000], 1, 4000),
        ([*[450] * 5, 4000, 0], 0.2, 4000),
        ([4000], 0.2, 4000),
    ],
    ids=["a spike", "a second of validation", "one slow sample", "a late start", "a short job"],
)
def test_with_no_report_only_a_peak_that_was_seen_to_be_brief_is_left_out(
    sizes_mib: list[int], every_s: float, need_mib: int
) -> None:
    assert sampled(sizes_mib, every_s).need_mib == need_mib


def test_a_frameworks_cache_is_left_out_but_not_what_it_cannot_explain() -> None:
    framework = FrameworkPeak(framework="PyTorch", tensors_mib=2000, pool_mib=4000, total_mib=4450, need_mib=2510)
    assert sampled([4450], 1, framework).need_mib == 2510
    assert sampled([4450, 7000], 1, framework).need_mib == 7000
