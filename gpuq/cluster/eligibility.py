"""Whether a job in the shared queue could run here as its submitter meant."""

import asyncio
import time
from asyncio.subprocess import DEVNULL
from collections import defaultdict
from collections.abc import Callable

from gpuq.cluster.identity import find_account
from gpuq.host.processes import kill_child
from gpuq.models.cluster import ForwardedJob
from gpuq.models.request import Account, Command

PROBES_AT_ONCE = 2
RECHECK_S = 15
PROBE_TIMEOUT_S = 10
# As the user, since root may be squashed on NFS, and must not look into folders for them.
_PROBE = """
cd -- "$1" || exit 3
found=$(command -v -- "$2") || exit 4
case $found in */*) [ -x "$found" ] || exit 4; esac
shift 2
for copy; do [ -e "$copy" ] || exit 5; done
"""
_FINDINGS = {0: None, 3: "its folder is not there", 4: "its program is not there", 5: "its code's copy is not there"}

_Key = tuple[str, int, Account | None, tuple[str, ...], str]


class Eligibility:
    def __init__(self, on_finding: Callable[[], None]) -> None:
        self._on_finding = on_finding
        self._findings: dict[_Key, tuple[float, str | None]] = {}
        self._probes: dict[_Key, asyncio.Task[None]] = {}
        # By user, so that one person's folders that hang keep nobody else's from being looked at.
        self._turns: dict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(PROBES_AT_ONCE))

    def objection(self, forwarded: ForwardedJob, submitter: Account | None, first_uid: int) -> str | None:
        """By the last look, which is renewed in the background: a folder can be on a server that hangs.

        `submitter` is the account of a job that was submitted on this host.
        """
        job = forwarded.job
        key = job.account.name, job.account.uid, submitter, _needs(job.command), forwarded.search_path
        at, finding = self._findings.get(key, (None, "it has not looked at the job yet"))
        if (at is None or time.monotonic() - at > RECHECK_S) and key not in self._probes:
            self._probes[key] = asyncio.create_task(self._look(key, forwarded, submitter, first_uid))
        return finding

    def forget_old(self) -> None:
        since = time.monotonic() - 4 * RECHECK_S
        self._findings = {key: found for key, found in self._findings.items() if found[0] > since}

    async def _look(self, key: _Key, forwarded: ForwardedJob, submitter: Account | None, first_uid: int) -> None:
        try:
            async with self._turns[forwarded.job.account.uid]:
                found = await find_account(forwarded.job.account, first_uid)
                account = submitter or found
                finding = account if isinstance(account, str) else await _probe(forwarded, account)
        finally:
            del self._probes[key]
        earlier, self._findings[key] = self._findings.get(key), (time.monotonic(), finding)
        if not earlier or earlier[1] != finding:
            self._on_finding()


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
