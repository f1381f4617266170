"""A person is a name and a uid together: hosts can have given one uid to different people."""

import os
import pwd
from dataclasses import replace

from gpuq.daemon.caller import ANYONE, Caller
from gpuq.machine.accounts import user_name
from gpuq.records.request import Account

NOBODY = 65534


def local_account(account: Account, first_uid: int) -> Account | str:
    """The same person's account here, with this host's groups; or why there is none."""
    if account.uid < first_uid or account.uid in (0, NOBODY):
        return f"{account.name} is a system account"
    try:
        entry = pwd.getpwnam(account.name)
    except (KeyError, ValueError):
        return f"it has no user {account.name}"
    if entry.pw_uid != account.uid:
        return f"{account.name} has another uid there"
    return account.but(gid=entry.pw_gid, groups=tuple(os.getgrouplist(account.name, entry.pw_gid)))


def toward(caller: Caller, owner: str) -> Caller:
    """The caller as the jobs of that name must see them: with the same rights, but not as their owner by uid alone."""
    if caller.account.name == owner:
        return caller
    return replace(caller, account=caller.account.but(uid=ANYONE.account.uid), vouched_admin=caller.is_admin)


def visitor(account: Account, is_admin: bool) -> Caller:
    """Another host's user, who may have no account here."""
    caller, namesake = Caller(account, 0, None, is_admin), user_name(account.uid)
    return caller if namesake == str(account.uid) else toward(caller, namesake)
