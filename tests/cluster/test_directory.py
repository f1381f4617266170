"""Jobs and requests between hosts whose directory server hangs or fails."""

import pwd

from tests.box import until
from tests.cluster.site import OTHER_USER, USER, glance
from tests.directory import ABSENT, HANG, REAL, Directory


def test_hosts_carry_on_while_a_user_cannot_be_looked_up(site):
    a, b = (site.join(site.add(name, [11264])) for name in "ab")
    at_a, at_b = Directory(a), Directory(b)
    name, account = f"getpwuid {pwd.getpwnam(USER).pw_uid}", f"getpwnam {USER}"
    at_a.answer(ABSENT, name)
    at_b.answer(HANG, account)
    site.start(a), site.start(b)
    until(lambda: len(glance(a).hosts) == 2, "the hosts to meet")

    assert "No name was found" in a.refusal("submit", "--host", "b", "true", user=USER)
    a.gpuq("drain")
    numbered = a.submit("--host", "any", "true", user=USER)
    at_a.answer(REAL, name)
    at_a.wait_until_known(USER)
    a.gpuq("cancel", numbered, user=USER)

    stuck = a.submit("--host", "b", "true", user=USER)
    assert a.ended(a.submit("--host", "b", "true", user=OTHER_USER)).state == "succeeded"
    a.when(stuck, lambda view: "directory of users does not answer" in view.message, "to say why it waits")
    b.gpuq("daemon", "stop")
    until(lambda: not b.processes("daemon"), "the daemon to end")
