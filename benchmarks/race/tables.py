"""The results as Markdown tables."""

import math
from statistics import fmean

from benchmarks.race.queues import QUEUES
from benchmarks.race.standings import Match, Standing, costs, matches, standings

MEMORY = {"whole": "whole GPUs", "auto": "not known", "declared": "declared"}
COST_HEADINGS = {
    "submit_ms": "Submit command, ms",
    "start_ms": "Submit to start, ms",
    "hand_over_ms": "Job end to next start, ms",
    "no_ops_a_second": "No-op jobs a second",
}
NOTHING = "-"


def tables(results: dict) -> list[str]:
    heats, rounds = results["heats"], results["cost_rounds"]
    return [
        *([_leads(heats)] if matches(heats) else []),
        *([_times(heats, results["versions"])] if heats else []),
        *([_arrivals(arrivals)] if (arrivals := results.get("arrivals")) else []),
        *([_costs(rounds)] if rounds else []),
    ]


def _leads(heats: list[dict]) -> str:
    def row(match: Match) -> list[str]:
        best, by_seed = match.best_peer, match.leads_by_seed
        return [
            f"`{match.workload}`",
            MEMORY[match.gpuq.mode],
            _outcome(match.gpuq),
            f"{best.label}, {MEMORY[best.mode]}" if best else NOTHING,
            _outcome(best) if best else NOTHING,
            _ratio(match.lead),
            f"{min(by_seed):.2f} to {max(by_seed):.2f}" if by_seed else NOTHING,
        ]

    headings = ["Workload", "Memory", "gpuq, s", "Best peer", "Its time, s", "gpuq's lead", "Lead by seed"]
    return _markdown(headings, [row(match) for match in matches(heats)])


def _times(heats: list[dict], versions: dict[str, str]) -> str:
    by_workload = standings(heats)
    rows = [
        [f"{own[0].label} {versions[own[0].queue]}", MEMORY[own[0].mode], *map(_outcome, own)]
        for own in zip(*by_workload.values(), strict=True)
    ]
    return _markdown(["Queue", "Memory", *(f"`{workload}`, s" for workload in by_workload)], rows)


def _arrivals(heats: list[dict]) -> str:
    def mean(contender: str, figure: str) -> float:
        return fmean(heat["scores"][contender][figure] or math.nan for heat in heats)

    def row(contender: str) -> list[str]:
        queue, mode = contender.split(":")
        label = QUEUES[queue].label + ("" if mode == "whole" else f", {mode}")
        jobs, done = (sum(heat["scores"][contender][figure] for heat in heats) for figure in ("jobs", "done"))
        ratio = mean(contender, "wait_s") / mean("gpuq:whole", "wait_s") if "gpuq:whole" in heats[0]["scores"] else None
        last_end = f"{mean(contender, 'last_end_s'):.1f}" if done == jobs else f"loses {jobs - done} of {jobs}"
        return [label, f"{mean(contender, 'wait_s'):.1f}", NOTHING if queue == "gpuq" else _ratio(ratio), last_end]

    headings = ["Queue", "Mean wait of short jobs, s", "gpuq's lead", "Last job ends, s"]
    return _markdown(headings, [row(contender) for contender in heats[0]["scores"]])


def _costs(rounds: list[dict]) -> str:
    medians = costs(rounds)

    def cell(queue: str, figure: str) -> str:
        value, own = medians[queue][figure], medians.get("gpuq", {}).get(figure)
        if value is None:
            return "stalls"
        text = f"{value:,.0f}" if value >= 10 else f"{value:.1f}"
        if queue == "gpuq" or not own:
            return text
        return f"{text} ({_ratio(value / own if figure.endswith('_ms') else own / value)})"

    rows = [[QUEUES[queue].label, *(cell(queue, figure) for figure in COST_HEADINGS)] for queue in medians]
    return _markdown(["Queue", *COST_HEADINGS.values()], rows)


def _outcome(standing: Standing) -> str:
    return f"loses {standing.lost} of {standing.jobs}" if standing.lost else f"{standing.mean_s:.1f}"


def _ratio(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.{2 if value < 10 else 0}f}\N{MULTIPLICATION SIGN}"


def _markdown(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])
