"""What the rules on text share: which texts they read, and how a session's turns add up to one verdict."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Literal

import polars as pl
from pydantic_core import to_json

from spanvet.checks import values
from spanvet.checks.base import FAIL, PASS, SKIPPED, UNKNOWN, Check, verdicts
from spanvet.checks.scope import Scope

col = pl.col
Turns = Literal["every", "any", "first", "last"]
TEXT, HOLDS, SAID = col("text"), col("holds"), col("said")
FENCE = r"(?s)\A\s*```\w*\s*(.*?)\s*```\s*\z"
_FINDING = pl.Struct({"holds": pl.Boolean, "said": pl.String})


class TextRule(Check):
    """A subclass judges single texts in `read`, and gives `turns` the default that suits it."""

    # For a rule that looks for something: its outcome when that is found, which no missing span or cut text can undo.
    if_found: ClassVar[bool | None] = None

    of: Literal["reply", "input"] = "reply"
    """What to read: the agent's reply or the user's input. For a step, its output or its input."""
    turns: Turns = "every"
    """Which of a session's turns must pass: every one, any one, the first or the last."""
    path: str | None = None
    """Read only this field of a text that is JSON, such as `answer` or `items[0].title`."""

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        """Adds to the column `text`: `holds` (NULL if unknown), `said` (what follows "the reply") and maybe `score`."""
        raise NotImplementedError

    def firm_outcome(self) -> bool | None:
        return self.if_found

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        texts = self._texts(scope)
        if scope.level == "step":
            silent = verdicts(texts.filter("is_silent"), SKIPPED, pl.lit("the step gave no text"))
            return pl.concat([silent, self._decide(self._judged(texts.filter(~col("is_silent")), scope), scope)])
        # A turn without a reply counts, as an empty text, only where there is no other.
        texts = texts.filter(~col("is_silent") | col("is_silent").all().over("subject"))
        if self.turns in ("first", "last"):
            subject = col("subject")
            texts = texts.filter(subject.is_first_distinct() if self.turns == "first" else subject.is_last_distinct())
        found = self._decide(self._judged(texts, scope), scope)
        unheard = scope.without(found["subject"]).subjects
        status = pl.when("complete").then(SKIPPED).otherwise(UNKNOWN)
        return pl.concat([found, verdicts(unheard, status, pl.lit("the agent made no model call, so it has no reply"))])

    def _texts(self, scope: Scope) -> pl.DataFrame:
        """A row for each turn or step. `is_silent` tells a reply never given from one that was not recorded."""
        texts = scope.replies.with_columns(text="output" if self.of == "reply" else "input")
        is_silent, has_gaps = pl.lit(False), ~col("complete")
        if scope.level == "step":
            has_gaps = pl.lit(False)
            is_silent = col("failed") | ((col("kind") == "model") & col("call_id").is_not_null())
        elif texts["text"].has_nulls():
            calls = scope.items.select("trace_key", "kind", "call_id").filter(col("kind") == "model")
            asking = calls.unique("trace_key", keep="last").drop_nulls("call_id")["trace_key"]
            is_silent = col("complete") & (col("failed") | col("trace_key").is_in(asking.implode()))
        is_silent = (is_silent & TEXT.is_null() & col("input").is_not_null()).fill_null(False)
        return texts.select(
            *("subject", "session_key", "turn", "span_id", "input"),
            text=pl.when(is_silent).then(pl.lit("")).otherwise(TEXT),
            is_silent=is_silent,
            has_gaps=has_gaps,
            is_cut=scope.is_cut(TEXT),
        )

    def _judged(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        texts = texts.with_columns(is_recorded=TEXT.is_not_null())
        if path := self.path:
            texts = texts.with_columns(text=values.by_distinct(json_in(texts["text"]), lambda text: _field(text, path)))
        texts = self.read(texts, scope)
        if "score" not in texts:
            texts = texts.with_columns(score=pl.lit(None, pl.Float64))
        is_firm = HOLDS.eq(pl.lit(self.firm_outcome(), pl.Boolean)).fill_null(False)
        is_doubtful = (col("has_gaps") | col("is_cut")) & ~is_firm
        doubt = pl.when("is_cut").then(pl.lit("it was cut short")).otherwise(pl.lit("spans of its turn are missing"))
        return texts.with_columns(
            holds=pl.when(~col("is_recorded") | is_doubtful).then(None).otherwise(TEXT.is_not_null() & HOLDS),
            said=pl.when(~col("is_recorded"))
            .then(pl.lit("was not recorded"))
            .when(TEXT.is_null())
            .then(pl.lit(f"is not JSON with a value at {self.path}"))
            .when(is_doubtful)
            .then(pl.format("{}, but {}", SAID, doubt))
            .when("is_silent")
            .then("was never given, so it " + SAID)
            .otherwise(pl.lit(f"at {self.path} " if self.path else "") + SAID),
        ).drop("text", "input")

    def _decide(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        """One turn can settle a verdict: a pass under `any`, else a fail. The other verdict needs every turn known."""
        settles = self.turns == "any"
        rank = pl.when(settles == HOLDS).then(0).when(HOLDS.is_null()).then(1).otherwise(2)
        shown = (
            texts.with_columns(rank=rank, among=pl.len().over("subject"))
            .sort("rank", "score", "turn", descending=[False, settles, False], nulls_last=True)
            .unique("subject", keep="first")
            .join(scope.subjects.select("subject", "complete", of_turns="turns"), on="subject")
        )
        noun = "output" if scope.level == "step" and self.of == "reply" else self.of
        one = pl.when(col("of_turns") > 1).then(pl.format(f"the {noun} in turn {{}} {{}}", "turn", SAID))
        reason = one.otherwise(f"the {noun} " + SAID)
        summed = "none of the {} turns passes: {}" if settles else "all {} turns pass: {}"
        reason = pl.when(col("rank") == 2, col("among") > 1).then(pl.format(summed, "among", reason)).otherwise(reason)
        # Spans may be missing from a trace that gave no reply.
        is_open = (col("rank") == 2) & ~col("complete") & (scope.level == "session" and self.turns in ("any", "every"))
        # Where a sampler dropped turns, which one came first or last is not known.
        is_open |= col("of_turns").is_null() & (scope.level == "session" and self.turns in ("first", "last"))
        status = pl.when(is_open | HOLDS.is_null()).then(UNKNOWN).when(HOLDS).then(PASS).otherwise(FAIL)
        return verdicts(
            shown,
            status,
            pl.when(is_open).then(reason + ", but spans are missing").otherwise(reason),
            evidence=pl.concat_list("span_id").list.drop_nulls(),
            score=pl.when(status != "unknown").then(pl.coalesce("score", HOLDS.cast(pl.Float64))),
        )


def unfenced(texts: pl.Series) -> pl.Series:
    """Without the Markdown code fence that models like to put around JSON."""
    return texts.str.extract(FENCE).fill_null(texts)


def json_in(texts: pl.Series) -> pl.Series:
    """Where words stand around a fenced object or list, just that."""
    bare = unfenced(texts)
    within = bare.str.extract(r"(?s)```(?i:json)?\s*([\[{].*?[\]}])\s*```")
    return pl.select(pl.when(~bare.str.contains(r"^\s*[\[{]")).then(within).fill_null(bare)).to_series()


def _field(text: str, path: str) -> str | None:
    """Several values, as `items[*].title` gives, stand on a line each."""
    found = [value for _, value in values.at(values.parsed(text), path) if value not in (values.MISSING, None)]
    return "\n".join(value if isinstance(value, str) else to_json(value).decode() for value in found) if found else None


def each_distinct(texts: pl.DataFrame, judge: Callable[[str], tuple[bool | None, str]]) -> pl.DataFrame:
    """`read` for a rule that Polars cannot express. `judge` gives `holds` and `said`."""

    def finding(text: str) -> dict[str, Any]:
        return dict(zip(("holds", "said"), judge(text), strict=True))

    return texts.hstack(values.by_distinct(texts["text"], finding, _FINDING).struct.unnest())


def quoted(text: pl.Expr) -> pl.Expr:
    """The start of a text, on one line and in quotes."""
    cut = pl.when(text.str.head(81).str.len_chars() > 80).then(text.str.head(79) + "…").otherwise(text)
    return '"' + cut.str.replace_all(r"\s+", " ") + '"'


def listed(texts: list[str], joiner: str = ", ") -> str:
    more = f" and {len(texts) - 5} more" if len(texts) > 5 else ""
    return joiner.join(map(values.shown, texts[:5])) + more
