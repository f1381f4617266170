"""Sizes and durations, as people type them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuq.errors import Refused
from gpuq.units import MAX_MIB, MAX_SECONDS, format_duration, format_room, parse_duration, parse_size


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90s", 90), ("1.5H", 5400), (" 1h 30m ", 5400), ("2 days", 172800), ("12:00:00", 43200), ("1-00:30:00", 88200)],
)
def test_durations(typed, seconds):
    assert parse_duration(typed) == seconds


@pytest.mark.parametrize(("typed", "way_out"), [("30", "30m"), ("1:30", "1h30m or 1m30s"), ("0s", "above zero")])
def test_an_unclear_duration_is_refused_with_what_to_write(typed, way_out):
    with pytest.raises(Refused, match=way_out):
        parse_duration(typed)


@given(st.integers(1, MAX_MIB))
def test_asking_for_the_room_that_is_printed_fits(mib):
    assert mib - 103 <= parse_size(format_room(mib)) <= mib


@given(st.integers(1, MAX_SECONDS))
def test_a_printed_duration_can_be_typed_back(seconds):
    assert 0.95 * seconds <= parse_duration(format_duration(seconds)) <= seconds


@given(st.text("0123456789.:- eEgGmMhHibd\u0663\r\n\ufeff", max_size=12) | st.text(max_size=30))
def test_any_text_is_a_figure_in_range_or_one_refusal(typed):
    for parse, most in ((parse_size, MAX_MIB), (parse_duration, MAX_SECONDS)):
        try:
            assert 0 < parse(typed) <= most
        except Refused as error:
            assert "\n" not in str(error)
