"""Test runs: their history, one run's grid of cases by checks, one case, and two runs side by side."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from starlette.responses import Response

from spanvet.checks.sums import FAULTS
from spanvet.errors import SpanvetError
from spanvet.runs import history, phrases, record, summary
from spanvet.runs.compare import compare
from spanvet.runs.record import Run, Trial
from spanvet.runs.results import STATUSES, CaseResult, Comparison, Report, Score, TrialResult
from spanvet.store import Store
from spanvet.store.files import Address
from spanvet.web import differences, transcript
from spanvet.web.visit import NotFound, Page, Visit

_RUNS_AT_ONCE, _CASES_AT_ONCE, _MOST_COLUMNS, _CHANGES_AT_ONCE = 50, 100, 12, 50


@dataclass(frozen=True, eq=False)
class _Read:
    run: Run
    report: Report
    cases: dict[str, CaseResult]
    trials: dict[tuple[str, int], Trial]


@dataclass(frozen=True)
class Cell:
    """One check on all trials of one case."""

    worst: Score
    trial: int
    passed: int
    trials: int


def _read(visit: Visit, runs: list[Run], name: str) -> _Read:
    wanted = visit.query.get(name, "").strip().lower()
    found = [run for run in runs if wanted and run.run_id.startswith(wanted)]
    if len(found) != 1:
        raise NotFound(f"{'Several runs have' if found else 'No run has'} an id that starts with {wanted!r}.")
    # A finished run never changes.
    state = found[0].end_ns or (visit.store.trials.changed_at(), visit.store.scores.changed_at())
    return _remembered(visit.site.store, found[0].run_id, state)


@lru_cache(8)
def _remembered(path: Address, run_id: str, _state: object) -> _Read:
    store = Store(path)
    stored = record.read(store, next(run for run in record.list_runs(store) if run.run_id == run_id))
    report = summary.summarise(stored)
    trials = {(trial.case_id, trial.trial): trial for trial in stored.trials}
    return _Read(stored.run, report, {case.id: case for case in report.cases}, trials)


@lru_cache(4)
def _compared(before: _Read, after: _Read) -> Comparison:
    return compare(before.report, after.report)


def _previous(runs: list[Run]) -> dict[str, Run]:
    """For each finished run, the one before it on the same dataset."""
    last: dict[str, Run] = {}
    found = {}
    for run in (run for run in runs if run.finished):
        if run.dataset in last:
            found[run.run_id] = last[run.dataset]
        last[run.dataset] = run
    return found


def listing(visit: Visit) -> Response:
    runs, dataset = record.list_runs(visit.store), visit.query.get("dataset")
    chosen = [run for run in runs[::-1] if dataset in (None, run.dataset)]
    shown, paging = visit.paging(len(chosen), _RUNS_AT_ONCE)
    rows, datasets = history.headlines(visit.store, chosen[shown]), Counter(run.dataset for run in runs[::-1])
    return visit.render("runs.html", dataset=dataset, datasets=datasets, previous=_previous(runs), rows=rows, **paging)


def _cells(case: CaseResult) -> dict[str, Cell]:
    scores: dict[str, list[tuple[Score, int]]] = {}
    for trial in case.trials:
        for score in trial.scores:
            scores.setdefault(score.check, []).append((score, trial.trial))
    return {
        name: Cell(
            *min(own, key=lambda pair: STATUSES.index(pair[0].status)),
            sum(score.status == "pass" for score, _ in own),
            sum(score.status != "skipped" for score, _ in own),
        )
        for name, own in scores.items()
    }


def grid(visit: Visit) -> Response:
    runs = record.list_runs(visit.store)
    read, chosen = _read(visit, runs, "id"), {name: visit.query.get(name) or None for name in ("show", "tag", "check")}
    report = read.report

    def is_shown(case: CaseResult) -> bool:
        is_missed = (s.check == chosen["check"] and s.status in FAULTS for t in case.trials for s in t.scores)
        fits = {"failing": case.status != "pass", "flaky": 0 < case.passed < len(case.trials)}
        return (
            fits.get(chosen["show"] or "", True)
            and chosen["tag"] in (None, *case.tags)
            and (chosen["check"] is None or any(is_missed))
        )

    cases = sorted(filter(is_shown, report.cases), key=lambda case: STATUSES.index(case.status))
    shown, paging = visit.paging(len(cases), _CASES_AT_ONCE)
    # A check of a few cases would be a column of gaps, so those share the last.
    least = min(len(report.cases), max(3, len(report.cases) // 5))
    common = sorted((tally for tally in report.checks if sum(tally.counts.values()) >= least), key=lambda t: -t.cases)
    return visit.render(
        "run.html",
        run=read.run,
        report=report,
        figures=dict(phrases.figures(report, str)),
        columns=common[:_MOST_COLUMNS],
        chosen=chosen,
        previous=_previous(runs).get(read.run.run_id),
        others=[run for run in runs[::-1] if run.finished and run.run_id != read.run.run_id][:_RUNS_AT_ONCE],
        rows=[(case, _cells(case)) for case in cases[shown]],
        **paging,
    )


def _side(visit: Visit, read: _Read, name: str, parameter: str, *, passing: bool = False) -> dict[str, Any]:
    """One trial of a case: the one asked for, or else the first that shows the case at its best or worst."""
    if (case := read.cases.get(name)) is None:
        raise NotFound(f"The run {read.run.run_id} has no case {name!r}.")
    usual = min(case.trials, key=lambda trial: STATUSES.index(trial.status) * (-1 if passing else 1))
    number = visit.number(parameter, usual.trial)
    result: TrialResult | None = next((trial for trial in case.trials if trial.trial == number), None)
    if result is None:
        raise NotFound(f"The case {name!r} has no trial {number}.")
    trial, shown = read.trials[name, number], None
    if len(transcript.matching(visit.data, trial.session_id, trial.service)) == 1:
        stored = transcript.load(visit.data, trial.session_id, trial.service)
        scores = [one for one in transcript.scores_of(visit.data, stored, read.run.run_id) if one.case_id == name]
        shown = transcript.transcript(stored.session, scores, f"{parameter}-")
    return {"run": read.run, "case": case, "result": result, "trial": trial, "transcript": shown}


def one_case(visit: Visit) -> Response:
    read = _read(visit, record.list_runs(visit.store), "id")
    side = _side(visit, read, visit.query.get("case", ""), "trial")
    order = [case.id for case in sorted(read.report.cases, key=lambda case: STATUSES.index(case.status))]
    place = order.index(side["case"].id)
    return visit.render("run_case.html", side=side, earlier=order[:place][-1:], later=order[place + 1 :][:1])


def side_by_side(visit: Visit) -> Response:
    runs = record.list_runs(visit.store)
    before, after = (_read(visit, runs, name) for name in ("before", "after"))
    if unfinished := [read.run.run_id for read in (before, after) if not read.run.finished]:
        raise SpanvetError(f"The run {unfinished[0]} did not finish, so it cannot be compared.")
    comparison = _compared(before, after)
    changes = [("broke", one.case_id, one) for one in comparison.broke]
    changes += [("mended", one.case_id, one) for one in comparison.mended]
    settled = {name for _, name, _ in changes} | set(comparison.cases_left_out.edited)
    reworded = [
        ("other reply", name, None)
        for name, case in after.cases.items()
        if name in before.cases
        and name not in settled
        and {trial.output for trial in case.trials} != {trial.output for trial in before.cases[name].trials}
    ]
    listed = [*changes, *reworded]
    kinds = {name: kind for kind, name, _ in listed}
    name, sides = visit.query.get("case", next(iter(kinds), None)), []
    if name is not None:
        sides = [
            _side(visit, read, name, parameter, passing=kinds.get(name) == better)
            for read, parameter, better in ((before, "trial_before", "broke"), (after, "trial_after", "mended"))
        ]
        if all(side["transcript"] for side in sides):
            differences.mark(*(side["transcript"] for side in sides))
    place = list(kinds).index(name) if name in kinds else 0
    first = place // _CHANGES_AT_ONCE * _CHANGES_AT_ONCE
    return visit.render(
        "run_comparison.html",
        before=before.run,
        after=after.run,
        comparison=comparison,
        findings=list(phrases.findings(comparison, str)),
        phrases=phrases,
        as_text=str,
        listed=listed,
        place=place,
        first=first,
        most=_CHANGES_AT_ONCE,
        name=name,
        sides=sides,
    )


PAGES = [
    Page("/runs", listing, menu="Runs", key="r"),
    Page("/runs/run", grid),
    Page("/runs/case", one_case),
    Page("/runs/compare", side_by_side),
]
