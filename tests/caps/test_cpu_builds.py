"""The hook against real frameworks, without a GPU. Run by scripts/test-frameworks."""

import re
from pathlib import Path
from typing import Any

import pytest

from gpuq.models.usage import FrameworkPeak

from .jobs import EXAMPLES, FRAMEWORKS_PYTHON, Job, require

pytestmark = pytest.mark.slow

# TensorFlow's Python side is shown two GPUs, and what it hands to its C++ side is printed.
TENSORFLOW_WITH_GPUS = """
    import tensorflow as tf
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.client import _pywrap_device_lib, device_lib, pywrap_tf_session

    def spy(module, name, config_of):
        function = getattr(module, name)
        def show_then_call(*arguments, **named):
            options = tf.compat.v1.ConfigProto.FromString(config_of(*arguments, **named)).gpu_options
            limits = [list(device.memory_limit_mb) for device in options.experimental.virtual_devices]
            print(limits, options.per_process_gpu_memory_fraction)
            return function(*arguments, **named)
        setattr(module, name, show_then_call)

    spy(pywrap_tfe, "TFE_ContextOptionsSetConfig", lambda options, config: config)
    spy(pywrap_tf_session, "TF_NewSessionOptions", lambda target, config: config.SerializeToString())
    spy(_pywrap_device_lib, "list_devices", lambda config: config)
    names = [b"/physical_device:CPU:0", b"/physical_device:GPU:0", b"/physical_device:GPU:1"]
    pywrap_tfe.TF_ListPhysicalDevices = lambda: names
    gpus = tf.config.list_physical_devices("GPU")
"""
GROWTH = "for gpu in gpus: tf.config.experimental.set_memory_growth(gpu, True)"
SPLIT = """
    parts = [tf.config.LogicalDeviceConfiguration(memory_limit=mib) for mib in (6000, 2000)]
    tf.config.set_logical_device_configuration(gpus[0], parts)
"""
INITIALISE = "tf.constant(1)"


def job_with(framework: str, folder: Path, **changes: Any) -> Job:
    require(framework)
    return Job(folder, FRAMEWORKS_PYTHON, **changes)


@pytest.mark.parametrize(("framework", "example"), [("torch", "pytorch"), ("tensorflow", "tensorflow")])
def test_the_example_learns(tmp_path: Path, framework: str, example: str) -> None:
    job = job_with(framework, tmp_path, gpus=[], capacities_mib=[])
    done = job.execute(job.python, str(EXAMPLES / f"train_{example}.py"), "--epochs", "2", "--width", "64")
    first, second = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert second < first
    assert job.peak() is None


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        pytest.param([GROWTH, INITIALISE, GROWTH], "[[4000.0], [4000.0]] 0.0", id="growth"),
        pytest.param(["tf.config.set_visible_devices(gpus[1], 'GPU')", INITIALISE], "[[4000.0]] 0.0", id="one"),
        pytest.param(["tf.config.set_visible_devices([], 'GPU')", INITIALISE], "[] 0.0", id="none"),
        pytest.param([SPLIT, INITIALISE], "[[3000.0, 1000.0], [4000.0]] 0.0", id="split"),
        pytest.param(["tf.compat.v1.Session()"], "[[4000.0], [4000.0]] 0.0", id="session"),
        pytest.param(["device_lib.list_local_devices()"], "[] 0.4", id="listing"),
    ],
)
def test_tensorflow_starts_with_the_limit(tmp_path: Path, script: list[str], printed: str) -> None:
    assert job_with("tensorflow", tmp_path).run(TENSORFLOW_WITH_GPUS, *script).stdout == printed + "\n"


def test_a_tensorflow_priority_on_one_gpu_is_matched_beside_the_added_limit(tmp_path: Path) -> None:
    script = """
        from tensorflow.python.eager import context
        part = tf.config.LogicalDeviceConfiguration(memory_limit=1000, experimental_priority=-1)
        tf.config.set_logical_device_configuration(gpus[0], [part])
        print([list(gpu.priority) for gpu in context.get_config().gpu_options.experimental.virtual_devices])
    """
    assert job_with("tensorflow", tmp_path).run(TENSORFLOW_WITH_GPUS, script).stdout == "[[-1], [0]]\n"


def test_tensorflow_imported_before_a_reservation_starts_with_the_limit(tmp_path: Path) -> None:
    done = job_with("tensorflow", tmp_path).run_unreserved(TENSORFLOW_WITH_GPUS, "reserve()", INITIALISE)
    assert done.stdout == "[[4000.0], [4000.0]] 0.0\n"


