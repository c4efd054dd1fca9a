"""Works out what `forget` is to remove."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from spanvet.errors import SpanvetError
from spanvet.ingest.redaction import spellings
from spanvet.labels import records
from spanvet.sessions.dialects import DIALECTS
from spanvet.store import Store, by_session
from spanvet.store.table import Table
from spanvet.upkeep import related

col = pl.col
_USER_KEY = (
    r"(?i)(^|\.)(end)?user[._]?id$|^user(\.(email|name|hash))?$"
    r"|^(enduser\.pseudo\.id|mlflow\.trace\.user|gen_ai\.(request\.)?user|llm\.user)$"
)


def may_be_of(service: str | None) -> pl.Expr:
    """A row that names no service may be of any."""
    return (col("service") == service).fill_null(True) if service else pl.lit(True)


@dataclass
class Doomed:
    """It is stored as the state `forgetting` until all of it is gone."""

    names: list[list[str | None]] = field(default_factory=list)  # a service, or None for any, and a session's id
    users: list[str] = field(default_factory=list)
    service: str | None = None  # the only one in which the users are forgotten
    session_keys: list[int] = field(default_factory=list)
    trace_keys: list[int] = field(default_factory=list)
    trace_ids: list[str] = field(default_factory=list)
    record_ids: list[str] = field(default_factory=list)  # of log records that name it, in whichever trace

    @property
    def session_ids(self) -> list[str]:
        return sorted({str(session) for _, session in self.names})

    def is_named(self) -> pl.Expr:
        """On rows with a `session_id` and a `service`, which may be NULL."""
        by_service: dict[str | None, list[str | None]] = {}
        for service, session in self.names:
            by_service.setdefault(service, []).append(session)
        return pl.any_horizontal(
            col("session_id").is_in([]),
            *(col("session_id").is_in(ids) & may_be_of(service) for service, ids in by_service.items()),
        )

    def add(self, traces: pl.DataFrame) -> None:
        """Takes in these traces, and the sessions of all but the echoes among them."""
        own = traces.filter(~col("is_echo") | (col("session_id") == col("trace_id")))
        names = [*map(tuple, self.names), *own.select("service", "session_id").rows()]
        self.names = [list(name) for name in dict.fromkeys(names)]
        self.session_keys = sorted({*self.session_keys, *own["session_key"]})
        self.trace_keys = sorted({*self.trace_keys, *traces["trace_key"]})
        self.trace_ids = sorted({*self.trace_ids, *traces["trace_id"]})

    def widen(self, items: Table) -> None:
        """To all that its sessions hold by now."""
        self.add(related.traces_with(items, pl.Series("trace_key", self.trace_keys, pl.Int64)))
        whole = related.traces_with(items, pl.Series("session_key", self.session_keys, pl.Int64))
        self.add(related.with_echoes(items, whole))


def add_sessions(store: Store, items: Table, doomed: Doomed, ids: Sequence[str], service: str | None) -> list[str]:
    """Each id is a session's or one of its traces'. Returns those of which the store has nothing."""
    spelled = {given: spellings(store, given) for given in ids}
    forms = [form for some in spelled.values() for form in some]
    is_named = col("session_id").is_in(forms) | col("trace_id").is_in([form.lower() for form in forms])
    is_in_service = may_be_of(service)
    traces = related.traces_in(items, items.files, is_named & is_in_service)
    logged = _carrying(store.logs, _is_session_key(store), forms, is_in_service)
    known = {*logged["value"], *traces["session_id"], *traces["trace_id"]}
    for table in (store.labels, store.trials):
        known.update(records.scan(table).filter(is_in_service).select("session_id").unique().collect().to_series())
    for given, some in spelled.items():
        if len(services := set(traces.filter(col("session_id").is_in(some))["service"])) > 1:
            raise SpanvetError(
                f"Several services have a session {given!r}: {', '.join(sorted(services))}. Name one with --service."
            )
    doomed.names += [[service, form] for form in forms]
    doomed.session_keys += traces["session_key"].to_list()
    doomed.add(traces)
    doomed.record_ids += logged["record_id"].to_list()
    # The other records of a trace that has no span here can belong to no other session.
    has_spans = related.traces_with(items, logged["trace_key"])["trace_key"]
    doomed.trace_keys += logged.filter(~col("trace_key").is_in(has_spans.implode()))["trace_key"].to_list()
    return [given for given, some in spelled.items() if known.isdisjoint([*some, given.lower()])]


def add_users(
    store: Store, doomed: Doomed, ids: Sequence[str], attributes: Sequence[str], service: str | None
) -> list[str]:
    """With each session that has a span or a log record of theirs. Returns those of whom the store has nothing."""
    spelled = {given: spellings(store, given) for given in ids}
    forms = [form for some in spelled.values() for form in some]
    is_key = col("key").is_in(attributes) if attributes else col("key").str.contains(_USER_KEY)
    is_in_service = may_be_of(service)
    thumbs = records.scan(store.labels).filter(is_in_service, col("labeller").is_in(forms), source=records.FEEDBACK)
    known = set(thumbs.select("labeller").collect().to_series())
    for table in (store.spans, store.logs):
        found = _carrying(table, is_key, forms, is_in_service)
        doomed.trace_keys += found["trace_key"].to_list()
        known.update(found["value"])
    doomed.users, doomed.service = forms, service
    return [given for given, some in spelled.items() if known.isdisjoint(some)]


def add_logged(store: Store, items: Table, doomed: Doomed) -> None:
    """A sampler may pass log records and drop their spans. Those that name one of these sessions are its too."""
    keys = pl.Series(doomed.trace_keys, dtype=pl.Int64)
    logs = by_session.scan(store.logs, by_session.holding(store.logs.refresh(), "trace_key", keys))
    logs = logs.filter(col("trace_key").is_in(keys.implode())).select("trace_key", "service", "attributes")
    pairs = logs.explode("attributes").unnest("attributes").filter(_is_session_key(store)).collect()
    # In a trace that has spans, it is they that say which session it is.
    has_spans = related.traces_with(items, pairs["trace_key"])["trace_key"]
    names = pairs.filter(~col("trace_key").is_in(has_spans.implode()), col("value") != "").select("service", "value")
    named = [(service, session) for service, session in (*doomed.names, *names.rows()) if service and session]
    for service in {service for service, _ in named}:
        add_sessions(store, items, doomed, sorted({session for its, session in named if its == service}), service)


def _is_session_key(store: Store) -> pl.Expr:
    own = store.read_state("settings").get("settings", {}).get("attributes", {}).get("session", [])
    known = (source for dialect in DIALECTS for source in dialect.facts.get("session", ()))
    return col("key").is_in([*own, *(source for source in known if isinstance(source, str))])


def _carrying(table: Table, is_key: pl.Expr, values: Sequence[str], where: pl.Expr) -> pl.DataFrame:
    """The spans or log records that have one of the values, as their own attribute or their resource's."""
    ids = ["trace_key", "record_id"] if table.kind == "logs" else ["trace_key"]
    is_wanted, found = is_key & col("value").is_in(values), []
    for files in [[file] for file in table.refresh().files] or [[]]:
        rows = by_session.scan(table, files).filter(where).select(*ids, "attributes", "resource").collect()
        own = rows.select(*ids, "attributes").explode("attributes").unnest("attributes")
        found.append(own.filter(is_wanted).select(*ids, "value"))
        # OpenInference and LangChain put the application's own attributes into one object.
        packed = own.filter(col("key") == "metadata").select(*ids, object="value")
        objects = pl.concat([rows.select(*ids, object="resource"), packed])
        spelled = [*values, *(json.dumps(value)[1:-1] for value in values)]
        objects = objects.filter(col("object").str.contains_any(spelled))
        found.append(objects.join(_members(objects["object"]).filter(is_wanted), on="object").select(*ids, "value"))
    return pl.concat(found).unique()


