"""CuPy: the cap is in the job's environment. This tells the daemon that the process has one."""

from . import report


def patch(cupy: object) -> None:
    report.add("CuPy", None, capped=True)
