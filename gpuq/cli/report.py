"""`gpuq report`."""

import csv as csv_format
import sys
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import print_json, remark
from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.models.accounting import Report, ReportLine
from gpuq.protocol import ReadReport
from gpuq.text import printable
from gpuq.ui import wording
from gpuq.units import parse_duration
lazy from gpuq.ui.terminal.tables import Screen, table, text


def report(
    since: Annotated[str, Option("--since", metavar="TIME", help="How far back, such as 24h or 52w.")] = "7d",
    user: options.User = None,
    csv: Annotated[bool, Option("--csv", help="Print a row for each person.")] = False,
    json: options.Json = False,
) -> None:
    """Show what each person has reserved, used and waited for."""
    if csv and json:
        raise Refused("--csv and --json are two formats: give one.")
    figures = ask(ReadReport(last_s=parse_duration(since, "--since"), user=user), Report)
    if json:
        print_json(figures)
    elif csv:
        writer = csv_format.writer(sys.stdout, lineterminator="\n")
        writer.writerow(ReportLine.model_fields)
        writer.writerows(map(spreadsheet_cell, line.model_dump().values()) for line in figures.people)
    else:
        _draw(figures)
    if omission := wording.missing_hosts(figures):
        sys.stdout.flush()
        remark(omission)


def spreadsheet_cell(value: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return round(value, 6) if isinstance(value, float) else value
    cell = printable(value)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _draw(figures: Report) -> None:
    screen = Screen()
    period = f"{wording.clock(figures.since)} to {wording.clock(figures.until)}"
    if not figures.people:
        screen.show([text(f"Nothing was used from {period}.")])
        return
    lines = [(line, "") for line in figures.people] + [(figures.total, "bold")] * (len(figures.people) > 1)
    rows = [
        [text(line.user, style, longest=12), *(text(cell, style) for cell in wording.report_cells(line))]
        for line, style in lines
    ]
    headings = ["User", *(f">{heading}" for heading in wording.REPORT_HEADINGS)]
    notes = [text(note, "dim") for note in wording.report_notes(figures)]
    screen.show([text(f"From {period}", "bold"), text(""), *table(headings, rows, screen.width), text(""), *notes])
