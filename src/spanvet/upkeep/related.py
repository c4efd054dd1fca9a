"""Finds all the traces that belong to some sessions."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from spanvet.sessions import echoes
from spanvet.store import by_session
from spanvet.store.table import DataFile, Table

col = pl.col
IS_ECHO = col("hidden") & col("shape").eq_missing("call")
_COLUMNS = ["session_key", "trace_key", "service", "session_id", "trace_id", "batch", "start_ns", "end_ns", "run_id"]


def traces_in(items: Table, files: Sequence[DataFile], where: pl.Expr | bool = True) -> pl.DataFrame:
    found = by_session.scan(items, files).filter(col("item") == "trace", where)
    return found.select(*_COLUMNS, is_echo=IS_ECHO).collect()


def traces_with(items: Table, keys: pl.Series) -> pl.DataFrame:
    """`keys` is named after its column."""
    return traces_in(items, by_session.holding(items, keys.name, keys), col(keys.name).is_in(keys.implode()))


def with_echoes(items: Table, traces: pl.DataFrame) -> pl.DataFrame:
    """Adds the traces that only repeat a model call of these: those that would show as sessions without them."""
    if traces.is_empty():
        return traces
    covered = traces.sort("start_ns").select(began="start_ns", until=col("end_ns").cum_max())
    first, last = covered["began"][0], covered["until"][-1]
    for file in (file for file in items.files if file.low["start_ns"] <= last and file.high["end_ns"] >= first):
        near = traces_in(items, [file], IS_ECHO).sort("end_ns")
        near = near.join_asof(covered, left_on="end_ns", right_on="began").filter(col("until") >= col("start_ns"))
        # Of two repeats of one call, the second repeats the first until that is gone too.
        while not (near := near.join(traces, on="trace_key", how="anti").select(traces.columns)).is_empty():
            rows = by_session.scan(items, [file]).filter(col("trace_key").is_in(near["trace_key"].implode())).collect()
            _, still = echoes.find(items, rows, pl.concat([traces["trace_key"], near["trace_key"]]))
            if (orphans := near.filter(~col("trace_key").is_in(still.implode()))).is_empty():
                break
            traces = pl.concat([traces, orphans])
    return traces
