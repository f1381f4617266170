"""scontrol show job [ID] | node | partition | config | hostnames [LIST]
scontrol requeue | hold | release ID..."""

import os
import re
import signal
import time
from collections.abc import Iterator, Sequence
from itertools import islice, product

from gpuq.errors import Refused
from gpuq.slurm.options import CommandLine, Dialect, names, pairs, split_outside_brackets
from gpuq.slurm.site import CLUSTER, LISTED_AFTER_END_S, PARTITION, VERSION
from gpuq.text import printable
lazy from gpuq import protocol
lazy from gpuq.cli.slurm.sinfo import find_nodes
lazy from gpuq.client.connection import ask
lazy from gpuq.client.slurm_jobs import Selection, own_ids
lazy from gpuq.slurm.rows import OPEN, Row, parse_references
lazy from gpuq.slurm.times import format_moment, format_span
lazy from gpuq.submission.sweeps import MAX_VALUES

_DIALECT = Dialect(
    "scontrol",
    valued=names("clusters"),
    flags=names("all details oneliner quiet"),
    short=pairs("a=all d=details M=clusters o=oneliner Q=quiet"),
)
_CHANGES = {"hold": "Hold", "uhold": "Hold", "release": "Release", "requeue": "Requeue"}
_INSTEAD = {"update": "`gpuq edit` changes a job", "top": "use `gpuq edit ID --priority 1`"}
MAX_HOSTS = 100_000

type Record = list[str]  # its lines


def scontrol(arguments: list[str]) -> None:
    line = CommandLine(arguments, _DIALECT)
    verb, *words = line.operands or [""]
    if (verb := verb.lower()) in _CHANGES:
        _change(verb, words)
    elif verb == "show" and words:
        kind, _, name = words[0].partition("=")
        _show(kind.lower(), [name] if name else words[1:], "oneliner" in line)
    else:
        way_out = _INSTEAD.get(verb, "it has show, requeue, hold and release")
        raise Refused(f"gpuq's scontrol does not support {' '.join(line.operands[:1]) or 'a prompt'}: {way_out}.")


def _change(verb: str, words: Sequence[str]) -> None:
    # A job that requeues itself is then stopped, and its handler must still get the answer.
    if verb == "requeue" and "GPUQ_JOB_ID" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not (references := parse_references(re.sub("(?i)^job(id)?=", "", word) for word in words)):
        raise Refused(f"No job is named: write `scontrol {verb} ID`.")
    ask(getattr(protocol, _CHANGES[verb])(ids=own_ids(references)), protocol.Message)


def _show(kind: str, words: Sequence[str], one_line: bool) -> None:
    if kind in ("hostname", "hostnames"):
        if not (listed := ",".join(words) or os.environ.get("SLURM_JOB_NODELIST")):
            raise Refused("There is no list of hosts outside a job: give one.")
        print(*map(printable, _host_names(listed)), sep="\n")
        return
    if kind in ("config", "conf"):
        print(f"Configuration data as of {format_moment(time.time())}")
        settings = {
            "ClusterName": CLUSTER,
            "MaxArraySize": MAX_VALUES,
            "MinJobAge": f"{LISTED_AFTER_END_S} sec",
            "SLURM_VERSION": VERSION,
        }
        print(*(f"{name:23} = {value}" for name, value in settings.items()), sep="\n")
        return
    if kind in ("job", "jobs", "jobid"):
        records = list(map(_job, _rows(words)))
    elif kind in ("node", "nodes"):
        records = list(_nodes(words))
    elif kind in ("part", "partition", "partitions"):
        nodes = ",".join(node.name for node in find_nodes())
        records = [
            [f"PartitionName={PARTITION}", "Default=YES MaxNodes=1 MaxTime=UNLIMITED", f"Nodes={nodes}", "State=UP"]
        ]
    else:
        raise Refused(f"gpuq's scontrol cannot show {kind}: it shows job, node, partition, config and hostnames.")
    for record in records:
        print(" ".join(map(printable, record)) if one_line else "\n   ".join(map(printable, record)) + "\n")


def _host_names(listed: str) -> list[str]:
    """Expands `a[08-10],b`."""
    hosts: list[str] = []
    for pattern in split_outside_brackets(listed):
        parts = re.split(r"\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]", pattern)
        if any("[" in part for part in parts):
            raise Refused(f"{pattern[:100]!r} is not a list of hosts: write it like node[1-4].")
        choices = (islice(_numbers(part), MAX_HOSTS + 1) if at % 2 else [part] for at, part in enumerate(parts))
        hosts += map("".join, islice(product(*choices), MAX_HOSTS + 1))
        if len(hosts) > MAX_HOSTS:
            raise Refused(f"A list has at most {MAX_HOSTS:,} hosts: give a shorter one.")
    return hosts


def _numbers(spans: str) -> Iterator[str]:
    for first, _, last in (span.partition("-") for span in spans.split(",")):
        yield from (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))


def _rows(words: Sequence[str]) -> list[Row]:
    references = parse_references(words)
    rows = Selection(references=references, states=() if references else OPEN).rows()
    if references and not rows:
        raise Refused("Invalid job id specified: `sacct` lists your jobs.")
    return rows


def _job(row: Row) -> Record:
    job = row.job
    in_array = "" if job.array_index is None else f" ArrayJobId={row.array_id} ArrayTaskId={row.index}"
    times = f"StartTime={format_moment(job.started_at)} EndTime={format_moment(job.ended_at)}"
    record = [
        f"JobId={row.raw_id}{in_array} JobName={job.name}",
        f"UserId={job.user}",
        f"JobState={row.state} Reason={row.reason}",
        f"Restarts={max(0, job.attempt - (not job.state.waiting))} ExitCode={row.exit_code}",
        f"RunTime={format_span(row.run_s)} TimeLimit={format_span(job.resources.time_s)}",
        f"SubmitTime={format_moment(job.submitted_at)}",
        times,
        f"Partition={PARTITION}",
        f"NodeList={row.node or '(null)'}",
        *([f"BatchHost={row.node}"] if row.node else []),
        "NumNodes=1",
        f"TRES={row.tres}",
        *([f"Comment={job.message}"] if job.message else []),
    ]
    if job.argv and job.folder:
        # Scripts find their own file by this line, since $0 is a copy.
        paths = (os.path.normpath(os.path.join(job.folder, word)) for word in job.argv[1:3])
        record += [f"Command={next(filter(os.path.isfile, paths), job.argv[0])}", f"WorkDir={job.folder}"]
    if job.log:
        record += [f"StdErr={job.error_log or job.log}", "StdIn=/dev/null", f"StdOut={job.log}"]
    return record


def _nodes(wanted: Sequence[str]) -> Iterator[Record]:
    if not (nodes := [node for node in find_nodes() if not wanted or node.name in wanted]):
        raise Refused(f"There is no node {wanted[0]}: `sinfo` lists them.")
    for node in nodes:
        yield [
            f"NodeName={node.name}",
            f"CPUTot={node.cpus}",
            f"Gres={node.gres}",
            f"GresUsed={node.gres_used}",
            f"RealMemory={node.ram_mib}",
            f"State={node.state.upper()}",
            f"Partitions={PARTITION}",
        ]
