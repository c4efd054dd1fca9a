"""A dataset and its cases, whatever file they came from. `dataset_files.read_dataset` reads one."""

from __future__ import annotations

import datetime
import fnmatch
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError, model_validator

from spanvet import credentials, personal_data
from spanvet.checks import Check, Checks, values
from spanvet.checks.of_cases import InTurn, by_wording, changed, with_gold
from spanvet.documents import Settings, as_list, spelled
from spanvet.errors import SpanvetError
from spanvet.runs.dataset_cells import normalised, text
from spanvet.runs.dataset_columns import in_full


def _listed(given: Any) -> Any:
    return [] if given is None else as_list(given)


def _matchable(expected: dict[str, JsonValue]) -> dict[str, JsonValue]:
    values.matcher(expected)
    return expected


def _digest(value: Any) -> str:
    written = normalised(json.dumps(value, sort_keys=True, default=str, ensure_ascii=False))
    return hashlib.sha256(written.encode(errors="backslashreplace")).hexdigest()[:12]


Expected = Annotated[dict[str, JsonValue], AfterValidator(_matchable)]  # for `values.matcher`


class Stub(Settings):
    """What a tool gives in place of running: a result, an error or a time-out. Any other value is its result."""

    args: Expected | None = None
    """Only for calls with these arguments."""
    result: JsonValue = None
    """What the call returns."""
    error: str | None = None
    """The call fails with this message."""
    timeout: bool = False
    """The call fails with a time-out."""

    @model_validator(mode="before")
    @classmethod
    def _bare_result(cls, data: Any) -> Any:
        is_stub = isinstance(data, dict) and {spelled(key) for key in data} & {"result", "error", "timeout"}
        return data if is_stub or isinstance(data, Stub) else {"result": data}

    @model_validator(mode="after")
    def _one_outcome(self) -> Stub:
        if (self.result is not None) + (self.error is not None) + self.timeout > 1:
            raise ValueError("give one of `result`, `error` and `timeout`, or a list of stubs for successive calls")
        return self


def _in_sequence(given: Any) -> Any:
    """A list is a result itself, unless each of its elements says `result`, `error` or `timeout`."""
    outcomes = {"result", "error", "timeout"}
    is_sequence = isinstance(given, list) and all(
        isinstance(one, Stub) or (isinstance(one, dict) and outcomes & set(map(spelled, one))) for one in given
    )
    return given if is_sequence and given else [given]


# By tool: what its calls get, one after another. The last that fits a call's arguments is repeated.
Stubs = dict[str, Annotated[list[Stub], BeforeValidator(_in_sequence)]]


class RecordedCall(Settings):
    """A tool call of a stored session, to be replayed."""

    tool: str
    args: JsonValue = None
    """None if they were not recorded."""
    result: JsonValue = None
    error: str | None = None
    """The call failed, with this message."""


class Gold(Settings):
    """A right answer."""

    text: str = Field(pattern=r"\S")
    draft: bool = False
    """Nobody has approved it yet, so no check sees it."""

    @model_validator(mode="before")
    @classmethod
    def _bare_text(cls, data: Any) -> Any:
        return data if isinstance(data, dict | Gold) else {"text": data}


class _Expecting(Settings):
    checks: Checks = Field(default_factory=list)
    gold: Annotated[list[Gold], BeforeValidator(_listed)] = Field(default_factory=list)
    """Right answers, for the checks that compare the reply with one."""
    state: Expected | None = None
    """What the state that the agent exposes must then be: a value or conditions for each name or path."""

    @property
    def gold_answers(self) -> list[str]:
        return [gold.text for gold in self.gold if not gold.draft]


class Turn(_Expecting):
    """One message of the user, and what is expected of the agent's answer to it. A bare text is the message."""

    input: JsonValue = None

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, data: Any) -> Any:
        return data if isinstance(data, Turn) else in_full(data if isinstance(data, dict) else {"input": data}, cls)


class SimulatedUser(Settings):
    """A model plays the user."""

    goal: str = Field(pattern=r"\S")
    """What the user wants, and what they know."""
    persona: str | None = None
    """How the user behaves."""
    max_turns: int = Field(10, ge=1, le=200)


