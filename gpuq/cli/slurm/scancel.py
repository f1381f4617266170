"""Cancels jobs: scancel ID..., or yours that the options name.

With --signal, only sends that: to a script's steps, or with --batch to the script."""

from gpuq.client.connection import ask
from gpuq.client.slurm_jobs import Selection, as_user_name, fewest_ids, own_ids
from gpuq.errors import Refused
from gpuq.models.signals import signal_number
from gpuq.protocol import Cancel, Message
from gpuq.slurm.columns import Detail
from gpuq.slurm.options import CommandLine, Dialect, names, pairs
from gpuq.slurm.rows import OPEN, parse_references, parse_states

_DIALECT = Dialect(
    "scancel",
    valued=names("clusters jobname name signal state user"),
    flags=names("batch full me quiet verbose"),
    short=pairs("b=batch f=full M=clusters n=name Q=quiet s=signal t=state u=user v=verbose"),
)


def scancel(arguments: list[str]) -> None:
    line = CommandLine(arguments, _DIALECT)
    number = signal_number(line.value("signal"))
    if "signal" in line and not number:
        raise Refused(f"--signal {line.value('signal')!r} is not a signal: write it like USR1.")
    references, user = parse_references(line.operands), as_user_name(line.value("user").strip())
    job_names, states = line.listed("name", "jobname"), parse_states(line.words("state"))
    # Otherwise `scancel --me -n "$UNSET"` would cancel everything.
    for name in ("user", "name", "jobname", "state"):
        if name in line and not line.listed(name):
            raise Refused(f"--{name} is empty: give it a value, or leave it out.")
    if not (references or user or job_names or states or "me" in line):
        raise Refused("No job is named: give its id, or --me for all of yours.")
    if not (user or job_names or states or "me" in line):
        request = Cancel(ids=own_ids(references))
    elif not (references or job_names or states):
        request = Cancel(all_of=user or None, all_mine=not user)
    else:
        selection = Selection(
            references=references,
            names=job_names,
            users=[user] if user else (),
            mine="me" in line or not (user or references),
            states=states or OPEN,
            detail=Detail.STATE,
        )
        request = Cancel(ids=fewest_ids([job for job in selection.jobs() if not job.ended_at]))
    # A script's trap passes its signal on in this way, and must not get it again.
    steps_only = bool(number) and "batch" not in line and "full" not in line
    answer = ask(request.but(signal=number, steps_only=steps_only), Message)
    if "verbose" in line:
        print(answer.text)
