"""What a label is about, named by trace ids so that the name holds wherever a trace ends up.

A session is `<its first trace>/<how many traces it has>`, a turn is its last trace, and a step is
`<trace>/<span>.<its place among the steps of that span>`. A session or turn that grows thus becomes another subject.
An item that has no spans is `item:` and a text of the user's.
"""

from __future__ import annotations

from typing import Any

import polars as pl

from spanvet.errors import SpanvetError
from spanvet.labels.records import FEEDBACK
from spanvet.store import by_session
from spanvet.store.table import Table

col = pl.col
LEVELS = ("session", "trace", "step")
STORED = ["level", "subject", "trace_id", "span_id", "service", "session_id", "trace_key"]
_OF_SESSION = ["session_key", "service", "session_id", "start_ns", "fingerprint", "run_id"]
_COLUMNS = [*_OF_SESSION, "level", "subject", "trace_id", "trace_key", "span_id", "turn", "step", "weight"]
_READ = [*(name for name in _COLUMNS if name not in ("level", "subject")), "item", "hidden", "continued"]


def at_level(items: pl.LazyFrame, level: str) -> pl.LazyFrame:
    """The subjects in the items of whole sessions. `start_ns` is the session's, and `weight` the upstream sampler's."""
    items = items.select(_READ).filter(~col("hidden"))
    sessions = items.filter(col("item") == "session")
    traces = items.filter(col("item") == "trace")
    if level == "session":
        first = traces.group_by("session_key").agg(col("trace_id", "trace_key").first(), traces=pl.len())
        found = sessions.drop("trace_id", "trace_key").join(first, on="session_key", maintain_order="left")
        subject = pl.format("{}/{}", "trace_id", "traces")
    else:
        if level == "trace":
            found, subject = traces.filter(~col("continued")), col("trace_id")
        else:
            found = items.filter(col("item") == "step").drop("weight")
            found = found.join(traces.select("trace_key", "weight"), on="trace_key", maintain_order="left")
            place = col("step").rank("ordinal").over("trace_key", "span_id")
            subject = pl.format("{}/{}.{}", "trace_id", "span_id", place)
        found = found.drop(_OF_SESSION[1:]).join(sessions.select(_OF_SESSION), on="session_key", maintain_order="left")
    span_id = pl.when(pl.lit(level == "step")).then("span_id")
    return found.with_columns(level=pl.lit(level), subject=subject, span_id=span_id).select(_COLUMNS)


def of_sessions(table: Table, keys: pl.Series) -> pl.LazyFrame:
    items = by_session.scan(table, by_session.holding(table, "session_key", keys))
    return items.filter(col("session_key").is_in(keys.implode()))


def located(table: Table, stored: pl.DataFrame) -> pl.DataFrame:
    """For each distinct subject in rows with the `STORED` columns, named `was`: the subject that it has become.

    One whose spans are not in the store has no row.
    """
    wanted = stored.select("level", "trace_key", was="subject").drop_nulls().unique()
    files = by_session.scan(table, by_session.holding(table, "trace_key", wanted["trace_key"]))
    traces = files.filter(col("item") == "trace", col("trace_key").is_in(wanted["trace_key"].implode()))
    homes = wanted.join(traces.select("trace_key", "session_key", "turn").collect(), on="trace_key")
    items = files.filter(col("session_key").is_in(homes["session_key"].implode())).select(_READ).collect().lazy()
    keys = {"session": ["session_key"], "trace": ["session_key", "turn"], "step": ["subject"]}
    found = (
        homes.lazy()
        .filter(level=level)
        .with_columns(subject="was")
        .select("was", *key)
        .join(at_level(items, level), on=key)
        .select("was", *_COLUMNS)
        for level, key in keys.items()
    )
    return pl.concat(found).collect()


def is_named(ids: list[str]) -> pl.Expr:
    """On items, by the ids of sessions or traces."""
    return col("session_id").is_in(ids) | col("trace_id").is_in([wanted.lower() for wanted in ids])


