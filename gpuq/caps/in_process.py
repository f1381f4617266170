"""Gives a job's environment and caps to a process that is already running, such as a notebook's kernel."""

import ctypes
import os
from collections.abc import Callable, Mapping

from gpuq.caps.hook import sitecustomize as hook

_CUDA_ERROR_NOT_INITIALIZED = 3
_GIVEN_GPUS = "GPUQ_JOB_GPUS"


def cuda_is_initialised() -> bool:
    """Whether CUDA has read CUDA_VISIBLE_DEVICES, which it does once. Loads nothing and creates no context.

    CUDA can start before any tensor exists: torch.cuda.is_available() is enough.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    status: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED


def apply(environment: Mapping[str, str]) -> Callable[[], None]:
    """Takes job_environment(os.environ, ...), before CUDA is initialised, and returns its undo.

    The undo writes the last peaks and restores each variable that has not been changed since. A framework
    that started in between keeps its GPUs and its cap, since CUDA cannot be started again.
    """
    names = [name for name in {*os.environ, *environment} if os.environ.get(name) != environment.get(name)]
    before = {name: os.environ.get(name) for name in names}
    applied = {name: environment.get(name) for name in names}
    _set_variables(applied)
    # The hook stays installed after the undo, and does nothing without a job's variables.
    if hook.install():
        hook.call("after_import", "cap_imported", hook.call)

    def undo() -> None:
        if before:
            hook.call("report", "finish")
            _set_variables({name: before[name] for name in names if os.environ.get(name) == applied[name]})
            before.clear()  # a second call must not end a later reservation

    return undo


def _set_variables(values: Mapping[str, str | None]) -> None:
    # The hook's guard is off while this variable is unset, so it does not correct a half-made change.
    given = values.get(_GIVEN_GPUS, os.environ.get(_GIVEN_GPUS))
    others = [(name, value) for name, value in values.items() if name != _GIVEN_GPUS]
    for name, value in [(_GIVEN_GPUS, None), *others, (_GIVEN_GPUS, given)]:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
