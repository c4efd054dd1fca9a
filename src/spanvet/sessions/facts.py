"""Applies the dialects: from stored spans to one row of plain facts for each span."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import get_args

import polars as pl

from spanvet import marks
from spanvet.sessions import digests, jsons, tree
from spanvet.sessions.columns import first_text, spread
from spanvet.sessions.dialects import DIALECTS
from spanvet.sessions.dialects.base import Fact, Recorded

col = pl.col
SPAN_COLUMNS = [
    *("trace_key", "trace_id", "span_id", "parent_span_id", "name", "start_ns", "end_ns", "status", "status_message"),
    *("service", "resource", "scope_name", "trace_state", "attributes", "dropped_attributes", "events", "batch"),
]
LOG_COLUMNS = [
    "trace_id",
    "span_id",
    "event_name",
    "time_ns",
    "observed_ns",
    "position",
    "record_id",
    "body",
    "attributes",
]
_COUNTS = [fact for fact in get_args(Fact) if fact.endswith("_tokens")]
_NAMES = ("session", "name", "agent", "model", "provider", "response_id", "call_id")
# Attributes that say what a step is. The others are the application's own, which users filter and group by.
_CONVENTIONS = (
    r"^(gen_ai\.|llm\.|embedding\.|retrieval\.|tool\.|input\.|output\.|openinference\.|spanvet\.|pydantic_ai\.|logfire\."
    r"|gcp\.vertex\.|mlflow\.|traceloop\.(entity|span)\.|langfuse\.(observation|internal)\.|langfuse\.trace\.(in|out)put"
    r"|ai\.(prompt|response|usage|toolCall|model|operationId|request)|error\.type|final_result|session\.id)"
)


def read(spans: pl.DataFrame, logs: pl.DataFrame, mapped: Mapping[str, Sequence[str]]) -> pl.DataFrame:
    """One row for each span, by trace and then in order of start; `span` is the row's number and `trace` its trace's.

    `mapped` gives the user's own attribute names for some facts.
    """
    attributes = spans.select("attributes").with_row_index("row").explode("attributes").unnest("attributes")
    spans = (
        spans.drop("attributes")
        .with_row_index("row")
        .sort("trace_key", "trace_id", "start_ns", -col("end_ns"), "span_id")
        .with_columns(span=pl.int_range(pl.len()), trace=col("trace_id").rle_id())
    )
    place = spans["row"].arg_sort().cast(pl.Int64)
    attributes = attributes.select(pl.lit(place).gather(col("row")).alias("span"), "key", "type", "value").drop_nulls()
    recorded = Recorded(attributes, attributes["key"].unique().to_list(), _events(spans, logs))
    spans = _with_tree(spans)
    facts = _facts(spans, recorded, mapped)
    exceptions = _event_attribute(recorded.events.filter(col("name") == "exception"), "exception.message")
    spans = (
        spans.rename({"name": "span_name", "scope_name": "scope"})
        .hstack(facts)
        .join(
            exceptions.group_by("span").agg(exception=col("value").last()), on="span", how="left", maintain_order="left"
        )
        .with_columns(
            *(_count(col(name)).alias(name) for name in _COUNTS),
            kind=col("kind").replace("none", None),
            failed=(col("status") == "error")
            | pl.when(col("failed").ne_missing("unknown") | col("kind").ne_missing("tool")).then(
                col("failed").eq_missing("true")
            ),
            truncated=(col("dropped_attributes") > 0) | col("truncated").eq_missing("true"),
            error=pl.coalesce(col("status_message").replace("", None), "exception"),
        )
        .with_columns(kind=pl.coalesce("kind", _implied_kind(facts["kind"])))
        .with_columns(input_tokens=_input_tokens(), output_tokens=_output_tokens())
        .with_columns(_without_placeholders())
    )
    is_incidental = col("kind") == "incidental"
    among_steps = pl.when((~is_incidental).any().over("trace")).then(pl.lit("step"))
    spans = spans.with_columns(kind=pl.when(is_incidental).then(among_steps).otherwise("kind"))
    spans = spans.join(digests.tool_sets(spans, recorded), on="trace", how="left", maintain_order="left")
    return spans.join(_own_attributes(spans, recorded), on="trace", how="left", maintain_order="left").drop(
        "row", "events", "status", "status_message", "exception", "uncached_tokens", "reasoning_tokens", "total_tokens"
    )


def outline(spans: pl.DataFrame, logs: pl.DataFrame, mapped: Mapping[str, Sequence[str]]) -> pl.DataFrame:
    """As `read`, with nothing of the content but the session's id: each span is a plain, truncated step."""
    names = {name for source in _sources("session", mapped) for name in source.meta.root_names()}
    bare = spans.with_columns(
        col("attributes").list.filter(pl.element().struct["key"].is_in(names)), col("events").list.head(0)
    )
    return read(bare, logs.clear(), mapped).with_columns(kind=pl.lit("step"), truncated=True)


def _with_tree(spans: pl.DataFrame) -> pl.DataFrame:
    """Adds `parent` (a row number), `depth`, and `cut_off` for a span whose parent is missing."""
    found = spans.select("trace", span_id="parent_span_id").join(
        spans.select("trace", "span_id", "span"), on=["trace", "span_id"], how="left", maintain_order="left"
    )
    parents = tree.without_loops(found["span"].fill_null(tree.NONE).to_numpy())
    return spans.with_columns(parent=parents, depth=tree.tops(parents)[1]).with_columns(
        cut_off=(col("parent") == tree.NONE) & col("parent_span_id").is_not_null()
    )


def _event_attribute(events: pl.DataFrame, key: str) -> pl.DataFrame:
    return events.explode("attributes").unnest("attributes").filter(col("key") == key)


