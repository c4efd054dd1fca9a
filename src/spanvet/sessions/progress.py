"""Decides what remains to be derived. It loads no data library when nothing does."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spanvet.store import Store
from spanvet.store.table import DataFile, Table
from spanvet.store.tidy import tidy_if_unattended

if TYPE_CHECKING:
    from spanvet.sessions.derive import Chunk

# Each chunk has a fixed cost, about that of 5,000 spans. Its memory grows with its bytes, and with its rows if small.
_CHUNK_BYTES = 60 << 20
_LEAST_ROW_BYTES = 2500


def remember_settings(store: Store, path: Path, settings: Mapping[str, Any]) -> None:
    """Keeps a config's `attributes` and `prices` with the store, so that every command reads its spans alike.

    A config that has neither changes nothing, unless the stored ones came from that same file.
    """
    stored, source = store.read_state("settings"), str(path.resolve())
    settings = {name: value for name, value in settings.items() if value}
    state = {"source": source, "settings": settings} if settings or stored.get("source") == source else stored
    state = state | {"last_read": _stamp(path)}
    if store.writable and state != stored:
        store.write_state("settings", state)


def knows_settings(store: Store, path: Path) -> bool:
    """Whether this very config was the last one read, which spares a query loading all its checks."""
    return path.is_file() and store.read_state("settings").get("last_read") == _stamp(path)


def _stamp(path: Path) -> list[str]:
    return [str(path.resolve()), hashlib.sha256(path.read_bytes()).hexdigest()]


@cache
def _code_version() -> bytes:
    """Changes whenever the same spans might be read differently, so that no release can forget to say so."""
    package = Path(__file__).parent
    sources = [*sorted(package.rglob("*.py")), package.parent / "store" / "schemas.py"]
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sources) + metadata.version("genai-prices").encode()
    ).digest()


def catch_up(store: Store, advance: Callable[[int, int], None] | None = None, *, threads: int = 2) -> Table:
    """Returns the table of items, holding all that was acknowledged before the call.

    Other code or other settings fill a new table, which readers see once it is whole. A store that cannot be written
    gives its last published table. `advance` is told how many of how many records are done.
    """
    if not store.writable:
        return store.items().refresh()
    store.drain()
    settings = store.read_state("settings").get("settings", {})
    reading = hashlib.sha256(_code_version() + json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
    table = store.items(reading).refresh()
    if any(_pending(table, source.refresh()) for source in (store.spans, store.logs)):
        from spanvet.sessions.derive import update

        with table.lock:
            chunks = list(_chunks(table.refresh(), [store.spans.refresh(), store.logs.refresh()]))
            done, total = 0, sum(file.rows for chunk in chunks for file in chunk.files)
            for chunk in update(store, table, settings, chunks, threads=threads):
                done += sum(file.rows for file in chunk.files)
                if advance:
                    advance(done, total)
    store.publish(reading)
    tidy_if_unattended(store)
    return table


def _pending(table: Table, source: Table) -> list[DataFile]:
    done = table.progress(source.kind)
    return [file for file in source.files if file.high["batch"] > done]


def _chunks(table: Table, sources: list[Table]) -> Iterator[Chunk]:
    from spanvet.sessions.derive import Chunk

    reach = {source.kind: table.progress(source.kind) for source in sources}
    for source in sources:
        pending, first, size = _pending(table, source), 0, 0
        for end, file in enumerate(pending, 1):
            size += max(source.unpacked_size(file), file.rows * _LEAST_ROW_BYTES)
            if size >= _CHUNK_BYTES or end == len(pending):
                after, reach = reach[source.kind], reach | {source.kind: file.high["batch"]}
                yield Chunk(source, pending[first:end], after, reach)
                first, size = end, 0
