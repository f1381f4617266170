"""Checks a draft, copies its code and sends it to the daemon: the common part of `gpuq submit` and `gpuq.submit`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.execution.code import SHELL_SUFFIXES, argv_to_run, in_snapshot, named_files, named_in_shell, read_small, watch
from gpuq.home import Home
from gpuq.models.request import MAX_WATCHED, Command, Grid, ScriptCopy
from gpuq.protocol import Show, Submit, Submitted
from gpuq.submission.command import (
    Draft,
    Script,
    capture,
    check_programs,
    has_directives,
    make_private_folder,
    named_output,
)
from gpuq.submission.mistakes import check_logs, likely_mistakes
from gpuq.submission.sweeps import check_stray_values, make_grid
lazy from gpuq.execution.notifier import check_settings
lazy from gpuq.models.views import Shown
lazy from gpuq.scheduler.estimator import program_name
lazy from gpuq.submission.script import follow_directives, within_ram
lazy from gpuq.submission.snapshots import clean_up, copy_script, mark_used, take

MAX_NOTIFYING_JOBS = 25


def submit_draft(draft: Draft) -> tuple[Submitted, Grid | None]:
    """Adds to `draft.warnings`, which the caller shows."""
    search_path = draft.environment.get("PATH")
    if draft.batch:
        pass  # sbatch has read the script
    elif not draft.commands and has_directives(draft.argv[0], search_path, draft.submit_folder):
        follow_directives(draft)
    elif (
        draft.argv[0] in ("bash", "sh") and draft.argv[1:] and has_directives(draft.argv[1], folder=draft.submit_folder)
    ):
        draft.warnings.append(f"{draft.argv[0]} skips the directives in {draft.argv[1]}: submit the script by itself.")
    if draft.spec.output and not draft.batch:
        output = named_output(draft.spec.output, draft, draft.spec.name or program_name(draft.argv))
        draft.spec = draft.spec.but(output=output)
    grid, home = _grid(draft), Home.find()
    command = capture(draft.argv, None if draft.batch else draft.spec.output, home, draft.submit_folder)
    if draft.batch:
        command = command.but(batch=draft.batch, output=draft.spec.output, folder=draft.chdir or command.folder)
    check_programs(draft.argv, grid, search_path, draft.submit_folder)
    check_logs(draft, command, grid)
    if draft.spec.occasions:
        _check_notifications(draft, grid)
    command = _with_code(command.but(notify=draft.spec.occasions), draft)
    draft.warnings += likely_mistakes(draft, command, grid)

    def send() -> Submitted:
        request = Submit.from_spec(draft.spec, command, draft.environment).but(
            grid=grid,
            max_running=draft.spec.max_running or (draft.array[1] if draft.array else None),
            dry_run=draft.dry_run,
        )
        return ask(request, Submitted)

    try:
        submitted = within_ram(draft, send) if draft.batch else send()
    except Refused as error:
        raise Refused(_in_script_terms(error, draft), error.option) from None
    keep_snapshot(submitted)
    return submitted, grid


def _in_script_terms(error: Refused, draft: Draft) -> str:
    """If a script set the option that the daemon refused, gives the script's line and its spelling of the option."""
    text, spec = str(error), draft.spec
    if error.option in draft.lines:
        return f"{draft.lines[error.option]}: {text}"
    # With no GPU, the daemon's own message already suggests --ram.
    if error.option == "mem" and draft.batch and spec.gpus != 0:
        return f"{text} gpuq's --mem is GPU memory: for host RAM, which is sbatch's --mem, write --ram."
    return text


