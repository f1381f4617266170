import os
from pathlib import Path

import pytest

from gpuq.caps.hook import card_guard

from .jobs import Job, environment_for

# os.system passes on the C library's environment, which is the one that CUDA reads.
SHOW = "import os; os.system('echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER')"
LINE = "gpuq: this job was given GPUs 2,3, so CUDA_VISIBLE_DEVICES='1' was changed to '3'.\n"


@pytest.mark.parametrize(
    ("given", "asked", "result"),
    [
        ([2, 3], "3", "3"),
        ([2, 3], "3, 02", "3, 02"),
        ([2, 3], "", ""),
        ([2, 3], "-1", "-1"),
        ([2, 3], "2,-1,0", "2,-1,0"),
        ([2, 3], "GPU-3a", "GPU-3a"),
        ([2, 3], "0", "2"),
        ([2, 3], "1", "3"),
        ([2, 3], "1,0", "3,2"),
        ([2, 3], "0,2", "3,2"),
        ([2, 3], "0,1,2,3", "2,3"),
        ([2, 3], "7", "3"),
        ([2, 3], "GPU-0a", "2"),
        ([1, 2], "0", "2"),
        ([1, 2], "1", "1"),
        ([1], "0,2,3", "1"),
        ([], "0", ""),
    ],
)
def test_what_a_value_becomes(
    given: list[int],
    asked: str,
    result: str,
    monkeypatch: pytest.MonkeyPatch,
    capfd: pytest.CaptureFixture[str],
) -> None:
    environment = environment_for({}, gpus=given, uuids=[f"GPU-{gpu}abc" for gpu in given])
    environment["CUDA_VISIBLE_DEVICES"] = asked
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        card_guard.check()
    assert environment["CUDA_VISIBLE_DEVICES"] == result
    assert capfd.readouterr().err.count("\n") == (result != asked)


@pytest.mark.parametrize(
    "change",
    [
        "os.environ['CUDA_VISIBLE_DEVICES'] = '1'",
        "os.environ.update(CUDA_VISIBLE_DEVICES='1', CUDA_DEVICE_ORDER='FASTEST_FIRST')",
        "os.environb[b'CUDA_VISIBLE_DEVICES'] = b'1'",
        "os.putenv('CUDA_VISIBLE_DEVICES', '1')",
        "import pickle; pickle.loads(pickle.dumps(os.putenv))('CUDA_VISIBLE_DEVICES', '1')",
    ],
)
def test_a_script_is_put_back(tmp_path: Path, change: str) -> None:
    done = Job(tmp_path, reserved_mib=None).run("import os", change, SHOW)
    assert (done.stdout, done.stderr) == ("3 PCI_BUS_ID\n", LINE)


def test_a_shell_script_is_put_back_and_told_once(tmp_path: Path) -> None:
    job = Job(tmp_path)
    script = 'export CUDA_VISIBLE_DEVICES=1; "$0" "$1"; "$0" "$1"'
    done = job.execute("sh", "-c", script, job.python, job.write(SHOW))
    assert (done.stdout, done.stderr) == ("3 PCI_BUS_ID\n" * 2, LINE)


def test_a_launcher_that_renumbers_from_zero_stays_on_the_jobs_gpus(tmp_path: Path) -> None:
    launcher = """
        import os, subprocess, sys
        del os.environ["CUDA_VISIBLE_DEVICES"]
        print(os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
        subprocess.run([sys.executable, "-c", show], env=dict(os.environ, CUDA_VISIBLE_DEVICES="0,1"))
    """
    assert Job(tmp_path).run(f"show = {SHOW!r}", launcher).stdout == "2,3\n2,3 PCI_BUS_ID\n"


def test_the_environment_can_be_cleared_and_restored(tmp_path: Path) -> None:
    script = """
        import os
        saved = dict(os.environ, CUDA_VISIBLE_DEVICES="3")
        os.environ.clear()
        assert not os.environ
        os.environ.update(saved)
    """
    done = Job(tmp_path).run(script, SHOW)
    assert (done.stdout, done.stderr) == ("3 PCI_BUS_ID\n", "")


def test_a_process_inside_a_job_can_take_on_another_jobs_environment(tmp_path: Path) -> None:
    done = Job(tmp_path).run(f"import os; os.environ.update({environment_for({}, gpus=[0])})", SHOW)
    assert (done.stdout, done.stderr) == ("0 PCI_BUS_ID\n", "")
