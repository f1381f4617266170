"""Slurm's commands in a lab with several hosts."""

from tests.cluster.conftest import site  # noqa: F401
from tests.cluster.site import USER
from tests.slurm.commands import sbatch, shell, with_slurm


def test_an_array_on_another_host_is_listed_and_cancelled(site):  # noqa: F811
    a, _ = map(with_slurm, site.run("ab", [11264]))
    array = sbatch(a, "--gpus=1 -a 0-499", "#GPUQ --host b\nsleep 600", user=USER)
    # A search gives up on a host that is slow to answer, and says so. Whoever typed it would then try again.
    script = f"""again() {{ until "$@" >said 2>warned && [ ! -s warned ]; do sleep 0.1; done; cat said; }}
    until squeue -h -t R | grep -q .; do sleep 0.1; done; again scancel {array}_2
    again sacct -nP -o JobID,State,NodeList -j {array}; sinfo -hNo '%N %G'; scancel {array}"""
    assert shell(a, script, user=USER).stdout.splitlines() == [
        f"{array}_0|RUNNING|b",
        f"{array}_[1,3-499]|PENDING|None assigned",
        f"{array}_2|CANCELLED|None assigned",
        "a gpu:1",
        "b gpu:1",
    ]
    assert a.ended(array).counts == {"cancelled": 500}
