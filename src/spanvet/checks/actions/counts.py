"""Which tools were called, how often, and with what."""

from __future__ import annotations

from typing import Literal

import polars as pl
from pydantic import Field, JsonValue, NonNegativeInt, model_validator

from spanvet.checks.actions.calls import UNSURE, Action, OneTool, either, evidence, label, times
from spanvet.checks.base import Texts
from spanvet.checks.scope import Scope, named

col = pl.col


def _wanted(least: int, most: int | None) -> str:
    if most is None:
        return f"at least {least}"
    if least == most:
        return str(most or "none")
    return f"{least} to {most}" if least else f"at most {most}"


class CallRule(OneTool):
    """The base of the checks that need only know which calls fit."""

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        return self.decide(scope, self.among(self.calls(scope)), pl.lit(self.described()))

    def decide(self, scope: Scope, calls: pl.DataFrame, described: pl.Expr) -> pl.DataFrame:
        """The verdicts. `calls` come from `among`, and `described` words the call that a subject is to have."""
        raise NotImplementedError


class _Counted(CallRule):
    def bounds(self) -> tuple[int, int | None]:
        raise NotImplementedError

    def is_suspect(self) -> bool:
        return self.bounds()[0] == 0

    def decide(self, scope: Scope, calls: pl.DataFrame, described: pl.Expr) -> pl.DataFrame:
        (least, most), calls = self.bounds(), calls.with_columns(fits=col("fits") & col("counts"))
        near_miss = pl.when(~col("fits")).then(pl.format("; in call {}, {}", "position", "problem"))
        found = (
            calls.with_columns(near_miss=near_miss, span_id=pl.when(col("fits").fill_null(True)).then("span_id"))
            .group_by("subject")
            .agg(
                col("near_miss").first(ignore_nulls=True),
                sure=col("fits").sum(),
                unsure=col("fits").null_count(),
                evidence=evidence(),
            )
            .with_columns(col("evidence").list.drop_nulls())
        )
        sure, unsure = col("sure").fill_null(0), col("unsure").fill_null(0)
        too_many, may_be_too_many = (pl.lit(False),) * 2 if most is None else (sure > most, sure + unsure > most)
        holds = (
            pl.when(too_many | (sure + unsure < least)).then(False).when((sure >= least) & ~may_be_too_many).then(True)
        )
        reason = pl.concat_str(
            described,
            pl.when(sure == 0).then(pl.lit(" was not called")).otherwise(" was called " + times(sure)),
            pl.when(holds.ne_missing(True)).then(pl.lit(f", expected {_wanted(least, most)}")),
            pl.when(holds.is_null())
            .then(pl.format("; {} more may count, but the spans don't show the arguments or the outcome", unsure))
            .when((sure < least) | (sure == 0))
            .then("near_miss"),
            ignore_nulls=True,
        )
        return self.settle(scope, found, holds, reason, firm=holds if most is None else too_many)


class ToolCalled(_Counted):
    """A tool is called: at least once, or as often as the check says."""

    type: Literal["tool_called"] = "tool_called"
    times: NonNegativeInt | None = None
    """Exactly this many times."""
    min_times: NonNegativeInt | None = None
    """At least this many times: by default 1, or 0 if there is a `max_times`."""
    max_times: NonNegativeInt | None = None
    """At most this many times."""

    @model_validator(mode="after")
    def _possible(self) -> ToolCalled:
        if self.times is not None and (self.min_times, self.max_times) != (None, None):
            raise ValueError("give either `times`, or `min_times` and `max_times`")
        if self.max_times is not None and (self.min_times or 0) > self.max_times:
            raise ValueError("`min_times` is above `max_times`")
        if self.min_times == 0 and self.max_times is None:
            raise ValueError("`min_times: 0` always holds; add `max_times`")
        return self

    def bounds(self) -> tuple[int, int | None]:
        if self.times is not None:
            return self.times, self.times
        return self.min_times or int(self.max_times is None), self.max_times


class ToolNotCalled(_Counted):
    """A tool is never called, or never with these arguments or this outcome."""

    type: Literal["tool_not_called"] = "tool_not_called"

    def bounds(self) -> tuple[int, int | None]:
        return 0, 0


class ToolArgs(CallRule):
    """Each call of a tool has these arguments. It passes if the tool is not called."""

    type: Literal["tool_args"] = "tool_args"
    args: dict[str, JsonValue] = Field()
    """What the arguments must be: a value, or conditions such as `{contains: Amazon}`, for each name or path."""

    @model_validator(mode="after")
    def _can_fail(self) -> ToolArgs:
        if self.matcher() is None:
            raise ValueError("any arguments would pass; say in `args` what they must be")
        return self

    def decide(self, scope: Scope, calls: pl.DataFrame, described: pl.Expr) -> pl.DataFrame:
        judged = calls.rename({"fits": "obeys"})
        fault = pl.format("{}: {}", label(), col("problem").fill_null(UNSURE))
        return self.each_call(scope, judged, fault, f"no call of {either(self.tool)} has other arguments", firm=True)


class ToolsAllowed(Action):
    """No tool is called but these."""

    type: Literal["tools_allowed"] = "tools_allowed"
    tools: Texts
    """The tools that may be called. `*` stands for any text."""

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        judged = self.calls(scope).with_columns(obeys=named(col("name"), self.tools))
        return self.each_call(scope, judged, label() + " is not allowed", "only allowed tools were called", firm=True)
