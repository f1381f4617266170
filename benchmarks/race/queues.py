"""How each queue is started and given jobs, tuned for its shortest delays.

Each has a network and a process tree to itself (see lane.py), so ports are fixed and nothing needs stopping.
"""

import json
import math
import os
import shlex
import socket
import stat
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from benchmarks.race.machine import OFFERED_MIB, Machine, until

CLIENTS = Path(__file__).with_name("clients")
SHARD_MIB = 256
# Slurm with whole GPUs, and a partition whose short jobs take them from long ones.
PREEMPT_MODES = {"suspend": "SUSPEND,GANG", "requeue": "REQUEUE"}


@dataclass(frozen=True)
class Request:
    argv: list[str]
    mem_mib: int | None = None  # None asks for whole GPUs
    gpus: int = 1
    uses_gpu: bool = True  # if not, it is spared the wrappers that tell a job its GPU
    short: bool = False  # it says that it takes at most a minute


class Queue(ABC):
    """Modes: `whole` gives each job a GPU, `declared` states its memory, and `auto` has the queue learn it."""

    label: str
    modes: tuple[str, ...] = ("whole",)
    has_multi_gpu_jobs = True

    def __init__(self, machine: Machine, mode: str):
        self.machine, self.mode = machine, mode

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def submit_command(self, request: Request) -> list: ...

    def submit(self, request: Request) -> None:
        self.machine.run(*self.submit_command(request))

    def fill(self, requests: list[Request]) -> None:
        """Queues one-GPU jobs, untimed. Python clients do it from one process, to leave the CPU to other lanes."""
        for request in requests:
            self.submit(request)


class Gpuq(Queue):
    label, modes = "gpuq", ("whole", "auto", "declared")

    def start(self):
        home = self.machine.folder / "gpuq"
        home.mkdir(mode=0o700)
        # Otherwise it would see the reservations of the machine's other queues.
        (home / "config.toml").write_text(f'[host]\nshared_folder = "{self.machine.folder}/shared"\n')
        self.machine.environment["GPUQ_HOME"] = str(home)
        self.machine.run("gpuq", "daemon", "start")

    def submit_command(self, request):
        options = ["--gpus", request.gpus, "--mem", self._mem(request), *["--time", "1m"] * request.short]
        return ["gpuq", "submit", "--quiet", *options, *request.argv]

    def fill(self, requests):
        jobs = [(request.argv, self._mem(request)) for request in requests]
        self.machine.run("python", CLIENTS / "submit_gpuq.py", json.dumps(jobs))

    def _mem(self, request):
        if self.mode == "auto" and request.uses_gpu:
            return "auto"
        return f"{request.mem_mib}M" if request.mem_mib else "whole"


