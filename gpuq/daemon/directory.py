"""Look-ups of users and groups in threads, so that a directory server which hangs does not hold up the daemon."""

import asyncio
import ctypes
import math
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from gpuq.host import accounts
from gpuq.host.accounts import Cache
from gpuq.models.request import Account

# How long a request waits for a look-up. Both count from its start,
# so one that hangs delays only the first requests that need it.
FIRST_WAIT_S, RECHECK_WAIT_S = 3, 0.5
THREADS = 8
_MAX_GROUPS = 65536  # Linux's limit


class BackgroundCache[Key, Value](Cache[Key, Value]):
    """`get` returns what is known so far. Only the loop's thread may use it."""

    def __init__(self, look_up: Callable[[Key], Value]) -> None:
        super().__init__(look_up)
        # Not the loop's own threads, which other requests need and which the daemon's stop waits for.
        # There are two sets so that refreshes which hang do not keep a new, local account from being found.
        self._first, self._again = ThreadPoolExecutor(THREADS), ThreadPoolExecutor(THREADS)
        self._pending: dict[Key, tuple[float, asyncio.Future[Value | None]]] = {}  # and until when to wait

    def awaits_first_answer(self, key: Key) -> bool:
        """A look-up that finds no entry counts as an answer."""
        return key in self._pending and self._is_new(key)

    def ask(self, keys: Iterable[Key]) -> list[tuple[float, asyncio.Future[Value | None]]]:
        """Starts look-ups, and returns those to wait for: the ones whose cached value is missing or very old."""
        waits = []
        for key in keys:
            self.get(key)
            if key in self._pending and self._age_s(key) > 2 * accounts.FRESH_S:
                waits.append(self._pending[key])
        return waits

    async def fetch(self, key: Key) -> Value | None:
        await _wait(self.ask([key]))
        return self.values.get(key)

    def _is_new(self, key: Key) -> bool:
        return key not in self.values and self._age_s(key) == math.inf

    def _refresh(self, key: Key) -> None:
        if key in self._pending:
            return
        threads, wait_s = (self._first, FIRST_WAIT_S) if self._is_new(key) else (self._again, RECHECK_WAIT_S)
        found = asyncio.get_running_loop().run_in_executor(threads, self._find, key)
        self._pending[key] = time.monotonic() + wait_s, found
        found.add_done_callback(lambda _: self._store(key, self._pending.pop(key)[1].result()))


async def _wait[Value](look_ups: Iterable[tuple[float, asyncio.Future[Value]]]) -> None:
    for deadline, found in look_ups:
        if (left_s := deadline - time.monotonic()) > 0:
            await asyncio.wait([found], timeout=left_s)


users, groups = BackgroundCache(accounts.users.look_up), BackgroundCache(accounts.groups.look_up)


async def learn(*people: Account) -> None:
    """Waits, but not for long, until `user_name` and `group_names` are up to date for these."""
    gids = {gid for account in people for gid in (account.gid, *account.groups)}
    await _wait(users.ask(account.uid for account in people) + groups.ask(sorted(gids)))


def is_placeholder(user: str) -> bool:
    """Whether it is a uid that stands in for a name which is still being looked up."""
    return user.isdecimal() and users.awaits_first_answer(int(user))


def group_list(name: str, gid: int) -> tuple[int, ...]:
    """Blocks its own thread only, whereas os.getgrouplist holds the interpreter's lock and so blocks them all."""
    gids, count = (ctypes.c_uint * _MAX_GROUPS)(), ctypes.c_int(_MAX_GROUPS)
    if ctypes.CDLL(None).getgrouplist(os.fsencode(name), ctypes.c_uint(gid), gids, ctypes.byref(count)) < 0:
        return (gid,)
    return tuple(gids[: count.value])
