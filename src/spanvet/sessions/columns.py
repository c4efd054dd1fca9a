"""Quicker forms of some operations: Polars' own copy long texts, or take a window's groups one by one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa


def first_text(*options: str | pl.Expr) -> pl.Expr:
    """As `pl.coalesce` for whole columns of text, without copying any."""

    def choose(columns: Sequence[pl.Series]) -> pl.Series:
        chosen = columns[0]
        for column in columns[1:]:
            if chosen.null_count() == len(chosen):
                chosen = column
            elif column.null_count() < len(column) and (is_better := chosen.is_null() & column.is_not_null()).any():
                rows = np.arange(len(chosen)) + is_better.to_numpy() * len(chosen)
                chosen = pl.concat([chosen, column], rechunk=True).gather(rows)
        return chosen.alias(columns[0].name)

    if len(options) == 1:
        return pl.coalesce(options)
    return pl.map_batches(options, choose, pl.String)


def per_distinct(values: pl.Series, convert: pl.Expr) -> pl.Series:
    """Converts each distinct value once. `convert` reads them as `pl.first()`."""
    distinct = values.unique()
    return values.replace_strict(distinct, distinct.to_frame().select(convert).to_series())


def spread(values: pl.Series, rows: pl.Series, length: int) -> pl.Series:
    """A column that has `values` at `rows` and NULL elsewhere. Of two values for one row, the first counts."""
    sources = np.full(length, -1)
    sources[rows.to_numpy()[::-1]] = np.arange(len(rows))[::-1]
    return values.gather(pl.Series(pa.array(sources.astype(np.uint32), mask=sources < 0)))


def running_count(counted: pl.Expr, group: str) -> pl.Expr:
    """How many rows of a group are `counted`, up to and with this one. A group's rows stand together."""
    flag, is_first = counted.fill_null(False).cast(pl.Int64), pl.col(group).ne_missing(pl.col(group).shift())
    before = pl.when(is_first).then(flag.cum_sum() - flag).forward_fill().fill_null(0)
    return flag.cum_sum() - before


def with_place(rows: pl.DataFrame, by: Sequence[str], name: str, *, reverse: bool = False) -> pl.DataFrame:
    """Numbers the rows of each group from 1, or with `reverse` down to 1."""
    groups = rows.select(group=pl.struct(by).hash()).with_row_index("row")
    groups = (groups.reverse() if reverse else groups).sort("group", maintain_order=True)
    places = groups.select(running_count(pl.col("row").is_not_null(), "group")).to_series()
    return rows.with_columns(spread(places, groups["row"], len(rows)).alias(name))
