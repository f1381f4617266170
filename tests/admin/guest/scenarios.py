"""What scripts/test-systemd runs in the guest: one machine's life, in order, across one reboot."""

import json
import os
import pwd
import signal
import statistics
import sys
import time
import traceback
from itertools import pairwise
from pathlib import Path

from guest import (
    CLONE,
    LAB,
    SHARE,
    SIMGPU,
    WORK,
    Job,
    alive,
    await_logout,
    cgroup_of,
    ended,
    findings,
    gpus,
    ledger,
    logged_in,
    notified,
    run,
    show,
    unit,
    until,
)

INSTALL = f"PIP_NO_INDEX=1 PIP_FIND_LINKS={SHARE}/wheels {CLONE}/scripts/install"
FAILURES = Path("/srv/failures")
REBOOTED = Path("/srv/rebooted")
GRACE_S = 20
TURNS = 25

# It counts its SIGTERMs, and takes a while over a checkpoint, which needs the remote mount.
CHECKPOINTER = """
import os, signal, sys, time
if os.environ["GPUQ_ATTEMPT"] != "1":
    sys.exit(0)
terms = []
signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
open("/srv/work/checkpointer.ready", "w").close()
while not terms:
    time.sleep(0.1)
time.sleep(10)
redis = os.system("pgrep -x redis-server >/dev/null") == 0
with open("/srv/work/checkpoint", "w") as file:
    file.write(f"terms={len(terms)} mounted={os.path.ismount('/srv/remote')} redis={redis}")
"""


def prepare_the_machine():
    WORK.mkdir()
    WORK.chmod(0o1777)
    CLONE.mkdir()
    run(f"tar -xf {SHARE}/clone.tar -C {CLONE} && {CLONE}/simgpu/create {SIMGPU}")
    run(f"ln -s {SIMGPU}/lib/libnvidia-ml.so.1 {SIMGPU}/lib/libcuda.so.1 /usr/lib && ldconfig")
    run(f"mkdir /opt/python && tar -xf {SHARE}/python.tar.xz -C /opt/python")
    run("ln -s /opt/python/bin/python3.* /usr/local/bin")
    run("groupadd data && useradd -m -G data alice && useradd -m bob")


def without_gpuq_a_logout_deletes_shared_memory():
    """Or the later scenario would prove nothing."""
    logged_in("alice", "touch /dev/shm/control")
    await_logout("alice")
    assert not Path("/dev/shm/control").exists()


def one_command_installs():
    said = run(f"umask 077; {INSTALL} --login-defaults --slurm-commands")
    assert "Installed gpuq" in said and "Problem" not in said and "Warning" not in said, said
    assert {finding["level"] for finding in findings("alice")} == {"ok"}, findings("alice")
    assert logged_in("bob", "echo $TF_FORCE_GPU_ALLOW_GROWTH").endswith("true")
    assert list(Path("/opt/gpuq/releases").glob("*/lib/*/site-packages/gpuq/cli/__pycache__/submit.*.pyc"))
    assert not run("systemd-analyze verify gpuq.service gpuq-redis.service")
    config = LAB / "config.toml"
    config.write_text(config.read_text().replace('# grace = "30s"', f'grace = "{GRACE_S}s"'))


def a_job_runs_as_its_user_in_its_own_cgroup():
    job = Job("plain", first="id -nG >groups; simjob --mib 500 --seconds 600 &")
    assert (WORK / "groups").read_text().split() == ["alice", "data"]
    cgroup = cgroup_of(job.pid)
    assert cgroup.name == "job" and cgroup.parent.match("gpuq-worker-*.scope"), cgroup
    until(lambda: show(job.id)["mem_mib"], "the job's GPU memory to be counted")
    job.finish()
    until(lambda: not cgroup.exists(), "the job's cgroup to go")


