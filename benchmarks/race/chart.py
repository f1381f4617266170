"""The workloads' times as an SVG of small bar charts, one for each of gpuq's matches."""

from benchmarks.race.standings import Match, Standing, matches
from benchmarks.race.tables import MEMORY

PANEL_WIDTH, LABEL_WIDTH, LONGEST_BAR, ROW_HEIGHT = 380, 92, 220, 17
PEERS_SHOWN = 4
# The colours follow the reader's theme. The chart has its own ground, in case the page's theme is another.
STYLE = """
svg { --ground: #fff; --ink: #1f2328; --peer: #afb8c1; --gpuq: #0969da; --lost: #cf222e }
@media (prefers-color-scheme: dark) {
  svg { --ground: #0d1117; --ink: #e6edf3; --peer: #57606a; --gpuq: #4493f8; --lost: #ff7b72 }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink) }
.title { font-weight: 600 }
.ground { fill: var(--ground) } .peer { fill: var(--peer) } .gpuq { fill: var(--gpuq) } .lost { fill: var(--lost) }
"""
TITLE = "Seconds until the last job ends; shorter is better"


def chart(heats: list[dict]) -> str:
    every = matches(heats)
    workloads = list(dict.fromkeys(match.workload for match in every))
    modes = list(dict.fromkeys(match.gpuq.mode for match in every))
    fields = [_field(match) for match in every]
    scale = LONGEST_BAR / max((each.mean_s for field in fields for each in field if not each.lost), default=1)
    panel_height = ROW_HEIGHT * (max(map(len, fields), default=0) + 2)
    width, height = PANEL_WIDTH * max(len(modes), 1), panel_height * len(workloads) + 36
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f"<title>{TITLE}</title><style>{STYLE}</style>",
        f'<rect class="ground" width="{width}" height="{height}" rx="6"/>',
        f'<text x="12" y="20">{TITLE}</text>',
    ]
    for match, field in zip(every, fields, strict=True):
        x, y = PANEL_WIDTH * modes.index(match.gpuq.mode) + 12, panel_height * workloads.index(match.workload) + 46
        parts.append(f'<g transform="translate({x} {y})">')
        parts.append(f'<text class="title">{match.workload}, memory {MEMORY[match.gpuq.mode]}</text>')
        parts += [_bar(each, ROW_HEIGHT * row, scale) for row, each in enumerate(field, 1)]
        parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])


def _field(match: Match) -> list[Standing]:
    """gpuq and the first few peers, each in the mode that tells it most."""
    peers = {peer.queue: peer for peer in sorted(match.peers, key=lambda peer: peer.mode == "declared")}
    in_order = dict.fromkeys(peer.queue for peer in match.peers)
    return [match.gpuq, *(peers[queue] for queue in in_order)][: PEERS_SHOWN + 1]


def _bar(standing: Standing, y: int, scale: float) -> str:
    label = f'<text y="{y}">{standing.label}</text>'
    if standing.lost:
        return (
            f'{label}<text class="lost" x="{LABEL_WIDTH}" y="{y}">loses {standing.lost} of {standing.jobs} jobs</text>'
        )
    length, kind = standing.mean_s * scale, "gpuq" if standing.queue == "gpuq" else "peer"
    return (
        f'{label}<rect class="{kind}" x="{LABEL_WIDTH}" y="{y - 10}" width="{length:.1f}" height="12" rx="2"/>'
        f'<text x="{LABEL_WIDTH + length + 5:.1f}" y="{y}">{standing.mean_s:.1f}</text>'
    )
