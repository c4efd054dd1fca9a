"""Evaluates as one the checks of many cases that differ only in the text or the calls that they look for.

Each evaluation has a fixed cost, which a thousand cases with a phrase of their own would pay a thousand times.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import polars as pl

from spanvet.checks.actions.calls import arguments, difference
from spanvet.checks.actions.counts import CallRule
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


def _joint_type(check: Check) -> type[Check] | None:
    """What can evaluate this check together with others of its form, given them as `rules` by session."""
    if check.parts():
        return None
    if isinstance(check, TextRule) and type(check).evaluate is TextRule.evaluate:
        return _EachOwnText
    return (
        _EachOwnSequence if isinstance(check, CallSequence) else _EachOwnArgs if isinstance(check, CallRule) else None
    )


def _shared(check: Check, joint: type[Check]) -> dict[str, Any]:
    return {name: getattr(check, name) for name in joint.model_fields if name != "rules"} | {"layer": check.own_layer}


def _form(check: Check) -> Hashable:
    if joint := _joint_type(check):
        if isinstance(check, CallRule):
            return repr(_settings(check) | {"args": None, "args_match": None})
        return type(check), repr(_shared(check, joint)), isinstance(check, CallSequence) and check.wanted().match
    if not check.parts() or check.own_layer == "judge" or check.depends_on():
        return check.version
    settings = (value if isinstance(value, list) else [value] for value in _settings(check).values())
    return type(check), *(tuple(_form(one) if isinstance(one, Check) else repr(one) for one in s) for s in settings)


class _EachOwnText(TextRule):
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


class _EachOwnSequence(CallSequence):
    """Holds each session's calls against those that its own check lists."""

    rules: dict[int, CallSequence]

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        plan = pl.col("session_key").replace_strict(list(self.rules), range(len(self.rules)))
        return self.matched(scope, [rule.wanted() for rule in self.rules.values()], plan)


class _EachOwnArgs(Check):
    """Looks in each session for the arguments that its own rule gives. All else about the rules is the same."""

    rules: dict[int, CallRule]

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        rules = {subject: self.rules[key] for subject, key in scope.subjects.select("subject", "session_key").rows()}
        matchers, first = {subject: rule.matcher() for subject, rule in rules.items()}, next(iter(rules.values()))

        def compare(calls: pl.DataFrame) -> pl.Series:
            given = ((matchers[subject], text) for subject, text in calls.select("subject", "input").rows())
            return pl.Series([difference(own, arguments(text)) if own else "" for own, text in given], dtype=pl.String)

        described = pl.col("subject").replace_strict({subject: rule.described() for subject, rule in rules.items()})
        return first.decide(scope, first.among(first.calls(scope), compare), described)


def _merged(by_session: Mapping[int, Check]) -> Check:
    first = next(iter(by_session.values()))
    if all(check.version == first.version for check in by_session.values()):
        return first
    if joint := _joint_type(first):
        return joint.model_construct(**_shared(first, joint), rules=by_session)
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
