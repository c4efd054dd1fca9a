"""A user's table as `reference` uses it: rows found by their names, and cells read as amounts, ranges or dates."""

from __future__ import annotations

import hashlib
import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from spanvet.checks.facts.mentions import FIGURE, Fact, figure
from spanvet.checks.facts.words import CURRENCIES, FREE, PERCENT, TOPICS, UNITS, either
from spanvet.errors import SpanvetError
from spanvet.spreadsheets import Sheet, from_rows

Compare = Literal["equal", "at_most", "at_least"]
Rows = NDArray[np.intp]
_PLAIN_KINDS = ("price", "percentage", "date", "time", "number", "text")
_UP_TO = re.compile(r"(?i)\b(?:up to|max|maximum|bis zu|jusqu|hasta)\b|[≤<]")
_TOPICS = {
    topic: re.compile("|".join(rf"\b{word[:-1]}\b" if word[-1] == "." else rf"\b{word}" for word in words.split()))
    for topic, words in TOPICS.items()
}
_UNSPACED = r"\u3040-\u30ff\u4e00-\u9fff"  # Chinese and Japanese, where each sign counts as a word
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+|\d+")
_NO_NAME = re.compile(r"(?i)\W*(?:(?:grand |sub)?total|sum|summe|gesamt)?:?")


def topics_of(text: str) -> set[str]:
    text = text.lower().replace("_", " ")
    return {topic for topic, pattern in _TOPICS.items() if pattern.search(text)}


def run_query(query: str, folder: Path, database: Path | None) -> Sheet:
    """Runs a query on a SQLite or DuckDB file, or in an empty DuckDB. Relative paths in it start at `folder`."""
    import duckdb

    from spanvet.store.sql import memory_database

    try:
        if database:
            with database.open("rb") as file:
                is_sqlite = file.read(6) == b"SQLite"
            if is_sqlite:
                with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as opened:
                    found = opened.execute(query)
                    return from_rows("the query", [column[0] for column in found.description or ()], found)
        with memory_database() as connection:
            connection.execute("SET file_search_path = ?", [str(folder)])
            if database:
                quoted = str(database).replace("'", "''")
                connection.execute(f"ATTACH '{quoted}' AS rulebook (READ_ONLY); USE rulebook")
            columns = [column[0] for column in connection.execute(query).description or ()]
            return from_rows("the query", columns, iter(connection.fetchone, None))
    except OSError as error:
        raise SpanvetError(f"Cannot read {database}: {error.strerror}.") from error
    except (duckdb.Error, sqlite3.Error) as error:
        raise SpanvetError(f"The query failed: {error}") from error


