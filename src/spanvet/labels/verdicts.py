"""Keeps what each version of a check said of the subjects that people label."""

from __future__ import annotations

import time
from dataclasses import dataclass

import polars as pl

from spanvet.labels import records, subjects
from spanvet.store import Store, by_session
from spanvet.store.table import Table

col = pl.col
_KEY = ["check_name", "check_version", "subject"]
IS_RULED = col("status").is_in(["pass", "fail"])  # by the check
IS_SETTLED = col("human").is_in(["pass", "fail"])  # by people


@dataclass(frozen=True)
class Verdict:
    check_version: str
    status: str
    reason: str | None


def scores_on(
    store: Store, found: pl.DataFrame, checks: list[str] | None = None, *, with_reasons: bool = True
) -> pl.DataFrame:
    """The current scores of subjects from `subjects.at_level`. `weight` is the score's."""
    scores = by_session.scan(
        store.scores, by_session.holding(store.scores.refresh(), "session_key", found["session_key"])
    )
    scores = scores.filter(col("status").is_not_null(), checks is None or col("check_name").is_in(checks))
    key = ["fingerprint", "level", "of_trace", "step"]
    read = ["check_name", "check_version", "status", "weight", "case_id", *["reason"] * with_reasons]
    scores = scores.select(*read, "fingerprint", "level", "step", of_trace="trace_id")
    found = found.drop("weight").with_columns(of_trace=pl.when(col("level") != "session").then("trace_id"))
    # A session of real traffic may be named by a case too, which may have other checks under the same names.
    is_own = col("case_id").is_null() | col("run_id").is_not_null()
    return found.lazy().join(scores, on=key, nulls_equal=True, maintain_order="left").filter(is_own).collect()


def checks_in(store: Store) -> dict[str, str | None]:
    """All that have a score, a label or an outside judge's verdict, each with the level of its latest score."""
    named = pl.concat(records.scan(table).select("check_name") for table in (store.labels, store.judged)).unique()
    scored = records.scan(store.scores).group_by("check_name", "level").agg(col("scored_ns").max()).sort("scored_ns")
    found: dict[str, str | None] = dict.fromkeys(sorted(set(named.collect().to_series()) - {records.FEEDBACK}))
    return found | dict(scored.drop("scored_ns").collect(engine="streaming").rows())


def kept(store: Store, check: str) -> pl.DataFrame:
    """The last verdict of each version on each subject, oldest first."""
    rows = records.scan(store.judged).filter(check_name=check).collect()
    return rows.sort("kept_ns").unique(_KEY, keep="last", maintain_order=True)


def keep(store: Store, verdicts: pl.DataFrame) -> None:
    """Adds those that say something new."""
    if verdicts.is_empty() or not store.writable:
        return
    rows = records.frame(store.judged, verdicts.unique(_KEY, keep="last", maintain_order=True))
    with store.judged.lock:
        known = pl.concat(kept(store, check) for check in rows["check_name"].unique())
        rows = rows.join(known, on=[*_KEY, "status"], how="anti", maintain_order="left")
        stamps = time.time_ns() + pl.int_range(pl.len())
        records.append(store.judged, rows.with_columns(col("is_imported").fill_null(False), kept_ns=stamps))


def keep_scores(store: Store, items: Table, labelled: pl.DataFrame) -> None:
    """Copies the current scores for some rows with a `check_name` and a subject."""
    found = subjects.located(items, labelled)
    scores = scores_on(store, found.unique("subject"), labelled["check_name"].unique().to_list())
    wanted = labelled.select("check_name", was="subject").join(found.select("was", "subject"), on="was")
    keep(store, scores.join(wanted, on=["check_name", "subject"], how="semi", maintain_order="left"))


def last_on(store: Store, check: str, subject: str) -> Verdict | None:
    rows = records.scan(store.judged).filter(check_name=check, subject=subject).sort("kept_ns").tail(1).collect()
    return next((Verdict(*row) for row in rows.select("check_version", "status", "reason").rows()), None)
