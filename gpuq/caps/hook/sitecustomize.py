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
    "torch": ("cap_pytorch", "patch"),
    "tensorflow.python.eager.context": ("cap_tensorflow", "patch_context"),
    "tensorflow.python.client.session": ("cap_tensorflow", "patch_session"),
    "tensorflow.python.client.device_lib": ("cap_tensorflow", "patch_device_lib"),
    "jaxlib.xla_client": ("cap_jax", "patch_options"),
    "jax._src.xla_bridge": ("cap_jax", "patch_backends"),
}


def call(module: str, function: str, *arguments: "Any") -> "Any":
    """None if it fails, as when gpuq is being upgraded under a running job."""
    try:
        return getattr(__import__("_gpuq_hook." + module, fromlist=[function]), function)(*arguments)
    except Exception:
        return None


class FrameworkFinder:
    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in CAPS:
            return None
        return call("after_import", "find_spec", name, path, target, lambda module: call(*CAPS[name], module))


def guarded(change: "Any") -> "Any":
    def change_then_guard(self: "Any", key: "Any", *value: "Any") -> None:
        change(self, key, *value)
        if "CUDA_" in repr(key):  # bytes, for os.environb
            call("card_guard", "check")

    return change_then_guard


def install() -> None:
    # A private package, so that the job's sys.path and module names stay its own.
    package = sys.modules["_gpuq_hook"] = type(sys)("_gpuq_hook")
    package.__path__ = [FOLDER]
    sys.meta_path.insert(0, FrameworkFinder())
    for name in "__setitem__", "__delitem__":
        setattr(os._Environ, name, guarded(getattr(os._Environ, name)))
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
