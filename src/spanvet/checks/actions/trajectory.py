"""Whole sequences of calls. Subjects whose calls fit the steps in the same way are worked out once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import polars as pl
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from spanvet.checks.actions.calls import (
    MOST_EVIDENCE,
    Action,
    ArgsMatch,
    ExpectedCall,
    arguments,
    difference,
    in_time_order,
    label,
)
from spanvet.checks.actions.pairing import Pairing, TooManyOrders, members
from spanvet.checks.scope import Scope, named
from spanvet.credentials import MASK

col = pl.col
Match = Literal["exact", "in_order", "unordered", "superset", "subset"]
Step = Annotated[
    ExpectedCall,
    BeforeValidator(
        lambda given: {"tool": given} if isinstance(given, str) else given, json_schema_input_type=str | ExpectedCall
    ),
]
_PASSED = {
    "exact": "the calls are the expected ones, in order",
    "in_order": "the expected calls occur, in order",
    "unordered": "the calls are the expected ones",
    "superset": "the expected calls occur",
    "subset": "each call is an expected one",
}
_REACH_BITS = 32


class Wanted(NamedTuple):
    steps: Sequence[ExpectedCall]
    match: Match
    args_match: ArgsMatch


class _Fit(NamedTuple):
    """The steps that a call fits, as bits: by its name, perhaps, and surely."""

    named: int
    maybe: int
    sure: int
    counts: bool | None


class _Finding(NamedTuple):
    holds: bool | None
    firm: bool
    reason: str  # the name of `call` is put after it
    call: int | None = None
    step: int | None = None  # the step that this call nearly fits


_FINDINGS = {"holds": pl.Boolean, "firm": pl.Boolean, "reason": pl.String, "call": pl.Int64, "step": pl.Int64}


class _Steps:
    """The expected calls, indexed so that a call is compared with few of them."""

    def __init__(self, wanted: Wanted, names_of: Callable[[tuple[str, ...]], Sequence[str]]) -> None:
        """`names_of` gives the names of those calls that are of a step's `tool`."""
        self.steps = steps = wanted.steps
        self.matchers = [step.matcher(wanted.args_match) for step in steps]
        self.with_args = sum(1 << index for index, matcher in enumerate(self.matchers) if matcher)
        self.failing = {
            outcome: sum(1 << index for index, step in enumerate(steps) if step.failed is outcome)
            for outcome in (True, False, None)
        }
        by_tool: dict[tuple[str, ...], int] = defaultdict(int)
        self.by_literals: dict[tuple[str, ...], dict[tuple[Any, ...], int]] = defaultdict(lambda: defaultdict(int))
        for index, step in enumerate(steps):
            by_tool[tuple(step.tool)] |= 1 << index
            literals = {k: v for k, v in (step.args or {}).items() if k.isidentifier() and isinstance(v, str | int)}
            self.by_literals[tuple(literals)][tuple(literals.values())] |= 1 << index
        self.by_name: dict[str, int] = defaultdict(int)
        for tool, bits in by_tool.items():
            for name in names_of(tool):
                self.by_name[name] |= bits

    def fit(self, name: str, text: str | None, failed: bool | None, counts: bool | None) -> _Fit:
        maybe = sure = bits = self.by_name.get(name, 0)
        if compared := bits & self.with_args:
            sure &= ~compared
            if (given := arguments(text)) is not None:
                if MASK not in (text or ""):
                    maybe &= ~compared | self._candidates(given)
                for index in members(maybe & compared):
                    problem = difference(self.matchers[index], given)  # type: ignore[arg-type]
                    sure |= (problem == "") << index
                    maybe &= ~(bool(problem) << index)
        if failed is None:
            return _Fit(bits, maybe, sure & self.failing[None], counts)
        return _Fit(bits, maybe & ~self.failing[not failed], sure & ~self.failing[not failed], counts)

    def _candidates(self, given: dict[str, Any]) -> int:
        plain = {key: value for key, value in given.items() if not isinstance(value, dict | list)}
        return sum(steps.get(tuple(map(plain.get, keys)), 0) for keys, steps in self.by_literals.items())

    def why_not(self, step: int, text: str | None, failed: bool | None) -> str:
        matcher = self.matchers[step]
        return (matcher and difference(matcher, arguments(text))) or ("it failed" if failed else "it succeeded")

    def called(self, step: int) -> str:
        return f"{self.steps[step].described()} (expected call {step + 1})"


