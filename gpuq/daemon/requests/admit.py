"""The checks that a new or changed request must pass."""

import math
import time
from dataclasses import dataclass

from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import Cluster
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.monitor import JUST_READ_S, Monitor
from gpuq.daemon.queue_counters import job_bytes
from gpuq.daemon.scheduler import Scheduler
from gpuq.errors import Refused, Unavailable
from gpuq.home import Home
from gpuq.host.accounts import group_names
from gpuq.models.job import Job
from gpuq.models.request import Grid, Resources
from gpuq.models.views import Fit
from gpuq.protocol import Check, Submit
from gpuq.scheduler.admission import Objection, refusal, time_limit
from gpuq.scheduler.fit import fit, no_driver
from gpuq.text import count
from gpuq.units import MIB, format_duration, format_size

# Linux's usual limit on a command and its environment together.
LONGEST_COMMAND = 2 * MIB


@dataclass
class Admission:
    home: Home
    configuration: Configuration
    job_table: JobTable
    monitor: Monitor
    scheduler: Scheduler
    cluster: Cluster

    def requested_resources(self, caller: Caller, request: Submit) -> Resources:
        if caller.limits is None and self.home.is_lab:
            raise Refused("The daemon cannot see this process, and so not its resource limits: submit from the host.")
        resources = request.resources
        unsized = resources.gpus and not (resources.mem_mib or request.whole or request.command.attached)
        auto = unsized and self.configuration.settings.scheduling.default_mem == "auto"
        return resources.but(auto_mem=True) if auto else resources

    async def admit_new(self, job: Job, grid: Grid | None, environment_bytes: int) -> Job:
        if job.resources.gpus:
            await self.monitor.fresh(JUST_READ_S)
        job = self.admit(job, reroute=True)
        self._check_room(job, grid, environment_bytes)
        return job

    def admit(self, job: Job, reroute: bool) -> Job:
        """Returns the job with the time limit that will hold. `reroute` also sends it to the host that it names."""
        job = self.cluster.route(job) if reroute else job
        account, resources = job.account, job.resources
        if not resources.gpus and (resources.mem_mib or resources.auto_mem):
            raise Refused("--mem is GPU memory, and --gpus 0 asks for no GPU: for host memory, use --ram.", "mem")
        if not resources.gpus and (resources.gpu_type or resources.gpu_ids):
            raise Refused("--gpus 0 asks for no GPU: leave out --gpu-type and --gpu-ids.", "gpus")
        if job.holder and (resources.preemptible or job.begin_at or job.continuations):
            flags = "--preemptible, --begin and --continuations"
            raise Refused(f"{flags} are not for a job in a terminal or a notebook: use `gpuq submit`.", "preemptible")
        if both := set(job.after) & set(job.after_failure):
            raise Refused(f"Job {min(both)} cannot both succeed and fail: to wait for either, write --after-any.")
        settings = self.configuration.settings.jobs
        if (job.grace_s or 0) > (most_s := max(settings.grace_s, settings.max_grace_s)):
            limit = format_duration(most_s)
            raise Refused(f"--grace can be at most {limit} here: ask for less, or raise jobs.max_grace.", "grace")
        attribution, groups = self.monitor.attribution, group_names(account)
        rules = self.configuration.settings.scheduling
        # If the cards have never answered, the job waits for them.
        checked = resources if attribution.cards else resources.but(gpus=0)
        cause: str | None = refusal(checked, account.name, groups, attribution.cards, rules, self.monitor.total_ram_mib)
        if resources.gpus and not attribution.cards and attribution.reading.absent:
            cause = no_driver(attribution.reading.problem)
        if cause := self.cluster.refusal(account, resources, cause):
            raise Refused(cause, cause.option if isinstance(cause, Objection) else None)
        time_s = time_limit(resources, account.name, groups, rules)
        if resources.no_pause and resources.gpus and (time_s or math.inf) > (settings.max_no_pause_s or math.inf):
            limit = format_duration(settings.max_no_pause_s or 0)
            raise Refused(
                f"--no-pause is for jobs of up to {limit} here: give such a --time, or leave it out.", "no_pause"
            )
        if not job.attempts:
            _check_time_limit(job, time_s)
        return job.but(resources=resources.but(time_s=time_s))

    def _check_room(self, job: Job, grid: Grid | None, environment_bytes: int) -> None:
        if problem := self.scheduler.storage_problem:
            raise Unavailable(f"Nothing was submitted, because {problem}: try again when that is over.")
        limits, counters, user = self.configuration.settings.limits, self.job_table.counters, job.account.name
        if grid:
            _check_grid(grid, job)
        size = grid.size if grid else 1
        if counters.waiting(user) + size > limits.queued_jobs:
            raise Refused(
                f"{count(size, 'more job')} would pass the limit of {limits.queued_jobs:,} waiting for one user: "
                "submit fewer, or wait for some to run."
            )
        new_bytes = job_bytes(job, grid) + (0 if job.environment in counters.environments else environment_bytes)
        if counters.bytes[user] + new_bytes > limits.queued_mib * MIB:
            raise Refused(
                f"Your jobs' commands and environments would pass the limit of {format_size(limits.queued_mib)}: "
                "put long arguments in files, or wait for some jobs to end."
            )

    async def check(self, caller: Caller, request: Check) -> Fit:
        await self.monitor.fresh(JUST_READ_S)
        account, problem = caller.account, self.monitor.attribution.reading.problem
        snapshot = self.scheduler.snapshot()
        return fit(request.resources, account.name, group_names(account), snapshot, time.time(), problem)


def check_name(name: str) -> str:
    if not name.isprintable() or not name.strip():
        advice = "use letters, digits, spaces and punctuation"
        raise Refused(f"--name is blank or has a control character: {advice}.", "name")
    return name.strip()


def _check_time_limit(job: Job, limit_s: float | None) -> None:
    if job.continuations and not limit_s:
        raise Refused("--continuations acts at the time limit, and the job has none: add --time.", "continuations")
    if job.signal and limit_s and job.signal.before_s >= limit_s:
        limit = format_duration(limit_s)
        raise Refused(
            f"--signal would come at the start of the job's {limit}: put a shorter time after the @.", "signal"
        )


def _check_grid(grid: Grid, job: Job) -> None:
    if not grid.size or not all(grid.commands) or not all(grid.parameters.values()):
        raise Refused("The sweep has no jobs, or an empty command: give each parameter at least one value.")
    longest = max((len(value) for values in grid.parameters.values() for value in values), default=0)
    for words in (*grid.commands, (*job.command.argv, job.command.output or "", job.name)):
        if sum(len(word) + word.count("{") * longest for word in words) > LONGEST_COMMAND:
            raise Refused("A command of the sweep could be over 2M long, which cannot run: put long values in files.")
