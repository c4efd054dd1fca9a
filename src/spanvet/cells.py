"""Values and a query's rows, as JSON and CSV hold them."""

from __future__ import annotations

import csv
import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TextIO

from spanvet.times import iso

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def plain(value: Any) -> Any:
    """A value as JSON can hold it."""
    match value:
        case None | str() | int():
            return value
        case float() | Decimal():
            return float(value) if math.isfinite(value) else None
        case dict():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case datetime():
            return iso(value)
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case bytes():
            return value.hex()
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return str(value)


def rows_of(result: DuckDBPyConnection) -> tuple[list[str], Iterator[list[Any]]]:
    """The names of a result's columns, and its rows as they are fetched."""
    names = [column[0] for column in result.description or ()]
    # A row object would lose one of two columns with the same name.
    names = [f"{name}_{seen}" if (seen := names[:index].count(name)) else name for index, name in enumerate(names)]

    def rows() -> Iterator[list[Any]]:
        while names and (batch := result.fetchmany(2048)):
            yield from map(plain, batch)

    return names, rows()


def write_csv(output: TextIO, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    writer = csv.writer(output)
    writer.writerow(map(inert, names))  # a pivot makes them from values
    writer.writerows(map(inert, row) for row in rows)


def inert(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads it."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
