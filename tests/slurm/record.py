"""Runs a command beside a private Slurm, with accounting, in a network and a process tree of its own. It takes root.

    apt-get install --no-install-recommends slurmctld slurmd slurmdbd slurm-client munge mariadb-server-core iproute2
    python -m tests.slurm.record >tests/slurm/calls.txt

With no arguments, the command is calls.sh, and its output is made fit to compare.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.race.lane import INIT, NAMESPACES
from benchmarks.race.machine import Machine, until
from benchmarks.race.queues import Slurm

CALLS = Path(__file__).resolve().with_name("calls.sh")
DATABASE = """AuthInfo=socket={folder}/munge.sock
DbdHost=localhost
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
ACCOUNTING = """AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={folder}/munge.sock
"""


def comparable(output):
    """Without the machine's name, the user's, who cancelled a job and how long one has run."""
    host, user = os.uname().nodename.partition(".")[0], subprocess.getoutput("id -un")
    text = re.sub(rf"\b{re.escape(host)}\b *", "HOST ", output)
    text = re.sub(rf" +{re.escape(user[:8])}\S*", " USER", text)
    text = re.sub(r"CANCELLED by \d+", "CANCELLED", text)
    return re.sub(r"(?m) +$", "", re.sub(r"(?<=R {7})\d:\d\d", "0:00", text))


class _MachineWithAccounting(Machine):
    def spawn(self, *argv):
        if argv[0] == "slurmctld":
            self._start_accounting()
        super().spawn(*argv)

    def _start_accounting(self):
        Path("database").mkdir()
        options = [f"--datadir={self.folder}/database", f"--socket={self.folder}/database.sock", "--user=root"]
        self.spawn("mariadbd", "--no-defaults", "--skip-grant-tables", "--bind-address=127.0.0.1", *options)
        until(Path("database.sock").exists, "MariaDB")
        Path("slurmdbd.conf").write_text(DATABASE.format(folder=self.folder))
        Path("slurmdbd.conf").chmod(0o600)
        with open("slurm.conf", "a") as file:
            file.write(ACCOUNTING.format(folder=self.folder))
        self.spawn("slurmdbd", "-D")
        until(lambda: self.answer("sacctmgr", "list", "cluster") is not None, "slurmdbd")


def main():
    if sys.argv[1:2] != ["--inside"]:
        with tempfile.TemporaryDirectory(prefix="gpuq-slurm-") as folder:
            inside = [*NAMESPACES, *INIT, sys.executable, "-m", __spec__.name, "--inside", folder, *sys.argv[1:]]
            sys.exit(subprocess.call(inside))
    folder, *command = sys.argv[2:]
    os.chdir(folder)
    Slurm(machine := _MachineWithAccounting(4, Path(folder)), "whole").start()
    if command:
        sys.exit(subprocess.call(command, env=machine.environment))
    print(comparable(machine.answer(CALLS)), end="")


if __name__ == "__main__":
    main()
