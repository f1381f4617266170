"""Holds cases.py against a real Slurm that you have set up for it.

    SBATCH_UNDER_TEST=/path/to/slurm.conf scripts/test -n0 -m slow tests/slurm

Its one node needs 8 CPUs, 4G of RAM, and four GPUs of type a100, which may be files like /dev/null.
"""

import os
import re
import subprocess

import pytest

from tests.box import until
from tests.slurm.cases import ACCEPTED, DEFAULTS, REFUSED, script_with

CONFIGURATION = os.environ.get("SBATCH_UNDER_TEST")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CONFIGURATION, reason="SBATCH_UNDER_TEST names no Slurm")]


def slurm(folder, *argv):
    environment = os.environ | {"SLURM_CONF": CONFIGURATION}
    return subprocess.run(argv, cwd=folder, env=environment, capture_output=True, text=True)


def sbatch(folder, directives):
    (folder / "job.sh").write_text(script_with(directives, 'echo "$CUDA_VISIBLE_DEVICES"'))
    return slurm(folder, "sbatch", "--parsable", "job.sh")


@pytest.mark.parametrize(("directives", "expected"), ACCEPTED)
def test_slurm_gives_the_same(tmp_path, directives, expected):
    done = sbatch(tmp_path, directives)
    assert not done.returncode, done.stderr
    job = done.stdout.strip()
    shown = until(lambda: "=COMPLETED" in (text := slurm(tmp_path, "scontrol", "show", "job", job).stdout) and text)
    # With no limit, a job that has run shows a year.
    limit = re.search(r"TimeLimit=(?!365-)(?:(\d+)-)?(\d+):(\d+)", shown)
    found = {
        "name": re.search("JobName=(.*)", shown)[1],
        "minutes": limit and 1440 * int(limit[1] or 0) + 60 * int(limit[2]) + int(limit[3]),
        "gpus": len(re.findall(r"\d+", (tmp_path / f"slurm-{job}.out").read_text())),
        "cpus": int(re.search(r"NumCPUs=(\d+)", shown)[1]),
        "ram_mib": None,
    }
    if "ram_mib" in expected:
        size, unit = re.search(r"TRES=\S*mem=(\d+)([MG])", shown).groups()
        found["ram_mib"] = int(size) * (1024 if unit == "G" else 1)
    assert found == DEFAULTS | expected


@pytest.mark.parametrize(("directives", "_"), REFUSED)
def test_slurm_refuses_the_same(tmp_path, directives, _):
    assert sbatch(tmp_path, directives).returncode
