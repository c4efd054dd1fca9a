"""Brings the table of items up to date with new spans and log records, a chunk at a time."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast

import duckdb
import polars as pl

from spanvet.sessions import assemble, echoes, facts, traces
from spanvet.sessions.cost import Prices
from spanvet.store import Store, by_session
from spanvet.store.table import DataFile, Table

col = pl.col
_log = logging.getLogger("spanvet.sessions")
# What odd content can raise. A lack of memory or of disk is not among them, since a later try may succeed.
_UNREADABLE = (
    *(pl.exceptions.ComputeError, pl.exceptions.InvalidOperationError, pl.exceptions.PanicException),
    *(duckdb.DataError, duckdb.InvalidInputException, ArithmeticError, ValueError),
)


def _frame(rows: Any) -> pl.DataFrame:
    return cast(pl.DataFrame, pl.from_arrow(rows, rechunk=False))


def _among(column: str, keys: pl.Series) -> pl.Expr:
    return col(column).is_in(keys.implode())


@dataclass(frozen=True)
class Chunk:
    """Some files of spans or of logs. `after` and `reach` give each table's last batch read, before and with them."""

    source: Table
    files: Sequence[DataFile]
    after: int
    reach: Mapping[str, int]


def update(
    store: Store, table: Table, settings: Mapping[str, Any], chunks: Sequence[Chunk], *, threads: int
) -> Iterator[Chunk]:
    """Commits each chunk in turn and yields it. `threads` chunks are in hand at once, and join sessions in order."""

    def read(chunk: Chunk) -> tuple[pl.Series, pl.DataFrame]:
        rows = by_session.scan(chunk.source, chunk.files).select("trace_key", "batch").collect()
        arrived = rows.filter(col("batch") > chunk.after)["trace_key"].unique()
        is_all_new = chunk.source is store.spans and all(file.low["batch"] > chunk.after for file in chunk.files)
        return arrived, _read_traces(store, table, settings, arrived, chunk.reach, chunk.files if is_all_new else [])

    with ThreadPoolExecutor(threads) as pool:
        ahead = deque(pool.submit(read, chunk) for chunk in chunks[:threads])
        for index, chunk in enumerate(chunks):
            _join(store, table, settings, chunk.reach, *ahead.popleft().result())
            ahead.extend(pool.submit(read, later) for later in chunks[index + threads : index + threads + 1])
            yield chunk


def _join(
    store: Store,
    table: Table,
    settings: Mapping[str, Any],
    reach: Mapping[str, int],
    arrived: pl.Series,
    fresh: pl.DataFrame,
) -> None:
    """Rebuilds the sessions that the traces with the keys `arrived` join or leave. `fresh` has those traces' items."""
    weighed, repeated = echoes.find(table, fresh, arrived)
    looked_up = pl.concat([arrived, weighed])
    known = by_session.scan(table, by_session.holding(table, "trace_key", looked_up)).filter(col("item") == "trace")
    has_changed = _among("trace_key", weighed) & (col("hidden") != _among("trace_key", repeated))
    changes = pl.concat(
        rows.select("session_key", "start_ns")
        for rows in (
            fresh.filter(col("item") == "trace"),
            known.filter(_among("trace_key", arrived) | has_changed).collect(),
        )
    )
    affected = changes["session_key"].unique()
    holding = by_session.scan(table, by_session.holding(table, "session_key", affected))
    stored = holding.filter(_among("session_key", affected)).collect()
    siblings = stored.filter((col("item") == "trace") & ~_among("trace_key", arrived))

    # A trace's stored texts leave out what earlier traces had, so a change before it means reading it again.
    later = siblings.join(changes.group_by("session_key").agg(changed_ns=col("start_ns").min()), on="session_key")
    later_keys = later.filter(col("start_ns") >= col("changed_ns"))["trace_key"]
    outdated = pl.concat([later_keys, assemble.settled_too_soon(stored.filter(~_among("trace_key", arrived)), fresh)])
    if len(outdated):
        fresh = pl.concat([fresh, _read_traces(store, table, settings, outdated, reach, [])])
    still_repeated = siblings.filter("hidden", col("shape") == "call", ~_among("trace_key", weighed))["trace_key"]
    unchanged = stored.filter(~_among("trace_key", pl.concat([arrived, outdated])))
    rebuilt = assemble.sessions(pl.concat([unchanged, fresh]), pl.concat([repeated, still_repeated]), table.version + 1)
    by_session.replace(table, affected, rebuilt, reach)


def _read_traces(
    store: Store,
    table: Table,
    settings: Mapping[str, Any],
    keys: pl.Series,
    reach: Mapping[str, int],
    whole: Sequence[DataFile],
) -> pl.DataFrame:
    """The items of the traces with these keys. All spans in the files `whole` are known to be among them.

    Nothing past `reach` is read: it could move a trace to a session that this chunk does not rebuild.
    """

    def found(source: Table, columns: list[str], read: Sequence[DataFile]) -> pl.DataFrame:
        last = reach[source.kind]
        outside = [*read, *(file for file in source.files if file.low["batch"] > last)]
        rows = _frame(
            source.find("trace_key", keys.to_numpy(), list(dict.fromkeys([*columns, "batch"])), outside=outside)
        )
        return pl.concat(
            [by_session.scan(source, read).select(columns).collect(), rows.filter(col("batch") <= last).select(columns)]
        )

    spans, logs = found(store.spans, facts.SPAN_COLUMNS, whole), found(store.logs, facts.LOG_COLUMNS, [])
    empty = by_session.schema_of(table).to_frame()
    if spans.is_empty():
        return empty
    items = _items(spans, logs, settings.get("attributes", {}), Prices(settings.get("prices", {})))
    return (
        assemble.with_session_keys(pl.concat([empty, items], how="diagonal_relaxed"))
        .select(empty.columns)
        .cast(empty.schema)
    )


def _items(
    spans: pl.DataFrame, logs: pl.DataFrame, mapped: Mapping[str, Sequence[str]], prices: Prices
) -> pl.DataFrame:
    """A trace that cannot be read is found by halving, and becomes an incomplete turn, so that it holds up no other."""
    try:
        return traces.read(facts.read(spans, logs, mapped), prices)
    except _UNREADABLE as error:
        ids = spans["trace_id"].unique().sort()
        if len(ids) == 1:
            _log.warning("The trace %s cannot be read, and counts as an incomplete turn: %s", ids[0], error)
            items = traces.read(facts.outline(spans, logs, mapped), prices)
            return items.with_columns(
                pl.when(col("item") == "trace").then(False).alias(name) for name in ("complete", "tools_known")
            )
    halves = spans.with_columns(half=_among("trace_id", ids[: len(ids) // 2])).partition_by("half", include_key=False)
    return pl.concat([_items(half, logs, mapped, prices) for half in halves], how="diagonal_relaxed")
