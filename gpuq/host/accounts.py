"""The names of users and groups. They may come from a directory server such as LDAP, which can be slow or down."""

import grp
import math
import pwd
import time
from collections.abc import Callable

from gpuq.models.request import Account

FRESH_S = 20
# The most keys whose age is kept, since containers can bring any number of uids.
MAX_TIMED = 4096


class Cache[Key, Value]:
    """Looks a key up again once its answer is old.

    A server that is down looks just like one that has no such entry, so a look-up that finds nothing keeps the value.
    """

    def __init__(self, look_up: Callable[[Key], Value]) -> None:
        self.look_up = look_up
        self.values: dict[Key, Value] = {}
        self._answered_at: dict[Key, float] = {}

    def get(self, key: Key) -> Value | None:
        if self._age_s(key) > FRESH_S:
            self._refresh(key)
        return self.values.get(key)

    def _age_s(self, key: Key) -> float:
        return time.monotonic() - self._answered_at.get(key, -math.inf)

    def _refresh(self, key: Key) -> None:
        self._store(key, self._find(key))

    def _find(self, key: Key) -> Value | None:
        try:
            return self.look_up(key)
        except KeyError, OverflowError, OSError:
            return None

    def _store(self, key: Key, value: Value | None) -> None:
        if value is not None:
            self.values[key] = value
        self._answered_at.pop(key, None)
        self._answered_at[key] = time.monotonic()
        if len(self._answered_at) > MAX_TIMED:
            del self._answered_at[next(iter(self._answered_at))]


# The daemon replaces these two with caches that never block.
users: Cache[int, str] = Cache(lambda uid: pwd.getpwuid(uid).pw_name)
groups: Cache[int, str] = Cache(lambda gid: grp.getgrgid(gid).gr_name)


def user_name(uid: int) -> str:
    return users.get(uid) or str(uid)


def group_names(account: Account) -> tuple[str, ...]:
    return tuple(filter(None, map(groups.get, sorted({account.gid, *account.groups}))))
