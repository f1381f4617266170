"""Keeps the names of users and groups across restarts, and brings open jobs up to date with them."""

from contextlib import suppress

from gpuq.daemon import directory
from gpuq.daemon.attempts import Attempts
from gpuq.daemon.job_table import JobTable
from gpuq.home import Home
from gpuq.host import accounts
from gpuq.host.accounts import group_names, user_name
from gpuq.models.base import Record
from gpuq.models.job import Job
from gpuq.models.request import Account


class _Known(Record):
    users: dict[int, str]
    groups: dict[int, str]


class Names:
    def __init__(self, home: Home) -> None:
        """From here on, no call of `user_name` or `group_names` in this process blocks."""
        accounts.users, accounts.groups = directory.users, directory.groups
        self._file = home.private / "names.json"
        self._saved = _Known(users={}, groups={})
        self._groups: dict[Account, tuple[str, ...]] | None = None  # as the backlog has them
        # Without these, a restart during an outage would lift the quotas.
        with suppress(OSError, ValueError):
            self._saved = _Known.decode(self._file.read_bytes())
        directory.users.values |= self._saved.users
        directory.groups.values |= self._saved.groups

    def update_jobs(self, job_table: JobTable, attempts: Attempts, host: str | None) -> None:
        before = self._groups if self._groups is not None else job_table.groups_at_load
        self._groups = {account: group_names(account) for account in +job_table.accounts}
        if changed := {account.uid for account, names in self._groups.items() if names != before.get(account)}:
            job_table.regroup(changed)
        if any(map(_with_name, self._groups)):
            _name_owners(job_table, attempts, host)

    def save(self) -> None:
        if (directory.users.values, directory.groups.values) != (self._saved.users, self._saved.groups):
            known = _Known(users=dict(directory.users.values), groups=dict(directory.groups.values))
            draft = self._file.with_suffix(".new")
            with suppress(OSError):  # a full disk is reported elsewhere
                draft.write_bytes(known.encode())
                draft.replace(self._file)
                self._saved = known


def _with_name(account: Account) -> Account | None:
    """The account with its name, if it had only a number. A name is never changed: the uid may have been reused."""
    if account.name == str(account.uid) != (name := user_name(account.uid)):
        return account.but(name=name)
    return None


def _name_owners(job_table: JobTable, attempts: Attempts, host: str | None) -> None:
    """Quotas and fair share go by name, so jobs left under a number would count as another person's."""

    def named(job: Job) -> Job | None:
        # On another host, the uid may be someone else.
        account = _with_name(job.account) if not job.route or job.route.origin == host else None
        return job.but(account=account) if account else None

    for sweep in list(job_table.sweeps.values()):
        if template := named(sweep.template):
            job_table.put_sweep(sweep.but(template=template))
    for job in filter(None, map(named, job_table.records())):
        if run := attempts.by_job.get(job.id):
            attempts.amend(run, job)
        else:
            job_table.put(job)
