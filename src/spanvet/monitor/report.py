"""What `spanvet.drift` returns. Its JSON form has the same fields."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from spanvet.stats.burn import Kind
from spanvet.stats.levels import Level
from spanvet.stats.rates import Corrected

Unit = Literal["share", "number", "tokens", "usd", "ms", "characters"]
Direction = Literal["worse", "changed", "better"]
Origin = Literal["agent", "traffic", "both", "unknown", "judge"]
State = Direction | Literal["steady", "not enough data"]
STATES: list[State] = ["worse", "changed", "better", "steady", "not enough data"]  # the most pressing first


@dataclass(frozen=True)
class Cause:
    field: str
    value: str
    # release: the agent's set-up changed. traffic: the mix of sessions changed. segment: only these sessions changed.
    kind: Literal["release", "traffic", "segment"]
    by_timing: bool  # it replaced the other values when the change began, so nothing else speaks for it
    part: float  # of the change, that it accounts for
    share_before: float  # of the sessions
    share_after: float
    inside_before: float | None  # the metric in those sessions
    inside_after: float | None
    outside_after: float | None  # and in the others
    first_seen: datetime


@dataclass(frozen=True)
class Example:
    session_id: str
    time: datetime
    value: float
    reason: str | None = None
    url: str | None = None


@dataclass
class Alarm:
    id: str  # stays the same as data grows
    service: str
    metric: str
    series: str  # what is measured; an edited check is another
    check: str | None
    unit: Unit
    direction: Direction
    state: Literal["standing", "recovered", "accepted"]
    began: datetime
    raised: datetime
    ended: datetime | None
    before: Level
    after: Level
    origin: Origin
    causes: list[Cause]
    examples_before: list[Example]
    examples_after: list[Example]
    follows: str | None = None  # the id of the alarm that leads its group
    summary: str = ""  # what changed, in a sentence
    explanation: str = ""  # and why


@dataclass(frozen=True)
class Point:
    start: datetime
    end: datetime
    level: Level


@dataclass
class Metric:
    service: str
    name: str
    unit: Unit
    state: State
    baseline: Level | None
    recent: Level | None  # since its standing alarm began, or else in the last seven days
    note: str | None
    counts: dict[str, int] | None  # of a check: its verdicts of the last seven days, by status
    points: list[Point]
    points_by_cause: list[Point] = field(default_factory=list)  # in the sessions of its alarm's first cause
    corrected: Corrected | None = None  # `recent`, for a pass rate that people have labelled a random sample for


@dataclass
class ObjectiveAlert:
    id: str  # stays the same as data grows
    service: str
    metric: str  # the objective's name
    series: str
    check: str
    kind: Kind
    state: Literal["standing", "recovered"]
    began: datetime  # the start of the window that showed it
    raised: datetime
    ended: datetime | None
    burn_rate: float  # when it was raised: the failure rate in that window over the allowed one
    summary: str


@dataclass
class ObjectiveStatus:
    name: str
    service: str
    check: str
    target: float
    state: Literal["met", "missed", "not enough data"]
    rate: Level | None
    budget_used: float | None  # 1 is all of it
    burn_rate: float | None  # in the last 24 hours
    since: datetime  # its window, which ends with the service's last session
    until: datetime


@dataclass
class Report:
    verdict: str = ""
    state: State = "not enough data"
    since: datetime | None = None  # the end of the first session that was looked at
    until: datetime | None = None  # and of the last
    sessions: int = 0
    services: list[str] = field(default_factory=list)
    false_alarms: float = 0.05
    alarms: list[Alarm] = field(default_factory=list)  # that stand: the worst first, each followed by its group
    past_alarms: list[Alarm] = field(default_factory=list)  # the latest first
    objectives: list[ObjectiveStatus] = field(default_factory=list)
    objective_alerts: list[ObjectiveAlert] = field(default_factory=list)  # that stand
    past_objective_alerts: list[ObjectiveAlert] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_alarming(self) -> bool:
        return bool(self.alarms or self.objective_alerts)

    def worst_state(self) -> State:
        states = [metric.state for metric in self.metrics]
        return "worse" if self.objective_alerts else min(states, key=STATES.index, default="not enough data")

    def metric_of(self, alarm: Alarm) -> Metric:
        return next(metric for metric in self.metrics if (metric.service, metric.name) == (alarm.service, alarm.metric))

    def groups(self) -> list[tuple[Alarm, list[Alarm]]]:
        """Each standing alarm that leads, with those that follow it."""
        leads = [alarm for alarm in self.alarms if alarm.follows is None]
        return [(lead, [alarm for alarm in self.alarms if alarm.follows == lead.id]) for lead in leads]
