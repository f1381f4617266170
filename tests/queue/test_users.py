"""A lab daemon, with two real unprivileged accounts."""

import grp
import json
import os
import pwd
import socket
import sys

import pytest

from gpuq.home import short_path
from gpuq.protocol import HEADER, Look, frame
from tests.box import until

pytestmark = pytest.mark.usefixtures("real_executables")

ONE, OTHER = "daemon", "nobody"
STAFF = grp.getgrnam("staff").gr_gid


def shown(lab, job, **who):
    return json.loads(lab.gpuq("show", job, "--json", **who).stdout)


def test_a_job_runs_as_its_submitter_with_their_groups_and_log(lab):
    job = lab.submit(
        "sh", "-c", "id -u; id -G; grep CapEff /proc/self/status; ls /proc/$$/fd", user=ONE, groups=[STAFF]
    )
    view, account = lab.ended(job), pwd.getpwnam(ONE)
    words = [str(account.pw_uid), str(account.pw_gid), str(STAFF), "CapEff:", "0" * 16, "0", "1", "2", "gpuq:"]
    assert lab.gpuq("logs", job, user=ONE).stdout.split()[:9] == words
    assert (os.stat(view.log).st_uid, os.stat(view.log).st_mode & 0o777) == (account.pw_uid, 0o600)


def test_others_see_a_job_but_not_its_secrets_and_cannot_change_it(lab):
    job = lab.submit("--gpus", "4", "sh", "-c", "sleep 600 # secret", user=ONE, env={"TOKEN": "secret"})
    waiting = lab.submit("true", user=ONE)
    seen = shown(lab, job, user=OTHER)
    assert (seen["user"], seen["name"], seen["argv"], seen["folder"], seen["log"]) == (ONE, "sh", None, None, None)
    assert "secret" not in lab.gpuq("status", "--json", user=OTHER).stdout
    for arguments in (
        ["cancel", job],
        ["logs", job],
        ["hold", waiting],
        ["edit", waiting, "--time", "1s"],
        ["rerun", job],
    ):
        assert f"is {ONE}'s" in lab.refusal(*arguments, user=OTHER)
    for arguments in (["drain"], ["resume"], ["daemon", "stop"], ["edit", waiting, "--front"]):
        assert "Only an administrator" in lab.refusal(*arguments, user=ONE)
    lab.gpuq("cancel", "--all", user=OTHER)
    assert (lab.show(job).state, lab.show(waiting).state) == ("running", "queued")
    assert lab.popen("grep", "-rqs", "secret", lab.home.folder, user=OTHER).wait() != 0


@pytest.mark.extended
def test_the_admin_group_may_see_and_change_everything(lab):
    lab.configure(host={"admin_group": "staff"})
    job = lab.submit("sh", "-c", "printf '\\033[2Jready'; sleep 600", user=ONE)
    admin = {"user": OTHER, "groups": [STAFF]}
    assert shown(lab, job, **admin)["argv"][0] == "sh"
    lab.printed(job, "ready")
    assert lab.gpuq("logs", job).stdout == "\\x1b[2Jready"
    lab.gpuq("cancel", job, **admin)
    assert lab.ended(job).message == f"cancelled by {OTHER}"


def test_root_opens_and_enters_nothing_on_a_users_behalf(lab):
    private = lab.folder / "root-only"
    private.mkdir(0o700)
    (private / "file").write_text("untouched")
    folder = lab.work / "folder"
    folder.mkdir()
    lab.gpuq("drain")
    by_link, by_folder = lab.submit("--output", "out", "true", user=ONE), lab.submit("true", user=ONE, cwd=folder)
    (lab.work / "out").symlink_to(private / "file")
    folder.chmod(0o700)
    lab.gpuq("resume")
    for job in (by_link, by_folder):
        lab.when(job, lambda view: "Permission denied" in (view.message or ""), "to meet its trouble")
        assert str(lab.work) not in shown(lab, job, user=OTHER)["message"]
    lab.configure(jobs={"start_patience": "1s"})
    for job in (by_link, by_folder):
        assert "Permission denied" in lab.ended(job).message
        assert shown(lab, job, user=OTHER)["message"] == "it could not be started"
    assert (private / "file").read_text() == "untouched"


def test_a_lab_daemon_that_is_down_is_not_replaced_by_a_personal_one(lab):
    lab.gpuq("daemon", "stop")
    assert "daemon is down" in lab.refusal("submit", "true", user=ONE, code=1)
    assert "takes root" in lab.refusal("daemon", "start", "--lab", user=ONE, code=1)


