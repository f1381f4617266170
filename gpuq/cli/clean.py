"""`gpuq clean`."""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

from typer import Option, confirm

from gpuq.api.calls.gpuq_call import CALLS_FOLDER, driver_is_gone
from gpuq.cli.output import remark, say
from gpuq.cli.tabular import print_table
from gpuq.client.connection import Client
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.submission.cleaning import SUBMIT_S, Leftover, find_leftovers, folder_leftover
from gpuq.units import MIB, format_duration, format_size, parse_duration

_HEADINGS = {"log": "Logs", "script copy": "Script copies", "snapshot": "Snapshots", "calls": "Executors' pickles"}


def clean(
    older_than: Annotated[str, Option(metavar="TIME", help="Of jobs that ended this long ago.")] = "30d",
    yes: Annotated[bool, Option("--yes", "-y", help="Remove them without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would be freed.")] = False,
) -> int:
    """Remove your old logs, script copies and snapshots. It first shows what that would free.

    It keeps what a waiting or running job needs, reported results, and any log that --output named.
    """
    if yes and dry_run:
        raise Refused("--yes and --dry-run disagree: give one.")
    age_s, home = parse_duration(older_than, "--older-than"), Home.find()
    before = time.time() - age_s
    if not (shown := _find(home, before)):
        say(f"Nothing in {home.log_folder} is unused and older than {format_duration(age_s)}.")
        return 0
    say(f"Older than {format_duration(age_s)}, in {home.log_folder}:")
    _print_sizes(shown)
    if any(leftover.kind in ("script copy", "snapshot") for leftover in shown):
        say("A job whose script copy or snapshot is gone must be submitted again, and cannot be rerun.")
    if not yes and (dry_run or not sys.stdin.isatty() or not confirm("Remove them?")):
        say("Nothing was removed: `--yes` removes them.")
        return 0
    # A job may have been submitted or rerun while the question was open.
    agreed, freed, failures = {leftover.path for leftover in shown}, 0, 0
    for leftover in shown if yes else (each for each in _find(home, before) if each.path in agreed):
        try:
            leftover.remove()
            freed += leftover.size
        except FileNotFoundError:
            pass
        except OSError as error:
            failures += 1
            remark(f"gpuq: {leftover.path} cannot be removed: {error.strerror}.")
    say(f"Freed {_size(freed)}.")
    return int(bool(failures))


def _find(home: Home, before: float) -> list[Leftover]:
    now = time.time()
    with Client.start(home) as client:
        leftovers = find_leftovers(client, home.log_folder, before, now)
    # An executor removes its own files, unless the machine went down under it.
    for folder in (home.log_folder / CALLS_FOLDER).glob("*/", recurse_symlinks=False):
        if folder.lstat().st_mtime < min(before, now - SUBMIT_S) and driver_is_gone(str(folder)):
            leftovers.append(folder_leftover("calls", folder))
    return leftovers


def _print_sizes(leftovers: Sequence[Leftover]) -> None:
    sizes = defaultdict(list)
    for leftover in leftovers:
        sizes[_HEADINGS[leftover.kind]].append(leftover.size)
    rows = [(heading, f"{len(each):,}", _size(sum(each))) for heading, each in sizes.items()]
    print_table(("", "Number", "Size"), rows, right=(1, 2))


def _size(size: int) -> str:
    return format_size(size / MIB) if size >= MIB else f"{-(-size // 1024)}K"
