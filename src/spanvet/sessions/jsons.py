"""JSON in Polars columns. DuckDB does the parsing: it reads what fits and gives NULL for the rest."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import duckdb
import polars as pl
import pyarrow as pa

from spanvet.sessions.columns import first_text
from spanvet.store.sql import memory_database


@cache
def _database() -> duckdb.DuckDBPyConnection:
    database = memory_database()
    database.execute("SET threads = 1; SET allocator_flush_threshold = '8MB'")  # callers bring their own threads
    return database


def _apply(documents: pl.Series, sql: str) -> pl.Series:
    with _database().cursor() as cursor:

        def select(check: str | None) -> pa.Table:
            # Given a table in place of a bare stream, DuckDB would start PyArrow's scanner and its threads.
            rows = cursor.from_arrow(documents.to_frame("doc").__arrow_c_stream__())
            return (rows.select(check) if check else rows).select(sql).to_arrow_table()

        try:
            result = select(None)
        except duckdb.InvalidInputException:  # checking first would parse everything twice
            result = select("CASE WHEN json_valid(doc) THEN doc END AS doc")
    return cast(pl.DataFrame, pl.from_arrow(result)).to_series().alias(documents.name)


def _mapped(column: pl.Expr, sql: str) -> pl.Expr:
    def convert(values: pl.Series) -> pl.Series:
        return values if values.null_count() == len(values) else _apply(values, sql).cast(pl.String)

    return column.map_batches(convert, pl.String)


def _starting(column: pl.Expr, pattern: str) -> pl.Expr:
    return pl.when(column.str.contains(rf"^\s*{pattern}")).then(column)


def raw(column: pl.Expr, *paths: str) -> pl.Expr:
    """The JSON at the first of `paths` that holds something other than null."""
    first = f"list_filter(json_extract(doc, {list(paths)}), lambda v: v::VARCHAR != 'null')[1]::VARCHAR"
    return _mapped(_starting(column, r"[\[{]"), first)


def raw_columns(documents: pl.Series, **paths: Sequence[str]) -> pl.DataFrame:
    """As `raw` for each name's paths, with each document parsed once."""
    every = [path for options in paths.values() for path in options]
    containers = documents.to_frame().select(_starting(pl.first(), r"[\[{]")).to_series()
    found = _apply(containers, f"json_extract(doc, {every})::VARCHAR[]").list.to_struct(fields=every).struct.unnest()
    held = {path: pl.when(found[path] != "null").then(found[path]) for path in every}
    return pl.select(first_text(*map(held.__getitem__, options)).alias(name) for name, options in paths.items())


def text(column: pl.Expr, *paths: str) -> pl.Expr:
    """As `raw`, with a JSON string unquoted."""
    first = f"list_filter(json_extract_string(doc, {list(paths)}), lambda v: v IS NOT NULL)[1]"
    return _mapped(_starting(column, r"[\[{]"), first)


def each(column: pl.Expr, *paths: str) -> pl.Expr:
    """As a JSON array, all that the first of `paths` that matches anything matches."""
    options = ", ".join(f"json_extract(doc, '{path}')" for path in paths)
    return _mapped(_starting(column, r"[\[{]"), f"to_json(list_filter([{options}], lambda v: len(v) > 0)[1])::VARCHAR")


def merged(objects: pl.Expr) -> pl.Expr:
    """An array of objects as one object. Of two values for a key, the earlier counts."""
    several = pl.when(objects.str.contains("},{", literal=True)).then(objects)
    merging = "list_reduce(json_extract(doc, '$[*]'), lambda earlier, later: json_merge_patch(later, earlier))::VARCHAR"
    return pl.coalesce(_mapped(several, merging), objects.str.strip_prefix("[").str.strip_suffix("]"))


def unquoted(column: pl.Expr) -> pl.Expr:
    """The text inside a JSON string; any other value as it is."""
    return first_text(_mapped(_starting(column, '"'), "doc ->> '$'"), column)


def compact(column: pl.Expr) -> pl.Expr:
    """An object or array without spaces and needless escapes; NULL for any other value, or for broken JSON."""
    return _mapped(_starting(column, r"[\[{]"), "json(doc)::VARCHAR")


def quoted(column: pl.Expr) -> pl.Expr:
    """A text as a JSON string; NULL becomes `null`."""
    return pl.struct(column.alias("v")).struct.json_encode().str.slice(len('{"v":')).str.head(-1)


def typed(kind: pl.Expr, value: pl.Expr) -> pl.Expr:
    """A stored attribute's value as JSON."""
    is_text = kind.is_in(["string", "bytes", "empty"]) | value.is_in(["nan", "inf", "-inf"])
    return pl.when(is_text).then(quoted(value)).otherwise(value)


def joined(items: pl.Expr, brackets: str = "[]") -> pl.Expr:
    """In an aggregation: a group's JSON values as an array, or its members as an object."""
    return pl.concat_str(pl.lit(brackets[0]), items.implode().list.join(","), pl.lit(brackets[1]))


def shaped(documents: pl.Series, shape: Any) -> pl.Series:
    """Documents as lists and structs of strings. In `shape`, "VARCHAR" unquotes a value and "JSON" leaves it as is."""
    if documents.null_count() == len(documents):
        return pl.repeat(None, len(documents), dtype=_dtype(shape), eager=True).alias(documents.name)
    return _apply(documents, f"json_transform(doc, '{json.dumps(shape)}')").cast(_dtype(shape))


def _dtype(shape: Any) -> pl.DataType:
    if isinstance(shape, list):
        return pl.List(_dtype(shape[0]))
    return pl.Struct({k: _dtype(v) for k, v in shape.items()}) if isinstance(shape, dict) else pl.String()
