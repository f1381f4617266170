"""Runs a framework's cap as soon as the job itself has imported the module to be patched."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_being_found: "set[str]" = set()


def find_spec(name: str, path: "Any", target: "Any", then: "Any") -> "Any":
    """What the other finders find, with `then(module)` added to its loading."""
    if name in _being_found:  # our own turn in the loop below, or another hook that searches as we do
        return None
    _being_found.add(name)
    try:
        for finder in list(sys.meta_path):
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                _extend(spec.loader, name, then)
                return spec
        return None
    finally:
        _being_found.remove(name)


def _extend(loader: "Any", name: str, then: "Any") -> None:
    execute = loader.exec_module

    def execute_then(module: "Any") -> None:
        if module.__name__ != name:  # one loader serves a whole zip file
            execute(module)
            return
        loader.exec_module = execute
        execute(module)
        then(module)

    loader.exec_module = execute_then
