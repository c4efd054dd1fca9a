"""Adds up the current scores of some checks: counts, pass rates with their intervals, and the first failures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import polars as pl

from spanvet.checks.base import Check
from spanvet.checks.cases import Plan
from spanvet.checks.engine import Job
from spanvet.checks.sums import FAULTS, STATUSES, by_unit, over_units, rate_of, worst_verdicts
from spanvet.checks.tally import EXAMPLES, Tally, current
from spanvet.stats.rates import Corrected, Rate
from spanvet.store import Store, by_session
from spanvet.store.table import Table

if TYPE_CHECKING:
    from spanvet.runs.results import GateResult, Report
    from spanvet.spending import Bill

col = pl.col


@dataclass(frozen=True)
class Example:
    status: str
    session_id: str
    trace_id: str | None
    case_id: str | None
    reason: str


@dataclass
class CheckSummary:
    name: str
    level: str
    counts: dict[str, int]  # by status
    rate: Rate | None  # pass / (pass + fail), weighted; None without either
    examples: list[Example]  # the earliest that failed, broke or could not be told
    unweighted: int = 0  # passes and failures that are in no rate, since sampling by trace cut their sessions
    unscored: int = 0  # sessions past the judges' spending cap. The others are no fair sample, so there is no rate
    corrected: Corrected | None = None  # once people have labelled a random sample


@dataclass
class Summary:
    sessions: int  # in the window, or named by a case
    sessions_scored: int  # by this call; the others were up to date or outside the sample
    checks: list[CheckSummary]
    cases: dict[str, int] | None = field(default=None)  # how many trials passed each check that applied, and so on
    report: Report | None = None  # with cases: each one's verdict, pass^k and the rest
    # Only if a gate asks for them: the sessions by their worst verdict, and the weighted share that pass.
    session_counts: dict[str, int] = field(default_factory=dict)
    fully_right: float | None = None
    gate: GateResult | None = None
    spent: Bill | None = None  # by judges


def summarise(store: Store, items: Table, job: Job, plan: Plan | None = None, *, gated: bool = False) -> Summary:
    """With `gated`, real traffic's sessions are also counted by their worst verdict."""
    summary = _of_cases(store, items, job, plan) if plan else _of_traffic(store, items, job, gated=gated)
    for check in summary.checks:
        if unscored := job.unscored[check.name]:
            check.unscored, check.rate = unscored, None
    return summary


def _of_traffic(store: Store, items: Table, job: Job, *, gated: bool) -> Summary:
    tally = Tally(store, items, {check.name: check.version for check in job.checks}, job.selection, by_worst=gated)
    checks, sessions = _by_check(job.checks, tally.of_checks(), _earliest(tally.first_faults())), tally.of_sessions()
    summary = Summary(int(sessions["sessions"]), job.sessions_scored, checks, spent=job.judging.spent)
    if gated:
        summary.session_counts = {status: int(sessions[status]) for status in STATUSES}
        summary.fully_right = max(sessions["passed"] / sessions["decided"], 0.0) if sessions["decided"] else None
    return summary


def _of_cases(store: Store, items: Table, job: Job, plan: Plan) -> Summary:
    """The unit of a rate is the case, since its trials tend to agree, as the turns of one session do."""
    named = by_session.scan(items, by_session.holding(items, "session_key", plan.units["session_key"]))
    sessions = named.filter(job.selection.in_window()).select("session_key", "fingerprint").collect()
    sessions = sessions.join(plan.units, on="session_key", how="semi")
    scores = current(store.scores.refresh(), sessions, [(check.name, check.version) for check in job.checks])
    scores = scores.join(plan.units.lazy(), on=["session_key", "case_id"], how="semi")
    units, trials = pl.collect_all([by_unit(scores, by_case=True), worst_verdicts(scores).select(STATUSES).sum()])
    checks, cases = _by_check(job.checks, over_units(units), _earliest(scores)), trials.row(0, named=True)
    cases["unknown"] += len(plan.missing)
    by_name = {check.name: check for check in checks}
    for case in plan.missing:
        for check in (by_name[check.name] for check in case.checks):
            check.counts["unknown"] += 1
            if sum(example.status == "unknown" for example in check.examples) < EXAMPLES:
                check.examples.append(
                    Example("unknown", case.session_id, None, case.case_id, "the session is not in the store")
                )
    return Summary(len(sessions), job.sessions_scored, checks, cases, spent=job.judging.spent)


def _earliest(scores: pl.LazyFrame) -> pl.DataFrame:
    worst = scores.filter(col("status").is_in(FAULTS))
    worst = worst.select("check_name", "status", "start_ns", "session_id", "trace_id", "case_id", "reason")
    return (
        worst.sort("start_ns", "session_id", "case_id", "trace_id", "reason")
        .group_by("check_name", "status", maintain_order=True)
        .head(EXAMPLES)
        .collect()
    )


def _by_check(checks: Sequence[Check], totals: pl.DataFrame, examples: pl.DataFrame) -> list[CheckSummary]:
    sums = totals.rows_by_key("check_name", named=True, unique=True)
    summaries = []
    for name, level in {check.name: check.level for check in checks}.items():
        row = sums.get(name) or dict.fromkeys(totals.columns, 0)
        own = examples.filter(col("check_name") == name).sort(
            col("status").cast(pl.Enum(STATUSES)), maintain_order=True
        )
        listed = [
            Example(*values) for values in own.select("status", "session_id", "trace_id", "case_id", "reason").rows()
        ]
        counts = {status: row[status] for status in STATUSES}
        summaries.append(CheckSummary(name, level, counts, rate_of(row), listed, row["unweighted"]))
    return summaries
