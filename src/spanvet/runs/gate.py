"""The `gate:` of spanvet.yaml: what a run must meet, or else exit with status 1."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from spanvet.checks.base import Texts
from spanvet.documents import Dollars, Settings
from spanvet.errors import SpanvetError
from spanvet.labels.correction import with_limits
from spanvet.runs.dataset import Dataset, is_named
from spanvet.runs.results import CaseResult, Comparison, Condition, GateResult, Report
from spanvet.sampling import share_in
from spanvet.wording import counted, dollars, percent, points, some

if TYPE_CHECKING:
    from spanvet.checks.summary import Summary
    from spanvet.stats.rates import Corrected

_ROUNDING = 1e-9


def _share(given: Any) -> float:
    if (share := share_in(given)) is None:
        raise ValueError(f"{given!r} is not a share. Write one from 0% to 100%, such as 90% or 0.9")
    return share


Share = Annotated[float, BeforeValidator(_share, json_schema_input_type=float | str)]


class Gate(Settings):
    """What is unknown or broke counts as not passed."""

    min_pass_rate: Share | None = None
    """The least share of cases that are fully right, such as `90%`."""
    checks: dict[str, Share] = Field(default_factory=dict)
    """The least pass rate of single checks, by name."""
    tags: dict[str, Share] = Field(default_factory=dict)
    """The least share of fully right cases among those with a tag."""
    must_pass: Texts | None = None
    """Ids or tags of cases that must pass in every trial. `*` stands for any text."""
    max_cost_usd: Dollars | None = None
    """The most that the agent's model calls may cost in the whole run."""
    max_drop: Share | None = None
    """How far the share of fully right cases may fall below the baseline's, such as `5%` for five points."""

    @property
    def is_set(self) -> bool:
        return any(getattr(self, name) not in (None, {}) for name in Gate.model_fields)

    def overridden(self, given: Gate | Mapping[str, Any] | bool | None) -> Gate:
        """Another gate replaces this one, a mapping only the conditions that it names, and False leaves none."""
        if not isinstance(given, Mapping):
            return given if isinstance(given, Gate) else Gate() if given is False else self
        try:
            return Gate.model_validate(self.model_dump(exclude_defaults=True) | dict(given))
        except ValidationError as error:
            first = error.errors()[0]
            raise SpanvetError(f"{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}.") from None

    def within(self, report: Report, whole: Dataset) -> Gate:
        """For a run of some cases only: without the conditions on what only the others have. A misspelt one stays."""
        from spanvet.runs.verdicts import checks_of

        ran = {case.id for case in report.cases}
        others = [case for case in whole.cases if case.id not in ran]
        checks = {check.name for case in others for check in checks_of(whole, case, {})} if self.checks else set()
        checks -= {tally.name for tally in report.checks if tally.rate}
        tags = {tag for case in others for tag in case.tags} - {tally.name for tally in report.tags}
        must_pass = [
            wanted
            for wanted in self.must_pass or ()
            if _named(report, wanted) or not any(is_named(wanted, case.id, case.tags) for case in others)
        ]
        left = {
            "checks": {name: least for name, least in self.checks.items() if name not in checks},
            "tags": {name: least for name, least in self.tags.items() if name not in tags},
            "must_pass": must_pass or None,
        }
        return self.model_copy(update=left)

    def on_comparison(self, comparison: Comparison) -> GateResult | None:
        return None if self.max_drop is None else _result([_drop(comparison, self.max_drop)])

    def on_run(self, report: Report) -> GateResult | None:
        """None if the gate asks for nothing."""
        if not self.is_set:
            return None
        return _result(list(self._of_run(report)) if report.cases else [Condition("cases", False, "there are none")])

    def _of_run(self, report: Report) -> Iterator[Condition]:
        yield from self._verdicts(report.counts, "trial")
        if self.min_pass_rate is not None:
            share = report.fully_right.value if report.fully_right else None
            yield _at_least("min_pass_rate", share, self.min_pass_rate, "of the cases are fully right")
        for kind, tallies in (("checks", report.checks), ("tags", report.tags)):
            rates = {tally.name: tally.rate.value if tally.rate else None for tally in tallies}
            yield from _each_at_least(kind, getattr(self, kind), rates, {one.name: one.corrected for one in tallies})
        for wanted in self.must_pass or ():
            cases = _named(report, wanted)
            failed = [case.id for case in cases if case.status != "pass"]
            reason = f"{counted(len(cases), 'case')} passed" if cases else "no case of the run has this id or tag"
            reason = f"did not pass: {some(failed)}" if failed else reason
            yield Condition(f"must_pass: {wanted}", bool(cases) and not failed, reason)
        if self.max_cost_usd is not None:
            yield _cost(report, self.max_cost_usd)
        if self.max_drop is not None:
            yield _drop(report.comparison, self.max_drop)

    @property
    def fits_sessions(self) -> bool:
        """Stored sessions have no cases, tags or baseline, so only `min_pass_rate` and `checks` apply to them."""
        return self.min_pass_rate is not None or bool(self.checks)

    def on_sessions(self, summary: Summary) -> GateResult | None:
        if not self.fits_sessions:
            return None
        conditions = list(self._verdicts(summary.session_counts, "session"))
        if self.min_pass_rate is not None:
            what = "of the sessions pass every check"
            conditions.append(_at_least("min_pass_rate", summary.fully_right, self.min_pass_rate, what))
        rates: dict[str, float | None] = {}
        for check in summary.checks:
            decided = check.counts["pass"] + check.counts["fail"]
            applied = decided + check.counts["unknown"] + check.counts["error"]
            rates[check.name] = (check.rate.value if check.rate else 0) * decided / applied if applied else None
        corrected = {check.name: check.corrected for check in summary.checks}
        return _result([*conditions, *_each_at_least("checks", self.checks, rates, corrected)])

    def _verdicts(self, counts: Mapping[str, int], noun: str) -> Iterator[Condition]:
        """Without a minimum to count against, one missing verdict fails the gate."""
        undecided = counts["unknown"] + counts["error"]
        if not counts["pass"] + counts["fail"]:
            yield Condition("verdicts", False, f"no {noun} has a verdict")
        elif undecided and not self.min_pass_rate:
            yield Condition("verdicts", False, f"{counted(undecided, noun)} ended in unknown or error")