def slurms_commands_are_on_the_path():
    wrap = '--wrap "srun printenv CUDA_VISIBLE_DEVICES"'
    logged_in("alice", f"sbatch --wait --gres=gpu:1 --output={WORK}/slurm.out {wrap}")
    assert (WORK / "slurm.out").read_text().splitlines()[0].isdecimal(), (WORK / "slurm.out").read_text()


def an_adopted_process_gives_its_exit_code():
    """This kernel is too old to keep it for a pidfd."""
    command = "sh -c 'simjob --mib 500 --seconds 3600 --tag adopted; exit 5' >/dev/null 2>&1 & echo $!"
    shell = run(f"CUDA_VISIBLE_DEVICES=3 {command}", "alice")
    until(lambda: gpus()[3]["outsiders"], "the outsider")
    job = json.loads(run(f"gpuq adopt {shell} --mem 2G --json", "alice"))["id"]
    os.kill(ledger()[-1]["pid"], signal.SIGTERM)
    assert ended(job)["exit_code"] == 5


def the_dashboard_runs_unprivileged():
    run("systemctl enable --now gpuq-web")
    fetch = "python3 -c \"import urllib.request as r; print(r.urlopen('http://127.0.0.1:8642/metrics').read())\""
    until(lambda: "gpuq_up 1" in run(f"{fetch} 2>/dev/null", check=False), "the metrics")
    assert os.stat(f"/proc/{unit('gpuq-web', 'MainPID')}").st_uid


def hand_over(environment=""):
    """Runs jobs one after another. Returns the median time from start to start, and the cgroups they ran in."""
    noted = WORK / "hand-over"
    noted.unlink(missing_ok=True)
    (WORK / "turns").write_text(f"echo $(date +%s.%N) $(cat /proc/self/cgroup) >>{noted}\n" * TURNS)
    sweep = run(f"{environment} gpuq submit --quiet --gpus 4 --file turns")
    run(f"{environment} gpuq wait {sweep}")
    times, cgroups = zip(*map(str.split, noted.read_text().splitlines()), strict=True)
    assert len(times) == TURNS
    return statistics.median(later - earlier for earlier, later in pairwise(map(float, times))), set(cgroups)


def hand_over_waits_for_no_new_scope():
    plain = "GPUQ_HOME=/srv/plain"
    run(f"{plain} gpuq daemon start --lab")
    for _ in range(2):
        (plain_s, _), (in_scopes_s, cgroups) = hand_over(plain), hand_over()
        assert len(cgroups) <= 5, cgroups
        print(f"       start to start: {in_scopes_s * 1000:.0f} ms under systemd, {plain_s * 1000:.0f} ms without")
    run(f"{plain} gpuq daemon stop")


def jobs_outlive_the_daemon_and_redis():
    job = Job("restart")
    run("systemctl restart gpuq")
    before = unit("gpuq", "MainPID")
    run("gpuq daemon restart")
    assert unit("gpuq", "MainPID") not in ("0", before)
    for name in ("gpuq", "gpuq-redis"):
        before = unit(name, "MainPID")
        os.kill(int(before), signal.SIGKILL)
        until(lambda: unit(name, "MainPID") not in ("0", before), f"{name} to come back")  # noqa: B023
        until(lambda: unit(name, "ActiveState") == "active", f"{name} to be ready")  # noqa: B023
    run("systemctl daemon-reexec && gpuq daemon stop")
    assert "systemctl start gpuq" in run("gpuq status", "alice", check=False)
    run("gpuq daemon start --lab")
    assert unit("gpuq", "ActiveState") == "active"
    assert run("pgrep -x redis-server") == unit("gpuq-redis", "MainPID")
    job.finish()


def a_logout_harms_nothing():
    job = Job("logout", first="touch /dev/shm/batch", submit=logged_in)
    await_logout("alice")
    assert Path("/dev/shm/batch").exists()
    job.finish()


