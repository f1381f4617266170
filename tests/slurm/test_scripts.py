"""Slurm scripts, through the real command and daemon."""

import json
import os
import pwd
import re
import shutil
from pathlib import Path

import pytest

from tests.box import GPUQ, ROOT, Box
from tests.slurm.cases import script_with


@pytest.fixture(scope="module")
def box():
    """One for the whole file, since no test here disturbs it."""
    shared = Box().start()
    yield shared
    assert "Traceback" not in shared.close()


def submit(box, directives, body, *flags, arguments=(), **options):
    # In one step: the job before may be starting, and would report a half-written script as changed.
    (draft := box.work / "job.new").write_text(script_with(directives, body))
    draft.replace(box.work / "job.sh")
    return box.submit(*flags, "job.sh", *arguments, **options)


def test_the_tutorial_script_runs_as_saved_on_windows(box):
    text = (ROOT / "examples/slurm_job.sbatch").read_text()
    (box.work / "tutorial.sbatch").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    shutil.copy(ROOT / "examples/fit_line.py", box.work)
    done = box.gpuq("submit", "-q", "tutorial.sbatch", "0")
    assert done.stderr == "gpuq: Ignored, as they mean nothing here: --account, --qos, --partition.\n"
    job = box.ended(int(done.stdout))
    asked = job.resources
    assert (job.state, asked.gpus, asked.mem_mib, asked.ram_mib, asked.time_s) == ("succeeded", 1, 4096, 1024, 600)
    log = (box.work / f"slurm-{job.id}.out").read_text()
    assert "`module purge` does nothing here" in log and f"Job {job.id} (tutorial) has GPU {job.gpus[0]}" in log
    assert "loss 2.565000" in log and (box.work / f"monitor-{job.id}.log").read_text()


def test_an_array_runs_the_copy_and_so_does_its_rerun(box):
    body = 'echo "$1 $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"; test $SLURM_ARRAY_TASK_ID != 4'
    sweep = submit(box, "--hold --array=[2-6:2]%2 -J fold -o 100%%/%x-%A_%3a.out", body, arguments=["a b"])
    (box.work / "job.sh").write_text("exit 9")
    assert (box.show(sweep).state, box.show(sweep).max_running) == ("held", 2)
    box.gpuq("release", sweep)
    assert box.ended(sweep).counts == {"succeeded": 2, "failed": 1}
    assert f"a b {sweep} 6/3\n" in (box.work / f"100%/fold-{sweep}_006.out").read_text()
    assert box.show(sweep + 1).notes == ("job.sh changed after it was submitted; the job runs the copy made then",)
    for arguments in ((sweep, "--failed"), (sweep + 2,)):
        again = int(box.gpuq("rerun", "-q", *arguments).stdout)
        assert box.ended(again).state == "failed"
        assert f"a b {again} 4/3\n" in (box.work / f"100%/fold-{again}_004.out").read_text()


def test_folder_dependency_and_a_file_for_errors(box):
    (box.work / "sub").mkdir()
    (box.work / "sub/out").write_text("earlier\n")
    first = submit(box, "--hold", "true")
    directives = f"-D sub -d afterok:{first} -o out -e %u-%j.err --open-mode=append --gres=gpu:gtx_1080:1"
    job = submit(box, directives, "echo $PWD $SLURM_SUBMIT_DIR; echo CUDA out of memory >&2; exit 1")
    assert (box.show(job).message, box.show(job).resources.gpu_type) == (f"after job {first}", "GTX 1080")
    box.gpuq("release", first)
    assert box.ended(job).reason == "out-of-memory"
    assert box.log(job).startswith(f"earlier\n{box.work}/sub {box.work}\n")
    assert (box.work / f"sub/{pwd.getpwuid(os.getuid()).pw_name}-{job}.err").read_text() == "CUDA out of memory\n"


def test_the_early_signal_goes_to_the_shell_or_to_what_srun_started(box):
    step = "trap 'echo step warned; exit' USR1; echo ready; sleep 600 & wait"
    body = f"trap 'echo shell warned; exit' USR1\nsrun sh -c \"{step}\" & wait"
    jobs = [submit(box, f"-t 60 --signal={whom}USR1@598", body) for whom in ("B:", "")]
    for job in jobs:
        box.printed(job, "ready")
        box.gpuq("edit", job, "--time", "10m")
    assert [box.ended(job).state for job in jobs] == ["succeeded"] * 2
    assert [re.findall(r"(\w+) warned", box.log(job)) for job in jobs] == [["shell"], ["step"]]


def test_the_stand_ins_work_in_a_login_shell_and_stay_out_of_other_jobs(box):
    inner = "echo inner $SLURM_JOB_ID ${PATH##*slurm/bin*}"
    (box.work / "login.sh").write_text(
        "#!/bin/bash -l\n#SBATCH -c 2\nset -e; module load x; ml y\n"
        "srun -u -N1 --cpu-bind none -c 2 --export=ALL,A=b -o step-%j sh -c 'echo $A $SLURM_NTASKS'\n"
        "scontrol show hostnames $SLURM_JOB_NODELIST; srun -N 2 true"
    )
    job = box.submit("login.sh")
    assert box.ended(job).exit_code == 1 and "a job runs on one" in box.log(job)
    assert os.uname().nodename.partition(".")[0] in box.log(job).splitlines()
    assert (box.work / f"step-{job}").read_text() == "b 1\n"
    outer = submit(box, "-J outer", f"{GPUQ} submit -q --gpus 0 sh -c '{inner}'")
    box.ended(outer)
    box.printed(int(box.log(outer).split()[0]), f"inner {box.job_path()}\n")


