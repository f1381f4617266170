"""Names of users and groups, from a directory server that hangs, fails or changes."""

import grp
import json
import os
import pwd
import sys

import pytest

from gpuq.daemon.directory import FIRST_WAIT_S
from tests.box import GPUQ, simjob, until
from tests.directory import ABSENT, HANG, REAL, Directory

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="running jobs as other users takes root")

ONE, OTHER = "daemon", "nobody"
STAFF = grp.getgrnam("staff").gr_gid
ONES_NAME, OTHERS_NAME = (f"getpwuid {pwd.getpwnam(user).pw_uid}" for user in (ONE, OTHER))
STAFFS_NAME = f"getgrgid {STAFF}"
# Without the start of Python, which on a busy machine takes longer than the wait for a name.
TIME_A_REQUEST = """
import time
from gpuq.client.connection import ask
from gpuq.models.views import Status
from gpuq.protocol import Look
look = Look()
Status.model_rebuild()
began = time.monotonic()
ask(look, Status)
print(time.monotonic() - began)
"""


def waits_for_quota(box, job):
    return box.when(job, lambda view: "quota of 1 GPU" in (view.message or ""), "to wait for its quota")


def test_a_look_up_that_hangs_holds_up_only_its_own_user_and_only_once(make_box):
    box = make_box(lab=True)
    directory = Directory(box)
    directory.answer(HANG, ONES_NAME, OTHERS_NAME)
    box.start()
    box.outsider(3, simjob(5000), user=OTHER)
    submit = box.popen(GPUQ, "submit", "--quiet", "true", user=ONE)
    until(lambda: directory.asked(ONES_NAME), "the look-up")
    assert box.ended(box.queue(["true"])).state == "succeeded"
    assert box.ended(int(submit.communicate()[0])).user == str(pwd.getpwnam(ONE).pw_uid)
    assert float(box.popen(sys.executable, "-c", TIME_A_REQUEST, user=ONE).communicate()[0]) < FIRST_WAIT_S
    assert directory.asked(ONES_NAME) == directory.asked(OTHERS_NAME) == 1

    def reported():
        return {person["user"] for person in json.loads(box.gpuq("report", "--json").stdout)["people"]}

    directory.answer(REAL, OTHERS_NAME)
    box.queue(["sleep", "600"])  # samples are frequent while a job is young
    until(lambda: OTHER in reported(), "the outsider to be named")
    assert str(pwd.getpwnam(OTHER).pw_uid) not in reported()
    box.gpuq("daemon", "stop")
    until(lambda: not box.processes("daemon"), "the daemon to end")


@pytest.mark.extended
def test_jobs_submitted_in_an_outage_get_their_owner_and_quota_and_keep_them_through_the_next(make_box):
    box = make_box(lab=True, scheduling={"group_quotas": {"staff": {"gpus": 1}}}, host={"admin_group": "staff"})
    directory, one = Directory(box), {"user": ONE, "groups": [STAFF]}
    directory.answer(ABSENT, ONES_NAME, STAFFS_NAME)
    box.start()
    running = box.submit("sleep", "600", **one)
    box.gpuq("drain")
    sweep = box.submit("--array", "1-40", "sleep", "600", **one)
    assert box.show(running).user == box.show(sweep).user == str(pwd.getpwnam(ONE).pw_uid)

    # The group alone first, since a new owner's name would refresh the backlog by itself.
    directory.answer(REAL, STAFFS_NAME)
    directory.wait_until_known("staff")
    box.gpuq("resume", **one)
    waits_for_quota(box, sweep + 1)
    directory.answer(REAL, ONES_NAME)
    until(lambda: {box.show(job).user for job in (running, sweep, sweep + 1, sweep + 40)} == {ONE}, "the owner's name")
    waits_for_quota(box, sweep + 1)

    directory.answer(ABSENT, ONES_NAME)
    directory.answer(HANG, STAFFS_NAME)
    box.gpuq("daemon", "stop", **one)
    box.start()
    waits_for_quota(box, sweep + 1)
    assert box.show(box.submit("true", **one)).user == ONE

    directory.answer("heir", ONES_NAME)
    until(lambda: box.show(box.submit("true", **one)).user == "heir", "the uid's new name")
    assert box.show(running).user == ONE


def test_someone_with_too_many_groups_for_the_socket_gets_those_of_the_directory(lab):
    job = lab.submit("id", "-G", user=ONE, groups=range(5000, 5300))
    lab.ended(job)
    assert lab.log(job).splitlines()[0].split() == list(map(str, os.getgrouplist(ONE, pwd.getpwnam(ONE).pw_gid)))
