"""The mean of samples that stand for unequal times."""

from collections.abc import Sequence


def weighted_mean(values: Sequence[int | None], seconds: Sequence[float]) -> float | None:
    """Unknown values are left out, not counted as zero."""
    known = [(value, weight) for value, weight in zip(values, seconds, strict=True) if value is not None]
    total = sum(weight for _, weight in known)
    return sum(value * weight for value, weight in known) / total if total else None
