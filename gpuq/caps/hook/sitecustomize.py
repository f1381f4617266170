# Starts in every Python of a job, through PYTHONPATH. In a read-only folder it is compiled at every start,
# where each statement counts: all that can wait is in the other files.

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(__file__)
PATCHED = ("torch", "tensorflow", "jax", "jaxlib", "cupy", "deepspeed", "hydra", "transformers")


def call(module: str, function: str, *arguments: "Any") -> "Any":
    try:
        return getattr(__import__("_gpuq_hook." + module, fromlist=[function]), function)(*arguments)
    except Exception:  # as when gpuq is removed under a running job
        return None


class FrameworkFinder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name.partition(".")[0] in PATCHED or "lightning" in name:
            return call("after_import", "find_spec", name, path, target, call)
        return None


def guard(method: str) -> None:
    change = getattr(os._Environ, method)

    def change_then_check(self: "Any", key: "Any", *value: "Any") -> None:
        change(self, key, *value)
        if "CUDA_" in repr(key):  # bytes, for os.environb
            call("card_guard", "check")

    setattr(os._Environ, method, change_then_check)


def putenv(name: "Any", value: "Any", unguarded: "Any" = os.putenv) -> None:
    # Setting os.environ calls this function again, with bytes, which ends the recursion.
    if isinstance(name, str) and name == "CUDA_VISIBLE_DEVICES":
        os.environ[name] = os.fsdecode(value)
    else:
        unguarded(name, value)


def install() -> bool:
    """False if this process has a hook already."""
    if "_gpuq_hook" in sys.modules:
        return False
    # The folder becomes a private package, so that the job's sys.path and module names stay its own.
    package = sys.modules["_gpuq_hook"] = type(sys)("_gpuq_hook")
    package.__path__ = [FOLDER]
    sys.meta_path.insert(0, FrameworkFinder())
    guard("__setitem__")
    guard("__delitem__")
    os.putenv = putenv
    putenv.__module__ = "os"  # where pickle will look for it
    return True


if __name__ == "sitecustomize":
    while FOLDER in sys.path:
        sys.path.remove(FOLDER)
    install()
    found = os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("CUDA_DEVICE_ORDER")
    if found != (os.getenv("GPUQ_JOB_GPUS"), "PCI_BUS_ID"):
        call("card_guard", "check")
    # Runs the sitecustomize that this one hides. If there is none, Python expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")
