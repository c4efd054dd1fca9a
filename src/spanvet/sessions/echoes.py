"""Finds traces that are nothing but a second instrumentation's report of a model call in another trace."""

from __future__ import annotations

from itertools import compress

import polars as pl

from spanvet.sessions import repeats
from spanvet.store import by_session
from spanvet.store.table import DataFile, Table

col = pl.col
_LONGEST_CALL_NS = 3600 * 10**9
_TIMES = ["start_ns", "end_ns"]


def find(table: Table, fresh: pl.DataFrame, reread: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Weighs the traces that are a lone call: the `fresh` ones, and the stored ones that ran during any fresh trace.

    Returns their keys, and the keys of those among them that are echoes.
    """

    def items_during(times: pl.DataFrame) -> pl.LazyFrame:
        stored = by_session.scan(table, _files_during(table, times))
        return pl.concat([fresh.lazy(), stored.filter(~col("trace_key").is_in(reread.implode()))])

    traces = fresh.lazy().filter(col("item") == "trace").select(_TIMES).collect()
    lone = items_during(traces).filter(col("shape") == "call").select("trace_key", *_TIMES).collect()
    lone = lone.filter(_overlapping(lone, traces) | col("trace_key").is_in(fresh["trace_key"].implode()))
    weighed = lone["trace_key"]
    if lone.is_empty() or _scopes(items_during(lone)) == 1:
        return weighed, weighed.clear()
    calls = lone
    for _ in range(2):  # their twins, and then the other calls that may fit those
        near = _calls(items_during(calls)).collect()
        calls = near.filter(_overlapping(near, calls))
    # Of two reports the one to keep is in the fuller trace, or has a session id, or began first.
    calls = calls.sort("is_lone", "is_anonymous", "start_ns", "span_id").with_row_index("id")
    pairs = pl.concat(
        [
            repeats.twins(calls, ["service", "said"]),
            repeats.twins(calls, ["service", "input_tokens", "output_tokens"]),
        ]
    )
    said = calls.select("id", "said", "is_lone", "trace_key")
    pairs = (
        pairs.filter(col("id_twin") < col("id"))
        .join(said, on="id")
        .join(said, left_on="id_twin", right_on="id", suffix="_twin")
        .filter("is_lone", (col("said") == col("said_twin")).fill_null(True))
    )
    echoes = repeats.one_to_one(pairs)["trace_key"]
    return weighed, echoes.filter(echoes.is_in(weighed.implode()))


def _files_during(table: Table, times: pl.DataFrame) -> list[DataFile]:
    ranges = pl.DataFrame(
        [(file.low["start_ns"], file.high["start_ns"], file.high["end_ns"]) for file in table.files],
        dict.fromkeys(["start_ns", "last_start_ns", "end_ns"], pl.Int64),
        orient="row",
    )
    last = col("last_start_ns")
    ranges = ranges.with_columns(end_ns=last + (col("end_ns") - last).clip(0, _LONGEST_CALL_NS))
    return list(compress(table.files, _overlapping(ranges, times)))


def _overlapping(rows: pl.DataFrame, times: pl.DataFrame) -> pl.Series:
    """Whether each row shares a moment with any of `times`."""
    times = times.sort("start_ns").select("start_ns", col("end_ns").cum_max())
    begun = times["start_ns"].search_sorted(rows["end_ns"], "right")
    reach = pl.concat([pl.Series([None], dtype=pl.Int64), times["end_ns"]]).gather(begun)
    return (reach >= rows["start_ns"]).fill_null(False)


def _scopes(items: pl.LazyFrame) -> int:
    return len(items.filter(col("kind") == "model").select("scope").unique().collect())


def _calls(items: pl.LazyFrame) -> pl.LazyFrame:
    lone = items.filter(col("shape") == "call").select("trace_key", is_lone=True)
    return (
        items.filter(col("kind") == "model")
        .select(
            *("trace_key", "span_id", "service", "scope", "model", "start_ns", "input_tokens", "output_tokens"),
            end_ns=col("start_ns") + (col("end_ns") - col("start_ns")).clip(upper_bound=_LONGEST_CALL_NS),
            said=pl.when(pl.coalesce("call_id", "output").is_not_null()).then(
                pl.coalesce("call_id", "output").str.strip_chars().hash()
            ),
            is_anonymous=col("session_id") == col("trace_id"),
        )
        .join(lone, on="trace_key", how="left")
        .with_columns(col("is_lone").fill_null(False))
    )
