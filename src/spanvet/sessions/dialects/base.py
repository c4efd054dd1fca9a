"""What a dialect is: a table from the facts that spanvet needs to the attributes that hold them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

Fact = Literal[
    # agent, model, embedding, tool, retrieval or step. A span that only looks like one is "none", and one that is
    # a step only in a trace that has others is "incidental".
    "kind",
    "session",
    "name",  # of a tool or a step
    "agent",
    "model",
    "provider",
    "input_tokens",  # with the cached ones
    "uncached_tokens",  # in place of input_tokens, where a stack counts the cached ones apart
    "output_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "reasoning_tokens",  # they are added to output_tokens if total_tokens shows that it leaves them out
    "total_tokens",
    "finish_reason",
    "response_id",
    "instructions",  # a text, or a JSON list of parts
    "prompt",  # JSON messages, in any shape that `messages.read` knows
    "reply",
    "input",  # any value: messages, arguments or plain text
    "output",
    "arguments",  # of a tool
    "result",
    "call_id",
    "failed",  # "true" where the span's status does not say so; "unknown" for a tool whose status means nothing
    "truncated",
    "aside",  # "true" on a span, such as a guardrail, whose model calls are no part of the conversation
    "ended",  # "true" on a span after which its session is over
]
Source = str | pl.Expr

# Columns that any dialect's expressions may use, beside the attributes.
SPAN_NAME, SCOPE = pl.col("$name"), pl.col("$scope")


@dataclass(frozen=True)
class Recorded:
    """Long tables of what a chunk of spans carries. `span` is a row number."""

    attributes: pl.DataFrame  # span, key, type, value
    keys: list[str]  # the distinct keys among the attributes
    events: pl.DataFrame  # span, event (its order), name, body, and attributes as a list; log records are among them

    def matching(self, pattern: str, *, invert: bool = False) -> pl.DataFrame:
        """The attributes whose keys match a regular expression."""
        keys = pl.Series(self.keys, dtype=pl.String)
        keys = keys.filter(keys.str.contains(pattern) != invert)
        return self.attributes.filter(pl.col("key").is_in(keys.implode())) if len(keys) else self.attributes.clear()


@dataclass(frozen=True)
class Dialect:
    """Each fact's sources, best first: attribute names, or string expressions over attributes as columns.

    `gather` computes further attributes (span, key, value), for content that is spread over many attributes or events.
    """

    facts: Mapping[Fact, Sequence[Source]]
    gather: Callable[[Recorded], pl.DataFrame | None] | None = field(default=None)


def usage(*names: str) -> list[str]:
    return [f"gen_ai.usage.{name}" for name in names]


def is_aside(attribute: str) -> pl.Expr:
    """From an attribute that gives a span's type."""
    return pl.when(pl.col(attribute).str.to_lowercase().is_in(["guardrail", "evaluator"])).then(pl.lit("true"))


def kinds(attribute: Source, names: Mapping[str, str], *, others: str | None = "step") -> pl.Expr:
    """Translates an attribute's values, in any letter case, to kinds."""
    value = (pl.col(attribute) if isinstance(attribute, str) else attribute).str.to_lowercase()
    return pl.when(value.is_not_null()).then(value.replace_strict(names, default=others, return_dtype=pl.String))
