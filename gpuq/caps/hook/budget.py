"""Divides a job's reservation on one GPU among its processes' contexts and pools. Sizes are in bytes."""

from collections import namedtuple

# `need` is the peak of its live tensors, and `pool` is what its allocator holds now, cache included.
Process = namedtuple("Process", "context need pool")

# Long enough for every process of the job to measure the GPU and give back its unused cache.
SETTLE_S = 2.5
# What PyTorch's pool needs beyond its tensors, for blocks that it has split. gpuq's own margin comes on top.
SLACK = 1.03


def with_slack(tensors: int, pool: int) -> int:
    """The pool that PyTorch needs for tensors that it has held in one of that size."""
    return min(int(tensors * SLACK), pool)


def doubled(tensors: int) -> int:
    """The pool that TensorFlow or JAX needs for them. It grows in doubling steps, and cannot join its parts."""
    return 1 << (tensors - 1).bit_length() if tensors else 0


class Budget:
    """One process's view. Each process of the job works out its own limit from the same figures."""

    def __init__(self, reserved: int) -> None:
        self._reserved = reserved
        self._first_over_s = float("inf")
        self._held_to_share = False

    def decide(self, own: Process, others: "list[Process]", now_s: float) -> "tuple[int, bool]":
        """The limit on this process's pool, and whether it should give back its cache now.

        A process may use all that the contexts leave, since nobody knows in advance which will need it. It is
        held to its share only if the pools together are still too large after their caches have been emptied.
        """
        processes = [own, *others]
        # At least half of the reservation is left for tensors, so that a tiny one can still run.
        room = max(self._reserved - sum(process.context for process in processes), self._reserved // 2)
        share = _share(own, processes, room)
        over = own.pool > share and sum(process.pool for process in processes) > room
        if over:
            self._first_over_s = min(self._first_over_s, now_s)
            self._held_to_share |= now_s - self._first_over_s > SETTLE_S
        return share if self._held_to_share else room, over


def _share(own: Process, processes: "list[Process]", room: int) -> int:
    """Its need and an equal part of what is spare, or its part in proportion if the needs do not fit."""
    needs = [process.need for process in processes if process.need]
    if sum(needs) > room:
        return int(room * own.need // sum(needs))
    return int(own.need + (room - sum(needs)) // max(1, len(needs)))
