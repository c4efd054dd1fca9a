"""Checks made of other checks. An unknown part leaves the whole unknown, unless the other parts decide it."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import polars as pl
from pydantic import Field

from spanvet.checks.base import AnyCheck, Check, verdicts
from spanvet.checks.scope import Scope

col = pl.col


def first_of(found: pl.DataFrame, statuses: list[str]) -> pl.DataFrame:
    """Each subject gets the first of `statuses` that any of its verdicts has, with those verdicts' reasons."""
    rank = col("status").cast(pl.Enum(statuses)).to_physical()
    deciding = found.filter(rank == rank.min().over("subject")).group_by("subject")
    joined = deciding.agg(
        col("status").first(),
        col("reason").unique(maintain_order=True).str.join("; "),
        col("evidence").explode().drop_nulls().unique(maintain_order=True),
    )
    return verdicts(joined, col("status"), col("reason"), evidence=col("evidence"))


class _Several(Check):
    checks: list[AnyCheck] = Field(min_length=1)
    """The checks to combine."""

    def parts(self) -> list[Check]:
        return [*super().parts(), *self.checks]

    def reads_text(self) -> bool:
        return False

    def _first_of(self, scope: Scope, statuses: list[str]) -> pl.DataFrame:
        return first_of(pl.concat(check.verdicts_on(scope) for check in self.checks), statuses)


class All(_Several):
    """Passes if each of `checks` that applies passes."""

    type: Literal["all"] = "all"

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        return self._first_of(scope, ["fail", "error", "unknown", "pass", "skipped"])


class AnyOf(_Several):
    """Passes if at least one of `checks` passes."""

    type: Literal["any"] = "any"

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        return self._first_of(scope, ["pass", "error", "unknown", "fail", "skipped"])


class Not(Check):
    """Passes if `check` fails, and fails if it passes."""

    type: Literal["not"] = "not"
    check: AnyCheck
    """The check to turn around."""

    def parts(self) -> list[Check]:
        return [*super().parts(), self.check]

    def reads_text(self) -> bool:
        return False

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        reason = pl.when(col("status") == "pass").then("must not hold, but does: " + col("reason")).otherwise("reason")
        status = col("status").replace({"pass": "fail", "fail": "pass"})
        turned = replace(scope, excusing="fail" if scope.excusing == "pass" else "pass")
        return verdicts(self.check.verdicts_on(turned), status, reason, evidence=col("evidence"))
