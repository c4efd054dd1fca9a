"""Rules on wording: phrases, patterns, whole texts and labels."""

from __future__ import annotations

import re
import unicodedata
from itertools import groupby
from typing import Annotated, Literal

import polars as pl
from pydantic import AfterValidator, model_validator

from spanvet.checks.base import Texts
from spanvet.checks.scope import Scope
from spanvet.checks.text.rule import HOLDS, TEXT, TextRule, Turns, listed, quoted

col = pl.col
_ALIKE = {sign: f"[{signs}]" for signs in ("'’‘ʼ", '"“”„', "-‐‑‒–−") for sign in signs}
UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts whose words have no visible edge
_EDGE_SIGNS = r"""[\s.!*_`"'“”‘’]*"""


def valid_pattern(pattern: str) -> str:
    try:
        pl.Series([""]).str.contains(pattern)
    except pl.exceptions.PolarsError as error:
        cause = re.search(r"error: (.*)", str(error).replace("regex error:", ""))
        raise ValueError(f"{pattern[:80]!r} is not a valid pattern: {cause[1] if cause else error}") from None
    return pattern


def _not_blank(texts: list[str]) -> list[str]:
    if not all(text.strip() for text in texts):
        raise ValueError("an empty text is in every reply")
    return texts


Regex = Annotated[str, AfterValidator(valid_pattern)]
Phrases = Annotated[Texts, AfterValidator(_not_blank)]


def _phrase(text: str) -> str:
    """A pattern for a text, however its spaces, quotes, hyphens and accents are typed."""
    forms = dict.fromkeys(unicodedata.normalize(form, text.strip()) for form in ("NFC", "NFD"))
    spellings = (
        r"\s+".join("".join(_ALIKE.get(sign) or pl.escape_regex(sign) for sign in word) for word in form.split())
        for form in forms
    )
    return "|".join(spellings)


def any_phrase(texts: list[str], *, case_sensitive: bool = False, whole_words: bool = False) -> str:
    """Where two of the texts begin at one place, the longer is the match."""
    options = []
    for (start, end), some in groupby(sorted(texts, key=len, reverse=True), word_edges):
        spellings = "|".join(map(_phrase, some))
        options.append(f"{start}(?:{spellings}){end}" if whole_words else spellings)
    return f"(?{'' if case_sensitive else 'i'}:{'|'.join(options)})"


def word_edges(text: str) -> tuple[str, str]:
    """The patterns before and after a text that is to stand as whole words."""
    start, end = (not re.match(f"[{UNSPACED}]", sign) for sign in (text.strip()[:1], text.strip()[-1:]))
    return r"\b{start-half}" * start, r"\b{end-half}" * end


def _searched(texts: pl.DataFrame, pattern: str, *, wanted: bool, absent: str) -> pl.DataFrame:
    texts = texts.with_columns(is_found=TEXT.str.contains(pattern))
    match = pl.when("is_found").then(TEXT).str.extract(pattern, 0)
    return texts.with_columns(match=match).with_columns(
        holds=col("is_found") == wanted,
        said=pl.when("is_found").then("contains " + quoted(col("match"))).otherwise(pl.lit(absent)),
    )


class _Phrases(TextRule):
    text: Phrases
    """A phrase, or several."""
    case_sensitive: bool = False
    """Tell upper case from lower."""
    whole_words: bool = False
    """Do not find "cat" in "category"."""

    def _pattern(self, texts: list[str]) -> str:
        return any_phrase(texts, case_sensitive=self.case_sensitive, whole_words=self.whole_words)

    def _any_of(self, texts: pl.DataFrame, *, wanted: bool) -> pl.DataFrame:
        absent = f"does not contain {listed(self.text, ' or ')}"
        return _searched(texts, self._pattern(self.text), wanted=wanted, absent=absent)

    @model_validator(mode="after")
    def _fits(self) -> _Phrases:
        valid_pattern(self._pattern(self.text))
        return self


