"""The names of users and groups."""

import functools
import grp
import pwd
from contextlib import suppress

from gpuq.records.request import Account


@functools.lru_cache(maxsize=4096)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@functools.lru_cache(maxsize=1024)
def group_names(account: Account) -> tuple[str, ...]:
    names = []
    for gid in sorted({account.gid, *account.groups}):
        with suppress(KeyError):
            names.append(grp.getgrgid(gid).gr_name)
    return tuple(names)
