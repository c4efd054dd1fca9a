"""What the checks on tool calls share. A truth value that the spans can't tell is NULL, as in SQL."""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import JsonValue, ValidationError, model_validator

from spanvet.checks import values
from spanvet.checks.base import FAIL, PASS, UNKNOWN, Check, Texts, verdicts
from spanvet.checks.scope import Scope, named
from spanvet.documents import Settings, mistake

col = pl.col
ArgsMatch = Literal["partial", "exact", "ignore"]
MOST_EVIDENCE = 20
UNSURE = "the spans lack the arguments or the outcome that would tell"
_LONG_BYTES = 10_000


def either(names: Sequence[str]) -> str:
    return " or ".join("any tool" if name == "*" else name for name in names)


def times(number: pl.Expr) -> pl.Expr:
    return pl.when(number == 1).then(pl.lit("once")).otherwise(pl.format("{} times", number))


def label() -> pl.Expr:
    """A call as a reason names it, with its `position` in the session."""
    return pl.format("{} (call {})", "name", "position")


def arguments(text: str | None) -> dict[str, Any] | None:
    """A call's arguments, or None if their names are not known."""
    value = values.parsed(text)
    return value if isinstance(value, dict) else None


def difference(matcher: values.Matcher, given: dict[str, Any] | None) -> str | None:
    """How arguments differ from those expected: "" if they match, and None if the spans can't tell."""
    if given is None:
        return None
    problem = matcher(given) or ""
    return None if values.is_open(problem) else problem


class ExpectedCall(Settings):
    """A tool call that is looked for."""

    tool: Texts
    """The tool's name, or several of which any will do. `*` stands for any text."""
    args: dict[str, JsonValue] | None = None
    """What the arguments must be: a value, or conditions such as `{contains: Amazon}`, for each name or path."""
    args_match: ArgsMatch | None = None
    """`partial` (the default) lets the call have more arguments; `exact` takes `args` as the literal whole."""
    failed: bool | None = None
    """False for a call that succeeded, true for one that failed."""

    def matcher(self, default: ArgsMatch = "partial") -> values.Matcher | None:
        """None if any arguments will do."""
        mode = self.args_match or default
        if self.args is None or mode == "ignore" or (mode == "partial" and not self.args):
            return None
        return values.matcher(self.args, exact=mode == "exact", any_element=self.is_suspect())

    def is_suspect(self) -> bool:
        """Whether such a call can only count against the agent. One element of `items[*]` then makes a call fit."""
        return False

    def validate_args(self, default: ArgsMatch, place: str | int) -> None:
        try:
            self.matcher(default)
        except ValidationError as error:
            problem = error.errors()[0]
            raise mistake(f"{problem['loc'][0]}: {problem['msg']}", place) from None

    def described(self) -> str:
        outcome = {None: "", True: "failed ", False: "successful "}[self.failed]
        has_args = self.args and self.args_match != "ignore"
        return f"{outcome}{either(self.tool)}" + (f" with {values.shown(self.args)}" if has_args else "")

    def among(self, calls: pl.DataFrame, compare: Callable[[pl.DataFrame], pl.Series] | None = None) -> pl.DataFrame:
        """The calls of this tool. `fits` is whether each is such a call, and `problem` says why not.

        `compare` gives the `difference` of each call's arguments, where they are not to be held against `args`.
        """
        calls = calls.filter(named(col("name"), self.tool))
        problem = pl.lit("")
        if compare:
            problem = pl.lit(compare(calls))
        elif matcher := self.matcher():
            problem = pl.lit(values.by_distinct(calls["input"], lambda text: difference(matcher, arguments(text))))
        if self.failed is not None:
            wrong = pl.lit("it succeeded" if self.failed else "it failed")
            is_settled = col("failed").is_not_null() | (problem != "")
            problem = pl.when(col("failed") != self.failed).then(wrong).when(is_settled).then(problem)
        return calls.with_columns(problem=problem, fits=problem == "")


