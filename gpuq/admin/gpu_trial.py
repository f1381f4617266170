"""The job that `gpuq doctor --gpu` submits: `gpu_trial.py SUBJECT FILE`, for a framework, "cuda" or "pause".

It runs in the user's Python, 3.6 or later and without gpuq. It writes its figures to the file as JSON, then holds
its memory until the file is removed, so that the daemon has time to measure it.
"""

import ctypes
import importlib
import json
import os
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

MIB = 2**20
CUDA_TAKES_MIB = 128
CHUNK_MIB = 32
# Enough to show that a cap has failed, and less than the queue tolerates.
OVERSHOOT_MIB = 128
ASSUMED_CONTEXT_MIB = 512
HOLD_S = 60
ACTIVATIONS_MIB = 256

_ALLOCATORS: "dict[str, Callable[[Any, int], Any]]" = {
    "torch": lambda torch, floats: torch.ones(floats, device="cuda"),
    "tensorflow": lambda tensorflow, floats: tensorflow.ones(floats),
    "jax": lambda jax, floats: jax.numpy.ones(floats).block_until_ready(),
    "cupy": lambda cupy, floats: cupy.ones(floats, "float32"),
}
_SEES_A_GPU: "dict[str, Callable[[Any], Any]]" = {
    "torch": lambda torch: torch.cuda.is_available(),
    "tensorflow": lambda tensorflow: tensorflow.config.list_physical_devices("GPU"),
    "jax": lambda jax: jax.default_backend() == "gpu",
    "cupy": lambda cupy: cupy.cuda.is_available(),
}
_held: "list[Any]" = []


def _try_cuda(figures: "dict[str, Any]") -> None:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: object) -> None:
        code = getattr(driver, function)(*arguments)
        if code:
            raise OSError(f"{function} returned {code}")

    device, context, identity = ctypes.c_int(), ctypes.c_void_p(), ctypes.create_string_buffer(16)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetUuid", identity, device)
    figures["uuid"] = f"GPU-{uuid.UUID(bytes=identity.raw)}"
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(CUDA_TAKES_MIB * MIB))
    figures["allocated_mib"] = CUDA_TAKES_MIB


def _try_framework(name: str, figures: "dict[str, Any]") -> None:
    """Allocates until the cap stops it, or until it is just past its reservation."""
    nvml = importlib.import_module("_gpuq_hook.nvml").Nvml()
    framework = importlib.import_module(name)
    figures["version"] = str(framework.__version__)
    figures["sees_a_gpu"] = bool(_SEES_A_GPU[name](framework))
    while figures["sees_a_gpu"]:
        _held.append(_ALLOCATORS[name](framework, CHUNK_MIB * MIB // 4))
        figures["allocated_mib"] = len(_held) * CHUNK_MIB
        held_mib = nvml.bytes_by_pid(os.environ["GPUQ_JOB_UUIDS"]).get(os.getpid(), 0) // MIB
        if held_mib and len(_held) == 1:
            figures["context_mib"] = held_mib - CHUNK_MIB
        held_mib = held_mib or figures["allocated_mib"] + ASSUMED_CONTEXT_MIB
        if held_mib > int(os.environ["GPUQ_JOB_MEM_MIB"]) + OVERSHOOT_MIB:
            return
        time.sleep(0.01)  # so that the cap has moved to the measured context before it is reached


def _start_training(figures: "dict[str, Any]") -> "Callable[[], None]":
    """Returns a function that makes one more step."""
    torch = importlib.import_module("torch")
    weight = torch.ones(1, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)

    def step() -> None:
        (weight * torch.ones(ACTIVATIONS_MIB * MIB // 4, device="cuda")).sum().backward()
        optimizer.step()

    step()
    figures["allocated_mib"] = ACTIVATIONS_MIB
    return step


def _main(subject: str, path: str) -> None:
    figures: dict[str, Any] = {}
    step = None
    try:
        if subject == "pause":
            step = _start_training(figures)
        else:
            _try_cuda(figures) if subject == "cuda" else _try_framework(subject, figures)
    except Exception as error:
        figures["error"] = f"{type(error).__name__}: {error}"
    with open(path + ".new", "w") as file:
        json.dump(figures, file)
    os.rename(path + ".new", path)
    deadline = time.monotonic() + HOLD_S
    while os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.02)
        if step:
            step()
    if step:  # after its pause
        step()


if __name__ == "__main__":
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # gpuq's own modules in this folder must not hide those of a framework
    _main(*sys.argv[1:])
