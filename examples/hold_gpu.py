#!/usr/bin/env python3
"""Takes memory on a real GPU and keeps it busy for a while. Needs only the NVIDIA driver.

gpuq submit --mem 4G examples/hold_gpu.py --mib 3000 --seconds 30
"""

import argparse
import ctypes
import sys
import time

MIB = 1024 * 1024


def cuda(function: str, *arguments: object) -> None:
    """Calls the CUDA driver, and exits with its message if the call fails."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"No NVIDIA driver: {error}")
    if code := getattr(driver, function)(*arguments):
        message = ctypes.c_char_p()
        driver.cuGetErrorString(code, ctypes.byref(message))
        sys.exit(f"CUDA error: {(message.value or b'unknown').decode()} ({function} returned {code})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=1024, help="memory to take, on top of CUDA's own")
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()

    device, context, address = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    size = ctypes.c_size_t(options.mib * MIB)
    cuda("cuInit", 0)
    cuda("cuDeviceGet", ctypes.byref(device), 0)
    cuda("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    cuda("cuCtxSetCurrent", context)
    cuda("cuMemAlloc_v2", ctypes.byref(address), size)
    print(f"Holding {options.mib} MiB for {options.seconds:g} s", flush=True)

    deadline = time.monotonic() + options.seconds
    while (started := time.monotonic()) < deadline:
        cuda("cuMemsetD8_v2", address, ctypes.c_ubyte(1), size)
        cuda("cuCtxSynchronize")
        # Resting twice as long as it worked leaves the GPU about a third busy, like a small model.
        time.sleep(2 * (time.monotonic() - started))


if __name__ == "__main__":
    main()
