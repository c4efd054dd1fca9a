"""spanvet.yaml."""

from __future__ import annotations

import operator
import os
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from spanvet.checks import Checks
from spanvet.checks.budget import Duration
from spanvet.checks.custom import checks_in
from spanvet.checks.judges import JudgeModel
from spanvet.documents import Settings, as_list, folder_of, mistake, not_among, read_yaml, spelled
from spanvet.embeddings import Embeddings
from spanvet.ingest.redaction import follow
from spanvet.ingest.redaction.settings import Redact
from spanvet.models import ChatModel
from spanvet.monitor.destinations import Destination
from spanvet.monitor.export import Export
from spanvet.monitor.schedule import Schedule
from spanvet.monitor.settings import Drift, Objective
from spanvet.runs.agent import Agent
from spanvet.runs.gate import Gate
from spanvet.sessions import remember_settings
from spanvet.store import Store

DEFAULT_PATH = Path("spanvet.yaml")
Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]
T = TypeVar("T")
_DEFAULTS = ("embeddings", "judge")  # the sections that stand in for a check's own setting of that name


class Price(Settings):
    """US dollars per million tokens."""

    input: Dollars
    """For input tokens."""
    output: Dollars
    """For output tokens, reasoning included."""
    cache_read: Dollars | None = None
    """For input read from a cache. Without it, such tokens cost as other input."""
    cache_write: Dollars | None = None
    """For input written to a cache. Without it, such tokens cost as other input."""


class Config(Settings):
    checks: Checks = Field(default_factory=list)
    """What must hold. Each entry has a `type`."""
    python: str | list[str] | None = None
    """Python files whose `@spanvet.check` functions are checks too."""
    embeddings: Embeddings | None = None
    """The embedding model, for the checks that need one and name none."""
    judge: JudgeModel | None = None
    """The model that transcripts are sent to, for the judges that name none."""
    agent: Agent | None = None
    """What `spanvet run` tests."""
    user_model: ChatModel | None = None
    """The model that plays the user, in the cases that have a goal."""
    gate: Gate = Field(default_factory=Gate)
    """What `spanvet run` and `spanvet eval` must find, or else exit with status 1."""
    prices: dict[str, Price] = Field(default_factory=dict)
    """Your own prices, by model name or by a pattern with `*`. They replace the listed ones."""
    attributes: dict[str, str | list[str]] = Field(default_factory=dict)
    """Your own attribute names for the facts that spanvet reads, such as `session: app.chat_id`."""
    drift: Drift = Field(default_factory=Drift)
    """What `spanvet drift` takes for a change, and where it looks for the cause."""
    objectives: list[Objective] = Field(default_factory=list)
    """Pass rates to keep, each with an error budget."""
    idle: Duration = Field(default_factory=lambda: timedelta(minutes=5))
    """`spanvet serve` scores a session once no span has arrived for it for this long: by default `5m`."""
    schedule: Schedule | None = None
    """When `spanvet serve` looks for alarms and writes reports."""
    alerts: list[Destination] = Field(default_factory=list)
    """Where alarms are sent."""
    export: Export | None = None
    """Where scores are sent as OpenTelemetry events."""
    redact: Redact | None = None
    """What is replaced by a placeholder before it is stored."""
    retention: Duration | None = None
    """Delete a session this long after its last span arrived, such as `90d`. By default, all are kept."""

    @model_validator(mode="after")
    def _retention_is_meant(self) -> Config:
        if self.retention is not None and self.retention < timedelta(days=1):
            raise mistake("must be at least 1d. `m` means minutes, so write three months as 90d", "retention")
        if self.retention and (cut := [one.check for one in self.objectives if one.window > self.retention]):
            raise mistake(f"is shorter than the window of the objective on {cut[0]!r}", "retention")
        return self

    @model_validator(mode="after")
    def _reports_can_be_sent(self) -> Config:
        if self.schedule and not self.alerts and any(report.send for report in self.schedule.reports):
            raise mistake("a report has `send: true`, but `alerts` lists no destination", "schedule")
        return self

    @field_validator("alerts", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [] if value is None else as_list(value)

    @field_validator("checks", "drift", "objectives", "gate", "prices", "attributes", mode="before")
    @classmethod
    def _empty_section(cls, value: Any, info: Any) -> Any:
        return ([] if info.field_name in ("checks", "objectives") else {}) if value is None else value

    @field_validator("attributes")
    @classmethod
    def _known_facts(cls, mapped: dict[str, str | list[str]]) -> dict[str, list[str]]:
        from spanvet.sessions.dialects.base import Fact

        for fact in mapped:
            if spelled(fact) not in get_args(Fact):
                raise not_among("fact", fact, get_args(Fact), fact)
        return {spelled(fact): [names] if isinstance(names, str) else names for fact, names in mapped.items()}

    @model_validator(mode="after")
    def _with_all_checks(self, info: ValidationInfo) -> Config:
        checks = {check.name: check for check in self.checks}
        for file in [self.python] if isinstance(self.python, str) else self.python or []:
            try:
                for check in checks_in(folder_of(info) / file):
                    if checks.setdefault(check.name, check) is not check:
                        raise ValueError(f"{file} has a check named {check.name!r}, and so does another place")
            except ValueError as error:
                raise mistake(str(error), "python") from None
        for objective in self.objectives:
            if objective.check not in checks:
                names = ", ".join(checks) or "none"
                raise mistake(f"no check is named {objective.check!r}. The checks are: {names}", "objectives")
        self.__dict__["checks"] = self.supplied(list(checks.values()))
        return self

    def supplied(self, value: T) -> T:
        """Checks or cases, or a list of them, with this config's sections wherever a check lacks its own."""
        if isinstance(value, list | tuple):
            items = [self.supplied(item) for item in value]
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        if isinstance(value, JudgeModel):
            return value.under(self.judge)
        if not isinstance(value, Settings):
            return value
        own = {name: getattr(value, name) for name in type(value).model_fields}
        new = {
            name: getattr(self, name) if name in _DEFAULTS and setting is None else self.supplied(setting)
            for name, setting in own.items()
        }
        if not (changed := {name: setting for name, setting in new.items() if setting is not own[name]}):
            return value
        copy = value.model_copy(update=changed)
        vars(copy).pop("version", None)
        return copy


def load(path: str | os.PathLike[str] | None, store: Store | None = None, text: str | None = None) -> Config:
    """Reads a config, and tells `store` how it wants spans read. With no path, a missing spanvet.yaml is empty."""
    if path is None and not DEFAULT_PATH.exists():
        return Config()
    if store:  # first, so that its redaction holds even if another section has a mistake
        follow(store, Path(path or DEFAULT_PATH), None if text is None else text.encode())
    document = read_yaml(Path(path or DEFAULT_PATH), text)
    config = Config() if document.value is None else document.as_model(Config)
    if store:
        remember_settings(store, document.path, config.model_dump(include={"prices", "attributes"}))
    return config
