"""Acting as a job's submitter."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gpuq.home import under_umask
from gpuq.models.request import Account


def _must_switch(account: Account) -> bool:
    return os.getuid() == 0 or account.uid != os.getuid()


@contextmanager
def acting_as(account: Account, umask: int) -> Iterator[None]:
    """Files are opened with the user's rights alone: root may be squashed on NFS, or led by a symlink."""
    own_gid, own_groups, switching = os.getegid(), os.getgroups(), _must_switch(account)
    try:
        if switching:
            os.setgroups(account.groups)
            os.setegid(account.gid)
            os.seteuid(account.uid)
        with under_umask(umask):
            yield
    finally:
        if switching:
            os.seteuid(os.getuid())
            os.setegid(own_gid)
            os.setgroups(own_groups)


def become(account: Account) -> None:
    """For good. Any failure raises, and the job does not run."""
    if _must_switch(account):
        os.setgroups(account.groups)
        os.setresgid(account.gid, account.gid, account.gid)
        os.setresuid(account.uid, account.uid, account.uid)
