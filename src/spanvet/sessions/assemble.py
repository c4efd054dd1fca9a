"""Joins traces into sessions: numbers turns, calls and messages, drops repeated history, and adds up totals."""

from __future__ import annotations

import hashlib

import numpy as np
import polars as pl

from spanvet import sampling
from spanvet.sessions import digests, jsons
from spanvet.sessions.columns import first_text, running_count
from spanvet.sessions.totals import TOTALS, totals
from spanvet.sessions.upstream import IS_CUT

col = pl.col
_IS_TRACE, _IS_TEXT = col("item") == "trace", col("item") == "text"
_IS_TOOL, _IS_MODEL = col("kind").eq_missing("tool"), col("kind").eq_missing("model")
_HAS_RUN_UNASKED = _IS_TOOL & col("has_span") & col("requested_by").is_null()
_CALL = ["session_key", "call_id"]


def _stable_keys(texts: pl.Series) -> pl.Series:
    """A 64-bit hash that, unlike Polars' own, never changes with a library's version."""
    digests = (hashlib.sha256(text).digest()[:8] for text in texts.cast(pl.Binary))
    return pl.Series([int.from_bytes(digest, signed=True) for digest in digests], dtype=pl.Int64)


def with_session_keys(items: pl.DataFrame) -> pl.DataFrame:
    names = items.filter(_IS_TRACE).select("service", "session_id").unique()
    spelled = names.select(pl.format("{}:{}{}", col("service").str.len_bytes(), "service", "session_id")).to_series()
    keys = names.with_columns(session_key=_stable_keys(spelled))
    return items.drop("session_key").join(keys, on=["service", "session_id"], how="left", maintain_order="left")


def sessions(items: pl.DataFrame, echoes: pl.Series, revision: int) -> pl.DataFrame:
    """Takes all items of some sessions, each trace's in order, and returns them with a session item before each.

    `echoes` are the keys of traces that only repeat a model call of another trace.
    """
    columns = items.columns
    items = _in_turns(items.filter(col("item") != "session"), echoes)
    items = _in_order_without_history(_with_late_results(items))
    is_message = (
        col("spoken")
        & ~col("hidden")
        & pl.when(col("role").is_in(["system", "user"]))
        .then(col("input").is_not_null())
        .otherwise(col("output").is_not_null())
    )

    def numbered(where: pl.Expr) -> pl.Expr:
        return pl.when(where).then(running_count(where, "session_key"))

    items = items.with_columns(position=numbered(_IS_TOOL & ~col("hidden")), message=numbered(is_message))
    items = items.with_columns(
        prompt=digests.of(items.select(pl.when(col("spoken") & (col("role") == "system")).then("input")).to_series()),
        reply_chars=pl.when(_IS_TRACE).then("output").str.len_chars().cast(pl.Int64),
    )
    calls = items.filter(_IS_MODEL & ~col("hidden"))
    items = items.join(totals(calls, "trace_key"), on="trace_key", how="left", suffix="_sum", maintain_order="left")
    items = items.with_columns(pl.when(_IS_TRACE).then(f"{name}_sum").otherwise(name).alias(name) for name in TOTALS)
    whole = (
        items.filter(_IS_TRACE & ~col("hidden"))
        .group_by("session_key")
        .agg(
            col("service", "session_id", "run_id", "service_version", "resource", "rank").first(),
            jsons.joined(col("attributes").unique(maintain_order=True)).alias("attributes"),
            col("weight", "sampled_by").sort_by("weight").first(),
            col("start_ns").min(),
            col("end_ns").max(),
            col("complete", "tools_known").all(),
            turns=col("turn").max(),
            is_cut=IS_CUT.any(),
        )
        .join(_arrivals(items.filter(_IS_TRACE)), on="session_key")
        .join(totals(calls, "session_key"), on="session_key", how="left")
        .join(_fingerprints(items), on="session_key")
        .with_columns(
            pl.when(~col("is_cut")).then(col("turns", "weight", *TOTALS)).name.keep(),
            complete=col("complete") & ~col("is_cut"),
            sampled_by=pl.when("is_cut").then(pl.lit("trace")).otherwise("sampled_by"),
            attributes=jsons.merged(col("attributes")),
            item=pl.lit("session"),
            hidden=False,
            revision=pl.lit(revision, pl.Int64),
        )
    )
    whole = whole.with_columns(pl.Series("draw", map(sampling.draw, whole["session_id"]), pl.Float64))
    return pl.concat([whole, items], how="diagonal").sort("rank", maintain_order=True).select(columns)


def _arrivals(traces: pl.DataFrame) -> pl.DataFrame:
    """Each session's last batch, and whether it is over: told so, or a single trace. A later turn resumes it."""
    is_last = col("ended") | (col("session_id") == col("trace_id"))
    marked = traces.select("session_key", "batch", "start_ns", "complete", over_ns=pl.when(is_last).then("end_ns"))
    is_over = (col("over_ns").max() >= col("start_ns").max()).fill_null(False) & col("complete").all()
    return marked.group_by("session_key").agg(col("batch").max(), ended=is_over)


