"""Turns the simulator's ledger into figures. No queue is asked how it did."""

from itertools import pairwise
from statistics import fmean, median


def score_workload(jobs: int, opened_at: float, ledger: list[dict]) -> dict:
    ends = [at - opened_at for at in _times(ledger, "end").values()]
    return {
        "jobs": jobs,
        "done": len(ends),
        "out_of_memory": sum(event["event"] == "oom" for event in ledger),
        "last_end_s": round(max(ends), 2) if ends else None,
        "mean_end_s": round(fmean(ends), 2) if ends else None,
    }


def score_arrivals(submits: dict[str, float], ledger: list[dict], **workload) -> dict:
    starts = _times(ledger, "start")
    waits = [starts[tag] - at for tag, at in submits.items() if tag in starts]
    return score_workload(ledger=ledger, **workload) | {"wait_s": round(fmean(waits), 2) if waits else None}


def score_lone_submits(submits: dict[str, list[float]], ledger: list[dict]) -> dict:
    starts = _times(ledger, "start")
    return {
        "submit_ms": _median_ms([returned - began for began, returned in submits.values()]),
        "start_ms": _median_ms([starts[tag] - began for tag, (began, _) in submits.items() if tag in starts]),
    }


def score_hand_overs(ledger: list[dict], **_) -> dict:
    gaps = [then["t"] - first["t"] for first, then in pairwise(ledger) if first["event"] == "end"]
    return {"hand_over_ms": _median_ms(gaps)}


def score_no_ops(jobs: int, stopped_at: float, ledger: list[dict]) -> dict:
    ends = _times(ledger, "end")
    if not ends:
        return {"no_ops_a_second": None}
    # A queue that stalls is charged for the time it stood still.
    until = max(ends.values()) if len(ends) == jobs else stopped_at
    return {"no_ops_a_second": round(len(ends) / (until - ledger[0]["t"]), 1)}


def _times(ledger: list[dict], kind: str) -> dict[str, float]:
    return {event["tag"]: event["t"] for event in ledger if event["event"] == kind}


def _median_ms(seconds: list[float]) -> float | None:
    return round(1000 * median(seconds), 2) if seconds else None
