"""Which of a job's processes share a version_N, with a stand-in for Lightning. tests/simcuda runs the real one."""

from pathlib import Path

import pytest

from .jobs import Job

LOGGER = """
class CSVLogger:
    name = "logs"
    def __init__(self, root): self._root_dir = root
    def _get_next_version(self): return 0
"""
PRELUDE = """
    import os, subprocess, sys
    from lightning_fabric.loggers.csv_logs import CSVLogger
    def ask(root="."):
        print(CSVLogger(root)._get_next_version(), flush=True)
    def rank(number, times=1):
        subprocess.run([sys.executable, __file__, str(times)], env=dict(os.environ, LOCAL_RANK=str(number)), check=True)
    if sys.argv[1:]:
        for _ in range(int(sys.argv[1])):
            ask()
        sys.exit()
"""


@pytest.mark.parametrize(
    ("script", "versions"),
    [
        pytest.param("ask(); ask()", "0 1", id="two trainings in a process"),
        pytest.param("ask(); ask(); rank(1, times=2); rank(2)", "0 1 0 1 0", id="ranks follow the first"),
        pytest.param("ask(); rank(0)", "0 1", id="two trainings side by side"),
        pytest.param("rank(0); rank(1)", "0 1", id="the earlier training has ended"),
        pytest.param("os.makedirs('logs/version_0'); ask()", "1", id="another job was first"),
        pytest.param("ask('s3://bucket'); ask('s3://bucket'); assert not os.path.exists('s3:')", "0 0", id="remote"),
        pytest.param("open('logs', 'w').close(); ask()", "0", id="no folder can be made"),
    ],
)
def test_versions(tmp_path: Path, script: str, versions: str) -> None:
    module = tmp_path / "lightning_fabric/loggers/csv_logs.py"
    module.parent.mkdir(parents=True)
    module.write_text(LOGGER)
    done = Job(tmp_path).run(PRELUDE, script)
    assert (done.stdout.split(), done.stderr) == (versions.split(), "")
