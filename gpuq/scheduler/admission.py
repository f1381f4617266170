"""Whether a request could ever run here, and under which limits."""

import math
from collections.abc import Sequence
from typing import Self

from gpuq.models.request import Resources
from gpuq.models.settings import Quota, Scheduling
from gpuq.scheduler.snapshot import Card
from gpuq.text import count, name_gpus, printable
from gpuq.units import format_duration, format_room, format_size


class Objection(str):
    """A sentence that says why a request can never run. It also names the option at fault."""

    option: str

    def __new__(cls, option: str, text: str) -> Self:
        objection = super().__new__(cls, text)
        objection.option = option
        return objection


def _quotas(user: str, groups: Sequence[str], rules: Scheduling) -> list[Quota]:
    if user in rules.user_quotas:
        return [rules.user_quotas[user]]
    by_group = [rules.group_quotas[group] for group in groups if group in rules.group_quotas]
    return by_group or ([rules.user_quotas["*"]] if "*" in rules.user_quotas else [])


def gpu_quota(user: str, groups: Sequence[str], rules: Scheduling) -> float:
    if not rules.user_quotas and not rules.group_quotas:
        return math.inf
    return max((quota.gpus or math.inf for quota in _quotas(user, groups, rules)), default=math.inf)


def _time_quota(user: str, groups: Sequence[str], rules: Scheduling) -> float:
    if not rules.user_quotas and not rules.group_quotas:
        return math.inf
    return max((quota.longest_s or math.inf for quota in _quotas(user, groups, rules)), default=math.inf)


def time_limit(resources: Resources, user: str, groups: Sequence[str], rules: Scheduling) -> float | None:
    limit = min(resources.time_s or rules.default_time_s or math.inf, _time_quota(user, groups, rules))
    return None if limit == math.inf else limit


def suits(resources: Resources, card: Card) -> bool:
    """Whether --gpu-ids and --gpu-type allow the card."""
    if resources.gpu_ids is not None and card.index not in resources.gpu_ids:
        return False
    return resources.gpu_type is None or resources.gpu_type.casefold() in card.name.casefold()


def refusal(
    resources: Resources, user: str, groups: Sequence[str], cards: Sequence[Card], rules: Scheduling, host_ram_mib: int
) -> Objection | None:
    """Why the request can never run, and what to ask for instead."""
    if resources.ram_mib and resources.ram_mib > host_ram_mib:
        return Objection(
            "ram",
            f"--ram {format_size(resources.ram_mib)} is more host RAM than this machine has: "
            f"the most that fits is {format_room(host_ram_mib)}.",
        )
    longest = _time_quota(user, groups, rules)
    if resources.time_s and resources.time_s > longest:
        return Objection(
            "time",
            f"--time {format_duration(resources.time_s)} is over your quota: "
            f"ask for at most --time {format_duration(longest)}.",
        )
    if not resources.gpus:
        return None
    if cause := _lack_of_cards(resources, cards):
        return cause
    most = gpu_quota(user, groups, rules)
    if resources.gpus > most and not resources.preemptible:
        return Objection(
            "gpus",
            f"--gpus {resources.gpus} is over your quota of {count(int(most), 'GPU')} at once: "
            f"ask for at most --gpus {most}.",
        )
    return None


def _lack_of_cards(resources: Resources, cards: Sequence[Card]) -> Objection | None:
    if not cards:
        return Objection("gpus", "This machine has no GPU that gpuq can use: add --gpus 0 to run without one.")
    indices = [card.index for card in cards]
    if unknown := sorted(set(resources.gpu_ids or ()) - set(indices)):
        return Objection(
            "gpu-ids", f"This machine has no {name_gpus(unknown)}: give --gpu-ids from among {name_gpus(indices)}."
        )
    allowed = [card for card in cards if suits(resources, card)]
    if not allowed and resources.gpu_type is not None:
        listed = [card for card in cards if card.index in (resources.gpu_ids or indices)]
        among = " in --gpu-ids" if resources.gpu_ids else ""
        return Objection(
            "gpu-type",
            f"--gpu-type {printable(resources.gpu_type)} matches no GPU{among}: "
            f"give part of one of these names: {', '.join(sorted({card.name for card in listed}))}.",
        )
    if not allowed:
        return Objection("gpu-ids", f"--gpu-ids names no GPU: give some from among {name_gpus(indices)}.")
    if resources.gpus > len(allowed):
        supply = "this machine has" if len(allowed) == len(cards) else "--gpu-type and --gpu-ids leave"
        return Objection(
            "gpus",
            f"--gpus {resources.gpus} can never fit, as {supply} {count(len(allowed), 'GPU')}: "
            f"the most that fits is --gpus {len(allowed)}.",
        )
    # A card that has never been read could be of any size.
    largest = sorted((card.capacity_mib or math.inf for card in allowed), reverse=True)[resources.gpus - 1]
    if resources.mem_mib and resources.mem_mib > largest:
        where = "a GPU" if resources.gpus == 1 else f"each of {resources.gpus} GPUs"
        return Objection(
            "mem",
            f"--mem {format_size(resources.mem_mib)} can never fit, as {where} here offers at most "
            f"{largest:,} MiB: ask for --mem {format_room(largest)}, or leave --mem out for a whole GPU.",
        )
    return None
