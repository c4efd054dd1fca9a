"""Adds up the tokens and the cost of model calls."""

from __future__ import annotations

import polars as pl

col = pl.col
TOTALS = ["input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "cost_usd"]


def usage(name: str) -> pl.Expr:
    """One of `TOTALS`, on model calls. A failed attempt that reports no usage adds nothing."""
    is_free = col("failed") & col("input_tokens").is_null() & col("output_tokens").is_null()
    return pl.when(is_free).then(0).otherwise(name).alias(name)


def totals(calls: pl.DataFrame, by: str) -> pl.DataFrame:
    """A total with an unknown part is unknown."""
    counts = calls.select(by, *map(usage, TOTALS))
    # Stacks leave out a cache count of zero, so it is unknown only if no call has one.
    cache = ["cached_input_tokens", "cache_write_tokens"]
    known = calls.group_by(by).agg(col(cache).count().name.suffix("_known"))
    sums = counts.group_by(by).agg(
        *(
            pl.when(col(name).null_count() == 0).then(col(name).sum()).alias(name)
            for name in TOTALS
            if name not in cache
        ),
        col(cache).sum(),
    )
    return sums.join(known, on=by).select(
        by,
        "input_tokens",
        "output_tokens",
        *(pl.when(col(f"{name}_known") > 0).then(name).alias(name) for name in cache),
        col("cost_usd").round(12),  # a sum of floats depends on their order
    )
