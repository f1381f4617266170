"""A job's environment and its own port, whether a worker starts it or its client does."""

import json
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from gpuq.caps.environment import CHANGES, job_environment, outside_job
from gpuq.execution.code import search_path
from gpuq.execution.container_shims import shim_variables
from gpuq.execution.private_folder import scratch_folder
from gpuq.models.attempt_files import LaunchFile
from gpuq.models.job import Job
from gpuq.slurm.variables import slurm_variables

MOST_THREADS = 8


def environment_for(launch: LaunchFile, submitted: Mapping[str, str], port: int | None) -> dict[str, str]:
    job, attempt = launch.job, launch.job.attempt
    before = outside_job(submitted)
    own = dict(before)
    if job.command.snapshot and "PYTHONPATH" in own:
        own["PYTHONPATH"] = search_path(job.command, own["PYTHONPATH"])
    environment = job_environment(
        own,
        gpus=launch.cuda_names or attempt.gpus,
        capacities_mib=attempt.capacities_mib,
        reserved_mib=attempt.reserved_mib,
        may_share=job.resources.auto_mem,
        context_mib=launch.context_mib,
        peaks_folder=launch.peaks_folder,
        uuids=launch.uuids,
        preload=launch.preload,
        allowance_file=launch.allowance_file,
    )
    added = {name: value for name, value in _defaults(job, own, port).items() if name not in own}
    if job.command.batch:
        added |= slurm_variables(job, own, scratch_folder(launch.peaks_folder))
    if job.command.snapshot:
        added["GPUQ_SNAPSHOT"] = job.command.snapshot
        if "PYTHONPATH" in own:
            added["PYTHONPATH"] = environment["PYTHONPATH"]
    added |= job.variables
    added |= shim_variables(job, environment | added)
    # So that outside_job undoes these too, and a job submitted from this one gets its own.
    changes = json.loads(environment[CHANGES]) | {name: [before.get(name), value] for name, value in added.items()}
    identity = {"GPUQ_JOB_ID": str(job.id), "GPUQ_ATTEMPT": str(job.attempt_number)}
    if launch.pause_file and attempt.gpus:
        identity["GPUQ_JOB_PAUSE"] = launch.pause_file
    return environment | added | identity | {CHANGES: json.dumps(changes)}


def _defaults(job: Job, own: Mapping[str, str], port: int | None) -> dict[str, str]:
    """Variables that are set only where the submitter has not set them."""
    defaults: dict[str, str] = {}
    if port:
        # torchrun reads only the second.
        defaults |= dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT", "GPUQ_JOB_PORT"), str(port))
    if "OMP_NUM_THREADS" not in own:
        # MKL and OpenBLAS follow the first, so setting theirs would defeat a script that exports it.
        defaults |= dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), str(_threads(job)))
    if not job.command.attached:
        defaults["PYTHONUNBUFFERED"] = "1"
    return defaults


def _threads(job: Job) -> int:
    cores = len(os.sched_getaffinity(0))
    stated = job.command.batch.variables.get("SLURM_CPUS_PER_TASK", "") if job.command.batch else ""
    if stated.isdecimal() and len(stated) < 9:
        return min(int(stated), cores)
    return max(1, min(cores // 4, MOST_THREADS))


# Below the ports that people pick by hand for torchrun, and those that the kernel hands out.
PORTS = range(20000, 29000)
TRIES = 50


@contextmanager
def own_port() -> Iterator[int | None]:
    """None if none is free.

    A job binds its port late, so an abstract socket marks it as taken until then. That is seen by every
    user's gpuq on the machine, and goes with its process.
    """
    start = int.from_bytes(os.urandom(4))
    with socket.socket(socket.AF_UNIX) as mark:
        candidates = (PORTS[(start + step) % len(PORTS)] for step in range(TRIES))
        yield next((port for port in candidates if _take(port, mark)), None)


def _take(port: int, mark: socket.socket) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind(("", port))
        mark.bind(f"\0gpuq-port-{port}")
    except OSError:
        return False
    return True
