from typing import Any

import pytest

from gpuq.caps.diagnosis import diagnose
from gpuq.execution.exit_classification import Exit, classify_exit, cut_short
from gpuq.execution.out_of_memory import outgrown_mib
from gpuq.models.attempt_files import ControlFile
from gpuq.models.job import Attempt, Job, Result, Stop
from gpuq.models.states import Reason, State
from gpuq.models.usage import FrameworkPeak, GpuUsage, Limit, OutOfMemory, Usage
from tests.scheduler.attempts import attempt, job
from tests.scheduler.lab import CAPACITY, HOUR, G

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
ASYNC_OOM = """torch.cuda.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : 1.00 GiB
Requested               : 4.88 GiB
"""
JAX_OOM = (
    "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.\n"
    "BufferAssignment OOM Debugging.\nBufferAssignment stats:\n      parameter allocation:    2.00GiB\nPeak buffers:\n"
    + "\tBuffer 1:\n\t\tSize: 8.00GiB\n\t\tXLA Label: fusion\n\t\tShape: f32[4]\n\t\t=====\n\n\n" * 15
    + "--------------------\nFor simplicity, JAX has removed its internal frames from the traceback.\n"
)


MIXED = CAPACITY, 24484


def out_of_memory(record: Job, seconds: float = 60, peak_mib: int | None = None, blame: str | None = None) -> Result:
    """Known from the log alone. By default the job had filled what it was given."""
    peak_mib = (record.attempt.reserved_mib or CAPACITY) - 100 if peak_mib is None else peak_mib
    usage = Usage(gpus={0: GpuUsage(peak_mib=peak_mib)})
    return classify_exit(record, Exit(code=1, seconds=seconds, log_tail=OOM), ControlFile(crowded_by=blame), usage)


def reported(record: Job, held_mib: int, tried_mib: int, limit: Limit, code: int = 1, **changes: Any) -> Attempt:
    """Known from the hook alone. `changes` are the failure's, the control file's and the usage's."""
    failure = OutOfMemory(
        tried_mib=tried_mib, live_mib=held_mib, held_mib=held_mib, limit=limit, went_on=changes.pop("went_on", False)
    )
    peak = FrameworkPeak(framework="PyTorch", tensors_mib=held_mib, total_mib=held_mib, out_of_memory=failure)
    usage = Usage(framework=peak, shared=changes.pop("shared", False))
    result = classify_exit(record, Exit(code=code, seconds=60), ControlFile(**changes), usage)
    return record.attempt.but(usage=usage, result=result)


def on_mixed_cards(reserved_mib: int | None = None, auto: bool = False, **changes: Any) -> Job:
    return job(reserved_mib, auto, attempts=(attempt(reserved_mib=reserved_mib, suitable_mib=MIXED, **changes),))


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (OOM, Reason.OUT_OF_MEMORY),
        (f"[rank1]: {OOM}\n" + "report\n" * 90 + "errors.ChildFailedError:", Reason.OUT_OF_MEMORY),
        ("ResourceExhaustedError: OOM when allocating tensor by allocator GPU_0_bfc", Reason.OUT_OF_MEMORY),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate", Reason.OUT_OF_MEMORY),
        ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8 bytes", Reason.OUT_OF_MEMORY),
        ("ResourceExhaustedError: OOM when allocating tensor on CPU:0 by allocator cpu", Reason.OUT_OF_RAM),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", Reason.OUT_OF_RAM),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74 GiB", Reason.OUT_OF_RAM),
        ("RuntimeError: CUDA error: no kernel image is available for execution", Reason.UNSUPPORTED_GPU),
        ("2026-01-01 10:00:00: W tensorflow/core/op_kernel.cc] OOM when allocating tensor", None),
        (f"{OOM}\nretrying with a smaller batch\nKeyError: 'label'", None),
        (f"{OOM}\n" + "step\n" * 100, None),
        (ASYNC_OOM, Reason.OUT_OF_MEMORY),
        (JAX_OOM, Reason.OUT_OF_MEMORY),
        (JAX_OOM + "step\n" * 100, None),
        (JAX_OOM + "KeyError: 'label'", None),
        ("ResourceExhaustedError: {{function_node Mul}} failed to allocate memory [Op:Mul]", Reason.OUT_OF_MEMORY),
    ],
)
def test_the_last_error_in_the_log_is_the_cause(log: str, reason: Reason | None) -> None:
    assert diagnose(log) is reason


