"""What the recipes leave out: failures, cancels, requeues and scaling."""

import pytest

from tests.box import simjob, until
from tests.clients.recipes import reach_time_limit
from tests.slurm.commands import shell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

SUBMITIT = """import os, time, submitit
executor = submitit.AutoExecutor(folder="logs")
assert executor.cluster == "slurm"
assert executor.submit(pow, 2, 5).result() == 32
try:
    executor.submit(divmod, 1, 0).result()
except submitit.core.utils.FailedJobError as error:
    print(str(error).count("ZeroDivisionError") > 0)

executor.update_parameters(slurm_array_parallelism=1)
jobs = executor.map_array(time.sleep, [600] * 3)
while jobs[0].get_info()["State"] != "RUNNING":
    time.sleep(0.1)
jobs[2].cancel()
print([job.get_info()["State"] for job in jobs], [job.done() for job in jobs])
jobs[1].cancel(), jobs[0].cancel()
while not jobs[0].done(force_check=True):
    time.sleep(0.1)
print(jobs[0].state)

executor.update_parameters(tasks_per_node=2, slurm_gpus_per_task=1)
ranks = executor.submit(lambda: (submitit.JobEnvironment().global_rank, os.environ["CUDA_VISIBLE_DEVICES"])).results()
print([rank for rank, _ in ranks], len({gpu for _, gpu in ranks}))
"""
RESUMABLE = """import os, time, submitit
class Training(submitit.helpers.Checkpointable):
    starts = 0
    def __call__(self):
        self.starts += 1
        open(f"start-{self.starts}", "w").close()
        while self.starts < 3:
            time.sleep(0.05)
        return self.starts

executor = submitit.AutoExecutor(folder="logs")
executor.update_parameters(timeout_min=5, gpus_per_node=4, slurm_qos="preemptible")
print(executor.submit(Training()).result())
"""
DASK = """import os, subprocess, time
from dask.distributed import Client
from dask_jobqueue import SLURMCluster

def settle(jobs):
    while len(subprocess.getoutput("squeue -h").splitlines()) != jobs:
        time.sleep(0.1)

local = {"host": "127.0.0.1", "dashboard_address": None}
with SLURMCluster(cores=1, memory="1GB", job_extra_directives=["--gpus=1"], scheduler_options=local) as cluster:
    with Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        print(len(set(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values())))
        cluster.scale(jobs=1)
        settle(1)
        print(client.submit(pow, 2, 5).result())
settle(0)
"""


def start(box, program):
    (box.work / "driver.py").write_text(program)
    return box.popen("python", "driver.py")


def printed(driver):
    stdout, stderr = driver.communicate(timeout=300)
    assert driver.returncode == 0, stdout + stderr
    return stdout.splitlines()


def test_submitit_gets_results_exceptions_states_and_ranks(box):
    box.configure(jobs={"grace": "1s"})  # submitit ignores SIGTERM
    assert printed(start(box, SUBMITIT)) == [
        "True",
        "['RUNNING', 'PENDING', 'CANCELLED'] [False, False, True]",
        "CANCELLED",
        "[0, 1] 2",
    ]


def test_submitit_resumes_after_a_time_limit_and_a_preemption(box):
    driver = start(box, RESUMABLE)
    until((box.work / "start-1").exists, "the first attempt")
    reach_time_limit(box, 1, warning_s=90)
    until((box.work / "start-2").exists, "the second attempt")
    assert box.ended(box.submit(*simjob(1000, 0.2))).state == "succeeded"
    assert printed(driver) == ["3"]
    job = box.ended(1)
    assert (job.state, job.attempt) == ("succeeded", 3) and box.log(1).count("Requeued job 1") == 2


def test_a_dask_cluster_scales_up_and_down(box):
    assert printed(start(box, DASK)) == ["2", "32"]


def test_snakemake_reports_a_failed_job_and_takes_a_clusters_account(box):
    (box.work / "Snakefile").write_text(
        'rule fail:\n  output: "x"\n  resources: slurm_account="lab", slurm_partition="gpu", gpu=1\n  shell: "exit 3"\n'
    )
    options = "--slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
    done = shell(box, f"snakemake --executor slurm --jobs 1 {options}", code=1, timeout_s=300)
    assert "SLURM status is: 'FAILED'" in done.stdout + done.stderr and box.show(1).resources.gpus == 1
