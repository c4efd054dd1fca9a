"""Looks through a store for what would blind checks."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from duckdb import DuckDBPyConnection

from spanvet.doctor.stacks import Stack, stack_of
from spanvet.monitor.dates import is_well_dated
from spanvet.store import Store
from spanvet.wording import some


@dataclass(frozen=True)
class Finding:
    code: str
    service: str | None
    count: int
    problem: str
    blinds: str
    fix: str


@dataclass
class Service:
    name: str
    spans: int
    first: datetime
    last: datetime
    sessions: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    stacks: list[str] = field(default_factory=list)


@dataclass
class Diagnosis:
    services: list[Service]
    findings: list[Finding]


@dataclass(frozen=True)
class _Gap:
    """Among the items `of` some kind, those that `lack` something."""

    code: str
    of: str
    lack: str
    problem: str
    blinds: str
    fix: Callable[[Stack], str]


_TRACE, _MODEL, _TOOL = "item = 'trace'", "kind = 'model' AND NOT failed", "kind = 'tool'"
_GAPS = [
    _Gap(
        "no-session-id",
        _TRACE,
        "session_id = trace_id",
        "traces have no session id, so each counts as a session of its own",
        "checks across turns, such as tool_requires and tool_order, which miss what an earlier turn did",
        lambda stack: stack.session,
    ),
    _Gap(
        "incomplete",
        _TRACE,
        "NOT complete",
        "traces lack their root or a parent span",
        "every check: a verdict that the missing spans could overturn is unknown",
        lambda _: (
            "Export the caller's spans to spanvet too, or start a new trace for each turn. "
            "A turn that is still running looks the same until its root arrives."
        ),
    ),
    _Gap(
        "no-content",
        _TRACE,
        "input IS NULL AND output IS NULL AND NOT continued AND NOT failed",
        "turns have neither the user's text nor a reply",
        "rules on text, grounded, reference and similarity",
        lambda stack: stack.content,
    ),
    _Gap(
        "unseen-tool-calls",
        _TRACE,
        "NOT tools_known",
        "turns called tools that no span shows",
        "every check on tool calls",
        lambda stack: f"Put @spanvet.tool on the tools, or record the model's replies. {stack.content}",
    ),
    _Gap(
        "no-tool-content",
        _TOOL,
        "input IS NULL OR (output IS NULL AND has_span AND NOT failed)",
        "tool calls lack their arguments or their result",
        "checks on arguments, grounded and reference",
        lambda stack: stack.content,
    ),
    _Gap(
        "no-tool-spans",
        _TOOL,
        "failed IS NULL",
        "tool calls are known only from the model's messages, which don't say whether they failed",
        "max_tool_errors, ignore_failed, and the `after` of tool_requires",
        lambda _: "Put @spanvet.tool on the tools, or use the stack's own decorator for them.",
    ),
    _Gap(
        "no-tokens",
        _MODEL,
        "(input_tokens IS NULL OR output_tokens IS NULL) AND scope != 'spanvet.chat_log'",
        "model calls have no token counts",
        "budgets on tokens and cost",
        lambda _: (
            'When streaming from OpenAI, pass stream_options={"include_usage": True}. '
            "If the counts are in attributes of your own, map them under `attributes:` in spanvet.yaml."
        ),
    ),
]


def examine(store: Store, database: DuckDBPyConnection) -> Diagnosis:
    """`database` has all views of `store`."""

    def rows(query: str, *parameters: Any) -> list[Any]:
        return database.execute(query, parameters).fetchall()

    arrived = rows(
        "SELECT service, count(*), min(start_time), max(start_time) FROM spans GROUP BY 1 ORDER BY 2 DESC, 1"
    )
    services = {row[0]: Service(*row) for row in arrived}
    counts = "count_if(item = 'session'), count_if(kind = 'model'), count_if(kind = 'tool')"
    for name, *found in rows(f"SELECT service, {counts} FROM stored.items WHERE NOT hidden GROUP BY 1"):
        services[name].sessions, services[name].model_calls, services[name].tool_calls = (int(n or 0) for n in found)
        services[name].stacks = [stack.name for stack in _stacks(rows, name)]
    findings = [
        *_gaps(rows),
        *_losses(rows),
        *_misdated(database),
        *_unpriced(rows),
        *_refusals(store),
        *_damage(store),
    ]
    if services and not any(service.stacks for service in services.values()):
        findings.insert(0, _unrecognised(rows, sum(service.spans for service in services.values())))
    return Diagnosis(list(services.values()), findings)


Rows = Callable[..., list[Any]]


def _stacks(rows: Rows, service: str, where: str = "true") -> list[Stack]:
    """The stacks in the traces that have such an item. That of the outermost steps comes first."""
    scopes = rows(
        f"""SELECT scope FROM stored.items
        WHERE has_span AND trace_key IN (SELECT trace_key FROM stored.items WHERE service = ? AND {where})
        GROUP BY 1 ORDER BY count_if(parent_step IS NULL) DESC, count(*) DESC, scope""",
        service,
    )
    return list(dict.fromkeys(stack_of(scope) for (scope,) in scopes))


def _gaps(rows: Rows) -> Iterator[Finding]:
    counts = ", ".join(f"[count_if(({gap.of}) AND ({gap.lack})), count_if({gap.of})]" for gap in _GAPS)
    for service, *found in rows(f"SELECT service, {counts} FROM stored.items WHERE NOT hidden GROUP BY 1 ORDER BY 1"):
        for gap, (lacking, total) in zip(_GAPS, found, strict=True):
            if lacking:
                own = _stacks(rows, service, f"({gap.of}) AND ({gap.lack})") or [stack_of(None)]
                fixes = dict.fromkeys(gap.fix(stack) for stack in (own[:1] if gap.code == "no-session-id" else own))
                problem = f"{lacking:,} of {total:,} {gap.problem}."
                yield Finding(gap.code, service, lacking, problem, gap.blinds, " ".join(fixes))


def _losses(rows: Rows) -> Iterator[Finding]:
    query = "SELECT service, count(*), sum(dropped_attributes), sum(dropped_events) FROM spans"
    for service, spans, attributes, events in rows(
        f"{query} WHERE dropped_attributes + dropped_events > 0 GROUP BY 1 ORDER BY 1"
    ):
        yield Finding(
            "dropped-attributes",
            service,
            spans,
            f"The sender dropped {attributes:,} attributes and {events:,} events from {spans:,} spans, at its limit.",
            "whatever they held: often the session id, the tokens or a part of the messages",
            "Set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000 and OTEL_SPAN_EVENT_COUNT_LIMIT=10000 where the agent runs.",
        )


def _misdated(database: DuckDBPyConnection) -> Iterator[Finding]:
    query = "SELECT service, session_id, start_ns, end_ns FROM stored.items WHERE item = 'session' AND NOT hidden"
    sessions = database.sql(query).pl()
    wrong = sessions.filter(~is_well_dated(sessions["end_ns"])).sort("service", "session_id")
    for service, ids in wrong.group_by("service", maintain_order=True).agg("session_id").rows():
        yield Finding(
            "wrong-clock",
            service,
            len(ids),
            f"{len(ids):,} sessions are dated before 2000, or far ahead of all others: {some(ids, 3)}.",
            "drift and objectives, which leave them out; budgets on time; --since and --until",
            "Set the sender's clock, and give every span its start and end in nanoseconds.",
        )


def _unpriced(rows: Rows) -> Iterator[Finding]:
    query = (
        "SELECT service, model, count(*) FROM model_calls WHERE cost_usd IS NULL AND input_tokens + output_tokens >= 0"
    )
    for service, model, calls in rows(f"{query} GROUP BY ALL ORDER BY 3 DESC, 1, 2 LIMIT 20"):
        yield Finding(
            "unpriced-model",
            service,
            calls,
            f"{calls:,} calls are to {model}, which has no known price."
            if model
            else f"{calls:,} calls name no model.",
            "budgets on cost; the cost of their sessions is NULL",
            "In spanvet.yaml, in dollars per million tokens: "
            f"prices: {{{json.dumps(model)}: {{input: 1.0, output: 4.0}}}}"
            if model
            else "Record gen_ai.request.model, or map your attribute to `model` under `attributes:` in spanvet.yaml.",
        )


def _refusals(store: Store) -> Iterator[Finding]:
    for reason, count in Counter(store.read_state("refused")).most_common(10):
        fix = "Mend the sender: exporters neither show a refusal nor send the data again."
        yield Finding(
            "refused", None, count, f"{count:,} times: {reason}.", "every check, on the sessions concerned", fix
        )


def _damage(store: Store) -> Iterator[Finding]:
    if names := store.journal.damaged():
        yield Finding(
            "damaged-journal",
            None,
            len(names),
            f"The disk damaged acknowledged requests, which are lost. The journal has set aside {some(names)}.",
            "every check, on the sessions concerned",
            "Check the disk. Send that time's spans again if you can: none is stored twice. "
            f"Then delete those files from {store.path}/journal.",
        )


def _unrecognised(rows: Rows, spans: int) -> Finding:
    keys = "SELECT unnest(json_keys(attributes)) AS key FROM (FROM spans LIMIT 10000)"
    common = ", ".join(
        key for (key,) in rows(f"SELECT key FROM ({keys}) GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 12")
    )
    return Finding(
        "no-agent-spans",
        None,
        spans,
        f"None of the {spans:,} spans is an agent, a model call or a tool call. Their attributes: {common or 'none'}.",
        "every check",
        "Instrument the agent, or map your own attribute names under `attributes:` in spanvet.yaml.",
    )
