"""What gpuq suggests after a mistake works when it is typed as printed."""

import json
import re
import shlex
import sys

import pytest

from tests.admin.test_daemon import upgradable
from tests.box import GPUQ, Box
from tests.queue.test_api import run

FILES = {
    "a.py": "import os\nprint('a in', os.environ['GPUQ_JOB_ID'])\n",
    "b.py": "import os\nprint('b in', os.environ['GPUQ_JOB_ID'])\n",
    "sub/c.py": "import os\nprint('c in', os.environ['GPUQ_JOB_ID'])\n",
    "activate": "export PYTHONPATH=sub\n",
    "held.sh": "#!/bin/sh\n#SBATCH --gpus=1\n#GPUQ --hold\n",
    "waits.sh": "#!/bin/sh\n#SBATCH --gpus=1 --wait\nexit 4\n",
    "named.sh": "#!/bin/sh\n#SBATCH --gpus=1 -J 5%j\n",
}


@pytest.fixture(scope="module")
def box():
    shared = Box().start()
    (shared.simgpu / "bin/python").symlink_to(sys.executable)
    (shared.work / "sub").mkdir()
    for name, text in FILES.items():
        (shared.work / name).write_text(text)
    yield shared
    assert "Traceback" not in shared.close()


def shell(box, line):
    said, errors = box.popen("bash", "-c", f'gpuq() {{ {GPUQ} "$@"; }}; {line}').communicate(timeout=60)
    return said, errors


def quoted(text):
    return re.findall("`(.*?)`", text)


@pytest.mark.parametrize(
    ("typed", "scripts"),
    [
        ("'python a.py && python b.py'", "ab"),
        ("'python a.py; python b.py'", "ab"),
        ("'cd sub && python c.py'", "c"),
        ("a.py", "a"),
        ("exec python a.py", "a"),
        ("cd sub '&&' python c.py", "c"),
        ("cd . '&&' python a.py '&&' python b.py", "ab"),
        ("source ./activate env '&&' python -m c", "c"),
    ],
)
def test_the_suggested_command_runs_all_of_the_work_in_the_queue(box, typed, scripts):
    refusal = box.refusal("submit", *shlex.split(typed))
    assert "drop the quotes" not in refusal
    *first, command = quoted(refusal)
    said, errors = shell(box, "; ".join([*first, f"gpuq submit -q --wait {command}"]))
    assert box.log(job := int(said)).startswith("".join(f"{name} in {job}\n" for name in scripts)), errors


@pytest.mark.parametrize(
    "typed", ["cd sub", "source activate env", "conda activate env", "export A=1", "module load x"]
)
def test_a_command_that_sets_up_a_shell_is_to_be_run_first(box, typed):
    assert f"run `{typed}` first" in box.refusal("submit", *typed.split())
    assert f"run `{typed}` first" in box.refusal("run", *typed.split())
    assert f"run `{typed}` first" in box.refusal("submit", "--file", "-", input=f"{typed}\ntrue\n")


def test_quotes_can_be_dropped_where_there_is_no_shell_syntax(box):
    assert "drop the quotes" in box.refusal("submit", "python a.py")


@pytest.mark.parametrize("typed", ["--hold true", "--hold --array 1-2 echo {index}", "held.sh"])
def test_a_job_can_be_held_from_the_start(box, typed):
    (release,) = quoted(box.gpuq("submit", *typed.split()).stdout)
    assert box.show(job := int(release.split()[-1])).state == "held"
    shell(box, release)
    assert box.ended(job).state == "succeeded"
    assert "is held until" in box.gpuq("rerun", job, "--hold").stdout


def test_submit_can_wait(box):
    assert "failed" in box.gpuq("submit", "--wait", "sh", "-c", "exit 3", code=3).stdout
    sweep = json.loads(box.gpuq("submit", "--wait", "--json", "--array", "1-2", "echo", "{index}").stdout)["id"]
    assert box.show(sweep).state == "succeeded"
    assert not box.gpuq("submit", "waits.sh", code=4).stderr
    run(
        box,
        """
        job = gpuq.submit(["true"], hold=True)
        assert job.info().state == "held"
        job.release()
        assert job.wait().state == "succeeded" and gpuq.submit(["waits.sh"]).info().exit_code == 4
        """,
    )


def test_reserve_leads_to_a_shell_and_no_mistake_leads_to_retire(box):
    (command,) = quoted(box.refusal("reserve"))
    assert re.fullmatch("[0-3]\n", shell(box, f"echo 'echo $CUDA_VISIBLE_DEVICES' | {command}")[0])
    assert "retire" not in box.refusal("retrie")


@pytest.mark.parametrize(
    ("typed", "step", "name"),
    [
        ("python a.py", 0, "a.py"),
        ("--name x/y true", 0, "x_y"),
        ("--name lr{lr} --sweep lr=1,2 echo {lr}", 2, "lr2"),
        ("--sweep name=p,q echo {name}", 1, "p"),
        ("named.sh", 0, "5%j"),
    ],
)
def test_a_log_can_be_named_after_its_job(box, typed, step, name):
    job = box.submit("--wait", "--output", "sub/{name}-{id}.log", *typed.split()) + step
    assert (box.work / f"sub/{name}-{job}.log").exists()


def test_a_placeholder_that_nothing_fills_is_refused(box):
    assert "choose among {id}, {name}." in box.refusal("submit", "--output", "{date}.log", "true")


def test_hydras_names_lists_and_interpolations_can_be_swept(box):
    sweeps = "--sweep", "optim.lr=0.1,0.01", "--sweep", "layers=[1,2],[3,4]"
    script = 'echo "$@" $GPUQ_SWEEP_OPTIM_LR'
    sweep = box.submit("--wait", *sweeps, "sh", "-c", script, "-", "{optim.lr}", "{layers}", "dir=${layers}")
    lines = [box.log(sweep + step).partition("\n")[0] for step in range(1, box.show(sweep).size + 1)]
    assert lines == [f"{lr} {layers} dir=${{layers}} {lr}" for lr in (0.1, 0.01) for layers in ("[1,2]", "[3,4]")]
    assert "write {lr}" in box.refusal("submit", "--sweep", "lr=1,2", "echo", "${lr}")
    assert "never closed" in box.refusal("submit", "--sweep", "a=[1,2],[3,4", "echo", "{a}")
    assert "is taken" in box.refusal("submit", "--sweep", "a.b=1", "--sweep", "a_b=2", "echo", "{a.b}", "{a_b}")


def test_a_command_that_cannot_be_imported_blames_the_installation(make_box):
    box = make_box()
    (upgradable(box) / "protocol.py").unlink()
    assert "install gpuq again" in box.refusal("status", code=1)


def test_status_does_not_blame_the_driver_for_a_broken_package(make_box):
    box = make_box()
    (upgradable(box) / "host/sampler_process.py").unlink()
    said = " ".join(box.gpuq("status").stdout.split())
    assert "gpuq must be installed again" in said and "NVIDIA" not in said