def test_the_commands_outlive_a_change_of_path(box):
    job = submit(box, "-J path", "PATH=/nowhere; srun /bin/echo found; missing; echo $?")
    assert box.ended(job).state == "succeeded"
    assert re.match(r"found\n.*: line 3: missing: command not found\n127\n", box.log(job))


def test_srun_hands_on_the_whole_environment(box):
    body = "greet() { echo $output $error $item $A; }; export -f greet; export output=o error=e item=i\n"
    job = submit(box, "--cluster=any", body + "srun --x11 -c2 --export=ALL,A=b bash -c greet")
    assert box.ended(job).state == "succeeded" and box.log(job).startswith("o e i b\n")


def test_a_tilde_in_the_output_is_the_home_folder(box):
    job = submit(box, "-o ~/logs/%j.out", "true", env={"HOME": str(box.work / "home")})
    assert box.ended(job).log == f"{box.work}/home/logs/{job}.out"


def test_like_scripts_share_a_copy_and_a_submit_restores_one_that_was_deleted(box):
    first, second = (submit(box, "-J shared", 'echo "$0"', *flags) for flags in ((), ("--name", "other")))
    (copy,) = {box.printed(job, "\n").partition("\n")[0] for job in (first, second)}
    assert Path(copy).parent == box.home.log_folder / "scripts" and box.ended(first) and box.ended(second)
    os.remove(copy)
    box.configure(jobs={"start_patience": "1s"})
    assert "is gone: submit it again" in box.ended(int(box.gpuq("rerun", "-q", first).stdout)).message
    submit(box, "-J shared", 'echo "$0"')
    assert box.ended(int(box.gpuq("rerun", "-q", first).stdout)).state == "succeeded"


def test_a_value_for_a_gpuq_flag_is_refused(box):
    (box.work / "job.sh").write_text("#!/bin/sh\n#GPUQ --snapshot=false\n")
    assert "line 2: --snapshot takes no value" in box.refusal("submit", "job.sh")


def test_what_the_machine_lacks_is_refused_with_its_line(box):
    (box.work / "job.sh").write_text(script_with("-J big\n--gpus-per-node=8"))
    assert box.refusal("submit", "job.sh").startswith("gpuq: job.sh, line 3: --gpus 8 can never fit")
    (box.work / "job.sh").write_text(script_with("--gres=gpumem:40G"))
    refusal = box.refusal("submit", "job.sh")
    assert refusal.startswith("gpuq: job.sh, line 2: --gres=gpumem:40G can never fit") and "--mem" not in refusal
    assert "skips the directives" in box.gpuq("submit", "--dry-run", "bash", "job.sh").stderr


def test_a_lab_job_makes_its_files_as_its_user(lab):
    job = submit(lab, "-o made/%u.out", "srun id -un", user="nobody")
    assert lab.ended(job).state == "succeeded" and lab.log(job).startswith("nobody\n")
    assert {path.owner() for path in (lab.work / "made", lab.work / "made/nobody.out")} == {"nobody"}


def test_a_script_for_a_large_node_runs_and_its_scratch_folder_is_removed(lab):
    body = "cd $SLURM_TMPDIR; pwd; stat -c '%a %U' .; mkdir -p data/train; touch data/train/x; chmod -R a-w data"
    (lab.work / "job.sh").write_text(script_with("--mem-per-cpu=2T -c 4", body))
    done = lab.gpuq("submit", "-q", "job.sh", user="nobody")
    assert re.search("line 2: --mem-per-cpu=2T, or .* in all, is more RAM than this machine has", done.stderr)
    job = lab.ended(int(done.stdout))
    folder, rights, *_ = lab.log(job.id).splitlines()
    assert (job.state, job.resources.ram_mib, rights) == ("succeeded", None, "700 nobody")
    assert not os.path.exists(os.path.dirname(folder))


def test_a_dry_run_shows_how_the_script_was_read(box):
    (box.work / "job.sh").write_text(script_with("-J fit -t 90 --gres=gpu:2,gpumem:4G --mem=1G -a 1-5:2%2 -o %a.log"))
    read = json.loads(box.gpuq("submit", "--dry-run", "--json", "job.sh").stdout)
    expected = {"name": "fit", "time_s": 5400, "gpu_count": 2, "mem": 4096, "ram_mib": 1024, "array": [1, 3, 5]}
    assert read.items() >= (expected | {"output": f"{box.work}/%a.log"}).items()
    assert "name fit; time limit 1h30m; 2 GPUs, GPU memory 4G" in box.gpuq("submit", "--dry-run", "job.sh").stderr
