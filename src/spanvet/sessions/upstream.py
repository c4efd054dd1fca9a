"""Reads from tracestate how a trace was sampled before it arrived, and what that leaves known of its session."""

from __future__ import annotations

import polars as pl

from spanvet import sampling

col = pl.col
_ENTRY = col("trace_state").str.extract(r"(?:^|,)\s*ot=([^,]*)")
# A session whose turns were kept or dropped one by one. How many it had is unknown, and so is the chance of seeing it.
IS_CUT = col("sampled_by").eq_missing("trace") & (col("session_id") != col("trace_id"))
# Over a trace's spans, outermost first. A root that ended before the session was named has passed a sampler unmarked.
STATE = (
    col("trace_state")
    .filter(col("session").is_not_null() | ((col("depth") == 0) & col("trace_state").str.contains("th:")))
    .first()
)


def _field(key: str, digits: str) -> pl.Expr:
    return _ENTRY.str.extract(rf"(?:^|;){key}:([0-9a-fA-F]{digits})\s*(?:;|$)")


def with_weights(traces: pl.DataFrame) -> pl.DataFrame:
    """Adds `weight`, and `sampled_by`: `session` if the sampler drew as spanvet does, and otherwise `trace`.

    A trace that lost its session's draw and came all the same, as one does that outlasts a Collector's wait, stands for
    nothing: the winners stand for it already.
    """
    threshold = _field("th", "{1,14}").str.pad_end(14, "0").str.to_integer(base=16).fill_null(0)
    traces = traces.with_columns(threshold=threshold, given=_field("rv", "{14}").str.to_integer(base=16))
    names = traces.filter(col("threshold") > 0, col("given").is_not_null())["session_id"].unique()
    own = pl.DataFrame([names, pl.Series("own", map(sampling.randomness, names), pl.Int64)])
    is_by_session = col("given").eq_missing(col("own")) & col("given").is_not_null()
    is_stray = is_by_session & (col("given") < col("threshold"))
    return (
        traces.join(own, on="session_id", how="left", maintain_order="left")
        .with_columns(
            weight=pl.when(~is_stray).then(
                float(sampling.SCALE) / (sampling.SCALE - col("threshold")).cast(pl.Float64)
            ),
            sampled_by=pl.when(col("threshold") > 0).then(
                pl.when(is_by_session & ~is_stray).then(pl.lit("session")).otherwise(pl.lit("trace"))
            ),
        )
        .drop("threshold", "given", "own")
    )
