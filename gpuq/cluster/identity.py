"""A person is a name and a uid together: hosts can have given one uid to different people."""

import asyncio
import pwd
from dataclasses import replace

from gpuq.daemon import directory
from gpuq.daemon.caller import ANYONE, Caller
from gpuq.host.accounts import user_name
from gpuq.models.request import Account

NOBODY = 65534
NO_ANSWER = "its directory of users does not answer"


def local_account(account: Account, first_uid: int) -> Account | str:
    """The same person's account here, with this host's groups; or why there is none. This can block."""
    if account.uid < first_uid or account.uid in (0, NOBODY):
        return f"{account.name} is a system account"
    try:
        entry = pwd.getpwnam(account.name)
    except KeyError, ValueError:
        return f"it has no user {account.name}"
    if entry.pw_uid != account.uid:
        return f"{account.name} has another uid there"
    return account.but(gid=entry.pw_gid, groups=directory.group_list(account.name, entry.pw_gid))


# Unlike a name, an account that is no longer found is not kept: it lets another host run jobs here.
_accounts: directory.BackgroundCache[tuple[Account, int], Account | str] = directory.BackgroundCache(
    lambda key: local_account(*key)
)


def _key(account: Account, first_uid: int) -> tuple[Account, int]:
    return account.but(gid=0, groups=()), first_uid


def known_account(account: Account, first_uid: int) -> Account | str:
    """`local_account` by the last look-up."""
    return _accounts.get(_key(account, first_uid)) or NO_ANSWER


async def find_account(account: Account, first_uid: int) -> Account | str:
    """Waits, but not for long, for `local_account` and for the names that go with it."""
    found, _ = await asyncio.gather(_accounts.fetch(_key(account, first_uid)), directory.learn(account))
    if isinstance(found, Account):
        await directory.learn(found)
    return found if found and not directory.users.awaits_first_answer(account.uid) else NO_ANSWER


def toward(caller: Caller, owner: str | None) -> Caller:
    """The caller as the jobs of that name must see them: with the same rights, but not as their owner by uid alone."""
    if caller.account.name == owner:
        return caller
    return replace(caller, account=caller.account.but(uid=ANYONE.account.uid), vouched_admin=caller.is_admin)


def visitor(account: Account, is_admin: bool) -> Caller:
    """Another host's user, who may have no account here."""
    caller, namesake = Caller(account, 0, None, is_admin), user_name(account.uid)
    return caller if namesake == str(account.uid) else toward(caller, namesake)
