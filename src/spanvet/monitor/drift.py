"""Builds the drift report from stored sessions and scores. Nothing in it depends on when earlier ones were built."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from spanvet.checks.base import Check
from spanvet.checks.engine import Selection
from spanvet.checks.scope import named
from spanvet.embeddings import Embeddings
from spanvet.endpoints import EndpointError
from spanvet.labels import correction
from spanvet.labels.drawing import random_plans
from spanvet.monitor import agreement, drift_state, metrics, metrics_topics, objectives
from spanvet.monitor import report_words as words
from spanvet.monitor.dates import is_well_dated
from spanvet.monitor.drift_metric import RECENT_HOURS, Watcher
from spanvet.monitor.metrics import FIELD, HOUR_NS, Source
from spanvet.monitor.report import STATES, Alarm, Metric, ObjectiveAlert, Report
from spanvet.monitor.settings import Drift, Objective
from spanvet.stats.changes import Rules
from spanvet.store import Store
from spanvet.store.removal import outlived
from spanvet.store.table import Table
from spanvet.times import from_ns, to_ns
from spanvet.wording import counted

col = pl.col


@dataclass(frozen=True)
class Job:
    checks: Sequence[Check]
    settings: Drift
    objectives: Sequence[Objective]
    embeddings: Embeddings | None
    selection: Selection  # its `until_ns` is the time that the report is as of


def run(store: Store, items: Table, job: Job, accept: bool | Collection[str]) -> Report:
    """Builds the report and, if it is about the present, stores its alarms."""
    if not store.writable or job.selection.until_ns is not None:
        report = _build(store, items, job)
        report.notes += [] if store.writable else ["The store is read-only here, so nothing new was scored."]
        return report
    with store.lock("drift"):
        if accept:
            drift_state.accept(store, _build(store, items, job), None if accept is True else accept)
        report = _build(store, items, job)
        drift_state.save(store, report, job.selection.service)
    return report


def _build(store: Store, items: Table, job: Job) -> Report:
    settings = job.settings
    attributes = [*(settings.release_attributes or []), *(settings.attributes or [])]
    sessions = metrics.read_sessions(items, job.selection, attributes)
    sessions = sessions.filter(~col("session_key").is_in(outlived(store)))
    found_count, sessions = len(sessions), sessions.filter(is_well_dated(sessions["end_ns"])).drop("start_ns")
    misdated = found_count - len(sessions)
    # The spans' clock may be ahead of ours.
    now = max(time.time_ns(), sessions["end_ns"][-1] if len(sessions) else 0)
    settled = min(now, job.selection.until_ns or now) - settings.settle // timedelta(microseconds=1) * 1000
    sessions = sessions.head(sessions["end_ns"].search_sorted(settled - settled % objectives.TICK_NS))
    report = Report(sessions=len(sessions), false_alarms=settings.false_alarms)
    if misdated:
        report.notes.append(f"Left out for dates that cannot be right: {counted(misdated, 'session')}.")
    surveyed = metrics.survey(store.scores.refresh(), job.checks)
    alarms: list[Alarm] = []
    alerts: list[ObjectiveAlert] = []
    report.services = sorted(sessions["service"].unique())
    for service in report.services:
        own = sessions if len(report.services) == 1 else sessions.filter(col("service") == service)
        own = own.with_row_index("row").with_columns(hour=col("end_ns") // HOUR_NS)
        found = _Service(store, items, job, service, own, report)
        alarms += found.watch(surveyed.filter(col("service") == service), settled // HOUR_NS)
        alerts += found.assess()
    drift_state.give_ids(store, [*alarms, *alerts])

    report.alarms = _grouped([alarm for alarm in alarms if alarm.state == "standing"])
    past = [_grouped([alarm for alarm in alarms if alarm.state == state]) for state in ("recovered", "accepted")]
    report.past_alarms = sorted(past[0] + past[1], key=lambda alarm: alarm.raised, reverse=True)
    alerts.sort(key=lambda alert: alert.raised, reverse=True)
    report.objective_alerts = [alert for alert in alerts if alert.state == "standing"]
    report.past_objective_alerts = [alert for alert in alerts if alert.state != "standing"]
    if len(sessions):
        report.since, report.until = from_ns(sessions["end_ns"][0]), from_ns(sessions["end_ns"][-1])
        absent = [name for name in attributes if sessions[FIELD + name].null_count() == len(sessions)]
        report.notes += [f"No session has the attribute {name}, so it cannot be found as a cause." for name in absent]
        unmatched = {objective.service for objective in job.objectives} - {None, *report.services}
        if not job.selection.service:
            report.notes += [f"An objective names the service {name}, which has no session." for name in unmatched]
    elif job.selection.service:
        report.notes.append(
            f"Only the service {job.selection.service} was looked for. `spanvet doctor` lists them all."
        )
    if not job.checks:
        report.notes.append("There are no checks, so no pass rate is watched. `spanvet suggest` proposes some.")
    report.state, report.verdict = report.worst_state(), words.verdict(report)
    return report


@dataclass
class _Service:
    store: Store
    items: Table
    job: Job
    name: str
    sessions: pl.DataFrame
    report: Report
    _last_read: tuple[Check, pl.DataFrame] | None = None

    def _verdicts(self, check: Check) -> pl.DataFrame:
        """Only one check's are in memory at a time."""
        if self._last_read is None or self._last_read[0] is not check:
            self._last_read = check, metrics.verdicts(self.store.scores, check, self.sessions)
        return self._last_read[1]

    def _is_watched(self, metric: str) -> bool:
        ignored = self.job.settings.ignore
        return not ignored or not pl.select(named(pl.lit(metric), ignored)).item()

    def _sources(self, surveyed: pl.DataFrame, end_hour: int) -> list[Source]:
        checks = [c for c in self.job.checks if not c.service or pl.select(named(pl.lit(self.name), c.service)).item()]
        sources = [*metrics.of_checks(checks, surveyed, self._verdicts), *metrics.built_in(self.sessions)]
        if self.job.embeddings and self._is_watched(metrics_topics.PREFIX):
            cache = self.store.cache if self.store.writable else None
            try:
                whole_hours = self.sessions.filter(col("hour") < end_hour)
                sources += metrics_topics.sources(self.items, whole_hours, self.job.embeddings, cache)
            except EndpointError as error:
                self.report.notes.append(f"What the users of {self.name} ask about was not looked at: {error}.")
        return [source for source in sources if self._is_watched(source.name)]

    def watch(self, surveyed: pl.DataFrame, settled_hour: int) -> list[Alarm]:
        settings, end_hour = self.job.settings, min(settled_hour, self.sessions["hour"][-1] + 1)
        sources, pinned = self._sources(surveyed, end_hour), settings.baseline
        rules = Rules(
            budget=settings.false_alarms,
            first_hours=sorted(source.first_hour for source in sources if source.first_hour is not None),
            smallest_ratio=settings.smallest_change,
            smallest_share=settings.smallest_points / 100,
            warm_up_hours=math.ceil(settings.warm_up / timedelta(hours=1)),
            pinned=(to_ns(pinned.since) // HOUR_NS, to_ns(pinned.until) // HOUR_NS) if pinned else None,
        )
        watcher = Watcher(self.name, self.sessions, end_hour, self.store.scores, settings, rules)
        accepted, alarms = drift_state.accepted(self.store), []
        for source in sources:
            levels = [level for level in accepted.get((self.name, source.series), []) if level[1] <= end_hour]
            metric, found = watcher.examine(source, levels)
            if source.check:
                recent = self._verdicts(source.check).filter(
                    col("hour").is_between(end_hour - RECENT_HOURS, end_hour - 1)
                )
                metric.counts = recent.select("pass", "fail", "unknown", "error").sum().row(0, named=True)
                if source.check.level != "session":
                    metric.note = metric.note or "the mean of each session's own, unlike in `spanvet eval`"
            self.report.metrics.append(metric)
            alarms += found
            if source.check and source.unit == "share" and random_plans(self.store, source.check.name):
                alarms += self._against_labels(source.check, metric, found, end_hour)
        return alarms

    def _against_labels(self, check: Check, rate: Metric, alarms: list[Alarm], end_hour: int) -> list[Alarm]:
        """Corrects a recent pass rate, and watches the check's agreement with people."""
        correction.keep_up(self.store, self.items, [check])
        corrector = correction.Corrector(self.store, self.items, check.name, check.version)
        standing = [to_ns(alarm.began) // HOUR_NS for alarm in alarms if alarm.state == "standing"]
        recent = self.sessions.filter(
            col("hour").is_between(max(standing, default=end_hour - RECENT_HOURS), end_hour - 1)
        )
        rate.corrected = corrector.of_sessions(col("session_key").is_in(recent["session_key"].implode()))
        accepted = drift_state.accepted(self.store).get((self.name, agreement.series_of(check)), [])
        watched = agreement.watch(corrector, check, self.name, self.sessions, accepted)
        if watched is None or not self._is_watched(watched[0].name):
            return []
        self.report.metrics.append(watched[0])
        return watched[1]

    def assess(self) -> list[ObjectiveAlert]:
        checks, alerts = {check.name: check for check in self.job.checks}, []
        for objective in self.job.objectives:
            if objective.service in (None, self.name):
                check, latest_ns = checks[objective.check], self.sessions["end_ns"][-1]
                status, found = objectives.assess(objective, check, self.name, self._verdicts(check), latest_ns)
                self.report.objectives.append(status)
                alerts += found
        return alerts


def _grouped(alarms: Sequence[Alarm]) -> list[Alarm]:
    """Orders alarms by how much they matter, and puts behind each the others that seem to be the same event."""

    def weight(alarm: Alarm) -> tuple[int, bool, bool, bool, float]:
        error = math.hypot(*(level.high - level.low for level in (alarm.before, alarm.after)))
        clarity = abs(alarm.after.value - alarm.before.value) / (error or 1e-12)
        # In a mix of tools or topics, what grew says more than what gave way to it.
        gave_way = alarm.direction == "changed" and alarm.after.value < alarm.before.value
        return STATES.index(alarm.direction), alarm.check is None, alarm.unit != "share", gave_way, -clarity

    groups: list[list[Alarm]] = []
    for alarm in sorted(alarms, key=weight):
        if group := next((group for group in groups if _is_one_event(group[0], alarm)), None):
            alarm.follows = group[0].id
            group.append(alarm)
        else:
            groups.append([alarm])
    return [alarm for group in groups for alarm in group]


def _is_one_event(one: Alarm, other: Alarm) -> bool:
    """They share a cause; or one has none, and they began together, as far as a change that was slow to show tells."""
    if one.service != other.service or "judge" in (one.origin, other.origin):
        return False
    doubt = timedelta(hours=3) + max(alarm.raised - alarm.began for alarm in (one, other))
    causes, others = ({(cause.field, cause.value) for cause in alarm.causes} for alarm in (one, other))
    if causes and others:
        return bool(causes & others) and abs(one.began - other.began) <= doubt + timedelta(days=3)
    return abs(one.began - other.began) <= doubt
