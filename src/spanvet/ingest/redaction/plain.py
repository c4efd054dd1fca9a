"""Replaces the private parts of a text that has no structure."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator
from typing import Any

import re2

from spanvet import credentials, marks, personal_data, placeholders
from spanvet.ingest.redaction.names import Names
from spanvet.ingest.redaction.rules import Rules

Range = tuple[int, int, str]  # where a private part starts and ends, and its label, which is empty for a placeholder
_PLACEHOLDER = re.compile(placeholders.PATTERN)
_SPARED = re.compile(rf"{placeholders.PATTERN}|{marks.SESSION}[0-9a-f]{{12}}|{re.escape(credentials.MASK)}")
_ESCAPE = re.compile(r"(?<!\\)\\++(?:u([0-9a-fA-F]{4})|([nrt/]))|%(40|2[0Bb])")
_SIGNS = {"n": "\n", "r": "\r", "t": "\t", "/": "/"}
_NAMED = re.compile(r"""(?<![\w.-])([\w.-]{1,100}+)(\\*+["'])?(?:\*\*)?[ \t]*+([:=])(?!//)(?:\*\* )?[ \t]*+""")
_QUOTED = re.compile(r"""b?(?:\\*+"((?:[^"\\\n]|\\++[^"\n])*+)|'((?:[^'\\\n]|\\.)*+))""")
# What a value without quotes runs up to, outside its own brackets: in a dictionary, after `=`, and in a line of prose.
_BARE = {
    "member": re.compile(r"""(?:\\.|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|[^\n,()\[\]{}])*+"""),
    "=": re.compile(r"""[^\s"'\\&,;()\[\]{}<>]*+"""),
    ":": re.compile(r"""[^\n\r"\\\[\]{}]*+"""),
}
_BRACKET = re.compile(r"""\\.|"(?:[^"\\\n]|\\.)*+"?|(?<!\w)b?'(?:[^'\\\n]|\\.)*+'?|([(\[{])|([)\]}])""")
SURROGATE = re.compile("[\ud800-\udfff]")
_LONG_NUMBER = re.compile(r"[0-9]{4}.?[0-9]{4}")
_ONE_PIECE = {*personal_data.NOUNS, placeholders.DIGITS}
_CONTEXT = 60  # characters of a key that may say what a number is


def compiled(pattern: str) -> Any:
    """RE2 takes time in proportion to the text, whatever the pattern."""
    options = re2.Options()
    options.log_errors = False
    return re2.compile(pattern, options)


class Plain:
    def __init__(self, rules: Rules, key: bytes) -> None:
        self._key = key
        self._kinds = [kind for kind in personal_data.NOUNS if kind in rules.kinds]
        self._patterns = [(label, compiled(pattern)) for label, pattern in rules.patterns]
        self._may_be_personal = compiled(personal_data.MAYBE).search
        self._has_keys = bool(rules.keys)
        self.names = Names(rules.keys)
        self.secrets = credentials.Secrets() if "secret" in rules.kinds else None

    def placeholder(self, value: str, label: str, name: str = "") -> str:
        """One piece of personal data has one placeholder, whichever rule takes it and however it is spelled."""
        if not value or _SPARED.fullmatch(value):
            return value
        value = whole[1] if (whole := re.fullmatch(r"(-?\d+)\.0", value)) else value  # 5.0 in JSON is 5
        found = [] if label in _ONE_PIECE else list(self._personal(value, name, personal_data.NOUNS))
        if len(found) == 1 and found[0][:2] == (0, len(value)):
            label, found = found[0][2], []
        if label in _ONE_PIECE:
            value = personal_data.normal(label, value)
        held = [kind for *_, kind in found]
        held += [kind for inner in _PLACEHOLDER.finditer(value) for kind in inner[1].split("+")]
        labels = [label, *(kind for kind in personal_data.NOUNS if kind in held)]
        return f"[{'+'.join(labels)}:{placeholders.digest(self._key, value)}]"

    def redacted(self, text: str, name: str = "") -> str:
        """`name` is the key that the text stands under."""
        view, places, shifts = _unescaped(text)
        pieces, done = [], 0
        for start, end, label in _merged(self._ranges(view, name)):
            first, last = (place + shifts[bisect.bisect_left(places, place)] for place in (start, end))
            pieces += [text[done:first], self.placeholder(view[start:end], label, name)]
            done = last
        return "".join(pieces) + text[done:]

    def _personal(self, text: str, name: str, kinds: Any) -> Iterator[Range]:
        if kinds and self._may_be_personal(SURROGATE.sub("?", text)):
            before = " ".join(credentials.words_of(name[-_CONTEXT:])) + ": "
            for one in personal_data.find(before + text, kinds):
                if one.start >= len(before):
                    yield one.start - len(before), one.end - len(before), one.kind

    def _ranges(self, text: str, name: str) -> list[Range]:
        found = list(self._personal(text, name, self._kinds))
        if "card" in self._kinds and _LONG_NUMBER.search(text):
            found += [(one.start(1), one.end(1), placeholders.DIGITS) for one in personal_data.possible_cards(text)]
        for label, pattern in self._patterns:
            matches = pattern.finditer(SURROGATE.sub("?", text))
            found += [(one.start(), one.end(), label) for one in matches if one[0]]
        found += self.pairs(text, 0, len(text))
        if self.secrets:
            blanked = self.secrets.scrub(text.replace("\0", " "), lambda secret: "\0" * len(secret))
            found += [(one.start(), one.end(), "secret") for one in re.finditer("\0+", blanked)]
        return found and [*((*one.span(), "") for one in _SPARED.finditer(text)), *found]

    def pairs(self, text: str, place: int, end: int) -> Iterator[Range]:
        """The hidden values whose names stand from `place` to `end`.

        `name=value` ends with the word, and `name: value` with the line, but neither within brackets.
        """
        while self._has_keys and (named := _NAMED.search(text, place, end)):
            start = place = named.end()
            if self.names.hides(named[1]):
                if quoted := _QUOTED.match(text, place):
                    start, place = quoted.span(quoted.lastindex or 0)
                else:
                    place = end_of_value(text, place, "member" if named[2] and named[3] == ":" else named[3])
                if value := text[start:place].rstrip():
                    yield start, start + len(value), placeholders.BY_KEY


def end_of_value(text: str, place: int, form: str = "member") -> int:
    """Where a value without quotes ends, such as `Address(street="Elm Road")`. A bracket left open takes all."""
    while (bare := _BARE[form].match(text, place)) and text.startswith(("(", "[", "{"), place := bare.end()):
        depth = 0
        for found in _BRACKET.finditer(text, place):
            depth += bool(found[1]) - bool(found[2])
            if not depth:
                place = found.end()
                break
        else:
            return len(text)
    return place


def _merged(ranges: list[Range]) -> list[Range]:
    """Ranges that overlap become one, with the longest's label. One that lies within a placeholder is dropped."""
    merged: list[Range] = []
    for start, end, label in sorted(ranges, key=lambda one: (one[0], -one[1])):
        if not merged or start >= merged[-1][1]:
            merged.append((start, end, label))
        elif end > merged[-1][1]:
            first, _, before = merged[-1]
            merged[-1] = (first, end, next((x for x in (before, label) if x and x not in _ONE_PIECE), "text"))
    return [one for one in merged if one[2]]


def _unescaped(text: str) -> tuple[str, list[int], list[int]]:
    """The text as it was before JSON or a URL escaped it, where its escapes are, and the length saved before each."""
    places: list[int] = []
    shifts = [0]

    def sign(escape: re.Match[str]) -> str:
        places.append(escape.start() - shifts[-1])
        shifts.append(shifts[-1] + len(escape[0]) - 1)
        return _SIGNS[escape[2]] if escape[2] else chr(int(escape[1] or escape[3], 16))

    return _ESCAPE.sub(sign, text) if "\\" in text or "%" in text else text, places, shifts
