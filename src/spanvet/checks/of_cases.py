"""What fits a check to one test case: its gold answers, and the turn that it is about."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, Literal

import polars as pl
from pydantic import Field, PositiveInt, model_validator

from spanvet.checks.base import FAIL, SKIPPED, UNKNOWN, AnyCheck, Check, verdicts
from spanvet.checks.compose import AnyOf, first_of
from spanvet.checks.scope import Scope
from spanvet.checks.similarity import StringSimilarity
from spanvet.checks.text.rule import listed
from spanvet.checks.text.words import UNSPACED, Contains, Pattern, any_phrase, word_edges

col = pl.col
BY_WORDING = "gold-answer"
# What may stand beside a figure without making it another, as in -5, 2.5, 1/5, 3-5, 5:30 and 5k.
_BEFORE = rf"(?:^|[^\w\n.,/:–−-]|[_{UNSPACED}]|[^\d\s][.,]|\D[/:–]|[^\W\d]-)"
_AFTER = r"(?:$|[^\d.,/:kMB]|[kMB]\w|[.,/:](?:$|\D))"
_NO_NUMBERING = r"(?:$|[^\d.,/:)kMB]|[.,:](?:$|\n))"  # after a figure that begins a later line


class InTurn(Check):
    """Applies `check` to one turn of each session, or to that turn's steps."""

    type: Literal["in_turn"] = "in_turn"
    turn: PositiveInt
    """Which turn, from 1. A session that ended before it fails."""
    check: AnyCheck
    """What must hold in that turn."""

    @model_validator(mode="after")
    def _with_defaults(self) -> InTurn:
        """Unlike other checks inside a check, this one works at a level of its own."""
        self.__dict__["name"] = self.name or self.type
        self.__dict__["always"] = self.always or self.check.always
        if self.level != "session" or self.step or self.kind:
            raise ValueError("`in_turn` scores sessions; set `step` and `kind` on the check inside it")
        if self.check.counts_turns() or (self.check.level == "session" and "level" in self.check.model_fields_set):
            raise ValueError(f"{self.check.name!r} needs a whole session, so it cannot check one turn")
        return self

    def parts(self) -> list[Check]:
        return [*super().parts(), self.check]

    def reads_text(self) -> bool:
        return False

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        inner = Scope.of(
            scope.items, "step" if self.check.level == "step" else "trace", self.check.step, self.check.kind
        )
        sessions = scope.subjects.select("session_key", session="subject")
        subjects = inner.subjects.filter(turn=self.turn).join(sessions, on="session_key", maintain_order="left")
        found = self.check.verdicts_on(replace(scope, level=inner.level, subjects=subjects.drop("session")))
        found = found.join(subjects.select("subject", "session"), on="subject").with_columns(subject="session")
        if inner.level == "step":
            found = first_of(found, ["fail", "error", "unknown", "pass", "skipped"])
        is_short = col("turns") < self.turn
        status = pl.when(~col("complete")).then(UNKNOWN).when(is_short).then(FAIL).otherwise(SKIPPED)
        reason = pl.when(is_short).then(pl.lit(f"the spans show no turn {self.turn}")).otherwise(pl.lit("no such step"))
        rest = verdicts(scope.without(found["subject"]).subjects, status, reason)
        return pl.concat([found.select(rest.columns), rest])


class Given(Check):
    """A verdict that was reached elsewhere, such as a benchmark's reward. No config can name this type."""

    type: str = Field(default_factory=lambda: "given")
    outcome: Literal["pass", "fail", "unknown", "error"]
    reason: str

    def reads_text(self) -> bool:
        return False

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        return verdicts(scope.subjects, pl.lit(self.outcome), pl.lit(self.reason))


def changed(check: Check, /, **settings: Any) -> Check:
    copy = check.model_copy(update=settings)
    vars(copy).pop("version", None)
    return copy


def with_gold(check: Check, gold: list[str]) -> Check:
    """The check with a case's gold answers, wherever it or a check inside it waits for them."""
    if not check.wants_gold():
        return check
    settings: dict[str, Any] = {field: gold} if (field := check.gold_field()) else {}
    for name in type(check).model_fields:
        value = getattr(check, name)
        if isinstance(value, Check):
            settings[name] = with_gold(value, gold)
        elif isinstance(value, list) and value and isinstance(value[0], Check):
            settings[name] = [with_gold(part, gold) for part in value]
    return changed(check, **settings)


def _occurring(text: str) -> Check:
    """A figure must stand whole: 39.9 is in "$39.90", but not in "139.9" or "39.95"."""
    text = text.rstrip(".!").strip() or text
    if number := re.fullmatch(r"(\d{1,18})(?:\.(\d{1,18}))?", text):
        whole, fraction = re.sub(r"\B(?=(?:\d{3})+$)", "[,\u202f]?", number[1]), (number[2] or "").rstrip("0")
        digits = whole + (rf"\.{fraction}0*" if fraction else r"(?:\.0+)?")
        return Pattern(pattern=rf"{_BEFORE}{digits}{_AFTER}|\n{digits}{_NO_NUMBERING}", turns="last")
    if not (text[0].isdigit() or text[-1].isdigit()):
        return Contains(text=[text], whole_words=True, turns="last")
    start, end = word_edges(text)
    if text[0].isdigit():
        start = rf"(?:\n|{_BEFORE})"
    if text[-1].isdigit():
        end = (r"0*" if re.search(r"\.\d+$", text) else r"(?:\.0+)?") + _AFTER
    return Pattern(pattern=start + any_phrase([text]) + end, turns="last")


def by_wording(gold: list[str]) -> Check:
    """The last reply holds a gold answer, or has just its words. A near match could have a wrong figure."""
    checks = [_occurring(text) for text in gold if len(text) <= 1000]
    if sentences := [text for text in gold if len(text.split()) > 1 or len(text) > 1000]:
        checks.append(StringSimilarity(to=sentences, unit="words", min_score=1))
    return ByWording(name=BY_WORDING, layer="facts", checks=checks, gold=gold)


class ByWording(AnyOf):
    type: str = Field(default_factory=lambda: "by_wording")  # type: ignore[assignment]
    gold: list[str]
    gold_by_session: dict[int, list[str]] = Field(default_factory=dict, exclude=True)
    """In place of `gold`, where several cases' checks are evaluated as one."""

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        found = super().evaluate(scope)
        sessions = dict(scope.subjects.select("subject", "session_key").iter_rows())
        golds = (self.gold_by_session.get(sessions[subject], self.gold) for subject in found["subject"])
        lacks = [f"the reply lacks {listed(gold, ' and ')}" for gold in golds]
        failed = pl.when(col("status") == "fail").then(pl.Series(lacks, dtype=pl.String)).otherwise("reason")
        passed = pl.when(col("status") == "pass").then(pl.lit("the reply has a gold answer"))
        return found.with_columns(reason=passed.otherwise(failed))
