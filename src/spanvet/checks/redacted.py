"""Keeps verdicts right on redacted sessions.

What a check expects is redacted as the sessions were, so that like is compared with like. Where a verdict hangs on the
characters that a placeholder hides, it is `unknown`.
"""

from __future__ import annotations

import json
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import polars as pl

from spanvet import placeholders
from spanvet.checks import values
from spanvet.checks.base import Check
from spanvet.checks.scope import Scope
from spanvet.checks.text.measures import Length
from spanvet.checks.text.rule import HOLDS, SAID, TEXT, TextRule
from spanvet.checks.text.structure import Json
from spanvet.checks.text.words import Contains, NotContains, NotPattern, Pattern
from spanvet.documents import Settings, spelled
from spanvet.ingest.redaction import Kept

if TYPE_CHECKING:
    from spanvet.ingest.redaction.texts import Texts

col = pl.col
# The settings that hold texts to be found in a session, and those that hold expectations of JSON.
_TEXTS = {"text", "to", "gold", "gold_by_session", "expected", "labels"}
_EXPECTATIONS = {"args", "after_args", "expected", "fields"}
_WHOLLY_HIDDEN = rf'^"?{placeholders.OF_KEY}"?$'
_MAY_BE_PERSONAL = re.compile(r"[\d@]|\\[dwS]|\w\\?\.\w")  # of a phrase or a pattern
_LEEWAY = {"characters": 30, "words": 5}  # by which one placeholder may change a length


def verdicts_on(check: Check, scope: Scope, kept: Kept | None) -> pl.DataFrame:
    """`Check.verdicts_on`, in a store that has or has had these rules."""
    if not (kept and (texts := kept.all_texts())):
        return check.verdicts_on(scope)
    if (aligned := _aligned(check, texts)) is not check:
        scope = _redacted(scope, texts)  # sessions may be older than the rule
    if scope.items.select(pl.any_horizontal(col("input", "output").str.contains(_WHOLLY_HIDDEN).any())).item():
        scope = _with(scope, *(pl.when(~col(n).str.contains(_WHOLLY_HIDDEN)).then(n) for n in ("input", "output")))
    wary: Check = _wary(aligned)
    return wary.verdicts_on(scope)


def _with(scope: Scope, *columns: pl.Expr) -> Scope:
    return replace(scope, items=scope.items.with_columns(columns), subjects=scope.subjects.with_columns(columns))


def _redacted(scope: Scope, texts: Texts) -> Scope:
    def each(column: pl.Series) -> pl.Series:
        return values.by_distinct(column, texts.text)

    return _with(scope, col("input", "output", "attributes", "resource").map_batches(each, pl.String))


def _mapped(value: Any, change: Any) -> Any:
    """`change` of a list's or a mapping's members, or of the value. It is the same object if nothing changes."""
    if isinstance(value, list | tuple):
        new: Any = type(value)(_mapped(member, change) for member in value)
        return value if all(a is b for a, b in zip(new, value, strict=True)) else new
    if isinstance(value, dict):
        new = {key: _mapped(member, change) for key, member in value.items()}
        return value if all(new[key] is value[key] for key in value) else new
    new = change(value)
    return value if isinstance(new, str) and new == value else new


def _rebuilt(settings: Any, new: dict[str, Any]) -> Any:
    """Its scores are stored under the version of the check as it was written."""
    different = {name: value for name, value in new.items() if value is not getattr(settings, name)}
    return settings.model_copy(update=different) if different else settings


def _aligned(settings: Any, texts: Texts) -> Any:
    """A check, or a part of one, with what it expects redacted."""
    if not isinstance(settings, Settings):
        return settings
    new = {}
    for name in type(settings).model_fields:
        value = getattr(settings, name)
        if name in (*_EXPECTATIONS, "attributes") and isinstance(value, dict) and "file" not in vars(settings):
            new[name] = value if (redacted := _expected(value, "", texts, False)) == value else redacted
        elif name == "allow" and value:
            forms = [form for one in value if "*" not in one for form in texts.forms_of(one)[:2] if form != one]
            new[name] = [*value, *forms] if forms else value
        elif name in _TEXTS:
            new[name] = _mapped(value, lambda one: texts.text(one) if isinstance(one, str) else _aligned(one, texts))
        else:
            new[name] = _mapped(value, lambda one: _aligned(one, texts))
    return _rebuilt(settings, new)


def _expected(rule: Any, key: str, texts: Texts, is_hidden: bool) -> Any:
    """An expectation of the value under `key`. Only what is compared whole can be redacted by its key."""
    if isinstance(rule, list):
        return [_expected(member, key, texts, is_hidden) for member in rule]
    if not isinstance(rule, dict):
        if rule is None or (isinstance(rule, str) and "*" in rule):
            return rule
        old = rule if isinstance(rule, str) else json.dumps(rule)
        new = texts.value(old, key, label=placeholders.BY_KEY if is_hidden else "")
        return rule if new == old else new
    redacted = {}
    for name, member in rule.items():
        if not key or spelled(name) not in values.CONDITIONS:
            path = texts.within(key, re.sub(r"\[[^\]]*\]", "", name))
            redacted[name] = _expected(member, path, texts, is_hidden or texts.hides(key))
        elif spelled(name) in ("equals", "one_of"):
            redacted[name] = _expected(member, key, texts, is_hidden)
        else:
            redacted[name] = _expected(member, "$", texts, False) if spelled(name) == "contains" else member
    return redacted


def _wary(check: Any) -> Any:
    if not isinstance(check, Check):
        return check
    check = _rebuilt(check, {name: _mapped(getattr(check, name), _wary) for name in type(check).model_fields})
    if not isinstance(check, Contains | NotContains | Pattern | NotPattern | Length | Json):
        return check
    return _Wary.model_construct(**{name: getattr(check, name) for name in TextRule.model_fields}, rule=check)


class _Wary(TextRule):
    """A rule that reads single characters, which a placeholder has hidden and replaced by others."""

    rule: TextRule

    def firm_outcome(self) -> bool | None:
        return self.rule.firm_outcome()

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        rule, hidden = self.rule, col("hidden")
        texts = texts.with_columns(hidden=TEXT.str.count_matches(placeholders.PATTERN))
        if not texts["hidden"].sum():
            return rule.read(texts, scope)
        if isinstance(rule, Length):
            found = rule.read(texts, scope)
            room = hidden * _LEEWAY.get(rule.unit, 0)
            is_open = pl.any_horizontal(
                False, *((col("count") - end).abs() < room for end in (rule.min, rule.max) if end)
            )
        elif isinstance(rule, Json):
            found = rule.read(texts, scope)
            is_open = pl.lit(values.by_distinct(found["said"], values.is_open, pl.Boolean))
        else:
            sought = [rule.pattern] if isinstance(rule, Pattern | NotPattern) else vars(rule)["text"]
            if any(re.search(placeholders.PATTERN, one) for one in sought):
                return rule.read(texts, scope)
            is_personal = any(map(_MAY_BE_PERSONAL.search, sought))
            may_be_there = TEXT.str.contains(placeholders.PATTERN if is_personal else placeholders.OF_KEY)
            blanked = TEXT.str.replace_all(placeholders.PATTERN, "…")
            found = rule.read(texts.with_columns(is_blind=may_be_there, text=blanked), scope)
            is_open = col("is_blind") & (rule.firm_outcome() != HOLDS)
        return found.with_columns(
            holds=pl.when(is_open).then(None).otherwise(HOLDS),
            said=pl.when(is_open).then(SAID + ", but a part of it is redacted").otherwise(SAID),
        )
