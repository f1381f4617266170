"""Which of the cards that a job fits it should have."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gpuq.policy.box import Slot

Preference = Callable[[Slot], tuple[float, ...]]


def best(slots: Sequence[Slot], wanted: int, preference: Preference) -> list[Slot]:
    """The most preferred cards, and among equals those nearest to each other."""
    ranked = sorted(slots, key=preference)
    if wanted in (1, len(ranked)):
        return ranked[:wanted]
    last = preference(ranked[wanted - 1])
    sure = [slot for slot in ranked if preference(slot) < last]
    tied = [slot for slot in ranked if preference(slot) == last]
    groups = []
    for seed in tied:
        group, others = [*sure, seed], [slot for slot in tied if slot is not seed]
        while len(group) < wanted:
            distances = [_distance(slot, group) for slot in others]
            group.append(others.pop(distances.index(min(distances))))
        groups.append(group)
    return min(groups, key=lambda group: sum(_distance(slot, group) for slot in group))


def _distance(slot: Slot, group: Sequence[Slot]) -> int:
    return sum(slot.card.distances.get(other.card.index, 0) for other in group)
