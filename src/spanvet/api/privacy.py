"""Shows, tries out and resets a store's redaction rules."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from spanvet.api.stores import PathLike
from spanvet.errors import SpanvetError
from spanvet.ingest.redaction.rules import Rules, keep, kept_by, texts_of
from spanvet.store.folder import NoStore, Store


@dataclass(frozen=True)
class Redaction:
    rules: Rules  # that hold for all that is stored from now on
    not_in_config: Rules  # those of them that only the store has
    text: str | None = None  # what they make of a text that was given


def redaction(
    store: PathLike | None = None, *, config: PathLike | None = None, text: str | None = None, reset: bool = False
) -> Redaction:
    """Gives the store the config's rules. `reset` drops all others. With `text` they are only tried, and not kept."""
    from spanvet.ingest.redaction.settings import rules_in

    if reset and text is not None:
        raise SpanvetError("Either reset the rules or try them on a text.")
    path = Path(config or "spanvet.yaml")
    own = rules_in(path) if config or path.exists() else Rules()
    try:
        opened = Store(store)
    except NoStore:
        if store or reset:
            raise
        return Redaction(own, Rules(), text and texts_of(own, b"").text(text))
    if text is None:
        if reset and not opened.writable:
            raise SpanvetError(f"The rules cannot be reset: {opened.path} is read-only here.")
        keep(opened, own, is_reset=reset)
    kept = kept_by(opened)
    rules = kept.rules | own
    return Redaction(rules, rules - own, text and texts_of(rules, kept.key).text(text))