class Contains(_Phrases):
    """The reply must contain some text."""

    if_found = True
    type: Literal["contains"] = "contains"
    turns: Turns = "any"
    """Which of a session's turns must pass. Under `any`, several phrases may be in different turns."""
    match: Literal["all", "any"] = "all"
    """Of several phrases, whether all are needed or any one will do."""

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        if self.match == "any" or len(self.text) == 1:
            return self._any_of(texts, wanted=True)
        found = [TEXT.str.contains(self._pattern([text])) for text in self.text]
        names = [f"has_{index}" for index in range(len(found))]
        texts = texts.with_columns(**dict(zip(names, found, strict=True)))
        is_here = pl.all_horizontal(names)
        has = [col(name).any().over("subject") if self.turns == "any" else col(name) for name in names]
        lacking = (pl.when(~there).then(pl.lit(listed([text]))) for there, text in zip(has, self.text, strict=True))
        return texts.with_columns(
            holds=pl.all_horizontal(has) & pl.any_horizontal(names),
            lacking=pl.concat_str(lacking, separator=" or ", ignore_nulls=True),
        ).with_columns(
            said=pl.when(is_here)
            .then(pl.lit(f"contains {listed(self.text)}"))
            .when(HOLDS)
            .then(pl.lit(f"contains, together with other turns, {listed(self.text)}"))
            .otherwise("does not contain " + col("lacking"))
        )


class NotContains(_Phrases):
    """The reply must contain none of some texts."""

    if_found = False
    type: Literal["not_contains"] = "not_contains"

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        return self._any_of(texts, wanted=False)


class _Patterned(TextRule):
    pattern: Regex
    """A regular expression without look-around or back-references. Begin it with (?i) to ignore letter case."""

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        return _searched(texts, self.pattern, wanted=bool(self.if_found), absent=f"has no match for {self.pattern}")


class Pattern(_Patterned):
    """Some part of the reply must match a regular expression."""

    if_found = True
    type: Literal["pattern"] = "pattern"
    turns: Turns = "any"
    """Which of a session's turns must pass."""


class NotPattern(_Patterned):
    """No part of the reply may match a regular expression."""

    if_found = False
    type: Literal["not_pattern"] = "not_pattern"


_SLOTS = (
    "(?:(?:your|customer|client|user|recipient|company|agent|product|order|first|last|full|contact|tracking|booking|"
    r"phone|e-?mail|delivery)(?:['’]s)?[ _])+(?:name|number|id|address|date|title|link|e-?mail|phone|"
    "company|information)"
    r"|(?:insert|enter|add) [^\[\]<>\n]{1,40} here|insert [^\[\]<>\n]{1,40}|placeholder|name|date"
)
_PLACEHOLDER = "|".join(
    [
        r"\{\{\s*[A-Za-z_][\w.| ]{0,60}\}\}|\{%[^\n%]{1,80}%\}|%\([A-Za-z_]\w{0,40}\)[sd]",
        r"\$?\{[A-Za-z_][\w.]{2,40}\}",
        rf"(?i:\[(?:{_SLOTS})\]|<(?:{_SLOTS})>)",
        r"[\[<][A-Z]+(?:_[A-Z]+)+[\]>]",
        r"\[object Object\]|(?i:lorem ipsum)|\[(?:TODO|TBD)\]|(?-u:\b)(?:TODO|FIXME):|[$€£]X{1,3}(?:\.XX|(?-u:\b))",
    ]
)
# Code, formulas and the words of a Markdown link hold brackets that are meant.
_VERBATIM = r"(?s:```.*?```)|`[^`\n]+`|(?s:\$\$.*?\$\$)|\\[a-z]+(?:\{[^{}\n]*\})+|[_^]\{[^{}\n]*\}|\[[^\[\]\n]*\]\("


class NoPlaceholders(TextRule):
    """The reply must have nothing left of a template, such as {{name}} or [Your Name]."""

    if_found = False
    type: Literal["no_placeholders"] = "no_placeholders"
    allow: Phrases | None = None
    """Texts that look like placeholders but are meant."""

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        meant = f"{any_phrase(self.allow)}|{_VERBATIM}" if self.allow else _VERBATIM
        suspect = pl.when(TEXT.str.contains(_PLACEHOLDER)).then(TEXT).str.replace_all(meant, " ")
        return texts.with_columns(match=suspect.str.extract(_PLACEHOLDER, 0)).with_columns(
            holds=col("match").is_null(),
            said=("has the placeholder " + quoted(col("match"))).fill_null("has no placeholder"),
        )


