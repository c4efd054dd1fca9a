"""The kept drift reports, as the pages show them. A page never builds one: it starts a chore, and shows the last."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

import polars as pl
from pydantic import TypeAdapter, ValidationError

from spanvet.monitor import report_words as words
from spanvet.monitor.drift_metric import RECENT_HOURS
from spanvet.monitor.objectives import TICK_NS
from spanvet.monitor.report import Alarm, Cause, Metric, ObjectiveStatus, Report
from spanvet.store import reports
from spanvet.times import from_ns, iso, parse_duration, to_ns
from spanvet.web.selection import Filter
from spanvet.web.snapshot import SEVERAL, Snapshot
from spanvet.web.visit import Visit

col = pl.col
_GOOD_SECONDS = 600
_SETTLING_SECONDS = 7200  # a report leaves out the latest sessions, so one that is later may differ without new spans
_STATES = ["worse", "changed", "better", "steady", "not enough data"]
_LISTS = ["alarms", "past_alarms", "objectives", "objective_alerts", "past_objective_alerts", "metrics"]
_NEEDS = {"cost per session": "cost", "latency per turn": "latency", "sessions with a tool error": "tool error"}


@dataclass(frozen=True)
class Watch:
    report: Report | None
    made: datetime | None
    day: date | None  # None for the current one
    days: list[date]
    needs_config: bool  # it watches checks, and the served config has none of them
    data: Snapshot

    @property
    def today(self) -> date:
        return datetime.now(UTC).date()

    def behind(self, metric: Metric | Alarm) -> Filter:
        """The sessions that a metric is measured on or, if it is a share of sessions, those that it counts."""
        name = metric.metric if isinstance(metric, Alarm) else metric.name
        found = Filter({"service": metric.service, "by": "end"})
        for check in self.data.checks:
            if name in (f"{check.name} pass rate", f"{check.name} score"):
                return found.but(check=check.name, status="decided")
        tool = name.removeprefix("sessions that call ")
        return found.but(has=_NEEDS.get(name), tool=tool if tool != name else None)

    def since(self, alarm: Alarm) -> Filter:
        assert self.report is not None
        until = alarm.ended or self.report.metric_of(alarm).points[-1].end
        return self.behind(alarm).but(since=iso(alarm.began), until=iso(until))

    def before(self, alarm: Alarm) -> Filter | None:
        """None if the normal level rests on something else than one stretch of time, as after an earlier alarm."""
        pinned = self.data.config.drift.baseline
        found = self.behind(alarm).but(
            since=iso(pinned.since) if pinned else None, until=iso(pinned.until if pinned else alarm.began)
        )
        return found if len(found.in_order(self.data, "newest")) == alarm.before.sessions else None

    def by_cause(self, alarm: Alarm, cause: Cause, *, has_it: bool) -> Filter:
        """Causes are looked for in the first days of an alarm."""
        found = self.since(alarm)
        until = min(found.window[1] or 0, to_ns(alarm.raised + timedelta(hours=RECENT_HOURS)))
        name = cause.field.removeprefix("service.") if cause.field in ("service.version", *SEVERAL) else "attribute"
        field = {name: cause.field, "value": cause.value} if name == "attribute" else {name: cause.value}
        return found.but(until=iso(from_ns(until)), **field, **{"not": None if has_it else name})

    def recent(self, metric: Metric) -> Filter:
        assert self.report is not None
        if alarm := next((alarm for alarm in self.report.alarms if self.report.metric_of(alarm) is metric), None):
            return self.since(alarm)
        until = metric.points[-1].end
        return self.behind(metric).but(since=iso(until - timedelta(hours=RECENT_HOURS)), until=iso(until))

    def window(self, objective: ObjectiveStatus) -> Filter:
        """The sessions in an objective's window, which ends with its service's last session in the report."""
        assert self.report is not None and self.report.until is not None
        last = to_ns(self.report.until)
        own = self.data.sessions.filter(col("service") == objective.service, col("run_id").is_null())
        last = own.select(col("end_ns").filter(col("end_ns") // 1000 <= last // 1000).max()).item() or last
        until = from_ns((last // TICK_NS + 1) * TICK_NS)
        since = until - parse_duration(objective.name.rpartition(" over ")[2])
        given = {"service": objective.service, "check": objective.check, "status": "decided", "by": "end"}
        return Filter(given | {"since": iso(since), "until": iso(until)})


@lru_cache(8)
def _read(kept: reports.Kept) -> Report | None:
    try:
        return TypeAdapter(Report).validate_json(kept.read())
    except ValidationError:  # of another release
        return None


def _scope(visit: Visit) -> str | None:
    """Beside real traffic, the demo has reports of its own."""
    return visit.data.left_out if visit.query.get("service") == visit.data.left_out else None


def look_again(visit: Visit, day: date | None = None, *, is_asked: bool = True) -> None:
    day, scope = day or datetime.now(UTC).date(), _scope(visit)
    visit.site.start_chore(day.isoformat(), *filter(None, [scope]), is_asked=is_asked)


def watch(visit: Visit, day: date | None = None) -> Watch:
    """The report of a day or, by default, the latest, which is renewed if it is out of date."""
    data, site, scope, service = visit.data, visit.site, _scope(visit), visit.query.get("service")
    kept = reports.listed(visit.store, scope)
    shown = kept.get(day) if day else next(iter(kept.values()), None)
    made, report = (shown.made, _read(shown)) if shown else (0, None)
    if report and not scope and data.left_out in report.services:
        report = None
    watched = {metric.name for metric in report.metrics if metric.counts is not None} if report else set()
    needs_config = bool(watched) and watched.isdisjoint(f"{check.name} pass rate" for check in data.config.checks)
    if not day and not needs_config and data.services:
        changed = max(visit.store.items().changed_at(), visit.store.scores.changed_at())
        is_old = time.time() - made > _GOOD_SECONDS and made < changed + _SETTLING_SECONDS
        is_of_past = bool(kept) and next(iter(kept)) < datetime.fromtimestamp(made, UTC).date()
        if not report or is_old or is_of_past or made < site.config_changed_at:
            look_again(visit, is_asked=False)
    if report and service and report.services != [service]:
        report = _of_service(report, service)
    return Watch(report, datetime.fromtimestamp(made, UTC) if report else None, day, list(kept), needs_config, data)


def _of_service(whole: Report, service: str) -> Report:
    report = replace(whole, services=[service])
    for name in _LISTS:
        setattr(report, name, [entry for entry in getattr(whole, name) if entry.service == service])
    states = ["not enough data", *(metric.state for metric in report.metrics)]
    report.state = "worse" if report.objective_alerts else min(states, key=_STATES.index)
    report.verdict = words.verdict(report)
    report.since = None  # the count of sessions is that of all services
    return report
