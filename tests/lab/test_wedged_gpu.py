from tests.box import until

# The simulated driver lacks this fault, so it is put into the binding that the sampler loads.
WEDGE = """
import os, sys
if "gpuq.machine.sampler_process" in sys.orig_argv:
    import pynvml

    def performance_state(handle):
        if os.path.exists({marker!r}) and pynvml.nvmlDeviceGetIndex(handle) == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_RESET_REQUIRED)
        return 0

    pynvml.nvmlDeviceGetPerformanceState = performance_state
"""


def test_a_gpu_that_needs_a_reset_gets_no_job_though_its_memory_reads_as_free(make_box):
    box = make_box([24576, 11264])
    marker = box.work / "wedged"
    marker.touch()
    (box.work / "sitecustomize.py").write_text(WEDGE.format(marker=str(marker)))
    box.environment["PYTHONPATH"] = str(box.work)
    assert box.ended(box.start().queue(["true"], 1024)).gpus == (1,)
    assert [gpu.unavailable for gpu in box.status().gpus] == ["in need of a reset", None]
    marker.unlink()
    until(lambda: not box.status().gpus[0].unavailable, "the card to come back")
