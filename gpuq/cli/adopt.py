"""`gpuq adopt`."""

import os
from contextlib import suppress
from typing import Annotated

import psutil
from typer import Argument

from gpuq.cli import options
from gpuq.cli.output import print_json, remark, say
from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.host.exit_event import tells_everyone
from gpuq.host.processes import owner_of, read_process
from gpuq.models.spec import JobSpec, Use
from gpuq.models.views import Shown
from gpuq.protocol import Adopt, Submit
from gpuq.submission.command import capture
from gpuq.text import name_gpus
from gpuq.units import format_duration, format_size, parse_integer


@options.job_options(Use.ADOPT, mem="GPU memory on each GPU that it uses, such as 8G; by default, all of it.")
def adopt(
    spec: JobSpec,
    pid: Annotated[str, Argument(metavar="PID", help="A process of your own that is on a GPU, or its parent.")],
    json: options.Json = False,
) -> None:
    """Make a job of a process that is already running.

    \b
    gpuq adopt 4242 --mem 8G
    """
    if spec.mem == "auto":
        raise Refused("--mem auto sizes a job before it starts: give a size, such as --mem 8G.")
    if not (process := read_process(parse_integer(pid, "PID"))):
        raise Refused(f"There is no process {pid.strip()}: `gpuq status` lists those outside the queue.")
    if owner_of(process.id.pid) != os.geteuid():
        way_out = "only its owner can adopt it, and a container becomes a job by `gpuq submit docker run`"
        raise Refused(f"Process {process.id.pid} is not yours: {way_out}.")
    argv, folder = [process.name], "/"
    with suppress(psutil.Error):
        found = psutil.Process(process.id.pid)
        argv, folder = found.cmdline() or argv, found.cwd() or folder
    request = Submit.from_spec(spec, capture(argv, None, Home.find(), folder), environment={})
    job = ask(Adopt(process=process.id, job=request), Shown).job
    assert job
    if json:
        print_json(job)
        return
    room = format_size(job.reserved_mib) if job.reserved_mib else "all"
    limit = f" for at most {format_duration(job.resources.time_s)}" if job.resources.time_s else ""
    say(f"Process {process.id.pid} is now job {job.id}, with {room} of {name_gpus(job.gpus)}{limit}.")
    if not Home.find().is_lab and not tells_everyone():
        remark("gpuq: this Linux is too old to tell its exit code, so it will end as lost: follow it with --after-any.")
    if job.reserved_mib:
        remark(f"gpuq: it has no cap, so it is stopped if it outgrows {room} and takes another job's room.")