def the_kernel_enforces_the_ram_limit():
    bystander = Job("bystander", options="--mem 1G --ram 100M", user="bob")
    assert (cgroup_of(bystander.pid) / "memory.max").read_text().strip() == str(100 * 2**20)
    # The shell would exit with 0, if only its child were killed.
    greedy = run("gpuq submit --quiet --gpus 0 --ram 50M sh -c 'tail /dev/zero; sleep 5'", "alice")
    view = ended(greedy)
    assert (view["reason"], view["exit_code"]) == ("out-of-ram", 137) and "50M" in view["message"], view
    unlimited = run("gpuq submit --quiet --gpus 0 tail /dev/zero", "alice")
    view = ended(unlimited)
    assert view["reason"] == "out-of-ram", view
    bystander.finish()


def a_killed_workers_orphans_are_found_by_cgroup():
    stray_process = "(setsid sh -c 'echo $$ >stray.pid; exec sleep 600' &)"
    job = Job("orphans", first=stray_process, options="--mem 1G --notify")
    noted = WORK / "stray.pid"
    stray = int(until(lambda: noted.exists() and noted.read_text(), "the stray process"))
    worker = int((cgroup_of(job.pid).parent / "worker/cgroup.procs").read_text())
    # With the daemon down, neither its session nor an earlier sighting gives the stray away.
    run(f"systemctl stop gpuq && kill -9 {worker} {job.pid} && systemctl start gpuq")
    assert show(job.id)["state"] == "running"
    run(f"gpuq cancel {job.id}", "alice")
    assert ended(job.id)["state"] == "cancelled" and not alive(stray)
    until(lambda: f"job {job.id} cancelled" in notified("alice"), "the daemon's notification")


def a_damaged_redis_file_is_backed_up_and_repaired():
    run("systemctl stop gpuq gpuq-redis")
    with open(max(LAB.glob("private/redis/appendonlydir/*.incr.aof")), "ab") as file:
        file.write(b"this is not the protocol\r\n" * 10)
    run("systemctl start gpuq")
    assert "was damaged" in run("gpuq status", "bob")
    assert list(LAB.glob("private/redis/damaged-*/*.aof"))
    assert show(1)["exit_code"] == 7


def an_unsafe_environment_is_refused():
    daemon = unit("gpuq", "MainPID")
    module = next(Path("/opt/gpuq/releases").glob("*/lib/*/site-packages/redis/client.py"))
    run(f"chown bob {module}")
    said = run("gpuq install", check=False)
    run(f"chown root {module}")
    assert f"{module} belongs to bob" in said, said
    assert unit("gpuq", "MainPID") == daemon


def an_upgrade_harms_no_job():
    job = Job("upgrade")
    waiting = run(f"gpuq submit --quiet --after-any {job.id} --mem 1G true", "alice")
    (old,) = Path("/opt/gpuq/releases").iterdir()
    run(f"sed -i 's/^version = .*/version = \"99.0\"/' {CLONE}/pyproject.toml")
    run(f"sed -i '/^all = /s/top,web,plot/web/' {CLONE}/pyproject.toml")  # emulated, these two take minutes to install
    assert "Upgraded" in run(INSTALL)
    assert run("gpuq --version", "bob") == "gpuq 99.0"
    assert old.exists() and str(old) not in Path(f"/proc/{unit('gpuq', 'MainPID')}/cmdline").read_text()
    assert f'\ngrace = "{GRACE_S}s"' in (LAB / "config.toml").read_text()
    job.finish()
    assert ended(waiting)["state"] == "succeeded"
    slurms_commands_are_on_the_path()


def start_jobs_for_the_shutdown():
    run("mkdir /srv/remote && systemd-mount --type=tmpfs --options=_netdev tmpfs /srv/remote")
    (WORK / "checkpointer.py").write_text(CHECKPOINTER)
    saver = run("gpuq submit --quiet --mem 1G --retries 1 python3 checkpointer.py", "alice")
    stubborn = Job("stubborn", first="trap '' TERM", options="--mem 1G --notify", user="bob")
    until((WORK / "checkpointer.ready").exists, "the job that checkpoints")
    (WORK / "shutdown.ids").write_text(f"{saver} {stubborn.id}")