def _grid(draft: Draft) -> Grid | None:
    check_stray_values(draft.argv, draft.parameters, bool(draft.array))
    read_by_script = re.findall(r"GPUQ_SWEEP_\w+", draft.script.text) if draft.script else ()
    indices = draft.array[0] if draft.array else None
    # Slurm lets the jobs of an array share a file.
    output = None if draft.batch else draft.spec.output
    grid = make_grid((*draft.argv, *read_by_script), draft.parameters, indices, draft.commands, output)
    if draft.spec.max_running and not grid:
        raise Refused("--max-running is for many jobs: add --sweep, --array or --file, or leave it out.")
    return grid


def _check_notifications(draft: Draft, grid: Grid | None) -> None:
    if grid and grid.size > MAX_NOTIFYING_JOBS:
        raise Refused(
            f"--notify could send {grid.size:,} messages: leave it out, and for one at the end run "
            "`gpuq submit --gpus 0 --after-any ID --notify true`."
        )
    check_settings(draft.environment)


def _with_code(command: Command, draft: Draft) -> Command:
    """Copies the script and the snapshot, and lists the files to check for edits when the job starts."""
    argv, watched, script = command.argv, [], draft.script
    if script:
        watched = watch(command.folder, [argv[script.at]], copied=True)
        argv = argv[: script.at] + argv[script.at + 1 :]
        if not draft.dry_run:
            with _private_folder(command, "scripts") as store:
                command = command.but(script=ScriptCopy(path=copy_script(script.text, store), at=script.at))
    # With --file, argv is only the first command, and its files say nothing about the others.
    named = [] if draft.commands else list(named_files(argv))
    by_shell = list(_named_by_scripts(script, named, command.folder))
    if draft.spec.snapshot and not draft.dry_run:
        command, named = _with_snapshot(command, draft, named, by_shell)
    return command.but(watched=tuple(watched + watch(command.folder, named + by_shell))[:MAX_WATCHED])


def _named_by_scripts(script: Script | None, named: Sequence[str], folder: str) -> Iterator[str]:
    if script:
        yield from named_in_shell(script.text)
    for name in [name for name in named if name.endswith(SHELL_SUFFIXES)][:MAX_WATCHED]:
        yield from named_in_shell(os.fsdecode(read_small(os.path.join(folder, name)) or b""))


@contextmanager
def _private_folder(command: Command, name: str) -> Iterator[Path]:
    """Makes a private folder beside the logs, where every host that shares the home folder finds it."""
    folder = Path(command.log_folder, name)
    try:
        make_private_folder(folder)
        yield folder
    except OSError as error:
        raise Refused(f"No copy of the code can be made in {folder} ({error.strerror}): make room there.") from None


def _with_snapshot(command: Command, draft: Draft, named: list[str], by_shell: list[str]) -> tuple[Command, list[str]]:
    """Also returns those of the named files that the job will still read in place."""
    paths = frozenset(os.path.normpath(os.path.join(command.folder, name)) for name in named)
    with _private_folder(command, "snapshots") as store:
        clean_up(store, _has_not_ended)
        command = command.but(snapshot=take(command.folder, paths, store))
    argv = argv_to_run(command)
    as_module = "-m" in command.argv and "-m" not in argv
    in_place = [
        name
        for name in named
        if not ((copy := in_snapshot(name, command)) and (as_module or any(copy in word for word in argv)))
    ]
    if live := [name for name in in_place + by_shell if os.path.isfile(os.path.join(command.folder, name))]:
        way_out = "submit from a folder that holds it"
        if copy := in_snapshot(live[0], command):
            way_out = f'in the shell, write "$GPUQ_SNAPSHOT/{os.path.relpath(copy, command.snapshot)}"'
        draft.warnings.append(f"{live[0]} will be read as it is when the job starts: {way_out}.")
    return command, in_place


def _has_not_ended(any_id: int) -> bool:
    with suppress(Refused):  # gone from the history
        return not ask(Show(id=any_id, brief=True), Shown).subject.ended_at
    return False


def keep_snapshot(submitted: Submitted) -> None:
    if submitted.snapshot and submitted.id:
        mark_used(submitted.snapshot, submitted.id)