def _named(report: Report, wanted: str) -> list[CaseResult]:
    return [case for case in report.cases if is_named(wanted, case.id, case.tags)]


def _result(conditions: list[Condition]) -> GateResult:
    return GateResult(all(condition.passed for condition in conditions), conditions)


def _at_least(name: str, share: float | None, least: float, what: str) -> Condition:
    if share is None:
        return Condition(name, False, "it applied to nothing")
    passed = share >= least - _ROUNDING
    shown = percent(share) if passed or percent(share) != percent(least) else f"{share:.4%}"
    return Condition(name, passed, f"{shown} {what}, {'at least' if passed else 'below'} {least * 100:g}%")


def _each_at_least(
    kind: str, wanted: Mapping[str, float], rates: Mapping[str, float | None], corrected: Mapping[str, Corrected | None]
) -> Iterator[Condition]:
    """The check's own rate decides, so that a new label cannot turn a gate."""
    for name, least in wanted.items():
        if name in rates:
            condition = _at_least(f"{kind}: {name}", rates[name], least, "pass")
            if (known := corrected[name]) and known.rate:
                condition.reason += f" (corrected by labels: {with_limits(known.rate)})"
            yield condition
        else:
            yield Condition(f"{kind}: {name}", False, f"not among the {kind}: {some(list(rates)) or 'there are none'}")


def _cost(report: Report, cap: float) -> Condition:
    known, is_over = dollars(report.known_cost_usd), report.known_cost_usd > cap + _ROUNDING
    if report.cost_usd is None and not is_over:
        lacking = counted(report.trials_without_cost, "trial")
        reason = f"the cost of {lacking} is unknown. If a model has no price, add it under `prices:`"
        return Condition("max_cost_usd", False, reason)
    cost = known if report.cost_usd is not None else f"at least {known}"
    return Condition(
        "max_cost_usd", not is_over, f"the run cost {cost}, {'over' if is_over else 'within'} {dollars(cap)}"
    )


def _drop(comparison: Comparison | None, allowed: float) -> Condition:
    """The observed change decides. The interval says whether that is more than these cases can show."""
    if comparison is None:
        return Condition("max_drop", True, "not tested, since there is no baseline")
    if (overall := comparison.overall) is None:
        return Condition("max_drop", False, f"no case is the same as in the baseline {comparison.baseline}")
    change = overall.difference
    passed = change.value >= -allowed - _ROUNDING
    reason = (
        f"{points(change.value)} points, {'within' if passed else 'more than'} the allowed drop of {allowed * 100:g}"
    )
    if change.low < -allowed <= change.high:
        reason += f". Too few cases to be sure: it could be {points(change.low)} to {points(change.high)}"
    return Condition("max_drop", passed, reason)
