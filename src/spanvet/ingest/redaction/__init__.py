"""Replaces private data by placeholders before it is stored. The rules belong to the store, not to one command."""

from __future__ import annotations

import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from spanvet.ingest.redaction.rules import Kept, follow, kept_by, texts_of
from spanvet.store import Store

if TYPE_CHECKING:
    import pyarrow as pa

    from spanvet.ingest.redaction.texts import Texts

__all__ = ["Kept", "Redactor", "follow", "kept_by", "redactor", "spellings"]
_REMOTE_SECONDS = 1.0  # how long the rules of a store in a bucket are taken to be the same


class Redactor:
    """Follows the store's rules, and adds a config's whenever that changes. Thread-safe.

    Each method raises a SpanvetError for as long as the config's rules have a mistake.
    """

    def __init__(self, store: Store, config: Path | None) -> None:
        self._store, self._config = store, config
        self._lock = threading.Lock()
        self._lifetime = _REMOTE_SECONDS if "://" in str(store.path) else 0.0
        self._config_seen: tuple[int, ...] | None = None
        self._texts: Texts | None = None
        self._expires = 0.0

    def __call__(self, table: str, rows: pa.Table) -> pa.Table:
        """Rows for one of the store's tables."""
        if not (texts := self.current()):
            return rows
        from spanvet.ingest.redaction.columns import redacted

        return redacted(table, rows, texts)

    def text(self, text: str) -> str:
        return texts.text(text) if (texts := self.current()) else text

    def current(self) -> Texts | None:
        """What redacts by the rules as they are now. None if there are none."""
        with self._lock:
            if self._config and (seen := _version(self._config)) != self._config_seen:
                follow(self._store, self._config)
                self._config_seen, self._expires = seen, 0.0
            if time.monotonic() >= self._expires:
                kept = kept_by(self._store)
                self._texts = texts_of(kept.rules, kept.key) if kept.rules else None
                self._expires = time.monotonic() + self._lifetime
            return self._texts


def redactor(store: Store, config: Path | None = None) -> Redactor:
    return Redactor(store, config)


def spellings(store: Store, value: str) -> list[str]:
    """The id of a session or a user, then each form that redaction may have stored it in, now or by earlier rules."""
    return kept_by(store).spellings(value)


def _version(config: Path) -> tuple[int, ...] | None:
    try:
        status = config.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
