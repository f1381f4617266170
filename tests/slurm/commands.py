"""Slurm's commands in a box."""

import subprocess

from gpuq.slurm.site import COMMANDS


def with_slurm(box):
    """They go first on PATH, so that no test reaches a real Slurm."""
    kept = {name: value for name, value in box.environment.items() if not name.startswith(("SLURM", "SBATCH_"))}
    box.environment = kept | {"PATH": f"{COMMANDS}:{kept['PATH']}"}
    return box


def shell(box, script, code=0, timeout_s=100, **options):
    """Runs a bash script, and checks its exit code unless `code` is None."""
    child = box.popen("bash", "-c", script, **options)
    stdout, stderr = child.communicate(timeout=timeout_s)
    assert code in (None, child.returncode), f"{script} exited with {child.returncode}: {stdout}{stderr}"
    return subprocess.CompletedProcess(script, child.returncode, stdout, stderr)


def sbatch(box, options, body, **keywords):
    (box.work / "job.sh").write_text(f"#!/bin/bash\n{body}\n")
    return int(shell(box, f"sbatch --parsable {options} <job.sh", **keywords).stdout)
