from pathlib import Path

from tests.box import simjob, until


def test_a_scratch_folder_is_removed_though_its_worker_was_killed(box):
    body = "mkdir $SLURM_TMPDIR/data; chmod 500 $SLURM_TMPDIR/data; echo $SLURM_TMPDIR; exec sleep 600"
    (box.work / "job.sh").write_text(f"#!/bin/sh\n#SBATCH --gpus 1\n{body}\n")
    job = box.submit("job.sh")
    scratch = Path(box.printed(job, "/tmp\n").splitlines()[-1])
    assert (scratch / "data").is_dir()
    box.worker_of(job).kill()
    box.gpuq("cancel", job)
    until(lambda: not scratch.parent.exists(), "the folder to go")


def test_check_calls_no_room_free_while_jobs_outlive_the_daemon(box):
    box.on_gpu(box.submit("--gpus", 4, "--mem", "9G", *simjob(1000)))
    box.kill("daemon")
    assert "Not known" in box.gpuq("check", "--mem", "8G", code=1).stderr
