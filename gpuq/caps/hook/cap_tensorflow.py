"""TensorFlow: a logical-device limit on each GPU.

The limit goes into the configuration that TensorFlow builds as it initialises, not through tf.config,
where it would make the script's own set_memory_growth raise.
"""

import os
import sys
from typing import Any

from . import report
from .budget import doubled
from .patching import after, before


def patch_context(module: Any) -> None:
    physical: list[int] = []  # the GPU under each logical device

    def read() -> "dict[int, report.Memory]":
        context = module.context_safe()
        if not context._initialized:  # asking would initialise it
            return {}
        totals = dict.fromkeys(physical, 0)
        for logical, device in enumerate(physical):
            totals[device] += context.get_memory_info(f"GPU:{logical}")["peak"]
        # TensorFlow does not tell the size of its pool, which is known only while it is still empty.
        return {
            device: report.Memory(total, None, None if total else 0, doubled(total), doubled(total))
            for device, total in totals.items()
        }

    def start_report(_: None, context: Any) -> None:
        physical[:] = _physical_devices(context.config.gpu_options)
        if physical:
            report.add("TensorFlow", read, _obeys_limits())

    after(module.Context, "config", lambda config, context: _limit_devices(config.gpu_options))
    after(module.Context, "_initialize_logical_devices", start_report)
    before(module.Context, "reset_memory_stats", lambda context, device: report.write())


def patch_session(module: Any) -> None:
    def limit(session: Any, target: Any = "", graph: Any = None, config: Any = None) -> Any:
        report.add("TensorFlow session", None, _obeys_limits())
        # With no configuration of its own, a session takes the context's.
        return session, target, graph, config if config is None else _limited_copy(config)

    before(module.BaseSession, "__init__", limit)


def patch_device_lib(module: Any) -> None:
    # Listing the devices creates their allocators, whose limits then last as long as the process.
    def limit(session_config: Any = None) -> Any:
        default = sys.modules["tensorflow.core.protobuf.config_pb2"].ConfigProto()
        return (_limited_copy(session_config or default),)

    before(module, "list_local_devices", limit)


def _obeys_limits() -> bool:
    return not os.environ.get("TF_GPU_ALLOCATOR")


def _limit_devices(options: Any) -> None:
    if "GPUQ_JOB_CAP_MIB" not in os.environ:
        return
    if options.per_process_gpu_memory_fraction:  # TensorFlow refuses a share and a limit together
        _limit_share(options)
        return
    devices = options.experimental.virtual_devices
    for _ in _visible_devices(options)[len(devices) :]:
        devices.add()
    cap_mib = int(os.environ["GPUQ_JOB_CAP_MIB"])
    for device in devices:
        limits = list(device.memory_limit_mb) or [cap_mib]
        device.memory_limit_mb[:] = [limit * cap_mib // max(cap_mib, sum(limits)) for limit in limits]
        # With a priority on the first GPU, TensorFlow wants one beside every limit.
        if getattr(devices[0], "priority", None) and not device.priority:
            device.priority.extend(0 for _ in limits)


def _limited_copy(config: Any) -> Any:
    """A share, where possible: a list of limits must match the GPUs that the session turns out to use."""
    if "GPUQ_JOB_CAP_MIB" not in os.environ:
        return config
    copy = type(config)()
    copy.CopyFrom(config)
    if copy.gpu_options.experimental.virtual_devices:
        _limit_devices(copy.gpu_options)
    else:
        _limit_share(copy.gpu_options)
    return copy


def _limit_share(options: Any) -> None:
    asked = options.per_process_gpu_memory_fraction or 1.0
    options.per_process_gpu_memory_fraction = min(asked, float(os.environ["GPUQ_JOB_CAP_FRACTION"]))


def _visible_devices(options: Any) -> "list[int]":
    return [int(device) for device in options.visible_device_list.split(",") if device]


def _physical_devices(options: Any) -> "list[int]":
    splits = options.experimental.virtual_devices
    return [
        device
        for position, device in enumerate(_visible_devices(options))
        for _ in range(max(1, len(splits[position].memory_limit_mb)) if splits else 1)
    ]
