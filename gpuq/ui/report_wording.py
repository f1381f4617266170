"""A report's columns in words, for the terminal and the dashboard alike."""

from gpuq.models.accounting import Report, ReportLine
from gpuq.units import format_duration

HEADINGS = ("Reserved", "Used", "Idle", "Outside", "Jobs", "Failed", "Mean wait")
# Less than this share of unmeasured time is only the moments before jobs' first samples.
NOTABLE = 0.01


def hours(value: float) -> str:
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def cells(line: ReportLine) -> list[str]:
    times = line.reserved_gpu_hours, line.used_gpu_hours, line.idle_gpu_hours, line.outside_gpu_hours
    wait = "-" if line.mean_wait_s is None else format_duration(line.mean_wait_s)
    return [*map(hours, times), f"{line.started:,}", f"{line.failed:,}", wait]


def omission(report: Report) -> str | None:
    return f"No word from {', '.join(report.missing)}: the use there is left out." if report.missing else None


def notes(report: Report) -> list[str]:
    lines = [
        "Reserved, Used, Idle and Outside are GPU-hours.",
        "Reserved: half a card's memory for an hour is 0.5.",
        "Used: an hour at 30% utilisation is 0.3.",
        "Idle: reserved while the job did nothing on the card.",
        "Outside: held by processes that the queue did not start.",
    ]
    total = report.total
    if total.unmeasured_gpu_hours > NOTABLE * total.reserved_gpu_hours:
        unmeasured = hours(total.unmeasured_gpu_hours)
        lines.append(f"The driver gave no figure for {unmeasured} reserved GPU-hours: Used and Idle omit them.")
    return lines
