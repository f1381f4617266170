"""The environment that gives a job its GPUs and its caps."""

import json
import os
from collections.abc import Mapping, Sequence

from gpuq.units import MIB

HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")

# JSON, {name: [the submitter's value, ours]}: what it takes to undo a job's environment.
CHANGES = "GPUQ_JOB_CHANGES"
# JAX refuses to start with both names set, and only the old one works in every version.
_JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_NEW_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_CUPY_LIMIT = "CUPY_GPU_MEMORY_LIMIT"


def job_environment(
    submitted: Mapping[str, str],
    *,
    gpus: Sequence[int | str],
    capacities_mib: Sequence[int],
    reserved_mib: int | None,
    may_share: bool,
    context_mib: int,
    peaks_folder: str,
    uuids: Sequence[str] = (),
    preload: str | None = None,
    allowance_file: str | None = None,
) -> dict[str, str]:
    """`gpus` are as CUDA names them. `reserved_mib` is None for whole GPUs. `preload` is from preload.py."""
    environment = outside_job(submitted)
    cards = ",".join(map(str, gpus))
    own = {
        "GPUQ_JOB_GPUS": cards,
        "GPUQ_JOB_UUIDS": ",".join(uuids),
        "GPUQ_JOB_HOOK": HOOK_FOLDER,
        "GPUQ_JOB_PEAKS": peaks_folder,
    }
    if allowance_file:
        own |= {"GPUQ_JOB_ALLOWANCE": allowance_file, "GPUQ_JOB_CONTEXT_MIB": str(context_mib)}
    changes: dict[str, str | None] = {
        "CUDA_VISIBLE_DEVICES": cards,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    if gpus and preload and preload not in environment.get("LD_PRELOAD", ""):
        changes["LD_PRELOAD"] = ":".join(filter(None, [environment.get("LD_PRELOAD"), preload]))
    if gpus and (reserved_mib is not None or may_share):
        # JAX takes one fraction for all of the job's GPUs, so the fraction is of the largest.
        capacity_mib = max([1, *capacities_mib])
        room_mib = reserved_mib or capacity_mib
        # What a framework may allocate until its context is measured. A tiny reservation keeps half.
        limit_mib = max(room_mib - context_mib, room_mib // 2, 1)
        # Without a reservation, this lifts JAX's own limit of three quarters of the card.
        fraction = min(1.0, limit_mib / capacity_mib)
        own["GPUQ_JOB_CAP_FRACTION"] = str(fraction)
        asked = environment.get(_JAX_NEW_FRACTION) or environment.get(_JAX_FRACTION, "")
        changes["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        changes |= {_JAX_FRACTION: str(_lower(asked, fraction)), _JAX_NEW_FRACTION: None}
        if reserved_mib is not None:
            own["GPUQ_JOB_MEM_MIB"] = str(reserved_mib)
            own["GPUQ_JOB_CAP_MIB"] = str(limit_mib)
            changes[_CUPY_LIMIT] = str(_cupy_limit(environment, limit_mib, capacity_mib))

    own[CHANGES] = json.dumps({name: [environment.get(name), value] for name, value in changes.items()})
    # An empty entry would put the working directory on the path.
    search_path = os.pathsep.join(filter(None, [HOOK_FOLDER, environment.get("PYTHONPATH")]))
    kept = {name: value for name, value in environment.items() if name not in changes}
    changed = {name: value for name, value in changes.items() if value is not None}
    # gpuq's variables come first, so that a hooked process can copy this into os.environ and not be corrected midway.
    return own | kept | changed | {"PYTHONPATH": search_path}


def outside_job(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment without what an enclosing job was given. What its script set itself is kept."""
    outside = dict(environment)
    if CHANGES not in environment:
        return outside
    for name, (before, ours) in _recorded_changes(environment[CHANGES]).items():
        if outside.get(name) == ours:
            outside.pop(name, None)
            if before is not None:
                outside[name] = before
    entries = outside.pop("PYTHONPATH", "").split(os.pathsep)
    if search_path := os.pathsep.join(entry for entry in entries if entry != outside.get("GPUQ_JOB_HOOK")):
        outside["PYTHONPATH"] = search_path
    return {name: value for name, value in outside.items() if not name.startswith("GPUQ_JOB_")}


def _recorded_changes(text: str) -> dict[str, tuple[str | None, str | None]]:
    try:
        changes = {name: (before, ours) for name, (before, ours) in json.loads(text).items()}
    except ValueError, TypeError, AttributeError, RecursionError:
        return {}
    return {name: pair for name, pair in changes.items() if isinstance(pair[0], str | None)}


def _cupy_limit(environment: Mapping[str, str], limit_mib: int, capacity_mib: int) -> int:
    asked = environment.get(_CUPY_LIMIT, "")
    unit_bytes = capacity_mib * MIB / 100 if asked.endswith("%") else 1
    return round(_lower(asked.removesuffix("%"), limit_mib * MIB / unit_bytes) * unit_bytes)


def _lower(asked: str, limit: float) -> float:
    """The submitter's own limit where it is a stricter one."""
    try:
        return float(asked) if 0 < float(asked) < limit else limit
    except ValueError:
        return limit
