"""Means over seeds, and who counts as the best peer."""

from dataclasses import dataclass
from statistics import fmean, median

from benchmarks.race.queues import QUEUES
from benchmarks.race.workloads import WORKLOADS

# What gpuq is told, and the modes that its peers may use against it.
MATCHES = {"auto": ("whole",), "declared": ("whole", "declared")}


@dataclass(frozen=True)
class Standing:
    """One contender on one workload. A seed on which it lost a job has no time: losing jobs ends a race early."""

    queue: str
    mode: str
    seconds_by_seed: dict[int, float | None]
    jobs: int
    lost: int

    @property
    def label(self) -> str:
        return QUEUES[self.queue].label

    @property
    def mean_s(self) -> float | None:
        return None if self.lost else fmean(self.seconds_by_seed.values())


@dataclass(frozen=True)
class Match:
    """gpuq against the peers that were told no more than it was."""

    workload: str
    gpuq: Standing
    peers: list[Standing]

    @property
    def best_peer(self) -> Standing | None:
        return min((peer for peer in self.peers if not peer.lost), key=lambda peer: peer.mean_s, default=None)

    @property
    def lead(self) -> float | None:
        """Above 1, gpuq is done sooner."""
        return self.best_peer.mean_s / self.gpuq.mean_s if self.best_peer and not self.gpuq.lost else None

    @property
    def leads_by_seed(self) -> list[float]:
        """Against whichever peer was best on that seed, even one that lost jobs on another."""
        leads = []
        for seed, own in self.gpuq.seconds_by_seed.items():
            rivals = [seconds for peer in self.peers if (seconds := peer.seconds_by_seed[seed])]
            if own and rivals:
                leads.append(min(rivals) / own)
        return leads


def standings(heats: list[dict]) -> dict[str, list[Standing]]:
    by_workload = {name: [heat for heat in heats if heat["workload"] == name] for name in WORKLOADS}
    return {name: [_standing(each, own) for each in own[0]["scores"]] for name, own in by_workload.items() if own}


def _standing(contender: str, heats: list[dict]) -> Standing:
    scores = {heat["seed"]: heat["scores"][contender] for heat in heats}
    queue, mode = contender.split(":")
    return Standing(
        queue,
        mode,
        {seed: score["last_end_s"] if score["done"] == score["jobs"] else None for seed, score in scores.items()},
        jobs=sum(score["jobs"] for score in scores.values()),
        lost=sum(score["jobs"] - score["done"] for score in scores.values()),
    )


def matches(heats: list[dict]) -> list[Match]:
    return [
        Match(workload, own, [peer for peer in field if peer.queue != "gpuq" and peer.mode in MATCHES[own.mode]])
        for workload, field in standings(heats).items()
        for own in field
        if own.queue == "gpuq" and own.mode in MATCHES
    ]


def costs(rounds: list[dict]) -> dict[str, dict[str, float | None]]:
    """Each queue's medians over the rounds; None for what it never got to do."""

    def middle(queue, figure):
        values = [value for each in rounds if (value := each["scores"][queue][figure]) is not None]
        return median(values) if values else None

    return {queue: {name: middle(queue, name) for name in figures} for queue, figures in rounds[0]["scores"].items()}
