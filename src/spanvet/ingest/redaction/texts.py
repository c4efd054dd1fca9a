"""Redacts a text and the JSON within it, at any depth of JSON in strings.

JSON is scanned, not parsed: all but the private values stays as it was written, and JSON that was cut short, stands
within prose or is Python's print of a dictionary is read alike.
"""

from __future__ import annotations

import base64
import json
import re
from dataclasses import dataclass, field
from functools import lru_cache, reduce

from spanvet import credentials, personal_data, placeholders
from spanvet.ingest.redaction.names import is_count
from spanvet.ingest.redaction.plain import SURROGATE, Plain, compiled, end_of_value
from spanvet.ingest.redaction.rules import Rules

_MAX_DEPTH = 12  # of JSON in strings. What lies deeper is replaced whole
_MAX_CACHED = 8192  # characters of a text whose result is remembered
_STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_WORD = r"(?:-?\d++(?:\.\d++)?+(?:[eE][-+]?\d++)?+|true|false|True|False|null|None|NaN|-?Infinity)"
# An object or a list of up to four levels. A conversation repeats its messages in every prompt, and each is read once.
_SMALL = re.compile(
    reduce(lambda inner, _: rf"""[\[{{](?:{_STRING}|[^\[\]{{}}"']++{inner and "|" + inner})*+[\]}}]""", range(4), ""),
    re.S,
)
_START = re.compile(rf"""\{{\s*+(?:{_STRING}|'[^'\n]*+')\s*+:|\[\s*+(?=["'\[{{]|{_WORD}\s*+[,\]])""")
_LONE_STRING = re.compile(rf"\s*+{_STRING}\s*+", re.S)
_TOKEN = re.compile(
    rf"""[\s,]*+(?:({_STRING}|'(?:[^'\\\n]++|\\.)*+')(\s*+:)?"""
    rf"|({_WORD})(?=\s*+[,\]}}])"
    r"|([\[{])|([\]}]))",
    re.S,
)
_CUT_STRING = re.compile(r"""([\s,]*+)(["'])((?:(?!\2)[^\\]|\\.)*+)\\?""", re.S)
_GAP = re.compile(r"[\s,]*+")
_NUMBER = re.compile(r"-?\d{1,9}(\.\d+)?")  # that may be a count
# How the description of a value begins. Records of CRMs and maps have `properties` too, with real values.
_SCHEMA = re.compile(
    r"""\s*+["'](?:type["']\s*+:\s*+\[?\s*+["'](?:string|number|integer|boolean|object|array|null)|description|title"""
    r"""|\$ref|(?:any|one|all)Of|enum|items|default|format|pattern|examples|(?:additionalP|p)roperties|m(?:ax|in)\w+)["']""",
    re.I,
)
# A message or a tool call has members that tie it to others, and whose names a user's record may have too.
_OF_A_CALL = {
    "arguments",
    "args",
    "parameters",
    "input_schema",
    "function",
    "tool_call_id",
    "tool_use_id",
    "toolCallId",
}
_CALL_TYPES = {"tool", "tool_call", "tool_use", "tool_call_response", "function", "function_call"}
_CALL_KEYS = {"functionCall", "functionResponse", "function_call", "function_response", "toolUse"}
_PART_TYPE = re.compile(r"(\w+_)?text|(tool|function)[\w-]*|reasoning|thinking|message|ai|human|system")
_TIES = {"role", "type", "id", "finish_reason", "tool_call_id", "tool_use_id", "call_id", "toolCallId"}
# In a pattern: anchors, and what may stand for a line break or a quote. JSON must be taken apart for it to match.
_NEEDS_PLAIN_TEXT = re.compile(r"""[$^"'\n\t]|(?<!\\)\.|\\[^bdw.+()@-]|\\b[*+?{]|\[:|\[[^\]]*[ !]-""")
_ESCAPED = r"\\[u/]|%(?:40|2[0Bb])|bytesValue"


@dataclass
class _Container:
    name: str  # the key that it stands under
    label: str  # of the rule that hides all that it holds, if any
    is_object: bool
    key: str = ""
    members: dict[str, str] = field(default_factory=dict)  # each key, with its value if that is a string
    doubtful: list[tuple[int, str, str]] = field(default_factory=list)  # a piece, its key, and what it is if a tie

    def has_as_tie(self, key: str) -> bool:
        get = self.members.get
        is_typed = {get("type"), get("role")} & _CALL_TYPES
        if is_typed or self.name in _CALL_KEYS or not _OF_A_CALL.isdisjoint(self.members):
            return True
        is_message = "role" in self.members and ("content" in self.members or "parts" in self.members)
        return key in _TIES and (is_message or (key == "type" and bool(_PART_TYPE.fullmatch(get("type", "")))))


