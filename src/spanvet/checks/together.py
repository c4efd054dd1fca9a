"""Evaluates as one the checks of many cases that differ only in the text or the calls that they look for.

Each evaluation has a fixed cost, which a thousand cases with a phrase of their own would pay a thousand times.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeGuard

import polars as pl

from spanvet.checks.actions.trajectory import CallSequence
from spanvet.checks.base import Check
from spanvet.checks.of_cases import ByWording, changed
from spanvet.checks.scope import Scope
from spanvet.checks.text.rule import TextRule


def by_form(checks: Sequence[Check], units: Mapping[int, pl.DataFrame]) -> list[tuple[Check, pl.DataFrame]]:
    """`units` are the sessions of each check, by its index. Checks of one form become one, with all their units."""
    groups: dict[Hashable, list[int]] = {}
    for index in units:
        groups.setdefault((checks[index].name, _form(checks[index])), []).append(index)
    found = []
    for group in groups.values():
        several = group if len(group) > 1 else []
        pairs = [(key, index) for index in several for key in units[index]["session_key"].unique().to_list()]
        if several and len(owners := dict(pairs)) == len(pairs):
            whole = _merged({key: checks[index] for key, index in owners.items()})
            found.append((whole, pl.concat([units[index] for index in group], rechunk=True)))
        else:  # alone, or two cases ask about one session
            found += [(checks[index], units[index]) for index in group]
    return found


def _settings(check: Check) -> dict[str, object]:
    names = (name for name in type(check).model_fields if not (name == "gold" and isinstance(check, ByWording)))
    return {name: getattr(check, name) for name in names}


def _only_reads(check: Check) -> bool:
    return isinstance(check, TextRule) and type(check).evaluate is TextRule.evaluate and not check.parts()


def _only_lists_calls(check: Check) -> TypeGuard[CallSequence]:
    return isinstance(check, CallSequence) and not check.parts()


def _form(check: Check) -> Hashable:
    if _only_reads(check):
        return type(check), check.own_layer, repr([getattr(check, n) for n in TextRule.model_fields])
    if _only_lists_calls(check):
        return check.wanted().match, repr([getattr(check, name) for name in CallSequence.model_fields])
    if not check.parts() or check.own_layer == "judge" or check.depends_on():
        return check.version
    settings = (value if isinstance(value, list) else [value] for value in _settings(check).values())
    return type(check), *(tuple(_form(one) if isinstance(one, Check) else repr(one) for one in s) for s in settings)


class _EachOwnRule(TextRule):
    """Reads each session's texts by that session's rule. All else about the rules is the same."""

    rules: dict[int, TextRule]

    @property
    def _first(self) -> TextRule:
        return next(iter(self.rules.values()))

    def firm_outcome(self) -> bool | None:
        return self._first.firm_outcome()

    def looks_back(self) -> bool:
        return self._first.looks_back()

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        found = [self.rules[part["session_key"][0]].read(part, scope) for part in texts.partition_by("session_key")]
        return pl.concat(found or [self._first.read(texts, scope)], how="diagonal_relaxed", rechunk=True)


class _EachOwnCalls(CallSequence):
    """Holds each session's calls against those that its own check lists."""

    rules: dict[int, CallSequence]

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        plan = pl.col("session_key").replace_strict(list(self.rules), range(len(self.rules)))
        return self.matched(scope, [rule.wanted() for rule in self.rules.values()], plan)


def _merged(by_session: Mapping[int, Check]) -> Check:
    first = next(iter(by_session.values()))
    if all(check.version == first.version for check in by_session.values()):
        return first
    if _only_reads(first) or _only_lists_calls(first):
        merged = _EachOwnRule if isinstance(first, TextRule) else _EachOwnCalls
        shared = {name: getattr(first, name) for name in merged.model_fields if name != "rules"}
        return merged.model_construct(**shared | {"layer": first.own_layer, "rules": by_session})
    settings: dict[str, object] = {}
    if isinstance(first, ByWording):
        settings["gold_by_session"] = _each(by_session, "gold")
    for name, value in _settings(first).items():
        if isinstance(value, Check):
            settings[name] = _merged(_each(by_session, name))
        elif isinstance(value, list) and value and isinstance(value[0], Check):
            places = zip(*_each(by_session, name).values(), strict=True)
            settings[name] = [_merged(dict(zip(by_session, parts, strict=True))) for parts in places]
    return changed(first, **settings)


def _each(by_session: Mapping[int, Check], setting: str) -> dict[int, Any]:
    return {key: getattr(check, setting) for key, check in by_session.items()}
