"""Sessions as Python objects, for custom checks and for showing one. All else works on columns."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any

import polars as pl

from spanvet.errors import SpanvetError
from spanvet.store import by_session
from spanvet.store.table import Table
from spanvet.times import from_ns

col = pl.col


@dataclass(slots=True)
class Message:
    role: str
    content: str


@dataclass(slots=True)
class Step:
    """A row of the `steps` view, with what `tool_calls` or `model_calls` adds. None means that the spans don't say."""

    trace_id: str
    span_id: str
    step: int
    parent_step: int | None
    kind: str
    name: str
    agent: str | None
    input: str | None
    output: str | None
    start_time: datetime
    duration_ms: float | None
    failed: bool | None
    error: str | None
    position: int | None
    parallel: bool | None
    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None

    @property
    def arguments(self) -> Any:
        """A tool call's arguments, parsed."""
        return json.loads(self.input) if self.kind == "tool" and self.input is not None else None

    @property
    def result(self) -> str | None:
        return self.output if self.kind == "tool" else None


@dataclass(slots=True)
class _Whole:
    service: str
    session_id: str
    start_time: datetime
    duration_ms: float | None
    complete: bool
    tools_known: bool
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    attributes: dict[str, Any]
    steps: list[Step] = field(default_factory=list, kw_only=True)
    messages: list[Message] = field(default_factory=list, kw_only=True)

    @property
    def tool_calls(self) -> list[Step]:
        return [step for step in self.steps if step.kind == "tool"]

    @property
    def model_calls(self) -> list[Step]:
        return [step for step in self.steps if step.kind == "model"]


@dataclass(slots=True)
class Trace(_Whole):
    """One turn: the user's text, the final reply, and the steps between."""

    trace_id: str
    turn: int
    input: str | None
    output: str | None


@dataclass(slots=True)
class Session(_Whole):
    traces: list[Trace] = field(default_factory=list, kw_only=True)


def duration_ms() -> pl.Expr:
    """Unknown for a tool call that has no span, a session cut by sampling, or an end before the start."""
    is_timed = col("has_span").fill_null(True) & (col("end_ns") >= col("start_ns"))
    is_timed &= (col("item") != "session") | col("turns").is_not_null()
    return pl.when(is_timed).then((col("end_ns") - col("start_ns")) / 1e6).alias("duration_ms")


_NAMES = {cls: [f.name for f in fields(cls) if not f.kw_only] for cls in (Session, Trace, Step)}


def _build(cls: type[Any], row: dict[str, Any]) -> Any:
    row["start_time"] = from_ns(row["start_ns"])
    if cls is not Step:
        row["attributes"] = json.loads(row["resource"]) | json.loads(row["attributes"])
    return cls(*(row[name] for name in _NAMES[cls]))


def sessions_of(items: pl.DataFrame) -> Iterator[Session]:
    """Builds each session from its items, which are in their stored order."""
    session = None
    for row in items.filter(~col("hidden")).with_columns(duration_ms()).iter_rows(named=True):
        if row["item"] == "session":
            if session:
                yield session
            session = _build(Session, row)
            continue
        assert session is not None
        if row["item"] == "trace":
            session.traces.append(_build(Trace, row))
        wholes = (session, session.traces[-1])
        if row["item"] == "step":
            step = _build(Step, row)
            for whole in wholes:
                whole.steps.append(step)
        if row["message"] is not None:
            message = Message(row["role"], row["input" if row["role"] in ("system", "user") else "output"])
            for whole in wholes:
                whole.messages.append(message)
    if session:
        yield session


def find(table: Table, wanted: str, service: str | None = None) -> Session:
    """The session with this id, or the one that has a trace with this id."""
    traces = by_session.scan(table, table.files).filter(col("item") == "trace")
    traces = traces.filter((col("session_id") == wanted) | (col("trace_id") == wanted.lower()))
    traces = traces.filter(col("service") == service) if service else traces
    found = traces.select("session_key", "service").unique().collect()
    if found.is_empty():
        whose = f" of {service}" if service else ""
        raise SpanvetError(
            f"No session or trace{whose} has the id {wanted!r}. `spanvet sql 'FROM sessions'` lists them."
        )
    if len(found) > 1:
        raise SpanvetError(
            f"Several services have a session {wanted!r}: {', '.join(sorted(found['service']))}. "
            "Name one with --service."
        )
    items = by_session.scan(table, by_session.holding(table, "session_key", found["session_key"]))
    shown = next(sessions_of(items.filter(col("session_key") == found["session_key"][0]).collect()), None)
    if shown is None:
        raise SpanvetError(f"The trace {wanted} only repeats a model call that another trace has.")
    return shown