@pytest.mark.parametrize(
    "log",
    [
        "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution",
        "RuntimeError: FIND was unable to find an engine to execute this computation",
        "RuntimeError: GET was unable to find an engine to execute this computation",
        "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "UnknownError: Failed to get convolution algorithm. This is probably because cuDNN failed to initialize",
    ],
)
@pytest.mark.parametrize(
    ("reserved", "peak", "reason"),
    [(4 * G, 3800, Reason.OUT_OF_MEMORY), (4 * G, G, Reason.ERROR), (None, 10 * G, Reason.OUT_OF_MEMORY)],
)
def test_an_ambiguous_error_counts_only_near_the_cap(log: str, reserved: int | None, peak: int, reason: Reason) -> None:
    usage = Usage(gpus={0: GpuUsage(peak_mib=peak)})
    assert classify_exit(job(reserved), Exit(code=1, seconds=1, log_tail=log), ControlFile(), usage).reason is reason


@pytest.mark.parametrize("cause", ["No space left on device", "Disk quota exceeded", "Too many open files"])
def test_tensorflows_other_exhausted_resources_are_not_gpu_memory(cause: str) -> None:
    for log in (
        f"ResourceExhaustedError: ckpt/part-0; {cause}",
        f"ResourceExhaustedError: Graph error:\nckpt; {cause}",
    ):
        assert diagnose(log, near_cap=True) is None


def test_a_job_that_exits_cleanly_succeeded_whatever_it_printed() -> None:
    assert classify_exit(job(), Exit(code=0, seconds=1, log_tail=OOM), ControlFile(), Usage()).state is State.SUCCEEDED


def test_a_signal_gives_the_shells_exit_code() -> None:
    result = classify_exit(job(), Exit(code=-9, seconds=1), ControlFile(), Usage())
    assert (result.exit_code, result.message) == (137, "killed by signal 9 (Killed)")


@pytest.mark.parametrize(("reserved", "advice"), [(4 * G, "--mem 7G"), (8 * G, "--mem whole")])
def test_a_declared_size_fails_with_the_figure_to_try(reserved: int, advice: str) -> None:
    result = out_of_memory(job(reserved))
    assert (result.reason, result.again) == (Reason.OUT_OF_MEMORY, None)
    assert f"gpuq rerun 7 {advice}" in (result.message or "")


def test_an_automatic_size_is_restarted_unless_it_had_a_whole_card() -> None:
    assert out_of_memory(job(3 * G, auto=True)).again == "restart"
    assert out_of_memory(job(None, auto=True)).again is None


def test_a_long_attempt_is_held_unless_it_asked_for_retries() -> None:
    result = out_of_memory(job(3 * G, auto=True), seconds=HOUR)
    assert result.again == "hold"
    assert "`gpuq release 7`" in (result.message or "")
    assert out_of_memory(job(3 * G, auto=True, retries=1), seconds=HOUR).again == "restart"


@pytest.mark.parametrize(("earlier", "again"), [(2, "restart"), (3, "hold")])
def test_there_are_at_most_three_restarts(earlier: int, again: str | None) -> None:
    restarted = attempt(result=Result(state=State.FAILED, again="restart"))
    record = job(auto=True, attempts=(*[restarted] * earlier, attempt(reserved_mib=G)))
    assert out_of_memory(record).again == again


