"""Who is who across hosts, and which Redis may be used."""

import os
import pwd

import pytest

from gpuq.cluster.eligibility import for_owner, local_account, visitor
from gpuq.cluster.store import connect_shared
from gpuq.daemon.caller import Caller
from gpuq.errors import Refused
from gpuq.models.job import Job
from gpuq.models.request import Account
from gpuq.models.settings import Hosts
from tests.cluster import site

# Not whoever runs the tests, since a daemon's own account is an administrator.
USER = next(name for name in (site.USER, site.OTHER_USER) if pwd.getpwnam(name).pw_uid != os.getuid())
ENTRY = pwd.getpwnam(USER)
ACCOUNT = Account(name=USER, uid=ENTRY.pw_uid, gid=0, groups=(0,))


def test_only_the_same_person_has_an_account_here():
    assert local_account(ACCOUNT, 1) == ACCOUNT.but(gid=ENTRY.pw_gid, groups=tuple(os.getgrouplist(USER, ENTRY.pw_gid)))
    assert "system account" in local_account(ACCOUNT, 1000)
    assert "system account" in local_account(ACCOUNT.but(name="root", uid=0), 0)
    assert "another uid" in local_account(ACCOUNT.but(uid=4321), 1000)
    assert "no user" in local_account(ACCOUNT.but(name="no-such-user", uid=4321), 1000)


def test_a_uid_that_is_someone_else_on_another_host_owns_nothing():
    job, stranger = Job.model_construct(account=ACCOUNT), ACCOUNT.but(name="no-such-user")
    assert visitor(ACCOUNT, is_admin=False).owns(job) and visitor(stranger, is_admin=True).may_see(job)
    assert not visitor(stranger, is_admin=False).may_see(job)
    assert not for_owner(Caller(stranger, 0, None), USER).may_see(job)


@pytest.mark.skipif(os.geteuid(), reason="the password file must be root's")
@pytest.mark.parametrize(
    ("settings", "mode", "words"),
    [
        ({"redis": "rediss://:secret@redis.invalid"}, 0o600, "hold no password"),
        ({"redis": "rediss://[redis.invalid"}, 0o600, "not an address"),
        ({"password_file": None}, 0o600, "needs a password"),
        ({}, 0o640, "root's alone"),
        ({"ca_file": __file__}, 0o600, "holds no certificate"),
        ({"ca_file": f"{__file__}.missing"}, 0o600, "holds no certificate"),
    ],
)
def test_unsafe_or_broken_settings_are_refused_before_any_connection(tmp_path, settings, mode, words):
    password = tmp_path / "password"
    password.write_text("secret\n")
    password.chmod(mode)
    with pytest.raises(Refused, match=words):
        connect_shared(Hosts(**{"redis": "rediss://redis.invalid", "password_file": str(password)} | settings))
