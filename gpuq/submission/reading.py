"""What a dry run says about how a submission was read."""

from typing import Any

from gpuq.moments import format_moment
from gpuq.scheduler.estimator import program_name
from gpuq.submission.command import Draft
from gpuq.text import count
from gpuq.units import format_duration, format_size


def as_read(draft: Draft) -> dict[str, Any]:
    """For JSON. None means that the default will hold."""
    spec = draft.spec
    return {
        "name": spec.name or program_name(draft.argv),
        "time_s": spec.time_s,
        "gpu_count": 1 if spec.gpus is None else spec.gpus,
        "gpu_type": spec.gpu_type,
        "mem": spec.mem,
        "ram_mib": spec.ram_mib,
        "tasks": int(draft.batch.variables["SLURM_TASKS_PER_NODE"]) if draft.batch else 1,
        "array": list(map(int, draft.array[0])) if draft.array else None,
        "max_running": spec.max_running or (draft.array[1] if draft.array else None),
        "folder": draft.chdir or draft.submit_folder,
        "output": spec.output,
        "error": draft.batch.error if draft.batch else None,
        "begin_at": spec.begin_at,
    }


def describe_reading(draft: Draft) -> str:
    read, spec = as_read(draft), draft.spec
    gpus = count(read["gpu_count"], "GPU") + (f" ({spec.gpu_type})" if spec.gpu_type else "")
    memory = format_size(spec.mem) if isinstance(spec.mem, int) else spec.mem or "not stated"
    indices = read["array"]
    parts = [
        f"name {read['name']}",
        f"time limit {format_duration(spec.time_s)}" if spec.time_s else "no time limit",
        f"{gpus}, GPU memory {memory}" if read["gpu_count"] else "no GPU",
        f"RAM {format_size(spec.ram_mib)}" if spec.ram_mib else "no RAM limit",
        read["tasks"] > 1 and count(read["tasks"], "task"),
        indices and f"an array of {len(indices):,}, from {indices[0]} to {indices[-1]}",
        read["max_running"] and f"{read['max_running']:,} at a time",
        draft.batch and draft.batch.signal and f"signal {draft.batch.signal}",
        spec.begin_at and f"not before {format_moment(spec.begin_at)}",
        spec.output and f"output {spec.output}",
        read["error"] and f"errors {read['error']}",
    ]
    return f"Read as: {'; '.join(str(part) for part in parts if part)}."
