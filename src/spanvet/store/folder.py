"""The store's folder: its format version, its tables and its small state files."""

from __future__ import annotations

import hashlib
import json
import os
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spanvet.errors import SpanvetError
from spanvet.store.files import LocalFolder, Lock, folder_at
from spanvet.store.journal import Journal, LocalJournal, ObjectJournal
from spanvet.store.table import Table

if TYPE_CHECKING:
    from spanvet.store.cache import Cache

FORMAT = 1
_KEPT_TABLES = ("spans", "logs", "scores", "runs", "trials", "labels", "queued", "judged")
# What a folder may hold and still become a store: what a new volume has, and what a process that races us has made.
_HARMLESS = {"lost+found", "journal", "tables", "_clock"}


class NoStore(SpanvetError):
    """Nothing is at that place yet."""


class Store:
    """An open store. Threads need one each; any number of threads and processes may share the folder."""

    def __init__(self, path: str | os.PathLike[str] | None = None, *, create: bool = False) -> None:
        self.folder = folder_at(path or os.environ.get("SPANVET_STORE") or ".spanvet")
        self.path, self.opened_at = self.folder.address, time.time()
        self._tables: dict[str, Table] = {}
        self.spans, self.logs, self.scores, self.runs, self.trials, self.labels, self.queued, self.judged = map(
            self._table, _KEPT_TABLES
        )
        self.journal: Journal = (
            LocalJournal(self.path / "journal")
            if isinstance(self.path, Path)
            else ObjectJournal(self.folder / "journal")
        )
        try:
            self._open(create)
            self.writable = self.folder.is_writable()
        except OSError as error:
            raise SpanvetError(f"Cannot open the store {self.path}: {error.strerror}.") from error

    def _open(self, create: bool) -> None:
        if not self.folder.has("format.json"):
            is_empty_folder = isinstance(self.path, Path) and self.path.is_dir() and not any(self.path.iterdir())
            if not create and not is_empty_folder:
                raise NoStore(
                    f"There is no store at {self.path}. Name one with --store, "
                    "or start one with `spanvet serve` or `spanvet import`."
                )
            self._create()
        found = self.read_state("format").get("format")
        if found != FORMAT:
            raise SpanvetError(
                f"The store {self.path} has format {found}, and this spanvet reads format {FORMAT}. Upgrade spanvet."
            )

    def _create(self) -> None:
        others = [name for name in self.folder.children() if name not in _HARMLESS and not name.startswith(".")]
        if self.folder.has("format.json"):
            return
        if others:
            raise SpanvetError(
                f"{self.path} is no store, and has other files, such as {min(others)}. "
                "A store takes a whole folder and makes it private, so name a new or an empty one."
            )
        self.folder.make_private()
        for name in ("journal", "tables") if isinstance(self.path, Path) else ():
            (self.folder / name).make_private()
        self.write_state("format", {"format": FORMAT})

    @cached_property
    def scratch(self) -> Path:
        """A private folder on this machine, for what can be worked out again."""
        if isinstance(self.path, Path):
            return self.path
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        LocalFolder(own := caches / "spanvet" / hashlib.sha256(self.path.encode()).hexdigest()[:16]).make_private()
        return own

    @property
    def cache(self) -> Cache:
        from spanvet.store.cache import Cache

        cache, name = Cache(self.scratch), isinstance(self.path, str) and self.read_state("caches").get("name")
        if name and not (cleared := self.scratch / f"cleared-{name}").exists():
            cache.clear()
            cleared.touch()
        return cache

    def clear_caches(self) -> None:
        """This machine's now. Any other machine that uses the store clears its own before it next uses it."""
        self.write_state("caches", {"name": uuid.uuid4().hex})
        self.cache.clear()

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            kind = name.partition("-")[0]
            self._tables[name] = Table(self.folder / "tables", name, kind, lambda: LocalFolder(self.scratch))
        return self._tables[name]

    def tables(self) -> list[Table]:
        """All that exist, with the tables of items that are no longer or not yet published."""
        names = (name for name in (self.folder / "tables").children() if "." not in name)
        found = [self._table(name) for name in sorted(names) if name in _KEPT_TABLES or name.startswith("items-")]
        return [table for table in found if table.exists()]

    def items(self, reading: str | None = None) -> Table:
        """What one way of reading spans made of them; by default the one last published."""
        return self._table(f"items-{reading or self.read_state('published').get('reading', 'none')}")

    def publish(self, reading: str) -> None:
        """Makes a table of items the one that readers see."""
        if self.read_state("published").get("reading") != reading:
            self.write_state("published", {"reading": reading, "since": time.time()})

    def read_state(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.folder.read(f"{name}.json")))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise SpanvetError(f"{self.folder.locate(f'{name}.json')} is damaged: {error}.") from error

    def write_state(self, name: str, state: dict[str, Any]) -> None:
        self.folder.write(f"{name}.json", json.dumps(state).encode())

    def lock(self, name: str) -> Lock:
        """A lock on some job, among all processes that use this store."""
        return self.folder.lock(name)

    def count_refusals(self, refused: Counter[str]) -> None:
        """Adds to the count of what was refused, by reason. `read_state("refused")` has the 50 commonest."""
        self._count("refused", refused)

    def _count(self, name: str, more: Mapping[str, int]) -> None:
        if any(more.values()):
            with self.lock(name):
                self.write_state(name, dict((Counter(self.read_state(name)) + Counter(more)).most_common(50)))

    def drain(self) -> None:
        """Returns once all that a receiver has acknowledged so far is in the tables."""
        if self.writable and not self.journal.is_empty():
            from spanvet.store.received import drain

            with self.lock("drain"):
                for duplicates in drain(self.journal, {"spans": self.spans, "logs": self.logs}):
                    self._count("duplicates", duplicates)
