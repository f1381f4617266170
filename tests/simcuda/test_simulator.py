"""simcuda behaves like CUDA where gpuq can tell the difference. The scripts run outside the queue."""

import json
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.box import CAPACITY_MIB, ROOT, until

pytestmark = pytest.mark.simcuda

CONTEXT_MIB = 450
ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]

PRELUDE = """
    import ctypes, json, os, sys, threading, time
    runtime, nvml = ctypes.CDLL(None), ctypes.CDLL("libnvidia-ml.so.1")

    def used():
        '''The MiB that processes hold on each card of the box, as NVML has it.'''
        nvml.nvmlInit_v2()
        card, count, cards = ctypes.c_void_p(), ctypes.c_uint(), []
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        for index in range(count.value):
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card))
            memory = (ctypes.c_uint64 * 5)(0x02000028)  # version, total, reserved, free, used
            nvml.nvmlDeviceGetMemoryInfo_v2(card, memory)
            cards.append((memory[1] - memory[2] - memory[3]) >> 20)
        return cards

    def say(value): print(json.dumps(value), flush=True)
    def allocate(mib, device="cuda"): return torch.ones(mib * 2**18, device=device)
"""
# Each line of input asks for that many seconds of work at SLOW_KERNELS' pace, and is answered with the time taken.
WORKER = """
    say(runtime.cudaFree(None))
    for line in sys.stdin:
        start = time.monotonic()
        for _ in range(100 * int(line)):
            runtime.cudaLaunchKernel()
        runtime.cudaDeviceSynchronize()
        say(time.monotonic() - start)
"""
SLOW_KERNELS = {"SIMCUDA_KERNEL_US": "10000", "CUDA_VISIBLE_DEVICES": "1"}


@pytest.fixture
def box(cuda_box):
    return cuda_box()


def start(box, script, **variables):
    source = textwrap.dedent(PRELUDE) + textwrap.dedent(script)
    return box.popen("python", "-c", source, env=variables, stdin=subprocess.PIPE)


def run(box, script, **variables):
    """Returns what the script said."""
    child = start(box, script, **variables)
    said, errors = child.communicate()
    assert child.returncode == 0, errors
    return [json.loads(line) for line in said.splitlines()]


def ask(worker, seconds):
    print(seconds, file=worker.stdin, flush=True)


def answer(worker):
    return json.loads(worker.stdout.readline())


def lines(box):
    return [(line["event"], line["gpus"], line["mib"]) for line in box.ledger()]


def test_a_process_that_never_uses_cuda_does_not_notice_the_preload(box):
    shell = box.popen("sh", "-c", "cat /proc/$$/maps; exit 3", env={"LD_LIBRARY_PATH": ""})
    maps, errors = shell.communicate()
    assert (shell.returncode, errors) == (3, "")
    assert "libsimcuda.so" in maps and "libcuda.so" not in maps
    assert box.ended(box.submit("true")).state == "succeeded"
    for daemon in box.processes("daemon"):
        assert "libsimcuda.so" in Path(f"/proc/{daemon.pid}/maps").read_text()
    assert box.ledger() == []


def test_the_ledger_has_a_start_and_an_end_with_the_cards_and_the_peak(box):
    script = """
        import torch
        allocate(1000, "cuda:0"), allocate(2000, "cuda:2")
        torch.cuda.empty_cache()
    """
    run(box, script, CUDA_VISIBLE_DEVICES="3,2,1", SIMCUDA_TAG="mine")
    assert lines(box) == [("start", [3], CONTEXT_MIB), ("end", [3, 1], 2000 + CONTEXT_MIB)]
    assert {line["tag"] for line in box.ledger()} == {"mine"}


def test_a_child_can_use_cuda_only_if_it_was_forked_before_the_start(box):
    script = """
        def in_child():
            if not os.fork():
                os._exit(runtime.cudaFree(None))
            return os.waitstatus_to_exitcode(os.wait()[1])
        say([in_child(), runtime.cudaFree(None), in_child()])
    """
    assert run(box, script) == [[0, 0, 3]]
    assert [line["event"] for line in box.ledger()] == ["start", "end", "start", "end"]


@pytest.mark.parametrize(
    ("call", "makes_one"),
    [
        ("cudaGetDeviceCount(buffer)", False),
        ("cudaGetDeviceProperties(buffer, 0)", False),
        ("cudaGetDevice(buffer)", False),
        ("cudaSetDevice(0)", True),
        ("cudaFree(None)", True),
        ("cudaMemGetInfo(buffer, buffer)", True),
        ("cudaHostAlloc(buffer, 8, 0)", True),
        ("cudaStreamCreate(buffer)", True),
    ],
)
def test_which_calls_make_a_context(box, call, makes_one):
    script = f"buffer = ctypes.create_string_buffer(4096); say(runtime.{call}); say(used())"
    said = run(box, script, CUDA_VISIBLE_DEVICES="2", SIMCUDA_CONTEXT_MIB="700")
    assert said == [0, [0, 0, 700 * makes_one, 0]]
    assert bool(box.ledger()) == makes_one


def test_freeing_from_another_thread_makes_a_context_on_that_threads_device(box):
    script = """
        pointer = ctypes.c_void_p()
        runtime.cudaSetDevice(1)
        runtime.cudaMalloc(ctypes.byref(pointer), 100 << 20)
        say(used())
        thread = threading.Thread(target=runtime.cudaFree, args=[pointer])
        thread.start()
        thread.join()
        say(used())
    """
    assert run(box, script) == [[0, CONTEXT_MIB + 100, 0, 0], [CONTEXT_MIB, CONTEXT_MIB, 0, 0]]


