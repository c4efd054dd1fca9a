"""What a session's turns and steps add up to. Drift and the pages both read it here, so that their numbers agree."""

from __future__ import annotations

import polars as pl

col = pl.col
# The fields of which a session may have several values, each with its column.
SEVERAL = {"tool": "tools", "model": "models", "prompt": "prompts", "tool set": "tool_sets", "agent": "agents"}


def with_facts(sessions: pl.LazyFrame, items: pl.LazyFrame) -> pl.LazyFrame:
    """Adds to session items the lists `SEVERAL`, counts of tool calls, and `latency_ms` and `reply_chars` per turn.

    A session that sampling by trace has cut gets the `weight` of its turns.
    """
    is_trace, is_tool = col("item") == "trace", col("kind") == "tool"
    is_whole = is_trace & col("complete")
    is_timed = is_whole & (col("end_ns") >= col("start_ns"))
    values = items.filter(~col("hidden"), col("item") != "session").select(
        "session_key",
        tools=pl.when(is_tool).then("name").cast(pl.Categorical),
        **{f"{name}s": col(name).cast(pl.Categorical) for name in ("model", "prompt", "tool_set", "agent")},
        tool_calls=is_tool,
        tool_errors=is_tool & col("failed"),
        unsure_calls=is_tool & col("failed").is_null(),
        waited_ns=pl.when(is_timed).then(col("end_ns") - col("start_ns")),
        timed_turns=is_timed & ~col("continued"),
        reply_chars=pl.when(is_whole).then("reply_chars"),
        turn_weight=pl.when(is_trace).then("weight"),
    )
    sums = values.group_by("session_key").agg(
        col(*SEVERAL.values()).drop_nulls().unique(),
        col("tool_calls", "tool_errors", "unsure_calls", "waited_ns", "timed_turns").sum(),
        col("reply_chars", "turn_weight").mean(),
    )
    return (
        sessions.drop("reply_chars")
        .join(sums, on="session_key", how="left")
        .with_columns(
            latency_ms=pl.when(col("timed_turns") > 0).then(col("waited_ns") / col("timed_turns") / 1e6),
            weight=pl.coalesce("weight", "turn_weight", 1.0),
        )
    )
