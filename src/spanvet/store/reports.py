"""Drift reports, kept as JSON: each day's last, of all production traffic or of one service."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from datetime import date

from spanvet.store.files import Folder
from spanvet.store.folder import Store

KEPT = 90


@dataclass(frozen=True)
class Kept:
    folder: Folder
    name: str
    made: float

    def read(self) -> bytes:
        return self.folder.read(self.name)


def _folder(store: Store, service: str | None) -> Folder:
    name = "all" if service is None else hashlib.sha256(service.encode(errors="replace")).hexdigest()[:16]
    return store.folder / "reports" / name


def listed(store: Store, service: str | None) -> dict[date, Kept]:
    """The latest day first."""
    folder = _folder(store, service)
    entries = [entry for entry in reversed(folder.list()) if entry.name.endswith(".json")]
    return {date.fromisoformat(entry.name[:10]): Kept(folder, entry.name, entry.modified) for entry in entries}


def keep(store: Store, service: str | None, day: date, text: str) -> None:
    """Beyond `KEPT` reports, those written longest ago go."""
    with store.lock("reports"):
        if store.read_state("forgotten").get("at", 0) > store.opened_at:
            return  # it may quote a session that was forgotten while it was made
        (folder := _folder(store, service)).write(f"{day.isoformat()}.json", text.encode())
        for old in sorted(listed(store, service).values(), key=lambda kept: kept.made)[:-KEPT]:
            folder.delete(old.name)
