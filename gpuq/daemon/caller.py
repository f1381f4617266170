"""Who is asking, according to the socket's peer credentials, and what they may do."""

import array
import os
import pwd
import socket
from dataclasses import dataclass

from gpuq.daemon import directory
from gpuq.errors import Refused
from gpuq.host.accounts import group_names, user_name
from gpuq.models.job import Job
from gpuq.models.request import Account
from gpuq.protocol import Cancel, Viewing

_SO_PEERGROUPS = 59

_memberships: directory.BackgroundCache[tuple[int, int], tuple[int, ...]] = directory.BackgroundCache(
    lambda ids: directory.group_list(pwd.getpwuid(ids[0]).pw_name, ids[1])
)


async def account_of(connection: socket.socket, uid: int, gid: int) -> Account:
    try:
        groups = tuple(array.array("I", connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)))
    except OSError:  # Linux before 4.13, or more groups than Python's buffer holds
        groups = await _memberships.fetch((uid, gid)) or (gid,)
    account = Account(name="", uid=uid, gid=gid, groups=groups)
    await directory.learn(account)
    return account.but(name=user_name(uid))


@dataclass(frozen=True)
class Caller:
    account: Account
    pid: int
    admin_group: str | None
    vouched_admin: bool = False  # another host, which relayed the request, says that they are one
    limits: dict[int, tuple[int, int]] | None = None

    @property
    def is_admin(self) -> bool:
        return (
            self.vouched_admin or self.account.uid in (0, os.getuid()) or self.admin_group in group_names(self.account)
        )

    def owns(self, job: Job) -> bool:
        return job.account.uid == self.account.uid

    def may_see(self, job: Job) -> bool:
        return self.owns(job) or self.is_admin

    def for_viewing(self, request: Viewing) -> Caller:
        return ANYONE if request.public else self

    def clears(self, request: Cancel, job: Job) -> bool:
        """Whether the request covers the job without naming it."""
        return (request.all_mine and self.owns(job)) or (request.all_of == job.account.name and self.may_see(job))

    def must_own(self, job: Job) -> None:
        if not self.may_see(job):
            raise Refused(f"Job {job.id} is {job.account.name}'s: only they or an administrator can change it.")

    def must_be_admin(self, action: str) -> None:
        if not self.is_admin:
            raise Refused(f"Only an administrator can {action}: ask one, or use sudo.")


# No process has this uid, so it owns no job.
ANYONE = Caller(Account(name="", uid=2**32 - 2, gid=2**32 - 2, groups=()), pid=0, admin_group=None)
