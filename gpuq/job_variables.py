"""A job's environment, whether a worker starts it or its own client does."""

from collections.abc import Mapping

from gpuq.caps.environment import job_environment
from gpuq.records.handover import Launch


def environment_for(launch: Launch, submitted: Mapping[str, str], peaks_folder: str) -> dict[str, str]:
    job, attempt = launch.job, launch.job.attempt
    environment = job_environment(
        submitted,
        gpus=attempt.gpus,
        capacities_mib=attempt.capacities_mib,
        reserved_mib=attempt.reserved_mib,
        may_share=job.resources.auto_mem,
        context_mib=launch.context_mib,
        peaks_folder=peaks_folder,
        uuids=launch.uuids,
    )
    return environment | job.variables | {"GPUQ_JOB_ID": str(job.id), "GPUQ_ATTEMPT": str(len(job.attempts))}