class Slurm(Queue):
    label, modes = "Slurm", ("whole", "declared")

    def start(self):
        machine, folder = self.machine, self.machine.folder
        # Slurm wants a device file for each GPU; these are copies of /dev/null.
        for gpu in range(machine.cards):
            os.mknod(f"gpu{gpu}", stat.S_IFCHR | 0o600, os.stat("/dev/null").st_rdev)
        resources = {"gpu": machine.cards}
        devices = [f"Name=gpu File={folder}/gpu{gpu}\n" for gpu in range(machine.cards)]
        if self.mode == "declared":
            resources["shard"] = machine.cards * (OFFERED_MIB // SHARD_MIB)
            devices.append(f"Name=shard Count={resources['shard']}\n")
        Path("gres.conf").write_text("".join(devices))
        for name in ("state", "spool", "no-cgroup"):
            Path(name).mkdir()
        Path("cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/no-cgroup\n")
        template = (CLIENTS / "slurm.conf").read_text()
        gres = ",".join(f"{name}:{count}" for name, count in resources.items())
        host = socket.gethostname().partition(".")[0]
        if self.mode in PREEMPT_MODES:
            template += (CLIENTS / "slurm-preempt.conf").read_text().format(mode=PREEMPT_MODES[self.mode])
        Path("slurm.conf").write_text(template.format(folder=folder, host=host, types=",".join(resources), gres=gres))
        machine.environment["SLURM_CONF"] = f"{folder}/slurm.conf"

        machine.run("mungekey", "--create", "--keyfile", folder / "munge.key")
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        paths = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        machine.spawn("munged", "--foreground", "--origin=127.0.0.1", *paths)
        until(Path("munge.sock").exists, "munged")
        machine.spawn("slurmctld", "-D")
        machine.spawn("slurmd", "-D")
        until(lambda: machine.answer("sinfo", "--noheader", "--format=%t") == "idle\n", "Slurm's node")

    def submit_command(self, request):
        gres = f"shard:{math.ceil(request.mem_mib / SHARD_MIB)}" if request.mem_mib else f"gpu:{request.gpus}"
        short = ["--time=1", *["--partition=short"] * (self.mode in PREEMPT_MODES)] * request.short
        return ["sbatch", f"--gres={gres}", *short, "--wrap", f"exec {shlex.join(request.argv)}"]


class HyperQueue(Queue):
    """The wheel's worker can offer only numbered `cpus`, so these stand for the GPUs, and fractions for memory."""

    label, modes = "HyperQueue", ("whole", "declared")

    def start(self):
        self.machine.spawn("python", CLIENTS / "serve_hyperqueue.py", self.machine.cards)
        until(Path("ready").exists, "HyperQueue's server")

    def submit_command(self, request):
        return self._command([request])

    def fill(self, requests):
        self.machine.run(*self._command(requests))

    def _command(self, requests):
        # It counts in ten-thousandths.
        cards = [each.mem_mib * 10_000 // OFFERED_MIB / 10_000 if each.mem_mib else each.gpus for each in requests]
        commands = [_on_gpu_named_by("HQ_CPUS", request) for request in requests]
        return ["python", CLIENTS / "submit_hyperqueue.py", json.dumps(list(zip(commands, cards, strict=True)))]


class Gflow(Queue):
    label, modes = "gflow", ("whole", "declared")

    def start(self):
        machine = self.machine
        config = Path(".config/gflow/gflow.toml")
        config.parent.mkdir(parents=True)
        # Its shortest poll; the default is 10 s.
        config.write_text('[daemon]\nhost = "127.0.0.1"\nport = 59117\ngpu_poll_interval_secs = 1\n')
        # Jobs run in tmux's login shells, where Debian resets PATH.
        Path(".bash_profile").write_text(f"PATH={shlex.quote(machine.environment['PATH'])}\n")
        machine.environment |= dict.fromkeys(("TMUX_TMPDIR", "XDG_RUNTIME_DIR"), str(machine.folder))
        machine.environment["SHELL"] = "/bin/bash"
        machine.spawn("tmux", "-D")
        until(Path("tmux-0/default").exists, "tmux")
        machine.spawn("gflow", "__multicall", "gflowd")
        until(lambda: "idle" in (machine.answer("ginfo") or "").lower(), "gflow to see the GPUs")

    def submit_command(self, request):
        sharing = ["--shared", "--gpu-memory", f"{request.mem_mib}M"] if request.mem_mib else []
        return ["gbatch", "--gpus", request.gpus, *sharing, "--auto-close", *request.argv]


class TaskSpooler(Queue):
    label = "task-spooler"

    def start(self):
        self.machine.environment["TS_SOCKET"] = f"{self.machine.folder}/tsp.sock"
        self.machine.run("tsp", "-S", self.machine.cards)

    def submit_command(self, request):
        wrapper = [CLIENTS / "take-free-gpu", self.machine.cards] if request.uses_gpu else []
        return ["tsp", "-N", request.gpus, *wrapper, *request.argv]


class Pueue(Queue):
    label, has_multi_gpu_jobs = "pueue", False

    def start(self):
        self.machine.environment["XDG_RUNTIME_DIR"] = str(self.machine.folder)
        self.machine.spawn("pueued")
        until(lambda: self.machine.answer("pueue", "parallel", self.machine.cards) is not None, "pueued")

    def submit_command(self, request):
        return ["pueue", "add", "--", shlex.join(_on_gpu_named_by("PUEUE_WORKER_ID", request))]


class StockRq(Queue):
    """A worker for each GPU, and a Redis that saves nothing."""

    label, has_multi_gpu_jobs = "Stock RQ", False

    @property
    def _url(self):
        return f"unix://{self.machine.folder}/redis.sock"

    def start(self):
        machine = self.machine
        machine.spawn("redis-server", "--port", 0, "--unixsocket", "redis.sock", "--save", "")
        until(Path("redis.sock").exists, "Redis")
        for gpu in range(machine.cards):
            machine.spawn("env", f"CUDA_VISIBLE_DEVICES={gpu}", "rq", "worker", "--url", self._url)
        until(
            lambda: machine.answer("redis-cli", "-s", "redis.sock", "scard", "rq:workers") == f"{machine.cards}\n", "RQ"
        )

    def submit_command(self, request):
        return ["rq", "enqueue", "--url", self._url, "subprocess.check_call", f":{json.dumps(request.argv)}"]

    def fill(self, requests):
        self.machine.run("python", CLIENTS / "submit_rq.py", self._url, json.dumps([each.argv for each in requests]))


def _on_gpu_named_by(variable: str, request: Request) -> list[str]:
    if not request.uses_gpu:
        return request.argv
    return ["sh", "-c", f'CUDA_VISIBLE_DEVICES=${variable} exec "$@"', "-", *request.argv]


QUEUES: dict[str, type[Queue]] = {
    "gpuq": Gpuq,
    "slurm": Slurm,
    "hyperqueue": HyperQueue,
    "gflow": Gflow,
    "task-spooler": TaskSpooler,
    "pueue": Pueue,
    "rq": StockRq,
}
CONTENDERS = [f"{name}:{mode}" for name, queue in QUEUES.items() for mode in queue.modes]