def the_shutdown_gave_one_sigterm_and_time():
    assert (WORK / "checkpoint").read_text() == "terms=1 mounted=True redis=True"
    until(lambda: unit("gpuq", "ActiveState") == "active", "the daemon to start at boot")
    saver, stubborn = map(ended, (WORK / "shutdown.ids").read_text().split())
    assert (saver["state"], saver["attempt"]) == ("succeeded", 2), saver
    assert (stubborn["reason"], stubborn["exit_code"]) == ("lost", 137), stubborn
    assert "shut down" in stubborn["message"], stubborn
    assert notified("bob").count("failed (lost)") == 1, notified("bob")


def give_podman_gpus_and_an_image():
    """The specification has the shape of `nvidia-ctk cdi generate`'s. The image is empty but for links into /usr."""
    uuids = [gpu["uuid"] for gpu in gpus()]
    devices = [{"name": uuid, "containerEdits": {"env": [f"NVIDIA_VISIBLE_DEVICES={uuid}"]}} for uuid in uuids]
    paths = {"/usr": "/usr", str(SIMGPU): str(SIMGPU), "/proc": f"{SIMGPU}/host-proc"}
    mounts = [{"hostPath": path, "containerPath": inside, "options": ["rbind"]} for path, inside in paths.items()]
    run(f"mkdir -p /etc/cdi {SIMGPU}/host-proc && tar -cf image.tar -C / bin lib lib64")
    specification = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    Path("/etc/cdi/nvidia.json").write_text(json.dumps(specification | {"containerEdits": {"mounts": mounts}}))
    run("loginctl enable-linger alice")  # or /run/user, which Podman needs, would go at her logout
    # `migrate` ends Podman's pause process, so the first job starts it, and stops it under the second.
    logged_in("alice", f"podman import {WORK}/image.tar image && podman system migrate")


def in_podman(options, podman_options, script):
    command = f"podman run {podman_options} --rm --device nvidia.com/gpu=all image sh -c '{script}'"
    (WORK / "submit.sh").write_text(f"gpuq submit --quiet {options} {command}")
    job = logged_in("alice", f"sh {WORK}/submit.sh").split()[-1]
    return job, Path(show(job)["log"])


def a_rootless_podman_container_is_the_jobs():
    give_podman_gpus_and_an_image()
    holder = f'trap "echo saved; exit" TERM; {SIMGPU}/bin/simjob --mib 500 --seconds 3600 & wait'
    jobs = {gpu: in_podman(f"--mem 2G --gpu-ids {gpu}", "-it", holder) for gpu in (2, 3)}
    for gpu, (job, log) in jobs.items():
        until(lambda: (view := show(job))["mem_mib"] or view["ended_at"], "the container to be measured")  # noqa: B023
        assert show(job)["state"] == "running", log.read_text()
        assert not gpus()[gpu]["outsiders"]
    # Each cancel must leave the other job's container, and Podman itself, in working order.
    for gpu, (job, log) in jobs.items():
        line = next(line for line in reversed(ledger()) if line["gpus"] == [gpu])
        assert alive(line["pid"])
        run(f"gpuq cancel {job}", "alice")
        assert ended(job)["state"] == "cancelled" and not alive(line["pid"])
        assert log.read_text().count("saved") == 1, log.read_text()
        job, log = in_podman("--mem 2G", "-d", "exit 3")
        assert ended(job)["exit_code"] == 3, log.read_text()
    job, log = in_podman("--mem 2G --ram 300M", "", "tail /dev/zero")
    assert ended(job)["reason"] == "out-of-ram", log.read_text()
    assert not logged_in("alice", "podman ps --quiet")
    run("loginctl disable-linger alice")


