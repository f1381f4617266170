"""One declaration in models/spec.py gives a job option to every command, to scripts and to Python."""

import json
import sys

import pytest

from gpuq.api.arguments import CheckOptions, ReserveOptions
from gpuq.api.jobs import Options
from gpuq.client.connection import Client
from gpuq.errors import Refused
from gpuq.models.spec import Use, options_for
from gpuq.protocol import Amendment, Edit, Message, Submitted, frame
from tests.admin.test_daemon import upgradable

NEXT_CLASS = "\n\nclass JobOptions("
DECLARATION = """
    disk_mib: Annotated[
        Size | None, Field(le=4096), Option("--disk", "SIZE", "Scratch space.", Use.PLACEMENT, parse_size)
    ] = None
"""
FROM_PYTHON = """
import gpuq
gpuq.require(disk="1M")
with gpuq.reserve(disk="5M") as held:
    jobs = [gpuq.Job(held.id), gpuq.submit(["true"], disk="6M")]
jobs += gpuq.sweep(["echo", "{n}"], {"n": [1]}, disk="7M").jobs()
print(*(job.info().resources.disk_mib for job in jobs))
"""


@pytest.mark.extended
def test_a_new_option_takes_only_its_declaration(make_box):
    box = make_box()
    spec = upgradable(box) / "models/spec.py"
    spec.write_text(spec.read_text().replace(NEXT_CLASS, DECLARATION + NEXT_CLASS))

    def stored(job):
        return json.loads(box.gpuq("show", job, "--json").stdout)["resources"]["disk_mib"]

    assert "Scratch space." in box.gpuq("submit", "--help").stdout
    assert "has no unit" in box.refusal("submit", "--disk", "8", "true")
    assert "4096" in box.refusal("submit", "--disk", "5G", "true")
    box.gpuq("check", "--disk", "1G")
    box.gpuq("run", "--disk", "1G", "true")
    assert stored(1) == 1024

    box.gpuq("drain")
    job = box.submit("--disk", "2G", "true")
    assert stored(job) == 2048
    box.gpuq("edit", job, "--disk", "3G")
    box.gpuq("cancel", job)
    box.gpuq("daemon", "restart")
    assert stored(int(box.gpuq("rerun", "-q", job, "--gpus", "0").stdout)) == 3072
    assert stored(int(box.gpuq("rerun", "-q", job, "--disk", "4G").stdout)) == 4096
    (box.work / "job.sh").write_text("#!/bin/sh\n#SBATCH --gpus=1\n#GPUQ --disk 4M\n")
    assert stored(box.submit("job.sh")) == 4

    box.gpuq("resume")
    said, errors = box.popen(sys.executable, "-c", FROM_PYTHON).communicate(timeout=90)
    assert said == "5 6 7\n", errors


@pytest.mark.parametrize(
    ("use", "hints", "also"),
    [
        (Use.CHECK, CheckOptions, {"mem"}),
        (Use.RESERVE, ReserveOptions, {"mem"}),
        (Use.PYTHON, Options, {"env", "cwd"}),
    ],
)
def test_each_option_has_a_type_hint_in_the_python_api(use, hints, also):
    assert hints.__optional_keys__ | also == {option.keyword for option in options_for(use).values()} | also


def test_a_refusal_names_its_option_as_data(box):
    with pytest.raises(Refused) as refusal:
        box.queue(["true"], gpus=9)
    assert refusal.value.option == "gpus"


def test_edit_can_restore_a_default_and_refuses_an_option_that_is_only_for_submit(box):
    job = box.queue(["true"], gpus=2, priority=5, held=True)
    box.gpuq("edit", job, "--gpus", "1", "--priority", "0")
    assert (box.show(job).resources.gpus, box.show(job).priority) == (1, 0)
    with pytest.raises(Refused, match="cannot be changed"):
        box.ask(Edit(id=job, amendment=Amendment(output="other.log")), Message)


def test_format_1s_requests_are_still_understood(box):
    """People's environments can hold an older gpuq than the daemon's."""

    def ask(label, body, reply):
        with Client(box.home) as client:
            client.socket.sendall(frame(label, json.dumps(body).encode()))
            return client.receive(reply)

    resources = {"gpus": 1, "ram_mib": 64, "time_s": 60.0, "gpu_type": "1080", "gpu_ids": [0], "host": "here"}
    options = {"name": "old", "priority": 1, "retries": 2}
    command = {"argv": ["true"], "folder": "/", "umask": 18, "log_folder": str(box.work)}
    rest = {"whole": False, "environment": {}, "after": [], "after_any": [], "held": True, "dry_run": False}
    body = {"resources": resources | {"mem_mib": 1024, "auto_mem": False}, "command": command} | options | rest
    job = ask("Submit", body, Submitted).id
    ask("Edit", {"id": job, "amendment": resources | options | {"mem": "whole", "retries": 0}}, Message)
    view = box.show(job)
    assert (view.name, view.retries, view.resources.mem_mib, view.resources.ram_mib) == ("old", 0, None, 64)
