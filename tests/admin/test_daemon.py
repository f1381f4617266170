"""The daemon as its administrator meets it."""

import getpass
import re
import shutil

import pytest

from gpuq.cli import daemon as commands
from gpuq.host.systemd import Manager
from tests.box import GATED, ROOT, alive


def test_changes_of_settings_are_logged(make_box):
    box = make_box(jobs={"grace": "5s", "context": "1G"}).start()
    box.configure(jobs={"grace": "soon"})
    box.status()
    box.configure(jobs={"grace": "1m"}, scheduling={"user_quotas": {"*": {"gpus": 2}}}, hosts={"name": "secret"})
    box.status()
    log = box.home.daemon_log.read_text()
    assert "The earlier settings still hold" in log and "is valid again" in log
    assert 'jobs.grace is now "1m"; it was "5s".' in log
    assert 'scheduling.user_quotas."*".gpus is now 2; it was unset.' in log
    assert "hosts.name changed, which takes effect after" in log
    assert "context" not in log and "secret" not in log


def pid_of(box):
    (daemon,) = box.processes("daemon")
    return daemon.pid


def upgradable(box):
    """Has the box run a copy of gpuq, which a test can change."""
    copy = shutil.copytree(ROOT / "gpuq", box.folder / "site/gpuq")
    box.environment["PYTHONPATH"] = str(copy.parent)
    return copy


@pytest.mark.extended
def test_an_upgrade_is_noticed_and_a_restart_completes_it_under_a_running_job(make_box):
    box = make_box()
    package = upgradable(box)
    assert "not running" in box.refusal("daemon", "status", code=1)
    job = box.start().queue(GATED)
    before = box.gpuq("daemon", "status")
    assert f"pid {pid_of(box)}" in before.stdout and not before.stderr
    with (package / "scheduler/plan.py").open("a") as file:
        file.write("# a later release\n")
    assert "`gpuq daemon restart`" in box.gpuq("doctor", code=None).stdout
    assert all("other code" in box.gpuq("daemon", verb).stderr for verb in ("status", "start"))
    old = pid_of(box)
    assert not box.gpuq("daemon", "restart").stderr and not alive(old)
    assert "other code" not in box.gpuq("doctor", code=None).stdout
    (box.work / "go").touch()
    assert box.ended(job).state == "succeeded"


@pytest.mark.extended
def test_an_earlier_daemon_still_shows_a_sweep_and_refuses_what_it_would_misread(make_box):
    box = make_box()
    code = upgradable(box)
    handlers, protocol = code / "daemon/core.py", code / "protocol.py"
    protocol.write_text(re.sub(r".*all_of: .*\n", "", protocol.read_text()))
    handlers.write_text(re.sub(r".*protocol\.ListMembers:.*\n", "", handlers.read_text()))
    sweep = box.start().submit("--array", "1-2", "echo", "{index}")
    done = box.gpuq("show", sweep)
    assert "Progress" in done.stdout and "restart" in done.stderr
    assert "restart" in box.refusal("show", sweep, "--all")
    assert "restart" in box.refusal("cancel", "--all", "--user", getpass.getuser())


@pytest.mark.extended
def test_a_daemon_that_speaks_another_format_can_be_restarted(make_box):
    box = make_box()
    base = upgradable(box) / "models/base.py"
    box.start()
    base.write_text(base.read_text().replace("FORMAT = ", "FORMAT = 1 + "))
    assert "another gpuq version" in box.refusal("status", code=1)
    box.gpuq("daemon", "restart")
    box.gpuq("status")


def test_a_restart_that_would_fail_leaves_the_daemon_running(lab):
    old = pid_of(lab)
    assert "sudo" in lab.refusal("daemon", "restart", user="nobody")
    assert "redis-server" in lab.refusal("daemon", "restart", code=1, env={"PATH": str(lab.work)})
    assert "inside a job" in lab.refusal("daemon", "restart", env={"GPUQ_JOB_ID": "1"})
    lab.configure(jobs={"grace": "soon"})
    assert "jobs.grace" in lab.refusal("daemon", "restart")
    assert pid_of(lab) == old
    lab.configure(jobs={"grace": "1s"})
    lab.gpuq("daemon", "restart")
    assert pid_of(lab) != old and lab.ended(lab.submit("true", user="nobody")).state == "succeeded"


def test_a_daemon_that_has_a_unit_is_restarted_through_systemd(box, monkeypatch):
    verbs, old = [], pid_of(box)
    monkeypatch.setenv("GPUQ_HOME", str(box.home.folder))
    monkeypatch.setattr(commands, "manager_of", lambda _: Manager.USER)
    monkeypatch.setattr(Manager, "systemctl", lambda _, verb, unit: verbs.append(verb) or box.gpuq("daemon", verb))
    commands.restart()
    assert verbs == ["stop", "start"] and pid_of(box) != old