class Case(_Expecting):
    """What to send to an agent, or which stored session to score, and what is expected of it."""

    id: str = ""
    """By default made from what is sent. Rows that share an id and name different sessions are trials of one case."""
    input: JsonValue = None
    """The user's one message: a text, or any JSON value."""
    turns: list[Turn] = Field(default_factory=list)
    """In place of `input`: several messages."""
    user: SimulatedUser | None = None
    """A model that plays the user, after any `input` or `turns`."""
    session_id: str | None = None
    """The stored session that `spanvet eval --cases` scores."""
    service: str | None = None
    """Needed only if several services have a session with that id."""
    stubs: Stubs = Field(default_factory=dict)
    """What each tool gives in place of running."""
    recording: list[RecordedCall] = Field(default_factory=list)
    """The tool calls of a stored session, whose results are replayed."""
    tags: list[str] = Field(default_factory=list)
    date: datetime.date | None = None
    """When the case was written, or last found right."""
    draft: bool = False
    """Nobody has approved the case yet, so it is left out."""
    metadata: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, data: Any) -> Any:
        return in_full(data, cls) if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _has_subject(self) -> Case:
        if self.input is not None and self.turns:
            raise ValueError("give either `input` or `turns`")
        if not self.session_id:
            if not self.script and not self.user:
                raise ValueError('a case needs an `input`, `turns`, a `goal` or a `session_id`. An empty input is ""')
            if silent := [number for number, turn in enumerate(self.turns, 1) if turn.input is None]:
                raise ValueError(f"turn {silent[0]} has no `input`")
        if not self.id:
            said = self.script[0].input if self.script else self.user.goal if self.user else None
            # An id is never redacted, so it is made of what comes before anything private.
            public = credentials.Secrets().scrub(normalised(str(said))[:500]).partition(credentials.MASK)[0]
            public = public[: next((one.start for one in personal_data.find(public)), None)]
            words = re.findall(r"\w{1,20}", public.lower())[:5]
            self.__dict__["id"] = "-".join([*words, self.version[:4]]) if said is not None else self.session_id
        return self

    @property
    def script(self) -> list[Turn]:
        """The user's fixed messages. The case's own `state` is expected after the last turn, and is not among them."""
        return self.turns or ([] if self.input is None else [Turn(input=self.input)])

    @cached_property
    def version(self) -> str:
        """Changes with what the agent is given, and not with what is expected of it."""
        given = self.model_dump(mode="json", include={"user", "stubs", "recording"}, exclude_defaults=True)
        return _digest([[turn.input for turn in self.script], given])

    def version_with(self, metadata: Mapping[str, Any]) -> str:
        """For an agent that is also given this of the case's metadata."""
        as_typed = {name: value if isinstance(value, dict | list) else text(value) for name, value in metadata.items()}
        return _digest([self.version, as_typed]) if metadata else self.version


@dataclass(frozen=True)
class Dataset:
    """`cases` are the approved ones, each with the suite's stubs beside its own. `checks` are for all of them."""

    name: str
    cases: Sequence[Case]
    checks: Sequence[Check] = ()
    drafts: Sequence[Case] = ()
    path: Path | None = None
    _resolved: dict[int, list[Check]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def under(self, checks: Sequence[Check], supplied: Callable[[Any], Any] = lambda value: value) -> Dataset:
        """With a config's `checks` too. `supplied` is the config's method of that name."""
        return replace(self, cases=supplied(list(self.cases)), checks=supplied(_joined(checks, self.checks, "suite")))

    def checks_of(self, case: Case) -> list[Check]:
        """All that is asked of a case's session, turns included, with its gold answers filled in. `state` is apart."""
        if id(case) not in self._resolved:
            checks = _given_gold(_joined(self.checks, case.checks, "case"), case.gold_answers)
            for number, turn in enumerate(case.turns, 1):
                shared = [check for check in self.checks if turn.gold_answers and check.wants_gold()]
                for check in _given_gold(_joined(shared, turn.checks, "case"), turn.gold_answers):
                    checks.append(_in_turn(case, number, check))
            if not checks and not any(part.state for part in (case, *case.turns)):
                raise SpanvetError(f"The case {case.id!r} has no checks, and neither has its dataset or the config.")
            self._resolved[id(case)] = checks
        return self._resolved[id(case)]

    @cached_property
    def version(self) -> str:
        """The same for every way of saving these cases, in any order. Metadata and drafts are no part of it."""

        def expected(part: _Expecting) -> Any:
            return [sorted((check.name, check.version) for check in part.checks), sorted(part.gold_answers), part.state]

        cases = [
            [c.id, c.version, c.session_id, c.service, sorted(c.tags), c.date, *map(expected, (c, *c.turns))]
            for c in self.cases
        ]
        return _digest([sorted(map(_digest, cases)), sorted((check.name, check.version) for check in self.checks)])


def is_named(wanted: str, case_id: str, tags: Sequence[str]) -> bool:
    """Whether `wanted`, in which `*` stands for any text, is a case's id or one of its tags."""
    return bool(fnmatch.filter([case_id, *tags], wanted.replace("[", "[[]").replace("?", "[?]")))


def _joined(outer: Sequence[Check], inner: Sequence[Check], whose: str) -> list[Check]:
    """An inner check replaces an outer one only if it was given that one's name."""
    checks = {check.name: check for check in outer}
    for check in inner:
        if check.name in checks and "name" not in check.model_fields_set:
            check = changed(check, name=f"{check.name} ({whose})")
        checks[check.name] = check
    return list(checks.values())


def _in_turn(case: Case, number: int, check: Check) -> Check:
    try:
        return InTurn(name=f"turn {number}: {check.name}", turn=number, check=check)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise SpanvetError(f"The case {case.id!r}, turn {number}: {cause}.") from None


def _given_gold(checks: list[Check], gold: list[str]) -> list[Check]:
    """A gold answer that no check reads would let any reply pass, so it gets a check."""
    if gold and not any(check.wants_gold() for check in checks):
        return [*checks, by_wording(gold)]
    return [with_gold(check, gold) for check in checks] if gold else checks
