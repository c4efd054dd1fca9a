"""Rules on a text's size, and on a number in it."""

from __future__ import annotations

import re
from typing import Annotated, Literal

import polars as pl
from pydantic import Field, FiniteFloat, model_validator

from spanvet.checks.scope import Scope
from spanvet.checks.text.rule import HOLDS, TEXT, TextRule, Turns
from spanvet.checks.text.words import Phrases, Regex, any_phrase

col = pl.col
_IDEOGRAPH = r"\p{Han}\p{Hiragana}\p{Katakana}"
_BULLET = r"(?m)^[ \t]*(?:[-*+•◦▪‣–]|\d{1,3}[.)])[ \t]+[*-]*[^\s*-]"
_NO_FULL_STOP = r"(?im)(?-u:\b)(?:e\.g|i\.e|mrs?|ms|dr|prof|st|vs|approx|z\. ?b)\.|^[ \t]*\d{1,3}\."
# These end a sentence only before a capital letter; initials never do.
_GOES_ON = (
    r"(?-u:\b)(?:(?i:[a-z]\.[a-z]|etc|inc|ltd|co|corp|no|jan|feb|mar|apr|aug|sept?|oct|nov|dec)\. [a-z0-9]"
    r"|[A-Z]\.(?: [A-Z]\.)+)"
)


class _Corridor(TextRule):
    min: FiniteFloat | None = None
    """At least this."""
    max: FiniteFloat | None = None
    """At most this."""

    def _bounds(self) -> tuple[float | None, float | None]:
        return self.min, self.max

    @model_validator(mode="after")
    def _has_room(self) -> _Corridor:
        low, high = self._bounds()
        if low is None and high is None:
            raise ValueError("give `min`, `max` or both")
        if low is not None and high is not None and low > high:
            raise ValueError(f"`min` is above `max`, so nothing can pass: {low:.15g} > {high:.15g}")
        return self

    def _inside(self, value: pl.Expr) -> pl.Expr:
        low, high = self._bounds()
        return value.is_between(-float("inf") if low is None else low, float("inf") if high is None else high)

    def _expected(self) -> pl.Expr:
        low, high = (None if bound is None else f"{bound:.15g}" for bound in self._bounds())
        words = (
            low
            if low == high
            else f"{low} to {high}"
            if low and high
            else f"at least {low}"
            if low
            else f"at most {high}"
        )
        return pl.when(HOLDS).then(pl.lit("")).otherwise(pl.lit(f", expected {words}"))

    def _counted(self, texts: pl.DataFrame, count: pl.Expr, plural: str) -> pl.DataFrame:
        noun = pl.when(col("count") == 1).then(pl.lit(plural[:-1])).otherwise(pl.lit(plural))
        texts = texts.with_columns(count=count).with_columns(holds=self._inside(col("count")))
        return texts.with_columns(said=pl.format("has {} {}{}", "count", noun, self._expected()))


class Length(_Corridor):
    """The reply's length must be within bounds."""

    type: Literal["length"] = "length"
    unit: Literal["characters", "words", "sentences", "lines"] = "characters"
    """What is counted."""

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        letter = rf"[\p{{L}}\p{{N}}--[{_IDEOGRAPH}]]"
        sentences = TEXT.str.replace_all(_NO_FULL_STOP, " ").str.replace_all(_GOES_ON, "x")
        sentences = sentences.str.replace_all(r"""[.!?…]["'”’)*_]*\s|[。！？]""", "\n")
        counts = {
            "characters": TEXT.str.strip_chars().str.len_chars(),
            "words": TEXT.str.count_matches(rf"[{_IDEOGRAPH}]|{letter}[^\s—{_IDEOGRAPH}]*"),
            "sentences": sentences.str.count_matches(r"[\p{L}\p{N}].*"),
            "lines": TEXT.str.count_matches(r"\S.*"),
        }
        return self._counted(texts, counts[self.unit], self.unit)


class Bullets(_Corridor):
    """The number of list items in the reply, numbered ones too, must be within bounds."""

    type: Literal["bullets"] = "bullets"

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        prose = TEXT.str.replace_all(r"(?s)```.*?```", "")
        return self._counted(texts, prose.str.count_matches(_BULLET), "bullet points")


_SIGN = r"(?:\b{start-half}[-−])?"
_GROUPED = r"[0-9]{1,3}(?:['’\u00a0\u202f ][0-9]{3}\b)+(?:[.,][0-9]+)?"
_NUMBER = rf"{_SIGN}(?:[$£€]{_SIGN})?(?:{_GROUPED}|(?:\B\.)?[0-9]+(?:[.,][0-9]+)*(?:[eE][-+]?[0-9]{{1,3}}\b)?)"
# Digits that are no quantity: in links, dates, times, ids and ordinals, and the numbering of a list.
_NOT_A_NUMBER = (
    r"https?://\S+|[0-9]{1,4}(?:-[0-9]{1,2}-|/[0-9]{1,2}/)[0-9]{1,4}|[0-9]{1,2}(?::[0-9]{2})+|[0-9]+(?:st|nd|rd|th)\b"
    r"|#[0-9]+|\b[A-Za-z_]+-?[0-9][\w.-]*|(?m:^[ \t]*[0-9]{1,3}[.)][ \t])"
)
_CURRENCY_CODE = r"\b(USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|CNY)([0-9])"


