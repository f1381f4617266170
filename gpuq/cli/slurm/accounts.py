"""Lists your accounts, of which gpuq has none. Snakemake asks, and then goes on without checking its account."""

from gpuq.errors import Refused
from gpuq.slurm.options import CommandLine, Dialect, names, pairs

_SACCTMGR = Dialect(
    "sacctmgr",
    valued=names(""),
    flags=names("associations noheader parsable parsable2"),
    short=pairs("n=noheader P=parsable2 p=parsable s=associations"),
)
_SSHARE = Dialect(
    "sshare",
    valued=names("format"),
    flags=names("noheader parsable parsable2 Users"),
    short=pairs("n=noheader o=format P=parsable2 p=parsable U=Users"),
)


def sacctmgr(arguments: list[str]) -> None:
    line = CommandLine(arguments, _SACCTMGR)
    if line.operands[:1] not in (["list"], ["show"]) or "noheader" not in line:
        raise Refused("gpuq has no accounts: its quotas are in its settings.")


def sshare(arguments: list[str]) -> None:
    if "noheader" not in CommandLine(arguments, _SSHARE):
        raise Refused("gpuq has no accounts: `gpuq report` shows what each person has used.")
