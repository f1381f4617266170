import pytest

from gpuq.caps.environment import HOOK_FOLDER, outside_job

from .jobs import environment_for

MIB = 2**20
SUBMITTED = {
    "HOME": "/home/ada",
    "PYTHONPATH": "/a::/b",
    "CUDA_VISIBLE_DEVICES": "0",
    "XLA_CLIENT_MEM_FRACTION": "0.9",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
}


def foreign(environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith("GPUQ_")}


def test_a_reservation_caps_jax_and_cupy_and_keeps_the_rest() -> None:
    assert foreign(environment_for(SUBMITTED)) == {
        "HOME": "/home/ada",
        "PYTHONPATH": f"{HOOK_FOLDER}:/a::/b",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "CUDA_VISIBLE_DEVICES": "2,3",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.4",
        "CUPY_GPU_MEMORY_LIMIT": str(4000 * MIB),
    }


@pytest.mark.parametrize(("gpus", "reserved_mib", "visible"), [([1], None, "1"), ([], 4500, "")])
def test_whole_gpus_and_no_gpus_are_not_capped(gpus: list[int], reserved_mib: int, visible: str) -> None:
    capacities = [10000] * len(gpus)
    job = environment_for({"PYTHONPATH": ""}, gpus=gpus, capacities_mib=capacities, reserved_mib=reserved_mib)
    assert foreign(job) == {
        "PYTHONPATH": HOOK_FOLDER,
        "CUDA_VISIBLE_DEVICES": visible,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }


def test_a_whole_gpu_that_may_be_shared_is_not_preallocated_and_can_be_filled() -> None:
    job = environment_for({}, reserved_mib=None, may_share=True)
    assert job["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert job["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.95"
    assert not {"GPUQ_JOB_CAP_MIB", "CUPY_GPU_MEMORY_LIMIT"} & job.keys()


@pytest.mark.parametrize(("reserved_mib", "cap_mib"), [(1, 1), (400, 200), (600, 300), (1001, 501)])
def test_a_tiny_reservation_keeps_half_for_tensors(reserved_mib: int, cap_mib: int) -> None:
    assert environment_for({}, reserved_mib=reserved_mib)["GPUQ_JOB_CAP_MIB"] == str(cap_mib)


def test_the_share_holds_on_the_largest_card() -> None:
    assert environment_for({}, capacities_mib=[10000, 40000])["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.1"


@pytest.mark.parametrize(("asked", "kept"), [(".25", "0.25"), ("0", "0.4"), ("nan", "0.4"), ("x", "0.4")])
def test_only_a_stricter_jax_share_is_kept(asked: str, kept: str) -> None:
    assert environment_for({"XLA_CLIENT_MEM_FRACTION": asked})["XLA_PYTHON_CLIENT_MEM_FRACTION"] == kept


@pytest.mark.parametrize(("asked", "mib"), [(str(MIB), 1), ("10%", 1000), ("90%", 4000), ("4G", 4000)])
def test_only_a_stricter_cupy_limit_is_kept(asked: str, mib: int) -> None:
    assert environment_for({"CUPY_GPU_MEMORY_LIMIT": asked})["CUPY_GPU_MEMORY_LIMIT"] == str(mib * MIB)


@pytest.mark.parametrize("submitted", [{}, SUBMITTED])
@pytest.mark.parametrize("reserved_mib", [None, 1000, 9000])
def test_a_nested_submit_inherits_no_caps(submitted: dict[str, str], reserved_mib: int | None) -> None:
    outer = environment_for(submitted) | {"GPUQ_JOB_ID": "7"}
    assert outside_job(outer) == submitted
    inner = {"gpus": [0], "reserved_mib": reserved_mib}
    assert environment_for(outer, **inner) == environment_for(submitted, **inner)


def test_a_nested_submit_keeps_what_the_outer_script_set() -> None:
    outer = environment_for({}) | {"CUPY_GPU_MEMORY_LIMIT": "10%", "PYTHONPATH": f"/src:{HOOK_FOLDER}"}
    assert outside_job(outer) == {"CUPY_GPU_MEMORY_LIMIT": "10%", "PYTHONPATH": "/src"}


@pytest.mark.parametrize("junk", ["", "[]", '{"A": 1}', '{"A": [1, null]}', pytest.param("[" * 5000, id="deep")])
def test_a_damaged_record_of_changes_is_ignored(junk: str) -> None:
    assert environment_for({"GPUQ_JOB_CHANGES": junk}) == environment_for({})