class Action(Check):
    """The base of the checks on tool calls."""

    ignore_tools: Texts | None = None
    """Leave out the calls of these tools. `*` stands for any text."""
    ignore_failed: bool = False
    """Leave out the calls that failed."""

    def reads_text(self) -> bool:
        return False

    def watched(self) -> Sequence[str]:
        """The tools' names whose misspelling could go unnoticed."""
        return ()

    def calls(self, scope: Scope) -> pl.DataFrame:
        """The subjects' calls. `counts` is NULL for one that is to be left out if it failed, which is not known."""
        is_cut = col("truncated") & (
            col("input").str.contains("…", literal=True) | (col("input").str.len_bytes() > _LONG_BYTES)
        )
        calls = scope.tool_calls.select(
            *("subject", "name", "failed", "position", "span_id", "began_ns", "ended_ns"),
            input=pl.when(~is_cut).then("input") if scope.tool_calls["truncated"].any() else "input",
            counts=~col("failed") if self.ignore_failed else True,
        )
        if self.ignore_tools:
            calls = calls.filter(~named(col("name"), self.ignore_tools))
        return calls.filter(col("counts").fill_null(True)) if self.ignore_failed else calls

    def settle(
        self, scope: Scope, found: pl.DataFrame, holds: pl.Expr, reason: pl.Expr, *, firm: pl.Expr | None = None
    ) -> pl.DataFrame:
        """The verdicts. `found` has `evidence` and at most one row for each subject; the rest get NULLs.

        `firm` says where no further call, at any place, could change `holds`.
        """
        subjects = scope.subjects.select("subject", "complete", "tools_known").join(found, on="subject", how="left")
        is_final = col("complete") & col("tools_known") | (False if firm is None else firm.fill_null(False))
        lead = (
            pl.when(is_final)
            .then(pl.lit(""))
            .when("complete")
            .then(pl.lit("there were tool calls that the spans don't show; in those that they do, "))
            .otherwise(pl.lit("spans are missing; in those that arrived, "))
        )
        subjects = subjects.with_columns(holds=pl.when(is_final).then(holds), reason=lead + reason)
        status = pl.when("holds").then(PASS).when(~col("holds")).then(FAIL).otherwise(UNKNOWN)
        return verdicts(self._with_hints(scope, subjects), status, col("reason"), evidence=col("evidence"))

    def each_call(self, scope: Scope, judged: pl.DataFrame, fault: pl.Expr, passed: str, *, firm: bool) -> pl.DataFrame:
        """The verdicts of a rule that each call must obey. `judged` has `obeys`; `fault` says why one may not."""
        faulty = judged.with_columns(obeys=col("obeys") | ~col("counts")).filter(col("obeys").ne_missing(True))
        uncounted = pl.when(col("counts").is_null()).then(pl.lit(", but it may have failed")).otherwise(pl.lit(""))
        found = (
            faulty.with_columns(fault=fault + uncounted)
            .sort("obeys", nulls_last=True, maintain_order=True)
            .group_by("subject")
            .agg(col("obeys", "fault").first(), faults=col("obeys").count(), evidence=evidence())
        )
        more = pl.when(col("faults") > 1).then(pl.format(" (and {} more)", col("faults") - 1)).otherwise(pl.lit(""))
        holds = pl.when(col("faults").is_null()).then(True).otherwise("obeys")
        reason = (col("fault") + more).fill_null(passed)
        return self.settle(scope, found, holds, reason, firm=~holds if firm else None)

    def _with_hints(self, scope: Scope, subjects: pl.DataFrame) -> pl.DataFrame:
        """Points out a tool that was called under nearly the name that the check gives, which itself was not."""
        watched = [name for name in self.watched() if "*" not in name]
        seen = scope.tool_calls["name"].unique().sort().to_list() if watched else []
        for name, near in [(n, near) for n in watched for near in seen if near not in watched and _is_near(n, near)]:
            if name not in seen:
                warnings.warn(f"The check {self.name!r} names the tool {name!r}. Did you mean {near!r}?", stacklevel=2)
            has = [col("subject").is_in(scope.tool_calls.filter(name=n)["subject"].implode()) for n in (name, near)]
            is_suspect = has[1] & ~has[0]
            excuses = col("holds") == (scope.excusing == "pass")
            subjects = subjects.with_columns(
                holds=pl.when(~(is_suspect & excuses & (_bare(name) == _bare(near)))).then("holds"),
                reason=col("reason") + pl.when(is_suspect).then(pl.lit(f" (is {near} meant?)")).otherwise(pl.lit("")),
            )
        return subjects


class OneTool(Action, ExpectedCall):
    """The base of the checks on one kind of call."""

    @model_validator(mode="after")
    def _valid_args(self) -> OneTool:
        self.validate_args("partial", "args")
        return self

    def watched(self) -> Sequence[str]:
        return self.tool


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@lru_cache(65_536)
def _is_near(name: str, other: str) -> bool:
    """Whether two names differ by a slip of the hand, or by a prefix such as a tool server's."""
    has_prefix = other.endswith((f"__{name}", f".{name}", f"/{name}"))
    return has_prefix or difflib.SequenceMatcher(None, _bare(name), _bare(other)).ratio() >= 0.87


def evidence() -> pl.Expr:
    """In an aggregation of calls."""
    return col("span_id").head(MOST_EVIDENCE)


def in_time_order(calls: pl.DataFrame) -> pl.DataFrame:
    """Sorts calls and adds `index`, from 0 in each subject, and `reach`: the index of the first that follows each.

    A call follows another if it began when that one had ended. The calls in between are parallel to it.
    """
    calls = calls.sort("subject", "began_ns", "position")
    subject, began, ended = (calls[name].to_numpy() for name in ("subject", "began_ns", "ended_ns"))
    row = np.arange(len(calls))
    is_first = np.diff(subject.astype(np.int64), prepend=-1) != 0
    first = np.maximum.accumulate(row * is_first)
    reach = row + 1
    if ((ended[:-1] > began[1:]) & ~is_first[1:]).any():
        # Ranks in place of times leave room for the subject in one sorted key.
        ranks = np.unique(np.concatenate([began, ended]), return_inverse=True)[1].reshape(2, -1)
        keys = first * 2 * len(calls) + ranks
        reach = np.maximum(reach, np.searchsorted(keys[0], keys[1]))
    return calls.with_columns(index=row - first, reach=reach - first)
