"""Races gpuq against other queues on simulated GPUs, and prints the standings.

It runs as root on Debian, and installs the queues that it lacks. A contender is QUEUE:MODE, where `whole` gives
each job a GPU, `declared` states each job's memory, and `auto` has gpuq learn it.
"""

import argparse
import json
import os
import re
import sys
from datetime import date
from pathlib import Path

from benchmarks.race import tools
from benchmarks.race.chart import chart
from benchmarks.race.heats import race_arrivals, race_costs, race_workloads
from benchmarks.race.queues import CONTENDERS
from benchmarks.race.tables import tables
from benchmarks.race.workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.race", description=__doc__)
    option = parser.add_argument
    every = (*WORKLOADS, "arrivals")
    option("--workloads", nargs="*", choices=every, default=every, help="name none to measure only costs")
    option("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5], metavar="N", help="default: 1 to 5")
    option("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, metavar="C", help=" ".join(CONTENDERS))
    option("--seconds", type=float, default=8, metavar="S", help="a job's mean work when alone (default: 8)")
    option("--heats-at-once", type=int, default=2, metavar="N", help="workloads raced at a time (default: 2)")
    option("--cost-rounds", type=int, default=7, metavar="N", help="0 leaves out the queues' own costs (default: 7)")
    option("--commit", default="HEAD", help="the gpuq to race; uncommitted changes never are (default: HEAD)")
    option("--tools", type=Path, default=Path.home() / ".cache/gpuq-race", metavar="DIR", help="where to install")
    option("--output", type=Path, default=tools.ROOT / "build/race", metavar="DIR", help="default: build/race")
    option("--report", type=Path, metavar="JSON", help="race nothing; make the tables and chart from these results")
    arguments = parser.parse_args()
    if arguments.seconds <= 0 or arguments.heats_at_once < 1 or arguments.cost_rounds < 0:
        parser.error("--seconds and --heats-at-once must be above 0, and --cost-rounds at least 0")
    return arguments


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} cores" + (f", {model[1]}" if model else "")


def race(arguments: argparse.Namespace) -> dict:
    if os.geteuid():
        raise tools.RaceError("The race needs root, to install packages and to give each queue its own namespaces.")
    commit, folder = tools.commit_id(arguments.commit), arguments.tools.resolve()
    queue_of = {contender: contender.partition(":")[0] for contender in arguments.contenders}
    queues = list(dict.fromkeys(queue_of.values()))
    tools.install(queues, folder, commit)
    prefixes = {contender: tools.prefix_of(queue, folder, commit) for contender, queue in queue_of.items()}
    results = {
        "date": date.today().isoformat(),
        "hardware": hardware(),
        "versions": {queue: tools.version_of(queue, commit) for queue in queues},
        "job_seconds": arguments.seconds,
        "heats": [],
        "arrivals": [],
        "cost_rounds": [],
    }
    workloads = [name for name in arguments.workloads if name in WORKLOADS]
    ledgers = arguments.output / "ledgers"
    parts = {
        "heats": race_workloads(
            prefixes, workloads, arguments.seeds, arguments.seconds, arguments.heats_at_once, ledgers
        ),
        "arrivals": race_arrivals(
            prefixes, arguments.seeds * ("arrivals" in arguments.workloads), arguments.seconds, arguments.heats_at_once
        ),
        "cost_rounds": race_costs(prefixes, arguments.cost_rounds),
    }
    for part, records in parts.items():
        for record in records:
            results[part].append(record)
            # After each, so that a race that is cut short leaves what it has.
            (arguments.output / "results.json").write_text(one_record_a_line(results))
    return results


def one_record_a_line(results: dict) -> str:
    def text(value):
        if isinstance(value, list):
            return "[" + ",".join(f"\n  {json.dumps(record)}" for record in value) + "]"
        return json.dumps(value)

    return "{" + ",\n ".join(f'"{key}": {text(value)}' for key, value in results.items()) + "}\n"


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    results = json.loads(arguments.report.read_text()) if arguments.report else race(arguments)
    print("\n\n".join(tables(results)))
    if results["heats"]:
        (arguments.output / "race.svg").write_text(chart(results["heats"]))


if __name__ == "__main__":
    try:
        main()
    except (tools.RaceError, OSError, json.JSONDecodeError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
