"""Rewrites a container's request for GPUs, so that it gets the job's and no others."""

import csv
import io
import os
from collections.abc import Mapping
from contextlib import suppress

from gpuq.caps.hook.card_guard import own_cards_for
from gpuq.containers.command_line import CommandLine

CDI = "nvidia.com/gpu="
_NO_GPUS = ("", "void", "none")


def asks_for_gpus(line: CommandLine) -> bool:
    devices = any("nvidia" in device for device in line.values("--device"))
    return bool(line.values("--gpus")) or devices or "nvidia" in (line.last("--runtime") or "")


def give_gpus(line: CommandLine, typed: Mapping[str, str], podman: bool) -> dict[str, str]:
    """Returns the variables that the container must have. `typed` are those that its command line sets."""
    own = _listed(os.environ["GPUQ_JOB_GPUS"])
    uuids = dict(zip(own, _listed(os.environ["GPUQ_JOB_UUIDS"]), strict=True))
    requests = [request_fields(request) for request in line.drop("--gpus")]
    cdi = [device.removeprefix(CDI) for device in line.drop("--device", CDI)]
    named = [request["device"] for request in requests if "device" in request] or cdi
    toolkits = typed.get("NVIDIA_VISIBLE_DEVICES", "all")
    cards = _choose(",".join(named) or ("all" if requests else toolkits), requests, own)
    given = [uuids[card] for card in cards]
    as_cdi = bool(cdi or (requests and podman))
    if as_cdi:
        line.add("--device", *(CDI + uuid for uuid in given))
    elif requests and given:
        kept = {key: value for request in requests for key, value in request.items() if key != "count"}
        line.add("--gpus", as_csv(kept | {"device": ",".join(given)}))

    # The toolkit shows only the given GPUs, numbered from 0. UUIDs are right anywhere, but some programs reject them.
    numbered = all(card.isdigit() for card in cards) and not _sees_other_gpus(line)
    inside = [str(number) for number in range(len(given))] if numbered else given
    visible = typed.get("CUDA_VISIBLE_DEVICES")
    if visible is None or visible == ",".join(own) or not {*_listed(visible)} <= {*inside, "-1"}:
        visible = ",".join(inside)
    return {
        "NVIDIA_VISIBLE_DEVICES": ",".join(given) if given and not as_cdi else "none" if toolkits == "none" else "void",
        "CUDA_VISIBLE_DEVICES": visible,
        "GPUQ_JOB_GPUS": ",".join(inside),
        "GPUQ_JOB_UUIDS": ",".join(given),
    }


def _choose(named: str, requests: list[dict[str, str]], own: list[str]) -> list[str]:
    """Which of the job's GPUs a request means, in the driver's order. A script may give each container its own."""
    if named in _NO_GPUS:
        return []
    if "all" not in _listed(named):
        cards = own_cards_for(named)
    else:
        cards = own_cards_for(os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(own)))
        counts = [request.get("count", "1") for request in requests if "device" not in request]
        if counts and all(count.isdecimal() for count in counts):
            cards = cards[: sum(map(int, counts))]
    return sorted(set(cards), key=lambda card: (len(card), card))


def request_fields(request: str) -> dict[str, str]:
    """The value of --gpus is one line of CSV. A field with no key is the count."""
    fields: dict[str, str] = {}
    with suppress(csv.Error):
        for field in next(csv.reader([request]), []):
            key, equals, value = field.partition("=")
            if not equals and "device" in fields:  # device=0,1 with its quotes forgotten
                fields["device"] += f",{field}"
            else:
                fields[key if equals else "count"] = value if equals else key
    return fields


def as_csv(fields: Mapping[str, str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(f"{key}={value}" for key, value in fields.items())
    return text.getvalue()


def _sees_other_gpus(line: CommandLine) -> bool:
    devices = any(device.startswith("/dev/nvidia") for device in line.values("--device"))
    return line.is_on("--privileged") or devices or bool(line.values("--device-cgroup-rule"))


def _listed(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]
