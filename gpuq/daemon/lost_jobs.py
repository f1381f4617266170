"""Sends --notify's message for an attempt whose worker did not live to send it."""

import logging
import os
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from redis import RedisError

from gpuq.daemon.journal import Journal
from gpuq.daemon.run import RunningAttempt
from gpuq.execution.attempt_files import Stage
from gpuq.execution.launch import OOM_SCORE
from gpuq.execution.notifications import sender_of_end, wants_to_hear
from gpuq.execution.notifier import WITH_EXIT_CODE
from gpuq.models.job import Job
from gpuq.models.states import Reason
from gpuq.store.records import Store

# Before each try. After a reboot, the daemon can be up well before the network.
DELAYS_S = (0, 30, 300)

log = logging.getLogger(__name__)


def notify_without_worker(run: RunningAttempt, journal: Journal) -> None:
    """For an attempt that has just been settled. It waits for the commit, or a later daemon could send it again."""
    job, result = run.job, run.job.attempt.result
    assert result
    left_no_result = result.reason is Reason.LOST and result.exit_code is None
    if wants_to_hear(job, result) and (run.claim.stage is not Stage.ENDED or left_no_result):
        journal.after_commit(threading.Thread(target=_keep_trying, args=(job, journal.store), daemon=True).start)


def _keep_trying(job: Job, store: Store) -> None:
    for delay_s in DELAYS_S:
        time.sleep(delay_s)
        with suppress(RedisError, OSError, ValueError):
            if (environment := store.environment(job.environment)) is not None and _send(job, environment):
                return
    log.warning("The owner of job %d could not be notified of its end.", job.id)


def _send(job: Job, environment: dict[str, str]) -> bool:
    """As the owner. `launch` cannot be used, since it runs Python after a fork and the daemon has threads."""
    account, null = job.account, subprocess.DEVNULL
    options: dict[str, Any] = {"env": environment, "cwd": "/", "stdin": null, "stdout": null, "stderr": null}
    if not os.geteuid():
        options |= {"user": account.uid, "group": account.gid, "extra_groups": account.groups}
    with subprocess.Popen([*sender_of_end(job), WITH_EXIT_CODE], start_new_session=True, **options) as sender:
        with suppress(OSError):
            Path(f"/proc/{sender.pid}/oom_score_adj").write_bytes(OOM_SCORE)
        return not sender.wait()
