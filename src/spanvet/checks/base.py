"""What all checks share: their common settings, their registry, and the shape of their verdicts."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import polars as pl
from pydantic import AfterValidator, BeforeValidator, Field, SerializeAsAny, ValidationInfo, model_validator

from spanvet.checks.sample import SampleOrRate
from spanvet.checks.scope import Kind, Level, Scope, attribute, named
from spanvet.credentials import without_secrets
from spanvet.documents import Settings, as_list, mistake, not_among, spelled
from spanvet.errors import SpanvetError

col = pl.col
Layer = Literal["rules", "facts", "judge"]
LAYERS: tuple[Layer, ...] = ("rules", "facts", "judge")
PASS, FAIL, UNKNOWN, ERROR, SKIPPED = (pl.lit(name) for name in ("pass", "fail", "unknown", "error", "skipped"))
VERDICTS = pl.Schema(
    {
        "subject": pl.UInt32(),
        "status": pl.String(),
        "score": pl.Float64(),
        "reason": pl.String(),
        "evidence": pl.List(pl.String),
    }
)
TYPES: dict[str, type[Check]] = {}


def _by_type(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, dict):
        return value
    name = next((value[key] for key in value if spelled(key) == "type"), None)
    if spelled(name) not in TYPES:
        raise not_among("check type", name, TYPES, "type")
    return TYPES[spelled(name)].model_validate(value, context=info.context)


# One text or several; a field's value is always a list.
Texts = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=str | list[str]), Field(min_length=1)]


class Check(Settings):
    """A subclass fixes `type`, adds its settings as fields, and implements `evaluate`."""

    default_layer: ClassVar[Layer] = "rules"
    # Raise it when the same settings would give other verdicts, and stored sessions are scored again.
    revision: ClassVar[int] = 1
    may_be_slow: ClassVar[bool] = False  # it runs the user's code, or a model
    reads_earlier_turns: ClassVar[bool] = False  # what they hold can excuse a later one

    type: str
    name: str = ""
    """Unique among the checks; by default the type."""
    description: str | None = None
    """What the check is for. Editing it changes no score."""
    level: Level = "session"
    """What gets a score: each session, each turn (`trace`) or each step."""
    step: Texts | None = None
    """At the step level: only steps with this name. `*` stands for any text."""
    kind: Kind | None = None
    """At the step level: only steps of this kind."""
    agent: Texts | None = None
    """Look only at what this agent did."""
    service: Texts | None = None
    """Skip the sessions of other services."""
    attributes: dict[str, Texts | bool] = Field(default_factory=dict)
    """Skip a session or turn unless each of these attributes, of its resource or its spans, has one of the values."""
    when: AnyCheck | None = None
    """Skip a subject unless this other check passes on it."""
    layer: Layer | None = None
    """In place of the type's own layer. On a test case, the judge layer sees only what passed the other two."""
    always: bool = False
    """On a test case, run this judge even if a cheaper check failed."""
    sample: SampleOrRate | None = None
    """Score only a share of the sessions, such as `10%`. Editing it changes no verdict. Cases are never sampled."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if isinstance(name := cls.model_fields["type"].default, str):
            TYPES[name] = cls

    @model_validator(mode="after")
    def _with_defaults(self) -> Check:
        self.__dict__["name"] = self.name or self.type
        if (self.step or self.kind) and self.level != "step":
            if "level" in self.model_fields_set:
                raise ValueError(f"`step` and `kind` choose steps, so the level must be step, not {self.level}")
            self.__dict__["level"] = "step"
        for part in self.parts():
            if part.sample:
                raise ValueError("a check inside another is sampled with it; set `sample` on the outer one")
            if part.level != self.level and (part.level == "step" or "level" in part.model_fields_set):
                raise ValueError(
                    "a check inside another works at the outer one's level; set `level`, `step` and `kind` there"
                )
        if self.level != "session" and self.counts_turns():
            raise ValueError("`max_turns` needs the level session")
        return self

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        """Returns `verdicts(...)` with one row for each of `scope.subjects`, in any order."""
        raise NotImplementedError

    def depends_on(self) -> str:
        """What else decides the verdicts, such as a file's hash or a function's source."""
        return ""

    def parts(self) -> list[Check]:
        """The checks inside this one."""
        return [self.when] if self.when else []

    def with_parts(self) -> list[Check]:
        """This check, and those inside it at any depth."""
        return [self, *(inner for part in self.parts() for inner in part.with_parts())]

    def gold_field(self) -> str | None:
        """The field that is to hold a case's gold answers, as long as it has none. Until then the check is skipped."""
        return None

    def wants_gold(self) -> bool:
        return self.gold_field() is not None or any(part.wants_gold() for part in self.parts())

    def reads_text(self) -> bool:
        """False spares loading `input` and `output`, except tools' arguments. They are then NULL."""
        return True

    def needs_text(self) -> bool:
        return self.reads_text() or any(part.needs_text() for part in self.parts())

    def is_cheap(self) -> bool:
        """Whether it is meant to see every session, so that its failures can guide the samples of others."""
        return self.sample is None and self.own_layer != "judge"

    def runs_alone(self) -> bool:
        """Whether it is kept apart from the other checks, so that it cannot hold them up."""
        return not self.is_cheap() or self.may_be_slow or any(part.runs_alone() for part in self.parts())

    def looks_back(self) -> bool:
        """Whether its verdict on a turn or a step leans on earlier turns."""
        return self.reads_earlier_turns or any(part.looks_back() for part in self.parts())

    def counts_turns(self) -> bool:
        """Whether it has a limit that one turn could never exceed."""
        return any(part.counts_turns() for part in self.parts())

    def calls_endpoint(self) -> bool:
        """Whether it asks a model elsewhere. Only one process can keep to that model's limits, and to a cap."""
        return any(part.calls_endpoint() for part in self.parts())

    @property
    def own_layer(self) -> Layer:
        return self.layer or max([self.default_layer, *(part.own_layer for part in self.parts())], key=LAYERS.index)

    @cached_property
    def version(self) -> str:
        """Changes with anything that could change a verdict."""
        inner = {key for key, value in self if any(isinstance(part, Check) for part in as_list(value))}
        settings = self.model_dump(
            mode="json", exclude={"name", "description", "sample", *inner}, exclude_defaults=True
        )
        settings |= dict.fromkeys(inner)  # their own versions stand for them
        described = [self.type, self.revision, settings, self.depends_on(), [part.version for part in self.parts()]]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:12]

    def verdicts_on(self, scope: Scope) -> pl.DataFrame:
        """`evaluate`, with the common settings applied. A check that breaks gives `error`."""
        settled = []

        def settle(found: pl.DataFrame) -> Scope:
            settled.append(found)
            return scope.without(found["subject"])

        for applies, why in self._filters():
            scope = settle(verdicts(scope.subjects.filter(~applies.fill_null(False)), SKIPPED, pl.lit(why)))
        if self.agent:
            absent = scope.subjects.join(scope.of_agent(self.agent).steps, on="subject", how="anti")
            is_sure = col("complete") & col("subject").is_in(scope.steps.drop_nulls("agent")["subject"].implode())
            names = " or ".join(self.agent)
            reason = (
                pl.when(is_sure)
                .then(pl.lit(f"{names} took no part"))
                .otherwise(pl.lit(f"the spans don't say whether {names} took part"))
            )
            scope = settle(verdicts(absent, pl.when(is_sure).then(SKIPPED).otherwise(UNKNOWN), reason)).of_agent(
                self.agent
            )
        if self.when:
            unmet = self.when.verdicts_on(replace(scope, excusing="fail")).filter(col("status") != "pass")
            status = col("status").replace("fail", "skipped")
            lead = (
                pl.when(status == "skipped")
                .then(pl.lit("does not apply"))
                .otherwise(pl.lit("can't tell if it applies"))
            )
            scope = settle(verdicts(unmet, status, pl.format("{}: {}", lead, "reason")))
        if not scope.subjects.is_empty():
            try:
                settled.append(self.evaluate(scope))
            except SpanvetError:
                raise
            except Exception as error:
                said = without_secrets(f"the check broke: {type(error).__name__}: {error}")
                settled.append(verdicts(scope.subjects, ERROR, pl.lit(said)))
        return pl.concat([VERDICTS.to_frame(), *settled])

    def _filters(self) -> list[tuple[pl.Expr, str]]:
        filters = (
            [(named(col("service"), self.service), f"the service is not {' or '.join(self.service)}")]
            if self.service
            else []
        )
        if self.gold_field():
            filters.append((pl.lit(False), "there is no gold answer"))
        for key, wanted in self.attributes.items():
            values = [json.dumps(wanted)] if isinstance(wanted, bool) else wanted
            filters.append((named(attribute(key), values), f"{key} is not {' or '.join(values)}"))
        return filters


AnyCheck = Annotated[SerializeAsAny[Check], BeforeValidator(_by_type)]
Check.model_rebuild()


def _distinct_names(checks: list[Check]) -> list[Check]:
    for name, count in Counter(check.name for check in checks).items():
        if count > 1:
            last = max(index for index, check in enumerate(checks) if check.name == name)
            raise mistake(f"{count} checks are named {name!r}; give each its own `name`", last)
    return checks


Checks = Annotated[list[AnyCheck], AfterValidator(_distinct_names)]


def verdicts(
    subjects: pl.DataFrame,
    status: pl.Expr,
    reason: pl.Expr,
    *,
    evidence: pl.Expr | None = None,
    score: pl.Expr | None = None,
) -> pl.DataFrame:
    """One verdict for each row. `evidence` lists span ids. By default the score is 1 for a pass and 0 for a fail."""
    given = {
        "subject": col("subject"),
        "status": status,
        "score": pl.when(status == "pass").then(1.0).when(status == "fail").then(0.0) if score is None else score,
        "reason": reason,
        "evidence": pl.lit(None) if evidence is None else evidence,
    }
    return subjects.select(given[name].cast(kind).alias(name) for name, kind in VERDICTS.items())
