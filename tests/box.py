"""A queue of its own for a test or a benchmark: the real command, daemon and Redis, on a simulated machine."""

import atexit
import json
import os
import pwd
import shlex
import shutil
import signal
import struct
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

from gpuq.caps import preload
from gpuq.client.connection import Client
from gpuq.containers.shims import ENGINES, SHIMS
from gpuq.errors import Unavailable
from gpuq.home import Home
from gpuq.models.request import Resources
from gpuq.models.views import Shown, Status
from gpuq.protocol import Look, Show, Submit, Submitted
from gpuq.submission.command import capture
from tests import fork_server

ROOT = Path(__file__).resolve().parent.parent
GPUQ = fork_server.GPUQ
CAPACITY_MIB = 11172
CONTEXT_MIB = 450
SPIKE_S = 0.1
DEADLINE_S = int(os.environ.get("TEST_DEADLINE_S", 40))
FOREVER = 600
# A line of shell, and a whole command, that wait until the test makes the file `go`.
GATE = "until [ -e go ]; do sleep 0.05; done"
GATED = ["sh", "-c", GATE]


def until(condition, what="the condition", timeout_s=DEADLINE_S):
    """Polls, and returns the first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout_s, f"timed out waiting for {what}"
        # Each look costs the daemon too, so a long wait looks less often.
        time.sleep(min(0.02 + waited / 10, 0.1))
    return value


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def peak_of(mib):
    """What `simjob(mib)` holds in its start-up spike, where it has the room."""
    return mib + (mib - CONTEXT_MIB) // 4


def simjob(mib, seconds=FOREVER, util=30, **options):
    """The sizes are what the driver shows, context included, once the start-up spike is over."""
    argv = ["simjob"]
    for name, value in ({"mib": mib, "seconds": seconds, "util": util} | options).items():
        if name in ("mib", "grow_mib", "late_mib") and not options.get("graphics"):
            value = max(1, value - CONTEXT_MIB)
        argv += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return argv


def later(argv):
    """A command that runs `argv` once the file `go` exists."""
    return ["sh", "-c", f"{GATE}; exec {shlex.join(argv)}"]


def until_go(argv):
    """A command that runs `argv` until the file `go` exists, and then succeeds."""
    return ["sh", "-c", f"{shlex.join(argv)} & {GATE}; kill $!"]


def builds_folder():
    """What is compiled once, and then copied into each box. pytest's workers inherit it."""
    if "TEST_BUILDS" not in os.environ:
        os.environ["TEST_BUILDS"] = tempfile.mkdtemp(prefix="gpuq-builds-")
        atexit.register(shutil.rmtree, os.environ["TEST_BUILDS"])
    return Path(os.environ["TEST_BUILDS"])


def _built_machine(cards):
    folder = builds_folder() / "-".join(map(str, ["simgpu", *cards]))
    with FileLock(f"{folder}.lock"):
        if not (folder / "bin/simjob").exists():
            subprocess.run([ROOT / "simgpu/create", folder, *map(str, cards)], check=True, capture_output=True)
    return folder


def _built_preload():
    with FileLock(builds_folder() / "preload.lock"):
        return preload.build(builds_folder())


