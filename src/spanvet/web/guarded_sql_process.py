"""The process that runs one query. With status 2, its output is a message in place of the answer."""

from __future__ import annotations

import errno
import glob
import io
import itertools
import json
import os
import re
import resource
import sys
from collections.abc import Iterator
from typing import Any

import duckdb

from spanvet import cells
from spanvet.errors import SpanvetError
from spanvet.store import Store
from spanvet.store.sql import VIEWS, explained, files_behind, open_views, views_in
from spanvet.web.processes import take_order

# Some table functions write files, change settings or run a text as SQL, all from inside a SELECT.
_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "json_each", "json_tree", "duckdb_columns", "duckdb_views"}


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    waiting = [tree]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            waiting += node.values()
        elif isinstance(node, list):
            waiting += node


def require_select(database: duckdb.DuckDBPyConnection, query: str) -> None:
    ((parsed,),) = database.execute("SELECT json_serialize_sql(?::VARCHAR)", [query]).fetchall()
    tree = json.loads(parsed)
    if tree["error"] and tree["error_type"] == "parser":
        database.extract_statements(query)  # its message shows the place
    if tree["error"] or len(tree["statements"]) != 1:
        hint = " A PIVOT needs its values listed, with IN (...)." if re.search(r"(?i)\bpivot\b", query) else ""
        raise SpanvetError(f"A query here is exactly one SELECT.{hint}")
    for node in _nodes(tree):
        if node.get("type") == "TABLE_FUNCTION":
            name = node["function"].get("function_name", "")
            if name.lower() not in _TABLE_FUNCTIONS:
                allowed = ", ".join(sorted(_TABLE_FUNCTIONS))
                raise SpanvetError(f"{name}() cannot be used here. FROM takes the views, and {allowed}.")


def _answer(order: dict[str, Any]) -> None:
    store, query = Store(order["store"]), order["query"]
    listed = files_behind(store, views := views_in(query))
    database, paths = open_views(store, views, listed), [str(path) for files in listed.values() for path in files]
    database.execute("SET temp_directory = ''; SET threads = 2; SET enable_progress_bar = false")
    database.execute(f"SET memory_limit = '{order['memory_mib']}MiB'")
    database.execute("SET allowed_paths = ?::VARCHAR[]", [[*paths, *map(glob.escape, paths)]])
    for setting in ("python_enable_replacements", "autoload_known_extensions", "enable_external_access"):
        database.execute(f"SET {setting} = false")
    database.execute("SET lock_configuration = true")
    # DuckDB's own limit leaves out much, such as one huge text.
    resource.setrlimit(resource.RLIMIT_DATA, (2 * order["memory_mib"] << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (order["answer_mib"] << 20,) * 2)
    require_select(database, query)
    names, rows = cells.rows_of(database.execute(query))
    output = io.TextIOWrapper(sys.stdout.buffer, "utf-8", errors="replace", newline="")
    if (most := order["rows"]) is None:
        output.write("\ufeff")  # without which Excel misreads all but ASCII
        cells.write_csv(output, names, rows)
    else:
        found = [[_cut(value, order["cell_characters"]) for value in row] for row in itertools.islice(rows, most + 1)]
        json.dump({"names": names, "rows": found[:most], "is_cut": len(found) > most}, output)
    output.flush()


def _cut(value: Any, most: int) -> Any:
    value = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
    return f"{value[:most]}…" if isinstance(value, str) and len(value) > most else value


def _reason(error: Exception, order: dict[str, Any]) -> str:
    if isinstance(error, MemoryError | duckdb.OutOfMemoryException):
        return f"The query needs more than {order['memory_mib']} MiB of memory. `spanvet sql` has no such limit."
    if isinstance(error, OSError) and error.errno == errno.EFBIG:
        return f"The result is larger than {order['answer_mib']} MiB. `spanvet sql --format csv` has no such limit."
    if isinstance(error, duckdb.PermissionException):
        return f"A query here reads no files, only the views: {', '.join(VIEWS)}."
    return explained(error)[:4000]


def main() -> None:
    import deltalake  # noqa: F401  (while there is time)

    order = take_order()
    os.nice(10)
    try:
        _answer(order)
    except Exception as error:
        os.ftruncate(1, 0)
        os.pwrite(1, _reason(error, order).encode(errors="replace"), 0)
        os._exit(2)
    os._exit(0)  # the rest of a result is not waited for


if __name__ == "__main__":
    main()
