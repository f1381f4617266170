"""`gpuq doctor`."""

from typing import Annotated

from typer import Option

from gpuq.admin.driver_reading import PendingReading
from gpuq.cli import options
from gpuq.cli.output import print_json, say
from gpuq.home import Home


def doctor(
    gpu: Annotated[
        bool, Option("--gpu", help="Also try CUDA and the caps, with small jobs where there is room.")
    ] = False,
    python: Annotated[
        str | None, Option(metavar="PATH", help="Like --gpu, for this Python's frameworks instead of those on PATH.")
    ] = None,
    json: options.Json = False,
) -> int:
    """Check this machine and its queue, and give the remedy for each finding.

    It exits with 1 if it finds a problem, and 0 after warnings alone.
    Without --gpu, it starts no daemon and changes nothing.
    """
    with PendingReading() as pending_reading:
        from gpuq.admin.checkup import examine

        checkup = examine(Home.find(), pending_reading, gpu or python is not None, python)
    if json:
        print_json(checkup)
    else:
        for finding in checkup.findings:
            say(f"{finding.level:8} {finding.check:12} {finding.text}")
            if finding.remedy:
                say(f"{'':21} {finding.remedy}")
        if checkup.bug_report:
            for line in ("", "To paste into a bug report:", "", "```", *checkup.bug_report.splitlines(), "```"):
                say(line)
    return int(not checkup.healthy)
