"""An attempt from its offer to its record, with real files and processes but no daemon, Redis or worker."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from gpuq.daemon import attempts as attempts_module
from gpuq.daemon.attempts import AttemptEvents, Attempts
from gpuq.errors import Refused
from gpuq.execution.attempt_files import AttemptFiles, Stage
from gpuq.host.processes import ProcessId, read_process
from gpuq.models.attempt_files import LaunchFile, ResultFile
from gpuq.models.job import Result, Stop
from gpuq.models.request import Account, Resources
from gpuq.models.settings import Settings
from gpuq.models.states import Reason, State
from gpuq.models.usage import Usage
from gpuq.scheduler.estimator import Estimator
from gpuq.scheduler.snapshot import Card, Start
from tests.box import alive, until
from tests.scheduler.attempts import job

CANCEL = Stop(reason=Reason.CANCELLED, message="cancelled by ann")
DEAD = ProcessId(2**22 + 1, 1)


class Bench:
    """The daemon's side, over a job table and a journal that only remember."""

    def __init__(self, folder):
        self.folder, self.files, self.jobs, self.children = folder, AttemptFiles(folder), {}, []
        self.changes = SimpleNamespace(offers_to_repeat=[], past_runs=[])
        self.restart()

    def restart(self):
        table = SimpleNamespace(jobs=self.jobs, sweeps={}, waiting_attached={}, single_out=list, record=self.jobs.get)
        table.put = lambda record: self.jobs.update({record.id: record})
        table.running = lambda: [each for each in self.jobs.values() if each.state == "running"]
        journal = SimpleNamespace(changes=self.changes, problem=None, after_commit=lambda then: then())
        events = AttemptEvents(lambda *_: None, lambda: None, lambda: None)
        configuration = SimpleNamespace(settings=Settings())
        self.attempts = Attempts(self.files, table, journal, configuration, Estimator(), None, events)
        self.attempts.recover(7)

    def start(self, **changes):
        account = Account(name="ann", uid=os.getuid(), gid=os.getgid(), groups=())
        self.jobs[7] = job(attempts=(), account=account, **changes)
        card = Card(index=0, uuid="GPU-0", name="", capacity_mib=1000)
        self.attempts.start(Start(job=7, gpus=(0,), reserved_mib=None, why=""), [card], time.time(), None)

    def start_in_a_terminal(self, **changes):
        """A shell stands for `gpuq run`. Returns it, and the pid of its command."""
        client = self.spawn("sh", "-c", "sleep 600 & echo $!; wait")
        pid = int(client.stdout.readline())
        self.start(holder=read_process(client.pid).id, command=job().command.but(attached="terminal"), **changes)
        return client, pid

    def spawn(self, *argv):
        self.children.append(subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True))
        return self.children[-1]

    def advance(self, stage, **processes):
        return self.files.advance(self.files.claims()["7-1"], stage, **processes)

    def finish(self, result):
        self.files.write_result(self.run.claim, ResultFile(ended_at=time.time(), result=result, usage=Usage()))
        self.files.advance(self.run.claim, Stage.ENDED)

    @property
    def run(self):
        return self.attempts.by_job[7]

    def state(self):
        self.attempts.reconcile()
        return self.jobs[7].state


@pytest.fixture
def bench(tmp_path):
    made = Bench(tmp_path)
    yield made
    for child in made.children:
        with child, suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def test_a_result_ends_the_job_and_removes_its_files(bench):
    bench.start()
    bench.finish(Result(state=State.SUCCEEDED, exit_code=0))
    assert bench.state() is State.SUCCEEDED and not list(bench.folder.iterdir())


@pytest.mark.parametrize(("cancelled", "state"), [(False, State.QUEUED), (True, State.CANCELLED)])
def test_a_job_is_tried_again_unless_a_cancel_came_meanwhile(bench, cancelled, state):
    bench.start()
    bench.finish(Result(state=State.FAILED, reason=Reason.ERROR, exit_code=3, again="retry"))
    if cancelled:
        bench.attempts.stop(bench.run, CANCEL)
    assert (bench.state(), bench.jobs[7].attempt.result.exit_code) == (state, 3)


def test_a_dead_workers_claim_is_offered_again_but_its_launch_is_not(bench):
    bench.start()
    bench.advance(Stage.CLAIMED, worker=DEAD)
    assert (bench.state(), bench.changes.offers_to_repeat) == (State.RUNNING, ["7-1"])
    bench.advance(Stage.LAUNCHED, worker=DEAD, leader=DEAD)
    assert (bench.state(), bench.jobs[7].result.reason) == (State.FAILED, Reason.LOST)
    assert bench.changes.offers_to_repeat == ["7-1"]


def test_an_orphan_holds_its_place_until_a_cancel_has_stopped_it(bench):
    bench.start()
    orphan = bench.spawn("sleep", "600")
    bench.advance(Stage.LAUNCHED, worker=DEAD, leader=read_process(orphan.pid).id)
    assert bench.state() is State.RUNNING and bench.run.orphaned
    bench.attempts.stop(bench.run, CANCEL)
    until(lambda: bench.state() is State.CANCELLED)
    assert orphan.wait() == -signal.SIGTERM


@pytest.mark.parametrize("restart", [False, True])
def test_a_step_of_the_wall_clock_does_not_use_up_a_time_limit(bench, monkeypatch, restart):
    _, pid = bench.start_in_a_terminal(resources=Resources(time_s=3600))
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    if restart:
        bench.restart()
    assert bench.state() is State.RUNNING and not bench.jobs[7].attempt.stop and alive(pid)


def test_what_a_terminal_job_left_running_is_remembered_across_a_restart(bench):
    client, pid = bench.start_in_a_terminal()
    bench.attempts.report_exit(bench.run, 0, None, "")
    assert bench.state() is State.RUNNING
    client.kill()
    client.wait()
    bench.restart()
    assert bench.state() is State.RUNNING
    os.kill(pid, signal.SIGKILL)
    until(lambda: bench.state() is State.SUCCEEDED)


def test_an_offer_whose_files_are_deleted_is_made_again_or_given_up(bench, monkeypatch):
    monkeypatch.setattr(attempts_module, "REPEAT_OFFER_S", 0)
    bench.start()
    (bench.folder / "7-1.launch").unlink()
    assert bench.state() is State.RUNNING and bench.files.read_launch("7-1")
    (bench.folder / "7-1.offered").unlink()
    assert bench.state() is State.FAILED and "was deleted" in bench.jobs[7].result.message


def test_a_worker_from_before_an_upgrade_gets_only_orders_that_it_knows(bench):
    bench.start()
    bench.files.write_launch(LaunchFile(job=bench.jobs[7], grace_s=30, context_mib=500))
    bench.restart()
    with pytest.raises(Refused, match="before gpuq was upgraded"):
        bench.attempts.tell(bench.run, checking_cuda=True)
    with pytest.raises(Refused, match="does not know 'gpu-fault'"):
        bench.attempts.stop(bench.run, Stop(reason=Reason.GPU_FAULT, message=""))
    assert not bench.files.read_control("7-1").checking_cuda and not bench.jobs[7].attempt.stop
    bench.attempts.stop(bench.run, CANCEL)
    assert bench.files.read_control("7-1").stop == CANCEL
