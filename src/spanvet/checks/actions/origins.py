"""Whether an argument was taken from what the agent had been told by then."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import BeforeValidator, Field, model_validator

from spanvet import placeholders
from spanvet.checks import values
from spanvet.checks.actions.calls import UNSURE, OneTool, arguments, either, label
from spanvet.checks.base import Texts
from spanvet.checks.scope import Scope, named
from spanvet.credentials import MASK
from spanvet.documents import as_list, spelled

col = pl.col
Source = Literal["user", "results", "instructions"]
_Told = tuple[
    int, str | None, bool
]  # when; the text in lower case, or None if it is not known; whether it surely counts
_NUMBER = re.compile(r"(?<![a-z0-9])[0-9]+(?:[.,][0-9]+)*")
_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')
_THOUSANDS, _DOTTED = re.compile(r"\d{1,3}(,\d{3})+(\.\d+)?"), re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_SPACED = re.compile(r"(?<![a-z0-9.,])[0-9]{1,3}(?:[ \u00a0\u202f][0-9]{3})+(?:,[0-9]{1,2})?(?![0-9])")
_UNEVEN = re.compile(placeholders.UNEVEN)
_WORD = frozenset("abcdefghijklmnopqrstuvwxyz0123456789")


def _sources(given: Any) -> Any:
    return [spelled(source) for source in as_list(given)]


def _leaves(value: Any) -> Iterator[str | float]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif type(value) in (str, int, float) and value != "":
        yield value


@lru_cache(4096)
def _numbers(text: str) -> frozenset[float]:
    """The numbers in a text. A comma may be a decimal mark only in prose, which JSON has in its strings."""
    text = text.replace("\\n", " ")
    parts = _STRING.split(text) if text[:1] in "[{" else ["", text]
    data = parts[::2] + [string for string in parts[1::2] if string[:1] in "[{"]
    prose = [string for string in parts[1::2] if string[:1] not in "[{"]
    readings = []
    for found in _NUMBER.findall(";".join(data)):
        readings += found.split(",") + [found.replace(",", "")] * bool(_THOUSANDS.fullmatch(found))
    for found in _NUMBER.findall(spoken := ";".join(prose)) + _SPACED.findall(spoken):
        if _THOUSANDS.fullmatch(found := re.sub(r"\s", "", found)):
            readings.append(found.replace(",", ""))
        elif re.fullmatch(r"(\d+|\d{1,3}(\.\d{3})+),\d+", found):
            readings.append(found.replace(".", "").replace(",", "."))
        else:
            readings += found.split(",") + [found.replace(".", "")] * bool(_DOTTED.fullmatch(found))
    return frozenset(float(r) if "." in r else int(r) for r in readings if r.count(".") < 2 and len(r) < 100)


def _occurs(needle: str, text: str) -> bool:
    """As a whole: 123 is not in 51234 or 123.50, nor lee@example.com in ann.lee@example.com."""
    start = text.find(needle)
    while start >= 0:
        end = start + len(needle)
        before, after = text[max(0, start - 2) : start], text[end : end + 12]
        joins_left = needle[0] in _WORD and before[-1:] in _WORD and before[-2:-1] != "\\"
        joins_right = needle[-1] in _WORD and after[:1] in _WORD
        if "@" in needle:
            joins_left |= bool(re.fullmatch(r"[a-z0-9][._+-]", before))
            joins_right |= bool(re.match(r"[.-][a-z0-9]", after))
        elif needle.isdigit():
            joins_left |= bool(re.fullmatch(r"[0-9]\.", before))
            joins_right |= bool(re.match(r"\.0*[1-9]", after))
        if not joins_left and not joins_right:
            return True
        start = text.find(needle, start + 1)
    return False


def _was_told(value: str | float, told: Sequence[_Told], by_ns: int) -> bool | None:
    if isinstance(value, str):  # a result in JSON may spell it with escapes
        plain = value.isascii() and value.isalnum()
        spellings = [value] if plain else {value, *(json.dumps(value, ensure_ascii=a)[1:-1] for a in (True, False))}
        needles = [re.sub(rf"^{placeholders.PATTERN}$", r"\2", spelling.lower()) for spelling in spellings]
        amount = float(value) if re.fullmatch(r"[0-9]{1,15}\.[0-9]{1,2}", value) else None
    else:
        needles, amount = [], abs(value)
    answer: bool | None = None if isinstance(value, str) and (MASK in value or _UNEVEN.search(value)) else False
    for when, text, is_sure in told:
        if when > by_ns:
            break
        if text is None:
            answer = None
        elif any(_occurs(n, text) for n in needles) or (amount is not None and amount in _numbers(text)):
            if is_sure:
                return True
            answer = None
        elif ":h" in text and _may_hide(text, str(value)):
            answer = None
    return answer


def _may_hide(text: str, value: str) -> bool:
    """Whether redaction may have taken the value, or something that it is a part of, out of the text."""
    if re.match(placeholders.PART_OF_EMAIL, value) and re.search(placeholders.OF_EMAIL, text):
        return True
    is_number = re.fullmatch(r"[\d\s()+./-]{4,}", value)
    return bool(re.search(placeholders.UNEVEN if is_number else placeholders.OF_KEY, text))


class ArgFrom(OneTool):
    """An argument's value occurs in the user's words or in an earlier result. It passes if the tool is not called."""

    reads_earlier_turns = True
    type: Literal["arg_from"] = "arg_from"
    arg: Texts
    """The argument's name or path, or several. Of a list or an object, each text and number must occur."""
    sources: (
        Annotated[
            list[Source], BeforeValidator(_sources, json_schema_input_type=Source | list[Source]), Field(min_length=1)
        ]
        | None
    ) = None
    """Of `user`, `results` and `instructions`. By default the first two, or `results` if there is `from_tools`."""
    from_tools: Texts | None = None
    """Only the results of these tools count."""

    @model_validator(mode="after")
    def _consistent(self) -> ArgFrom:
        if self.from_tools and "results" not in self._allowed():
            raise ValueError("`from_tools` needs `results` among the `sources`")
        return self

    def _allowed(self) -> list[Source]:
        return self.sources or (["results"] if self.from_tools else ["user", "results"])

    def reads_text(self) -> bool:
        return True

    def is_suspect(self) -> bool:
        return True

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        calls = self.among(self.calls(scope)).filter(col("fits").fill_null(True))
        calls = calls.join(scope.subjects.select("subject", "session_key"), on="subject", maintain_order="left")
        told = self._told(scope, calls).rows_by_key("session_key")
        words = {
            "user": "the user's words",
            "results": f"an earlier result{f' of {either(self.from_tools)}' if self.from_tools else ''}",
            "instructions": "the instructions",
        }
        where = " or ".join(words[source] for source in self._allowed())
        findings = [
            self._trace(text, told.get(session, []), began_ns, where)
            for session, text, began_ns in calls.select("session_key", "input", "began_ns").rows()
        ]
        judged = calls.hstack(pl.DataFrame(findings, {"obeys": pl.Boolean, "why": pl.String}, orient="row"))
        fault = pl.format("{}: {}", label(), pl.when("fits").then("why").otherwise(pl.lit(UNSURE)))
        passed = f"each {' and '.join(self.arg)} of {either(self.tool)} is in {where}"
        return self.each_call(scope, judged.with_columns(obeys=col("obeys") | ~col("fits")), fault, passed, firm=False)

    def _trace(self, text: str | None, told: Sequence[_Told], by_ns: int, where: str) -> tuple[bool | None, str | None]:
        if (given := arguments(text)) is None:
            return None, "the spans don't show its arguments"
        doubt = None
        for path, value in (found for arg in self.arg for found in values.at(given, arg)):
            if value in (values.MISSING, None, ""):
                return False, f"it has no {path}"
            for leaf in _leaves(value):
                answer = _was_told(leaf, told, by_ns)
                if answer is False:
                    return False, f"{path} {values.shown(leaf)} is not in {where}"
                if answer is None:
                    doubt = doubt or f"the spans don't show whether {path} {values.shown(leaf)} is in {where}"
        return (None, doubt) if doubt else (True, None)

    def _told(self, scope: Scope, calls: pl.DataFrame) -> pl.DataFrame:
        """What each whole session was told before its last call, by time. An error may echo a made-up value."""
        last = calls.group_by("session_key").agg(last_ns=col("began_ns").max())
        items = scope.items.select(
            *("session_key", "trace_key", "item", "kind", "role", "name", "agent", "call_id", "spoken", "failed"),
            *("truncated", "start_ns", "end_ns", "input", "output"),
        ).join(last, on="session_key")
        is_turn, is_text, is_result = (
            col("item") == "trace",
            col("item") == "text",
            col("kind").is_in(["tool", "retrieval"]),
        )
        # A prompt's history tells of earlier turns that have no spans here; but one agent can write another's prompt.
        is_history = is_text & ~col("spoken")
        has_step = col("call_id").is_null() | (col("kind") == "tool").any().over("session_key", "call_id")
        is_chosen = named(col("name"), self.from_tools or ["*"])
        sources = {
            "user": is_turn | (is_history & (col("role") == "user")),
            "results": ((is_result & is_chosen) | (is_history & (col("role") == "tool") & ~has_step))
            & col("failed").ne_missing(True),
            "instructions": is_text & (col("role") == "system"),
        }
        is_alone = col("agent").drop_nulls().n_unique().over("trace_key") < 2
        told = items.with_columns(
            when=pl.when(is_result).then("end_ns").otherwise(col("start_ns").min().over("trace_key")),
            is_sure=~is_history | pl.when(col("role") == "tool").then(not self.from_tools).otherwise(is_alone),
        ).filter(pl.any_horizontal(sources[source] for source in self._allowed()), col("when") <= col("last_ns"))
        text = pl.when(is_result | col("role").eq_missing("tool")).then("output").otherwise("input")
        known = told.select("session_key", "when", text.str.to_lowercase().alias("text"), "is_sure")
        lacking = told.filter("truncated").select("session_key", "when")
        if "instructions" in self._allowed():  # they are not recorded where no prompt is
            silent = items.filter(col("kind") == "model", col("input").is_null()).select("session_key", when="start_ns")
            lacking = pl.concat([lacking, silent])
        return pl.concat([known, lacking], how="diagonal").sort("when")
