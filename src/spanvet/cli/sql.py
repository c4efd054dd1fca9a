"""`spanvet sql`."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from spanvet.cells import rows_of, write_csv
from spanvet.cli.common import config_option, format_option, print_table, progress_bar, store_option
from spanvet.errors import SpanvetError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_TEXT_ROWS = 1000
_CELL_CHARACTERS = 120


@click.command("sql")
@click.argument("query", metavar="QUERY|FILE|NAME", required=False)
@click.option("--since", metavar="TIME", help="Only rows from then on, which is quicker: 2027-01-31, or 24h.")
@store_option
@config_option
@format_option("csv")
def command(query: str | None, since: str | None, store: str | None, config: str | None, output_format: str) -> None:
    """Query spans, sessions and scores with DuckDB's SQL.

    With no argument, lists the views and the saved queries.

    \b
    Examples:
      spanvet sql "SELECT name, count(*) FROM tool_calls GROUP BY name"
      spanvet sql cost-by-model --format csv
    """
    import duckdb

    from spanvet.api import connect
    from spanvet.store.sql import VIEWS, explained, saved_queries, views_in

    if query is None:
        click.echo(f"Views: {', '.join(VIEWS)}. `spanvet sql 'DESCRIBE sessions'` shows one's columns.\n")
        described = [(name, text.partition("\n")[0].removeprefix("-- ")) for name, text in saved_queries().items()]
        print_table(["saved query", "what it shows"], described)
        return
    text = _text_of(query, saved_queries())
    with progress_bar("Rebuilding sessions") as advance:
        connection = connect(store, config=config, views=views_in(text), since=since, progress=advance)
    try:
        print_result(connection, text, output_format)
    except duckdb.Error as error:
        raise SpanvetError(explained(error)) from None


def _text_of(query: str, saved: dict[str, str]) -> str:
    if query in saved:
        return saved[query]
    if query.lower().endswith(".sql") or not re.search(r"\s", query.strip()):
        if Path(query[:255]).is_file():
            from spanvet.documents import read_text

            return read_text(Path(query))
        if re.fullmatch(r"[\w./\\ ~-]*", query):
            raise SpanvetError(f"{query!r} is no query, file or saved query. The saved ones are {', '.join(saved)}.")
    return query


def print_result(connection: DuckDBPyConnection, query: str, output_format: str = "text") -> None:
    """Runs a query and prints its rows. JSON and CSV are streamed, whole; text is cut to fit a screen."""
    names, rows = rows_of(connection.execute(query))
    if output_format == "json":
        lead = "["
        for row in rows:
            sys.stdout.write(lead + json.dumps(dict(zip(names, row, strict=True))))
            lead = ",\n"
        sys.stdout.write("[]\n" if lead == "[" else "]\n")
    elif output_format == "csv":
        write_csv(sys.stdout, names, rows)
    else:
        shown = [row for _, row in zip(range(_TEXT_ROWS + 1), rows, strict=False)]
        numeric = [all(isinstance(row[i], int | float | None) for row in shown) for i in range(len(names))]
        print_table(names, ([_cell(value) for value in row] for row in shown[:_TEXT_ROWS]), numeric=numeric)
        if len(shown) > _TEXT_ROWS or not shown:
            click.echo(f"The first {_TEXT_ROWS:,} rows. --format json or csv gives all." if shown else "No rows.")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    text = "NULL" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = " ".join(text[: 4 * _CELL_CHARACTERS].split())
    return text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 1] + "…"
