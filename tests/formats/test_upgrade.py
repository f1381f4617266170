"""Jobs that a released gpuq started end rightly under today's daemon. Needs the repository's history."""

import shutil
import subprocess

import pytest

from tests.box import GATE, ROOT, alive, simjob, until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("release", ["1967620"])
def test_jobs_that_a_release_started_end_rightly_after_an_upgrade_in_place(make_box, release):
    box = make_box()
    site = box.folder / "site"
    site.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", release, "gpuq"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "--extract", "--directory", site], input=archive, check=True)
    box.environment["PYTHONPATH"] = str(site)
    gate = f"echo began; {GATE}; exit "
    succeeding, failing = (box.submit("--mem", "1G", "sh", "-c", gate + code) for code in "07")
    cancelled, timed = (box.submit("--mem", "2G", "--time", "1h", *simjob(1000)) for _ in range(2))
    waiting = box.submit("--after", succeeding, "true")
    until(lambda: len(box.ledger()) == 2, "the jobs to reach their GPUs")
    assert (site / "gpuq/comforts").is_dir()

    shutil.rmtree(site / "gpuq")
    shutil.copytree(ROOT / "gpuq", site / "gpuq")
    assert "other code" in box.gpuq("daemon", "status").stderr
    box.gpuq("daemon", "restart")
    assert [box.show(job).state for job in (succeeding, failing, cancelled, timed)] == ["running"] * 4
    until(lambda: box.show(timed).mem_mib == 1000, "the new daemon to measure an old worker's job")
    box.gpuq("cancel", cancelled)
    box.gpuq("edit", timed, "--time", "1s")
    (box.work / "go").touch()

    ended = [box.ended(job) for job in (succeeding, failing, cancelled, timed, waiting)]
    assert [(view.state, view.reason, view.exit_code) for view in ended] == [
        ("succeeded", None, 0),
        ("failed", "error", 7),
        ("cancelled", "cancelled", 143),
        ("failed", "timeout", 143),
        ("succeeded", None, 0),
    ]
    assert all(view.attempt == 1 for view in ended)
    assert box.gpuq("logs", succeeding).stdout.count("began") == 1
    assert not any(alive(line["pid"]) for line in box.ledger())