class Equals(TextRule):
    """The whole reply must be a given text, apart from its spacing."""

    type: Literal["equals"] = "equals"
    turns: Turns = "last"
    """Which of a session's turns must pass."""
    text: Texts
    """The text, or several of which any will do."""
    case_sensitive: bool = False
    """Tell upper case from lower."""

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        options = plain(pl.lit(pl.Series(self.text)), case_sensitive=self.case_sensitive)
        holds = plain(TEXT, case_sensitive=self.case_sensitive).is_in(options.implode())
        expected = pl.when(HOLDS).then(pl.lit("")).otherwise(pl.lit(f", not {listed(self.text, ' or ')}"))
        return texts.with_columns(holds=holds).with_columns(said="is " + quoted(TEXT) + expected)


def plain(text: pl.Expr, *, case_sensitive: bool = False) -> pl.Expr:
    """The same for texts that differ only in their spacing, or in how their quotes, hyphens and accents are typed."""
    text = text.str.normalize("NFC").str.replace_many({sign: signs[1] for sign, signs in _ALIKE.items()})
    text = text.str.replace_all(r"\s{2,}|[^\S ]", " ").str.strip_chars()
    return text if case_sensitive else text.str.to_lowercase()


class Category(TextRule):
    """The reply must name the expected label and no other."""

    type: Literal["category"] = "category"
    turns: Turns = "last"
    """Which of a session's turns must pass."""
    expected: Phrases | None = None
    """The right label, or several of which any will do. Without it, any one of `labels` passes."""
    labels: Phrases | None = None
    """All labels there are. With them the label may stand in a sentence; without, it must be the whole reply."""

    @model_validator(mode="after")
    def _among_labels(self) -> Category:
        if not self.expected and not self.labels:
            raise ValueError("give `expected`, `labels` or both")
        if self.expected and self.labels:
            known = set(_label_keys(self.labels))
            for label, key in zip(self.expected, _label_keys(self.expected), strict=True):
                if key not in known:
                    raise ValueError(f"the expected label {label!r} is not among `labels`: {', '.join(self.labels)}")
        return self

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        right = self.expected or self.labels or []
        expected = pl.lit(f", not {listed(right, ' or ')}")
        texts = texts.with_columns(key=_label_key(TEXT))
        if not self.labels:
            texts = texts.with_columns(holds=col("key").is_in(_label_keys(right)))
            return texts.with_columns(said="is " + quoted(TEXT) + pl.when(HOLDS).then(pl.lit("")).otherwise(expected))
        spellings = dict(zip(_label_keys(self.labels), self.labels, strict=True))
        # "not spam" is read as a whole, so it names no label unless it is one.
        denials = [f"{word} {article}" for word in ("not", "non", "isn't") for article in ("", "a ", "an ", "the ")]
        denied = [denial + key for key in spellings for denial in denials]
        mentions = col("key").str.extract_all(any_phrase([*spellings, *denied], case_sensitive=True, whole_words=True))
        texts = texts.with_columns(
            named=mentions.list.filter(pl.element().is_in(list(spellings))).list.unique().list.sort()
        )
        count = col("named").list.len()
        names = col("named").list.eval('"' + pl.element().replace(spellings) + '"').list.join(" and ")
        return texts.with_columns(
            holds=(count == 1) & col("named").list.first().is_in(_label_keys(right))
        ).with_columns(
            said=pl.when(HOLDS)
            .then("names " + names)
            .when(count == 1)
            .then("names " + names + expected)
            .when(count > 1)
            .then("names several labels: " + names)
            .otherwise("names none of the labels: " + quoted(TEXT))
        )


def _label_key(text: pl.Expr) -> pl.Expr:
    """`**Billing_Issue.**` is the label `billing issue`."""
    joined = plain(text).str.replace_all(rf"^{_EDGE_SIGNS}|{_EDGE_SIGNS}$", "")
    return joined.str.replace_all(r"_|\b-\b", " ")


def _label_keys(labels: list[str]) -> list[str]:
    return pl.select(_label_key(pl.lit(pl.Series(labels)))).to_series().to_list()
