"""Reads a user's table (CSV, TSV, Excel, OpenDocument or Parquet) as people really save it."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from spanvet.documents import MAX_FILE_BYTES, read_text
from spanvet.errors import SpanvetError

MAX_CELLS = 5_000_000
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", *WORKBOOKS)
_HEAD = 50  # the header is among this many rows
_Row = tuple[int, list[Any]]


def heading(name: Any) -> str:
    """A column's name, without differences of letter case, spacing and separator."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


@dataclass(frozen=True)
class Sheet:
    """A table without its title and empty rows. `numbers` has each row's number as its author sees it.

    An empty cell is None, and text is stripped. Cells from CSV are text; others keep their type.
    """

    source: str
    columns: list[str]
    rows: list[list[Any]]
    numbers: list[int]
    counted_in: str = "row"
    is_workbook: bool = False

    def has(self, name: str) -> bool:
        return heading(name) in map(heading, self.columns)

    def cells(self, name: str) -> list[Any]:
        """The column of that name, in any letter case."""
        places = [place for place, column in enumerate(self.columns) if heading(column) == heading(name)]
        if len(places) != 1:
            found = f"{len(places)} columns" if places else "no column"
            raise SpanvetError(f"{self.source} has {found} named {name!r}. Its columns: {', '.join(self.columns)}.")
        return [row[places[0]] for row in self.rows]

    def place(self, index: int) -> str:
        """Where `rows[index]` is, for a message."""
        return f"{self.source}, {self.counted_in} {self.numbers[index]}"


def read_sheet(path: Path, *, expected: Collection[str] = (), sheet: str | None = None) -> Sheet:
    """Reads a table. The `expected` column names, which need not all be there, help to find its header and sheet."""
    suffix, wanted = path.suffix.lower(), {heading(name) for name in expected}
    if suffix not in SUFFIXES:
        raise SpanvetError(f"{path} is not a table. Its name should end in one of {', '.join(SUFFIXES)}.")
    if sheet is not None and suffix not in WORKBOOKS:
        raise SpanvetError(f"{path} is not a workbook, so it has no sheet {sheet!r}.")
    if suffix != ".parquet" and suffix not in WORKBOOKS:
        return _read_csv(path, wanted)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SpanvetError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB.")
        if suffix == ".parquet":
            return _read_parquet(path)
        return replace(_read_workbook(path, wanted, sheet), is_workbook=True)
    except OSError as error:
        raise SpanvetError(f"Cannot read {path}: {error.strerror or error}.") from error


