"""Opens a store, adds to it and reads from it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from spanvet.errors import SpanvetError
from spanvet.ingest.redaction import follow, spellings
from spanvet.sessions import catch_up, knows_settings
from spanvet.store import Store
from spanvet.times import from_ns, iso, parse_time, to_ns

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from spanvet.checks.engine import Selection
    from spanvet.doctor import Diagnosis
    from spanvet.ingest.importer import Imported
    from spanvet.sessions.objects import Session
    from spanvet.store.table import Table

PathLike = str | os.PathLike[str]
Progress = Callable[[int, int], None]
DEMO_SERVICE = "spanvet-demo"


def open_store(store: PathLike | None, config: PathLike | None, *, create: bool = False) -> Store:
    """Opens a store, which learns from the config how spans are to be read."""
    opened = Store(store, create=create)
    follow(opened, Path(config or "spanvet.yaml"))
    if (config or Path("spanvet.yaml").exists()) and not knows_settings(opened, Path(config or "spanvet.yaml")):
        from spanvet.config import load

        load(config, opened)
    return opened


def without_demo(selection: Selection, items: Table) -> Selection:
    """Once the store has other services and none is named: made-up sessions must not count in real rates."""
    from spanvet.checks.engine import has_other_services

    is_left_out = not selection.service and has_other_services(items, DEMO_SERVICE)
    return replace(selection, other_than=DEMO_SERVICE) if is_left_out else selection


def connect(
    store: PathLike | None = None,
    *,
    config: PathLike | None = None,
    views: Collection[str] | None = None,
    since: str | datetime | None = None,
    progress: Progress | None = None,
) -> DuckDBPyConnection:
    """A DuckDB connection with spanvet's views, as of now: `connect().sql("FROM sessions").pl()`.

    It holds all that a receiver has acknowledged, and stays valid for at least an hour. Asking only for the `views`
    `spans` and `logs` skips rebuilding sessions. With `since`, each view has only its rows from then on, and older
    files are not opened.
    """
    from spanvet.store.sql import VIEWS, files_behind, open_views, tables_behind

    views, since_ns = VIEWS if views is None else views, to_ns(parse_time(since)) if since else 0
    if unknown := [view for view in views if view not in VIEWS]:
        raise SpanvetError(f"There is no view {unknown[0]!r}. The views are {', '.join(VIEWS)}.")
    if "items" in tables_behind(views):
        opened = open_store(store, config)
        latest = catch_up(opened, progress)
    else:
        opened = Store(store)
        opened.drain()
        latest = opened.spans
    if not opened.writable:
        published = iso(from_ns(int(latest.committed_at()) * 10**9))
        warnings.warn(f"The store is read-only here, so it is shown as of {published}.", stacklevel=2)
    # Spans are shown as they stood when the sessions caught up with them, so that the views agree.
    caught_up = [latest, opened.spans, opened.logs] if opened.writable and latest.kind == "items" else []
    return open_views(
        opened, views, files_behind(opened, views, listed=caught_up, since_ns=since_ns), since_ns=since_ns
    )


def get_session(
    session_or_trace_id: str,
    store: PathLike | None = None,
    *,
    service: str | None = None,
    config: PathLike | None = None,
) -> Session:
    """One session, with its turns, steps and transcript."""
    from spanvet.sessions.objects import find

    opened = open_store(store, config)
    items, errors = catch_up(opened), []
    for spelling in spellings(opened, session_or_trace_id):  # the id may be stored redacted
        try:
            return find(items, spelling, service)
        except SpanvetError as error:
            errors.append(error)
    raise errors[0]


def diagnose(store: PathLike | None = None, *, config: PathLike | None = None) -> Diagnosis:
    """What has arrived, what is missing from it, which checks that blinds, and the settings that mend it."""
    from spanvet.doctor import examine

    return examine(Store(store), connect(store, config=config))


def import_files(
    paths: PathLike | Iterable[PathLike],
    store: PathLike | None = None,
    *,
    config: PathLike | None = None,
    progress: Progress | None = None,
) -> Imported:
    """Adds the spans and log records in files or folders. What cannot be read is listed in the result's `problems`."""
    from spanvet.ingest.importer import find_files, import_all

    files = find_files([paths] if isinstance(paths, str | os.PathLike) else paths)
    return import_all(open_store(store, config, create=True), files, progress)
