"""Calls that are made again and again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl
from pydantic import Field, PositiveInt

from spanvet.checks import values
from spanvet.checks.actions.calls import MOST_EVIDENCE, Action, evidence, times
from spanvet.checks.base import Texts
from spanvet.checks.scope import Scope, named
from spanvet.credentials import MASK

col = pl.col
_LONGEST_ROUND = 50
_UNSURE = "but the spans don't show all arguments or which calls failed"


def _keyed(calls: pl.DataFrame, limit: int) -> pl.DataFrame:
    """Adds `key`, equal for equal arguments and NULL for unknown ones, and `most`: how often the call may occur.

    Arguments are read only where a subject calls one tool more than `limit` times, and spells them in several ways.
    """
    tool = ["subject", "name"]
    text = pl.when(~col("input").str.contains(MASK, literal=True)).then("input")
    calls = calls.with_columns(key=text).with_columns(
        is_varied=(pl.len().over(tool) > limit) & (col("key").n_unique().over(tool) > 1)
    )
    varied = calls.select(pl.when("is_varied").then("key")).to_series()
    read = values.by_distinct(varied, lambda text: values.canonical(values.parsed(text)))
    calls = calls.with_columns(key=pl.coalesce(read, "key"))
    unknown = pl.when(col("key").is_not_null()).then(col("key").null_count().over(tool)).otherwise(0)
    return calls.with_columns(most=pl.len().over(*tool, "key") + unknown)


class NoRepeats(Action):
    """No tool is called again with the same arguments, whatever comes in between."""

    type: Literal["no_repeats"] = "no_repeats"
    tool: Texts = Field(default_factory=lambda: ["*"])
    """Only these tools, in place of all."""
    max_times: PositiveInt = 1
    """How often the same call may be made."""

    def watched(self) -> Sequence[str]:
        return self.tool

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        calls = _keyed(self.calls(scope).filter(named(col("name"), self.tool)), self.max_times)
        found = (
            calls.filter(col("most") > self.max_times)
            .group_by("subject", "name", "key")
            .agg(col("position").first(), sure=(col("counts") & col("key").is_not_null()).sum(), evidence=evidence())
            .sort("sure", "position", descending=[True, False])
            .unique("subject", keep="first")
        )
        holds = pl.when(col("sure").is_null()).then(True).when(col("sure") > self.max_times).then(False)
        repeated = "{} was called {} with the same arguments, from call {} on; the limit is {}"
        reason = (
            pl.when(holds)
            .then("no call was made more than " + times(pl.lit(self.max_times)))
            .when(~holds)
            .then(pl.format(repeated, "name", times(col("sure")), "position", pl.lit(self.max_times)))
            .otherwise(col("name") + f" may have been repeated, {_UNSURE}")
        )
        return self.settle(scope, found, holds, reason, firm=~holds)


class NoLoops(Action):
    """No call, and no round of up to 50 calls, is repeated back to back too often."""

    type: Literal["no_loops"] = "no_loops"
    max_times: PositiveInt = 2
    """How often the same call or round may come in a row."""
    args_match: Literal["exact", "ignore"] = "exact"
    """With `ignore`, calls of one tool are the same whatever their arguments."""

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        calls = self.calls(scope)
        calls = _keyed(calls.with_columns(input=pl.lit("{}")) if self.args_match == "ignore" else calls, self.max_times)
        calls = calls.filter(col("most").max().over("subject") > self.max_times)
        # Calls that were asked for together may come in another order each time.
        stretch = pl.when(col("began_ns") < col("ended_ns")).then(0).otherwise("position")
        first = col("position").min().over("subject", "began_ns", "ended_ns", stretch)
        calls = calls.with_columns(position=first).sort("subject", "position", "name", "key").with_row_index("row")
        loops = self._loops(calls, surely=True)
        # A call that may be left out could hide a loop anywhere.
        suspects = pl.concat(
            [self._loops(calls, surely=False)["subject"], calls.filter(col("counts").is_null())["subject"]]
        )
        in_loop = calls.join(loops, on="subject", maintain_order="left").filter(col("row") >= col("start"))
        found = in_loop.group_by("subject").agg(
            col("position", "rounds").first(),
            round=col("name").filter(col("row") < col("start") + col("length")),
            evidence=col("span_id")
            .filter(col("row") < col("start") + col("length") * col("rounds"))
            .head(MOST_EVIDENCE),
        )
        holds = (
            pl.when(col("rounds").is_not_null()).then(False).when(~col("subject").is_in(suspects.implode())).then(True)
        )
        looped = "{} came {} times in a row, from call {} on; the limit is {}"
        reason = (
            pl.when(holds)
            .then(pl.lit("there is no loop"))
            .when(~holds)
            .then(pl.format(looped, col("round").list.join(" then "), "rounds", "position", pl.lit(self.max_times)))
            .otherwise(pl.lit(f"there may be a loop, {_UNSURE}"))
        )
        return self.settle(scope, found, holds, reason)

    def _loops(self, calls: pl.DataFrame, *, surely: bool) -> pl.DataFrame:
        """Each subject's loop with the most rounds: the row at which it starts, and the length of a round."""
        numbered = calls.select(
            "subject",
            tool=pl.struct("subject", "name").rank("dense"),
            key=col("key").rank("dense").fill_null(0),
            is_known=col("key").is_not_null() & col("counts").is_not_null(),
        )
        subject, tool, key, is_known = (series.to_numpy() for series in numbered)
        longest = int(np.unique(subject, return_counts=True)[1].max(initial=0))
        found = [pl.DataFrame(schema=dict.fromkeys(["start", "length", "rounds"], pl.Int64))]
        for length in range(1, min(longest // (self.max_times + 1), _LONGEST_ROUND) + 1):
            is_same, are_known = key[length:] == key[:-length], is_known[length:] & is_known[:-length]
            repeats = (tool[length:] == tool[:-length]) & (is_same & are_known if surely else is_same | ~are_known)
            start, end = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2).T
            found.append(
                pl.DataFrame(
                    {"start": start, "length": np.full_like(start, length), "rounds": (end - start) // length + 1}
                )
            )
        loops = pl.concat(found).filter(col("rounds") > self.max_times)
        loops = loops.with_columns(subject=calls["subject"].gather(loops["start"]))
        return loops.sort(-col("rounds"), "length", "start").unique("subject", keep="first")