class Number(_Corridor):
    """A number in the reply must lie in a corridor."""

    type: Literal["number"] = "number"
    turns: Turns = "last"
    """Which of a session's turns must pass."""
    near: FiniteFloat | None = None
    """In place of `min` and `max`: the right value."""
    tolerance: Annotated[float, Field(ge=0)] | Annotated[str, Field(pattern=r"^\d+(\.\d+)? ?%$")] = 0
    """How far from `near` the number may be: an amount, or a share such as 5%."""
    after: Phrases | None = None
    """Read the first number that follows this phrase on its line, such as "total"."""
    pattern: Regex | None = None
    """Read the number in this regular expression's match, or in its first group."""
    decimal_mark: Literal["point", "comma"] | None = None
    """How to read 1,234 and 1.234. Without it, the verdict is unknown where that matters."""

    def _bounds(self) -> tuple[float | None, float | None]:
        if self.near is None:
            return self.min, self.max
        given = self.tolerance
        room = abs(self.near) * float(given[:-1]) / 100 if isinstance(given, str) else given
        return float(f"{self.near - room:.15g}"), float(f"{self.near + room:.15g}")  # so that 0.7 + 0.1 is 0.8

    @model_validator(mode="after")
    def _one_way(self) -> Number:
        if (self.near is not None and (self.min, self.max) != (None, None)) or (self.near is None and self.tolerance):
            raise ValueError("give either `near` and its `tolerance`, or `min` and `max`")
        if self.after and self.pattern:
            raise ValueError("give either `after` or `pattern`")
        return self

    def _spelled(self) -> pl.Expr:
        """The numbers in question, as they are written."""
        text = TEXT
        if self.pattern:
            has_group = pl.Series([""]).str.extract_groups(self.pattern).struct.fields
            text = text.str.extract(self.pattern, 1 if has_group else 0)
        elif self.after:
            # What follows the phrase begins no line, so "42. " there is no list's numbering.
            text = "; " + text.str.extract(any_phrase(self.after, whole_words=True) + r"(.*)")
        text = text.str.replace_all(_CURRENCY_CODE, "$1 $2")
        if not self.pattern:
            text = text.str.replace_all(_NOT_A_NUMBER, "; ")
        numbers = text.fill_null("").str.extract_all(_NUMBER)
        return numbers.list.head(1) if self.after else numbers

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        texts = texts.with_row_index("place")
        spelled = col("spelled")
        numbers = texts.select("place", spelled=self._spelled()).explode("spelled").drop_nulls()
        point, comma = (_value(spelled, mark) for mark in ".,")
        # A JSON number has a decimal point, and so has an amount in dollars or pounds.
        is_point = spelled.str.contains("[$£]") | (bool(self.path) & ~spelled.str.contains(","))
        is_point = is_point if self.decimal_mark is None else pl.lit(self.decimal_mark == "point")
        numbers = numbers.with_columns(point=point, comma=comma).select(
            "place",
            spelled,
            one=self._inside(pl.coalesce(pl.when(self.decimal_mark == "comma").then("comma"), "point", "comma")),
            other=self._inside(pl.coalesce(pl.when(is_point).then("point"), "comma", "point")),
        )
        found = (
            numbers.drop_nulls()
            .group_by("place")
            .agg(
                spelled.unique(maintain_order=True).head(5).str.join(" and "),
                all_inside=(col("one") & col("other")).all(),
                any_inside=(col("one") | col("other")).any(),
                is_ambiguous=(col("one") != col("other")).any(),
            )
        )
        texts = texts.join(found, on="place", how="left", maintain_order="left").with_columns(
            holds=pl.when("all_inside").then(True).when(col("any_inside").fill_null(False)).then(None).otherwise(False)
        )
        where = f" after {self.after[0]!r}" if self.after else f" that matches {self.pattern}" if self.pattern else ""
        return texts.with_columns(
            said=pl.when(spelled.is_null())
            .then(pl.lit(f"has no number{where}"))
            .when(HOLDS.is_not_null())
            .then("gives " + spelled + self._expected())
            .when("is_ambiguous")
            .then("gives " + spelled + ", which can be read in two ways; set `decimal_mark`")
            .otherwise("gives " + spelled + "; say which number is meant with `after`, `pattern` or `path`")
        )


def _value(spelled: pl.Expr, mark: str) -> pl.Expr:
    """A number's value if `mark` is the decimal mark, or NULL if it cannot be read that way."""
    other = "," if mark == "." else "."
    digits = spelled.str.replace("−", "-").str.replace_all(r"[$£€'’\s]", "")
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:{re.escape(other)}[0-9]{{2,3}})*{re.escape(other)}[0-9]{{3}}"
    fits = digits.str.contains(rf"^-?(?:{whole})(?:{re.escape(mark)}[0-9]+)?(?:[eE].*)?$")
    plain = digits.str.replace_all(other, "", literal=True).str.replace(mark, ".", literal=True)
    return pl.when(fits).then(plain).cast(pl.Float64, strict=False)
