"""Scores added up, in a form that can be added up further: over sessions, and then over files."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from spanvet.stats.rates import Rate, clustered

col = pl.col
STATUSES = ("pass", "fail", "unknown", "error", "skipped")
FAULTS = ("fail", "error", "unknown")


def by_unit(scores: pl.LazyFrame, *, by_case: bool, apart: Sequence[str] = ()) -> pl.LazyFrame:
    """For each check on each session or case. The columns `apart` are kept."""
    is_decided = col("status").is_in(["pass", "fail"])
    marked = scores.select(
        "check_name",
        *apart,
        *((col("status") == status).cast(pl.Int64).alias(status) for status in STATUSES),
        unweighted=(is_decided & col("weight").is_null()).cast(pl.Int64),
        unit="case_id" if by_case else "session_key",
        passed=col("weight") * (col("status") == "pass"),
        decided=col("weight") * is_decided,
        squares=col("weight") ** 2 * is_decided,
    )
    return marked.group_by("check_name", *apart, "unit").sum()


def over_units(units: pl.DataFrame, apart: Sequence[str] = ()) -> pl.DataFrame:
    products = units.with_columns(pp=col("passed") ** 2, pd=col("passed") * col("decided"), dd=col("decided") ** 2)
    return products.drop("unit").group_by("check_name", *apart).sum()


def rate_of(sums: dict[str, float]) -> Rate | None:
    """From a row of `over_units`."""
    most = sums["squares"] and sums["decided"] ** 2 / sums["squares"]
    return clustered(**{key: sums[key] for key in ("passed", "decided", "pp", "pd", "dd")}, most=most)


def worst_verdicts(scores: pl.LazyFrame, apart: Sequence[str] = ()) -> pl.LazyFrame:
    """For each session, or each trial of a case: its worst status under any check, and its weight in `decided`.

    `passed` is that weight, less the one of its faults.
    """
    worst = col("status").cast(pl.Enum([*FAULTS, "pass", "skipped"])).min().cast(pl.String)
    # Samples nest, so the least weight among some scores is one over the chance that any of them was given.
    weight = pl.when(col("status") != "skipped").then("weight").min()
    # A fault that only a sampled check found stands for those in the sessions that it did not see.
    fault = pl.when(col("status").is_in(FAULTS)).then("weight").min()
    trials = scores.group_by(*apart, "case_id", "session_key").agg(worst, decided=weight, fault=fault)
    lost = pl.when(col("status") == "pass").then(0.0).otherwise(pl.coalesce("fault", "decided"))
    counts = ((col("status") == status).cast(pl.Int64).alias(status) for status in STATUSES)
    return trials.select(*apart, *counts, "decided", passed=col("decided") - lost)
