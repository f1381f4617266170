"""JAX: the cap is in the job's environment. This keeps a script from raising it through the same variables."""

import os
from typing import Any

from . import report
from .budget import doubled
from .patching import after, before


def patch_options(xla_client: Any) -> None:
    before(xla_client, "generate_pjrt_gpu_plugin_options", _keep_one_fraction)
    after(xla_client, "generate_pjrt_gpu_plugin_options", _clamp)


def patch_backends(xla_bridge: Any) -> None:
    def read() -> "dict[int, report.Memory]":
        memories = {}
        # Not backends(), which would start them again after the script has cleared them.
        for backend in list(xla_bridge._backends.values()):
            for device in backend.local_devices() if backend.platform == "gpu" else ():
                stats = device.memory_stats()
                if stats:
                    tensors, peak_pool = stats["peak_bytes_in_use"], stats.get("peak_pool_bytes")
                    needed = min(doubled(tensors), peak_pool or doubled(tensors))
                    memory = report.Memory(tensors, peak_pool, stats.get("pool_bytes"), needed, needed)
                    memories[device.local_hardware_id] = memory
        return memories

    def start_report(backend: Any, platform: str) -> None:
        if backend.platform == "gpu":
            allocator = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower()
            report.add("JAX", read, capped=allocator in ("default", "bfc"))

    after(xla_bridge, "_init_backend", start_report)


def _keep_one_fraction() -> None:
    """JAX refuses to start if the script sets the new name while the old one is set."""
    if "GPUQ_JOB_CAP_FRACTION" in os.environ and os.environ.get("XLA_CLIENT_MEM_FRACTION"):
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = os.environ.pop("XLA_CLIENT_MEM_FRACTION")


def _clamp(options: "dict[str, Any]") -> None:
    limit = float(os.environ.get("GPUQ_JOB_CAP_FRACTION", 0))
    if limit:
        options["memory_fraction"] = min(options.get("memory_fraction", limit), limit)
        options["preallocate"] = False
