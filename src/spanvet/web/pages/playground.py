"""The playground. An address fills in a form, and only the form can run it."""

from __future__ import annotations

import hashlib
import json
import re
from functools import partial
from typing import Any, get_args

from starlette.datastructures import QueryParams
from starlette.responses import Response

from spanvet.errors import SpanvetError
from spanvet.models import ChatModel
from spanvet.playground import calls, trying
from spanvet.spending import Bill
from spanvet.web import confined, drafts, transcript
from spanvet.web.playing import Order
from spanvet.web.visit import Page, Visit

_FIRST_CHECK = "- name: no-tool-errors\n  type: budget\n  max_tool_errors: 0\n"
_RUBRIC = (
    "- name: confirms-first\n  type: judge\n  criteria:\n    - The agent asks before it changes or refunds anything.\n"
)
_VERDICTS_SHOWN, _SESSIONS_OFFERED = 200, 20


def _text(fields: QueryParams, name: str, default: str = "") -> str:
    return fields.get(name, default).replace("\r\n", "\n")


def _terms(visit: Visit) -> str:
    """Names all that a cost depends on, so that an agreement to it holds for nothing else."""
    config = visit.data.config
    fields = [pair for pair in visit.form.multi_items() if pair[0] not in ("agreed", "key")]
    return hashlib.sha256(json.dumps([fields, repr([config.judge, config.user_model])]).encode()).hexdigest()


def _order(visit: Visit) -> Order:
    config, is_agreed = visit.data.config, visit.form.get("agreed") == _terms(visit)
    return Order(visit.site.store, _text(visit.form, "yaml"), config.judge, config.embeddings, is_agreed)


def _render(visit: Visit, template: str, found: object, **values: Any) -> Response:
    """`found` is a mistake, a cost to agree to, an outcome, or None."""
    confined.PROCESSES.get_ready()
    error, bill = (found if isinstance(found, kind) else None for kind in (SpanvetError, Bill))
    lines = [(line, re.match(r"The YAML, line (\d+)", line)) for line in str(error or "").splitlines()]
    return visit.render(
        template,
        400 if error else 200,
        mistakes=[(line, place and place[1]) for line, place in lines],
        bill=bill,
        terms=bill and _terms(visit),
        outcome=None if error or bill else found,
        **values,
    )


def _checks_page(visit: Visit, fields: QueryParams, found: object = None, keys: list[int] | None = None) -> Response:
    configured = drafts.configured(visit.site.config_file)
    if (name := fields.get("check")) and name not in configured:
        found = SpanvetError(f"The config has no check {name!r} that a page can try.")
    start = (
        _RUBRIC if "rubric" in fields else configured.get(name or "") or next(iter(configured.values()), _FIRST_CHECK)
    )
    return _render(
        visit,
        "playground.html",
        found,
        fields=fields,
        yaml=_text(fields, "yaml", start),
        configured=configured,
        keys=keys or [],
        most=trying.MAX_SESSIONS,
        shown=_VERDICTS_SHOWN,
    )


def editor(visit: Visit) -> Response:
    return _checks_page(visit, visit.query)


def _keys(visit: Visit, is_agreed: bool) -> list[int]:
    """Once a cost is agreed, the sessions stay those that it was worked out for."""
    form, among = visit.form, visit.form.get("among", "latest")
    pinned = [int(key) for key in form.getlist("key")[: trying.MAX_SESSIONS] if re.fullmatch(r"-?[0-9]{1,19}", key)]
    if is_agreed and pinned:
        return [key for key in pinned if -(2**63) <= key < 2**63]
    if among not in get_args(trying.Among):
        raise SpanvetError(f"Choose the sessions from: {', '.join(get_args(trying.Among))}.")
    count = int(text) if re.fullmatch("[0-9]{1,9}", text := form.get("count", "50").strip()) else 0
    ids = [part.strip() for part in re.split(r"[,\n]", form.get("ids", "")) if part.strip()]
    return trying.choose(visit.store, among, count, service=form.get("service") or None, ids=ids)  # type: ignore[arg-type]


def try_checks(visit: Visit) -> Response:
    order = _order(visit)
    try:
        keys = _keys(visit, order.is_agreed)
        found = confined.run(partial(order.try_on, keys), is_paid=order.is_agreed)
    except SpanvetError as error:
        return _checks_page(visit, visit.form, error)
    return _checks_page(visit, visit.form, found, keys)


def _endpoint(visit: Visit) -> ChatModel | None:
    return visit.data.config.judge or visit.data.config.user_model


def _stored_call(visit: Visit) -> tuple[transcript.Stored, calls.StoredCall]:
    stored = transcript.load(visit.data, visit.query.get("id", ""), visit.query.get("service"))
    return stored, calls.read(
        visit.store, stored.row["session_key"], visit.query.get("trace", ""), visit.number("step", 1)
    )


def _call_page(visit: Visit, stored: transcript.Stored, call: calls.StoredCall, found: object = None) -> Response:
    config, configured = visit.data.config, drafts.configured(visit.site.config_file)
    free = [configured[one.name] for one in config.checks if one.name in configured and not one.runs_alone()]
    return _render(
        visit,
        "playground_call.html",
        found,
        session=stored.session,
        call=call,
        texts=[_text(visit.form, f"message-{place}", message.text) for place, message in enumerate(call.prompt)],
        yaml=_text(visit.form, "yaml", "".join(free[: drafts.MAX_CHECKS])),
        endpoint=_endpoint(visit),
    )


def call_editor(visit: Visit) -> Response:
    if "trace" in visit.query:
        return _call_page(visit, *_stored_call(visit))
    wanted = visit.query.get("id")
    session = transcript.load(visit.data, wanted, visit.query.get("service")).session if wanted else None
    latest = visit.data.sessions.filter(visit.data.sessions["models"].list.len() > 0).head(_SESSIONS_OFFERED)
    return visit.render("playground_calls.html", session=session, latest=latest.rows(named=True))


def run_again(visit: Visit) -> Response:
    (stored, call), order = _stored_call(visit), _order(visit)
    # A browser sends every line break as CR LF, so a text that differs only in those was not edited.
    edits = {
        place: text
        for place, message in enumerate(call.prompt)
        if (text := _text(visit.form, f"message-{place}", message.text)) != re.sub("\r\n?", "\n", message.text)
    }
    try:
        if (model := _endpoint(visit)) is None:
            raise SpanvetError(
                "The prompt goes only to the endpoint of the config's `judge` or `user_model`. It has neither."
            )
        if (name := visit.form.get("model", "").strip()[:200] or model.model) != model.model:
            model = model.model_copy(update={"model": name, "parameters": {}})
        found = confined.run(partial(order.run_again, call, model, edits), is_paid=order.is_agreed)
    except SpanvetError as error:
        return _call_page(visit, stored, call, error)
    return _call_page(visit, stored, call, found)


PAGES = [
    Page("/playground", editor, menu="Playground", key="p"),
    Page("/playground", try_checks, "POST"),
    Page("/playground/call", call_editor),
    Page("/playground/call", run_again, "POST"),
]
