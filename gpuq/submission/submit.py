"""Checks an order, copies what it must, and submits it: the common part of `gpuq submit` and `gpuq.submit`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.execution.code import SHELL_SUFFIXES, named_files, named_in_shell, read_small, watch
from gpuq.home import Home, under_umask
from gpuq.models.request import MAX_WATCHED, Command, Grid, Resources, ScriptCopy
from gpuq.protocol import Show, Submit, Submitted
from gpuq.submission.command import capture, check_programs, has_directives
from gpuq.submission.order import Order, Script
from gpuq.submission.overwriting import check_logs
from gpuq.submission.sweeps import check_stray_values, make_grid
from gpuq.submission.warnings import likely_mistakes

MAX_NOTIFYING_JOBS = 25


def place(order: Order) -> tuple[Submitted, Grid | None]:
    """What the user should hear of is left in `order.remarks`."""
    search_path = order.environment.get("PATH")
    if not order.commands and has_directives(order.argv[0], search_path, order.here):
        from gpuq.submission.script import follow_directives

        follow_directives(order)
    elif order.argv[0] in ("bash", "sh") and order.argv[1:] and has_directives(order.argv[1], folder=order.here):
        order.remarks.append(f"{order.argv[0]} skips the directives in {order.argv[1]}: submit the script by itself.")
    grid, home = _grid(order), Home.find()
    command = capture(order.argv, None if order.batch else order.output, home, order.here)
    if order.batch:
        command = command.but(batch=order.batch, output=order.output, folder=order.folder or command.folder)
    check_programs(order.argv, grid, search_path, order.here)
    check_logs(order, command, grid)
    if order.notify:
        _check_notifications(order, grid)
    command = _with_code(command.but(notify=order.notify), order)
    order.remarks += likely_mistakes(order, command, grid)
    asked = order.asked
    request = Submit(
        resources=Resources().amended(asked),
        whole=asked.mem == "whole",
        command=command,
        environment=order.environment,
        name=asked.name,
        priority=asked.priority or 0,
        retries=asked.retries or 0,
        after=order.after,
        after_any=order.after_any,
        grid=grid,
        max_running=asked.max_running or (order.array[1] if order.array else None),
        held=order.held,
        dry_run=order.dry_run,
    )
    try:
        submitted = ask(request, Submitted)
    except Refused as error:
        raise Refused(_as_written(str(error), order)) from None
    keep_snapshot(submitted)
    return submitted, grid


def _as_written(refusal: str, order: Order) -> str:
    """The daemon's refusals begin with the option at fault, which a script may have spelt another way."""
    option = refusal.partition(" ")[0].removeprefix("--")
    if option == "ram" and order.ram_as_written:
        refusal = f"{order.ram_as_written} {refusal.split(' ', 2)[2]}"
    if line := order.places.get(option):
        return f"{line}: {refusal}"
    if option == "mem" and order.batch and "--ram" not in refusal:
        return f"{refusal} gpuq's --mem is GPU memory: for host RAM, which is sbatch's --mem, write --ram."
    return refusal


def _grid(order: Order) -> Grid | None:
    check_stray_values(order.argv, order.parameters, bool(order.array))
    read_by_script = re.findall(r"GPUQ_SWEEP_\w+", order.script.text) if order.script else ()
    indices = order.array[0] if order.array else None
    # Slurm lets the jobs of an array share a file.
    output = None if order.batch else order.output
    grid = make_grid((*order.argv, *read_by_script), order.parameters, indices, order.commands, output)
    if order.asked.max_running and not grid:
        raise Refused("--max-running is for many jobs: add --sweep, --array or --file, or leave it out.")
    return grid


def _check_notifications(order: Order, grid: Grid | None) -> None:
    from gpuq.execution.notifier import check_settings

    if grid and grid.size > MAX_NOTIFYING_JOBS:
        raise Refused(
            f"--notify could send {grid.size:,} messages: leave it out, and for one at the end run "
            "`gpuq submit --gpus 0 --after-any ID --notify true`."
        )
    check_settings(order.environment)


def _with_code(command: Command, order: Order) -> Command:
    argv, watched, script = command.argv, [], order.script
    if script:
        watched = watch(command.folder, [argv[script.at]], copied=True)
        argv = argv[: script.at] + argv[script.at + 1 :]
        if not order.dry_run:
            command = command.but(script=ScriptCopy(path=_copy_script(script, command), at=script.at))
    # Of a list of commands, the first does not speak for the others.
    named = [] if order.commands else list(named_files(argv))
    by_shell = list(_named_by_scripts(script, named, command.folder))
    if order.snapshot and not order.dry_run:
        command, named = _with_snapshot(command, order, named, by_shell)
    return command.but(watched=tuple(watched + watch(command.folder, named + by_shell))[:MAX_WATCHED])


def _named_by_scripts(script: Script | None, named: Sequence[str], folder: str) -> Iterator[str]:
    if script:
        yield from named_in_shell(script.text)
    for name in [name for name in named if name.endswith(SHELL_SUFFIXES)][:MAX_WATCHED]:
        yield from named_in_shell(os.fsdecode(read_small(os.path.join(folder, name)) or b""))


@contextmanager
def _own_folder(command: Command, name: str) -> Iterator[Path]:
    """Beside the logs, where any host that shares the home folder finds it."""
    folder = Path(command.log_folder, name)
    try:
        with under_umask(0o077):
            folder.mkdir(parents=True, exist_ok=True)
            yield folder
    except OSError as error:
        raise Refused(f"No copy of the code can be made in {folder} ({error.strerror}): make room there.") from None


def _copy_script(script: Script, command: Command) -> str:
    import hashlib
    import tempfile

    content = script.text.encode(errors="surrogateescape")
    with _own_folder(command, "scripts") as folder:
        path = folder / hashlib.sha256(content).hexdigest()[:20]
        if read_small(str(path)) != content:
            descriptor, draft = tempfile.mkstemp(dir=folder)
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # the job's record outlives a power cut, so this must too
            os.replace(draft, path)
    return str(path)


def _with_snapshot(command: Command, order: Order, named: list[str], by_shell: list[str]) -> tuple[Command, list[str]]:
    """Also returns those of the named files that the job will still read in place."""
    from gpuq.execution import code
    from gpuq.submission import snapshots

    paths = frozenset(os.path.normpath(os.path.join(command.folder, name)) for name in named)
    with _own_folder(command, "snapshots") as store:
        snapshots.clean_up(store, _is_open)
        command = command.but(snapshot=snapshots.take(command.folder, paths, store))
    argv = code.argv_to_run(command)
    as_module = "-m" in command.argv and "-m" not in argv
    in_place = [
        name
        for name in named
        if not ((copy := code.in_snapshot(name, command)) and (as_module or any(copy in word for word in argv)))
    ]
    if live := [name for name in in_place + by_shell if os.path.isfile(os.path.join(command.folder, name))]:
        way_out = "submit from a folder that holds it"
        if copy := code.in_snapshot(live[0], command):
            way_out = f'in the shell, write "$GPUQ_SNAPSHOT/{os.path.relpath(copy, command.snapshot)}"'
        order.remarks.append(f"{live[0]} will be read as it is when the job starts: {way_out}.")
    return command, in_place


def _is_open(any_id: int) -> bool:
    from gpuq.models.views import Shown

    with suppress(Refused):  # gone from the history
        return not ask(Show(id=any_id, brief=True), Shown).subject.ended_at
    return False


def keep_snapshot(submitted: Submitted) -> None:
    if submitted.snapshot and submitted.id:
        from gpuq.submission.snapshots import mark_used

        mark_used(submitted.snapshot, submitted.id)
