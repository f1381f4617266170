"""Helpers for the scenarios. They run as root in the guest, on its own Python, and use gpuq only as people do."""

import json
import os
import pwd
import subprocess
import time
from pathlib import Path

SHARE = Path("/mnt/share")
CLONE = Path("/srv/clone")
SIMGPU = Path("/srv/simgpu")
WORK = Path("/srv/work")
LAB = Path("/var/lib/gpuq")
DEADLINE_S = 300  # emulated, the kernel can take minutes to decide that RAM has run out


def run(command, user=None, check=True):
    """A shell command, outside any login session. Returns what it printed on both streams."""
    options = {}
    if user:
        account = pwd.getpwnam(user)
        options = {"user": user, "group": account.pw_gid, "extra_groups": os.getgrouplist(user, account.pw_gid)}
        options["env"] = {"HOME": account.pw_dir, "PATH": f"{SIMGPU}/bin:/usr/local/bin:/usr/bin", "LANG": "C.UTF-8"}
        options["env"]["APPRISE_URLS"] = "syslog://"
    done = subprocess.run(
        command, shell=True, cwd=WORK, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert "Traceback" not in done.stdout, done.stdout
    assert not (check and done.returncode), f"`{command}` exited with {done.returncode}: {done.stdout}"
    return done.stdout.strip()


def until(condition, what):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.3)
    return value


def logged_in(user, command):
    """Logs in, runs the command and logs out."""
    return run(f"su --login {user} --command '{command}'")


def await_logout(user):
    """logind deletes shared memory just before it forgets the user."""
    until(lambda: not Path(f"/run/systemd/users/{pwd.getpwnam(user).pw_uid}").exists(), f"the logout of {user}")
    run("loginctl list-users")  # answered only when logind is done with that


def show(job, user=None):
    return json.loads(run(f"gpuq show {job} --json", user))


def ended(job, user=None):
    run(f"timeout {DEADLINE_S} gpuq wait {job}", user, check=False)
    return show(job, user)


def gpus():
    return json.loads(run("gpuq status --json"))["gpus"]


def notified(user):
    """What processes of this user have sent to syslog."""
    return run(f"journalctl --quiet --output=cat _TRANSPORT=syslog _UID={pwd.getpwnam(user).pw_uid}")


def ledger():
    return [json.loads(line) for line in (SIMGPU / "ledger.jsonl").read_text().splitlines()]


def unit(name, key):
    return run(f"systemctl show --value --property={key} {name}")


def findings(user=None):
    return json.loads(run("gpuq doctor --json", user, check=False))["findings"]


def cgroup_of(pid):
    return Path("/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::"))


def alive(pid):
    return Path(f"/proc/{pid}/cwd").exists()


class Job:
    """A shell script that notes its pid, runs `first`, and exits with 7 when it is let go."""

    def __init__(self, name, first="", options="--mem 1G", user="alice", submit=run):
        self.user, self._go, noted = user, WORK / f"{name}.go", WORK / f"{name}.pid"
        script = WORK / f"{name}.sh"
        script.write_text(f"{first}\necho $$ >{noted}\nuntil [ -e {self._go} ]; do sleep 0.5; done\nexit 7\n")
        self.id = int(submit(user=user, command=f"gpuq submit --quiet {options} sh {script}").split()[-1])
        self.pid = int(until(lambda: noted.exists() and noted.read_text(), f"job {name} to start"))

    def finish(self):
        assert alive(self.pid), "the job has died"
        self._go.touch()
        view = ended(self.id, self.user)
        assert (view["exit_code"], view["reason"]) == (7, "error"), view