def _holds(pairing: Pairing, match: Match) -> bool:
    if match in ("exact", "in_order"):
        return bool(pairing.lengths_in_order() >> pairing.steps)
    return not pairing.extra() and (match == "subset" or not pairing.missing())


def _find(steps: _Steps, match: Match, fits: Sequence[_Fit], reach: Sequence[int]) -> _Finding:
    """Passes if the calls match however the unknown parts turn out, and fails if they match in no such way."""
    count, allows_more = len(steps.steps), match in ("in_order", "superset")
    counted = sum(1 << index for index, fit in enumerate(fits) if fit.counts)
    at_best = Pairing(count, [fit.maybe for fit in fits], reach, 0 if allows_more else counted)
    extra, missing = at_best.extra(), [] if match == "subset" else at_best.missing()
    # Calls that the spans lack can fill gaps, but they cannot take away one that is there.
    is_firm = bool(extra) or at_best.required.bit_count() >= count
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        used = set(at_best.calls_for_steps)
        unused = [index for index in range(len(fits)) if index not in used]
        if near := [index for index in unused if fits[index].named >> missing[0] & 1]:
            tool = " or ".join(steps.steps[missing[0]].tool)
            reason = f"missing {tool} (expected call {missing[0] + 1}){more}; the nearest is "
            return _Finding(False, is_firm, reason, near[0], missing[0])
        reason = f"missing {steps.called(missing[0])}{more}"
        return (
            _Finding(False, is_firm, f"{reason}; unexpected ", extra[0]) if extra else _Finding(False, is_firm, reason)
        )
    if extra:
        lead = f"{len(extra)} unexpected calls, first " if len(extra) > 1 else "unexpected "
        return _Finding(False, True, lead, extra[0])
    if match in ("exact", "in_order") and not _holds(at_best, match):
        stuck = Pairing(count, at_best.fits, reach, 0).lengths_in_order().bit_length() - 1
        detail = f": {steps.called(stuck)} does not come after {steps.called(stuck - 1)}" if stuck < count else ""
        return _Finding(False, is_firm, f"out of order{detail}")
    if any(fit.maybe != fit.sure or not fit.counts for fit in fits):
        sure = [fit.sure if fit.counts or match == "subset" else 0 for fit in fits]
        if not _holds(Pairing(count, sure, reach, 0 if allows_more else (1 << len(fits)) - 1), match):
            return _Finding(None, False, "the calls may match, but the spans don't show all arguments or which failed")
    return _Finding(True, allows_more, _PASSED[match])


