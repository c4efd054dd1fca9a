"""The alarm on a check whose agreement with people has fallen. It reads the labels of random samples alone."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from spanvet.checks.base import Check
from spanvet.labels.correction import LEAST_LABELS, Corrector
from spanvet.labels.verdicts import IS_RULED, IS_SETTLED
from spanvet.monitor import report_words as words
from spanvet.monitor.metrics import HOUR_NS
from spanvet.monitor.report import Alarm, Example, Metric, Point
from spanvet.stats.agreement import LEAST_ON_A_SIDE, fall
from spanvet.stats.levels import Level, level
from spanvet.times import from_ns

col = pl.col
_FALSE_ALARMS = 0.005  # of each look; there is a new one only when there are new labels
_SMALLEST_FALL = 0.05
_MOST_SESSIONS, _MOST_POINTS = 2000, 20


def series_of(check: Check) -> str:
    return f"{check.name}@{check.version} agreement"


def watch(
    corrector: Corrector, check: Check, service: str, sessions: pl.DataFrame, accepted: Sequence[tuple[int, int]]
) -> tuple[Metric, list[Alarm]] | None:
    """Goes by when the labelled `sessions` ended. `accepted` is as `drift_state.accepted` gives it."""
    labelled = (
        corrector.rows.filter(IS_RULED, IS_SETTLED)
        .group_by("session_key", "session_id")
        .agg(col("weight").mean(), agrees=(col("human") == col("status")).mean())
        .join(sessions.select("session_key", "end_ns"), on="session_key")
        .sort("end_ns", "session_key")
    )
    if labelled.is_empty():
        return None
    rows = labelled.filter(col("end_ns") // HOUR_NS >= max((since for since, _ in accepted), default=0))
    rows = rows.tail(_MOST_SESSIONS)
    size = max(LEAST_LABELS, -(-len(labelled) // _MOST_POINTS))
    points = [
        Point(from_ns(part["end_ns"][0]), from_ns(part["end_ns"][-1] + HOUR_NS), _level(part))
        for part in labelled.iter_slices(size)
    ]
    name, whole = f"{check.name} agreement with people", _level(rows) if len(rows) else None
    metric = Metric(service, name, "share", "steady", whole, points[-1].level, None, None, points)
    if len(rows) < 2 * LEAST_ON_A_SIDE:
        metric.state, metric.note = "not enough data", f"{len(rows)} of {2 * LEAST_ON_A_SIDE} labelled sessions"
    if (split := fall(rows["agrees"].to_numpy(), rows["weight"].to_numpy(), _FALSE_ALARMS)) is None:
        return metric, []
    before, after = rows[:split], rows[split:]
    rise = fall(-after["agrees"].to_numpy(), after["weight"].to_numpy(), 0.05)
    has_ended = rise is not None and _level(after[rise:]).high >= _level(before).value
    low = after[:rise] if has_ended else after
    if _level(before).value - _level(low).value < _SMALLEST_FALL:
        return metric, []
    began, raised = (from_ns(low["end_ns"][index]) for index in (0, LEAST_ON_A_SIDE - 1))
    examples = [
        Example(session_id, from_ns(end_ns), agrees, "people and the check differ")
        for session_id, end_ns, agrees in low.filter(col("agrees") < 1)
        .select("session_id", "end_ns", "agrees")
        .tail(3)
        .rows()
    ]
    alarm = Alarm(
        id="",
        service=service,
        metric=name,
        series=series_of(check),
        check=check.name,
        unit="share",
        direction="worse",
        state="recovered" if has_ended else "standing",
        began=began,
        raised=raised,
        ended=from_ns(after["end_ns"][len(low)]) if has_ended else None,
        before=_level(before),
        after=_level(low),
        origin="judge",
        causes=[],
        examples_before=[],
        examples_after=examples,
    )
    alarm.summary = words.summary(alarm)
    alarm.explanation = (
        "The check's verdicts have become less like people's, so its pass rate says less than it did. "
        "`spanvet calibrate` lists the disagreements."
    )
    if not has_ended:
        metric.state, metric.baseline, metric.recent = "worse", alarm.before, alarm.after
    return metric, [alarm]


def _level(rows: pl.DataFrame) -> Level:
    found = level(rows["agrees"].to_numpy(), rows["weight"].to_numpy(), "share")
    assert found is not None
    return found
