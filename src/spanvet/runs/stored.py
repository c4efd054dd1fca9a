"""Cases that name stored sessions, scored and then seen as the trials of a run."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from spanvet.checks import Check
from spanvet.checks.cases import Plan, Wanted
from spanvet.checks.engine import Selection
from spanvet.checks.of_cases import Given
from spanvet.errors import SpanvetError
from spanvet.ingest.redaction import kept_by
from spanvet.runs.dataset import Case, Dataset
from spanvet.runs.dataset_cells import text
from spanvet.runs.record import Exchange, Record, Run, Trial
from spanvet.runs.summary import worst
from spanvet.runs.verdicts import unplayed
from spanvet.spreadsheets import heading
from spanvet.store import Store, by_session
from spanvet.store.table import Table
from spanvet.wording import some

col = pl.col
_OUTCOMES = {
    **dict.fromkeys(["1", "1.0", "true", "yes", "pass", "passed", "success", "correct"], "pass"),
    **dict.fromkeys(["0", "0.0", "false", "no", "fail", "failed", "failure", "incorrect"], "fail"),
    **dict.fromkeys(["", "unknown", "n/a", "-"], "unknown"),
    "error": "error",
}


def wanted(dataset: Dataset, verdict: str | None) -> list[Wanted]:
    """With `verdict`, each trial's one check is what that column of its row says."""
    if live := [case.id for case in dataset.cases if not case.session_id]:
        raise SpanvetError(f"Some cases name no `session_id`: {some(live)}. `spanvet run` sends cases to an agent.")
    if verdict is None:
        if stateful := [case.id for case in dataset.cases if any(part.state for part in (case, *case.turns))]:
            raise SpanvetError(f"A stored session has no `state` to check, as these cases ask: {some(stateful)}.")
        checks: Sequence[list[Check]] = [dataset.checks_of(case) for case in dataset.cases]
    else:
        name = verdict.removeprefix("metadata.")
        columns = list(dict.fromkeys(column for case in dataset.cases for column in case.metadata))
        if not (found := [column for column in columns if heading(column) == heading(name)]):
            raise SpanvetError(f"The cases have no column or metadata {name!r}. They have: {some(columns) or 'none'}.")
        checks = [[_given(case, found[0])] for case in dataset.cases]
    return [
        Wanted(case.id, str(case.session_id), case.service, own)
        for case, own in zip(dataset.cases, checks, strict=True)
    ]


def with_stored_ids(dataset: Dataset, store: Store, items: Table) -> Dataset:
    """With each session named as the store has it, which is otherwise if its id was redacted."""
    if not (texts := (kept := kept_by(store)).all_texts()):
        return dataset
    forms = {case.session_id: kept.spellings(case.session_id) for case in dataset.cases if case.session_id}
    named = col("session_id").is_in([form for own in forms.values() for form in own])
    sessions = by_session.scan(items, items.files).filter(named, item="session")
    known = set(sessions.select("session_id").collect().to_series())
    stored = {given: next((form for form in own if form in known), texts.text(given)) for given, own in forms.items()}
    cases = [
        case.model_copy(update={name: stored[given] for name in ("id", "session_id") if getattr(case, name) == given})
        if (given := case.session_id)
        else case
        for case in dataset.cases
    ]
    return replace(dataset, cases=cases)


def _given(case: Case, column: str) -> Check:
    cell = case.metadata.get(column)
    word = "" if cell is None else str(cell) if isinstance(cell, dict | list) else text(cell).lower()
    if word.replace(",", ".") not in _OUTCOMES:
        raise SpanvetError(
            f"The case {case.id!r} ({case.session_id}) has {cell!r} as its {column}. "
            "A verdict is 1 or 0, true or false, pass or fail, or left empty if it is unknown."
        )
    outcome = _OUTCOMES[word.replace(",", ".")]
    return Given.model_validate({"name": column, "outcome": outcome, "reason": f"its {column} is {word or 'empty'}"})


def as_record(dataset: Dataset, plan: Plan, selection: Selection, items: Table, stored_scores: Table) -> Record:
    """Once the plan is scored. The trials whose sessions lie outside `selection` are left out."""
    files = by_session.holding(items, "session_key", plan.units["session_key"])
    stored = by_session.scan(items, files).filter(col("session_key").is_in(plan.units["session_key"].implode()))
    sessions = stored.filter(selection.in_window()).select("session_key", "fingerprint", "cost_usd").collect()
    costs = dict(sessions.drop("fingerprint").iter_rows())
    scores = (
        by_session.scan(
            stored_scores, by_session.holding(stored_scores.refresh(), "session_key", sessions["session_key"])
        )
        .filter(col("run_id").is_null(), col("case_id").is_not_null())
        .join(sessions.lazy(), on=["session_key", "fingerprint"], how="semi", maintain_order="left")
        .collect()
    )
    traces = stored.filter(item="trace").select(
        "session_key", "trace_id", "start_ns", "end_ns", "input", "output", "continued"
    )
    turns = traces.sort("start_ns").collect().rows_by_key("session_key", named=True)
    statuses = scores.select("case_id", "session_key", "status").rows_by_key(["case_id", "session_key"])
    trials, numbers, known, unscored, missing = [], Counter[str](), [], [], iter(plan.missing)
    for case, key in zip(dataset.cases, plan.session_keys, strict=True):
        if key is not None and key not in costs:
            continue
        numbers[case.id] += 1
        trial = Trial("", case.id, numbers[case.id], str(case.session_id), 0, case_version=case.version, tags=case.tags)
        trial.status = worst(status for (status,) in statuses.get((case.id, key), []))  # type: ignore[assignment]
        if key is None:
            trial.error = "the session is not in the store"
            unscored += [{**unplayed(trial, check), "trial": trial.trial} for check in next(missing).checks]
        else:
            own = turns.get(key, [])
            known.append((case.id, key, trial.trial))
            trial.cost_usd = costs[key]
            trial.latency_ms = sum(turn["end_ns"] - turn["start_ns"] for turn in own) / 1e6 if own else None
            trial.turns = [
                Exchange(turn["trace_id"], "", turn["start_ns"], turn["end_ns"], turn["input"] or "", turn["output"])
                for turn in own
                if not turn["continued"]
            ]
        trials.append(trial)
    numbered = pl.DataFrame(known, {"case_id": pl.String, "session_key": pl.Int64, "trial": pl.Int64}, orient="row")
    scores = scores.join(numbered, on=["case_id", "session_key"], maintain_order="right_left")
    scores = pl.concat([scores, pl.DataFrame(unscored, scores.schema)])
    if any(isinstance(check, Given) for check in plan.checks):  # it does not say what kind of fault there was
        scores = scores.with_columns(layer=pl.lit("given"))
    run = Run("", dataset.name, dataset.version, time.time_ns(), len(numbers))
    return Record(run, trials, scores)
