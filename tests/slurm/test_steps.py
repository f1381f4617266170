"""srun inside a job."""

import re
import shlex
import sys

import pytest

from gpuq.errors import Refused
from gpuq.slurm.options import CommandLine
from gpuq.slurm.steps import SRUN, plan_step
from tests.box import simjob, until
from tests.slurm.commands import sbatch, with_slurm

GPUS = ["0", "1", "2", "3"]


def plan(options, **variables):
    job = {"GPUQ_JOB_ID": "1"} | {f"SLURM_{name}": str(value) for name, value in variables.items()}
    return plan_step(CommandLine(options.split(), SRUN).options, job, len(GPUS)), job


@pytest.mark.parametrize(
    ("options", "variables", "seen"),
    [
        ("", {"TASKS_PER_NODE": 2}, ["0123", "0123"]),
        ("", {"TASKS_PER_NODE": 2, "GPUS_PER_TASK": 2}, ["01", "23"]),
        ("", {"TASKS_PER_NODE": 2, "GPUS_PER_TASK": 2, "GPU_BIND": "none"}, ["0123", "0123"]),
        ("", {"TASKS_PER_NODE": 4, "NTASKS_PER_GPU": 2}, ["0", "0", "1", "1"]),
        ("-n1", {"TASKS_PER_NODE": 4, "GPUS_PER_TASK": 1}, ["0"]),
        ("-n3 -K1 --gpu-bind=verbose,per_task:1", {}, ["0", "1", "2"]),
        ("-n4 --gpu-bind=map_gpu:1,1,0,0", {}, ["0", "0", "1", "1"]),
        ("--gres=none", {}, [""]),
    ],
)
def test_the_gpus_that_each_task_sees(options, variables, seen):
    step, _ = plan(options, **variables)
    assert ["".join(step.gpus_of(task, GPUS[: step.gpus])) for task in range(step.tasks)] == seen


def test_a_lone_task_with_several_gpus_is_left_to_start_its_own_ranks():
    step, job = plan("")
    assert "SLURM_NTASKS" not in step.variables(0, 0, GPUS, job)
    assert step.variables(0, 0, GPUS[:1], job)["SLURM_NTASKS"] == "1"


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--gpus=5", "the job has 4"),
        ("-n 5000", "at most 1,024"),
        ("-n2 --mpi=pmix", "no MPI"),
        ("--multi-prog", "does not support"),
        ("--jobid=2", "another job"),
        ("-n2 --gpu-bind=mask_gpu:1,2", "not supported"),
    ],
)
def test_refusals(options, problem):
    with pytest.raises(Refused, match=problem):
        plan(options)


def test_steps_get_a_card_each_and_the_rest_wait_their_turn(box):
    # Each asks for GPU 0, and the first four end only once all of them run.
    (box.work / "step.py").write_text(
        "import glob, os, sys, time\n"
        "os.environ['CUDA_VISIBLE_DEVICES'] = '0'\n"
        "open(f'started-{os.getpid()}', 'w')\n"
        "while len(glob.glob('started-*')) < 4: time.sleep(0.02)\n"
        "os.execvp(sys.argv[1], sys.argv[1:])\n"
    )
    step = f"srun --exclusive -n1 --gres=gpu:1 {sys.executable} step.py {shlex.join(simjob(8000, 0.5))}"
    job = sbatch(with_slurm(box), "--gres=gpu:4", f"for _ in 1 2 3 4 5 6; do ({step} && echo ok) & done; wait")
    assert box.ended(job).state == "succeeded" and box.log(job).count("ok\n") == 6, box.log(job)
    assert {line["gpus"][0] for line in box.ledger()} == {0, 1, 2, 3}


def test_exclusive_steps_without_gpus_share_the_jobs_tasks(box):
    step = "srun --exclusive -n1 sh -c 'echo + >>order; sleep 0.5; echo - >>order'"
    job = sbatch(with_slurm(box), "-n2", f"for _ in 1 2 3 4; do {step} & done; wait")
    assert box.ended(job).state == "succeeded"
    order = (box.work / "order").read_text().split()
    assert len(order) == 8 and max(order[:end].count("+") - order[:end].count("-") for end in range(8)) <= 2


def test_each_task_gets_each_signal_once(box):
    (box.work / "rank.py").write_text(
        "import os, signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, wanted := {signal.SIGUSR1, signal.SIGTERM})\n"
        "open('ready-' + os.environ['SLURM_PROCID'], 'w')\n"
        "os.write(1, b'%d\\n' % signal.sigwait(wanted))\n"
        "os.write(1, b'%d\\n' % signal.sigwait(wanted))\n"
        "os.write(1, b'again\\n' if signal.sigtimedwait(wanted, 1) else b'once\\n')\n"
    )
    body = f"""srun -K sh -c 'test $SLURM_PROCID = 0 && exec sleep 600; exit 3'; echo code $?
    srun -l {sys.executable} rank.py & until [ -e ready-0 ] && [ -e ready-1 ]; do sleep 0.05; done
    kill -USR1 $!; wait"""
    job = sbatch(with_slurm(box), "-n2", body)
    until(lambda: box.log(job).count(": 10\n") == 2, "both tasks to get the signal")
    box.gpuq("cancel", job)
    box.ended(job)
    assert "code 3\n" in (log := box.log(job))
    assert [re.findall(rf"(?m)^{task}: (\w+)", log) for task in "01"] == [["10", "15", "once"]] * 2
