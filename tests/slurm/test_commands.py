"""Slurm's commands, through the real daemon."""

import re
import sys
from datetime import datetime

import pytest

from gpuq.cli.slurm import sacct, scancel, scontrol, sinfo, squeue
from gpuq.client import slurm_jobs
from gpuq.errors import Refused
from gpuq.models.arrays import JobGroup
from gpuq.slurm.site import COMMANDS
from gpuq.slurm.times import parse_past_moment
from tests.slurm.commands import sbatch, shell, with_slurm
from tests.slurm.record import CALLS, comparable


@pytest.mark.extended
@pytest.mark.timeout(400)
def test_the_clients_calls_print_what_they_do_on_slurm(box):
    printed = shell(with_slurm(box), str(CALLS), timeout_s=360).stdout
    assert comparable(printed) == CALLS.with_suffix(".txt").read_text()


@pytest.mark.extended
def test_a_session_from_a_foreign_python_environment(box):
    """Its modules must reach the job, and not gpuq."""
    assert box.gpuq("slurm-path").stdout == f"{COMMANDS}\n"
    (box.work / "pydantic.py").write_text("raise SystemExit('not the real one')")
    with_slurm(box).environment |= {"PYTHONPATH": str(box.work), "PYTHONHOME": "/nowhere"}
    array = sbatch(box, "-a 3,5,9 --hold --gres=gpumem:2G -J 'a|b'", "echo $PYTHONHOME; test $SLURM_ARRAY_TASK_ID = 3")
    after = sbatch(box, f"-d afternotok:{array}_5", "true")
    printed = shell(
        box,
        f"""set -e; squeue -hO JobArrayID:'|',Reason:'|',tres-alloc: -j {array}; scancel {array}_9
        scontrol release {array}_[3-5]; sbatch -Q --wait -d afterany:{array}:{after} --wrap true
        sacct -nPo jobid,state,exit -j {array},{after}; sacct -nPo jobidraw,state -j {array}
        scontrol show job {array}_3
        srun -Q -n2 --gres=gpu:1 sh -c 'test -d $SLURM_TMPDIR && echo rank $SLURM_PROCID of $SLURM_NTASKS'""",
    ).stdout
    assert printed.startswith(
        "1_[3,5,9]|JobHeldUser|gres/gpu=1,gres/gpumem=2048M,node=1\n"
        "1_3|COMPLETED|0:0\n1_5|FAILED|1:0\n1_9|CANCELLED|0:0\n5|COMPLETED|0:0\n"
        "1|FAILED\n2|COMPLETED\n3|FAILED\n4|CANCELLED\n"
        "JobId=2 ArrayJobId=1 ArrayTaskId=3 JobName=a|b\n"
    )
    assert f"StdOut={box.work}/slurm-1_3.out" in printed and box.log(2).startswith("/nowhere\n")
    assert sorted(re.findall("rank .*", printed)) == ["rank 0 of 2", "rank 1 of 2"]


@pytest.mark.extended
def test_a_large_array_is_listed_as_if_each_job_had_been_read(box, monkeypatch, capsys):
    """Pages are made small, so that a few jobs that really ran stand for thousands."""
    array = sbatch(with_slurm(box), "--hold -a 0-198:2 -J big", "test $SLURM_ARRAY_TASK_ID != 2")
    box.gpuq("edit", array + 4, "--name", "other")
    box.gpuq("edit", array + 60, "--time", "5m")
    box.gpuq("cancel", array + 50)
    box.gpuq("release", *range(array + 1, array + 7))
    assert [box.ended(array + place).state for place in range(1, 7)].count("succeeded") == 5
    again = box.ended(int(box.gpuq("rerun", "-q", array + 2).stdout)).id
    monkeypatch.setenv("GPUQ_HOME", str(box.home.folder))
    monkeypatch.setattr(slurm_jobs, "MAX_LISTED", 2)
    copied, copy = [], JobGroup.job
    monkeypatch.setattr(JobGroup, "job", lambda group, job_id: copied.append(job_id) or copy(group, job_id))

    def printed(command, *words):
        command(list(words))
        return capsys.readouterr().out

    # A comment is each job's own, so asking for it turns the grouping off.
    for fields, least_copied in {
        "jobid,jobidraw,jobname,state,exitcode,nodelist": 60,
        "jobid,end,timelimit": 55,
    }.items():
        copied.clear()
        exact = printed(sacct.sacct, "-nP", "--array", "-o", f"{fields},comment")
        assert not copied
        assert printed(sacct.sacct, "-nP", "--array", "-o", fields) == re.sub(r"\|[^|\n]*\n", "\n", exact)
        assert len(copied) >= least_copied and (array + 5 in copied) == ("state" in fields)
    assert printed(squeue.squeue, "-ho", "%i").startswith(f"{array}_[12,14,") and array + 60 not in copied
    assert printed(sacct.sacct, "-nPo", "jobid", "-j", f"{again}_2,{array}_[3-5],{array}_180").split() == [
        f"{array}_4",
        f"{array}_180",
        f"{again}_2",
    ]
    assert printed(scancel.scancel, "-v", "-n", "big", f"{array}_12") == f"Cancelled job {array + 7}.\n"
    assert printed(scancel.scancel, "-v", "-n", "big") == f"Cancelled sweep {array}.\n"


