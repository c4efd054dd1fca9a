"""Is the agent all right?"""

from __future__ import annotations

import time
from datetime import datetime

from starlette.responses import Response

from spanvet.monitor.dates import is_well_dated
from spanvet.monitor.metrics import HOUR_NS
from spanvet.times import iso, parse_time
from spanvet.web.figures import figures
from spanvet.web.pages.sessions import kept
from spanvet.web.plots import plot
from spanvet.web.selection import Filter
from spanvet.web.visit import Page, Visit
from spanvet.web.watch import watch

_EVER = "all"


def _fixed(text: str | None) -> str | None:
    """A time ago becomes a whole minute, so that the links lead to the sessions that were counted."""
    try:
        return text and iso(datetime.fromisoformat(text.strip()))
    except ValueError:
        return iso(parse_time(str(text)).replace(second=0, microsecond=0))


def show(visit: Visit) -> Response:
    if response := kept(visit, "/"):
        return response
    data = visit.data
    asked = Filter.of({name: visit.query.get(name, "") for name in ("service", "since", "until")})
    if not (asked.get("since") or asked.get("until")):
        times = asked.sessions(data).filter(is_well_dated(data.sessions["end_ns"]))["start_ns"]
        asked = asked.but(since="30d" if len(times) and times[0] > time.time_ns() - 720 * HOUR_NS else _EVER)
    wanted = asked.but(since=None) if asked.get("since") == _EVER else asked
    wanted = wanted.but(since=_fixed(wanted.get("since")), until=_fixed(wanted.get("until")))
    return visit.render(
        "overview.html",
        asked=asked,
        wanted=wanted,
        figures=data.remember(("figures", *wanted.given.items()), lambda: figures(data, wanted)),
        watch=watch(visit),
        plot=plot,
    )


PAGES = [Page("/", show, menu="Overview", key="o")]
