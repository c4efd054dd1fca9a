"""The check that what an agent states, or passes to a tool, agrees with the user's own table."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import orjson
import polars as pl
from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator

from spanvet import placeholders
from spanvet.checks.base import Check, Layer, Texts
from spanvet.checks.facts.mentions import FIGURE, Fact, figure
from spanvet.checks.facts.promises import IN_WORDS, Promise, Reply, promises
from spanvet.checks.facts.rulebook import Column, Compare, Named, Rulebook, figures_in, run_query, signed
from spanvet.checks.facts.sources import concluded, in_turn, replies_of, unrecorded
from spanvet.checks.scope import Scope, named
from spanvet.documents import as_list, folder_of
from spanvet.errors import SpanvetError
from spanvet.spreadsheets import heading, read_sheet

col = pl.col
_EARLIER = 12  # how many texts before a reply are searched for the row that it is about
_JUDGED = {"agrees": pl.Boolean, "reason": pl.String}
Judged = tuple[bool | None, str]


def _by_column(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    each = (one if isinstance(one, dict) else {str(one): None} for one in as_list(value))
    return {name: holds for one in each for name, holds in one.items()}


_Values = dict[str, str | None]


class Reference(Check):
    """Passes if the prices, delivery times or other figures that the agent gives agree with a table of yours."""

    default_layer: ClassVar[Layer] = "facts"

    type: Literal["reference"] = "reference"
    file: Path | None = None
    """The table: CSV, TSV, Excel or Parquet. A relative path starts at the config's folder."""
    sheet: str | None = None
    """A workbook's sheet; by default the one that has the columns."""
    sql: str | None = None
    """In place of `file`: a query that gives the table."""
    database: Path | None = None
    """The SQLite or DuckDB file that `sql` reads. Without it, DuckDB runs the query, which may name files."""
    key: Texts
    """The columns that name a row, such as the product's name and its number."""
    values: Annotated[_Values, BeforeValidator(_by_column, str | list[str | _Values] | _Values), Field(min_length=1)]
    """The columns to agree with. If neither name nor cells say what one holds, add that: `{Delivery: days}`."""
    compare: Compare = "equal"
    """Whether a figure must equal the table's, or may also be lower (`at_most`) or higher (`at_least`)."""
    about: Texts | None = None
    """Check the figures of just those sentences that have a word beginning with one of these."""
    tool: Texts | None = None
    """Check this tool's arguments in place of the replies."""
    args: dict[str, str] = Field(default_factory=dict)
    """For each column, the name of the tool's argument, at any depth; by default the column's own name."""

    _book: Rulebook | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _with_table(self, info: ValidationInfo) -> Reference:
        if (self.file is None) == (self.sql is None):
            raise ValueError("give either `file` or `sql`")
        for option, needed in (("sheet", "file"), ("database", "sql"), ("args", "tool")):
            if getattr(self, option) and not getattr(self, needed):
                raise ValueError(f"`{option}` needs `{needed}`")
        if self.about and self.tool:
            raise ValueError("`about` chooses sentences of a reply, so it can't go with `tool`")
        columns = [*self.key, *self.values]
        if stray := [name for name in self.args if heading(name) not in map(heading, columns)]:
            raise ValueError(f"`args` goes from columns to arguments, and {stray[0]!r} is none of {', '.join(columns)}")
        if self._book is None:
            folder = folder_of(info)
            try:
                if self.file:
                    sheet = read_sheet(folder / self.file.expanduser(), expected=columns, sheet=self.sheet)
                    # Reasons name the file, and must not change with the folder that it is in.
                    sheet = replace(sheet, source=sheet.source.removeprefix(f"{folder}{os.sep}"))
                else:
                    sheet = run_query(self.sql or "", folder, self.database and folder / self.database.expanduser())
                self._book = Rulebook(sheet, self.key, self.values, in_text=not self.tool)
            except SpanvetError as error:
                raise ValueError(str(error)) from None
        return self

    @property
    def book(self) -> Rulebook:
        assert self._book is not None
        return self._book

    def depends_on(self) -> str:
        return self.book.digest

    def reads_text(self) -> bool:
        return not self.tool

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        judged, unread = self._calls(scope, self.tool) if self.tool else self._replies(scope)
        findings = judged.filter(~col("agrees").fill_null(False)).select(
            "subject", "span_id", is_sure=col("agrees").is_not_null(), reason="reason"
        )
        passes = judged.group_by("subject").agg(col("reason").first())
        nothing = f"{' or '.join(self.tool)} was not called" if self.tool else "nothing is stated that the table covers"
        return concluded(scope, pl.concat([findings, unread]), passes, nothing)

    def _replies(self, scope: Scope) -> tuple[pl.DataFrame, pl.DataFrame]:
        replies = replies_of(scope)
        stating = replies.with_columns(in_words=col("text").str.contains(rf"(?-u:\b)(?:{IN_WORDS})(?-u:\b)"))
        stating = stating.filter(col("in_words") | col("text").str.contains("[0-9]"))
        # The user's words, a tool's arguments and earlier replies may say which row "it" is.
        is_input = (col("kind") == "tool") | (col("spoken") & (col("role") == "user"))
        said = pl.when(is_input).then("input").when(col("spoken") & (col("role") == "assistant")).then("output")
        texts = scope.items.select("session_key", "row", text=said).drop_nulls()
        texts = texts.join(stating, on="session_key", how="semi", maintain_order="left").sort("session_key", "row")
        texts = texts.filter(self.book.may_be_named(col("text"))).with_row_index("place")
        stating = (
            stating.with_columns(col("until") - 1)
            .sort("until")
            .join_asof(
                texts.select("session_key", "place", until="row"), on="until", by="session_key", check_sortedness=False
            )
        )
        sessions, words = texts["session_key"], texts["text"]
        named_in = cache(lambda place: self.book.named_in(words[place]))

        def earlier(session: int, last: int | None) -> Iterator[list[Named]]:
            for place in range(last, max(-1, last - _EARLIER), -1) if last is not None else ():
                if sessions[place] == session:
                    yield named_in(place)

        text = col("text")
        described = text, text.str.extract_all(FIGURE).alias("mentions"), "in_words"
        rows = stating.select("reply", "session_key", "place", *described, may_name=self.book.may_be_named(text))
        found = [
            (reply, *self._judged(promise))
            for reply, session, last, *reading in rows.iter_rows()
            for promise in promises(Reply(*reading), self.book, self.about or (), partial(earlier, session, last))
        ]
        judged = pl.DataFrame(found, {"reply": pl.UInt32, **_JUDGED}, orient="row").join(
            replies, on="reply", maintain_order="left"
        )
        reason = pl.format("the reply{} says {}", in_turn(scope), "reason")
        return judged.with_columns(reason=reason), unrecorded(scope, replies)

    def _judged(self, promise: Promise) -> Judged:
        book, (mention, facts, columns, rows, counts) = self.book, promise
        for column in columns:
            found = np.array(sorted(rows)) if rows else np.arange(len(column.cells))
            for fact in facts:
                found = column.agreeing(found, fact, self.compare, counts)
            if len(found):
                return True, f"“{mention}”, as in {book.sheet.place(int(found[0]))}"
        if not rows:
            names = " or ".join(column.name for column in columns)
            return False, f"“{mention}”, but no row of {book.sheet.source} has that {names}"
        held = [
            (f"{column.name} “{cell.text}”" if (cell := column.cells[row]).text else f"no {column.name}")
            + f" for {book.label(row)} ({book.sheet.place(row)})"
            for row in sorted(rows)[:4]
            for column in columns
        ]
        return False, f"“{mention}”, but the table has {' and '.join(held[:3])}{' and others' * (len(held) > 3)}"

    def _calls(self, scope: Scope, tools: list[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
        calls = scope.tool_calls.filter(named(col("name"), tools))
        found = [
            (arguments, *judged)
            for arguments in calls["input"].drop_nulls().unique()
            for judged in [*self._arguments(orjson.loads(arguments), {})]
            or [(None, f"no {self._argument(self.key[0])}")]
        ]
        judged = pl.DataFrame(found, {"input": pl.String, **_JUDGED}, orient="row")
        is_redacted = col("reason").str.contains(placeholders.PATTERN)  # it quotes the values that were compared
        judged = calls.join(judged, on="input", how="left", maintain_order="left_right").with_columns(
            agrees=pl.when(~col("truncated").fill_null(False), ~is_redacted).then("agrees"),
            reason=pl.format("{} was given {}", "name", col("reason").fill_null("arguments that were not recorded")),
        )
        unseen = scope.subjects.filter(~col("tools_known")).select(
            "subject",
            span_id=pl.lit(None, pl.String),
            is_sure=False,
            reason=pl.lit("some tool calls were not recorded"),
        )
        return judged, unseen

    def _argument(self, column: str) -> str:
        return next((name for known, name in self.args.items() if heading(known) == heading(column)), column)

    def _arguments(self, value: Any, keys: dict[int, Any]) -> Iterator[Judged]:
        """Judges each object in a call's arguments. `keys` has the key columns' values in the objects around it."""
        if isinstance(value, dict):
            members = {heading(name): member for name, member in value.items() if not isinstance(member, dict | list)}
            own = {place: members.get(heading(self._argument(key))) for place, key in enumerate(self.key)}
            own = {place: name for place, name in own.items() if name is not None}
            keys = keys | own
            rows = [self.book.rows_with(place, str(name)) for place, name in keys.items()]
            matching = frozenset.intersection(*rows) if rows else None
            if own and not matching:
                names = ", ".join(f"“{name}”" for name in keys.values())
                yield False, f"{names}, but {self.book.sheet.source} has no such row"
                return
            stated = [(column, members.get(heading(self._argument(column.name)))) for column in self.book.columns]
            found = [self._given(column, given, matching) for column, given in stated if given is not None]
            found += [judged for member in value.values() for judged in self._arguments(member, keys)]
            wanted = " or ".join(self._argument(name) for name in self.values)
            yield from found or ([(None, f"no {wanted}")] if own else [])
        elif isinstance(value, list):
            for member in value:
                yield from self._arguments(member, keys)

    def _given(self, column: Column, given: Any, rows: frozenset[int] | None) -> Judged:
        if rows is None:
            return None, f"no {self._argument(self.key[0])}"
        if column.kind == "text":
            facts = [Fact("id", names=(f"<{str(given).strip().casefold()}>",))]
        elif isinstance(given, int | float):
            is_share = column.kind == "percentage" and 0 < given < 1
            facts = [Fact("number", (given, given * 100) if is_share else (given,))]
        else:
            facts = signed([fact for mention in figures_in([given])[0] for fact in figure(mention)], given)
            facts = [fact for fact in facts if fact.kind == column.kind] or facts or [Fact("id")]
        sized = [fact if fact.unit else fact._replace(size=column.size) for fact in facts]
        agrees, reason = self._judged(Promise(str(given), sized, [column], rows, []))
        return agrees, f"{self._argument(column.name)} {reason}"