def test_others_are_blamed_only_if_the_job_kept_to_its_reservation() -> None:
    blame = "bob's job 3 held 9G of GPU 0"
    within = out_of_memory(job(4 * G), peak_mib=2 * G, blame=blame)
    assert (within.reason, within.again) == (Reason.CROWDED_OUT, "restart")
    assert blame in (within.message or "")
    assert out_of_memory(job(4 * G), peak_mib=5 * G, blame=blame).reason is Reason.OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("reason", "again"),
    [(Reason.LOST, "retry"), (Reason.TIMEOUT, "retry"), (Reason.CANCELLED, None), (Reason.NOT_STARTED, None)],
)
def test_retries_are_spent_only_where_another_try_could_help(reason: Reason, again: str | None) -> None:
    assert cut_short(job(retries=1), Stop(reason=reason, message=""), 5).again == again


def test_the_advice_leaves_room_for_the_allocation_that_failed() -> None:
    message = out_of_memory(job(2 * G), peak_mib=2 * G).message
    assert message and "--mem 5G" in message


@pytest.mark.parametrize("code", [0, 1])
def test_an_automatic_job_that_ran_out_is_restarted_whatever_its_output_and_exit_code(code: int) -> None:
    ended = reported(job(2 * G, auto=True), G, 4 * G, "cap", code, crowded_by="bob's job 3 held 9G of GPU 0")
    assert ended.result and ended.result.again == "restart" and "bob" not in str(ended.result.message)
    assert outgrown_mib(ended) == 5 * G


def test_a_clean_exit_stands_if_the_size_was_declared_or_the_job_went_on() -> None:
    for ended in reported(job(2 * G), G, 4 * G, "cap", 0), reported(job(2 * G, True), G, 4 * G, "cap", 0, went_on=True):
        assert ended.result and ended.result.state is State.SUCCEEDED and "ran out" in str(ended.result.message)
        assert outgrown_mib(ended) == 5 * G


def test_an_automatic_job_on_a_whole_card_is_restarted_if_there_is_more_to_be_had() -> None:
    def again(record: Job, tried_mib: int, **changes: Any) -> tuple[str | None, int | None]:
        ended = reported(record, 2 * G, tried_mib, "card", **changes)
        assert ended.result
        return ended.result.again, outgrown_mib(ended)

    assert again(job(auto=True), 4 * G, shared=True) == ("restart", 6 * G)
    assert again(job(auto=True), 4 * G, reserved_mib=3 * G)[0] == "restart"
    assert again(on_mixed_cards(auto=True), 13 * G) == ("restart", 15 * G)
    assert again(on_mixed_cards(auto=True), 30 * G)[0] is None
    assert again(job(auto=True), 13 * G)[0] is None


@pytest.mark.parametrize(
    ("record", "advice"),
    [
        (on_mixed_cards(), "--mem 17G"),
        (on_mixed_cards(8 * G), "--mem 17G"),
        (on_mixed_cards(20 * G, capacities_mib=MIXED[1:]), "--mem 22G"),
        (job(), "use a smaller batch"),
    ],
)
def test_the_advice_reaches_the_larger_card(record: Job, advice: str) -> None:
    result = reported(record, 2 * G, 13 * G, "cap" if record.attempt.reserved_mib else "card").result
    assert result and advice in str(result.message)


def test_a_whole_gpu_job_that_runs_out_late_beside_a_paused_one_is_held() -> None:
    usage = Usage(gpus={0: GpuUsage(peak_mib=8 * G)}, shared=True)
    assert classify_exit(job(), Exit(code=1, seconds=3000, log_tail=OOM), ControlFile(), usage).again == "hold"


def test_a_job_that_fails_below_its_reservation_is_never_told_to_ask_for_more() -> None:
    results = [
        reported(job(6 * G), 450, 5 * G, "card").result,
        reported(job(6 * G), 450, 2 * G, "script").result,
        reported(job(), 450, 2 * G, "card", shared=True).result,
        out_of_memory(job(6 * G), peak_mib=0),
    ]
    causes = ["the cause is not known", "its own script", "a paused job", "the cause is not known"]
    for result, cause, again in zip(results, causes, ["restart", None, "restart", None], strict=True):
        assert result and cause in str(result.message) and "--mem" not in str(result.message)
        assert result.again == again