def test_a_script_requeues_itself_under_its_id(box):
    body = """echo run $SLURM_RESTART_COUNT of $SLURM_JOB_ID
    [ $SLURM_RESTART_COUNT = 1 ] || { scontrol requeue ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; exit 1; }"""
    array = sbatch(with_slurm(box), "--requeue -a 7", body)
    assert box.ended(array).state == "succeeded"
    assert re.findall("run . of .", box.log(array + 1)) == ["run 0 of 2", "run 1 of 2"]


def test_scancel_sends_a_signal_and_leaves_the_job_to_act_on_it(box):
    body = """trap 'echo shell warned; scancel -s USR1 $SLURM_JOB_ID' USR1
    srun bash -c "trap 'kill \\$!; echo step warned; exit' USR1; sleep 600 & echo ready; wait" &
    until wait; do :; done"""
    job = sbatch(with_slurm(box), "", body)
    box.printed(job, "ready")
    shell(box, f"scancel {job} --batch --signal SIGUSR1")
    assert box.ended(job).state == "succeeded"
    assert re.findall(r"(\w+) warned", box.log(job)) == ["shell", "step"]


def test_users_see_and_cancel_only_their_own(lab):
    theirs, own = (sbatch(with_slurm(lab), "--hold -J same", "true", user=user) for user in ("daemon", "nobody"))
    script = f"squeue -ho '%i %u %Z'; scontrol show job {theirs}; scancel -n same; sacct -nPo jobid; scancel {theirs}"
    done = shell(lab, script, code=1, user="nobody")
    assert done.stdout.startswith(f"{theirs} daemon (null)\n{own} nobody {lab.work}\n")
    assert "WorkDir" not in done.stdout and done.stdout.endswith(f"\n\n{own}\n") and "daemon's" in done.stderr
    assert (lab.show(theirs).state, lab.show(own).state) == ("held", "cancelled")


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("squeue --start", "does not support --start"),
        ("squeue --json", "does not support --json"),
        ("squeue -s", "does not support -s"),
        ("squeue -o %w", "field %w is not supported"),
        ("squeue -o %99999i", "at most 10,000 wide"),
        ("squeue -t asleep", "not a job's state"),
        ("sacct -o Energy", "field Energy is not supported"),
        ("sacct -S yesteryear", "not a time"),
        ("sacct 12", "write -j ID"),
        ("scancel", "No job is named"),
        ("scancel --me --name=", "is empty"),
        ("scancel 1_x", "Invalid job id"),
        ("scancel 1.0", "whole job"),
        ("scancel -s NOPE 3", "not a signal"),
        ("scontrol update JobId=3", "gpuq edit"),
        ("scontrol show hostnames a[1-999999]", "at most 100,000"),
        ("sinfo -R", "does not support -R"),
    ],
)
def test_what_is_not_supported_is_refused_before_the_daemon_is_asked(words, problem, monkeypatch):
    monkeypatch.setattr("gpuq.client.connection.Client.start", lambda *_: pytest.fail("it asked the daemon"))
    name, *arguments = words.split()
    module = {each.__name__.rpartition(".")[2]: each for each in (sacct, scancel, scontrol, sinfo, squeue)}[name]
    with pytest.raises(Refused, match=re.escape(problem)):
        getattr(module, name)(arguments)


def test_sbatch_refuses_in_one_line(make_box):
    box = with_slurm(make_box())
    script = f"sbatch --image=x --wrap true; sbatch {sys.executable}; sbatch </dev/null; sbatch no.sh; sbatch --help"
    done = shell(box, script)
    causes = ["does not support --image", "is a program", "is empty", "cannot be read"]
    assert all(cause in line for cause, line in zip(causes, done.stderr.splitlines(), strict=True))
    assert "--wrap=" in done.stdout


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now-2days", "2027-03-08T12:00"),
        ("NOW-90", "2027-03-10T11:58:30"),
        ("midnight", "2027-03-10T00:00"),
        ("today", "2027-03-10T00:00"),
        ("2:30 pm", "2027-03-10T14:30"),
        ("0214", "2027-02-14T00:00"),
        ("12/31/26-08:15", "2026-12-31T08:15"),
        ("2027-01-02T03:04:05", "2027-01-02T03:04:05"),
    ],
)
def test_the_times_that_sacct_takes(text, expected):
    now = datetime(2027, 3, 10, 12).timestamp()
    assert parse_past_moment(text, "starttime", now) == datetime.fromisoformat(expected).timestamp()