def test_pytorch_starts_cuda_and_learns_which_card_it_has_without_a_context(box):
    script = """
        import torch
        def driver_says(): return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        card, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(96)
        nvml.nvmlInit_v2()
        nvml.nvmlDeviceGetHandleByIndex_v2(2, ctypes.byref(card))
        nvml.nvmlDeviceGetUUID(card, uuid, 96)
        os.environ["CUDA_VISIBLE_DEVICES"] = uuid.value.decode()
        say([driver_says(), torch.cuda.is_available(), driver_says()])
        seen = torch.cuda.get_device_properties(0)
        say([f"GPU-{seen.uuid}" == uuid.value.decode(), seen.pci_bus_id, seen.total_memory >> 20])
        say(used())
    """
    assert run(box, script) == [[3, True, 0], [True, 4, CAPACITY_MIB], [0, 0, 0, 0]]


def test_broken_cuda_gives_pytorchs_own_error(box):
    box.fault("no-cuda")
    child = start(box, "import torch; say(torch.cuda.is_available()); allocate(1)")
    said, errors = child.communicate()
    assert said == "false\n" and "RuntimeError: CUDA unknown error" in errors


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_an_allocator_books_its_pool_and_outlives_an_out_of_memory(box, allocator):
    script = """
        import torch
        def show(): say([used()[0], torch.cuda.memory_reserved() >> 20])
        kept = allocate(3000)
        show()
        try:
            allocate(9000)
        except torch.OutOfMemoryError:
            say(allocate(1).sum().item())
        del kept
        torch.cuda.empty_cache()
        show()
    """
    (held, pool), after_the_error, emptied = run(box, script, PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert 3000 <= pool <= 3032 and held == pool + CONTEXT_MIB
    assert after_the_error == 0
    assert emptied == [CONTEXT_MIB, 0]


def test_work_takes_time_shows_as_utilisation_and_is_slower_on_a_shared_card(box):
    first, second = start(box, WORKER, **SLOW_KERNELS), start(box, WORKER, **SLOW_KERNELS)
    assert answer(first) == answer(second) == 0
    ask(first, 1)
    assert 1 <= answer(first) < 1.5
    ask(second, 600)
    until(lambda: (box.status().gpus[1].util or 0) >= 80, "the card to look busy")
    ask(first, 1)
    assert answer(first) > 1.6


def test_a_lost_gpu_fails_launches_from_then_on(box):
    script = """
        import torch
        tensor = allocate(1)
        say("working")
        for attempt in range(2):
            try:
                while True:
                    tensor += 1
            except RuntimeError as error:
                say(str(error).splitlines()[0])
    """
    child = start(box, script, CUDA_VISIBLE_DEVICES="1")
    assert answer(child) == "working"
    box.fault("lost-1")
    assert answer(child) == answer(child) == "CUDA error: unspecified launch failure"


def test_values_are_zeros_except_for_small_copies_since_the_last_kernel(box):
    script = """
        import torch
        tensor = torch.tensor([3.0, 4.0]).cuda()
        say([tensor.tolist(), tensor[1].item()])
        tensor += 1
        say([tensor.tolist(), tensor.prod().item(), str(tensor)])
    """
    assert run(box, script) == [[[3, 4], 4], [[0, 0], 0, "tensor([0., 0.], device='cuda:0')"]]


def test_a_data_loader_forks_and_pins_memory(box):
    script = """
        import torch
        kept = allocate(500)
        loader = torch.utils.data.DataLoader(
            range(16), batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context="fork"
        )
        say([[batch.is_pinned(), batch.cuda(non_blocking=True)[0].item()] for batch in loader])
        say(torch.ones(1).is_pinned())
    """
    assert run(box, script) == [[[True, 0], [True, 8]], False]
    assert [line["event"] for line in box.ledger()] == ["start", "end"]


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_graph_takes_its_time_when_replayed_and_events_measure_it(box, allocator):
    script = """
        import torch
        tensor, graph = allocate(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            say(torch.cuda.is_current_stream_capturing())
            for _ in range(30):
                tensor += 1
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            start.record()
            graph.replay()
            end.record()
        end.synchronize()
        say(start.elapsed_time(end))
    """
    capturing, milliseconds = run(box, script, PYTORCH_CUDA_ALLOC_CONF=allocator, **SLOW_KERNELS)
    assert capturing and 300 <= milliseconds < 1000


def test_convolutions_run_with_cudnn(box):
    script = """
        import torch
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8)).cuda()
        for torch.backends.cudnn.benchmark in (False, True):
            result = model(torch.empty(2 + torch.backends.cudnn.benchmark, 3, 32, 32, device="cuda"))
            result.sum().backward()
            say(result.grad_fn.name())
    """
    assert run(box, script) == ["CudnnBatchNormBackward0"] * 2


def test_the_allocators_figures_are_the_readmes(box):
    said, errors = box.popen("python", ROOT / "simcuda/train.py", "resnet18", 128).communicate()
    assert "tensors peak 2839 MiB, pool 3984; between steps 135 live, pool 168 once emptied" in said, errors
    assert "| `resnet18 128` | 2,839 | 3,984 | 168 |" in (ROOT / "simcuda/README.md").read_text()
