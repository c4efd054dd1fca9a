"""Labelling: the queues, one item after another, and what the labels show so far."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import quote, unquote
from weakref import WeakKeyDictionary

from starlette.responses import Response

from spanvet.checks.engine import Selection
from spanvet.errors import SpanvetError
from spanvet.labelling import Labels
from spanvet.labels import calibration, drawing, modes
from spanvet.labels.correction import WIDTH, Corrector
from spanvet.labels.queue import Item, Queue
from spanvet.labels.records import FEEDBACK, OVERALL
from spanvet.store import Store
from spanvet.web import transcript
from spanvet.web.rendering import session_url, url
from spanvet.web.selection import Filter
from spanvet.web.site import Site
from spanvet.web.visit import NotFound, Page, Visit, whole_number

MAX_SIZE = 2000
_DOUBLE_SECONDS = 5  # the same form again within this time is a key pressed twice
_COOKIE = "spanvet-labeller"
_QUEUES_AT_ONCE, _KEPT_SITTINGS, _MOST_HELD = 20, 64, 100


@dataclass
class _Desk:
    """One store for many requests, since it remembers which file holds which session."""

    store: Store
    lock: threading.RLock = field(default_factory=threading.RLock)
    sittings: dict[tuple[str, str], Queue] = field(default_factory=dict)
    last_order: object = None
    last_order_at: float = 0

    def sitting(self, plan: drawing.Plan, labeller: str) -> Queue:
        key = plan.queue_id, labeller
        self.sittings[key] = self.sittings.pop(key) if key in self.sittings else Queue(self.store, plan, labeller)
        if len(self.sittings) > _KEPT_SITTINGS:
            del self.sittings[next(iter(self.sittings))]
        return self.sittings[key]


_desks: WeakKeyDictionary[Site, dict[str, _Desk]] = WeakKeyDictionary()


@contextmanager
def _desk(visit: Visit, work: str) -> Iterator[_Desk]:
    """Each kind of work has its own, so that no answer waits for the findings."""
    desk = _desks.setdefault(visit.site, {}).setdefault(work, _Desk(Store(visit.site.store)))
    with desk.lock:
        yield desk


def _labels(visit: Visit, labeller: str | None = None) -> Labels:
    """On the sessions and the config that the pages show, so that no request waits for sessions to be rebuilt."""
    named = unquote(visit.request.cookies.get(_COOKIE, "")) if labeller is None else labeller
    return Labels(visit.site.store, config=visit.data.config, labeller=named, as_published=True)


def labeller_of(visit: Visit) -> str:
    return _labels(visit).labeller


@contextmanager
def _sitting(visit: Visit) -> Iterator[Queue]:
    """A form names its labeller, so that an answer that is sent late is still theirs."""
    name = visit.query.get("queue", "")
    if (plan := drawing.plans(visit.store).get(name)) is None:
        raise NotFound(f"There is no queue {name!r}.")
    with _desk(visit, "queues") as desk:
        yield desk.sitting(plan, _labels(visit, visit.form.get("labeller")).labeller)


def queues(visit: Visit, problem: str | None = None) -> Response:
    plans, labeller = list(drawing.plans(visit.store).values())[::-1], labeller_of(visit)
    shown, paging = visit.paging(len(plans), _QUEUES_AT_ONCE)
    checks = list(dict.fromkeys([OVERALL, *(check.name for check in visit.data.checks), *(p.check for p in plans)]))
    return visit.render(
        "label_queues.html",
        400 if problem else 200,
        rows=plans[shown],
        checks=checks,
        chosen=visit.form.get("check") or visit.query.get("check") or (plans[0].check if plans else OVERALL),
        labeller=labeller,
        problem=problem,
        most=MAX_SIZE,
        **paging,
    )


def progress(visit: Visit) -> Response:
    with _sitting(visit) as sitting:
        return visit.render("label_progress.html", progress=sitting.progress())


def start(visit: Visit) -> Response:
    form = visit.form
    try:
        if (size := whole_number("size", form.get("size", ""))) > MAX_SIZE:
            raise SpanvetError(f"A queue that starts here has 1 to {MAX_SIZE:,} items.")
        queue = _labels(visit).new_queue(
            form.get("check", OVERALL),
            form.get("kind", "random"),
            size,
            service=form.get("service") or None,
            since=form.get("since") or None,
            labellers=whole_number("labellers", form.get("labellers", "1")),
        )
    except SpanvetError as error:
        return queues(visit, str(error))
    return visit.redirect(url("/label/queue", queue=queue.name))


def rename(visit: Visit) -> Response:
    response = visit.redirect("/label")
    name = _labels(visit, visit.form.get("labeller", "")).labeller
    response.set_cookie(_COOKIE, quote(name), max_age=365 * 86400, httponly=True)
    return response


def _shown(visit: Visit, sitting: Queue, item: Item | None) -> dict[str, Any]:
    """No check's verdict is drawn until this person has said pass or fail in a queue."""
    if item is None:
        return {"item": None}
    is_answered = item.own is not None and item.own.source == "queue" and item.own.verdict in ("pass", "fail")
    session, scores = item.session, []
    if is_answered:
        scores = transcript.scores_of(visit.data, transcript.load(visit.data, session.session_id, session.service))
    if item.turn is not None:
        session = replace(session, traces=[trace for trace in session.traces if trace.turn <= item.turn])
    whole = transcript.transcript(session, scores, f"item-{item.position}-")
    earlier = [turn for turn in whole.turns if item.turn is not None and turn.trace.turn < item.turn]
    return {
        "item": item,
        "is_answered": is_answered,
        "earlier": replace(whole, turns=earlier),
        "judged": replace(whole, turns=whole.turns[len(earlier) :]),
        "step": next((s for s in session.steps if (s.trace_id, s.step) == (item.trace_id, item.step)), None),
        "draft": sitting.recorded(undone) if (undone := visit.query.get("undone")) else item.own,
    }


