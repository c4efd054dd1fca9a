"""Scores stored sessions, and proposes checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from spanvet.api.stores import PathLike, Progress, without_demo
from spanvet.errors import SpanvetError
from spanvet.sampling import parse_share
from spanvet.sessions import catch_up
from spanvet.store import Store

if TYPE_CHECKING:
    from spanvet.checks import Check
    from spanvet.checks.suggest import Suggestions
    from spanvet.checks.summary import Summary
    from spanvet.runs.gate import Gate


def evaluate(
    checks: Sequence[Check] | None = None,
    store: PathLike | None = None,
    *,
    config: PathLike | None = None,
    cases: PathLike | None = None,
    verdict: str | None = None,
    gate: Gate | Mapping[str, Any] | bool | None = None,
    baseline: str | None = None,
    service: str | None = None,
    sample: str | float = 1.0,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Scores the stored sessions that are new or changed, and sums up all current scores of these checks.

    `checks` replaces the config's. With `cases`, only the sessions that they name are scored, and
    `verdict` may name a column of theirs that has each trial's outcome, in place of checks. `gate` replaces the
    config's gate, or as a mapping some of its conditions; False leaves none. `baseline` is as for `compare`.
    `ray` is the address of a Ray cluster whose nodes are to run the checks.
    """
    from spanvet.checks import cases as case_plans
    from spanvet.checks import engine
    from spanvet.checks.ahead import Threads
    from spanvet.checks.cluster import connected
    from spanvet.checks.summary import summarise
    from spanvet.config import load
    from spanvet.labels import correction
    from spanvet.store.removal import outlived

    gate_keys = set(gate) - {"min_pass_rate", "checks"} if isinstance(gate, Mapping) else ()
    if not cases and (given := [*["verdict"] * bool(verdict), *["baseline"] * bool(baseline), *sorted(gate_keys)]):
        raise SpanvetError(f"--{given[0].replace('_', '-')} is about test cases, so it needs --cases.")
    selection = engine.Selection.between(
        since, until, share=parse_share(sample), service=service, with_tests=bool(cases)
    )
    if cases and selection.share < 1:
        raise SpanvetError("Cases are never sampled. Leave out the sample, or name a file with fewer cases.")
    opened = Store(store)
    if not opened.writable:
        raise SpanvetError(f"Scores cannot be stored: {opened.path} is read-only here.")
    settings = load(config, opened)
    checks = settings.checks if checks is None else settings.supplied(checks)
    conditions = settings.gate.overridden(gate)
    if len({check.name for check in checks}) < len(checks):
        raise SpanvetError("Two checks have the same name; give each its own.")
    if not checks and not cases:
        raise SpanvetError(
            f"There are no checks. List some under `checks:` in {config or 'spanvet.yaml'}, for example\n"
            "  - {name: no-tool-errors, type: budget, max_tool_errors: 0}"
        )
    if cases:
        from spanvet.runs import baselines, stored, summary
        from spanvet.runs.dataset_files import read_dataset

        dataset = read_dataset(cases).under(checks, settings.supplied)
        before = baselines.chosen(baseline, opened)
    with Threads() if ray is None else connected(ray, opened) as helpers:
        items, plan = catch_up(opened, progress), None
        if cases:
            dataset = stored.with_stored_ids(dataset, opened, items)
            plan = case_plans.plan(items, stored.wanted(dataset, verdict))
            job = engine.Job(plan.checks, selection, plan.units, helpers=helpers)
        else:
            selection = without_demo(selection, items)
            job = engine.Job(checks, selection, helpers=helpers)
        engine.run(opened, items, job, progress)
    if not plan:  # they are scored all the same, to be held against their labels
        job.selection = selection = replace(selection, outlived=outlived(opened))
    found = summarise(opened, items, job, plan, gated=conditions.fits_sessions)
    correction.keep_up(opened, items, checks)
    if not plan:
        correction.add_to(found, opened, items, checks, selection)
    if plan:
        report = summary.summarise(stored.as_record(dataset, plan, selection, items, opened.scores), dataset)
        found.report = baselines.conclude(opened, report, conditions, before)
    found.gate = found.report.gate if found.report else conditions.on_sessions(found)
    if found.gate and (unscored := [check.name for check in found.checks if check.unscored]):
        from spanvet.runs.results import Condition, GateResult

        reason = f"the spending cap left sessions unscored by {', '.join(unscored)}"
        found.gate, found.fully_right = GateResult(False, [Condition("judges", False, reason)]), None
    return found


def suggest(
    store: PathLike | None = None,
    *,
    config: PathLike | None = None,
    service: str | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    min_support: str | float = 0.8,
    progress: Progress | None = None,
) -> Suggestions:
    """Proposes checks that hold in at least `min_support` of the good sessions. It stores no scores."""
    from spanvet.checks import engine
    from spanvet.checks import suggest as mining
    from spanvet.config import load

    selection = engine.Selection.between(since, until, service=service)
    least_support, opened = parse_share(min_support), Store(store)
    configured, items = load(config, opened).checks, catch_up(opened, progress)
    return mining.suggest(items, opened.scores, without_demo(selection, items), configured, least_support, progress)
