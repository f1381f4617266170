"""`gpuq doctor`."""

from gpuq.cli import options
from gpuq.cli.output import print_json, say
from gpuq.home import Home
from gpuq.lab.glance import Glance


def doctor(json: options.Json = False) -> int:
    """Check this machine and its queue, and give the remedy for each finding.

    It starts no daemon and changes nothing. It exits with 1 if it finds a problem, and 0 after warnings alone.
    """
    with Glance() as glance:
        from gpuq.lab.checkup import examine

        checkup = examine(Home.find(), glance)
    if json:
        print_json(checkup)
    else:
        for finding in checkup.findings:
            say(f"{finding.level:8} {finding.check:12} {finding.text}")
            if finding.remedy:
                say(f"{'':21} {finding.remedy}")
    return int(not checkup.healthy)
