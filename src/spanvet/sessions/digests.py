"""Short names for what an agent is set up with, so that drift can tell when that changed without reading any text."""

from __future__ import annotations

import hashlib

import polars as pl

from spanvet.sessions.dialects.base import Recorded

col = pl.col
_OFFERED = r"^(gen_ai\.tool\.definitions|ai\.prompt\.tools|mlflow\.chat\.tools)$|^llm\.(tools|request\.functions)\.\d"
# What a template fills in for each request: dates, times and UUIDs.
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_FILLED_IN = (
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9]{1,4}[-/][0-9]{1,2}[-/][0-9]{1,4}"
    rf"|[0-9]{{1,2}}(?::[0-9]{{2}}){{1,2}}(?:\.[0-9]+)?(?: ?[AP]M)?|{_MONTH} [0-9]{{1,2}}|[0-9]{{1,2}} {_MONTH}"
    r"|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
)


def of(texts: pl.Series) -> pl.Series:
    """Eight hex digits for each text, the same for texts that differ only in what is filled in."""
    distinct = texts.drop_nulls().unique()
    plain = distinct.str.replace_all(_FILLED_IN, "").cast(pl.Binary)
    digests = [hashlib.sha256(text).hexdigest()[:8] for text in plain]
    return texts.replace_strict(distinct, pl.Series(digests, dtype=pl.String), default=None, return_dtype=pl.String)


def tool_sets(spans: pl.DataFrame, recorded: Recorded) -> pl.DataFrame:
    """For each trace whose models were offered tools, the digest of their definitions."""
    offered = (
        recorded.matching(_OFFERED)
        .join(spans.select("span", "trace"), on="span")
        .group_by("trace")
        .agg(col("value").unique().sort().str.join("\n"))
    )
    return offered.select("trace", tool_set=of(offered["value"]))
