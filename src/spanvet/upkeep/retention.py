"""Deletes the sessions whose last span arrived too long ago. The spans' own times, which may be wrong, play no part."""

from __future__ import annotations

import logging
import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta

import polars as pl

from spanvet.checks.judges import judges_in
from spanvet.config import Config
from spanvet.labels import records
from spanvet.sessions import catch_up
from spanvet.store import Store, by_session, removal
from spanvet.store.table import Table
from spanvet.store.tidy import arrived_by, note_arrivals
from spanvet.times import to_ns
from spanvet.upkeep import related
from spanvet.wording import counted

col = pl.col
_NOTICE_SECONDS = 86_400
_FILES_AT_ONCE = 8
_FULL_NAME = pl.format("{}\n{}", "service", "session_id")
_log = logging.getLogger("spanvet.upkeep")


@dataclass
class Expired:
    """`spared` counts the sessions that are past their age and stay, by the first reason that applies."""

    sessions: int = 0
    log_records: int = 0  # that belong to no stored trace
    spared: dict[str, int] = field(default_factory=dict)


def apply_after_notice(store: Store, config: Config) -> None:
    """For the worker, which follows the config's file: a mistyped age must not take effect as it is saved."""
    state = store.read_state("retention")
    if not (age := config.retention):
        if state.get("seconds"):
            _note(store, seconds=None)
    elif not state.get("seconds") or age.total_seconds() < state["seconds"]:
        found = apply(store, config, age, dry_run=True)
        _log.warning(
            "Retention after %s begins in 24 hours. As of now it would delete %s.",
            counted(age.days, "day"),
            counted(found.sessions, "session"),
        )
        _note(store, seconds=age.total_seconds(), begins=time.time() + _NOTICE_SECONDS)
    elif age.total_seconds() > state["seconds"]:
        _note(store, seconds=age.total_seconds())
    elif state["begins"] <= time.time() and state.get("reached") != _cutoffs(store, age):
        apply(store, config, age)


def _note(store: Store, **changes: object) -> None:
    store.write_state("retention", store.read_state("retention") | changes)


def _cutoffs(store: Store, age: timedelta) -> list[int]:
    note_arrivals(store)
    return [arrived_by(store, table, time.time() - age.total_seconds()) for table in (store.spans, store.logs)]


def apply(store: Store, config: Config, age: timedelta, *, dry_run: bool = False) -> Expired:
    """Hold the lock `upkeep`. The items go last, so that a run that was cut short is finished by the next."""
    last_spans, last_logs = _cutoffs(store, age)
    items, seen = catch_up(store), set[str]()
    done, spared = Expired(), dict[int, str]()
    while True:
        with items.lock:
            items = catch_up(store)  # a turn that has just come keeps its session
            old = [file for file in items.files if file.low["batch"] <= last_spans and file.name not in seen]
            if not (files := old[:_FILES_AT_ONCE]):
                break
            seen.update(file.name for file in files)
            traces = related.traces_in(items, files).filter(col("batch").max().over("session_key") <= last_spans)
            # A session that only repeats another's call goes when that one does.
            traces = traces.filter(~col("is_echo").all().over("session_key"))
            traces = traces.with_columns(reason=_reason_to_keep(store, config, traces))
            spared |= dict(traces.drop_nulls("reason").select("session_key", "reason").rows())
            gone = traces.filter(col("reason").is_null()).drop("reason")
            done.sessions += gone["session_key"].n_unique()
            if not dry_run and not gone.is_empty():
                _delete(store, items, gone)
    done.log_records = _stray_logs(store, last_logs, dry_run=dry_run)
    done.spared = dict(Counter(spared.values()))
    if not dry_run:
        outlived = {key for key, reason in spared.items() if reason not in ("in the drift baseline", "of a test run")}
        keys = sorted(outlived.union(removal.outlived(store)))
        _note(store, seconds=age.total_seconds(), begins=0, reached=[last_spans, last_logs], outlived=keys)
    return done