def _standing(sitting: Queue) -> dict[str, Any]:
    return {"queue": sitting, "progress": sitting.progress(), "last": sitting.last_answer()}


def queue(visit: Visit) -> Response:
    with _sitting(visit) as sitting:
        if "item" not in visit.query and (position := sitting.first_open()):
            return visit.redirect(url("/label/queue", queue=sitting.name, item=position))
        item = sitting.item(visit.number("item", 1)) if "item" in visit.query else None
        values = _standing(sitting) | _shown(visit, sitting, item)
        skipped = sitting.skipped()
    criteria = _labels(visit).question(sitting.plan.check)
    return visit.render("label_queue.html", criteria=criteria, skipped=skipped, **values)


def ahead(visit: Visit) -> Response:
    held = [whole_number("held", text) for text in visit.form.getlist("held")[-_MOST_HELD:]]
    with _sitting(visit) as sitting:
        values = _shown(visit, sitting, sitting.next(held))
    return visit.render("label_item.html", queue=sitting, **values)


def answer(visit: Visit) -> Response:
    form = visit.form
    with _sitting(visit) as sitting:
        said = form.get("verdict", ""), form.get("note", "").replace("\r\n", "\n"), form.getlist("modes")
        sitting.answer(whole_number("position", form.get("position", "")), *said, subject=form.get("subject", ""))
        if "part" in form:
            return visit.render("label_standing.html", **_standing(sitting))
    return visit.redirect(url("/label/queue", queue=sitting.name))


def undo(visit: Visit) -> Response:
    with _sitting(visit) as sitting:
        if (label := sitting.recorded(visit.form.get("label", ""))) is None:
            raise NotFound("You have no such answer in this queue.")
        sitting.withdraw(label)
    return visit.redirect(url("/label/queue", queue=sitting.name, item=label.position, undone=label.label_id))