def test_a_client_sends_nothing_to_another_users_socket(lab):
    home = lab.work / "theirs"
    listen = "import os, socket; os.umask(0); os.mkdir('theirs'); s = socket.socket(1); s.bind('theirs/gpuq.sock')"
    listener = lab.popen(
        sys.executable, "-uc", f"{listen}; s.listen(); print(); print(s.accept()[0].recv(99))", user=OTHER
    )
    listener.stdout.readline()
    assert "served by another user" in lab.refusal("submit", "true", user=ONE, env={"GPUQ_HOME": str(home)}, code=1)
    assert listener.stdout.read() == "b''\n"


@pytest.mark.extended
def test_one_users_sweep_does_not_block_anothers_test(lab):
    sweep = lab.submit("--array", "1-500", "sleep", "600", user=ONE)
    test = lab.submit("true", user=OTHER)
    lab.gpuq("cancel", sweep + 1, user=ONE)
    assert lab.ended(test).state == "succeeded"


@pytest.mark.extended
def test_quotas_go_by_group(lab):
    lab.configure(scheduling={"group_quotas": {"staff": {"gpus": 1, "longest": "2h"}}})
    member = {"user": ONE, "groups": [STAFF]}
    assert "at most --time 2h" in lab.refusal("submit", "--time", "3h", "true", **member)
    first, second = (lab.submit("sleep", "600", **member) for _ in range(2))
    assert lab.show(first).resources.time_s == 7200 and "quota" in lab.show(second).message
    assert "at most --time 2h" in lab.refusal("edit", first, "--time", "3h", **member)
    assert lab.show(lab.submit("--gpus", "3", "sleep", "600", user=OTHER)).state == "running"


def connect(box):
    connection = socket.socket(socket.AF_UNIX)
    with short_path(box.home.socket) as path:
        connection.connect(path)
    connection.settimeout(20)
    return connection


@pytest.mark.extended
def test_one_user_at_every_limit_does_not_shut_another_out(lab):
    lab.configure(limits={"connections": 5, "queued_jobs": 10})
    lab.submit("--gpus", "4", "--array", "1-10", "sleep", "600", user=OTHER)
    assert "limit of 10 waiting" in lab.refusal("submit", "--array", "1-2", "true", user=OTHER)
    connections = [connect(lab) for _ in range(5)]
    try:
        connections[0].sendall(frame("Look", Look().encode()) * 2000)  # and never reads
        connections[1].sendall(HEADER.pack(1, 4, 1000))  # and never finishes
        until(lambda: "5 connections" in lab.gpuq("status", code=None).stderr, "the limit")
        lab.gpuq("wait", lab.submit("--gpus", "0", "true", user=ONE), user=ONE)
    finally:
        for connection in connections:
            connection.close()


def test_malformed_requests_get_a_sentence_and_harm_nothing(box):
    for sent, answer in [
        (HEADER.pack(1, 6, 2**31), b"over the limit of 16M"),
        (HEADER.pack(99, 0, 0), b"another gpuq version"),
        (frame("Nonsense"), b"knows no request"),
        (frame("Show", b"\xff{"), b"not JSON"),
        (frame("Show", b"[" * 100_000), b"not JSON"),
        (frame("Show", b'{"id": -1}'), b"id is not valid"),
        (frame("Submit", b"[]"), b"is not valid"),
    ]:
        with connect(box) as connection:
            connection.sendall(sent)
            assert answer in connection.recv(4096)
    assert box.ended(box.queue(["true"])).state == "succeeded"


@pytest.mark.extended
def test_only_an_administrator_releases_an_administrators_hold(lab):
    lab.gpuq("drain")
    job, sweep = lab.submit("true", user=ONE), lab.submit("--array", "1-40", "echo", "{index}", user=ONE)
    lab.gpuq("hold", job, user=ONE)
    lab.gpuq("hold", job, sweep)
    lab.gpuq("daemon", "restart")
    assert shown(lab, job, user=ONE)["message"] == "held by root"
    for any_id in (job, sweep, sweep + 1, sweep + 40):
        for verb in ("hold", "release"):
            assert "held by root: ask an administrator" in lab.refusal(verb, any_id, user=ONE)
    lab.gpuq("release", job, sweep)
    lab.gpuq("hold", job, sweep, user=ONE)
    lab.gpuq("release", job, sweep, user=ONE)
    assert lab.show(job).state == "queued"
