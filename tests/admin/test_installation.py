"""Under a temporary root, and without systemd: scripts/test-systemd tries the rest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuq.admin import control, units
from gpuq.admin.installation import Installation
from gpuq.errors import Refused
from gpuq.execution.attempt_files import Stage, StageFile
from gpuq.home import Home
from gpuq.host.processes import ProcessId
from gpuq.slurm.site import COMMANDS

REDIS = Path("/opt/tools/bin/redis-server")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    if os.geteuid():
        pytest.skip("a lab's folder takes root")
    monkeypatch.setenv("PATH", str(tmp_path))  # so that no mistake can reach this machine's systemctl
    umask = os.umask(0o077)
    installation = Installation(tmp_path)
    installation.write_files(REDIS, login_defaults=False)
    yield installation
    os.umask(umask)


def mode(path):
    return path.stat().st_mode & 0o777


def test_the_units_name_this_python_the_folder_and_redis(installed):
    daemon, redis, web = (path.read_text() for path in installed.units.values())
    assert "DynamicUser=yes" in web and "@" not in web
    assert f'ExecStart="{sys.executable}" -P -m gpuq.daemon "{installed.home.folder}" --lab' in daemon
    assert f'"PATH={REDIS.parent}:' in daemon
    assert f'"{REDIS}" ./redis.conf' in redis and f"WorkingDirectory={installed.home.redis}\n" in redis
    assert (installed.home.redis / "redis.conf").exists()


def test_users_can_read_the_settings_but_not_the_state_whatever_roots_umask(installed):
    home = installed.home
    assert home.is_lab
    assert [mode(path) for path in (home.folder, home.config, home.private)] == [0o755, 0o644, 0o700]


def test_an_upgrade_keeps_the_settings_and_the_login_defaults(installed):
    assert not installed.login_defaults.exists()
    installed.home.config.write_text("[jobs]\n")
    installed.write_files(REDIS, login_defaults=True)
    installed.login_defaults.write_text("of an older version")
    installed.write_files(REDIS, login_defaults=False)
    assert installed.home.config.read_text() == "[jobs]\n"
    assert "TF_FORCE_GPU_ALLOW_GROWTH" in installed.login_defaults.read_text()


def test_slurms_commands_go_on_the_path_on_request_and_hide_no_real_ones(installed, tmp_path, monkeypatch):
    def sbatch_after_login():
        script = f". {installed.slurm_profile}; command -v sbatch"
        return subprocess.run(["/bin/sh", "-c", script], capture_output=True, text=True).stdout.strip()

    assert not installed.slurm_profile.exists()
    installed.write_files(REDIS, login_defaults=False, slurm_commands=True)
    installed.write_files(REDIS, login_defaults=False)
    assert sbatch_after_login() == f"{installed.slurm_link}/sbatch" and installed.slurm_link.samefile(COMMANDS)
    monkeypatch.setenv("PATH", f"{installed.slurm_link}:{tmp_path}")
    installed.refuse_to_hide_slurm()
    (tmp_path / "sbatch").touch(0o755)
    with pytest.raises(Refused, match="a real Slurm's"):
        installed.refuse_to_hide_slurm()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sbatch_after_login() == f"{tmp_path}/sbatch"
    installed.remove_files(purge=False)
    assert not installed.slurm_profile.exists() and not installed.slurm_link.is_symlink()


def test_removal_keeps_the_history_unless_purged(installed, tmp_path):
    installed.remove_files(purge=False)
    assert not [path for path in (tmp_path / "etc").rglob("*") if path.is_file()]
    assert installed.home.config.exists() and installed.home.redis.exists() and not installed.home.is_lab
    installed.remove_files(purge=True)
    assert not installed.home.folder.exists()


def test_uninstall_refuses_while_a_job_runs(installed):
    living = ProcessId.own()
    for claim in (
        StageFile("1-1", Stage.LAUNCHED, living, living),
        StageFile("2-1", Stage.ENDED, living, living),
        StageFile("3-1", Stage.LAUNCHED, living._replace(start=0), living._replace(start=0)),
    ):
        (installed.home.attempts / claim.file_name).touch()
    with pytest.raises(Refused, match=r"^1 job still running.*--stop-jobs"):
        list(installed.uninstall(stop_jobs=False, purge=True))
    assert installed.home.is_lab


def test_an_upgrade_without_the_web_extra_leaves_the_dashboard_alone(installed, monkeypatch):
    monkeypatch.setattr("gpuq.extras._is_installed", lambda *_: False)
    (advice,) = installed.restart_dashboard()  # with no systemctl on PATH, a restart would fail
    assert "[web]" in advice and "flask>=" in advice


@pytest.mark.parametrize("folder", ["/srv/100%", '/srv/a"b', "/srv/a\nb"])
def test_a_path_that_systemd_would_misread_is_refused(folder):
    with pytest.raises(Refused, match="misread"):
        units.render("gpuq-user.service", Path(folder), REDIS)


def test_an_account_with_no_home_folder_has_no_user_service(tmp_path, monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(control, "systemd_runs", lambda: True)
    monkeypatch.setattr(control, "user_unit", no_home)
    assert control.manager_of(Home(tmp_path)) is None