def _in_turns(items: pl.DataFrame, echoes: pl.Series) -> pl.DataFrame:
    """Orders the traces (`rank`), and numbers those that are turns. A trace with no step is one only among its like."""
    is_question = _IS_TEXT & col("spoken") & (col("role") == "user")
    traces = items.filter(_IS_TRACE).select(
        "session_key", "trace_key", "trace_id", "start_ns", "shape", "failed", "input", "output"
    )
    traces = traces.sort(col("start_ns").min().over("session_key"), "session_key", "start_ns", "trace_id")
    is_bare, is_end = col("shape") == "bare", col("shape") == "end"
    traces = traces.with_columns(
        hidden=col("trace_key").is_in(echoes.implode())
        | is_end
        | (is_bare & ~(is_bare | is_end).all().over("session_key")),
        asks=col("trace_key").is_in(items.filter(is_question)["trace_key"].implode()),
        rank=pl.int_range(pl.len()),
    )

    # An agent with no span of its own sends each call as a trace. Those that work on one question are one turn.
    def previous(value: pl.Expr) -> pl.Expr:
        return pl.when(col("session_key") == col("session_key").shift()).then(value.shift())

    is_call = col("shape").is_in(["call", "tool"])
    is_open = is_call & col("output").is_null() & col("input").forward_fill().over("session_key").is_not_null()
    is_retry = previous(col("failed")) & (col("input") == previous(col("input")))
    turns = traces.filter(~col("hidden")).with_columns(
        goes_on=(is_call & previous(is_open) & (~col("asks") | is_retry)).fill_null(False)
    )
    turns = turns.select(
        "trace_key",
        "goes_on",
        turn=running_count(~col("goes_on"), "session_key"),
        continued=col("goes_on").shift(-1, fill_value=False),
    )
    # Sampling by trace cuts such a turn apart too, unless one call holds both its question and its answer.
    is_piece = is_call & ~(col("asks") & col("output").is_not_null())
    places = traces.select("trace_key", "hidden", "rank", is_piece=is_piece).join(turns, on="trace_key", how="left")
    is_lost = _IS_TRACE & IS_CUT & col("is_piece")
    return (
        items.drop("hidden", "turn", "continued")
        .join(places, on="trace_key", how="left", maintain_order="left")
        .with_columns(
            hidden=col("hidden") | (is_question & col("goes_on")).fill_null(False),
            complete=col("complete") & ~is_lost,
            weight=pl.when(~is_lost).then("weight"),
        )
        .drop("goes_on", "is_piece")
    )


def settled_too_soon(stored: pl.DataFrame, fresh: pl.DataFrame) -> pl.Series:
    """The keys of stored traces with a call that got its result from a prompt, and whose own span has only now come."""
    asked = stored.select("trace_key", *_CALL, is_settled=_IS_TOOL & ~col("has_span") & col("output").is_not_null())
    ran = fresh.select(*_CALL, has_run=_HAS_RUN_UNASKED).filter("has_run")
    return asked.filter("is_settled").join(ran, on=_CALL)["trace_key"].unique()


def _with_late_results(items: pl.DataFrame) -> pl.DataFrame:
    """Settles the calls that a model asked for at the end of a trace, by what later traces show.

    One that later got a span, as after a person's approval, is counted there. Another gets its result from the
    next prompt.
    """
    items = items.with_row_index("row")
    pending = items.filter(_IS_TOOL & ~col("has_span") & col("output").is_null()).select("row", *_CALL, col("rank") + 1)
    if pending.is_empty():
        return items.drop("row")
    later = items.filter(_HAS_RUN_UNASKED | (_IS_TEXT & (col("role") == "tool"))).select(
        "row", *_CALL, "rank", "has_span", "output", "failed"
    )
    pending = pending.sort("rank", "row")
    later = later.sort("rank", col("has_span").is_null(), "row").unique(
        ["rank", *_CALL], keep="first", maintain_order=True
    )
    found = pending.join_asof(
        later.drop("row"), on="rank", by=_CALL, strategy="forward", check_sortedness=False
    ).select(
        "row",
        moved="has_span",
        late=pl.when(col("has_span").is_null()).then("output"),
        late_failed=pl.when(col("has_span").is_null()).then("failed"),
    )
    return (
        items.join(found, on="row", how="left", maintain_order="left")
        .with_columns(
            hidden=col("hidden") | col("moved").fill_null(False),
            output=first_text("output", "late"),
            failed=pl.coalesce("failed", "late_failed"),
        )
        .drop("row", "moved", "late", "late_failed")
    )


def _in_order_without_history(items: pl.DataFrame) -> pl.DataFrame:
    """Drops the texts that the session already has: instructions given again, and the history in each prompt."""
    said = first_text(pl.when(_IS_TEXT).then("input"), pl.when(~_IS_TRACE).then("output"))
    is_given = _IS_TEXT & (~col("spoken") | (col("role") == "system"))
    # Within a trace the transcript comes first, so that it is the copy in a prompt that goes.
    order = col("rank") * 4 + is_given * 2 + ~col("spoken").fill_null(True)
    text = pl.struct("session_key", said.hash(), col("role").eq_missing("system")).hash()
    texts = items.select("rank", "hidden", order=order, text=text, is_given=is_given).with_row_index("row")
    shown = texts.filter(~col("hidden")).sort("order", maintain_order=True)
    repeated = shown.filter(col("is_given") & ~col("text").is_first_distinct())["row"]
    return items[texts.filter(~col("row").is_in(repeated.implode())).sort("rank", maintain_order=True)["row"]]


def _fingerprints(items: pl.DataFrame) -> pl.DataFrame:
    """A hash of all that a check can read of each session. A score is current while its session has the same."""
    facts = [
        *("service", "session_id", "trace_id", "span_id", "start_ns", "end_ns", "kind", "name", "agent", "model"),
        *("failed", "complete", "tools_known", "truncated", "requested_by", "attributes", *TOTALS, "input", "output"),
    ]
    known = pl.Series(items.select(col(facts).is_not_null()).to_numpy() @ 2 ** np.arange(len(facts)))  # a bit for each
    lines = (
        items.select("session_key", "hidden", line=pl.concat_str(known, *facts, separator="\x1f", ignore_nulls=True))
        .filter(~col("hidden"))
        .group_by("session_key")
        .agg("line")
    )
    return lines.select("session_key", fingerprint=_stable_keys(lines["line"].list.join("\n")))
