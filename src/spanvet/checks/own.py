"""What checks in Python and in SQL share. What they read is not known, so missing spans make a verdict unknown."""

from __future__ import annotations

import re

import polars as pl

from spanvet.checks.base import UNKNOWN, Check, verdicts
from spanvet.checks.scope import Scope
from spanvet.sessions.totals import TOTALS, totals

col = pl.col
# What tells one service's subjects apart, in the views and on the objects.
KEYS = {"session": ["session_id"], "trace": ["trace_id"], "step": ["trace_id", "step"]}


class OwnCheck(Check):
    may_be_slow = True
    allow_incomplete: bool = False
    """Also judge sessions and turns whose spans are partly missing, which are otherwise unknown."""

    def source(self) -> str:
        """The user's code."""
        raise NotImplementedError

    def judge(self, scope: Scope, items: pl.DataFrame) -> pl.DataFrame:
        """`evaluate`, given all items of the subjects' sessions; under `agent`, as far as they are that agent's."""
        raise NotImplementedError

    def depends_on(self) -> str:
        return self.source()

    def mentions(self, words: str) -> bool:
        return re.search(rf"(?i)\b(?:{words})\b", self.source()) is not None

    def gaps(self, scope: Scope) -> pl.Expr:
        """On subjects: what the spans lack of all that the check may read, or NULL."""
        reads_tools = self.mentions("tool_calls|steps")
        return (
            pl.when(~col("complete"))
            .then(pl.lit("spans are missing"))
            .when(~col("tools_known") & reads_tools)
            .then(pl.lit("there were tool calls that the spans don't show"))
        )

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        is_spared = self.allow_incomplete or scope.level == "step"
        open_ones = scope.subjects.with_columns(gap=self.gaps(scope)).filter(col("gap").is_not_null(), not is_spared)
        unknown = verdicts(open_ones, UNKNOWN, col("gap") + "; `allow_incomplete` runs the check anyway")
        scope = scope.without(unknown["subject"])
        items = scope.items.filter(col("session_key").is_in(scope.subjects["session_key"].implode()))
        return pl.concat([unknown, self.judge(scope, _of_agent(scope, items) if scope.agents else items)])


def _of_agent(scope: Scope, items: pl.DataFrame) -> pl.DataFrame:
    """Without other agents' steps, and with this one's replies and totals."""
    kept = pl.concat([scope.steps["row"], scope.subjects["row"]])
    items = items.filter((col("item") != "step") | col("row").is_in(kept.implode()))
    if scope.level == "step":
        return items
    said = col("row").replace_strict(scope.replies["row"], scope.replies["output"], default=None)
    items = items.with_columns(output=pl.when(col("item") == "trace").then(said).otherwise("output"))
    for item, key in (("trace", "trace_key"), ("session", "session_key")):
        sums = items.select(key).join(totals(scope.model_calls, key), on=key, how="left", maintain_order="left")
        items = items.with_columns(
            pl.when(col("item") == item).then(sums[name]).otherwise(name).alias(name) for name in TOTALS
        )
    return items