def test_a_tensorflow_session_with_its_own_configuration_gets_a_share(tmp_path: Path) -> None:
    script = """
        for share in 0, 0.1, 0.9:
            config = tf.compat.v1.ConfigProto(gpu_options={"per_process_gpu_memory_fraction": share})
            tf.compat.v1.Session(config=config)
            assert config.gpu_options.per_process_gpu_memory_fraction == share
    """
    done = job_with("tensorflow", tmp_path).run(TENSORFLOW_WITH_GPUS, script)
    assert done.stdout == "[] 0.4\n[] 0.1\n[] 0.4\n"


def test_tensorflow_on_whole_gpus_has_a_peak_and_no_limit(tmp_path: Path) -> None:
    peaks = """
        mib = {"GPU:0": 100, "GPU:1": 700}
        pywrap_tfe.TFE_GetMemoryInfo = lambda context, device: {"peak": mib[device] * 2**20}
        pywrap_tfe.TFE_ResetMemoryStats = lambda context, device: mib.update({device: 0})
        tf.constant(1)
        tf.config.experimental.reset_memory_stats("GPU:1")
    """
    job = job_with("tensorflow", tmp_path, reserved_mib=None)
    assert job.run(TENSORFLOW_WITH_GPUS, peaks).stdout == "[] 0.0\n"
    assert job.peak() == FrameworkPeak(framework="TensorFlow", tensors_mib=700, total_mib=1200, need_mib=1524)


def test_pytorch_is_capped_when_it_starts_cuda_and_not_before(tmp_path: Path) -> None:
    script = """
        import types
        from importlib.machinery import ExtensionFileLoader

        # The hook wraps this function as PyTorch is imported, so its stand-in has to be there by then.
        def load(loader, module, real=ExtensionFileLoader.exec_module):
            real(loader, module)
            if module.__name__ == "torch._C":
                module._cuda_setMemoryFraction = print
        ExtensionFileLoader.exec_module = load

        import torch
        assert not torch.cuda.is_initialized()
        # The calls into CUDA that need a GPU.
        torch.cuda._cudart = object()
        torch.cuda._queued_calls[:] = [call for call in torch.cuda._queued_calls if "gpuq" in repr(call[0])]
        torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(total_memory=10000 * 2**20)
        torch._C._cuda_init = lambda: None
        torch._C._cuda_getDeviceCount = lambda: 2
        torch._C._cuda_getMemoryFraction = lambda device: [1.0, 0.25][device]
        torch.cuda.init()
    """
    assert job_with("torch", tmp_path).run(script).stdout == "0.4 0\n0.25 1\n"


@pytest.mark.parametrize(
    ("variables", "fraction"),
    [
        ({}, 0.4),
        ({"XLA_CLIENT_MEM_FRACTION": "0.1"}, 0.1),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, 0.4),
    ],
)
def test_jax_is_held_to_the_cap(tmp_path: Path, variables: dict[str, str], fraction: float) -> None:
    script = """
        import jax, jaxlib.xla_client
        options = jaxlib.xla_client.generate_pjrt_gpu_plugin_options()
        print(options["memory_fraction"], options["preallocate"], jax.numpy.ones(3).sum())
    """
    job = job_with("jax", tmp_path, submitted={"JAX_PLATFORMS": "cpu"})
    assert job.run(f"import os; os.environ.update({variables})", script).stdout == f"{fraction} False 3.0\n"
    assert job.peak() is None


def test_jax_has_a_peak_once_a_gpu_backend_starts(tmp_path: Path) -> None:
    script = """
        import jax
        from jax._src import xla_bridge

        class Disguised:
            def __init__(self, real, **changes):
                self.__dict__.update(changes, real=real)
            def __getattr__(self, name):
                return getattr(self.real, name)

        # The CPU backend poses as a GPU, so every other name that the hook reads is JAX's own.
        cpu = xla_bridge._backend_factories["cpu"].factory()
        stats = {"peak_bytes_in_use": 300 * 2**20, "peak_pool_bytes": 512 * 2**20}
        device = Disguised(cpu.local_devices()[0], memory_stats=lambda: stats)
        gpu = Disguised(cpu, platform="gpu", local_devices=lambda: [device])
        xla_bridge.register_backend_factory("disguised", lambda: gpu)
        xla_bridge.backends()
    """
    job = job_with("jax", tmp_path, submitted={"JAX_PLATFORMS": "disguised"})
    job.run(script)
    assert job.peak() == FrameworkPeak(framework="JAX", tensors_mib=300, pool_mib=512, total_mib=1012, need_mib=1012)
