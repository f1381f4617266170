"""Lists the jobs that wait or run. %k is gpuq's own account of why a job waits, or how it ended."""

import os
import re
import shlex
import time
from collections.abc import Callable
from functools import partial
from itertools import count

from gpuq.cli.slurm import tell
from gpuq.client.slurm_jobs import Selection
from gpuq.errors import Refused
from gpuq.slurm.columns import Detail, Field, by_letters, by_names, detail_for, lines
from gpuq.slurm.options import CommandLine, Dialect, names, pairs
from gpuq.slurm.rows import OPEN, STATES, Row, parse_references, parse_states
from gpuq.slurm.site import LISTED_AFTER_END_S, PARTITION
from gpuq.slurm.times import format_moment, format_span
from gpuq.slurm.values import parse_count

# A job keeps no partition, account or QOS, so those options leave nothing out.
_DIALECT = Dialect(
    "squeue",
    valued=names("account clusters Format format iterate job jobs name nodelist partition qos sort state states user"),
    flags=names("all array local long me noconvert noheader"),
    short=pairs("""
        A=account a=all h=noheader i=iterate j=jobs l=long M=clusters n=name O=Format o=format p=partition q=qos
        r=array S=sort t=states u=user w=nodelist
    """),
)
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"


def _end(row: Row) -> float | None:
    job = row.job
    return job.ended_at or (job.started_at and job.resources.time_s and job.started_at + job.resources.time_s)


def _left_s(row: Row) -> float | None:
    return row.job.resources.time_s and row.job.resources.time_s - row.run_s


def _gpus(row: Row) -> str:
    return f"gres:gpu:{row.job.resources.gpus}" if row.job.resources.gpus else "N/A"


_FIELDS: dict[str, Field[Row]] = {
    "i jobarrayid": Field("JOBID", lambda row: row.id),
    "A jobid": Field("JOBID", lambda row: row.raw_id),
    "F arrayjobid": Field("ARRAY_JOB_ID", lambda row: row.array_id),
    "K arraytaskid": Field("ARRAY_TASK_ID", lambda row: row.index),
    "j name": Field("NAME", lambda row: row.job.name),
    "u username": Field("USER", lambda row: row.job.user),
    "t statecompact": Field("ST", lambda row: STATES[row.state][0]),
    "T state": Field("STATE", lambda row: row.state),
    "r reason": Field("REASON", lambda row: row.reason),
    "R reasonlist": Field("NODELIST(REASON)", lambda row: row.node if row.reason == "None" else f"({row.reason})"),
    "N nodelist": Field("NODELIST", lambda row: row.node),
    "B batchhost": Field("EXEC_HOST", lambda row: row.node or "n/a"),
    "M timeused": Field("TIME", lambda row: format_span(row.run_s, short=True)),
    "l timelimit": Field("TIME_LIMIT", lambda row: format_span(row.job.resources.time_s, short=True)),
    "L timeleft": Field("TIME_LEFT", lambda row: format_span(_left_s(row), short=True)),
    "V submittime": Field("SUBMIT_TIME", lambda row: format_moment(row.job.submitted_at)),
    "S starttime": Field("START_TIME", lambda row: format_moment(row.job.started_at, "N/A")),
    "e endtime": Field("END_TIME", lambda row: format_moment(_end(row), "N/A")),
    "b tres-per-node gres": Field("TRES_PER_NODE", _gpus),
    "tres-alloc": Field("TRES_ALLOC", lambda row: row.tres),
    "m minmemory": Field("MIN_MEMORY", lambda row: row.ram),
    "k comment": Field("COMMENT", lambda row: row.job.message or "(null)", detail=Detail.ALL),
    "o command": Field("COMMAND", lambda row: shlex.join(row.job.argv or ()) or "(null)", detail=Detail.ALL),
    "Z workdir": Field("WORK_DIR", lambda row: row.job.folder or "(null)"),
    "stdout": Field("STDOUT", lambda row: row.job.log or "(null)", detail=Detail.ALL),
    "D numnodes": Field("NODES", lambda _: 1),
    "P partition": Field("PARTITION", lambda _: PARTITION),
    "a account": Field("ACCOUNT", lambda _: "(null)"),
    "q qos": Field("QOS", lambda _: "(null)"),
    "C numcpus": Field("CPUS", lambda _: "N/A"),
    "Q prioritylong": Field("PRIORITY", lambda _: "N/A"),
}
_SORT_KEYS: dict[str, Callable[[Row], float | str]] = {
    **dict.fromkeys("iA", lambda row: row.job.id),
    **dict.fromkeys("tT", lambda row: list(STATES).index(row.state)),
    **dict.fromkeys("PpQ", lambda _: 0),
    "j": lambda row: row.job.name,
    "u": lambda row: row.job.user,
    "N": lambda row: row.node,
    "M": lambda row: row.run_s,
    "l": lambda row: row.job.resources.time_s or 0,
    "V": lambda row: row.job.submitted_at,
    "S": lambda row: row.job.started_at or 0,
    "e": lambda row: _end(row) or 0,
}


def squeue(arguments: list[str]) -> None:
    line = CommandLine(arguments, _DIALECT)
    references = parse_references([*line.values("job", "jobs"), *line.operands])
    if "Format" in line:
        columns = by_names(line.value("Format"), _FIELDS)
    else:
        default = _LONG if "long" in line else os.environ.get("SQUEUE_FORMAT") or _DEFAULT
        columns = by_letters(line.value("format", default), _FIELDS)
    states = parse_states(line.words("state", "states")) or OPEN
    select = partial(Selection, references=references, detail=detail_for(columns), warn=partial(tell, "squeue"))
    pause_s = parse_count(line.value("iterate"), "iterate") if "iterate" in line else 0
    for turn in count():
        since = None if states <= OPEN else time.time() - LISTED_AFTER_END_S
        selection = select(
            names=line.listed("name"), users=line.words("user"), mine="me" in line, states=states, since=since
        )
        rows = selection.rows(fold="array" not in line)
        if not rows and len(references) == 1 and not turn and not select().jobs():
            raise Refused("Invalid job id specified: `sacct` lists your jobs.")
        if nodes := line.words("nodelist"):
            rows = [row for row in rows if row.node in nodes]
        _sort(rows, line.words("sort") or ["t"])
        if ("long" in line or pause_s) and "noheader" not in line:
            print(time.strftime("%a %b %d %H:%M:%S %Y"))
        for text in lines(columns, rows, "noheader" not in line):
            print(text)
        if not pause_s:
            return
        print(flush=True)
        time.sleep(pause_s)


def _sort(rows: list[Row], keys: list[str]) -> None:
    for key in reversed(keys):
        if not (match := re.fullmatch("([-+]?)(.)", key)) or match[2] not in _SORT_KEYS:
            raise Refused(f"--sort {key} is not supported: choose among {', '.join(_SORT_KEYS)}.")
        rows.sort(key=_SORT_KEYS[match[2]], reverse=match[1] == "-")