def from_rows(source: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Sheet:
    """A table whose columns are known, such as a query's result."""
    found = _filled(source, enumerate(rows, 1))
    return Sheet(source, list(columns), [cells for _, cells in found], [number for number, _ in found])


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip() or None
    if isinstance(value, float):  # a workbook stores 7 as 7.0
        return None if value != value else int(value) if value.is_integer() and abs(value) < 1e15 else value
    return value


def _limit(source: object, cells: int) -> None:
    if cells > MAX_CELLS:
        raise SpanvetError(f"{source} has more than {MAX_CELLS:,} cells.")


def _filled(source: str, rows: Iterable[tuple[int, Sequence[Any]]]) -> list[_Row]:
    found, count = [], 0
    for number, row in rows:
        _limit(source, count := count + len(row))
        if _width(cells := [_cell(value) for value in row]):
            found.append((number, cells))
    return found


def _width(cells: list[Any]) -> int:
    return len(cells) - cells.count(None)


def _named(cells: list[Any], wanted: set[str]) -> int:
    return len(wanted & {heading(cell) for cell in cells if cell is not None})


def _header(rows: list[_Row], wanted: set[str]) -> int:
    """The row that names most of the wanted columns or, failing that, the first that is as wide as most."""
    head = [cells for _, cells in rows[:_HEAD]]
    names = [_named(cells, wanted) for cells in head]
    if max(names):
        return names.index(max(names))
    widths = [_width(cells) for cells in head]
    usual = max(widths, key=lambda width: (width > 1, widths.count(width), width))
    return next(place for place, width in enumerate(widths) if width >= usual)


def _under_header(source: str, rows: list[_Row], wanted: set[str], counted_in: str) -> Sheet:
    if not rows:
        raise SpanvetError(f"{source} is empty.")
    (_, header), *body = rows[_header(rows, wanted) :]
    places = [place for place, name in enumerate(header) if name is not None]
    _limit(source, len(places) * len(body))
    kept, numbers = [], []
    for number, cells in body:
        if counted_in == "line" and _width(cells[len(header) :]):
            raise SpanvetError(
                f"{source}, line {number}: {len(cells)} cells under a header of {len(header)}. "
                'Put a cell that holds the separator in "quotes".'
            )
        row = [cells[place] if place < len(cells) else None for place in places]
        if _width(row) and cells != header:  # joined exports repeat their header
            kept.append(row)
            numbers.append(number)
    return Sheet(source, [str(header[place]) for place in places], kept, numbers, counted_in)


def _read_csv(path: Path, wanted: set[str]) -> Sheet:
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    stated = re.match(r'"?sep=(.)"?\n', text)  # Excel's way of naming the separator
    text = text[stated.end() - 1 :] if stated else text

    def records(separator: str, *, strict: bool) -> Iterator[_Row]:
        reader, number = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict), 1
        try:
            for cells in reader:
                yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise SpanvetError(f"{path}, line {number}: not valid CSV: {error}. Is a quote left open?") from None

    def fit(separator: str) -> tuple[int, int]:
        head = _filled(str(path), islice(records(separator, strict=False), _HEAD))
        header = head[_header(head, wanted)][1] if head else []
        return _named(header, wanted), sum(len(cells) == len(header) > 1 for _, cells in head)

    separator = stated[1] if stated else max("\t;,|" if path.suffix.lower() == ".tsv" else ",;\t|", key=fit)
    return _under_header(str(path), _filled(str(path), records(separator, strict=True)), wanted, "line")


def _read_parquet(path: Path) -> Sheet:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            _limit(path, file.metadata.num_rows * len(file.schema_arrow))
            table = file.read()
        # A 32-bit 39.9 would otherwise become 39.900001525878906.
        columns = [part.cast(pa.string()).cast(pa.float64()) if part.type == pa.float32() else part for part in table]
        return from_rows(str(path), table.column_names, zip(*(part.to_pylist() for part in columns), strict=True))
    except (pa.ArrowException, ValueError) as error:
        raise SpanvetError(f"Cannot read {path} as Parquet: {error}") from error


def _read_workbook(path: Path, wanted: set[str], sheet: str | None) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    has_merges = path.suffix.lower() != ".ods"  # calamine can't read that format's
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = [
                one.name
                for one in book.sheets_metadata
                if (one.visible == SheetVisibleEnum.Visible if sheet is None else heading(one.name) == heading(sheet))
            ]
            if not names:
                raise SpanvetError(f"{path} has no sheet {sheet!r}. Its sheets: {', '.join(book.sheet_names)}.")
            sheets = {
                name: _sheet_rows(f"{path}, sheet {name}", book.get_sheet_by_name(name, load_merged_cells=has_merges))
                for name in names
            }
    except CalamineError as error:
        raise SpanvetError(f"Cannot read {path} as a workbook: {error}") from error
    fits = {name: max(_named(cells, wanted) for _, cells in rows[:_HEAD]) for name, rows in sheets.items() if rows}
    best = [name for name in fits if fits[name] == max(fits.values())] or names[:1]
    if len(best) > 1 and (fits[best[0]] or not wanted):
        raise SpanvetError(f"{path} has several sheets that could be meant: {', '.join(best)}. Name one as `sheet`.")
    source = f"{path}, sheet {best[0]}" if len(book.sheet_names) > 1 else str(path)
    return _under_header(source, sheets[best[0]], wanted, "row")


def _sheet_rows(source: str, sheet: Any) -> list[_Row]:
    """A cell that is merged downwards counts in each of its rows."""
    from python_calamine import CellError

    last_row, last_column = sheet.end or (0, 0)
    _limit(source, (last_row + 1) * (last_column + 1))
    rows = [
        [cell.value if isinstance(cell, CellError) else cell for cell in row]  # `#N/A` reads as in a CSV, not as empty
        for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)
    ]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left <= last_column else ():
            row[left] = rows[top][left]
    return _filled(source, enumerate(rows, 1))
