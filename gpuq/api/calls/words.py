"""A call as the words of a command, from which `--mem auto` tells functions apart and finds similar calls."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from hashlib import blake2b
from inspect import unwrap
from itertools import islice
from numbers import Real
from types import SimpleNamespace
from typing import Any

MAX_WORDS = 40
MAX_DEPTH = 3


def digest(data: bytes | str, size: int = 16) -> str:
    encoded = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return blake2b(encoded, digest_size=size).hexdigest()


def _plain(text: str) -> str:
    return re.sub(r"[^\w.]", "", text)[-100:]


def names_of(function: Callable[..., object]) -> tuple[str, str]:
    """The job's default name, and the word that identifies the function."""
    while isinstance(function, partial):
        function = function.func
    named: Any = unwrap(function) if isinstance(getattr(function, "__qualname__", None), str) else type(function)
    module = getattr(named, "__module__", None) or "builtins"
    if module == "__main__":
        module = os.path.basename(getattr(sys.modules[module], "__file__", None) or "notebook").removesuffix(".py")
    qualified = getattr(named, "__qualname__", "call")
    word = _plain(f"{module}.{qualified}")
    if qualified.endswith("<lambda>"):  # only their code tells them apart
        word += f".{digest(repr((named.__code__.co_code, named.__code__.co_names)), 4)}"
    return _plain(qualified.rpartition(".")[2]) or "call", word


def argument_words(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> list[str]:
    while isinstance(function, partial):
        args, kwargs = (*function.args, *args), function.keywords | dict(kwargs)
        function = function.func
    labelled = {str(place): value for place, value in enumerate(args)} | dict(kwargs)
    return list(islice(_words("", labelled, 0), MAX_WORDS))


def _words(label: str, value: object, depth: int) -> Iterator[str]:
    """Numbers and shapes are written out. Text is not, since `ps` shows a command to everyone."""
    if is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace):
        value = getattr(value, "__dict__", {})
    if isinstance(value, str | os.PathLike):
        yield f"{label}=#{digest(str(value), 3)}"
    elif value is None or (isinstance(value, Real) and -1e18 < value < 1e18):  # type: ignore[operator]
        yield f"{label}={value}"
    elif isinstance(value, list | tuple):
        yield f"{label}=[{len(value)}]"
    elif isinstance(value, Mapping) and depth < MAX_DEPTH:
        for key in islice(value, MAX_WORDS):
            yield from _words(f"{label}.{_plain(str(key))}".lstrip("."), value[key], depth + 1)
    elif hasattr(type(value), "shape") and isinstance(shape := getattr(value, "shape", None), tuple):
        yield f"{label}=[{'x'.join(map(str, shape))}]"
