"""The upkeep that every store needs, and that changes no row."""

from __future__ import annotations

import logging
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from spanvet.errors import SpanvetError
from spanvet.store import table as tables
from spanvet.store.files import Entry, Lock
from spanvet.store.folder import Store
from spanvet.store.table import Table

_CLEANING_SECONDS = 600  # it lists every file, so it is done less often than merging
_UNATTENDED_SECONDS = 3600
_HOUR, _DAY = 3600, 86_400
_DRAFT = re.compile(r"(.*/)?\.[^/]+\.[0-9a-f]{32}")
_PASSING_LOCK = re.compile(r"((run|scoring|alerts|tables/items)-[^/]+)\.lock")  # of which there are ever new ones
_log = logging.getLogger(__name__)


@contextmanager
def if_free(lock: Lock) -> Iterator[bool]:
    """Holds the lock, unless another has it."""
    try:
        lock.acquire(blocking=False)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def tidy(store: Store, *, thorough: bool = False) -> int:
    """Deletes what no reader can still need, and merges small files; returns how many fewer the tables then have.

    Hold the lock `upkeep`.
    """
    from spanvet.store.compaction import compact

    if thorough or _since_cleaning(store) > _CLEANING_SECONDS:
        _clean(store)  # first, since it makes room
    note_arrivals(store)
    return sum(compact(table, thorough=thorough) for table in _in_use(store))


def _in_use(store: Store) -> list[Table]:
    current = store.items()
    return [table for table in store.tables() if table.kind != "items" or table is current]


def tidy_if_unattended(store: Store) -> None:
    """For whoever reads: a store that has no receiver has no worker either."""
    try:
        if not store.read_state("tidied"):
            store.write_state("tidied", {"at": time.time()})
        elif _since_cleaning(store) > _UNATTENDED_SECONDS:
            with if_free(store.lock("upkeep")) as is_ours:
                if is_ours:
                    tidy(store)
    except (OSError, SpanvetError) as error:
        _log.warning("Cannot tidy the store %s: %s", store.path, error)


def _since_cleaning(store: Store) -> float:
    """The clock may have been set back."""
    return abs(time.time() - float(store.read_state("tidied").get("at", 0)))


def _clean(store: Store) -> None:
    expired = time.time() - tables.GRACE_HOURS * _HOUR
    if store.read_state("published").get("since", 0) < expired:
        for table in outdated_items(store):
            with if_free(table.lock) as is_idle:
                if is_idle and table.changed_at() < expired:
                    drop(store, table)
    for table in _in_use(store):
        table.vacuum()
    for name in (entry.name for entry in leftovers(store) if entry.modified < expired):
        if not (lock := _PASSING_LOCK.fullmatch(name)):
            store.folder.delete(name)
            continue
        with if_free(store.lock(lock[1])) as is_unused:
            if is_unused:
                store.folder.delete(name)
    store.write_state("tidied", {"at": time.time()})


def leftovers(store: Store, *, with_locks: bool = True) -> list[Entry]:
    """Drafts, which are being written or whose writer died, and passing locks.

    S3 has no drafts, and a lock there is safe only if its object stays.
    """
    entries = store.folder.list() if isinstance(store.path, Path) else []
    return [e for e in entries if _DRAFT.fullmatch(e.name) or (with_locks and _PASSING_LOCK.fullmatch(e.name))]


def outdated_items(store: Store) -> list[Table]:
    """The tables of items that readers do not see, with any that a crash left half deleted."""
    names = (re.fullmatch(r"items-(\w+)", name) for name in (store.folder / "tables").children())
    current = store.items()
    return [table for name in names if name and (table := store.items(name[1])) is not current]


def drop(store: Store, table: Table) -> None:
    """Deletes a table of items, under its lock. Its data goes last, so a crash leaves no log that lacks a file."""
    for entry in sorted(table.folder.list(), key=lambda entry: ("_empty" not in entry.name, "/" not in entry.name)):
        table.folder.delete(entry.name)
    for folder in (table.folder.address, store.scratch / "keys" / table.folder.name):
        if isinstance(folder, Path):
            shutil.rmtree(folder, ignore_errors=True)


def note_arrivals(store: Store) -> None:
    """The state `arrived` has, for spans and logs, the last batch of each hour; after a month, of each day."""
    state, changed = store.read_state("arrived"), False
    for table in (store.spans, store.logs):
        marks = state.get(table.kind, [])
        last = marks[-1][1] if marks else 0
        if new := [[file.written, file.high["batch"]] for file in table.refresh().files if file.high["batch"] > last]:
            marks += new
            by_period = {(at // _DAY, at > time.time() - 30 * _DAY and at // _HOUR): [at, n] for at, n in marks}
            state[table.kind], changed = sorted(by_period.values(), key=lambda mark: mark[1]), True
    if changed:
        store.write_state("arrived", state)


def arrived_by(store: Store, table: Table, moment: float) -> int:
    """The last batch of spans or logs that is known to have arrived by then, or 0."""
    marks = store.read_state("arrived").get(table.kind, [])
    return max((batch for at, batch in marks if at <= moment), default=0)
