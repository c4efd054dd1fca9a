"""Runs cases, makes them, and compares runs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spanvet.api.stores import PathLike, Progress, get_session
from spanvet.errors import SpanvetError
from spanvet.store import Store

if TYPE_CHECKING:
    from spanvet.checks import Check
    from spanvet.runs.dataset import Dataset
    from spanvet.runs.gate import Gate
    from spanvet.runs.results import Comparison
    from spanvet.runs.results import Report as RunReport
    from spanvet.sessions.objects import Session


def run(
    dataset: PathLike | Dataset,
    agent: Callable[..., Any] | str | Mapping[str, Any] | None = None,
    store: PathLike | None = None,
    *,
    config: PathLike | None = None,
    checks: Sequence[Check] | None = None,
    safe: bool | Sequence[str] | None = None,
    trials: int = 1,
    only: str | Sequence[str] = (),
    sheet: str | None = None,
    concurrency: int | None = None,
    timeout: str | float | None = None,
    resume: bool | str = False,
    gate: Gate | Mapping[str, Any] | bool | None = None,
    baseline: str | None = None,
    progress: Progress | None = None,
) -> RunReport:
    """Sends each case to the agent, with its tools sealed, and scores the spans.

    `agent` is a function or a class, or whatever `agent:` takes in the config. `checks` replaces the config's. `only`
    names ids or tags. `timeout` is in seconds, or a text such as "2m". `resume` is True for the dataset's last
    unfinished run, or a run's id. `gate` and `baseline` are as for `evaluate`.
    """
    from spanvet.checks.judges import require_models
    from spanvet.config import load
    from spanvet.runs import baselines, runner, summary
    from spanvet.runs.agent import Agent
    from spanvet.runs.dataset import Dataset
    from spanvet.runs.dataset_files import read_dataset

    cases = dataset if isinstance(dataset, Dataset) else read_dataset(dataset, sheet=sheet)
    opened = Store(store, create=True)
    if not opened.writable:
        raise SpanvetError(f"The run cannot be stored: {opened.path} is read-only here.")
    settings = load(config, opened)
    if isinstance(timeout, int | float) or (timeout and timeout.replace(".", "", 1).isdecimal()):
        timeout = f"{timeout}s"
    given = {"safe": safe, "concurrency": concurrency, "timeout": timeout}
    tested = (settings.agent or Agent()).overridden(agent, given)
    whole = cases.under(settings.checks if checks is None else checks, settings.supplied)
    cases = runner.chosen(whole, [only] if isinstance(only, str) else only)
    conditions, before = settings.gate.overridden(gate), baselines.chosen(baseline, opened)
    require_models(check for case in cases.cases for check in cases.checks_of(case))
    done = runner.execute(opened, runner.Order(cases, tested, trials, settings.user_model, resume), progress)
    report = summary.summarise(done, cases)
    left = conditions.within(report, whole) if only else conditions
    if conditions.is_set and not left.is_set:
        report.notes.append("The gate was not applied: all its conditions are on cases that --only left out.")
    return baselines.conclude(opened, report, left, before)


def make_case(
    session_or_trace_id: str | Session,
    store: PathLike | None = None,
    *,
    to: PathLike | None = None,
    case_id: str | None = None,
    tags: Sequence[str] = (),
    service: str | None = None,
    config: PathLike | None = None,
) -> dict[str, Any]:
    """A stored session as a case, with its tool calls as a recording. It is added to the dataset `to`, if given."""
    from spanvet.runs import replay

    session = session_or_trace_id
    session = get_session(session, store, service=service, config=config) if isinstance(session, str) else session
    case, notes = replay.case_of(session, case_id, tags)
    if to:
        replay.append(Path(to), case)
    if (store or isinstance(session_or_trace_id, str)) and (opened := Store(store)).writable:
        with opened.lock("cases"):  # retention spares these sessions, and `forget` names their files
            made = [session.service, session.session_id, case["id"], str(Path(to).absolute()) if to else None]
            opened.write_state("cases", {"made": [*opened.read_state("cases").get("made", []), made]})
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return case


def compare(before: PathLike = "previous", after: PathLike = "latest", store: PathLike | None = None) -> Comparison:
    """Compares two runs case by case. Each is an id or its start, `latest`, `previous`, or a JSON file of results."""
    from spanvet.runs import baselines
    from spanvet.runs.compare import compare as compared

    old, new = (baselines.load(os.fspath(run), lambda: Store(store)) for run in (before, after))
    return compared(old, new)