class CallSequence(Action):
    """The base of the checks on whole sequences."""

    def wanted(self) -> Wanted:
        raise NotImplementedError

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        return self.matched(scope, [self.wanted()], pl.lit(0))

    def matched(self, scope: Scope, plans: Sequence[Wanted], plan: pl.Expr) -> pl.DataFrame:
        """The verdicts. `plan` gives each subject's place in `plans`, which all have the same `match`."""
        subjects, match = scope.subjects.select("subject", plan=plan.cast(pl.Int64)), plans[0].match
        calls = self.calls(scope).join(subjects, on="subject", maintain_order="left")
        names = calls.select("name").unique()
        names_of = cache(lambda tool: names.filter(named(col("name"), tool))["name"].to_list())
        steps = [_Steps(wanted, names_of) for wanted in plans]
        known = [
            (n, name, bool(bits & own.with_args)) for n, own in enumerate(steps) for name, bits in own.by_name.items()
        ]
        calls = calls.join(
            pl.DataFrame(known, {"plan": pl.Int64, "name": pl.String, "is_compared": pl.Boolean}, orient="row"),
            on=["plan", "name"],
            how="inner" if match in ("in_order", "superset") else "left",
            maintain_order="left",
        )
        calls = in_time_order(calls).with_columns(input=pl.when("is_compared").then("input"))
        facts = ["plan", "name", "input", "failed", "counts"]
        distinct = calls.select(facts).unique()
        codes: dict[_Fit, int] = {}
        coded = [codes.setdefault(steps[number].fit(*call), len(codes)) for number, *call in distinct.rows()]
        distinct = distinct.with_columns(code=pl.Series(coded, dtype=pl.Int64))
        calls = calls.join(distinct, on=facts, nulls_equal=True, maintain_order="left")
        shapes = (
            calls.with_columns(shape=col("code") * 2**_REACH_BITS + col("reach"))
            .group_by("subject")
            .agg("shape", evidence=col("span_id").head(MOST_EVIDENCE))
            .join(subjects, on="subject", how="right")
            .with_columns(col("shape").fill_null([]))
        )
        kinds, fits, findings = shapes.select("plan", "shape").unique(), list(codes), []
        for number, shape in kinds.rows():
            own = [fits[code >> _REACH_BITS] for code in shape]
            try:
                findings.append(_find(steps[number], match, own, [code % 2**_REACH_BITS for code in shape]))
            except TooManyOrders:
                findings.append(_Finding(None, False, "too many parallel calls fit the same steps to try each order"))
        found = shapes.join(kinds.hstack(pl.DataFrame(findings, _FINDINGS, orient="row")), on=["plan", "shape"])
        if found["call"].count():
            found = _with_call(found, calls, steps)
        return self.settle(scope, found, col("holds"), col("reason"), firm=col("firm"))


def _with_call(found: pl.DataFrame, calls: pl.DataFrame, steps: Sequence[_Steps]) -> pl.DataFrame:
    """Names in each reason the call that it points at, and how that differs from the step that it nearly fits."""
    found = found.join(calls.drop("plan"), left_on=["subject", "call"], right_on=["subject", "index"], how="left")
    facts = ["plan", "step", "input", "failed"]
    near = found.select(facts).drop_nulls("step").unique()
    why = [f", where {steps[number].why_not(*call)}" for number, *call in near.rows()]
    near = near.with_columns(why=pl.Series(why, dtype=pl.String))
    return found.join(near, on=facts, how="left", nulls_equal=True).with_columns(
        reason=pl.concat_str("reason", label(), "why", ignore_nulls=True),
        evidence=pl.when(col("span_id").is_null()).then("evidence").otherwise(pl.concat_list("span_id")),
    )


def _with_valid_args(steps: list[ExpectedCall], info: ValidationInfo) -> list[ExpectedCall]:
    for index, step in enumerate(steps):
        step.validate_args(info.data.get("args_match", "partial"), index)
    return steps


class Trajectory(CallSequence):
    """The calls match a list of expected ones, one to one. Parallel calls match in any order."""

    type: Literal["trajectory"] = "trajectory"
    match: Match = "exact"
    """`exact` and `in_order` mind the order; `in_order` and `superset` allow more calls, and `subset` fewer."""
    args_match: ArgsMatch = "partial"
    """`partial` lets a call have more arguments; `exact` takes `args` as the literal whole; `ignore` skips them."""
    expected: list[Step]
    """The calls: each a tool's name, or a mapping with `tool` and optionally `args`, `args_match` and `failed`."""

    _valid_args = field_validator("expected")(_with_valid_args)

    def wanted(self) -> Wanted:
        return Wanted(self.expected, self.match, self.args_match)


class ToolOrder(CallSequence):
    """All of these calls occur, in this order. Others may come in between, and parallel calls match in any order."""

    type: Literal["tool_order"] = "tool_order"
    tools: list[Step] = Field(min_length=1)
    """The calls: each a tool's name, or a mapping with `tool` and optionally `args`, `args_match` and `failed`."""

    _valid_args = field_validator("tools")(_with_valid_args)

    def wanted(self) -> Wanted:
        return Wanted(self.tools, "in_order", "partial")
