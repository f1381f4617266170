"""`gpuq check`."""

from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import print_json, remark, say
from gpuq.client.availability import check_now
from gpuq.home import Home
from gpuq.models.request import Resources
from gpuq.models.spec import JobSpec, Use


@options.job_options(Use.CHECK, mem="GPU memory on each GPU; by default, all.")
def check(
    spec: JobSpec,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only the GPUs' indices.")] = False,
    json: options.Json = False,
) -> int:
    """Exit with 0 if that much is free now, and 1 if not. It reserves nothing, and starts no daemon.

    \b
    gpuq check --mem 8G || exit
    """
    fit = check_now(Resources().amended(spec), Home.find())
    if json:
        print_json(fit)
    elif fit.fits:
        say(",".join(map(str, fit.gpus)) if quiet else fit.message)
    else:
        remark(fit.message)
    return int(not fit.fits)