def uninstall_keeps_the_history():
    job = Job("uninstall")
    assert "1 job still running" in run("gpuq uninstall", check=False)
    assert alive(job.pid)
    run("gpuq uninstall --stop-jobs")
    assert not alive(job.pid)
    assert not run("systemctl list-units --no-legend 'gpuq*'; find /etc -name '*gpuq*'; pgrep redis-server; true")
    run("gpuq install")
    assert ended(job.id)["reason"] == "lost" and show(1)["exit_code"] == 7
    run("gpuq uninstall --purge")
    assert not LAB.exists()


def a_user_service_outlives_restart_and_logout():
    run("loginctl enable-linger bob")  # the guest has no polkit, through which bob could do it
    assert "outlives your logout" in logged_in("bob", "gpuq install --user")
    job = Job("personal", options="--mem 1G --ram 100M", user="bob", submit=logged_in)
    cgroup = cgroup_of(job.pid)
    assert f"user@{pwd.getpwnam('bob').pw_uid}.service" in str(cgroup) and (cgroup / "memory.max").exists(), cgroup
    logged_in("bob", "systemctl --user restart gpuq && gpuq daemon restart && gpuq doctor")
    job.finish()
    logged_in("bob", "gpuq uninstall --user")


def a_personal_queue_outlives_a_logout_and_a_lab_install():
    job = Job("earlier", first="touch /dev/shm/earlier", submit=logged_in)
    # alice's session stays open for her daemon, so another's later logout shows when logind would have acted.
    run("useradd -m carol")
    logged_in("carol", "touch /dev/shm/control")
    await_logout("carol")
    assert Path("/dev/shm/earlier").exists() and not Path("/dev/shm/control").exists()
    assert {finding["level"] for finding in findings("alice")} == {"ok"}, findings("alice")
    run("gpuq install")
    (hint,) = (finding["remedy"] for finding in findings("alice") if finding["check"] == "personal")
    command = hint.split("`")[1]
    assert alive(job.pid) and "running" in run(command.replace("status", f"show {job.id}"), "alice")


BEFORE_THE_REBOOT = [
    prepare_the_machine,
    without_gpuq_a_logout_deletes_shared_memory,
    one_command_installs,
    a_job_runs_as_its_user_in_its_own_cgroup,
    slurms_commands_are_on_the_path,
    an_adopted_process_gives_its_exit_code,
    hand_over_waits_for_no_new_scope,
    the_dashboard_runs_unprivileged,
    jobs_outlive_the_daemon_and_redis,
    a_logout_harms_nothing,
    the_kernel_enforces_the_ram_limit,
    a_killed_workers_orphans_are_found_by_cgroup,
    a_damaged_redis_file_is_backed_up_and_repaired,
    an_unsafe_environment_is_refused,
    an_upgrade_harms_no_job,
    start_jobs_for_the_shutdown,
]
AFTER_THE_REBOOT = [
    the_shutdown_gave_one_sigterm_and_time,
    a_rootless_podman_container_is_the_jobs,
    uninstall_keeps_the_history,
    a_user_service_outlives_restart_and_logout,
    a_personal_queue_outlives_a_logout_and_a_lab_install,
]


def passes(scenario):
    started, verdict = time.monotonic(), "ok"
    try:
        scenario()
    except Exception:
        verdict = "FAILED"
        FAILURES.touch()
        traceback.print_exc()
        os.system("journalctl --no-pager --lines=30 --unit='gpuq*'")
    print(f"{verdict:6} {scenario.__name__.replace('_', ' ')} ({time.monotonic() - started:.0f} s)")
    return verdict == "ok"


def main():
    if not Path("/mnt/control/command").exists():
        sys.exit("These scenarios install gpuq and reboot: run them only through scripts/test-systemd.")
    for scenario in AFTER_THE_REBOOT if REBOOTED.exists() else BEFORE_THE_REBOOT:
        if not passes(scenario) and scenario is one_command_installs:
            return 1
    if REBOOTED.exists():
        return int(FAILURES.exists())
    REBOOTED.touch()
    os.system("systemctl reboot")
    return signal.pause()


sys.exit(main())
