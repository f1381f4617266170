"""Adds a step to a framework's function. If the step fails, the function runs as it always did."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def before(owner: Any, name: str, step: "Callable[..., Any]") -> None:
    """`step` gets the call's arguments, and may return a tuple of them all to use instead."""
    function = getattr(owner, name, None)
    if function is None:  # not in this version or build
        return

    @functools.wraps(function)
    def patched(*arguments: Any, **named: Any) -> Any:
        with suppress(Exception):
            replaced = step(*arguments, **named)
            if replaced is not None:
                arguments, named = replaced, {}
        return function(*arguments, **named)

    setattr(owner, name, patched)


def after(owner: Any, name: str, step: "Callable[..., Any]") -> None:
    """`step` gets the result, then the call's arguments. It may change the result, or return another to use."""
    original = getattr(owner, name, None)
    if original is None:
        return
    function: Any = original.fget if isinstance(original, property) else original

    @functools.wraps(function)
    def patched(*arguments: Any, **named: Any) -> Any:
        result = function(*arguments, **named)
        with suppress(Exception):
            replaced = step(result, *arguments, **named)
            if replaced is not None:
                return replaced
        return result

    setattr(owner, name, original.getter(patched) if isinstance(original, property) else patched)
