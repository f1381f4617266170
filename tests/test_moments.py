"""Times and delays, as --begin and --until read them."""

import time
from datetime import datetime

import pytest

from gpuq.errors import Refused
from gpuq.models.signals import EarlySignal, parse_signal
from gpuq.moments import format_period, parse_end, parse_moment

# A Saturday. The clocks go forward in the night that follows.
NOW = datetime.fromisoformat("2027-03-27T12:00:30+01:00").timestamp()


@pytest.fixture(autouse=True)
def in_central_europe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("now", "27T12:00:30+01"),
        ("12:00", "27T12:00:30+01"),
        (" 2H\r\n", "27T14:00:30+01"),
        ("now+1hour", "27T13:00:30+01"),
        ("NOW + 90", "27T12:02:00+01"),
        ("in 1h 30m", "27T13:30:30+01"),
        ("18:00", "27T18:00:00+01"),
        ("18:00:05", "27T18:00:05+01"),
        ("6 PM", "27T18:00:00+01"),
        ("12am", "28T00:00:00+01"),
        ("teatime", "27T16:00:00+01"),
        ("9:00", "28T09:00:00+02"),
        ("Tomorrow  9:00", "28T09:00:00+02"),
        ("tomorrow", "28T00:00:00+01"),
        ("mon at noon", "29T12:00:00+02"),
        ("saturday 13:00", "27T13:00:00+01"),
        ("2027-03-30t08:00", "30T08:00:00+02"),
        ("2027-03-30 8:00", "30T08:00:00+02"),
        ("2027-03-30T08:00z", "30T08:00:00+00"),
    ],
)
def test_a_moment(text, meant):
    assert parse_moment(text, now=NOW) == datetime.fromisoformat(f"2027-03-{meant}:00").timestamp()


@pytest.mark.parametrize(
    "text",
    ["", "9", "25:00", "13pm", "today 9:00", "2027-02-30", "2026-01-01", "9999-01-01", "soon", "-2h", "1" * 9999],
)
def test_a_moment_that_is_unclear_or_out_of_range_is_refused(text):
    with pytest.raises(Refused, match="--begin"):
        parse_moment(text, now=NOW)


def test_an_end_follows_its_beginning():
    begin = parse_moment("saturday 9:00", now=NOW)
    assert format_period(begin, parse_end("17:00", "--until", begin)) == "Sat 2027-04-03 09:00 to 17:00"
    assert format_period(begin, parse_end("8:00", "--until", begin)).endswith("to Sun 2027-04-04 08:00")


def test_signals():
    for text in ("USR1@90", " sigusr1 @ 1m30s", "10@90s"):
        assert parse_signal(text, "--signal") == EarlySignal(number=10, before_s=90)
    assert parse_signal("b:term", "--signal") == EarlySignal(number=15, to_shell=True)
    for text in ("", "0", "65", "KILL", "USR3", "USR1@", "USR1@soon"):
        with pytest.raises(Refused, match="--signal"):
            parse_signal(text, "--signal")
