"""What `gpuq doctor` reports."""

from enum import StrEnum

from gpuq.models.base import Record


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


class Finding(Record):
    check: str
    level: Level
    text: str
    remedy: str | None = None


class Checkup(Record):
    home: str
    healthy: bool  # no finding is a problem
    findings: tuple[Finding, ...]
    bug_report: str | None = None  # with --gpu


def ok(check: str, text: str) -> Finding:
    return Finding(check=check, level=Level.OK, text=text)


def warning(check: str, text: str, remedy: str) -> Finding:
    return Finding(check=check, level=Level.WARNING, text=text, remedy=remedy)


def problem(check: str, text: str, remedy: str) -> Finding:
    return Finding(check=check, level=Level.PROBLEM, text=text, remedy=remedy)


def from_error(check: str, error: Exception) -> Finding:
    """Splits one of gpuq's error messages, which have the form "cause: remedy"."""
    cause, colon, remedy = str(error).rpartition(": ")
    if not colon:
        return problem(check, str(error), "Correct that, and run `gpuq doctor` again.")
    return problem(check, f"{cause}.", remedy[:1].upper() + remedy[1:])
