"""The few NVML calls that the hook needs. The job's Python may not have the binding, so they go through ctypes."""

import ctypes
import struct

MAX_PROCESSES = 1024
_PROCESS = struct.Struct("IQII")  # pid, bytes, and two ids that only MIG uses
_NOT_AVAILABLE = 2**64 - 1


class Nvml:
    """Creates no CUDA context. Every call raises OSError or AttributeError if the driver cannot answer it."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libnvidia-ml.so.1")
        self._handles: dict[str, ctypes.c_void_p] = {}
        self._call("nvmlInit_v2")

    def close(self) -> None:
        self._call("nvmlShutdown")

    def uuids(self, count: int) -> "list[str | None]":
        """Of the first `count` GPUs, with None for one that is lost or missing."""
        found: list[str | None] = []
        for index in range(count):
            handle, text = ctypes.c_void_p(), ctypes.create_string_buffer(96)
            failed = self._library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
            failed = failed or self._library.nvmlDeviceGetUUID(handle, text, len(text))
            found.append(None if failed else text.value.decode())
        return found

    def bytes_by_pid(self, uuid: str) -> "dict[int, int]":
        library = self._library
        # Early 535 drivers, known by these two names, write wider records with no error.
        if hasattr(library, "nvmlDeviceGetConfComputeMemSizeInfo") and not hasattr(
            library, "nvmlDeviceGetRunningProcessDetailList"
        ):
            return {}
        count, records = ctypes.c_uint(MAX_PROCESSES), ctypes.create_string_buffer(MAX_PROCESSES * _PROCESS.size)
        arguments = self._handle(uuid), ctypes.byref(count), records
        try:
            self._call("nvmlDeviceGetComputeRunningProcesses_v3", *arguments)
        except (OSError, AttributeError):  # drivers before 510
            self._call("nvmlDeviceGetComputeRunningProcesses_v2", *arguments)
        listed = _PROCESS.iter_unpack(records.raw[: count.value * _PROCESS.size])
        return {pid: size for pid, size, _, _ in listed if size != _NOT_AVAILABLE}

    def free_bytes(self, uuid: str) -> int:
        total_free_used = (ctypes.c_ulonglong * 3)()
        self._call("nvmlDeviceGetMemoryInfo", self._handle(uuid), total_free_used)
        return int(total_free_used[1])

    def _handle(self, uuid: str) -> ctypes.c_void_p:
        if uuid not in self._handles:
            handle = ctypes.c_void_p()
            self._call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(handle))
            self._handles[uuid] = handle
        return self._handles[uuid]

    def _call(self, function: str, *arguments: object) -> None:
        code = getattr(self._library, function)(*arguments)
        if code:
            raise OSError(f"{function} returned {code}")
