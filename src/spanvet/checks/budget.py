"""Limits on time, tokens, money, calls and errors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import BeforeValidator, Field, NonNegativeInt, PlainSerializer, model_validator

from spanvet.checks.actions.calls import MOST_EVIDENCE
from spanvet.checks.base import FAIL, PASS, UNKNOWN, Check, verdicts
from spanvet.checks.scope import Scope
from spanvet.documents import Dollars
from spanvet.errors import SpanvetError
from spanvet.sessions.totals import usage
from spanvet.times import parse_duration

col = pl.col


def _duration(given: Any) -> timedelta:
    try:
        return given if isinstance(given, timedelta) else parse_duration(str(given))
    except SpanvetError as error:
        raise ValueError(str(error)) from None


def _share(given: Any) -> Any:
    return float(given.strip()[:-1]) / 100 if isinstance(given, str) and given.strip().endswith("%") else given


Duration = Annotated[
    timedelta,
    BeforeValidator(_duration, json_schema_input_type=str),
    PlainSerializer(lambda time: f"{time.total_seconds():f}s"),
]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_share, json_schema_input_type=float | str)]


def _summed(calls: pl.DataFrame, *parts: pl.Expr) -> pl.DataFrame:
    """The sum of the known parts, which is the least that the total can be, and if all are known the most too."""
    marked = calls.select(
        "subject", part=pl.sum_horizontal(parts), is_open=pl.any_horizontal(part.is_null() for part in parts)
    )
    sums = marked.group_by("subject").sum().with_columns(least=col("part").cast(pl.Float64).round(12))
    return sums.select("subject", "least", most=pl.when(col("is_open") == 0).then("least"))


def _usage(scope: Scope, *names: str) -> pl.DataFrame:
    return _summed(scope.model_calls, *map(usage, names))


def _failures(calls: pl.DataFrame, *, as_share: bool = False) -> pl.DataFrame:
    counts = calls.group_by("subject").agg(
        least=col("failed").sum(), open=col("failed").null_count(), calls=pl.len() if as_share else 1
    )
    return counts.select("subject", least=col("least") / col("calls"), most=(col("least") + col("open")) / col("calls"))


def _count(items: pl.DataFrame) -> pl.DataFrame:
    return items.group_by("subject").len("least").with_columns(most="least")


def _timed(scope: Scope, *, with_pauses: bool) -> pl.DataFrame:
    """In seconds. Without pauses, it is the time in which any turn, or any step of the chosen agent, was running."""
    if scope.level == "step":
        pieces = scope.subjects
    elif scope.agents:
        pieces = scope.steps.filter("has_span")
    else:
        pieces = scope.within(scope.items.filter(item="trace"))
    pieces = pieces.select("subject", "start_ns", "end_ns", "duration_ms").sort("subject", "start_ns")
    covered = col("end_ns").cum_max().shift().over("subject")
    start = pl.coalesce(covered, "start_ns") if with_pauses else pl.max_horizontal(covered, "start_ns")
    added = pl.when(col("duration_ms").is_not_null()).then((col("end_ns") - start).clip(0))
    seconds = (col("least", "most") / 1e9).round(9)
    return _summed(pieces.with_columns(added=added), col("added")).with_columns(seconds)


def _both(scope: Scope) -> pl.DataFrame:
    return pl.concat([calls.select("subject", "failed", "span_id") for calls in (scope.tool_calls, scope.model_calls)])


@dataclass(frozen=True)
class Measure:
    """`bounds` gives `least` and `most` (NULL if there is no telling) for the subjects that have any."""

    words: str
    unit: str
    bounds: Callable[[Scope], pl.DataFrame]
    source: Literal["time", "model", "tool", "share"]
    failing: Callable[[Scope], pl.DataFrame] | None = None

    def shown(self, number: pl.Expr) -> pl.Expr:
        digits = (number * (100 if self.unit == "{}%" else 1)).round(2 if self.unit == "{}%" else 6)
        return pl.format(self.unit, digits.cast(pl.String).str.strip_suffix(".0"))


MEASURES = {
    "max_latency": Measure("latency", "{} s", lambda scope: _timed(scope, with_pauses=False), "time"),
    "max_duration": Measure("duration", "{} s", lambda scope: _timed(scope, with_pauses=True), "time"),
    "max_turns": Measure("turns", "{}", lambda scope: _count(scope.replies), "time"),
    "max_tokens": Measure("tokens", "{}", lambda scope: _usage(scope, "input_tokens", "output_tokens"), "model"),
    "max_input_tokens": Measure("input tokens", "{}", lambda scope: _usage(scope, "input_tokens"), "model"),
    "max_output_tokens": Measure("output tokens", "{}", lambda scope: _usage(scope, "output_tokens"), "model"),
    "max_cost_usd": Measure("cost", "${}", lambda scope: _usage(scope, "cost_usd"), "model"),
    "max_model_calls": Measure("model calls", "{}", lambda scope: _count(scope.model_calls), "model"),
    "max_tool_calls": Measure("tool calls", "{}", lambda scope: _count(scope.tool_calls), "tool"),
    "max_model_errors": Measure(
        "model errors", "{}", lambda scope: _failures(scope.model_calls), "model", lambda scope: scope.model_calls
    ),
    "max_tool_errors": Measure(
        "tool errors", "{}", lambda scope: _failures(scope.tool_calls), "tool", lambda scope: scope.tool_calls
    ),
    "max_error_rate": Measure(
        "error rate", "{}%", lambda scope: _failures(_both(scope), as_share=True), "share", _both
    ),
}


def measured(scope: Scope, key: str) -> pl.DataFrame:
    """For each subject, the `least` and the `most` that a measure can be, and the `gap` that keeps them apart."""
    measure = MEASURES[key]
    bounds = measure.bounds(scope).select("subject", col("least", "most").cast(pl.Float64), is_seen=True)
    subjects = scope.subjects.select("subject", "session_key", "complete", "tools_known")
    # A step's own span says how long it took, whatever else is missing.
    gap: Any = pl.when(~col("complete") & (measure.source != "time" or scope.level != "step")).then(
        pl.lit("spans are missing")
    )
    if measure.source == "model":
        traced = scope.items.select(col("session_key").filter(col("kind") == "model")).to_series()
        gap = gap.when(~col("session_key").is_in(traced.implode())).then(pl.lit("the spans show no model call"))
    elif measure.source != "time":
        gap = gap.when(~col("tools_known")).then(pl.lit("there were tool calls that the spans don't show"))
    is_bounded = col("gap").is_null()
    subjects = subjects.with_columns(gap=gap).join(bounds, on="subject", how="left", maintain_order="left")
    unknown = {"max_cost_usd": "a model call has no price or no token count"}.get(key, "the spans lack a part of it")
    return subjects.select(
        "subject",
        least=pl.when(is_bounded | (measure.source != "share")).then("least").fill_null(0),
        most=pl.when(is_bounded).then(pl.when("is_seen").then("most").otherwise(0)),
        gap=col("gap").fill_null("the spans don't show which calls failed" if measure.failing else unknown),
    )


class Budget(Check):
    """Time, tokens, cost, calls and errors stay within limits. A limit itself is still within."""

    type: Literal["budget"] = "budget"
    max_latency: Duration | None = None
    """The time that the agent took, such as `5s`. In a session, the pauses between turns do not count."""
    max_duration: Duration | None = None
    """The time from start to end, such as `10m`, with the pauses between turns."""
    max_turns: NonNegativeInt | None = None
    """Turns in a session."""
    max_tokens: NonNegativeInt | None = None
    """Input and output tokens together."""
    max_input_tokens: NonNegativeInt | None = None
    """Input tokens, the cached ones included."""
    max_output_tokens: NonNegativeInt | None = None
    """Output tokens."""
    max_cost_usd: Dollars | None = None
    """The cost of the model calls, in US dollars."""
    max_model_calls: NonNegativeInt | None = None
    """Model calls, the failed ones included."""
    max_tool_calls: NonNegativeInt | None = None
    """Tool calls, the failed ones included."""
    max_model_errors: NonNegativeInt | None = None
    """Model calls that failed."""
    max_tool_errors: NonNegativeInt | None = None
    """Tool calls that failed."""
    max_error_rate: Share | None = None
    """The share of model and tool calls that failed, such as `5%` or 0.05."""

    @model_validator(mode="after")
    def _has_limit(self) -> Budget:
        if not self._limits():
            raise ValueError(f"a budget needs a limit. Valid: {', '.join(MEASURES)}")
        return self

    def counts_turns(self) -> bool:
        return self.max_turns is not None or super().counts_turns()

    def _limits(self) -> dict[str, float]:
        given = {key: limit for key in MEASURES if (limit := getattr(self, key)) is not None}
        return {key: limit.total_seconds() if isinstance(limit, timedelta) else limit for key, limit in given.items()}

    def reads_text(self) -> bool:
        return False

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        """Each limit gets a verdict. The worst decides, and those that share it give the reason."""
        columns, failing, limits = [scope.subjects.select("subject")], [], self._limits()
        for key, limit in limits.items():
            measure = MEASURES[key]
            bound, is_over = measure.shown(pl.lit(limit, pl.Float64)), col("least") > limit
            is_exact = col("least").eq_missing(col("most"))
            amount = pl.format(
                f"{measure.words}: {{}}{{}}",
                pl.when(is_exact).then(pl.lit("")).otherwise(pl.lit("at least ")),
                measure.shown(col("least")),
            )
            bounds = measured(scope, key)
            texts = {
                "over": pl.when(is_over).then(pl.format("{}, over the limit of {}", amount, bound)),
                "open": pl.when(~(col("most") <= limit).fill_null(False)).then(f"{measure.words}: " + col("gap")),
                "kept": pl.format("{}, within {}", amount, bound),
            }
            columns.append(bounds.select(text.alias(f"{kind} {key}") for kind, text in texts.items()))
            if measure.failing:
                over = col("subject").is_in(bounds.filter(is_over)["subject"].implode())
                failing.append(measure.failing(scope).select("subject", "failed", "span_id").filter("failed", over))
        over, open_, kept = (
            pl.concat_str((f"{kind} {key}" for key in limits), separator="; ", ignore_nulls=True)
            for kind in ("over", "open", "kept")
        )
        judged = pl.concat(columns, how="horizontal").select("subject", over=over, open=open_, kept=kept)
        if failing:
            spans = col("span_id").unique(maintain_order=True).head(MOST_EVIDENCE)
            judged = judged.join(pl.concat(failing).group_by("subject").agg(evidence=spans), on="subject", how="left")
        status = pl.when(col("over") != "").then(FAIL).when(col("open") != "").then(UNKNOWN).otherwise(PASS)
        reason = pl.when(col("over") != "").then("over").when(col("open") != "").then("open").otherwise("kept")
        return verdicts(judged, status, reason, evidence=col("evidence") if failing else None)
