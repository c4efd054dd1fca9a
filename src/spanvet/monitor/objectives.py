"""Objectives: the pass rate over a moving window, its error budget, and alerts when that burns."""

from __future__ import annotations

from datetime import timedelta

import polars as pl

from spanvet.checks.base import Check
from spanvet.monitor import report_words as words
from spanvet.monitor.report import ObjectiveAlert, ObjectiveStatus
from spanvet.monitor.settings import Objective
from spanvet.stats.burn import episodes
from spanvet.stats.levels import Level, share
from spanvet.times import from_ns

col = pl.col
MINUTE_NS = 60 * 10**9
TICK_MINUTES = 5
TICK_NS = TICK_MINUTES * MINUTE_NS


def assess(
    objective: Objective, check: Check, service: str, verdicts: pl.DataFrame, latest_ns: int
) -> tuple[ObjectiveStatus, list[ObjectiveAlert]]:
    """As of the service's last session, at `latest_ns`. The alerts have no ids yet."""
    allowed, window = 1 - objective.target, objective.window // timedelta(minutes=1)
    name = f"{check.name}: {objective.target * 100:g}% over {words.duration(objective.window)}"
    counted = verdicts.select(
        "weight",
        tick=(col("end_ns") // TICK_NS + 1) * TICK_MINUTES,
        failed=col("weight") * col("fail"),
        decided=col("weight") * (col("pass") + col("fail")),
    ).filter(col("decided") > 0)
    now = (latest_ns // TICK_NS + 1) * TICK_MINUTES

    def rate_over(minutes: int) -> Level | None:
        weight, _, failed, decided = (part.to_numpy() for part in counted.filter(col("tick") > now - minutes))
        return share(decided - failed, decided, decided.sum() ** 2 / (decided * weight).sum()) if len(weight) else None

    rate, today = rate_over(window), rate_over(24 * 60)
    used = None if rate is None else (1 - rate.value) / allowed
    is_missed = used is not None and used > 1 + 1e-9
    # Too few sessions to hold one allowed failure cannot show that the target is met.
    is_known = rate is not None and (rate.sessions * allowed >= 1 or rate.high < objective.target)
    status = ObjectiveStatus(
        name=name,
        service=service,
        check=check.name,
        target=objective.target,
        state="not enough data" if not is_known else "missed" if is_missed else "met",
        rate=rate,
        budget_used=used,
        burn_rate=None if today is None else (1 - today.value) / allowed,
        since=from_ns((now - window) * MINUTE_NS),
        until=from_ns(now * MINUTE_NS),
    )
    if counted.is_empty():
        return status, []
    alerts = []
    _, ticks, failures, decisions = (part.to_numpy() for part in counted)
    for episode in episodes(ticks, failures, decisions, allowed, window):
        # With no verdict left in its window, nothing burns.
        expiry = counted["tick"][-1] + window
        ended = expiry if episode.ended is None and expiry <= now else episode.ended
        alerts.append(
            ObjectiveAlert(
                id="",
                service=service,
                metric=name,
                series=f"{name}@{check.version} {episode.kind}",
                check=check.name,
                kind=episode.kind,
                state="standing" if ended is None else "recovered",
                began=from_ns((episode.raised - episode.minutes) * MINUTE_NS),
                raised=from_ns(episode.raised * MINUTE_NS),
                ended=None if ended is None else from_ns(ended * MINUTE_NS),
                burn_rate=episode.failure_rate / allowed,
                summary=words.burning(name, episode, allowed),
            )
        )
    return status, alerts
