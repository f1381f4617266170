"""Lists jobs, ended or not: yours since midnight, or those that the options name. Steps are not listed."""

import os
import time
from functools import partial

from gpuq.cli.slurm import tell
from gpuq.client.slurm_jobs import Selection, find_arrays
from gpuq.models.found import FoundJob
from gpuq.slurm.columns import Column, Detail, Field, detail_for, for_sacct, lines
from gpuq.slurm.options import CommandLine, Dialect, names, pairs
from gpuq.slurm.rows import Row, parse_references, parse_states
from gpuq.slurm.site import CLUSTER, PARTITION
from gpuq.slurm.times import format_moment, format_span, parse_past_moment
from gpuq.text import split_lists

_DIALECT = Dialect(
    "sacct",
    valued=names("accounts clusters delimiter endtime format jobs name partition qos starttime state uid user"),
    flags=names("allclusters allocations allusers array brief helpformat local noheader parsable parsable2"),
    short=pairs("""
        A=accounts a=allusers b=brief E=endtime e=helpformat j=jobs L=allclusters M=clusters n=noheader o=format
        P=parsable2 p=parsable q=qos r=partition S=starttime s=state u=user X=allocations
    """),
)
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
# Clients and aliases ask for these. gpuq has no such figure, so they stay empty.
_EMPTY = "Account AllocCPUS NCPUS ReqCPUS NTasks CPUTime TotalCPU AveRSS MaxRSS MaxVMSize QOS"
# Of names that begin alike, an abbreviation means the first.
_FIELDS: list[Field[Row]] = [
    Field("JobID", lambda row: row.id, -12, Detail.STATE),
    Field("JobIDRaw", lambda row: row.raw_id, -12, Detail.STATE),
    Field("JobName", lambda row: row.job.name, 10, Detail.STATE),
    Field("User", lambda row: row.job.user, 9, Detail.STATE),
    Field("State", lambda row: row.state, 10, Detail.STATE),
    Field("ExitCode", lambda row: row.exit_code, 8, Detail.STATE),
    Field("Reason", lambda row: row.reason, 22, Detail.STATE),
    Field("Comment", lambda row: row.job.message or "", 14, Detail.ALL),
    Field("Submit", lambda row: format_moment(row.job.submitted_at), 19),
    Field("Start", lambda row: format_moment(row.job.started_at), 19),
    Field("End", lambda row: format_moment(row.job.ended_at), 19),
    Field("Elapsed", lambda row: format_span(row.run_s), 10),
    Field("ElapsedRaw", lambda row: int(row.run_s), 10),
    Field("Timelimit", lambda row: format_span(row.job.resources.time_s), 10),
    Field("NodeList", lambda row: row.node or "None assigned", 15, Detail.STATE),
    Field("NNodes", lambda _: 1, 8),
    Field("ReqMem", lambda row: row.ram, 10),
    Field("ReqTRES", lambda row: row.tres, 10),
    Field("AllocTRES", lambda row: row.tres if row.node else "", 10),
    Field("WorkDir", lambda row: row.job.folder or "", 20),
    Field("Partition", lambda _: PARTITION, 10, Detail.STATE),
    Field("Cluster", lambda _: CLUSTER, 10, Detail.STATE),
    *(Field[Row](title, lambda _: "", 10, Detail.STATE) for title in _EMPTY.split()),
]


def sacct(arguments: list[str]) -> None:
    line = CommandLine(arguments, _DIALECT)
    line.refuse_operands()
    if "helpformat" in line:
        print(*(field.title for field in _FIELDS))
        return
    default = _BRIEF if "brief" in line else os.environ.get("SACCT_FORMAT") or _DEFAULT
    columns = for_sacct(line.words("format") or split_lists([default]), _FIELDS)
    selection = _selection(line, detail_for(columns))
    rows = selection.rows(fold="array" not in line)
    titles = {column.field.title for column in columns}
    if "JobIDRaw" in titles and "JobID" not in titles and not selection.states:
        rows = _with_whole_arrays(rows)
    header = "noheader" not in line
    if "parsable" in line or "parsable2" in line:
        delimiter = line.value("delimiter", "|")
        columns = [Column(column.field, 0, delimiter) for column in columns]
        columns[-1] = columns[-1]._replace(suffix="" if "parsable2" in line else delimiter)
    elif header:
        print(*lines(columns, (), header=True))
        print("".join("-" * abs(column.width) + " " for column in columns))
        header = False
    for text in lines(columns, rows, header, cut_mark="+"):
        print(text)


def _selection(line: CommandLine, detail: Detail) -> Selection:
    references, users, now = parse_references(line.values("jobs")), line.words("user", "uid"), time.time()
    since, until = line.value("starttime", "" if references else "midnight"), line.value("endtime")
    return Selection(
        warn=partial(tell, "sacct"),
        references=references,
        detail=detail,
        names=line.listed("name"),
        users=() if "allusers" in line else users,
        mine=not (users or references or "allusers" in line or os.getuid() == 0),
        states=parse_states(line.words("state")),
        since=parse_past_moment(since, "starttime", now) if since else None,
        until=parse_past_moment(until, "endtime", now) if until else None,
    )


def _with_whole_arrays(rows: list[Row]) -> list[Row]:
    """In Slurm, an array's own id is the raw id of its last job, and Snakemake waits for that row to end.

    Here no job has that id, so the row shows the state of the whole array.
    """
    wholes = (
        Row(FoundJob.model_validate(array.model_dump(include=set(FoundJob.model_fields))), rows[0].now)
        for array in find_arrays(row.job for row in rows)
    )
    return sorted([*wholes, *(row for row in rows if not row.indices)], key=lambda row: row.job.id)
