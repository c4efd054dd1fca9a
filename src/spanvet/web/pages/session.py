"""One session: its conversation, its spans, and the case that it makes."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl
from starlette.datastructures import QueryParams
from starlette.responses import Response

from spanvet import api
from spanvet.errors import SpanvetError
from spanvet.labels import subjects
from spanvet.labels.records import FEEDBACK
from spanvet.runs import replay
from spanvet.sessions.objects import Session
from spanvet.web import transcript
from spanvet.web.pages.labelling import labeller_of
from spanvet.web.pages.sessions import PAGE_ROWS
from spanvet.web.rendering import session_url
from spanvet.web.selection import Filter
from spanvet.web.transcript import Stored
from spanvet.web.visit import NotFound, Page, Visit

col = pl.col
_OF_BAR = ["trace_id", "span_id", "parent_span_id", "name", "start_ns", "end_ns", "status"]
_OF_SPAN = [*_OF_BAR, "kind", "status_message", "attributes", "events", "links", "resource", "scope_name"]
_DEEPEST_INDENT = 12
_ADDING = threading.Lock()  # two cases added at once would lose one


@dataclass
class Bar:
    span_id: str
    name: str
    kind: str
    indent: int
    left: float  # in percent of the trace
    width: float
    duration_ms: float | None
    failed: bool


@dataclass
class Place:
    number: int | None
    total: int
    back: str
    previous: str | None
    next: str | None


def _stored(visit: Visit) -> Stored:
    return transcript.load(visit.data, visit.query.get("id", ""), visit.query.get("service"))


def show(visit: Visit) -> Response:
    found = transcript.matching(visit.data, visit.query.get("id", ""), visit.query.get("service"))
    if len(found) > 1:
        return visit.render("session_choice.html", sessions=found.rows(named=True))
    stored, view = _stored(visit), visit.query.get("view")
    scores = transcript.scores_of(visit.data, stored)
    values: dict[str, Any] = {}
    if view == "spans":
        values["traces"] = list(_waterfall(visit, stored))
    elif view == "case":
        values = _case(visit, stored)
    return visit.render(
        "session.html",
        view=view if values else "conversation",
        row=stored.row,
        place=_place(visit, stored),
        session=stored.session,
        transcript=transcript.transcript(stored.session, scores),
        labels=_labels(visit, stored),
        labeller=labeller_of(visit),
        **values,
    )


def _labels(visit: Visit, stored: Stored) -> list[dict[str, Any]]:
    own = visit.data.labels.filter(col("session_key") == stored.row["session_key"])
    levels = set(own["level"]) & set(subjects.LEVELS)
    now = [name for level in levels for name in subjects.at_level(stored.items.lazy(), level).collect()["subject"]]
    return own.with_columns(outdated=~col("subject").is_in(now) & (col("source") != FEEDBACK)).rows(named=True)


def _place(visit: Visit, stored: Stored) -> Place | None:
    """`in` is the query of the list that the session was opened from."""
    if (listing := visit.query.get("in")) is None:
        return None
    query, sessions = QueryParams(listing), visit.data.sessions
    wanted = Filter.of(query)
    found = wanted.in_order(visit.data, query.get("sort") or "newest")
    if (index := found["session_key"].index_of(stored.row["session_key"])) is None:
        # It has left the list, as when it was the next without a label. The list goes on where it would be.
        others = wanted.but(label=None, mode=None).in_order(visit.data, query.get("sort") or "newest")
        earlier = others.head(others["session_key"].index_of(stored.row["session_key"]) or 0)
        before = after = found["session_key"].is_in(earlier["session_key"].implode()).sum()
    else:
        before, after = index, index + 1

    def neighbour(at: int) -> str | None:
        if not 0 <= at < len(found):
            return None
        row = sessions.row(found["place"][at], named=True)
        return session_url(row["session_id"], row["service"], **{"in": listing})

    back = wanted.url(sort=query.get("sort"), page=int(before) // PAGE_ROWS + 1)
    number = None if index is None else index + 1
    return Place(number, len(found), back, neighbour(int(before) - 1), neighbour(int(after)))


def _waterfall(visit: Visit, stored: Stored) -> Iterator[tuple[str, list[Bar]]]:
    """Each trace's spans, a parent before its children. Those that no step stands for are there too."""
    kinds = {(step.trace_id, step.span_id): step.kind for step in reversed(stored.session.steps)}
    traces: dict[str, list[dict[str, Any]]] = {}
    for span in visit.site.spans_of(stored.trace_keys, _OF_BAR).sort_by("start_ns").to_pylist():
        traces.setdefault(span["trace_id"], []).append(span)
    for trace_id, spans in traces.items():
        start = spans[0]["start_ns"]
        length = max(max(span["start_ns"], span["end_ns"]) for span in spans) - start or 1
        bars = []
        for span, depth in _in_tree_order(spans):
            took = span["end_ns"] - span["start_ns"]
            left = min(99.6, 100 * (span["start_ns"] - start) / length)
            bars.append(
                Bar(
                    span_id=span["span_id"],
                    name=span["name"],
                    kind=kinds.get((trace_id, span["span_id"]), "other"),
                    indent=min(depth, _DEEPEST_INDENT),
                    left=round(left, 2),
                    width=round(max(0.4, 100 * took / length), 2),
                    duration_ms=took / 1e6 if took >= 0 else None,
                    failed=span["status"] == "error",
                )
            )
        yield trace_id, bars