class Finder:
    """Looks up subjects by the ids that people know. It reads the store once for all `ids`."""

    def __init__(self, table: Table, ids: list[str]) -> None:
        traces = by_session.scan(table, table.files).filter(col("item") == "trace", ~col("hidden"))
        named = (
            traces.filter(is_named(ids)).select("session_key", "service", "session_id", "trace_id", "turn").collect()
        )
        self._by_session = named.unique("session_key").rows_by_key("session_id", named=True)
        self._by_trace = named.rows_by_key("trace_id", named=True)
        self._items = of_sessions(table, named["session_key"]).select(_READ).collect()
        self._subjects: dict[str, dict[int, list[dict[str, Any]]]] = {}

    def knows(self, wanted: str) -> bool:
        return wanted in self._by_session or wanted.lower() in self._by_trace

    def find(
        self,
        wanted: str,
        service: str | None = None,
        level: str | None = None,
        *,
        turn: int | None = None,
        step: int | None = None,
        span_id: str | None = None,
        subject: str | None = None,
    ) -> dict[str, Any]:
        """Without a `level`, a session's id means the session and a trace's id its turn."""
        by_session_id = self._by_session.get(wanted)
        homes = [h for h in by_session_id or self._by_trace.get(wanted.lower(), []) if service in (None, h["service"])]
        if not homes:
            raise SpanvetError(f"No session or trace{f' of {service}' if service else ''} has the id {wanted!r}.")
        if len(homes) > 1:
            services = ", ".join(sorted(home["service"] for home in homes))
            raise SpanvetError(f"Several services have a session {wanted!r}: {services}. Name the service.")
        turn = turn if by_session_id else homes[0]["turn"]
        level = level or ("step" if step or span_id else "trace" if turn else "session")
        if level not in self._subjects:
            subjects = at_level(self._items.lazy(), level).collect()
            self._subjects[level] = subjects.rows_by_key("session_key", named=True, include_key=True)
        given = {"turn": turn, "step": step, "span_id": span_id and span_id.lower(), "subject": subject or None}
        used = list(given)[: (0, 1, 4)[LEVELS.index(level)]]
        found = [
            row
            for row in self._subjects[level].get(homes[0]["session_key"], [])
            if all(given[name] in (None, row[name]) for name in used)
            and (level != "step" or by_session_id or row["trace_id"] == wanted.lower())
        ]
        noun = "turn" if level == "trace" else level
        if not found:
            raise SpanvetError(f"{wanted!r} has no such {noun}.")
        if len(found) > 1:
            how = "the trace's id or the turn" + " and the step or the span's id" * (level == "step")
            raise SpanvetError(f"The label is about one {noun}, and {wanted!r} has {len(found)} that fit. Give {how}.")
        return found[0]


def followed(table: Table, labels: pl.DataFrame) -> pl.DataFrame:
    """Label records with the session that holds each now, its `start_ns`, and whether the label is `outdated`."""
    # A thumb may come before its spans, so it has only their ids.
    loose = labels.filter(col("trace_key").is_null())["trace_id"].drop_nulls()
    traces = by_session.scan(table, table.files if len(loose) else []).filter(col("item") == "trace")
    keys = traces.filter(col("trace_id").is_in(loose.implode())).select("trace_id", key="trace_key").collect()
    labels = labels.join(keys, on="trace_id", how="left", maintain_order="left")
    labels = labels.with_columns(trace_key=pl.coalesce("trace_key", "key")).drop("key")
    now = located(table, labels).select(
        "start_ns", "session_key", subject="was", now="subject", home="session_id", its_service="service"
    )
    return labels.join(now, on="subject", how="left", maintain_order="left").with_columns(
        session_id=pl.coalesce("home", "session_id"),
        service=pl.coalesce("its_service", "service"),
        outdated=((col("now") != col("subject")) & (col("source") != FEEDBACK)).fill_null(False),
    )
