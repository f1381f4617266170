"""Resources, as people type them on the command line and in Python."""

import re
from collections.abc import Iterable
from typing import get_args

from gpuq.errors import Refused
from gpuq.models.spec import Occasion
from gpuq.protocol import Amendment
from gpuq.text import split_lists
from gpuq.units import parse_duration, parse_size


def parse_numbers(texts: Iterable[str], option: str) -> tuple[int, ...]:
    words = split_lists(texts)
    if bad := [word for word in words if not re.fullmatch("[0-9]{1,15}", word)]:
        raise Refused(f"{option} {bad[0]!r} is not a number: write it like 2, or 2,3 for several.")
    return tuple(dict.fromkeys(map(int, words)))


def parse_mem(text: str) -> int | str:
    word = text.strip().lower()
    return word if word in ("auto", "whole") else parse_size(text)


def parse_occasions(notify: bool, only: str | None) -> tuple[Occasion, ...]:
    """From --notify and --notify-on."""
    known: tuple[Occasion, ...] = get_args(Occasion)
    if only is None:
        return known if notify else ()
    words = only.lower().replace(",", " ").split()
    if not words or set(words) - set(known):
        raise Refused(f"--notify-on {only!r} is not known: choose among {', '.join(known)}, as in fail,idle.")
    return tuple(occasion for occasion in known if occasion in words)


def amendment(
    mem: str | None = None,
    gpus: int | None = None,
    time: str | None = None,
    ram: str | None = None,
    gpu_type: str | None = None,
    gpu_ids: str | None = None,
    host: str | None = None,
    **rest: object,
) -> Amendment:
    return Amendment.model_validate(
        {
            "mem": None if mem is None else parse_mem(mem),
            "gpus": gpus,
            "time_s": None if time is None else parse_duration(time),
            "ram_mib": None if ram is None else parse_size(ram, "--ram"),
            "gpu_type": gpu_type and gpu_type.strip(),
            "gpu_ids": None if gpu_ids is None else parse_numbers([gpu_ids], "--gpu-ids"),
            "host": host and host.strip().lower(),
            **rest,
        }
    )
