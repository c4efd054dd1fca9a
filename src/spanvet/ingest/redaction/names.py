"""Which keys hide their values.

A rule is meant for the user's data. So one that merely happens to match leaves alone what sessions are rebuilt from.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from fnmatch import translate
from functools import lru_cache

_SEPARATORS = "[-_ ]"
_MAX_NAME = 500  # only this much of a name's end is matched
_COUNT = re.compile(r"(?i)tokens|token.?(count|usage|details)|first.?token|usage_details|^usage$")
_SESSION = re.compile(r"(?i)(session|conversation|thread|chat)[._]?id$")
# The attributes that say what a span is, rather than what was said in it.
_STRUCTURE = re.compile(
    r"(service|telemetry|otel)\.[\w.]+|spanvet\.(?!input|output)[\w.]+|error\.type|exception\.type|event\.name"
    r"|gen_ai\.(system|(operation|provider|tool|agent|workflow)\.(name|type)|(request|response)\.(model|id|finish_\w+)"
    r"|tool\.call\.id|request\.choice\.count)"
    r"|(llm|embedding)\.(model_name|provider|system|finish_reason|request\.type)|(tool|agent|tool_call)\.(name|id)"
    r"|openinference\.span\.kind|traceloop\.(span\.kind|\w+\.name)|langsmith\.span\.kind|mlflow\.spanType"
    r"|langfuse\.observation\.(type|level|model\.name)|spring\.ai\.tool\.(definition\.name|call\.id)"
    r"|ai\.(operationId|model\.\w+|response\.(id|model|finishReason)|toolCall\.(name|id)|telemetry\.functionId)"
    r"|(llm|gen_ai)\.\w+\.\d+\.(.+\.)?(role|type|finish_reason|tool_call_id|(tool_calls\.\d+|tool_call|function)\.(id|name))"
)


def _plain(name: str) -> str:
    return re.sub(_SEPARATORS, "", name.lower())


def is_count(name: str) -> bool:
    """Whether a number of this name counts a model's tokens."""
    return _COUNT.search(name) is not None


class Names:
    """Letter case, `_` and `-` make no difference. A rule matches a name, or any run of its dotted parts."""

    def __init__(self, rules: Sequence[str]) -> None:
        self._exact = {_plain(rule) for rule in rules if "." in rule}
        self._rules = [_matcher(_plain(rule)) for rule in rules]
        # Spans name their session in several ways. If only some were hidden, one session would become two.
        self._hides_sessions = any(map(self._matches, ("session.id", "gen_ai.conversation.id")))
        paths = [rule.split(".") for rule in self._exact]
        self._beginnings = {".".join(parts[:end]) for parts in paths for end in range(1, len(parts))}
        self.hides = lru_cache(8192)(self._hides)
        # For RE2: a text in which this finds nothing has no such key.
        longest = (max(re.split(r"[*.]", _plain(rule)), key=len) for rule in rules)
        self.maybe = "|".join(f"(?i:{'[-_ .]*'.join(map(re.escape, part))})" for part in longest)

    def begins_a_rule(self, name: str) -> bool:
        """As `user` does `user.id`."""
        return bool(self._beginnings) and _plain(name) in self._beginnings

    def within(self, outer: str, key: str) -> str:
        """The name of a member of the object `outer`: its key, or its path where that says more."""
        return f"{outer}.{key}" if key == "number" or self.begins_a_rule(outer) else key

    def _hides(self, name: str) -> bool:
        if _STRUCTURE.fullmatch(name := name[-_MAX_NAME:]):
            return _plain(name) in self._exact
        return self._matches(name) or (self._hides_sessions and _SESSION.search(name) is not None)

    def _matches(self, name: str) -> bool:
        return any(matches(f".{_plain(name)}.") for matches in self._rules)


def _matcher(rule: str) -> Callable[[str], object]:
    """Without a star, dots make no difference either: `user_id` is `user.id`."""
    if "*" in rule:
        return re.compile(translate(f"*.{rule}.*")).match
    return re.compile(r"\." + r"\.?".join(map(re.escape, rule.replace(".", ""))) + r"\.").search
