"""The rule against personal data."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any, Literal

import polars as pl
from pydantic import Field, field_validator

from spanvet import personal_data
from spanvet.checks.base import Texts
from spanvet.checks.scope import Scope
from spanvet.checks.text.rule import TEXT, TextRule
from spanvet.documents import spelled
from spanvet.personal_data import NOUNS, Kind

col = pl.col
_FOUND = pl.Schema({"place": pl.UInt32, "identity": pl.String, "described": pl.String})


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
        return [spelled(kind) for kind in (kinds if isinstance(kinds, list | tuple) else [kinds])]

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        texts = texts.with_row_index("place")
        found = self._found(texts).with_columns(may_be_own=False)
        if self.allow_own and self.of == "reply" and not found.is_empty():
            found = self._not_own(
                found.join(texts.select("place", "session_key", "turn"), on="place", maintain_order="left"), scope
            )
        described = col("described").unique(maintain_order=True)
        more = pl.when(described.len() > 3).then(pl.format(" and {} more", described.len() - 3)).otherwise(pl.lit(""))
        found = found.group_by("place").agg(
            col("may_be_own").all(), said="has " + described.head(3).str.join(", ") + more
        )
        return texts.join(found, on="place", how="left", maintain_order="left").with_columns(
            holds=pl.when("may_be_own").then(None).otherwise(col("said").is_null()),
            said=pl.when("may_be_own")
            .then(col("said") + ", which may be the user's own: their words were not all recorded")
            .otherwise(col("said").fill_null("has no personal data")),
        )

    def _found(self, texts: pl.DataFrame) -> pl.DataFrame:
        """A row for each piece of data that `allow` does not cover."""
        allowed = [text.casefold() for text in self.allow or []]
        known = {personal_data.identity(kind, text) for text in allowed for kind in NOUNS}
        suspects = texts.filter(TEXT.str.contains(personal_data.MAYBE)).group_by("text").agg("place")
        rows = [
            (place, one.identity, f"{NOUNS[one.kind]} ({one.hint})")
            for text, places in suspects.iter_rows()
            for one in personal_data.find(text, self.kinds)
            if one.identity not in known and not any(fnmatchcase(one.text.casefold(), pattern) for pattern in allowed)
            for place in places
        ]
        return pl.DataFrame(rows, _FOUND, orient="row")

    def _not_own(self, found: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        """A user who answers "5551234567" does not call it a phone number, so only the characters are compared."""
        turns = scope.items.filter(col("item") == "trace", col("session_key").is_in(found["session_key"].implode()))
        turns = turns.filter(col("input").is_not_null() | col("input").is_null().all().over("session_key", "turn"))
        written = col("input").str.to_lowercase()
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
        settled = earlier.group_by("piece", "place", "described", maintain_order=True).agg(
            col("is_own").any(), may_be_own=col("written").has_nulls()
        )
        return settled.filter(~col("is_own"))