def _in_tree_order(spans: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], int]]:
    left = {span["span_id"]: span for span in spans}
    children: dict[str, list[dict[str, Any]]] = {}
    for span in spans:
        children.setdefault(span["parent_span_id"], []).append(span)
    roots = [span for span in spans if span["parent_span_id"] not in left]
    waiting = [(span, 0) for span in reversed(roots + spans)]  # spans in a circle of parents have no root
    while waiting:
        span, depth = waiting.pop()
        if left.pop(span["span_id"], None):
            yield span, depth
            waiting += [(child, depth + 1) for child in reversed(children.get(span["span_id"], []))]


def raw_span(visit: Visit) -> Response:
    stored, wanted = _stored(visit), [visit.query.get("trace", ""), visit.query.get("span", "")]
    keys = visit.site.spans_of(stored.trace_keys, ["trace_id", "trace_key"]).to_pydict()
    key = dict(zip(keys["trace_id"], keys["trace_key"], strict=True)).get(wanted[0], 0)
    spans = pl.DataFrame(visit.site.spans_of([key], _OF_SPAN))
    found = spans.filter(col("trace_id") == wanted[0], col("span_id") == wanted[1]).rows(named=True)
    if not found:
        raise NotFound("The session has no such span.")
    return visit.render("span.html", span=found[0], resource=json.loads(found[0]["resource"]), session=stored.session)


def _case_id(visit: Visit, session: Session) -> str:
    """Two services may use one id, and a dataset may not."""
    is_shared = len(transcript.matching(visit.data, session.session_id, None)) > 1
    return f"{session.service}/{session.session_id}" if is_shared else session.session_id


def _case(visit: Visit, stored: Stored) -> dict[str, Any]:
    try:
        case, notes = replay.case_of(stored.session, _case_id(visit, stored.session))
    except SpanvetError as error:
        return {"case": None, "notes": [str(error)]}
    return {"case": replay.as_yaml([case]), "notes": notes}


def make_case(visit: Visit) -> Response:
    session = _stored(visit).session
    try:
        with _ADDING:
            api.make_case(session, visit.site.store, to=visit.site.cases, case_id=_case_id(visit, session))
    except OSError as error:
        raise SpanvetError(f"Cannot write {visit.site.cases}: {error.strerror}.") from error
    except SpanvetError as error:  # its advice is for the command line
        raise SpanvetError(str(error).partition(" Give this one another")[0]) from error
    listing = {"in": visit.query.get("in")}
    return visit.redirect(session_url(session.session_id, session.service, **listing, view="case", added=1))


PAGES = [Page("/session", show), Page("/session/span", raw_span), Page("/session/case", make_case, "POST")]
