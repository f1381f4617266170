"""The one place outside jobs that calls NVML. Any call can be missing, unsupported, or hang."""

import ctypes
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from gpuq.host.reading import LOST, GpuProcess, GpuReading, Reading
from gpuq.units import MIB

LIBRARY = "libnvidia-ml.so.1"
UTILISATION_WINDOW_S = 2
_PROBLEMS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: LOST,
    pynvml.NVML_ERROR_UNKNOWN: LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED: "in need of a reset",
}


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None


class Driver:
    """Initialises NVML once, since that is the costly call. It creates no CUDA context."""

    def __init__(self) -> None:
        self._failure = _initialise()
        self._identities: dict[int, GpuReading] = {}
        if not self._failure:
            self._library_file = _loaded_library_file()
            self._version = _optional(pynvml.nvmlSystemGetDriverVersion)
            self._sound_lists = _process_lists_are_sound()

    def set_up_gpus(self) -> Iterator[int]:
        """Yields after each GPU, since the first request for a GPU's handle can take seconds."""
        for index in range(0 if self._failure else _optional(pynvml.nvmlDeviceGetCount) or 0):
            _optional(pynvml.nvmlDeviceGetHandleByIndex, index)
            yield index

    def read(self) -> Reading:
        if self._failure:
            return self._failure
        count = _optional(pynvml.nvmlDeviceGetCount)
        if not count:
            return Reading(problem="the NVIDIA driver finds no GPU", absent=count == 0)
        gpus = tuple(self._read_gpu(index, count) for index in range(count))
        return Reading(gpus=gpus, version=self._version, replaced=not os.path.exists(self._library_file))

    def _read_gpu(self, index: int, count: int) -> GpuReading:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if index not in self._identities or self._identities[index].uuid != pynvml.nvmlDeviceGetUUID(handle):
                self._identities[index] = _identify(handle, index, count)
            return self._measure(handle, self._identities[index])
        except pynvml.NVMLError as error:
            problem = _PROBLEMS.get(error.value) or f"unreadable: {error}"
            return replace(self._identities.get(index, GpuReading(index=index)), problem=problem, faulty=True)

    def _measure(self, handle: Any, gpu: GpuReading) -> GpuReading:
        if (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            return replace(gpu, problem="split by MIG, which gpuq does not schedule")
        _raise_if_wedged(handle)
        before = _memory(handle)
        processes = _processes(handle) if self._sound_lists else None
        after = _memory(handle)
        if before and after:
            # A process that came or went between the calls must not leave memory that nobody explains.
            free = max(before.free, after.free)
            capacity = after.total - getattr(after, "reserved", 0)
            gpu = replace(
                gpu,
                total_mib=after.total // MIB,
                capacity_mib=capacity // MIB,
                used_mib=(capacity - free) // MIB,
            )
        mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
        return replace(
            gpu,
            problem="its compute mode forbids CUDA" if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED else None,
            one_process=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
            util=rates and rates.gpu,
            memory_util=rates and rates.memory,
            temperature_c=_optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            power_w=milliwatts and milliwatts // 1000,
            processes=processes,
        )


def _initialise() -> Reading | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return Reading(problem="no NVIDIA driver is loaded", absent=True)
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            return Reading(problem="the NVIDIA driver was upgraded, and needs a reboot or a module reload")
        return Reading(problem=f"the NVIDIA driver does not start ({error})")
    return None


def _loaded_library_file() -> str:
    """The path of the NVML library in use. Its name has the driver's version, so an upgrade removes the file."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    return next(line.split(maxsplit=5)[5] for line in lines if "libnvidia-ml.so" in line)


def _process_lists_are_sound() -> bool:
    """Early 535 drivers write wider records than the binding reads: wrong pids and sizes, and no error."""
    library = ctypes.CDLL(LIBRARY)
    return not hasattr(library, "nvmlDeviceGetConfComputeMemSizeInfo") or hasattr(
        library, "nvmlDeviceGetRunningProcessDetailList"
    )


def _identify(handle: Any, index: int, count: int) -> GpuReading:
    distances = {}
    for other in range(count):
        if other != index and (peer := _optional(pynvml.nvmlDeviceGetHandleByIndex, other)):
            distance = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, handle, peer)
            distances[other] = pynvml.NVML_TOPOLOGY_SYSTEM if distance is None else distance
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), _optional(pynvml.nvmlDeviceGetName, handle)
    persistence = _optional(pynvml.nvmlDeviceGetPersistenceMode, handle)
    persistent = None if persistence is None else bool(persistence)
    return GpuReading(index=index, uuid=uuid, name=name, distances=distances, persistent=persistent)


def _raise_if_wedged(handle: Any) -> None:
    """A card whose firmware has crashed still gives its memory, and would pass for an idle one."""
    try:
        pynvml.nvmlDeviceGetPerformanceState(handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_RESET_REQUIRED:
            raise


def _memory(handle: Any) -> Any:
    """None on a device that shares the host's memory. Raises if the GPU is dead."""
    try:
        memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        return None
    return memory if memory.total else None


def _list(kind: str, handle: Any) -> Any:
    """Drivers before 510 have no _v3. The unversioned function does not fall back, and raises no NVMLError."""
    for version in ("v3", "v2"):
        listed = _optional(getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}"), handle)
        if listed is not None:
            return listed
    return None


def _processes(handle: Any) -> tuple[GpuProcess, ...] | None:
    computing = _list("Compute", handle)
    if computing is None:
        return None
    sizes: dict[int, int | None] = {}
    # A process can be in both lists, each time with all that it holds.
    for process in [*computing, *(_list("Graphics", handle) or [])]:
        mib = process.usedGpuMemory and math.ceil(process.usedGpuMemory / MIB)
        sizes[process.pid] = max(filter(None, (mib, sizes.get(process.pid))), default=mib)
    utilisation = _utilisation(handle) if computing else None
    computing_pids = {process.pid for process in computing}
    return tuple(
        GpuProcess(
            pid=pid,
            mib=mib,
            util=None if utilisation is None else utilisation.get(pid, 0),
            graphics=pid not in computing_pids,
        )
        for pid, mib in sizes.items()
    )


def _utilisation(handle: Any) -> dict[int, int] | None:
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - UTILISATION_WINDOW_S) * 1e6))
    except pynvml.NVMLError as error:
        return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None
    # Some drivers include samples of over 100%, which are junk.
    in_order = sorted(samples, key=lambda sample: sample.timeStamp)
    return {sample.pid: sample.smUtil for sample in in_order if sample.smUtil <= 100}
