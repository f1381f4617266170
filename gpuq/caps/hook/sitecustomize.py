"""Starts in every Python of a job, through PYTHONPATH.

In a read-only folder this file is compiled at every start, so all that can wait is in the other files.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
CAPS = {
    "torch": "cap_pytorch",
    "tensorflow.python.eager.context": "cap_tensorflow",
    "tensorflow.python.client.session": "cap_tensorflow",
    "tensorflow.python.client.device_lib": "cap_tensorflow",
    "jaxlib.xla_client": "cap_jax",
    "jax._src.xla_bridge": "cap_jax",
}


def call(module: str, function: str, *arguments: "Any") -> "Any":
    """None if it fails, as when gpuq is being upgraded under a running job."""
    try:
        return getattr(__import__("_gpuq_hook." + module, fromlist=[function]), function)(*arguments)
    except Exception:
        return None


class FrameworkFinder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        return call("after_import", "find_spec", name, CAPS[name]) if name in CAPS else None


def guard_after(owner: "Any", name: str, key_position: int) -> None:
    change = getattr(owner, name)

    def change_then_guard(*arguments: "Any", **named: "Any") -> None:
        change(*arguments, **named)
        if arguments[key_position:] and str(arguments[key_position]).startswith("CUDA_"):
            call("card_guard", "check")

    setattr(owner, name, change_then_guard)


def install() -> None:
    # A private package, so that the job's sys.path and module names stay its own.
    package = sys.modules["_gpuq_hook"] = type(sys)("_gpuq_hook")
    package.__path__ = [FOLDER]
    sys.meta_path.insert(0, FrameworkFinder())
    guard_after(type(os.environ), "__setitem__", 1)
    guard_after(type(os.environ), "__delitem__", 1)
    found = os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("CUDA_DEVICE_ORDER")
    if found != (os.getenv("GPUQ_JOB_GPUS"), "PCI_BUS_ID"):
        call("card_guard", "check")


def run_hidden_sitecustomize() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    if "_gpuq_hook" not in sys.modules:
        install()
    run_hidden_sitecustomize()
