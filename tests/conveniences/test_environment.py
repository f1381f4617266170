"""Ports, threads, unbuffered logs and the Tab key."""

import json
import os
import socket
import sys
from contextlib import ExitStack

import pytest

from gpuq.execution.environment import own_port
from tests.box import FOREVER

SHOW = f"import json, os, time; print(json.dumps(dict(os.environ))); time.sleep({FOREVER})"


def environment_of(box, **own):
    """The job never flushes or ends, so this also shows that its log is unbuffered."""
    bare = {name: value for name, value in box.environment.items() if not name.startswith(("OMP_", "PYTHONUN"))}
    job = box.queue([sys.executable, "-c", SHOW], 1000, environment=bare | own)
    return json.loads(box.printed(job, "}\n"))


def test_each_job_has_its_own_port_and_few_threads_unless_it_asks(box):
    first, second = environment_of(box), environment_of(box, OMP_NUM_THREADS="64", MASTER_PORT="1234")
    assert first["MASTER_PORT"] == first["PET_MASTER_PORT"] != second["PET_MASTER_PORT"]
    assert int(first["OMP_NUM_THREADS"]) <= max(1, os.cpu_count() // 4)
    assert (second["OMP_NUM_THREADS"], second["MASTER_PORT"]) == ("64", "1234")
    assert "TF_NUM_INTRAOP_THREADS" not in second


def test_a_port_is_given_once_and_never_while_in_use(monkeypatch):
    with socket.socket() as listener, socket.socket() as probe, ExitStack() as held:
        listener.bind(("127.0.0.1", 0))
        probe.bind(("127.0.0.1", 0))
        free = probe.getsockname()[1]
        probe.close()
        monkeypatch.setattr("gpuq.execution.environment.PORTS", [listener.getsockname()[1], free])
        assert [held.enter_context(own_port()) for _ in range(2)] == [free, None]
        held.close()
        assert held.enter_context(own_port()) == free


def tab(box, line):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_GPUQ_COMPLETE": "complete_bash"}
    done = box.gpuq(env=words)
    assert not done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("command", ["release", "show", "submit --after"])
def test_tab_offers_the_ids_that_fit_the_command(box, command):
    ended, held = box.ended(box.queue(["true"], gpus=0)).id, box.queue(["true"], held=True)
    offered = tab(box, f"gpuq {command} ")
    assert str(held) in offered and (str(ended) in offered) == (command != "release")


def test_tab_does_not_remark_on_what_has_been_typed(make_box):
    assert "--json" in tab(make_box(), "gpuq status --user nobody-at-all --")


def test_tab_starts_no_daemon(make_box):
    box = make_box()
    assert tab(box, "gpuq logs ") == [] and not box.processes()


def test_launchers_that_read_no_variable_get_the_port_too(box, project):
    stand_ins = {
        "deepspeed/constants.py": "TORCH_DISTRIBUTED_DEFAULT_PORT = 29500",
        "torch/distributed/run.py": "def run(args): print(args.master_port)",
    }
    for name, text in stand_ins.items():
        (project / name).parent.mkdir(parents=True)
        (project / name).write_text(text)
    code = """
import argparse, os, deepspeed.constants, torch.distributed.run
print(os.environ["MASTER_PORT"], deepspeed.constants.TORCH_DISTRIBUTED_DEFAULT_PORT)
for port, nodes in (("29500", "1:1"), ("29500", "2"), ("29501", "1:1")):
    torch.distributed.run.run(argparse.Namespace(master_port=port, nnodes=nodes))
"""
    job = box.ended(box.submit("--mem", "1G", sys.executable, "-c", code, cwd=project)).id
    own, *ports_used = box.log(job).split()[:5]
    assert ports_used == [own, own, "29500", "29501"]


def test_help_shows_no_python_types(box):
    text = box.gpuq("submit", "--help").stdout
    assert "--dry-run" in text and "<" not in text and "x>=" not in text
