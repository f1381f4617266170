"""Serves the dashboard's pages. Jinja escapes all text from users, and the content policy is a second defence."""

import gc
import ipaddress
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import waitress
from flask import Flask, Response, abort, render_template, request
from markupsafe import Markup
from prometheus_client import generate_latest
from werkzeug.exceptions import HTTPException

from gpuq import text, units
from gpuq.client.feed import Feed, LiveView, connect, public_words
from gpuq.errors import GpuqError, Refused
from gpuq.home import Home
from gpuq.models.accounting import Report, Totals
from gpuq.models.found import Found
from gpuq.models.timeline import GPU_SAMPLE_EVERY_S, KEPT_GPU_SAMPLES, STEPS, AllocationIntervals
from gpuq.models.views import Shown
from gpuq.protocol import Look, ReadIntervals, ReadReport, ReadTotals, Show
from gpuq.ui import wording
from gpuq.ui.curves import Detail, JobFeed, Values, charts, gap_spans, outline
from gpuq.ui.memory_map import memory_map
from gpuq.ui.web import timeline
from gpuq.ui.web.job_list import STATES, Listing, list_address
from gpuq.ui.web.metrics import QueueCollector

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; object-src 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
# prometheus_client has a name for this only in its newest releases.
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PERIODS = {"day": 86400, "week": 7 * 86400, "month": 30 * 86400, "year": 365 * 86400}
COLOURS = 10
CURVE_COLUMNS = 300
LIVE_S = 1
LISTED_WAITING, LISTED_ENDED = 20, 8
MAX_CACHED = 64
MENTIONED_ID = r"\b((?:[Jj]ob|sweep) [1-9][0-9]{0,14})\b"
LISTED_ID = r"(?<!\S)([1-9][0-9]{0,14})(?=, |$| and )"