def _reason_to_keep(store: Store, config: Config, traces: pl.DataFrame) -> pl.Expr:
    """On all traces of some sessions. It is NULL for those of a session that may go."""

    def among(name: str, values: pl.Series | list[str]) -> pl.Expr:
        return col(name).is_in(pl.Series(values, dtype=traces.schema[name]).implode())

    scores = store.scores.refresh()
    scored = by_session.scan(scores, by_session.holding(scores, "session_key", traces["session_key"]))
    cases = scored.filter(col("case_id").is_not_null()).select("session_key").collect().to_series()
    made = [f"{service}\n{session}" for service, session, *_ in store.read_state("cases").get("made", [])]
    examples = [one for judge in judges_in(config.checks) for one in judge.example_ids]
    examples += [one for ids in store.read_state("examples").values() for one in ids]
    baseline = config.drift.baseline
    reasons = {
        "in the drift baseline": col("end_ns").is_between(to_ns(baseline.since), to_ns(baseline.until))
        if baseline
        else pl.repeat(False, pl.len()),
        "of a test run": col("run_id").is_not_null(),
        "labelled": among("trace_id", records.standing(store)["trace_id"]),
        "queued for labelling": among("trace_id", records.scan(store.queued).select("trace_id").collect().to_series()),
        "used as a case": among("session_key", cases) | _FULL_NAME.is_in(made),
        "a judge's example": among("session_id", examples) | among("trace_id", [one.lower() for one in examples]),
    }
    return pl.coalesce(pl.when(holds.any().over("session_key")).then(pl.lit(why)) for why, holds in reasons.items())


def _delete(store: Store, items: Table, traces: pl.DataFrame) -> None:
    sessions, trace_keys = traces["session_key"].unique(), related.with_echoes(items, traces)["trace_key"]
    for table in (store.spans, store.logs):
        removal.remove_keys(table, trace_keys)
    removal.remove_keys(store.scores, sessions)
    # What is left are users' thumbs and labels that were withdrawn, and either may have a comment.
    is_named = col("trace_id").is_null() & _names_only(store, items, traces)
    removal.remove(store.labels, col("trace_id").is_in(traces["trace_id"].implode()) | is_named)
    removal.remove(store.judged, col("subject").str.head(32).is_in(traces["trace_id"].implode()))
    is_theirs = col("session_key").is_in(sessions.implode()) | col("trace_key").is_in(trace_keys.implode())
    removal.remove(items, is_theirs, trace_keys)


def _names_only(store: Store, items: Table, traces: pl.DataFrame) -> pl.Expr:
    """On labels: whether one names a session of these traces, and can mean no other, as one without a service may."""
    is_vague = col("service").is_null() & col("trace_id").is_null()
    labels = records.scan(store.labels).filter(is_vague, col("session_id").is_in(traces["session_id"].implode()))
    if vague := set(labels.select("session_id").collect().to_series()):
        is_other = col("session_id").is_in(vague) & ~col("session_key").is_in(traces["session_key"].implode())
        vague -= set(related.traces_in(items, items.files, is_other)["session_id"])
    is_exact = _FULL_NAME.is_in(traces.select(_FULL_NAME).to_series().implode())
    return is_exact | (is_vague & col("session_id").is_in(vague))


def _stray_logs(store: Store, last_batch: int, *, dry_run: bool) -> int:
    """Log records with no trace, or whose trace has no span here, have an age of their own."""
    count, logs = 0, store.logs.refresh()
    for file in [file for file in logs.files if file.low["batch"] <= last_batch]:
        is_old = col("batch") <= last_batch
        keys = by_session.scan(logs, [file]).filter(is_old).select("trace_key").collect().to_series()
        known = store.spans.refresh().find("trace_key", keys.unique().to_numpy(), ["trace_key"])["trace_key"]
        stray = keys.filter(~keys.is_in(pl.Series(known.to_numpy()).implode()))
        where = is_old & col("trace_key").is_in(stray.implode())
        count += len(stray) if dry_run else removal.remove(logs, where, stray)
    return count