class Cell(NamedTuple):
    """What a cell allows: from `low` to `high` in the unit of `Fact.size` 1, or else one of `names`."""

    text: str
    low: float | None = None
    high: float | None = None
    unit: str = ""
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Column:
    """A value column. `kind`, `unit` and `size` are those of the facts that it holds."""

    name: str
    kind: str
    unit: str
    size: float
    topics: set[str]
    cells: list[Cell]

    @cached_property
    def _bounds(self) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.str_]]:
        _, lows, highs, units, _ = zip(*self.cells, strict=True)
        return np.array(lows, float), np.array(highs, float), np.array(units)

    @cached_property
    def _rows_by_name(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, cell in enumerate(self.cells):
            for name in cell.names:
                rows[name].append(row)
                if self.kind == "date" and name[0] != "-":
                    rows[name[4:]].append(row)  # for a date that is stated without its year
        return dict(rows)

    def takes(self, fact: Fact) -> bool:
        return fact.kind == self.kind and (fact.kind != "number" or fact.unit == self.unit)

    def agreeing(self, rows: Rows, fact: Fact, compare: Compare, counts: Iterable[float]) -> Rows:
        """Those of `rows` that allow a fact. A price may also be that of one of `counts` pieces."""
        if self.kind in ("date", "time", "text"):
            return np.intersect1d(rows, [row for name in fact.names for row in self._rows_by_name.get(name, ())])
        lows, highs, units = self._bounds
        lows, highs, units = lows[rows], highs[rows], units[rows]
        values = np.array([value * fact.size / count for value in fact.values for count in (1, *counts)])[:, None]
        slack = 0.005 if self.kind == "price" else 1e-9  # a formula's result is shown to the cent
        below, above = values <= highs + slack, values >= lows - slack
        agrees = {"equal": below & above, "at_most": below, "at_least": above}[compare].any(axis=0)
        found: Rows = rows[agrees & ((units == fact.unit) | (units == "") | (fact.unit == ""))]
        return found


def figures_in(texts: Sequence[str]) -> list[list[str]]:
    found: list[list[str]] = pl.Series(texts, dtype=pl.String).str.extract_all(FIGURE).to_list()
    return found


def signed(facts: list[Fact], text: str) -> list[Fact]:
    """With the minus that begins their text. A reply may say it in words, but an argument must have it."""
    if not facts or not re.match(r"\s*[$€£]?\s*[-−]\s*[$€£]?[0-9]", text):
        return facts
    return [facts[0]._replace(values=tuple(-value for value in facts[0].values)), *facts[1:]]


def _measure(words: str) -> tuple[str, str, float] | None:
    """The kind, unit and size that some words name, such as "Delivery (days)"."""
    for word in re.findall(r"[^\W\d_]+|\S", words.lower()):
        if word in CURRENCIES:
            return "price", CURRENCIES[word], 1.0
        if word in PERCENT or word in ("percentage", "pct"):
            return "percentage", "", 1.0
        if word in UNITS and word not in ("min", "second"):  # "min price", "second class"
            return "number", *UNITS[word]
    return None


def _holds(name: str, stated: str | None, facts: list[Fact]) -> tuple[str, str, float] | None:
    """What a column holds, as the settings, its name or its cells say."""
    if stated is not None:
        if stated.lower() in _PLAIN_KINDS:
            return stated.lower(), "", 1.0
        if not (found := _measure(stated)):
            raise SpanvetError(
                f"{name!r} can't hold {stated!r}. Write a currency, a unit such as days or kg, or one of "
                f"{', '.join(_PLAIN_KINDS)}."
            )
        return found
    marked = next((fact for fact in facts if fact.kind not in ("number", "id") or fact.unit), None)
    named, is_price = _measure(name), "price" in topics_of(name)
    if marked and (named is None or named[0] != marked.kind):
        return marked.kind, marked.unit, marked.size
    if is_price and not (named and named[0] in ("price", "percentage")):  # "price per kg"
        return "price", "", 1.0
    return named


def _plain(cell: Any) -> Any:
    """Reads full-width digits, a ledger's (5) and 5-, and the 3.99E+01 of a spreadsheet's export."""
    if not isinstance(cell, str):
        return cell
    text = unicodedata.normalize("NFKC", cell).replace("−", "-")
    text = re.sub(r"^(?:\(([$€£]?[0-9][0-9.,]*)\)|([0-9.,]*[0-9])-)$", r"-\1\2", text)
    return float(text.replace(",", ".")) if re.fullmatch(r"[0-9](?:[.,][0-9]+)?[eE][+-][0-9]{1,2}", text) else text


def _named_rows(sheet: Sheet, keys: Sequence[str]) -> Sheet:
    """Without the rows that name nothing, such as a line of units or of totals."""
    names = zip(*(sheet.cells(key) for key in keys), strict=True)
    kept = [
        row
        for row, cells in enumerate(names)
        if any(not _NO_NAME.fullmatch("" if cell is None else str(cell)) for cell in cells)
    ]
    return replace(sheet, rows=[sheet.rows[row] for row in kept], numbers=[sheet.numbers[row] for row in kept])


def read_column(sheet: Sheet, name: str, stated: str | None, *, in_text: bool) -> Column:
    raw = [_plain(cell) for cell in sheet.cells(name)]
    texts = ["" if cell is None else f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in raw]
    mentions = figures_in(texts)
    holds = _holds(name, stated, [fact for found in mentions[:1000] for one in found for fact in figure(one)])
    if in_text and (holds is None or holds[:2] in (("number", ""), ("text", ""))):
        raise SpanvetError(
            f"What does the column {name!r} of {sheet.source} hold? To be found in a reply its values need a unit: "
            f"write, for example, `values: {{{name}: price}}`, or percent, days, kg or date."
        )
    is_numeric = all(re.fullmatch(r"[-0-9.,]*", text) for text in texts)
    kind, unit, size = holds or ("number" if is_numeric else "text", "", 1.0)
    numbers = [cell for cell in raw if isinstance(cell, int | float | Decimal)]
    # A workbook stores 15% as 0.15. Elsewhere, 0.5 under "Fee (%)" is half a percent.
    is_share = kind == "percentage" and any(0 < cell < 1 for cell in numbers) and all(cell <= 1 for cell in numbers)
    is_share = is_share and (sheet.is_workbook or _measure(name) is None)
    habits = {habit for text in texts if (habit := _habit(text))}
    cells = []
    for index, (cell, text, found) in enumerate(zip(raw, texts, mentions, strict=True)):
        if re.fullmatch(r"#[A-Z/0]+[!?]", text):
            raise SpanvetError(f"{sheet.place(index)}: the formula under {name!r} gives {text}.")
        if kind == "text":
            cells.append(Cell(text, names=(f"<{text.casefold()}>",)))
            continue
        if isinstance(cell, int | float | Decimal):
            facts = [Fact("number", (abs(float(cell)) * (100 if is_share else 1),))]
            text = f"{facts[0].values[0]:g}%" if is_share else text
        else:
            facts = [_settled(fact, one, habits, sheet.place(index)) for one in found for fact in figure(one)]
        cells.append(
            _cell(text, facts if in_text else signed(facts, text), name, (kind, unit, size), sheet.place(index))
        )
    if not any(cell.names or cell.low is not None for cell in cells):
        raise SpanvetError(f"The column {name!r} of {sheet.source} holds no {kind}.")
    return Column(name, kind, unit, size, topics_of(name), cells)


_HABITS = {
    "point": r"\.[0-9]{1,2}(?![0-9.,])|,[0-9]{3},|(?<![0-9])0\.",
    "comma": r",[0-9]{1,2}(?![0-9.,])|\.[0-9]{3}\.|(?<![0-9])0,",
    "day": r"^(?:1[3-9]|[23][0-9])[/-][0-9]{1,2}[/-]",
    "month": r"^[0-9]{1,2}[/-](?:1[3-9]|[23][0-9])[/-]",
}


def _habit(text: str) -> str | None:
    """The decimal mark, or the first part of a date, that a cell shows beyond doubt."""
    return next((habit for habit, pattern in _HABITS.items() if re.search(pattern, text)), None)


def _settled(fact: Fact, mention: str, habits: set[str], place: str) -> Fact:
    """One reading of an ambiguous spelling, by the habits of the column's other cells."""
    if len(fact.values) > 1 and fact.kind != "time":
        if len(marks := habits & {"point", "comma"}) != 1:
            low, high = sorted(fact.values)
            raise SpanvetError(f"{place}: {mention!r} may be {high:g} or {low:g}. Write {high:g} or {low:.4f}.")
        return fact._replace(values=((min if ("." in mention) == ("point" in marks) else max)(fact.values),))
    if fact.kind == "date" and len({name[4:] for name in fact.names}) > 1:
        if len(orders := habits & {"day", "month"}) != 1:
            raise SpanvetError(f"{place}: {mention!r} may be {fact.names[0]} or {fact.names[1]}. Write it in that way.")
        return fact._replace(names=(fact.names["month" in orders],))
    return fact._replace(names=fact.names[:1])


def _cell(text: str, facts: list[Fact], name: str, holds: tuple[str, str, float], place: str) -> Cell:
    kind, unit, size = holds
    if not facts:
        is_free = kind == "price" and re.fullmatch(either(FREE), text)
        return Cell(text, 0.0, 0.0) if is_free else Cell(text)
    if kind in ("date", "time"):
        if names := tuple(name for fact in facts if fact.kind == kind for name in fact.names):
            return Cell(text, names=names)
    elif kind != "number" and len(own := [fact for fact in facts if fact.kind == kind]) == 1 and not _is_range(text):
        facts = own  # "€5 per 100 g"
    bare = [fact.kind in ("number", "id") and not fact.unit and bool(fact.values) for fact in facts]
    fits = [fact.kind == kind and (kind != "number" or fact.unit == unit) for fact in facts]
    is_readable = all(map(max, bare, fits)) and (len(facts) == 1 or (len(facts) == 2 and _is_range(text)))
    if kind in ("date", "time") or not is_readable:
        raise SpanvetError(
            f"{place}: {text!r} under {name!r} is not one {unit if kind == 'number' and unit else kind} or range."
        )
    values = [fact.values[0] * (size if is_bare else fact.size) for fact, is_bare in zip(facts, bare, strict=True)]
    low = 0.0 if _UP_TO.search(f"{text} {name.replace('_', ' ')}") else min(values)
    return Cell(text, low, max(values), next((fact.unit for fact in facts if fact.unit), unit))


def _is_range(text: str) -> bool:
    return re.search(r"(?i)[0-9]\D{0,15}(?:[-–—]|\b(?:to|bis|à|a|tot)\b)\D{0,4}[0-9]", text) is not None


@lru_cache(maxsize=1 << 15)
def _folded(word: str) -> str:
    """Without letter case, accents and an English plural."""
    plain = word.lower()
    if not plain.isascii():
        plain = "".join(sign for sign in unicodedata.normalize("NFKD", plain) if not unicodedata.combining(sign))
    stem = plain if len(plain) < 4 else re.sub("(?<!s)s$", "", plain).removesuffix("e")
    return re.sub("(?<=..)(?<![aeiou])y$", "i", stem)


class Named(NamedTuple):
    """Where a text names some rows, and by which key column."""

    start: int
    column: int
    rows: frozenset[int]


class Rulebook:
    def __init__(self, sheet: Sheet, keys: Sequence[str], values: Mapping[str, str | None], *, in_text: bool) -> None:
        self.sheet = sheet = _named_rows(sheet, keys)
        self.keys = [["" if cell is None else str(cell) for cell in sheet.cells(key)] for key in keys]
        for name in values:
            sheet.cells(name)
        if not sheet.rows:
            raise SpanvetError(f"{sheet.source} has no row with a {' or '.join(keys)}.")
        self.columns = [read_column(sheet, name, holds, in_text=in_text) for name, holds in values.items()]
        rows: dict[tuple[str, ...], dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for column, names in enumerate(self.keys):
            for row, name in enumerate(names):
                rows[_words(name)][column].add(row)
        self._rows = {words: {k: frozenset(v) for k, v in found.items()} for words, found in rows.items() if words}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for words in self._rows:
            self._lengths[words[0]].add(len(words))
        content = (sheet.source, sheet.numbers, self.keys, [(c.kind, c.unit, c.size, c.cells) for c in self.columns])
        self.digest = hashlib.sha256(repr(content).encode()).hexdigest()

    def label(self, row: int) -> str:
        return ", ".join(names[row] for names in self.keys if names[row])

    def rows_with(self, column: int, name: str) -> frozenset[int]:
        """The rows whose key is a tool's argument, but for letter case and separators."""
        spelled = _TOKEN.findall(name.casefold())
        rows = self._rows.get(_words(name), {}).get(column, ())
        return frozenset(row for row in rows if _TOKEN.findall(self.keys[column][row].casefold()) == spelled)

    def may_be_named(self, text: pl.Expr) -> pl.Expr:
        """False for most texts in which `named_in` would find nothing."""
        plain = text.str.to_lowercase().str.normalize("NFKD").str.replace_all(r"\p{Mn}", "")
        return plain.str.contains_any([stem.removesuffix("i") or stem for stem in self._lengths])

    def named_in(self, text: str) -> list[Named]:
        """The longest name wins. One as short as US or XL must be in the table's letter case."""
        tokens = list(_TOKEN.finditer(re.sub(r"['’][a-z]{1,2}\b", lambda tail: " " * len(tail[0]), text)))
        words, found, place = [_folded(token[0]) for token in tokens], [], 0
        while place < len(words):
            if words[place] not in self._lengths:
                place += 1
                continue
            lengths = sorted(self._lengths[words[place]], reverse=True)
            length = next((n for n in lengths if tuple(words[place : place + n]) in self._rows), 0)
            for column, rows in self._rows[tuple(words[place : place + length])].items() if length else ():
                name = self.keys[column][min(rows)]
                if len(name) > 3 or not name.isupper() or length > 1 or tokens[place][0] == name:
                    found.append(Named(tokens[place].start(), column, rows))
            place += length or 1
        return found


def _words(name: str) -> tuple[str, ...]:
    return tuple(_folded(word) for word in _TOKEN.findall(re.sub(r"['’][a-z]{1,2}\b", "", name)))
