"""A store's redaction rules, and how they are kept. It loads no data library."""

from __future__ import annotations

import hashlib
import operator
import re
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spanvet.errors import SpanvetError
from spanvet.store import Store

if TYPE_CHECKING:
    from spanvet.ingest.redaction.texts import Texts

_STATE = "redaction"
# Loose on purpose: a config that matches is read in full, and one that does not has no section, right or misspelt.
_MENTIONED = re.compile(rb"""(?im)^[^#\n]*\b(?:re[acd]{2,3}t|redac|retac)\w*["']?\s*[:=]""")


@dataclass(frozen=True)
class Rules:
    """What is redacted. `patterns` has pairs of a label and a regular expression."""

    kinds: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    patterns: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Rules:
        patterns = tuple((label, pattern) for label, pattern in stored.get("patterns", ()))
        return cls(tuple(stored.get("kinds", ())), tuple(stored.get("keys", ())), patterns)

    def __bool__(self) -> bool:
        return bool(self.kinds or self.keys or self.patterns)

    def __str__(self) -> str:
        listed = vars(self) | {"patterns": [pattern for _, pattern in self.patterns]}
        return "; ".join(f"the {name} {', '.join(rules)}" for name, rules in listed.items() if rules)

    def __or__(self, other: Rules) -> Rules:
        return Rules(*(tuple(dict.fromkeys(own + vars(other)[name])) for name, own in vars(self).items()))

    def __sub__(self, other: Rules) -> Rules:
        return Rules(*(tuple(x for x in own if x not in vars(other)[name]) for name, own in vars(self).items()))


@dataclass(frozen=True)
class Kept:
    """The store's rules, those that it had before each reset, and the key of its placeholders."""

    rules: Rules
    earlier: tuple[Rules, ...]
    key: bytes

    def all_texts(self) -> Texts | None:
        """What redacts by every rule that the store has ever had. None if there was none."""
        rules = reduce(operator.or_, self.earlier, self.rules)
        return texts_of(rules, self.key) if rules else None

    def spellings(self, value: str) -> list[str]:
        """The value, then what each set of rules may have made of it."""
        found = [value]
        for rules in filter(None, [self.rules, *self.earlier]):
            found += texts_of(rules, self.key).forms_of(value)
        return list(dict.fromkeys(found))


@lru_cache(8)
def texts_of(rules: Rules, key: bytes) -> Texts:
    from spanvet.ingest.redaction.texts import Texts

    return Texts(rules, key)


def kept_by(store: Store) -> Kept:
    state = store.read_state(_STATE)
    earlier = tuple(map(Rules.of, state.get("earlier", ())))
    return Kept(Rules.of(state.get("rules", {})), earlier, bytes.fromhex(state.get("key", "")))


def keep(store: Store, rules: Rules, *, is_reset: bool = False, read_from: bytes = b"") -> None:
    """Adds to the store's rules, or with `is_reset` replaces them. `read_from` is the text of their config."""
    if not store.writable or not (rules or is_reset):
        return
    with store.lock(_STATE):
        stored, kept = store.read_state(_STATE), kept_by(store)
        new = rules if is_reset else kept.rules | rules
        if new != kept.rules or (read_from and stored.get("read") != _stamp(read_from)):
            earlier = dict.fromkeys(filter(None, [*kept.earlier, kept.rules if new != kept.rules else None]))
            store.write_state(
                _STATE,
                {
                    "key": (kept.key or secrets.token_bytes(32)).hex(),
                    "rules": asdict(new),
                    "earlier": list(map(asdict, earlier)),
                    "read": _stamp(read_from),
                },
            )


def _stamp(config: bytes) -> str:
    return hashlib.sha256(config).hexdigest()


def follow(store: Store, config: Path, text: bytes | None = None) -> None:
    """Gives the store a config's rules, whatever mistakes its other sections have. `text` stands in for the file."""
    try:
        text = config.read_bytes() if text is None else text
    except FileNotFoundError:
        return
    except OSError as error:
        raise SpanvetError(f"Cannot read {config}: {error.strerror}.") from error
    if _MENTIONED.search(text.replace(b"\0", b"")) and store.read_state(_STATE).get("read") != _stamp(text):
        from spanvet.ingest.redaction.settings import rules_in

        keep(store, rules_in(config, text), read_from=text)
