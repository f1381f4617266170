"""The options that a directive can name."""

from collections.abc import Mapping
from typing import NamedTuple


class Dialect(NamedTuple):
    valued: frozenset[str]
    flags: frozenset[str]  # a value, if any, must follow an equals sign
    short: Mapping[str, str]
    has_site_options: bool


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SBATCH = Dialect(
    valued=_names("""
        account acctg-freq array batch bb bbf begin chdir cluster cluster-constraint clusters comment constraint
        container container-image core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot
        dependency distribution error exclude export export-file extra-node-info gid gpu-bind gpu-freq gpus
        gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input job-name kill-on-invalid-dep licenses
        mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes
        ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition power prefer
        priority profile qos reservation signal sockets-per-node switches tasks-per-node thread-spec threads-per-core
        time time-min tmp uid wait-all-nodes wckey workdir wrap
    """),
    flags=_names("""
        contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue overcommit oversubscribe parsable
        propagate quiet reboot requeue spread-job test-only use-min-nodes verbose wait
    """),
    short=dict(
        pair.split("=")
        for pair in _names("""
            A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir d=dependency e=error
            F=nodefile G=gpus H=hold i=input J=job-name k=no-kill L=licenses M=clusters m=distribution N=nodes n=ntasks
            O=overcommit o=output p=partition Q=quiet q=qos S=core-spec s=oversubscribe t=time v=verbose W=wait
            w=nodelist x=exclude
        """)
    ),
    has_site_options=True,
)
GPUQ = Dialect(
    valued=_names("mem gpus time ram gpu-type gpu-ids host name priority retries max-running notify-on"),
    flags=_names("notify snapshot"),
    short={},
    has_site_options=False,
)
ALIASES = {"container-image": "container", "tasks-per-node": "ntasks-per-node", "workdir": "chdir"}
# These override the script, as they do for sbatch.
VARIABLES = {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_ERROR": "error",
    "SBATCH_EXPORT": "export",
    "SBATCH_GPUS": "gpus",
    "SBATCH_GPUS_PER_NODE": "gpus-per-node",
    "SBATCH_GPUS_PER_TASK": "gpus-per-task",
    "SBATCH_GRES": "gres",
    "SBATCH_JOB_NAME": "job-name",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_OUTPUT": "output",
    "SBATCH_SIGNAL": "signal",
    "SBATCH_TIMELIMIT": "time",
}
