"""Copies a store while others write to it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from spanvet.errors import SpanvetError
from spanvet.store.files import Folder
from spanvet.store.folder import Store
from spanvet.store.table import Table

# Each is copied before those that it refers to, which can only have grown by then. The states come before them all.
_ORDER = ("runs", "trials", "labels", "judged", "queued", "scores", "items", "spans", "logs")
_STATE = re.compile(r"(?!format\.)[\w-]+\.json")
_VERSION = re.compile(r"_delta_log/(\d{20})\.")


def copy(store: Store, to: Folder) -> Iterator[tuple[int, int]]:
    """Yields each file's size, and how many files are left. Hold the lock `upkeep`, under which no file is deleted.

    Until the last file is written, the copy is no store.
    """
    _prepare(store, to)
    store.drain()
    current = store.items()
    small = {name: store.folder.read(name) for name in store.folder.children() if _STATE.fullmatch(name)}
    with store.lock("reports"):
        small |= {e.name: store.folder.read(e.name) for e in store.folder.list("reports/") if e.name.endswith(".json")}
    tables = [table for table in store.tables() if table.kind != "items" or table is current]
    data = []
    for table in sorted(tables, key=lambda table: _ORDER.index(table.kind)):
        with table.lock:
            within = f"tables/{table.folder.name}/"
            data += [within + file.name for file in table.refresh().files]
            small |= {within + name: table.folder.read(name) for name in _bookkeeping(table)}
    names = [*small, *data, "format.json"]
    for done, name in enumerate(names, 1):
        to.write(name, content := small[name] if name in small else store.folder.read(name))
        yield len(content), len(names) - done


def _prepare(store: Store, to: Folder) -> None:
    ours, theirs = (f"{at.resolve() if isinstance(at, Path) else at}/" for at in (store.path, to.address))
    if theirs.startswith(ours):
        raise SpanvetError(f"{to.address} is in the store itself. Name a place outside it.")
    if other := next((name for name in to.children() if name not in ("lost+found", "_clock")), None):
        raise SpanvetError(f"{to.address} has files already, such as {other}. Name a new or an empty folder.")
    to.make_private()
    for name in ("journal", "tables") if isinstance(to.address, Path) else ():
        (to / name).make_private()


def _bookkeeping(table: Table) -> list[str]:
    """The files beside its data that its present version needs: of the commit log, the last checkpoint onwards."""
    names = [entry.name for entry in table.folder.list("_")]
    versions = {name: int(found[1]) for name in names if (found := _VERSION.match(name)) and "#" not in name}
    first = max((version for name, version in versions.items() if name.endswith(".checkpoint.parquet")), default=0)
    return [name for name in names if "/" not in name or versions.get(name, -1) >= first]
