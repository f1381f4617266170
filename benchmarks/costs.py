"""Measures the queue's own costs on a simulated machine.

Usage: python -m benchmarks.costs [dispatch] [commands] [idle] [scale] [large]    by default, all but the last
`scale` and `large` queue jobs as twenty users, which takes root.
"""

import compileall
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from benchmarks.history import fill_history, fill_queue
from gpuq.client.waiting import follow
from gpuq.protocol import Submitted
from tests.box import GPUQ, ROOT, Box, simjob, until

STAMP = ["date", "+%s.%N"]
ONE_GPU = [11264]
FLOOR = "import typer\napp = typer.Typer()\n@app.command()\ndef main(name: str):\n    print(name)\napp()\n"


@contextmanager
def new_box(*arguments, **options):
    box = Box(*arguments, limits={"requests_a_second": 100_000}, **options)
    try:
        yield box
    finally:
        box.close()


def report(what, value, unit, against=None):
    ratio = f"  {value / against:5.2f}x" if against else ""
    print(f"{what:<62}{value:9.1f} {unit}{ratio}", flush=True)
    return value


def wait(box, any_id):
    *_, last = follow(any_id, box.home)
    return last.subject


def stamps(box):
    lines = [log.read_text().partition("\n")[0] for log in box.work.glob("logs-*/*.log")]
    return sorted(float(line) for line in lines if line[:1].isdigit())


def hand_over_ms(box, waiting=300, users=1):
    """From one job's clock reading to the next one's on the same GPU, so it includes the job itself."""
    box.gpuq("drain")
    fill_queue(box, STAMP, waiting, users)
    box.gpuq("resume")
    while len(stamps(box)) < 300:
        time.sleep(1)
    box.gpuq("drain", "0")
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(stamps(box)))


def start_delay_ms(box):
    delays = []
    for _ in range(30):
        time.sleep(0.3)  # so that each submit needs a new reading of the driver
        request = box.request(STAMP, 8192)
        sent_at = time.time()
        job = wait(box, box.ask(request, Submitted).id)
        delays.append(float(Path(job.log).read_text().partition("\n")[0]) - sent_at)
    return 1000 * statistics.median(delays)


def jobs_a_second(box, jobs=1000):
    box.gpuq("drain")
    ids = fill_queue(box, ["true"], jobs)
    box.gpuq("resume")
    return jobs / (wait(box, ids[-1]).ended_at - box.show(ids[0]).started_at)


def dispatch():
    with new_box(ONE_GPU) as box:
        report("Job end to next start", hand_over_ms(box.start()), "ms")
    with new_box() as box:
        report("Submit sent to job start, idle machine", start_delay_ms(box.start()), "ms")
        report("No-op jobs on 4 GPUs", jobs_a_second(box), "a second")


def wall_ms(box, commands, runs=15):
    """The commands take turns, so that a change in the machine's speed touches all alike."""
    times = {name: [] for name in commands}
    for _ in range(runs):
        for name, argv in commands.items():
            started = time.perf_counter()
            subprocess.run(argv, env=box.environment, cwd=box.work, check=True, capture_output=True)
            times[name].append(1000 * (time.perf_counter() - started))
    return {name: statistics.median(values) for name, values in times.items()}


def time_commands(box, when, names=None):
    (box.work / "floor.py").write_text(FLOOR)
    job = str(wait(box, box.queue(["true"], gpus=0)).id)
    waiting = str(box.queue(["true"], 8192))
    every = {
        "submit": ["submit", "--mem", "8G", "true"],
        "status": ["status"],
        "show": ["show", waiting],
        "logs": ["logs", job],
        "check": ["check", "--mem", "1G"],
        "wait": ["wait", job],
        "hold": ["hold", waiting],
        "release": ["release", waiting],
        "edit": ["edit", waiting, "--time", "1h"],
        "rerun": ["rerun", job],
        "cancel": ["cancel", job],
        "run": ["run", "--gpus", "0", "true"],
        "usage": ["usage", "1"],
        "report": ["report"],
        "resume": ["resume"],
        "doctor": ["doctor"],
        "status --json": ["status", "--json"],
    }
    names = names or every
    commands = {"floor": [sys.executable, "floor.py", "word"]} | {name: [GPUQ, *every[name]] for name in names}
    times = wall_ms(box, commands)
    floor = report("A one-command typer program", times.pop("floor"), "ms")
    for name, ms in times.items():
        report(f"gpuq {name}, {when}", ms, "ms", floor)


