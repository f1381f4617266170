"""One turn of each command, API call and page on one queue."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.costs import pss_mib
from benchmarks.history import fill_store
from gpuq.errors import Refused
from gpuq.protocol import Message, Pause, Release
from tests.box import FOREVER, GPUQ, simjob, until
from tests.pausing.jobs import training
from tests.views.past import write_month_of_samples
from tests.views.viewers import Dashboard, Terminal

HERE = Path(__file__).parent
SAMPLED_JOB = 1
RESULTS = 20  # jobs in the sweep that is compared
LONG_LIST = 6000
SCRIPT = "#!/bin/sh\n#SBATCH --gres=gpu:1\n#SBATCH --time=1:00:00\ntrue\n"


def milliseconds(call, *arguments, **options):
    started = time.perf_counter()
    call(*arguments, **options)
    return 1000 * (time.perf_counter() - started)


class Trials:
    """Each method yields a name, its milliseconds, and those of its floor if it has one."""

    def __init__(self, box, waiting, ended):
        self._box = box
        self._ended = fill_store(box, ended, waiting)
        write_month_of_samples(box.home, SAMPLED_JOB, every_s=60)
        (box.work / "job.sbatch").write_text(SCRIPT)
        self.start_ms = milliseconds(box.start)
        self.daemon_mib, self.total_mib = box.processes("daemon")[0].memory_full_info().pss / 2**20, pss_mib(box)
        self._sweep = box.ended(
            box.submit("--gpus", "0", "--array", f"1-{RESULTS}", "echo", "gpuq-result x={index}")
        ).id
        self._stored_ended = ended
        self._samples = box.gpuq("usage", SAMPLED_JOB, "--csv").stdout.count("\n")
        self._dashboard = Dashboard(box)

    def _run(self, *argv):
        options = {"env": self._box.environment, "cwd": self._box.work, "stderr": subprocess.DEVNULL}
        return milliseconds(subprocess.run, list(map(str, argv)), stdout=subprocess.DEVNULL, check=True, **options)

    def commands(self):
        box, ended = self._box, self._ended
        job = box.queue(simjob(7000), 8192)
        listed = box.status().waiting + min(200, ended)
        plain, long_list = ["word"], min(LONG_LIST, self._stored_ended)
        self._run(GPUQ, "book", "--gpus", 1, "--begin", "2d", "--time", "1m")
        booking = max(each.id for each in self._box.status().bookings)
        for name, arguments, floor in [
            ("--help", "", ["--help"]),
            ("submit", "--mem 8G true", plain),
            ("submit --array", "1-10000 --mem 8G true", plain),
            ("submit job.sbatch", "", plain),
            ("rerun", f"{ended} --mem 8G", plain),
            ("run", "--gpus 0 true", plain),
            ("hold", job, plain),
            ("release", job, plain),
            ("edit", f"{job} --time 1h", plain),
            ("show", job, plain),
            ("show, a sweep", job + 2, plain),
            ("show --all", job + 2, ["rows", "--number", 10_000]),
            ("cancel", " ".join(map(str, [job, job + 1, job + 2, job + 10_003, job + 10_004])), plain),
            ("wait", ended, plain),
            ("logs", ended, plain),
            ("history", "", ["rows", "--number", 30]),
            ("history --name", "run-7* --state waiting", ["rows", "--number", 30]),
            ("history --json", f"-n {LONG_LIST} --state succeeded", ["json", "--number", long_list]),
            ("history --csv", f"-n {LONG_LIST} --state succeeded", ["rows", "--number", long_list]),
            ("compare", self._sweep, ["rows", "--number", RESULTS]),
            ("clean --dry-run", "", plain),
            ("book --gpus", f"1 --begin {booking + 2}d --time 1m", plain),
            ("book", "", plain),
            ("book --cancel", booking, plain),
            ("slurm-path", "", plain),
            ("status", "", plain),
            ("status --all", "", ["rows", "--number", listed]),
            ("status --json", "", ["json", "--number", listed]),
            ("usage", SAMPLED_JOB, plain),
            ("usage --csv", SAMPLED_JOB, ["rows", "--number", self._samples]),
            ("usage --plot", f"month.png {SAMPLED_JOB}", ["picture"]),
            ("report", "--since 365d", plain),
            ("check", "--mem 1G", plain),
            ("drain", "0", plain),
            ("resume", "", plain),
            ("daemon start", "", plain),
            ("doctor", "", ["driver"]),
        ]:
            took_ms = self._run(GPUQ, *name.partition(",")[0].split(), *str(arguments).split())
            yield f"gpuq {name}", took_ms, self._run(sys.executable, HERE / "floors.py", *floor)
        yield (
            "gpuq top",
            self._first_frame(GPUQ, "top"),
            self._first_frame(sys.executable, HERE / "floors.py", "screen"),
        )

    def commands_on_running_jobs(self):
        """These jobs fit beside those that fill the cards."""
        box, floor = self._box, partial(self._run, sys.executable, HERE / "floors.py", "word")
        job = box.queue(training("paused", activations_mib=500), 2560)
        box.on_gpu(job)
        until(partial(self._can_pause, job), "the job's first steps")
        box.ask(Release(ids=(job,)), Message)
        box.when(job, lambda view: not view.paused and view.message is None, "to go on")
        yield "gpuq pause", self._run(GPUQ, "pause", job), floor()
        box.when(job, lambda view: view.paused, "to pause")
        yield "gpuq release, a paused job", self._run(GPUQ, "release", job), floor()
        yield "gpuq requeue", self._run(GPUQ, "requeue", job), floor()
        self._cancel(job)
        outsider = box.outsider(0, simjob(1000, FOREVER, spike_mib=0))
        until(lambda: box.status().gpus[0].outside_mib, "the outsider to be seen")
        job = box.queue(["true"], held=True)  # only to learn the next id
        yield "gpuq adopt", self._run(GPUQ, "adopt", outsider.pid, "--mem", "1500M"), floor()
        self._cancel(job, job + 1)

    def _can_pause(self, job):
        try:
            return self._box.ask(Pause(ids=(job,)), Message)
        except Refused:
            return None

    def _cancel(self, *jobs):
        self._box.gpuq("cancel", *jobs)
        for job in jobs:
            self._box.ended(job)

    def daemon_ms(self, action):
        return self._run(GPUQ, "daemon", action)

    def _first_frame(self, *argv):
        with Terminal(self._box, *argv) as terminal:
            while b"waiting" not in terminal.written:
                assert terminal.process.poll() is None, terminal.text
                terminal.drain(0.005)
            return 1000 * (time.monotonic() - terminal.started_at)

    def calls(self):
        output, errors = self._box.popen(sys.executable, HERE / "api_calls.py", self._ended, self._sweep).communicate()
        assert output, errors
        for name, took_ms in json.loads(output).items():
            yield f"gpuq.{name}", took_ms, None

    def pages(self):
        """A round takes longer than the dashboard keeps an answer."""
        lists = "/jobs", "/jobs?name=run-7*&state=waiting"
        for path in ("/", "/timeline?last=week", "/people?last=year", *lists, f"/jobs/{SAMPLED_JOB}", "/metrics"):
            yield f"GET {path}", milliseconds(self._get, path), None

    def _get(self, path):
        status, page = self._dashboard.get(path)
        assert status == 200, page
