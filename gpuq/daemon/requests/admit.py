"""The checks that a new or changed request must pass."""

import os

from gpuq.daemon.core import Daemon
from gpuq.daemon.job_table import job_bytes
from gpuq.errors import Refused, Unavailable
from gpuq.host.accounts import group_names
from gpuq.models.job import ANY_HOST, Job, Route
from gpuq.models.request import Account, Grid, Resources
from gpuq.scheduler.admission import Objection, refusal, time_limit
from gpuq.scheduler.fit import no_driver
from gpuq.text import count
from gpuq.units import MIB, format_size

HERE = "here"
# Linux's usual limit on a command and its environment together.
LONGEST_COMMAND = 2 * MIB


def admit(daemon: Daemon, account: Account, resources: Resources) -> Resources:
    """Returns the request with the time limit that will hold."""
    if not resources.gpus and (resources.mem_mib or resources.auto_mem):
        raise Refused("--mem is GPU memory, and --gpus 0 asks for no GPU: for host memory, use --ram.", "mem")
    if not resources.gpus and (resources.gpu_type or resources.gpu_ids):
        raise Refused("--gpus 0 asks for no GPU: leave out --gpu-type and --gpu-ids.", "gpus")
    attribution, rules, groups = daemon.monitor.attribution, daemon.settings.scheduling, group_names(account)
    # If the cards have never answered, the job waits for them.
    checked = resources if attribution.cards else resources.but(gpus=0)
    cause: str | None = refusal(checked, account.name, groups, attribution.cards, rules, daemon.monitor.total_ram_mib)
    if resources.gpus and not attribution.cards and attribution.reading.absent:
        cause = no_driver(attribution.reading.problem)
    if daemon.exchange and resources.host not in (None, daemon.exchange.name):
        cause = daemon.exchange.refusal(account, resources, cause)
    if cause:
        raise Refused(cause, cause.option if isinstance(cause, Objection) else None)
    return resources.but(time_s=time_limit(resources, account.name, groups, rules))


def bound_for_host(daemon: Daemon, job: Job) -> Job:
    """Sets a job on its way to the host that it names, or keeps it here."""
    host, exchange = job.resources.host, daemon.exchange
    if not exchange:
        if host not in (None, HERE, ANY_HOST, os.uname().nodename.lower()):
            raise Refused(f"There is no host {host}, as this queue serves one machine: leave out --host.", "host")
        return job.but(resources=job.resources.but(host=None), route=None)
    if host is None:
        host = HERE if job.holder else daemon.settings.hosts.default
    route = job.route or Route(origin=exchange.name)
    if host not in (HERE, exchange.name) and job.holder:
        raise Refused("A command in a terminal runs on this host: leave out --host.")
    if host in (HERE, exchange.name) and route.origin == exchange.name:
        # By name if it was asked for, so that a rerun stays here too.
        named = job.resources.host and exchange.name
        return job.but(resources=job.resources.but(host=named), route=job.route and route.but(taken=True))
    return job.but(
        resources=job.resources.but(host=route.origin if host == HERE else host), route=route.but(taken=False)
    )


def check_name(name: str) -> str:
    if not name.isprintable() or not name.strip():
        raise Refused(
            "--name is blank or has a control character: use letters, digits, spaces and punctuation.", "name"
        )
    return name.strip()


def check_room(daemon: Daemon, job: Job, grid: Grid | None, environment_bytes: int) -> None:
    if problem := daemon.scheduler.storage_problem:
        raise Unavailable(f"Nothing was submitted, because {problem}: try again when that is over.")
    limits, counters, user = daemon.settings.limits, daemon.job_table.counters, job.account.name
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


def _check_grid(grid: Grid, job: Job) -> None:
    if not grid.size or not all(grid.commands) or not all(grid.parameters.values()):
        raise Refused("The sweep has no jobs, or an empty command: give each parameter at least one value.")
    longest = max((len(value) for values in grid.parameters.values() for value in values), default=0)
    for words in (*grid.commands, (*job.command.argv, job.command.output or "", job.name)):
        if sum(len(word) + word.count("{") * longest for word in words) > LONGEST_COMMAND:
            raise Refused("A command of the sweep could be over 2M long, which cannot run: put long values in files.")


async def acknowledge(daemon: Daemon) -> None:
    if not await daemon.journal.synced():
        raise Unavailable("The change is made but not yet stored, as Redis does not answer: check it later.")
