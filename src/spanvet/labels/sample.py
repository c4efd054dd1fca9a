"""Joins a check's random queues into one weighted sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import polars as pl

from spanvet.checks.base import Check
from spanvet.checks.judges import judges_in
from spanvet.labels import queue, records, subjects
from spanvet.labels.drawing import Plan, random_plans
from spanvet.stats.ppi import Pairs
from spanvet.store import Store, by_session
from spanvet.store.table import Table

col = pl.col
_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(["subject", "level", "service", "session_id", "human"], pl.String()),
        **dict.fromkeys(["session_key", "start_ns"], pl.Int64()),
        "weight": pl.Float64(),
    }
)


@dataclass(frozen=True)
class Sample:
    rows: pl.DataFrame  # the items that people have reached
    plans: list[Plan]  # the queues that they came from


def random_sample(store: Store, items: Table, check: str) -> Sample:
    """A queue's order is random, so its items up to the last answered are a random sample wherever people stopped.

    Those among them without a settled verdict stay in it, as they may be the hard ones.
    """
    drawn = random_plans(store, check)
    labels = records.standing(store, col("check_name") == check) if drawn else pl.DataFrame()
    reached: list[tuple[Plan, pl.DataFrame]] = []
    for plan in (plan for plan in drawn if plan.name in labels["queue"]):
        rows = queue.state(store, items, plan, labels)
        if rows["was_answered"].any():
            last = rows["was_answered"].arg_true()[-1] + 1 if plan.is_in_order else len(rows)
            reached.append((plan, rows.head(last)))
    parts = [_SCHEMA.to_frame()]
    for plan, rows in reached:
        # Traffic that several queues were drawn from has more labels, so each of them stands for less of it.
        density = pl.sum_horizontal(
            (other.holds().fill_null(False) | (other is plan)) * len(theirs) / other.population
            for other, theirs in reached
        )
        weight = col("weight") / col("weight").mean() / density
        parts.append(rows.with_columns(weight=weight, level=pl.lit(plan.level)).select(_SCHEMA.names()))
    merged = pl.concat(parts).group_by("subject", maintain_order=True)
    return Sample(merged.agg(pl.exclude("weight").first(), col("weight").sum()), [plan for plan, _ in reached])


def pairs(rows: pl.DataFrame) -> Pairs:
    """From rows with `human`, the judge's `status` of pass or fail, a `weight`, and the session."""
    session = pl.coalesce(pl.format("{}:{}", col("service").fill_null(""), "session_id"), "subject")
    numbers = rows.select(
        col("human", "status").replace_strict({"pass": 1.0, "fail": 0.0}, default=np.nan, return_dtype=pl.Float64),
        "weight",
        unit=session.rank("dense").cast(pl.Int64),
    )
    return Pairs(*(column.to_numpy() for column in numbers))


def example_ids(check: Check) -> list[str]:
    """Of the sessions and traces that its rubrics show the judge."""
    return [wanted for judge in judges_in([check]) for wanted in judge.example_ids]


def note_examples(store: Store, checks: list[Check]) -> None:
    """Remembers each rubric version's own examples, for when the config no longer has that version."""
    own = {check.version: example_ids(check) for check in checks}
    if own := {version: ids for version, ids in own.items() if ids and version not in store.read_state("examples")}:
        with store.lock("examples"):
            store.write_state("examples", store.read_state("examples") | own)


def is_example(store: Store, items: Table, version: str) -> pl.Expr:
    """On rows with a `session_key`: whether the rubric shows the judge that session, or a part of it."""
    ids = store.read_state("examples").get(version, [])
    traces = by_session.scan(items, items.files if ids else []).filter(col("item") == "trace")
    shown = traces.filter(subjects.is_named(ids))
    return col("session_key").is_in(shown.select("session_key").collect().to_series().implode()).fill_null(False)
