"""Ids, as people type them."""

import re
from collections.abc import Iterable

from gpuq.errors import Refused
from gpuq.protocol import MAX_IDS
from gpuq.text import split_lists

_ID = "0*([1-9][0-9]{0,14})"


def parse_id(text: str) -> int:
    word = text.strip()
    if match := re.fullmatch(_ID, word):
        return int(match[1])
    if match := re.fullmatch(rf"{_ID}_[\[0-9].*", word):
        raise Refused(f"{word} is Slurm's name for a job of an array: `gpuq show {match[1]}` lists their ids here.")
    if re.fullmatch(rf"{_ID}[-,]{_ID}[-,0-9]*", word):
        raise Refused(f"{word} names several jobs, and this command takes one: run it for each.")
    raise Refused(f"{word[:100]!r} is not an id: give a job's number, which `gpuq status` lists.")


def parse_ids(texts: Iterable[str], most: int = MAX_IDS) -> tuple[int, ...]:
    """From `3 5`, `3,5` and `3-5`."""
    ids: list[int] = []
    for word in split_lists(texts):
        if span := re.fullmatch(f"{_ID}-{_ID}", word):
            if not (numbers := range(int(span[1]), int(span[2]) + 1)):
                raise Refused(f"{word} does not count upward: put the smaller id first.")
            ids += numbers[: most + 1]
        else:
            ids.append(parse_id(word))
        if len(ids) > most:
            raise Refused(f"One command takes at most {most:,} ids: give them in parts, or give a sweep's id.")
    return tuple(dict.fromkeys(ids))
