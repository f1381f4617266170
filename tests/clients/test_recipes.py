"""The recipes that need no PyTorch, with the tools as released. tests/simcuda/test_recipes.py has the others."""

import re
import urllib.request

import pytest

from tests.box import until
from tests.clients.recipes import recipe
from tests.slurm.commands import shell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

APP = """import hydra
from train import train

@hydra.main(version_base=None, config_path=".", config_name="config")
def main(config):
    return train(config.lr)

main()
"""
SERVER = """import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200), self.end_headers()
        if self.path == "/crash":
            os._exit(1)
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler)
print("serving on", server.server_port)
server.serve_forever()
"""


def run(box, command):
    return shell(box, command, timeout_s=300)


def jobs(box):
    """The state and the resources of each job, once all have ended."""
    until(lambda: not box.status().counts, "the jobs to end")
    return [line.split("|") for line in run(box, "sacct -nP -o State,ReqTRES").stdout.splitlines()]


SHARED = ["COMPLETED", "gres/gpu=1,gres/gpumem=4096M,node=1"]


def test_hydra(box):
    (box.work / "app.py").write_text(APP)
    (box.work / "config.yaml").write_text("lr: 1.0\n")
    grid, search = recipe(box, "Hydra")
    run(box, grid)
    assert box.ended(1).counts == {"succeeded": 3} and box.show(1).resources.auto_mem
    run(box, search)
    assert jobs(box)[3:] == [SHARED] * 4
    (results,) = box.work.glob("multirun/*/*/optimization_results.yaml")
    best_lr, best_value = map(float, re.findall(r": ([0-9.e-]+)\n", results.read_text()))
    assert best_value == pytest.approx(2 * best_lr)


def test_optuna(box_with):
    box = box_with("OPTUNA_PYTHON")
    run(box, *recipe(box, "Optuna"))
    finished = [re.search(r"Trial (\d) finished", box.log(job))[1] for job in range(2, 6)]
    assert sorted(finished) == list("0123")


def test_submitit(box):
    assert run(box, *recipe(box, "submitit")).stdout == "[0.2, 0.02, 0.002]\n"
    assert jobs(box) == [SHARED] * 3


def test_snakemake(box):
    run(box, *recipe(box, "Snakemake"))
    assert (box.work / "report.txt").read_text() == "2\n4\n"
    assert [(state, "gpumem=4096M" in asked) for state, asked in jobs(box)] == [
        ("COMPLETED", True),
        ("COMPLETED", True),
        ("COMPLETED", False),
    ]


def test_dask(box):
    assert run(box, *recipe(box, "Dask")).stdout == "[0.2, 0.02, 0.002]\n"
    assert 1 <= len(jobs(box)) <= 4


def test_make(box):
    run(box, *recipe(box, "make -j"))
    assert (box.work / "report.txt").read_text() == "2\n4\n6\n" and jobs(box) == [SHARED] * 3


def test_a_server(box):
    def port(attempt):
        return until(lambda: re.findall(r"serving on (\d+)", box.log(1))[attempt:], "the server")[0]

    (box.work / "serve.py").write_text(SERVER)
    start, stop = recipe(box, "A long-running server")
    run(box, start)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for attempt, path in enumerate(["crash", ""]):
        with direct.open(f"http://127.0.0.1:{port(attempt)}/{path}") as answer:
            assert answer.status == 200
    assert "serving on" in run(box, "gpuq logs server").stdout
    run(box, stop)
    assert (box.ended(1).state, box.show(1).attempt) == ("cancelled", 2)
