"""Waits until the spans of a run's trials are in the store, and adds the span that stands around each turn."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from spanvet import marks
from spanvet.ingest.otlp import TRACES
from spanvet.ingest.otlp_json import decode_json
from spanvet.ingest.redaction import redactor
from spanvet.runs.record import Exchange, Run, Trial
from spanvet.sdk._messages import text_message
from spanvet.store import Store, by_session
from spanvet.store.received import add_new

col = pl.col
_CLOCK_SKEW_NS = 3600 * 10**9
_POLL_SECONDS = 0.2
_QUIET_SECONDS = 1  # after spans that form one tree
_BATCH_SECONDS = 6  # after others: OpenTelemetry's exporters send every five seconds


class _Span(NamedTuple):
    span_id: str
    parent_span_id: str | None
    service: str
    resource: str
    is_whole: bool  # it stands for a request or for an agent's run


@dataclass
class Arrived:
    """The spans of one trial, by trace."""

    trial: Trial
    traces: dict[str, list[_Span]] = field(default_factory=dict)

    def _tops(self, trace_id: str) -> list[_Span]:
        spans = self.traces.get(trace_id, [])
        ids = {span.span_id for span in spans}
        return [span for span in spans if span.parent_span_id not in ids]

    @property
    def is_linked(self) -> bool:
        """Whether the agent passes `traceparent` on, and not just the session id."""
        return not self.traces or any(turn.trace_id in self.traces for turn in self.trial.turns)

    @property
    def top(self) -> _Span | None:
        first = [turn.trace_id for turn in self.trial.turns if turn.trace_id in self.traces] or list(self.traces)
        return next((span for trace_id in first for span in self._tops(trace_id)), None)

    def lack(self) -> str | None:
        """Which spans have not come."""
        turns = self.trial.turns
        if not self.traces:
            return "no spans came"
        if self.is_linked and (silent := [n for n, turn in enumerate(turns, 1) if turn.trace_id not in self.traces]):
            return f"no spans of turn {silent[0]} came"
        if len(self.traces) < len(turns):
            return f"the spans of only {len(self.traces)} of {len(turns)} turns came"
        given = {None, *(turn.span_id for turn in turns)}
        if any(span.parent_span_id not in given for trace_id in self.traces for span in self._tops(trace_id)):
            return "some spans came, but not their parents"
        return None

    @property
    def quiet_seconds(self) -> int:
        """Spans are sent as they end, so the one around all others comes last."""
        tops = [(self._tops(trace_id), spans) for trace_id, spans in self.traces.items()]
        is_whole = all(len(top) == 1 and (top[0].is_whole or len(spans) > 1) for top, spans in tops)
        return _QUIET_SECONDS if is_whole and len(tops) == len(self.trial.turns) else _BATCH_SECONDS


def look(store: Store, run: Run, trials: Sequence[Trial], after_batch: int = 0) -> list[Arrived]:
    """What is in the store now. A trace is a trial's if it has a turn's id, or the session id in any attribute."""
    store.drain()
    files = [
        file
        for file in store.spans.refresh().files
        if file.high["batch"] > after_batch and file.high["start_ns"] > run.start_ns - _CLOCK_SKEW_NS
    ]
    spans = by_session.scan(store.spans, files).filter(col("scope_name").ne_missing(marks.TURN_SCOPE))
    arrived = {trial.session_id: Arrived(trial) for trial in trials}
    owners = {turn.trace_id: trial.session_id for trial in trials for turn in trial.turns}
    values = col("attributes").list.eval(pl.element().struct["value"])
    unlinked = spans.filter(~col("trace_id").str.contains(marks.TRACE)).select("trace_id", value=values)
    named = unlinked.explode("value").filter(col("value").is_in(list(arrived))).unique().collect()
    owners |= dict(named.iter_rows())
    is_agent = values.list.eval(pl.element().is_in(["invoke_agent", "invoke_workflow", "AGENT"])).list.any()
    found = spans.filter(col("trace_id").is_in(list(owners))).sort("start_ns")
    found = found.select("trace_id", *_Span._fields[:-1], is_whole=(col("kind") == "server") | is_agent)
    for trace_id, *span in found.collect().iter_rows():
        arrived[owners[trace_id]].traces.setdefault(trace_id, []).append(_Span(*span))
    return list(arrived.values())


def wait(store: Store, run: Run, trials: Sequence[Trial], seconds: float, after_batch: int) -> list[Arrived]:
    """Until each trial's spans are in and no more are coming, or `seconds` have passed without a new one."""
    counts, version = Counter[str](), None
    changed = dict.fromkeys((trial.session_id for trial in trials), time.monotonic())
    while True:
        store.drain()
        if version != (version := store.spans.refresh().version):
            arrived = look(store, run, trials, after_batch)
            for one in arrived:
                if (count := sum(map(len, one.traces.values()))) != counts[one.trial.session_id]:
                    counts[one.trial.session_id], changed[one.trial.session_id] = count, time.monotonic()
            ends = [
                changed[one.trial.session_id] + (seconds if one.lack() else min(seconds, one.quiet_seconds))
                for one in arrived
                if not one.trial.error
            ]
        if time.monotonic() >= max(ends, default=0):
            return arrived
        time.sleep(_POLL_SECONDS)


def add_turn_spans(store: Store, arrived: Sequence[Arrived], *, stand_in: bool) -> None:
    """Each is the parent that the agent was given, and has the message and the answer as the runner saw them.

    A session belongs to the service of its roots, so they take the agent's resource. With `stand_in`, the span of a
    turn that has no other is the agent's own.
    """
    tops = [one.top for one in arrived]
    usual = Counter(top.resource for top in tops if top).most_common(1)
    by_resource: dict[str, list[dict[str, Any]]] = {}
    for one, top in zip(arrived, tops, strict=True):
        resource = top.resource if top else usual[0][0] if usual else "{}"
        for turn in one.trial.turns if one.is_linked else ():
            is_agent = stand_in and turn.trace_id not in one.traces
            by_resource.setdefault(resource, []).append(_turn_span(one.trial, turn, is_agent=is_agent))
    groups = [
        {
            "resource": {"attributes": _attributes(json.loads(resource))},
            "scopeSpans": [{"scope": {"name": marks.TURN_SCOPE}, "spans": spans}],
        }
        for resource, spans in by_resource.items()
    ]
    if groups:
        add_new(store.spans, [redactor(store)("spans", decode_json(TRACES, {"resourceSpans": groups}).rows)])


def _turn_span(trial: Trial, turn: Exchange, *, is_agent: bool) -> dict[str, Any]:
    said = {"input": ("user", turn.input), "output": ("assistant", turn.output)}
    facts = {
        **({"gen_ai.operation.name": "invoke_agent"} if is_agent else {"spanvet.span.kind": "step"}),
        "gen_ai.conversation.id": trial.session_id,
        "spanvet.case.id": trial.case_id,
        **{
            f"gen_ai.{side}.messages": json.dumps([text_message(role, text)])
            for side, (role, text) in said.items()
            if text is not None
        },
    }
    return {
        "traceId": turn.trace_id,
        "spanId": turn.span_id,
        "name": "turn",
        "startTimeUnixNano": turn.start_ns,
        "endTimeUnixNano": turn.end_ns,
        "attributes": _attributes(facts),
        "status": {"code": 2, "message": turn.error} if turn.error else {},
    }


def _attributes(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    kinds = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}
    return [{"key": key, "value": {kinds[type(value)]: value}} for key, value in values.items() if type(value) in kinds]
