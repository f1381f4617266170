"""`gpuq.reserve` in a real Jupyter kernel, and the examples for Python."""

import sys
from contextlib import contextmanager

import nbformat
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.box import DEADLINE_S, ROOT

EXAMPLES = ROOT / "examples"


def launch_options(box):
    return {"env": box.environment | {"IPYTHONDIR": str(box.work / "ipython")}, "cwd": EXAMPLES}


@contextmanager
def kernel(box):
    """Gives its manager, and a function that runs a cell and returns what it printed."""
    manager = KernelManager(connection_file=str(box.work / "kernel.json"))
    manager.start_kernel(**launch_options(box))
    client = manager.client()
    client.start_channels()

    def run(code):
        printed = []

        def collect(message):
            printed.append(message["content"].get("text", ""))

        reply = client.execute_interactive(code, timeout=DEADLINE_S, output_hook=collect)["content"]
        assert reply["status"] == "ok", reply
        return "".join(printed).strip()

    try:
        client.wait_for_ready(DEADLINE_S)
        yield manager, run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_kernel_outlives_its_reservations_and_the_last_ends_with_it(box):
    with kernel(box) as (manager, run):
        run("import os, gpuq")
        cell = "with gpuq.reserve(mem='4G') as held:\n    print(held.id, os.environ['CUDA_VISIBLE_DEVICES'])"
        job, gpu = map(int, run(cell).split())
        view = box.ended(job)
        assert (view.name, view.state, view.gpus, view.reserved_mib) == ("notebook", "succeeded", (gpu,), 4096)
        assert run("print(os.environ.get('CUDA_VISIBLE_DEVICES'))") == "None"

        job = int(run("held = gpuq.reserve(mem='4G'); print(held.id)"))
        box.gpuq("cancel", job)
        assert box.ended(job).state == "cancelled"

        job = int(run("held.release(); print(gpuq.reserve(mem='4G').id)"))
        assert box.show(job).state == "running"
        manager.signal_kernel(9)
        box.ended(job)
    assert not any(gpu.reserved_mib for gpu in box.status().gpus)


def test_the_example_notebook(box):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=DEADLINE_S).execute(**launch_options(box))
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert printed.startswith("GPU ") and "succeeded\nloss 0.0000" in printed


def test_the_example_sweep(box):
    printed, problems = box.popen(sys.executable, EXAMPLES / "sweep.py").communicate(timeout=DEADLINE_S)
    assert printed.count("succeeded") == 3 and printed.endswith("best: lr 0.1\n"), problems