def _events(spans: pl.DataFrame, logs: pl.DataFrame) -> pl.DataFrame:
    """Span events, and log records as events of their spans."""
    own = spans.select("span", "events").explode("events").drop_nulls().unnest("events")
    named_inside = col("attributes").list.eval(pl.element().filter(pl.element().struct["key"] == "event.name"))
    logged = (
        logs.join(spans.select("trace_id", "span_id", "span"), on=["trace_id", "span_id"])
        .sort("time_ns", "observed_ns", "position", "record_id")
        .with_columns(name=pl.coalesce(col("event_name").replace("", None), named_inside.list.first().struct["value"]))
    )
    columns = ["span", "name", "body", "attributes"]
    return pl.concat(
        [own.with_columns(body=pl.lit(None, pl.String)).select(columns), logged.select(columns)]
    ).with_row_index("event")


def _sources(fact: Fact, mapped: Mapping[str, Sequence[str]]) -> list[pl.Expr]:
    known = (source for dialect in DIALECTS for source in dialect.facts.get(fact, ()))
    return [col(source) if isinstance(source, str) else source for source in (*mapped.get(fact, ()), *known)]


def _facts(spans: pl.DataFrame, recorded: Recorded, mapped: Mapping[str, Sequence[str]]) -> pl.DataFrame:
    gathered = [found for dialect in DIALECTS if dialect.gather and (found := dialect.gather(recorded)) is not None]
    sources = {fact: _sources(fact, mapped) for fact in get_args(Fact)}
    wanted = {name for options in sources.values() for source in options for name in source.meta.root_names()}
    pairs = pl.concat([recorded.attributes.drop("type"), *gathered]).filter(col("key").is_in(wanted))
    nothing = pl.repeat(None, len(spans), dtype=pl.String, eager=True)
    present = {
        str(key): spread(rows["value"], rows["span"], len(spans))
        for (key,), rows in pairs.partition_by("key", as_dict=True, include_key=False).items()
    }
    given = {
        "$name": spans["name"],
        "$scope": spans["scope_name"],
        "$dropped": spans["dropped_attributes"].cast(pl.String),
    }
    wide = pl.DataFrame({**dict.fromkeys(wanted, nothing), **present, **given})

    def applies(source: pl.Expr) -> bool:
        attributes = set(source.meta.root_names()) - given.keys()
        return not attributes or not attributes.isdisjoint(present)

    def first(fact: str) -> pl.Expr:
        options = [source for source in sources[fact] if applies(source)]
        if fact in _NAMES:
            options = [source.replace(marks.BLANKS, None) for source in options]
        return first_text(*options or [pl.lit(nothing)]).alias(fact)

    # As a lazy query, what several sources share is worked out once.
    return wide.lazy().select(map(first, sources)).collect(engine="in-memory")


def _count(text: pl.Expr) -> pl.Expr:
    number = text.str.strip_chars().cast(pl.Float64, strict=False)
    return pl.when(number.is_between(0, 1e12) & (number == number.floor())).then(number).cast(pl.Int64)


def _input_tokens() -> pl.Expr:
    """Input tokens with the cached ones. Anthropic counts those apart, and some stacks pass its count on."""
    count, cached = col("input_tokens"), pl.sum_horizontal("cached_tokens", "cache_write_tokens")
    is_apart = (cached > count) | (col("total_tokens") == count + cached + col("output_tokens"))
    return pl.coalesce(col("uncached_tokens") + cached, pl.when(is_apart).then(count + cached).otherwise(count))


def _output_tokens() -> pl.Expr:
    """Output tokens with those spent on reasoning, which Gemini and Grok count apart."""
    both = col("output_tokens") + col("reasoning_tokens")
    return pl.when(col("total_tokens") == col("input_tokens") + both).then(both).otherwise("output_tokens")


def _without_placeholders() -> list[pl.Expr]:
    """No prompt has 0 tokens: some libraries write zeros where a stream told them no usage."""
    is_counted = col("input_tokens").ne_missing(0)
    counts = col("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
    return [pl.when(is_counted | (counts > 0)).then(counts).name.keep()]


def _implied_kind(declared: pl.Series) -> pl.Expr:
    """The kind of a span that declares none, from what it carries."""
    has_usage = col("input_tokens").is_not_null() | col("output_tokens").is_not_null()
    return pl.when(pl.lit(declared).is_null()).then(
        pl.when(col("name").is_not_null() & pl.coalesce("arguments", "result", "call_id").is_not_null())
        .then(pl.lit("tool"))
        .when(col("model").is_not_null() & (has_usage | col("prompt").is_not_null()))
        .then(pl.lit("model"))
        .when(pl.coalesce("input", "output", "prompt", "reply").is_not_null() | has_usage)
        .then(pl.lit("step"))
    )


def _own_attributes(spans: pl.DataFrame, recorded: Recorded) -> pl.DataFrame:
    """For each trace, the short attributes of its root and its steps as JSON. The outermost span's value counts."""
    carriers = spans.filter(col("kind").is_not_null() | (col("depth") == 0)).select("span", "trace", "depth")
    return (
        recorded.matching(_CONVENTIONS, invert=True)
        .filter(col("value").str.len_bytes() <= 256)
        .join(carriers, on="span")
        .sort("depth", "span", maintain_order=True)
        .unique(["trace", "key"], keep="first")
        .sort("key")
        .with_columns(
            member=pl.concat_str(jsons.quoted(col("key")), pl.lit(":"), jsons.typed(col("type"), col("value")))
        )
        .group_by("trace")
        .agg(attributes=jsons.joined(col("member"), "{}"))
    )