class Box:
    """`cards` are sizes in MiB; "real" leaves the machine's own driver in place."""

    # Set only under pytest: a benchmark must time the real executables.
    forks = None

    def __init__(self, cards=(), lab=False, **settings):
        # Not pytest's folder, which other users cannot enter.
        self.folder = Path(tempfile.mkdtemp(prefix="gpuq-test-"))
        self.folder.chmod(0o755)
        self.home, self.lab = Home(self.folder / "home"), lab
        self.work = self.folder / "work"
        self.work.mkdir()
        self.work.chmod(0o1777)
        self.simgpu = self.folder / "simgpu"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GPUQ_", "CUDA_"))}
        self.environment = inherited | {"GPUQ_HOME": str(self.home.folder), "COLUMNS": "80", "LANG": "C.UTF-8"}
        self.environment["XDG_STATE_HOME"] = str(self.work / "state")
        # So that nothing reaches the machine's own Docker engine.
        self.environment["DOCKER_HOST"] = f"unix://{self.folder}/no-docker.sock"
        if cards != "real":
            subprocess.run(["cp", "-a", _built_machine(cards), self.simgpu], check=True)
            self.environment["PATH"] = f"{self.simgpu}/bin:{os.environ['PATH']}"
            libraries = [f"{self.simgpu}/lib", os.environ.get("LD_LIBRARY_PATH")]
            self.environment["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
        self.home.folder.mkdir(mode=0o755 if lab else 0o700)
        self._settings = {"host": {"shared_folder": str(self.folder / "shared")}}
        self._children = []
        self.configure(**settings)

    def configure(self, **sections):
        """For example `jobs={"grace": "1s"}`. A running daemon notices by itself."""
        for name, values in sections.items():
            self._settings.setdefault(name, {}).update(values)
        lines = [
            line
            for name, values in self._settings.items()
            for line in (f"[{name}]", *(f"{key} = {_toml(value)}" for key, value in values.items()))
        ]
        written = self.home.config.with_suffix(".new")
        written.write_text("\n".join(lines) + "\n")
        written.replace(self.home.config)

    def job_path(self):
        """A job's PATH is the submitter's, behind a shim for each container engine that this machine has."""
        path = self.environment["PATH"]
        return ":".join([*(f"{SHIMS}/{engine}" for engine in ENGINES if shutil.which(engine, path=path)), path])

    def start(self):
        if self.forks and not preload.library_path(self.home.folder).exists():
            with suppress(Unavailable):  # a machine with a real card may have no compiler
                shutil.copy(_built_preload(), self.home.folder)
        self.gpuq("daemon", "start", *["--lab"] * self.lab)
        return self

    def popen(self, *argv, user=None, groups=(), env=None, start=subprocess.Popen, **options):
        """Any program, in the box's environment, and ended with the box."""
        environment = self.environment | (env or {})
        if user:
            account = pwd.getpwnam(user)
            options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": list(groups)}
            environment |= {"XDG_STATE_HOME": str(self.work / f"state-{user}"), "HOME": str(self.work), "USER": user}
        piped = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        defaults = piped | {"cwd": self.work, "encoding": "utf-8", "errors": "surrogateescape"}
        self._children.append(start(list(map(str, argv)), env=environment, **(defaults | options)))
        return self._children[-1]

    def gpuq(self, *arguments, code=0, input=None, **options):
        """Runs the command, and checks its exit code unless `code` is None."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        child = self.popen(GPUQ, *arguments, start=self.forks.popen if self.forks else subprocess.Popen, **options)
        stdout, stderr = child.communicate(input, timeout=90)
        self._children.remove(child)
        assert "Traceback" not in (stderr or ""), stderr
        assert code in (None, child.returncode), f"gpuq {arguments} exited with {child.returncode}: {stdout}{stderr}"
        return subprocess.CompletedProcess(arguments, child.returncode, stdout, stderr)

    def refusal(self, *arguments, code=2, **options):
        done = self.gpuq(*arguments, code=code, **options)
        assert done.stderr.count("\n") == 1 and not done.stdout, done
        return done.stderr

    def submit(self, *arguments, **options):
        return int(self.gpuq("submit", "--quiet", *arguments, **options).stdout)

    def request(self, argv, mem_mib=None, gpus=1, **fields):
        """What `gpuq submit` would send, for tests that need more jobs than they have time for commands."""
        command = capture(argv, None, self.home).but(folder=str(self.work))
        resources = Resources(gpus=gpus, mem_mib=mem_mib)
        return Submit(**{"resources": resources, "command": command, "environment": self.environment} | fields)

    def queue(self, argv, mem_mib=None, **fields):
        return self.ask(self.request(argv, mem_mib, **fields), Submitted).id

    def ask(self, request, reply):
        with Client(self.home) as client:
            return client.call(request, reply)

    def show(self, any_id):
        return self.ask(Show(id=any_id), Shown).subject

    def status(self):
        return self.ask(Look(waiting=200, ended=200), Status)

    def when(self, any_id, condition, what):
        return until(lambda: condition(view := self.show(any_id)) and view, f"job {any_id} {what}")

    def ended(self, any_id):
        return self.when(any_id, lambda view: view.ended_at, "to end")

    def on_gpu(self, job_id):
        return self.when(job_id, lambda view: view.mem_mib, "to be seen on a GPU")

    def finish(self, job_id):
        """Ends the jobs that wait for the file `go`."""
        (self.work / "go").touch()
        return self.ended(job_id)

    def log(self, job_id):
        with suppress(FileNotFoundError):
            return Path(self.show(job_id).log).read_text(errors="surrogateescape")
        return ""

    def printed(self, job_id, text):
        return until(lambda: text in (log := self.log(job_id)) and log, f"job {job_id} to print {text!r}")

    def outsider(self, gpu, argv, **options):
        child = self.popen(*argv, env={"CUDA_VISIBLE_DEVICES": str(gpu)}, **options)
        until(lambda: self._has_settled(child), "the outsider to allocate")
        return child

    def _has_settled(self, child):
        """Whether it holds what its line in the ledger says, and so is past its start-up spike."""
        line = next((line for line in self.ledger() if line["pid"] == child.pid), None)
        if not line or child.poll() is not None:
            return bool(line)
        with suppress(FileNotFoundError, struct.error):
            (held,) = struct.unpack_from("Q", (self.simgpu / f"procs/{child.pid}").read_bytes(), 8 * line["gpus"][0])
            return 0 < held <= line["mib"] * 2**20 and time.time() > line["t"] + SPIKE_S
        return False

    def ledger(self):
        return [json.loads(line) for line in (self.simgpu / "ledger.jsonl").read_text().splitlines()]

    def fault(self, name, on=True):
        path = self.simgpu / "faults" / name
        path.touch() if on else path.unlink()

    def processes(self, part=None):
        """Those that this box started: all, or its "daemon", "redis", "sampler", "template" or "worker"."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # Redis writes its title over its environment.
                ours = process.cwd() == str(self.home.redis) or process.environ().get("GPUQ_HOME") == str(
                    self.home.folder
                )
                if ours and process.pid != os.getpid() and part in (None, _part(process)):
                    found.append(process)
        return found

    def kill(self, part, number=signal.SIGKILL):
        processes = until(lambda: self.processes(part), f"a {part} to signal")
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        if number == signal.SIGKILL:
            until(lambda: not any(alive(process.pid) for process in processes), f"the {part} to die")
        return processes

    def worker_of(self, job_id):
        claim = until(lambda: next(self.home.attempts.glob(f"{job_id}-*.launched.*"), None), "the launch")
        return psutil.Process(int(claim.name.split(".")[2]))

    def _kill_all(self):
        processes = self.processes()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return not processes

    def close(self):
        """Returns what the daemon and its workers logged."""
        log = self.home.daemon_log.read_text() if self.home.daemon_log.exists() else ""
        until(self._kill_all, "the box's processes to end")
        for child in self._children:
            with child:
                child.kill()
        shutil.rmtree(self.folder)
        return log


def _part(process):
    words = process.cmdline()
    if process.name() in ("redis-server", "valkey-server"):
        return "redis"
    if "gpuq.worker" in words:
        parent = process.parent()
        return "template" if parent and {"gpuq.daemon", fork_server.__file__} & {*parent.cmdline()} else "worker"
    return "daemon" if "gpuq.daemon" in words else "sampler" if "gpuq.host.sampler_process" in words else None


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)