class Texts:
    """Thread-safe."""

    def __init__(self, rules: Rules, key: bytes) -> None:
        self._plain = plain = Plain(rules, key)
        loose = [pattern.replace(r"\b", "") for _, pattern in rules.patterns if not _NEEDS_PLAIN_TEXT.search(pattern)]
        signs = [
            *(sign for kind, sign in personal_data.SIGNS.items() if kind in rules.kinds),
            *([credentials.MAYBE] if plain.secrets else []),
            *([plain.names.maybe] if rules.keys else []),
            *([r'["\\]|[\[{]\s*\''] if len(loose) < len(rules.patterns) else []),
            _ESCAPED,
        ]
        # For RE2: a text that matches none of these is left as it is, unless its key hides it.
        self.maybe = ["|".join(signs), *dict.fromkeys([*loose, *(pattern for _, pattern in rules.patterns)])]
        self._maybe = [compiled(pattern).search for pattern in self.maybe]
        self.within = plain.names.within
        self._cached, self._small = lru_cache(2048)(self._redacted), lru_cache(2048)(self._whole)

    def hides(self, name: str) -> bool:
        """Whether all that stands under this key is replaced."""
        return bool(self._label(name, ""))

    def may_hide(self, name: str) -> bool:
        secrets = self._plain.secrets
        return self._plain.names.hides(name) or bool(secrets and secrets.named(name, "a1" * 10))

    def text(self, text: str, name: str = "", depth: int = 0) -> str:
        """A text, whatever its key `name` says of it."""
        return (self._cached if len(text) <= _MAX_CACHED else self._redacted)(text, name, depth)

    def value(self, text: str, name: str, depth: int = 0, label: str = "") -> str:
        """A text or a number under the key `name`, within something that `label` hides."""
        if _NUMBER.fullmatch(text) and is_count(name):
            return text
        label = label or self._label(name, text)
        if not label or (label == "secret" and text in ("true", "false", "True", "False")):
            return self.text(text, name, depth)
        if _LONE_STRING.fullmatch(text) or (is_count(name) and text.startswith("{")):  # JSON that spanvet may read
            scanned, end = self._scanned(text, 0, name, depth, label) if depth < _MAX_DEPTH else ("", 0)
            if end == len(text):
                return scanned
        return self._plain.placeholder(text, label, name)

    def structure(self, text: str, name: str) -> str:
        """JSON under the key `name`. It keeps its shape."""
        return (
            self._scanned(text, 0, name, 0, self._label(name, text))[0]
            if self.may_hide(name)
            else self.text(text, name)
        )

    def binary(self, encoded: str, name: str, label: str = "") -> str:
        """Bytes in base64, which may well be text."""
        try:
            text = base64.b64decode(encoded, validate=True).decode(errors="surrogateescape")
        except ValueError:
            return self.value(encoded, name, 1, label)
        new = self.value(text, name, 1, label)
        return encoded if new == text else base64.b64encode(new.encode(errors="replace")).decode()

    def forms_of(self, value: str) -> list[str]:
        """What a value may become, under any key."""
        hidden = [self._plain.placeholder(value, label) for label in (placeholders.BY_KEY, "secret")]
        return [self.text(value), self.text(value, "phone"), *hidden]

    def _label(self, name: str, value: str) -> str:
        if self._plain.names.hides(name):
            return placeholders.BY_KEY
        return "secret" if self._plain.secrets and self._plain.secrets.named(name, value) else ""

    def _is_suspect(self, text: str) -> bool:
        searched = text.encode(errors="replace")
        return any(search(searched) for search in self._maybe)

    def _whole(self, text: str, name: str, depth: int) -> str | None:
        """An object or a list within another. None if it turns out not to be JSON."""
        scanned, end = self._scanned(text, 0, name, depth) if self._is_suspect(text) else (text, len(text))
        return scanned if end == len(text) else None

    def _redacted(self, text: str, name: str, depth: int) -> str:
        if not self._is_suspect(text):
            return text
        if depth > _MAX_DEPTH:
            return self._plain.placeholder(text, placeholders.BY_KEY)
        if _LONE_STRING.fullmatch(text):
            old = _read(literal := text.strip())
            return text.replace(literal, _written(self.text(old, name, depth + 1), old, literal))
        pieces, done, place = [], 0, 0
        while start := _START.search(text, place):
            # What stands after a hidden name, as in `address={...}`, goes with the prose.
            place = max((end for _, end, _ in self._plain.pairs(text, place, start.start())), default=0)
            if place > start.start():
                continue
            scanned, place = self._scanned(text, start.start(), name, depth)
            # Prose has brackets and quotes too, and is best read in one piece.
            if scanned[-1] in "]}" or ":" in scanned or place == len(text):
                pieces += [self._prose(text[done : start.start()], name), scanned]
                done = place
        return "".join(pieces) + self._prose(text[done:], name)

    def _prose(self, text: str, name: str) -> str:
        return text and self._plain.redacted(text, name)

    def _scanned(self, text: str, place: int, name: str, depth: int, label: str = "") -> tuple[str, int]:
        """The JSON that starts at `place`, redacted, and where it ends or stops being JSON."""
        pieces: list[str] = []
        stack = [inner := _Container(name, label, False, name)]
        while True:
            if not (token := _TOKEN.match(text, place)):
                piece, place = self._foreign(text, place, inner, pieces, depth + 1)
                if not piece:
                    break
                pieces.append(piece)
                continue
            literal, colon, word, opening, closing = token.groups()
            piece, place = token[0], token.end()
            if opening:
                # The members of a JSON schema's `properties` describe values, and hold none.
                is_schema = opening == "{" and inner.name == "properties" and _SCHEMA.match(text, place)
                label = inner.label or ("" if is_schema or len(stack) == 1 else self._label(inner.key, ""))
                inner.members[inner.key] = ""
                stands_alone = len(stack) > 1 and not label and not self._plain.names.begins_a_rule(inner.key)
                small = stands_alone and _SMALL.match(text, place - 1, place + _MAX_CACHED)
                if small and (whole := self._small(small[0], inner.key, depth)):
                    piece, place = piece[:-1] + whole, small.end()
                else:
                    stack.append(inner := _Container(inner.key, label, opening == "{", inner.key))
            elif closing:
                for index, key, kept in inner.doubtful:
                    pieces[index] = kept if inner.has_as_tie(key) else pieces[index]
                stack.pop()
                inner = stack[-1]
            elif colon and inner.is_object:
                inner.key = self.within(inner.name, key := _read(literal))
                piece = piece.replace(literal, _written(self.text(key, "", depth + 1), key, literal), 1)
            elif word not in ("null", "None"):
                piece = self._member(piece, literal or word, inner, len(pieces), depth + 1)
            pieces.append(piece)
            if len(stack) == 1:
                break
        return "".join(pieces), place

    def _foreign(self, text: str, place: int, inner: _Container, pieces: list[str], depth: int) -> tuple[str, int]:
        """What is no JSON, and where it ends: a string that was cut short, or a hidden value such as `Decimal(1)`.

        Anything else is left to be read as prose.
        """
        if cut := _CUT_STRING.fullmatch(text, place):
            literal = cut[2] + cut[3] + cut[2]
            return self._member(cut[1] + literal, literal, inner, len(pieces), depth)[:-1], len(text)
        follows_key = bool(pieces) and pieces[-1].endswith(":")
        if label := inner.label or (follows_key and self._label(inner.key, "")):
            start = gap.end() if (gap := _GAP.match(text, place)) else place
            if (end := end_of_value(text, start)) > start:
                return text[place:start] + json.dumps(self.value(text[start:end], inner.key, depth, label)), end
        return "", place

    def _member(self, piece: str, literal: str, inner: _Container, index: int, depth: int) -> str:
        key, old = inner.key, _read(literal)
        inner.members[key] = old
        if key == "bytesValue":
            new = self.binary(old, inner.name, inner.label)
        elif _NUMBER.fullmatch(old) and is_count(inner.name):
            new = old
        else:
            new = self.value(old, key, depth, inner.label)
        if new == old:
            return piece
        if not inner.label and (key in _TIES or key in ("name", "toolName")):
            inner.doubtful.append(
                (index, key, piece.replace(literal, _written(self.text(old, key, depth), old, literal)))
            )
        return piece.replace(literal, _written(new, old, literal), 1)


def _read(literal: str) -> str:
    """The text of a string, a number or a word."""
    if literal[0] not in "\"'":
        return literal
    inside = literal[1:-1]
    if "\\" not in inside:
        return inside
    try:
        return str(json.loads(literal, strict=False))
    except ValueError:  # Python's string, or a broken one. Escapes that are left are still seen through
        return re.sub(r"""\\([\\'"n])""", lambda escape: "\n" if escape[1] == "n" else escape[1], inside)


def _written(new: str, old: str, literal: str) -> str:
    if new == old:
        return literal
    return repr(new) if literal[0] == "'" else json.dumps(new, ensure_ascii=bool(SURROGATE.search(new)))
