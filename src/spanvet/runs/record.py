"""What the store keeps of a test run: the run, its trials, and their scores.

Runs and trials are only ever appended, and the last row of each counts. A trial is written when the agent has answered
and again with its verdict. The verdict, the totals and the scores then stay, whatever later happens to the session.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal

import polars as pl
import pyarrow as pa

from spanvet.errors import SpanvetError
from spanvet.ingest.redaction import redactor
from spanvet.store import Store, by_session
from spanvet.store.compaction import compact
from spanvet.store.table import Table
from spanvet.times import from_ns

col = pl.col
Status = Literal["pass", "fail", "unknown", "error"]
# What was said in an Exchange, and the keys that spans have it under. A rule that hides it there hides it here.
_SAID = {
    **{side: ("content", f"gen_ai.{side}.messages", f"{side}.value") for side in ("input", "output")},
    **dict.fromkeys(["state", "error"], ()),
}


@dataclass
class Run:
    run_id: str
    dataset: str  # its name, which the runs of one suite share
    dataset_version: str
    start_ns: int
    cases: int = 0  # chosen for this run
    trials_per_case: int = 1
    dataset_path: str | None = None
    agent: str | None = None  # a function, an address or a command, without secrets
    plan: str | None = None  # a hash of all that must be the same for the run to be resumed
    git_commit: str | None = None
    git_dirty: bool | None = None
    spanvet_version: str | None = None
    # Set once every trial has its verdict.
    end_ns: int | None = None
    service: str | None = None
    models: list[str] = field(default_factory=list)
    prompt_hash: str | None = None  # of the distinct instructions that the models were given

    @property
    def finished(self) -> bool:
        return self.end_ns is not None

    @property
    def start_time(self) -> datetime:
        return from_ns(self.start_ns)


@dataclass
class Exchange:
    """One turn, as the runner saw it."""

    trace_id: str
    span_id: str  # the parent that the agent was given
    start_ns: int
    end_ns: int
    input: str
    output: str | None = None
    state: str | None = None  # JSON: what the agent exposed after the turn
    error: str | None = None


@dataclass
class Trial:
    """One attempt at one case. None means unknown."""

    run_id: str
    case_id: str
    trial: int  # from 1
    session_id: str
    start_ns: int
    position: int = 0  # of the case in the run, from 1
    case_version: str | None = None
    tags: list[str] = field(default_factory=list)
    turns: list[Exchange] = field(default_factory=list)
    latency_ms: float | None = None  # the wait for the agent, over all turns
    # `fail` if a check failed; else `error` if one broke; else `unknown` if one can't tell or none applied.
    # A trial that crashed or timed out is `error`, one whose spans never came `unknown`, and so is each of its scores.
    status: Status | None = None  # None until it is scored
    error: str | None = None  # why there is no session to score
    service: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None


@dataclass
class Record:
    """A run with all that belongs to it."""

    run: Run
    trials: list[Trial]  # by the case's position, then by number
    scores: pl.DataFrame  # the columns of the `scores` table, and `trial`; every scored trial has a row


def save_run(store: Store, run: Run) -> None:
    _append(store.runs, [run])


def save_trials(store: Store, trials: Sequence[Trial]) -> None:
    """They are on disk on return. What was said in them is redacted, in these objects too."""
    if texts := redactor(store).current():
        keys = {name: next(filter(texts.hides, under), "") for name, under in _SAID.items()}
        for trial in trials:
            trial.error = trial.error and texts.text(trial.error)
            for turn in trial.turns:
                said = {name: text for name in keys if (text := getattr(turn, name))}
                vars(turn).update({name: texts.value(text, keys[name]) for name, text in said.items()})
    _append(store.trials, trials)


def _append(table: Table, records: Sequence[Run | Trial]) -> None:
    if records:
        with table.lock:
            batch = table.refresh().version + 1
            rows = [vars(one) | {"batch": batch, "turns": [*map(vars, getattr(one, "turns", ()))]} for one in records]
            table.commit([pa.Table.from_pylist(rows, table.schema)])
        compact(table)


def _latest(table: Table, kind: type[Any], key: list[str], where: pl.Expr) -> pl.DataFrame:
    rows = by_session.scan(table, table.refresh().files).filter(where).sort("batch").unique(key, keep="last")
    return rows.select(one.name for one in fields(kind)).collect()


def list_runs(store: Store, dataset: str | None = None) -> list[Run]:
    """The runs, of one dataset or of all, oldest first. Unfinished ones are among them."""
    rows = _latest(store.runs, Run, ["run_id"], pl.lit(True) if dataset is None else col("dataset") == dataset)
    return [Run(**row) for row in rows.sort("start_ns", "run_id").iter_rows(named=True)]


def find_run(store: Store, wanted: str) -> Run:
    """The run whose id is, or starts with, `wanted`."""
    found = [run for run in list_runs(store) if wanted.strip() and run.run_id.startswith(wanted.strip().lower())]
    if not found:
        raise SpanvetError(f"No run has the id {wanted!r}. `spanvet sql 'FROM runs'` lists them.")
    if len(found) > 1:
        raise SpanvetError(f"Several runs' ids start with {wanted!r}: {', '.join(run.run_id for run in found[:5])}.")
    return found[0]


def read_trials(store: Store, run_id: str) -> list[Trial]:
    rows = _latest(store.trials, Trial, ["case_id", "trial"], col("run_id") == run_id)
    found = rows.sort("position", "case_id", "trial").to_dicts()
    return [Trial(turns=[Exchange(**turn) for turn in row.pop("turns")], **row) for row in found]


def read_scores(store: Store, run_id: str, trials: Sequence[Trial]) -> pl.DataFrame:
    """The scores of these trials, in their order. A check that found no step to look at has a row with no status."""
    known = pl.DataFrame(
        [(trial.case_id, trial.session_id, trial.trial) for trial in trials],
        {"case_id": pl.String, "session_id": pl.String, "trial": pl.Int64},
        orient="row",
    )
    stored = by_session.scan(store.scores, store.scores.refresh().files)
    scores = stored.filter(col("run_id") == run_id).collect()
    return scores.join(known, on=["case_id", "session_id"], maintain_order="right_left")


def read(store: Store, run: Run | str) -> Record:
    run = find_run(store, run) if isinstance(run, str) else run
    trials = read_trials(store, run.run_id)
    return Record(run, trials, read_scores(store, run.run_id, trials))
