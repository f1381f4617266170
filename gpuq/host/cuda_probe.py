"""Tries to start CUDA in a throw-away process. NVML can answer while CUDA does not, as after a suspend.

This file is also that process. It creates no context, and loads nothing of gpuq, so that it starts quickly.
"""

import ctypes
import os
import sys
lazy import subprocess

REMEDY = "run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm` once nothing uses the GPUs, or reboot"
_OUT_OF_MEMORY = 2


def probe(uuid: str, timeout_s: float) -> str | None:
    """Why CUDA does not start on that GPU. None if it does, or if the probe cannot tell."""
    try:
        command, environment = [sys.executable, "-I", "-S", __file__], os.environ | {"CUDA_VISIBLE_DEVICES": uuid}
        child = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True)
    except OSError:
        return None
    try:
        return child.communicate(timeout=timeout_s)[0].strip() or None
    except subprocess.TimeoutExpired:
        child.kill()  # without waiting for it, since a process asleep inside the driver outlasts SIGKILL
        return None


def _main() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return  # A job may find the library through a path of its own.
    if (code := driver.cuInit(0)) not in (0, _OUT_OF_MEMORY):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(code, ctypes.byref(text))
        print(f"CUDA does not start (error {code}: {(text.value or b'unknown error').decode()})")


if __name__ == "__main__":
    _main()