def occupy(box):
    for job in [box.queue(simjob(7000), 8192) for _ in range(4)]:
        box.on_gpu(job)


def commands():
    with new_box() as box:
        occupy(box.start())
        fill_queue(box, ["true"], 10, mem_mib=8192)
        time_commands(box, "10 waiting")
        started = time.perf_counter()
        fill_queue(box, ["true"], 9990, mem_mib=8192)
        report("Submits on one connection", 9990 / (time.perf_counter() - started), "a second")
        time_commands(box, "10,000 waiting")
        single, sweep = [GPUQ, "submit", "true"], [GPUQ, "submit", "--array", "1-10000", "true"]
        times = wall_ms(box, {"single": single, "sweep": sweep}, runs=7)
        report("A 10,000-job sweep's submit, beyond a single one's", times["sweep"] - times["single"], "ms")


def own_processes(box):
    return [process for part in ("daemon", "redis", "sampler", "template", "worker") for process in box.processes(part)]


def pss_mib(box):
    return sum(process.memory_full_info().pss for process in own_processes(box)) / 2**20


def core_percent(box, seconds=65):
    """Long enough to take in the work that is done once a minute."""
    processes = own_processes(box)

    def cpu_s():
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    before = cpu_s()
    time.sleep(seconds)
    return 100 * (cpu_s() - before) / seconds


def idle():
    with new_box() as box:
        wait(box, box.start().queue(["true"]))
        until(lambda: len(box.processes("worker")) == 2, "the spare workers to be trimmed")
        report("Idle: memory of gpuq and Redis (PSS)", pss_mib(box), "MiB")
        report("Idle: CPU", core_percent(box), "% of a core")
        for job in [box.queue(simjob(2000, util=20), 2500) for _ in range(16)]:
            box.when(job, lambda view: view.started_at and time.time() > view.started_at + 11, "to be past its start")
        report("Watching 16 jobs: CPU", core_percent(box), "% of a core")
        report("Watching 16 jobs: memory (PSS)", pss_mib(box), "MiB")


def timed_start_ms(box):
    started = time.perf_counter()
    box.start()
    return 1000 * (time.perf_counter() - started)


def scale(waiting=10_000):
    with new_box(ONE_GPU, lab=True) as box:
        empty = report("Job end to next start, empty history", hand_over_ms(box.start()), "ms")
    with new_box(ONE_GPU, lab=True) as box:
        report(f"  with {waiting:,} waiting from 20 users", hand_over_ms(box.start(), waiting, 20), "ms", empty)
        report("  memory (PSS)", pss_mib(box), "MiB")
        time_commands(box, f"lab, {waiting:,} waiting", ("submit", "status", "show"))
        box.gpuq("daemon", "stop")
        report("  daemon start", timed_start_ms(box), "ms")
    with new_box(ONE_GPU, lab=True) as box:
        fill_history(box, 100_000)
        report("Daemon start with 100,000 ended", timed_start_ms(box), "ms")
        report("  job end to next start", hand_over_ms(box), "ms", empty)
        report("  memory (PSS)", pss_mib(box), "MiB")
        time_commands(box, "lab, 100,000 ended", ("submit", "status", "show"))


def large():
    scale(100_000)


if __name__ == "__main__":
    # As in an installed copy.
    compileall.compile_dir(ROOT / "gpuq", quiet=1)
    parts = {part.__name__: part for part in (dispatch, commands, idle, scale, large)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {unknown.pop()}: choose among {', '.join(parts)}.")
    for name in sys.argv[1:] or list(parts)[:-1]:
        parts[name]()
