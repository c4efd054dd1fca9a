"""Where a call stands among the others."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import field_validator

from spanvet.checks import values
from spanvet.checks.actions.calls import (
    UNSURE,
    ExpectedCall,
    OneTool,
    arguments,
    either,
    evidence,
    in_time_order,
    label,
    times,
)
from spanvet.checks.base import Texts
from spanvet.checks.scope import Scope, named
from spanvet.credentials import MASK
from spanvet.documents import spelled

col = pl.col
_PLACES = {"first": 1, "second": 2, "third": 3, "last": -1}


class ToolAt(OneTool):
    """The call at a position is this one. Parallel calls may stand in any order."""

    type: Literal["tool_at"] = "tool_at"
    position: int | Literal["first", "second", "third", "last"]
    """From 1, or from the end if negative; or `first`, `second`, `third` or `last`."""

    @field_validator("position", mode="before")
    @classmethod
    def _as_number(cls, given: Any) -> int:
        text = str(_PLACES.get(spelled(given), given))
        if not text.removeprefix("-").isdecimal() or not 0 < abs(int(text)) < 2**31:
            raise ValueError(
                f"{given!r} is not a position. Count from 1, or back from -1, or write {', '.join(_PLACES)}"
            )
        return int(text)

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        position = int(self.position)
        calls = self.calls(scope)
        if position < 0:
            calls = calls.with_columns(began_ns=-col("ended_ns"), ended_ns=-col("began_ns"), position=-col("position"))
        calls = _with_places(in_time_order(calls)).with_columns(col("position").abs())
        place = abs(position)
        is_there = pl.when(col("surely_from").le(place) & col("surely_to").ge(place)).then("counts")
        there = calls.filter(col("maybe_from") <= place, col("maybe_to") >= place).with_columns(is_there=is_there)
        fitting = self.among(there).select("subject", "index", "fits", "problem")
        there = there.join(fitting, on=["subject", "index"], how="left", maintain_order="left")
        is_it = col("is_there") & named(col("name"), self.tool) & col("fits")
        problem = pl.when(col("problem") != "").then(" (" + col("problem") + ")").otherwise(pl.lit(""))
        found = (
            there.with_columns(is_it=is_it, seen=col("name") + problem)
            .group_by("subject")
            .agg(col("is_it").any(ignore_nulls=False), col("seen").head(5), here=pl.len(), evidence=evidence())
            .join(calls.group_by("subject").len(), on="subject", how="right")
        )
        holds = pl.when(col("here").is_null()).then(False).otherwise("is_it")
        words = {number: f"the {word} call" for word, number in _PLACES.items()}
        spot, wanted = words.get(position, f"call {place}{' from the end' * (position < 0)}"), self.described()
        reason = (
            pl.when(col("len").is_null())
            .then(pl.lit(f"no tool was called, expected {wanted} as {spot}"))
            .when(col("here").is_null())
            .then("tools were called only " + times(col("len")) + f", expected {wanted} as {spot}")
            .when(holds & (col("here") > 1))
            .then(pl.lit(f"{wanted} is one of the calls that can stand as {spot}"))
            .when(holds)
            .then(pl.lit(f"{spot} is {wanted}"))
            .when(~holds)
            .then(f"{spot} is " + col("seen").list.join(" or ") + f", expected {wanted}")
            .otherwise(pl.lit(f"{spot} may be {wanted}, but the spans don't show all arguments or which calls failed"))
        )
        return self.settle(scope, found, holds, reason)


def _with_places(calls: pl.DataFrame) -> pl.DataFrame:
    """Adds the stretch of positions that each call can take: `surely`, or `maybe` if the right calls are left out."""
    index, reach = calls["index"].to_numpy(), calls["reach"].to_numpy()
    row = np.arange(len(calls))
    first, end = row - index, row - index + reach

    def stretch(counts: Any) -> tuple[Any, Any]:
        so_far = np.concatenate([[0], np.cumsum(counts)])
        ended = np.cumsum(np.bincount(end[counts], minlength=len(calls) + 1))
        return ended[row] - so_far[first] + 1, so_far[end] - so_far[first] + ~counts

    maybe_from, surely_to = stretch(calls["counts"].is_not_null().to_numpy())
    surely_from, maybe_to = stretch(np.ones(len(calls), bool))
    return calls.with_columns(maybe_from=maybe_from, maybe_to=maybe_to, surely_from=surely_from, surely_to=surely_to)


class ToolRequires(OneTool):
    """A tool is called only after another has ended with success. It passes if the first is not called."""

    type: Literal["tool_requires"] = "tool_requires"
    after: Texts
    """The tool that must come before, or several of which any will do."""
    after_args: values.Expectation | None = None
    """What the arguments of the earlier call must be."""
    same_args: Texts | None = None
    """Arguments, by name or path, that must have the same value in both calls."""

    def is_suspect(self) -> bool:
        return True

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        calls = self.calls(scope)
        later = self._keyed(self.among(calls).filter(col("fits").fill_null(True)), lacking=None)
        if not self.after_args:  # `tool: "*"` does not mean that the required tool must follow itself
            later = later.filter(col("name").is_in(self.tool) | ~named(col("name"), self.after))
        required = ExpectedCall(tool=self.after, args=self.after_args)
        earlier = self._keyed(required.among(calls).filter(col("fits").fill_null(True)), lacking="none")
        possible = earlier.filter(col("failed").ne_missing(True))
        certain = possible.filter(col("fits") & ~col("failed") & col("key").is_not_null())
        is_sure = _follows(later, certain, ["subject", "key"])
        open_ = later.filter(~is_sure)
        may_follow = _follows(open_, possible, ["subject", "key"])
        may_follow |= _follows(open_, possible.filter(col("key").is_null()), ["subject"])
        judged = open_.with_columns(
            after_success=_follows(open_, possible, ["subject"]), after_any=_follows(open_, earlier, ["subject"])
        ).with_columns(may_follow=pl.lit(may_follow) | (col("key").is_null() & col("after_success")))
        wanted = required.described()
        same = f" for the same {' and '.join(self.same_args)}" if self.same_args else ""
        fault = label() + (
            pl.when("may_follow")
            .then(pl.lit(f" may have come after {wanted}{same}, but {UNSURE}"))
            .when(col("fits").is_null())
            .then(pl.lit(f" came with no earlier {wanted}{same}, but {UNSURE}"))
            .when("after_success")
            .then(pl.lit(f" came after {wanted}, but not{same}"))
            .when("after_any")
            .then(pl.lit(f" came after {wanted} had only failed"))
            .when(col("subject").is_in(earlier["subject"].implode()))
            .then(pl.lit(f" began before {wanted} had ended"))
            .otherwise(pl.lit(f" came with no earlier {wanted}"))
        )
        judged = judged.with_columns(obeys=pl.when(~col("may_follow") & col("fits")).then(False))
        fine = f"{either(self.tool)} never ran without an earlier {wanted}{same}"
        return self.each_call(scope, judged, fault, fine, firm=False)

    def _keyed(self, calls: pl.DataFrame, lacking: str | None) -> pl.DataFrame:
        """Adds `key`: equal where `same_args` are, `lacking` without them, and NULL where they are not known."""
        paths = self.same_args or []

        def key(text: str) -> str | None:
            given = arguments(text)
            found = [value for path in paths for _, value in values.at(given, path)]
            if given is None or MASK in found:
                return None
            return lacking if values.MISSING in found or None in found else values.canonical(found)

        return calls.with_columns(key=values.by_distinct(calls["input"], key) if paths else pl.lit(""))


def _follows(later: pl.DataFrame, earlier: pl.DataFrame, on: list[str]) -> pl.Series:
    """For each of `later`, whether one of `earlier` that agrees in `on` had ended when it began."""
    if later.is_empty() or earlier.is_empty():
        return pl.repeat(False, len(later), eager=True)
    soonest = (
        earlier.sort("ended_ns", "position").unique(on, keep="first").select(*on, end="ended_ns", place="position")
    )
    paired = later.select(*on, "began_ns", "position").join(soonest, on=on, how="left", maintain_order="left")
    # Calls that take no time are ordered by their positions.
    is_tie = (col("end") == col("began_ns")) & (col("place") < col("position"))
    return paired.select(((col("end") < col("began_ns")) | is_tie).fill_null(False)).to_series()
