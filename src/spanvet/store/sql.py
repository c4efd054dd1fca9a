"""An in-memory DuckDB with views over the files that the tables hold now. It takes no lock on the store."""

from __future__ import annotations

import glob
import re
import tempfile
import uuid
from collections.abc import Collection
from importlib.resources import files

import duckdb

from spanvet.bundled import bundled
from spanvet.store.files import Address
from spanvet.store.folder import Store
from spanvet.store.table import DataFile, Table

MACROS, *_STATEMENTS = re.split(r"(?=^CREATE VIEW )", (files(__package__) / "views.sql").read_text("utf-8"), flags=re.M)
VIEWS = {statement.split()[2]: statement for statement in _STATEMENTS}
# What makes a row recent, where that is not its `start_time`.
_SINCE = {
    "logs": "time >= utc({})",
    "alarms": "raised >= utc({})",
    "labels": "labelled_at >= utc({})",
    "production": "true",
    "messages": "trace_id IN (SELECT trace_id FROM stored.items WHERE item = 'trace' AND start_ns >= {})",
}


def memory_database() -> duckdb.DuckDBPyConnection:
    """A DuckDB that downloads nothing and writes nothing to the working folder."""
    spill = f"{tempfile.gettempdir()}/spanvet-{uuid.uuid4().hex}"
    return duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": spill})


def saved_queries() -> dict[str, str]:
    """The queries that come with spanvet, by name. The first line of each says what it shows."""
    return {path.stem: path.read_text("utf-8") for path in sorted(bundled("queries").glob("*.sql"))}


def tables_behind(views: Collection[str]) -> set[str]:
    return {table for view in views for table in re.findall(r"stored\.(\w+)", VIEWS[view])}


def views_in(query: str) -> list[str]:
    """Those that a query may need."""
    words = set(re.findall(r"\w+", query.lower()))
    lists_views = words & {"show", "information_schema", "duckdb_views", "duckdb_columns"}
    return [view for view in VIEWS if lists_views or view in words]


def explained(error: Exception) -> str:
    """DuckDB's message. Its guess at a misspelt table would know only the views that were opened."""
    is_unknown_table = isinstance(error, duckdb.CatalogException) and "Table with name" in str(error)
    views = f"The views are {', '.join(VIEWS)}."
    return re.sub(r"Did you mean .*", views, str(error)) if is_unknown_table else str(error)


def files_behind(
    store: Store, views: Collection[str], *, empty: bool = False, listed: Collection[Table] = (), since_ns: int = 0
) -> dict[str, list[Address]]:
    """By kind of table, as of now, except for the tables that are already `listed`."""
    # A session's items share a file, so a recent score still finds its session. A label may be on any old one.
    dated = {"spans", "scores"} | (set() if "labels" in views else {"items"})

    def is_needed(table: Table, file: DataFile) -> bool:
        return not empty and (table.kind not in dated or (file.high["start_ns"] or 0) >= since_ns)

    # Derived tables are listed first, so that all they refer to is in the ones listed after them.
    return {
        table.kind: [f.path for f in (table if table in listed else table.refresh()).files if is_needed(table, f)]
        or [table.empty_file]
        for table in (store.labels, store.runs, store.trials, store.scores, store.items(), store.spans, store.logs)
        if table.kind in tables_behind(views)
    }


def open_views(
    store: Store,
    views: Collection[str],
    listed_files: dict[str, list[Address]] | None = None,
    *,
    empty: bool = False,
    since_ns: int = 0,
) -> duckdb.DuckDBPyConnection:
    """Over the tables' files, or those that `files_behind` has listed. `empty` views have only the columns.

    With `since_ns`, a view has only the rows from then on.
    """
    connection = memory_database()
    if isinstance(store.path, str):
        from spanvet.store.bucket import file_system

        connection.register_filesystem(file_system())
    connection.execute(f"SET GLOBAL TimeZone = 'UTC'; CREATE SCHEMA stored; {MACROS}")
    for kind, paths in (listed_files or files_behind(store, views, empty=empty)).items():
        listed = ", ".join("'" + glob.escape(str(path)).replace("'", "''") + "'" for path in paths)
        connection.execute(f"CREATE VIEW stored.{kind} AS FROM read_parquet([{listed}], hive_partitioning = false)")
    if "alarms" in tables_behind(views):
        import pyarrow as pa

        from spanvet.store.schemas import ALARMS

        connection.register("found", pa.Table.from_pylist(store.read_state("alarms").get("rows", []), ALARMS))
        connection.execute("CREATE TABLE stored.alarms AS FROM found").unregister("found")
    for view in views:
        statement = VIEWS[view]
        if since_ns:
            rows = statement.partition(" AS")[2].strip().removesuffix(";")
            is_recent = _SINCE.get(view, "start_time >= utc({})").format(int(since_ns))
            statement = f"CREATE VIEW {view} AS FROM ({rows}) WHERE {is_recent}"
        connection.execute(statement)
    return connection
