"""Scores the trials of a run, with the engine that scores production."""

from __future__ import annotations

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import polars as pl
from pydantic import Field, PrivateAttr

from spanvet.checks import Check, engine, values
from spanvet.checks.base import VERDICTS
from spanvet.checks.cases import Wanted, plan
from spanvet.checks.scope import Scope
from spanvet.runs import record
from spanvet.runs.dataset import Case, Dataset
from spanvet.runs.record import Run, Trial
from spanvet.runs.summary import worst
from spanvet.sessions import catch_up
from spanvet.store import Store, by_session
from spanvet.store.table import Table
from spanvet.wording import some

col = pl.col
_TOTALS = ("input_tokens", "output_tokens", "cost_usd")


class State(Check):
    """What the agent exposed after a turn. It is in the record of the run, not in the spans."""

    type: str = Field(default_factory=lambda: "state")
    turn: int | None  # None is the last
    expected: values.Expectation
    _trials: Mapping[str, Trial] = PrivateAttr()  # by session id

    def reads_text(self) -> bool:
        return False

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        matches = values.matcher(self.expected)
        rows: list[tuple[object, ...]] = []
        for subject, session_id in scope.subjects.select("subject", "session_id").iter_rows():
            state = self._trials[session_id].turns[(self.turn or 0) - 1].state
            if state is None:
                rows.append((subject, "unknown", None, "the agent exposes no state; see `state` under `agent:`", None))
            elif problem := matches(values.parsed(state)):
                outcome = ("unknown", None) if values.is_open(problem) else ("fail", 0.0)
                rows.append((subject, *outcome, problem, None))
            else:
                rows.append((subject, "pass", 1.0, "the state is as expected", None))
        return pl.DataFrame(rows, VERDICTS, orient="row")


def checks_of(dataset: Dataset, case: Case, trials: Mapping[str, Trial]) -> list[Check]:
    """The dataset's, and those on the state that `trials` recorded."""
    expected = {None: case.state} | {number: turn.state for number, turn in enumerate(case.turns, 1)}
    states = [
        State(name=f"turn {turn}: state" if turn else "state", turn=turn, expected=state)
        for turn, state in expected.items()
        if state
    ]
    for check in states:
        check._trials = trials
    return [*dataset.checks_of(case), *states]


def score(
    store: Store, run: Run, dataset: Dataset, trials: Sequence[Trial], advance: Callable[[int, int], None] | None
) -> Table:
    """Gives each trial its scores, its status and its totals. Returns the items that they rest on."""
    items, by_id = catch_up(store), {trial.session_id: trial for trial in trials}
    own = {case.id: checks_of(dataset, case, by_id) for case in dataset.cases}
    _note_sessions(_items_of(items, run).filter(item="session"), by_id)
    wanted = [Wanted(t.case_id, t.session_id, t.service, own[t.case_id]) for t in trials if not t.error]
    if wanted:
        planned = plan(items, wanted)
        job = engine.Job(planned.checks, engine.Selection(with_tests=True), planned.units, run_id=run.run_id)
        engine.run(store, items, job, advance)
    _score_unplayed(store, [trial for trial in trials if trial.error], own)
    statuses = record.read_scores(store, run.run_id, trials).select("session_id", "status").rows_by_key("session_id")
    for trial in trials:
        if not trial.error:
            trial.status = worst(status for (status,) in statuses.get(trial.session_id, ()))  # type: ignore[assignment]
    return items


def _items_of(items: Table, run: Run) -> pl.LazyFrame:
    sessions = by_session.scan(items, items.files).filter(item="session", run_id=run.run_id)
    keys = sessions.select("session_key").collect().to_series()
    files = by_session.holding(items, "session_key", keys)
    return by_session.scan(items, files).filter(col("session_key").is_in(keys.implode()))


def _note_sessions(sessions: pl.LazyFrame, trials: Mapping[str, Trial]) -> None:
    stored = sessions.select("session_id", "service", *_TOTALS).collect().rows_by_key("session_id", named=True)
    for session_id, trial in trials.items():
        found = stored.get(session_id, [])
        if len(found) == 1:
            # A turn that broke off may have made calls whose spans never came.
            vars(trial).update({"service": found[0]["service"]} if trial.error else found[0])
        elif not trial.error:
            services = some(sorted(row["service"] for row in found))
            trial.status, trial.error = (
                "unknown",
                (
                    f"its spans form a session in each of {services}; pass `traceparent` on to join them"
                    if found
                    else "spans carry the session id, but in no attribute that names a session; see `attributes`"
                ),
            )


def unplayed(trial: Trial, check: Check) -> dict[str, object]:
    """A score for a trial that has no session. It has the trial's own status, so that the check's rate counts it."""
    return {
        **{name: getattr(trial, name) for name in ("run_id", "case_id", "session_id", "service", "start_ns")},
        **{"check_name": check.name, "check_version": check.version, "level": check.level},
        **{"layer": check.own_layer, "status": trial.status, "reason": trial.error, "weight": 1.0},
        "session_key": int.from_bytes(hashlib.sha256(trial.session_id.encode()).digest()[:8], signed=True),
        "scored_ns": time.time_ns(),
    }


def _score_unplayed(store: Store, trials: Sequence[Trial], checks: Mapping[str, Sequence[Check]]) -> None:
    rows = [unplayed(trial, check) for trial in trials for check in checks[trial.case_id]]
    if rows:
        fresh, scores = pl.DataFrame(rows, by_session.schema_of(store.scores)), store.scores
        with scores.lock:
            files = by_session.holding(scores.refresh(), "session_key", fresh["session_key"])
            kept = by_session.scan(scores, files).collect().join(fresh, on="session_key", how="anti")
            by_session.swap(scores, files, pl.concat([kept, fresh]))


def describe(run: Run, items: Table, trials: Sequence[Trial]) -> None:
    """Notes what the spans say of the agent: its service, its models and its instructions."""
    ours = _items_of(items, run).filter(col("session_id").is_in([trial.session_id for trial in trials]))
    found = ours.select("model", "prompt").unique().collect()
    run.models = found["model"].drop_nulls().unique().sort().to_list()
    prompts = found["prompt"].drop_nulls().unique().sort().to_list()
    run.prompt_hash = hashlib.sha256(" ".join(prompts).encode()).hexdigest()[:12] if prompts else None
    services = Counter(trial.service for trial in trials if trial.service)
    run.service = services.most_common(1)[0][0] if services else None
