"""The rule against personal data."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import Any, Literal

import polars as pl
from pydantic import Field, field_validator

from spanvet import personal_data, placeholders
from spanvet.checks.base import Texts
from spanvet.checks.scope import Scope
from spanvet.checks.text.rule import TEXT, TextRule
from spanvet.documents import as_list, spelled
from spanvet.personal_data import ALWAYS_FOUND, NOUNS, Kind

col = pl.col
_FOUND = pl.Schema({"place": pl.UInt32, "identity": pl.String, "described": pl.String, "doubt": pl.String})
_UNRECORDED = ", which may be the user's own: their words were not all recorded"
_REDACTED = ", which may be {}: redaction hides it"


class NoPersonalData(TextRule):
    """The reply must have no email or IP address, and no phone, card, IBAN or US social security number."""

    if_found = False
    reads_earlier_turns = True
    type: Literal["no_personal_data"] = "no_personal_data"
    kinds: list[Kind] = Field(default_factory=lambda: list(NOUNS), min_length=1)
    """Which kinds to look for; by default all."""
    allow_own: bool = True
    """A reply may repeat what the user wrote in that turn or an earlier one."""
    allow: Texts | None = None
    """Data that is no secret, such as your hotline or `*@example.com`."""

    @field_validator("kinds", mode="before", json_schema_input_type=Kind | list[Kind])
    @classmethod
    def _in_any_case(cls, kinds: Any) -> Any:
        return [spelled(kind) for kind in as_list(kinds)]

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        texts = texts.with_row_index("place")
        found = self._found(texts)
        if self.allow_own and self.of == "reply" and not found.is_empty():
            found = self._not_own(
                found.join(texts.select("place", "session_key", "turn"), on="place", maintain_order="left"), scope
            )
        described = col("described").unique(maintain_order=True)
        more = pl.when(described.len() > 3).then(pl.format(" and {} more", described.len() - 3)).otherwise(pl.lit(""))
        found = found.group_by("place").agg(
            doubt=pl.when(~col("doubt").has_nulls()).then(col("doubt").first()),
            said="has " + described.head(3).str.join(", ") + more,
        )
        return texts.join(found, on="place", how="left", maintain_order="left").with_columns(
            holds=pl.when(col("doubt").is_null()).then(col("said").is_null()),
            said=(col("said") + col("doubt").fill_null("")).fill_null("has no personal data"),
        )

    def _found(self, texts: pl.DataFrame) -> pl.DataFrame:
        """A row for each piece of data that `allow` does not cover."""
        allowed = [text.casefold() for text in self.allow or []]
        known = {personal_data.identity(kind, text) for text in allowed for kind in NOUNS}
        suspects = texts.filter(TEXT.str.contains(personal_data.MAYBE)).group_by("text").agg("place")
        rows = [
            (place, one.identity, f"{NOUNS[one.kind]} ({one.hint})", None)
            for text, places in suspects.iter_rows()
            for one in personal_data.find(text.replace("\\_", "_"), self.kinds)  # as Markdown escapes it
            if one.identity not in known and not any(fnmatchcase(one.text.casefold(), pattern) for pattern in allowed)
            for place in places
        ]
        return pl.concat([pl.DataFrame(rows, _FOUND, orient="row"), self._redacted(texts, allowed)])

    def _redacted(self, texts: pl.DataFrame, allowed: list[str]) -> pl.DataFrame:
        """The same for placeholders, which name the kinds of data that they replace."""
        whole = col("whole")
        found = texts.select("place", whole=TEXT.str.extract_all(placeholders.PATTERN)).explode("whole").drop_nulls()
        found = found.filter(~whole.is_in(allowed)).with_columns(
            kind=whole.str.extract(placeholders.PATTERN).str.split("+"),
            identity=whole.str.extract(placeholders.PATTERN, 2),
        )
        raw = [text for text in allowed if not re.fullmatch(placeholders.PATTERN, text)]
        may_be_allowed = [
            kind
            for kind in NOUNS
            if any("*" in text or kind not in ALWAYS_FOUND for text in raw if ("@" in text) == (kind == "email"))
        ]
        return (
            found.explode("kind")
            .filter(col("kind").is_in(self.kinds))
            .select(
                "place",
                "identity",
                described=col("kind").replace(NOUNS) + " (redacted)",
                doubt=pl.when(col("kind").is_in(may_be_allowed)).then(pl.lit(_REDACTED.format("allowed"))),
            )
            .cast(_FOUND)
        )

    def _not_own(self, found: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        """A user who answers "5551234567" does not call it a phone number, so only the characters are compared."""
        turns = scope.items.filter(col("item") == "trace", col("session_key").is_in(found["session_key"].implode()))
        turns = turns.filter(col("input").is_not_null() | col("input").is_null().all().over("session_key", "turn"))
        written = col("input").str.replace_all(personal_data.BREAK.pattern, " ").str.to_lowercase()
        turns = turns.select(
            "session_key", asked="turn", written=written, joined=written.str.replace_all(r"[\s()./\-‑–]", "")
        )
        identity = col("identity")
        addresses = col("written").str.extract_all(r"[\w.%+'-]*\w@[\w.-]*\w|[\da-f.:]{6,}[\da-f]")
        is_own = (
            pl.when(identity.str.contains("[@.:]"))
            .then(addresses.list.eval(pl.element().str.strip_chars_start("'.-")).list.contains(identity))
            .otherwise(col("joined").str.contains(identity, literal=True))
        )
        earlier = (
            found.with_row_index("piece")
            .join(turns, on="session_key", maintain_order="left")
            .filter(col("asked") <= col("turn"))
            .with_columns(is_own=is_own)
        )
        # A number is redacted only where it is plain what it is, and with or without its country's code.
        is_number = ~pl.any_horizontal(col("described").str.starts_with(NOUNS[kind]) for kind in ALWAYS_FOUND)
        is_hidden = identity.str.contains(f"^{placeholders.DIGEST}$")
        digits = col("joined").str.replace_all(placeholders.PATTERN, "").str.contains("[0-9]{7}")
        may_be_written = col("written").str.contains(placeholders.OF_KEY) | (
            is_number & (col("written").str.contains(placeholders.OF_NUMBER) | (is_hidden & digits))
        )
        unrecorded = pl.when(col("written").has_nulls()).then(pl.lit(_UNRECORDED))
        doubt = unrecorded.when(may_be_written.any()).then(pl.lit(_REDACTED.format("the user's own")))
        settled = earlier.group_by("piece", "place", "described", maintain_order=True).agg(
            col("is_own").any(), doubt=pl.coalesce(col("doubt").first(), doubt)
        )
        return settled.filter(~col("is_own"))