def _members(objects: pl.Series) -> pl.DataFrame:
    rows = []
    for text in objects.unique():
        try:
            rows += [(text, key, str(value)) for key, value in json.loads(text).items()]
        except (ValueError, AttributeError, RecursionError):
            continue
    return pl.DataFrame(rows, dict.fromkeys(["object", "key", "value"], pl.String), orient="row")


def add_replays(store: Store, items: Table, doomed: Doomed) -> None:
    """The trials of cases that `spanvet case` made of these sessions, which said the same to the agent."""
    made = [case for _, _, case, _ in cases_of(store, doomed)]
    if not made:
        return
    keys = pl.Series(doomed.session_keys, dtype=pl.Int64)
    traces = by_session.scan(items, by_session.holding(items, "session_key", keys))
    said = traces.filter(col("item") == "trace", col("session_key").is_in(keys.implode())).select("input").collect()
    opening = col("turns").list.first().struct["input"]
    trials = records.scan(store.trials).filter(col("case_id").is_in(made), opening.is_in(said["input"].implode()))
    if ids := trials.select("session_id").unique().collect().to_series().to_list():
        add_sessions(store, items, doomed, ids, None)


def cases_of(store: Store, doomed: Doomed) -> list[list[str]]:
    """For each case made of these sessions: the service, the session, the case's id and its file, if any."""
    return [made for made in store.read_state("cases").get("made", []) if made[:2] in doomed.names]
