"""What a framework's error text says of its cause."""

import re
from collections.abc import Iterable

from gpuq.models.states import Reason

# An error that a script caught and got over is followed by more output than this.
LAST_LINES = 60

_NOT_A_FAILURE = re.compile(r"this is not a failure|\bW tensorflow|^W\d{4} |Warning:|^\W*(\w+\W+){0,8}WARN(ING)?\b")
_SIGNS = {
    Reason.OUT_OF_RAM: r"DefaultCPUAllocator: (can't allocate|not enough) memory|^\S*(?<!OutOf)MemoryError\b"
    r"|std::bad_alloc|OOM when allocating tensor.*by allocator (mkl)?cpu",
    Reason.OUT_OF_MEMORY: r"CUDA out of memory|CUDA (driver )?error: out of memory|CU[A-Z]+_STATUS_ALLOC_FAILED"
    r"|OOM when allocating tensor|Dst tensor is not initialized|cudaErrorMemoryAllocation|would exceed allowed memory"
    r"|(RESOURCE_EXHAUSTED|Resource exhausted|ResourceExhaustedError).*([Oo]ut of memory|[Ff]ailed to allocate)"
    r"|^failed to allocate memory|Out of memory (allocating|while trying to allocate)|^torch\.(cuda\.)?OutOfMemoryError"
    r"|is less than desired GPU memory utilization",
    Reason.UNSUPPORTED_GPU: r"no kernel image is available",
}
# Libraries say these when they find no room for a workspace or a handle, and for other causes too.
_PERHAPS_OUT_OF_MEMORY = re.compile(
    r"Unable to find a valid cuDNN algorithm|(FIND|GET) was unable to find an engine|No algorithm worked"
    r"|Failed to get convolution algorithm|DNN library initialization failed|ResourceExhaustedError"
    r"|CU(BLAS|DNN)_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)"
)
# TensorFlow raises ResourceExhaustedError for these too.
_OTHER_RESOURCE = re.compile(r"No space left on device|Disk quota exceeded|Too many open files|File too large")
_ANOTHER_ERROR = re.compile(r"^[\w.]+(Error|Exception)(:|$)")
_RELAYED_ERROR = re.compile(r"ChildFailedError|CalledProcessError|ProcessExitedException")
# JAX prints a list of its largest buffers under the error, and a note under that.
_JAX_REPORT = re.compile(r"^BufferAssignment (OOM Debugging|stats)|^Peak buffers:")
_JAX_REPORT_LINE = re.compile(r"^\s|^$|^-+$|^For simplicity, JAX has removed")
_TRIED = re.compile(
    r"(?:Tried to allocate|Requested +:|trying to allocate|Out of memory allocating) ([0-9][0-9,]{0,20}(?:\.[0-9]+)?) ?"
    r"(bytes|[KMG]iB)"
)
_BYTES_IN = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_RANK = re.compile(r"^\[rank\d+\]: ")


def diagnose(log_tail: str, near_cap: bool = False) -> Reason | None:
    """Goes by the last error, since scripts catch these and carry on."""
    lines = _without_jax_reports(_RANK.sub("", line[:2000]) for line in log_tail.splitlines())
    # A launcher adds a long report of its own under the error of the process that failed.
    relayed = any(_RELAYED_ERROR.search(line) for line in lines)
    for line in reversed(lines if relayed else lines[-LAST_LINES:]):
        if _NOT_A_FAILURE.search(line):
            continue
        if _OTHER_RESOURCE.search(line):
            return None
        for reason, sign in _SIGNS.items():
            if re.search(sign, line):
                return reason
        if near_cap and _PERHAPS_OUT_OF_MEMORY.search(line):
            return Reason.OUT_OF_MEMORY
        if _ANOTHER_ERROR.search(line) and not _RELAYED_ERROR.search(line) and not relayed:
            return None
    return None


def _without_jax_reports(lines: Iterable[str]) -> list[str]:
    kept, in_report = [], False
    for line in lines:
        in_report = bool(_JAX_REPORT.search(line) or (in_report and _JAX_REPORT_LINE.search(line)))
        if not in_report:
            kept.append(line)
    return kept


def tried_bytes(text: str) -> int | None:
    """The size of the last allocation that failed."""
    sizes = [float(size.replace(",", "")) * _BYTES_IN[unit] for size, unit in _TRIED.findall(text)]
    return round(sizes[-1]) if sizes else None