def findings(visit: Visit) -> Response:
    """It asks no judge: `spanvet calibrate` does. The agreement is slow to work out, and comes only with `whole`."""
    data, name, is_whole = visit.data, visit.query.get("check") or OVERALL, "whole" in visit.query
    has_agreement = name != OVERALL and (data.labels["check_name"] == name).any()

    def work_out(store: Store) -> dict[str, Any]:
        version = next((check.version for check in data.checks if check.name == name), None)
        items, found = store.items().refresh(), None
        if has_agreement and is_whole:
            among = Selection(other_than=data.left_out, outlived=data.outlived)
            request = calibration.Request(name, version, (), None, WIDTH, among)
            found = calibration.calibrate(store, items, request)
        return {"analysis": modes.analyse(store, items, name), "calibration": found}

    state = visit.store.judged.changed_at(), repr(visit.store.read_state("modes"))
    with _desk(visit, "agreement" if is_whole else "modes") as desk:
        values = data.remember(("findings", name, is_whole, state), lambda: work_out(desk.store))
    checks = sorted({name, *data.labels.filter(data.labels["source"] != FEEDBACK)["check_name"]})
    values = values | {"is_waiting": has_agreement and not is_whole}
    return visit.render("label_findings.html", check=name, checks=checks, enough=modes.SATURATED_AFTER, **values)


def corrected(visit: Visit) -> Response:
    """The rate that `eval` would correct, for the overview's period and service."""
    data, wanted = visit.data, Filter.of(visit.query)
    if (check := next((check for check in data.checks if check.name == wanted.get("check")), None)) is None:
        raise NotFound(f"There is no check {wanted.get('check')!r}.")
    among = Selection(*wanted.window, service=wanted.get("service"), other_than=data.left_out, outlived=data.outlived)
    with _desk(visit, "agreement") as desk:
        found = data.remember(
            ("corrected", check, among, visit.store.judged.changed_at()),
            lambda: Corrector(desk.store, desk.store.items().refresh(), check.name, check.version).of_sessions(among),
        )
    return visit.render("label_corrected.html", check=check.name, corrected=found)


def label_session(visit: Visit) -> Response:
    form, labels = visit.form, _labels(visit)
    session = transcript.load(visit.data, visit.query.get("id", ""), visit.query.get("service")).session
    order = labels.labeller, session.service, session.session_id, form.multi_items()
    with _desk(visit, "sessions") as desk:
        if desk.last_order != order or time.monotonic() > desk.last_order_at + _DOUBLE_SECONDS:
            labels.add(
                session.session_id,
                form.get("verdict") or None,
                check=form.get("check", OVERALL),
                note=form.get("note", "").replace("\r\n", "\n").strip() or None,
                modes=form.get("modes", "").strip() or None,
                service=session.service,
            )
            desk.last_order, desk.last_order_at = order, time.monotonic()
    return visit.redirect(session_url(session.session_id, session.service, **{"in": visit.query.get("in")}))


def undo_on_session(visit: Visit) -> Response:
    labels, label_id = _labels(visit), visit.form.get("label", "")
    if visit.data.labels.filter(label_id=label_id, labeller=labels.labeller).is_empty():
        raise NotFound("You have no such label, or it is withdrawn already.")
    with _desk(visit, "sessions") as desk:
        labels.undo(label_id)
        desk.last_order = None
    query = visit.query
    return visit.redirect(session_url(query.get("id", ""), query.get("service"), **{"in": query.get("in")}))


PAGES = [
    Page("/label", queues, menu="Labelling", key="l"),
    Page("/label", start, "POST"),
    Page("/label/progress", progress),
    Page("/label/name", rename, "POST"),
    Page("/label/queue", queue),
    Page("/label/ahead", ahead, "POST"),
    Page("/label/answer", answer, "POST"),
    Page("/label/undo", undo, "POST"),
    Page("/label/findings", findings),
    Page("/label/corrected", corrected),
    Page("/label/session", label_session, "POST"),
    Page("/label/session/undo", undo_on_session, "POST"),
]
