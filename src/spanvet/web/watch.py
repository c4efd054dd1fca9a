"""The kept drift reports, as the pages show them. A page never builds one: it starts a chore, and shows the last."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

from pydantic import TypeAdapter, ValidationError

from spanvet.monitor import report_words as words
from spanvet.monitor.drift_metric import RECENT_HOURS
from spanvet.monitor.report import Alarm, Cause, Metric, ObjectiveAlert, ObjectiveStatus, Report
from spanvet.monitor.session_facts import SEVERAL
from spanvet.store import reports
from spanvet.times import iso
from spanvet.web.selection import Filter
from spanvet.web.snapshot import Snapshot
from spanvet.web.visit import Visit

_GOOD_SECONDS = 600
_SETTLING_SECONDS = 7200  # a report leaves out the latest sessions, so one that is later may differ without new spans
_LISTS = ["alarms", "past_alarms", "objectives", "objective_alerts", "past_objective_alerts", "metrics"]
_MEASURED_ON = {
    "cost per session": {"has": "cost", "spans": "complete"},
    "input tokens per session": {"has": "tokens", "spans": "complete"},
    "output tokens per session": {"has": "tokens", "spans": "complete"},
    "turns per session": {"spans": "complete"},
    "sessions with a tool error": {"has": "tool error", "spans": "complete"},
    "latency per turn": {"has": "latency"},
    "reply length": {"has": "reply"},
}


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

    def behind(self, metric: Metric | Alarm) -> Filter | None:
        """The sessions that a metric is measured on or, if it is a share of sessions, those that it counts.

        None where no filter tells them: for a topic, and for a check's agreement with people.
        """
        name = metric.metric if isinstance(metric, Alarm) else metric.name
        found = Filter({"service": metric.service, "by": "end"})
        for check in self.data.checks:
            if name in (f"{check.name} pass rate", f"{check.name} score"):
                return found.but(check=check.name, status="decided")
        if (tool := name.removeprefix("sessions that call ")) != name:
            return found.but(tool=tool, spans="complete")
        return found.but(**_MEASURED_ON[name]) if name in _MEASURED_ON else None

    def _between(self, metric: Metric | Alarm, since: datetime | None, until: datetime) -> Filter | None:
        found = self.behind(metric)
        return found and found.but(since=iso(since) if since else None, until=iso(until))

    def _end(self, service: str) -> datetime:
        """Of the last hour that was looked at."""
        assert self.report is not None
        own = [metric for metric in self.report.metrics if metric.service == service and metric.points]
        return max(metric.points[-1].end for metric in [one for one in own if self.behind(one)] or own)

    def since(self, alarm: Alarm) -> Filter | None:
        return self._between(alarm, alarm.began, alarm.ended or self._end(alarm.service))

    def before(self, alarm: Alarm) -> Filter | None:
        """None if the normal level rests on something else than one stretch of time, as after an earlier alarm."""
        pinned = self.data.config.drift.baseline
        found = self._between(alarm, *((pinned.since, pinned.until) if pinned else (None, alarm.began)))
        return found if found and len(found.in_order(self.data, "newest")) == alarm.before.sessions else None

    def past(self, alarm: Alarm | ObjectiveAlert) -> Filter | None:
        """Of one that is over. For a check, only its failures."""
        if isinstance(alarm, Alarm):
            found = self.since(alarm)
            return found.but(status="fail") if found and alarm.check and alarm.direction == "worse" else found
        return _of_objective(alarm, alarm.began, alarm.ended).but(status="fail")

    def by_cause(self, alarm: Alarm, cause: Cause, *, has_it: bool) -> Filter | None:
        """Causes are looked for in the first days of an alarm."""
        until = min(self._end(alarm.service), alarm.raised + timedelta(hours=RECENT_HOURS))
        name = cause.field.removeprefix("service.") if cause.field in ("service.version", *SEVERAL) else "attribute"
        field = {name: cause.field, "value": cause.value} if name == "attribute" else {name: cause.value}
        found = self._between(alarm, alarm.began, until)
        return found and found.but(**field, **{"not": None if has_it else name})

    def recent(self, metric: Metric) -> Filter | None:
        assert self.report is not None
        if alarm := next((alarm for alarm in self.report.alarms if self.report.metric_of(alarm) is metric), None):
            return self.since(alarm)
        until = self._end(metric.service)
        return self._between(metric, until - timedelta(hours=RECENT_HOURS), until)

    def window(self, objective: ObjectiveStatus) -> Filter:
        return _of_objective(objective, objective.since, objective.until)


def _of_objective(objective: ObjectiveStatus | ObjectiveAlert, since: datetime, until: datetime | None) -> Filter:
    found = Filter({"service": objective.service, "check": objective.check, "status": "decided", "by": "end"})
    return found.but(since=iso(since), until=iso(until) if until else None)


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
    report.state, report.verdict = report.worst_state(), words.verdict(report)
    report.since = None  # the count of sessions is that of all services
    return report
