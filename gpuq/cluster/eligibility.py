"""Whether another host's user has an account here, and whether their job could run here.

A person is a name and a uid together, since two hosts can have given one uid to different people.
"""

import asyncio
import pwd
import time
from asyncio.subprocess import DEVNULL
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from gpuq.cluster.messages import ForwardedJob
from gpuq.daemon import directory
from gpuq.daemon.caller import ANYONE, Caller
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.monitor import Monitor
from gpuq.host.accounts import group_names, user_name
from gpuq.host.processes import kill_child
from gpuq.models.request import Account, Command
from gpuq.scheduler.admission import refusal

NOBODY = 65534
NO_ANSWER = "its directory of users does not answer"
PROBES_AT_ONCE = 2
RECHECK_S = 15
PROBE_TIMEOUT_S = 10
# This runs as the user, since root may be squashed on NFS, and must not look into folders for them.
_PROBE = """
cd -- "$1" || exit 3
found=$(command -v -- "$2") || exit 4
case $found in */*) [ -x "$found" ] || exit 4; esac
shift 2
for copy; do [ -e "$copy" ] || exit 5; done
"""
_FINDINGS = {0: None, 3: "its folder is not there", 4: "its program is not there", 5: "its code's copy is not there"}

_Key = tuple[str, int, Account | None, tuple[str, ...], str]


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


# An account lets other hosts run jobs here, so one that is no longer found is forgotten, unlike a cached name.
_accounts: directory.BackgroundCache[tuple[Account, int], Account | str] = directory.BackgroundCache(
    lambda key: local_account(*key)
)


def _key(account: Account, first_uid: int) -> tuple[Account, int]:
    return account.but(gid=0, groups=()), first_uid


def known_account(account: Account, first_uid: int) -> Account | str:
    """The cached result of `local_account`."""
    return _accounts.get(_key(account, first_uid)) or NO_ANSWER


async def find_account(account: Account, first_uid: int) -> Account | str:
    """Waits, but not for long, for `local_account` and for the names of the user and their groups."""
    found, _ = await asyncio.gather(_accounts.fetch(_key(account, first_uid)), directory.learn(account))
    if isinstance(found, Account):
        await directory.learn(found)
    return found if found and not directory.users.awaits_first_answer(account.uid) else NO_ANSWER


def for_owner(caller: Caller, owner: str | None) -> Caller:
    """The caller, for checks on a job of `owner`. A caller with another name must not own it by sharing the uid."""
    if caller.account.name == owner:
        return caller
    return replace(caller, account=caller.account.but(uid=ANYONE.account.uid), vouched_admin=caller.is_admin)


def visitor(account: Account, is_admin: bool) -> Caller:
    """The caller for another host's user who has no account here."""
    caller, namesake = Caller(account, 0, None, is_admin), user_name(account.uid)
    return caller if namesake == str(account.uid) else for_owner(caller, namesake)


class Eligibility:
    def __init__(self, configuration: Configuration, monitor: Monitor, on_change: Callable[[], None]) -> None:
        self._configuration, self._monitor, self._on_change = configuration, monitor, on_change
        self._findings: dict[_Key, tuple[float, str | None]] = {}
        self._probes: dict[_Key, asyncio.Task[None]] = {}
        # By user, so that one person's hanging folders do not hold up the probes of others.
        self._limits: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(PROBES_AT_ONCE))

    def objection(self, forwarded: ForwardedJob, submitter: Account | None) -> str | None:
        """Why the job cannot run here. `submitter` is the job's account if it was submitted on this host.

        The answer comes from the last probe. Probes run in the background, since a file server can hang.
        """
        job, settings = forwarded.job, self._configuration.settings
        cards, ram_mib = self._monitor.attribution.cards, self._monitor.total_ram_mib
        if refusal(job.resources, job.account.name, group_names(job.account), cards, settings.scheduling, ram_mib):
            return "it can never fit there"
        key = job.account.name, job.account.uid, submitter, _needs(job.command), forwarded.search_path
        at, finding = self._findings.get(key, (None, "it has not looked at the job yet"))
        if (at is None or time.monotonic() - at > RECHECK_S) and key not in self._probes:
            self._probes[key] = asyncio.create_task(self._check(key, forwarded, submitter))
        return finding

    def forget_old(self) -> None:
        since = time.monotonic() - 4 * RECHECK_S
        self._findings = {key: found for key, found in self._findings.items() if found[0] > since}

    async def _check(self, key: _Key, forwarded: ForwardedJob, submitter: Account | None) -> None:
        try:
            async with self._limits[forwarded.job.account.uid]:
                found = await find_account(forwarded.job.account, self._configuration.settings.hosts.first_uid)
                account = submitter or found
                finding = account if isinstance(account, str) else await _probe(forwarded, account)
        finally:
            del self._probes[key]
        earlier, self._findings[key] = self._findings.get(key), (time.monotonic(), finding)
        if not earlier or earlier[1] != finding:
            self._on_change()


def _needs(command: Command) -> tuple[str, ...]:
    copies = filter(None, (command.script.path if command.script else None, command.snapshot))
    return command.folder, command.argv[0], *copies


async def _probe(forwarded: ForwardedJob, account: Account) -> str | None:
    unknown = "its folder cannot be looked at there"
    try:
        probe = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _PROBE, "sh", *_needs(forwarded.job.command)),
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            env={"PATH": forwarded.search_path},
            user=account.uid,
            group=account.gid,
            extra_groups=account.groups,
        )
    except OSError, ValueError:
        return unknown
    try:
        return _FINDINGS.get(await asyncio.wait_for(probe.wait(), PROBE_TIMEOUT_S), unknown)
    except TimeoutError:
        kill_child(probe)
        return unknown
