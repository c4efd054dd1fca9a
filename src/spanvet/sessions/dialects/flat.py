"""Puts back together the messages that some conventions spread over one attribute for each field."""

from __future__ import annotations

import re
from collections.abc import Mapping

import polars as pl

from spanvet.sessions import jsons
from spanvet.sessions.dialects.base import Recorded

col = pl.col
REDACTED = "__REDACTED__"  # what OpenInference leaves of content that it is told to hide
_FIELDS = ("role", "content", "tool_call_id", "text", "id", "name", "arguments")
_BLOCKS = (
    r'^\[\s*\{\s*"(type": ?"(text|tool_use|tool_result|image\w*|thinking)"'
    r'|(text|toolUse|toolResult|reasoningContent)":)'
)


def content_json(content: pl.Expr) -> pl.Expr:
    """A text as JSON, unless it is itself a serialized list of content blocks."""
    return pl.coalesce(jsons.compact(pl.when(content.str.contains(_BLOCKS)).then(content)), jsons.quoted(content))


def first_choice(reply: pl.Expr, has_several: pl.Expr) -> pl.Expr:
    """Of the alternative replies that one request asked for, the first."""
    return "[" + jsons.raw(pl.when(has_several).then(reply), "$[0]") + "]"


def messages(recorded: Recorded, lists: Mapping[str, str], fields: Mapping[str, str]) -> pl.DataFrame | None:
    """An attribute of JSON messages for each of `lists`, which maps a key's prefix to that attribute's name.

    A key is `PREFIX.N.REST`. `fields` maps patterns for REST to one of `_FIELDS`; a pattern's group numbers the
    text or the call within its message.
    """
    key_pattern = re.compile(rf"({'|'.join(map(re.escape, lists))})\.(\d{{1,9}})\.(.+)")
    places = [
        (key, lists[whole[1]], int(whole[2]), int(rest[1]) if rest.groups() else -1, field)
        for key in recorded.keys
        if (whole := key_pattern.fullmatch(key))
        for pattern, field in fields.items()
        if (rest := re.fullmatch(pattern, whole[3]))
    ]
    if not places:
        return None
    fields_of = pl.DataFrame(places, ["key", "list", "index", "item", "field"], orient="row").with_columns(
        message=pl.struct("list", "index").rank("dense"), place=pl.struct("list", "item", "field").hash()
    )
    cells = (
        recorded.attributes.select("span", "key", "value")
        .join(fields_of, on="key")
        .filter((col("value") != REDACTED) | (col("field") == "arguments"))
        .with_columns(message=col("span") * (len(places) + 1) + col("message"))
    )
    # Each call repeats the history, so most messages occur many times; each is written once.
    listed = (
        cells.with_columns(content=pl.struct("place", col("value").hash()).hash())
        .group_by("message")
        .agg(col("span", "list").first(), col("content").sum())
        .sort("message")
    )
    distinct = listed.filter(col("content").is_first_distinct())
    written = _as_json(cells.filter(col("message").is_in(distinct["message"].implode())))
    written = distinct.join(written, on="message").select("content", "json")
    listed = listed.join(written, on="content", how="left", maintain_order="left")
    return listed.group_by("span", key="list").agg(value=jsons.joined(col("json")))


def _as_json(cells: pl.DataFrame) -> pl.DataFrame:
    """Each `message` as `json`, from the values of its fields."""
    items = (
        cells.with_columns(pl.when(col("field") == field).then("value").alias(field) for field in _FIELDS)
        .group_by("message", "item")
        .agg(col("list").first(), col(_FIELDS).first(ignore_nulls=True))
        .sort("message", "item")
    )
    quoted = {field: jsons.quoted(col(field)) for field in _FIELDS}
    arguments = jsons.quoted(col("arguments").fill_null("{}").replace(REDACTED, None))  # empty ones get no attribute
    call = pl.format('{{"id":{},"name":{},"arguments":{}}}', quoted["id"], quoted["name"], arguments)
    return (
        items.with_columns(call=pl.when(col("name").is_not_null()).then(call))
        .group_by("message")
        .agg(
            col("list", "role", "content", "tool_call_id").first(),
            text=col("text").implode().list.join("\n"),
            calls=jsons.joined(col("call")),
        )
        .with_columns(
            role=col("role").fill_null(pl.when(col("list").str.ends_with("reply")).then(pl.lit("assistant"))),
            content=pl.coalesce("content", col("text").replace("", None)),
        )
        .select(
            "message",
            json=pl.format(
                '{{"role":{},"content":{},"tool_call_id":{},"tool_calls":{}}}',
                quoted["role"],
                content_json(col("content")),
                quoted["tool_call_id"],
                "calls",
            ),
        )
    )