class Cache:
    """Keeps recent answers, so that twenty viewers cost the daemon what one does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, tuple[float, Any]] = {}

    def get[Value](self, key: Hashable, fresh_s: float, make: Callable[[], Value]) -> Value:
        with self._lock:
            entry = self._entries.pop(key, None)
            if not entry or time.monotonic() >= entry[0]:
                value = make()
                entry = time.monotonic() + fresh_s, value
            self._entries[key] = entry
            if len(self._entries) > MAX_CACHED:
                del self._entries[next(iter(self._entries))]
            found: Value = entry[1]
            return found


class Source:
    """Asks the daemon only for what any user may see, whoever runs the dashboard."""

    def __init__(self, home: Home) -> None:
        self.home, self._feed = home, Feed(home)
        self._live_views, self._jobs = Cache(), Cache()

    def live_view(self) -> LiveView:
        look = Look(waiting=LISTED_WAITING, ended=LISTED_ENDED, everyone=True, public=True)
        return self._live_views.get(None, 0.5, lambda: self._feed.read(look))

    def detail(self, any_id: int) -> Detail:
        return self._jobs.get(any_id, 3600, lambda: JobFeed(self.home, any_id, public=True)).read()


def serve(home: Home, address: str, port: int, extra_names: Sequence[str]) -> None:
    """Runs until interrupted."""
    address = address.strip().strip("[]")
    listener = _listen(address, port)
    name = socket.gethostname()
    app = create_app(home, {address, *extra_names, "localhost", name, name.partition(".")[0]})
    # Waitress would log a line for each request that has to wait for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    gc.freeze()
    host = f"[{address}]" if ":" in address else address
    print(f"The dashboard is at http://{host}:{listener.getsockname()[1]}/ until Ctrl-C.", flush=True)
    waitress.serve(app, sockets=[listener], ident="gpuq", max_request_body_size=1024, connection_limit=500)


def _listen(address: str, port: int) -> socket.socket:
    try:
        family, _, _, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    except OSError, UnicodeError:
        raise Refused(f"--listen {address!r} is not an address: write it like 127.0.0.1, with --port apart.") from None
    try:
        return socket.create_server(place, family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise Refused(
            f"Port {port} of {address} cannot be used ({cause}): choose another --port or --listen."
        ) from None


def create_app(home: Home, names: Collection[str]) -> Flask:
    app = Flask(__name__)
    _prepare_templates(app, home)
    names = {name.strip().lower().removesuffix(".") for name in names}
    # A cache builds one page at a time. Pages of history can be slow or wait for Redis, so they get a second cache.
    source, present, past = Source(home), Cache(), Cache()

    @app.before_request
    def check_host() -> Response | None:
        if _is_ours(request.headers.get("Host", ""), names):
            return None
        advice = "This dashboard does not answer to that name: start it with `gpuq web --allow-host NAME`.\n"
        return Response(advice, 403, mimetype="text/plain")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    @app.get("/")
    def now() -> str:
        return present.get("now", LIVE_S, lambda: _now(source))

    @app.get("/timeline")
    def who_had_which() -> str:
        period = timeline.Period.parse(request.args)
        return past.get(period, LIVE_S, lambda: _timeline(source, period))

    @app.get("/jobs")
    def jobs() -> tuple[str, int]:
        listing = Listing.parse(request.args)
        return past.get(listing.address(page=listing.page), LIVE_S, lambda: _jobs(source, listing))

    @app.get("/people")
    def people() -> str:
        span = _choice(PERIODS, "week")
        return past.get(("people", span), LIVE_S, lambda: _people(source, span))

    @app.get(f"/jobs/<int(min=1, max={2**53 - 1}):any_id>")
    def job(any_id: int) -> str:
        return past.get(any_id, LIVE_S, lambda: _job(source, any_id))

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(present.get("metrics", LIVE_S, lambda: _metrics(source)), content_type=METRICS_TYPE)

    @app.errorhandler(GpuqError)
    def unanswered(error: GpuqError) -> tuple[str, int]:
        return render_template("problem.html", problem=public_words(error)), 404 if isinstance(error, Refused) else 503

    @app.errorhandler(404)
    def no_such_page(error: HTTPException) -> tuple[str, int]:
        return render_template("problem.html", problem="There is no such page: choose one from above."), 404

    return app


def _is_ours(header: str, names: Collection[str]) -> bool:
    """Guards against DNS rebinding, in which another site points its name at this machine. An IP address is safe."""
    try:
        host = (urlsplit(f"//{header}").hostname or "").removesuffix(".")
        return bool(host) and (host in names or ipaddress.ip_address(host) is not None)
    except ValueError:
        return False


def _choice(choices: Collection[str], default: str) -> str:
    chosen = request.args.get("last", default).strip().lower()
    return chosen if chosen in choices else abort(404)


def _now(source: Source) -> str:
    live_view = source.live_view()
    # Show only the time that has samples: on the full scale, a new daemon's curves would be too thin to see.
    known_s = live_view.status.now - live_view.gpu_samples[0].at if live_view.gpu_samples else 0
    span_s = min(KEPT_GPU_SAMPLES * GPU_SAMPLE_EVERY_S, 60 * max(1, known_s // 60))
    columns = int(span_s / GPU_SAMPLE_EVERY_S)
    return render_template("now.html", live_view=live_view, columns=columns, span=units.format_duration(span_s))


def _timeline(source: Source, period: timeline.Period) -> str:
    with connect(source.home) as client:
        found = client.call(ReadIntervals(last_s=period.length_s, until=period.until), AllocationIntervals)
    now = time.time()
    cards = timeline.rows_by_card(found, now)
    return render_template(
        "timeline.html",
        period=period,
        found=found,
        now=now,
        cards=sorted(cards.items()),
        people=timeline.people(cards.values()),
        ticks=list(timeline.ticks(found.since, found.until)),
        moves=period.moves(now, max([now, *(each.ends_at for each in found.bookings)])),
        spans=timeline.SPANS,
        steps=STEPS,
    )


def _jobs(source: Source, listing: Listing) -> tuple[str, int]:
    page = partial(render_template, "jobs.html", listing=listing, states=STATES, now=time.time())
    try:
        search, named = listing.search, None
        with connect(source.home) as client:
            found = client.call(search, Found)
            with suppress(Refused):
                if listing.named_id:
                    named = client.call(Show(id=listing.named_id, brief=True, public=True), Shown).subject
    except Refused as error:
        return page(problem=str(error)), 400
    return page(found=found, named=named), 200


def _people(source: Source, span: str) -> str:
    with connect(source.home) as client:
        report = client.call(ReadReport(last_s=PERIODS[span]), Report)
    most = max(
        (max(line.reserved_gpu_hours + line.outside_gpu_hours, line.used_gpu_hours) for line in report.people),
        default=0,
    )
    return render_template("people.html", span=span, spans=PERIODS, report=report, most=most or 1)


def _job(source: Source, any_id: int) -> str:
    detail = source.detail(any_id)
    return render_template("job.html", detail=detail, pairs=detail.samples and charts(detail.samples, CURVE_COLUMNS))


def _metrics(source: Source) -> bytes:
    live_view, totals = source.live_view(), None
    if live_view.connected:
        with suppress(GpuqError), connect(source.home) as client:
            totals = client.call(ReadTotals(), Totals)
    return generate_latest(QueueCollector(live_view.status, totals))


def _prepare_templates(app: Flask, home: Home) -> None:
    templates = app.jinja_env
    templates.trim_blocks = templates.lstrip_blocks = True
    # Control and direction characters are spelt out, as in a terminal. A macro's Markup is left alone.
    templates.finalize = lambda value: text.printable(value) if type(value) is str else value
    templates.filters |= {"colour": _palette(), "percent": lambda share: f"{100 * share:.2f}%", "points": _points}
    templates.filters |= {"prose": partial(_prose, home=home), "id_links": _id_links}
    templates.globals |= {
        "host": socket.gethostname(),
        "gap_spans": gap_spans,
        "list_address": list_address,
        "memory_map": memory_map,
        "units": units,
        "wording": wording,
    }
    for name in templates.list_templates():
        templates.get_template(name)  # so that the first viewer does not wait for it to compile


def _palette() -> Callable[[str], str]:
    """Gives users colours in the order they are first seen. A hash would too often give two users the same."""
    seen: dict[str, int] = {}
    return lambda user: f"c{seen.setdefault(user, len(seen)) % COLOURS}"


def _prose(sentence: str, home: Home) -> Markup:
    """Turns the backticks around commands in a message into <code>, and the ids of jobs into links."""
    # A reason to wait can be a fault of the daemon's disk or store, which names its folder.
    sentence = text.printable(sentence.replace(str(home.folder), "gpuq's folder"))
    pieces = re.split("`([^`]+)`", sentence)
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if place % 2 else _id_links(piece, MENTIONED_ID)
        for place, piece in enumerate(pieces)
    )


def _id_links(sentence: str, pattern: str = LISTED_ID) -> Markup:
    link = Markup('<a href="/jobs/{}">{}</a>')
    pieces = re.split(pattern, sentence)
    return Markup().join(
        link.format(piece.split()[-1], piece) if place % 2 else piece for place, piece in enumerate(pieces)
    )


def _points(values: Values, top: float) -> str:
    return " ".join(f"{1000 * x:.0f},{100 * y:.0f}" for x, y in outline(values, top or 1))
