"""Finds what an agent had been given before each of its replies, and whether the spans show all of it."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from spanvet.checks.base import FAIL, PASS, UNKNOWN, verdicts
from spanvet.checks.facts.mentions import unescaped
from spanvet.checks.scope import Scope

col = pl.col
# On a reply joined with a source of its session.
WAS_GIVEN = (col("row") < col("until")) & (col("owner") == col("reply")).fill_null(True)
_IS_RESULT = col("kind").is_in(["tool", "retrieval"])
_IS_MODEL = col("kind") == "model"


def with_earlier_replies(scope: Scope) -> Scope:
    """Adds the turns or model calls that a filter left out, since a reply may build on an earlier one's sums."""
    if scope.level == "session":
        return scope
    others = Scope.of(scope.items, scope.level, kind="model").subjects.join(
        scope.subjects, on="session_key", how="semi"
    )
    others = others.join(scope.subjects, on="subject", how="anti")
    return replace(scope, subjects=pl.concat([scope.subjects, others]).sort("subject")) if len(others) else scope


def replies_of(scope: Scope) -> pl.DataFrame:
    """The replies, numbered by `reply`, with their `text`. The items with a `row` below `until` came before one.

    A turn that is known to have ended on a tool call has no reply, and is left out.
    """
    replies = scope.replies.with_row_index("reply").with_columns(is_cut=scope.is_cut(col("output")))
    if scope.level == "step":
        ends = scope.within(scope.items.select("row", "trace_key", "step")).group_by("subject").agg(col("row").max())
        replies = replies.join(ends.select("subject", until=col("row") + 1), on="subject", maintain_order="left")
    else:
        ends = scope.items.select("trace_key", end=col("row") + 1, asker="requested_by")
        ends = ends.filter(col("trace_key").is_last_distinct())
        said = scope.items.lazy().filter(_IS_MODEL).select("trace_key", "output", "row", said_in="span_id").collect()
        said = said.drop_nulls("output").unique(["trace_key", "output"], keep="last").rename({"row": "said_at"})
        replies = (
            replies.join(ends, on="trace_key", maintain_order="left")
            .join(said, on=["trace_key", "output"], how="left", maintain_order="left")
            .with_columns(until=pl.coalesce(col("said_at") + 1, "end"), span_id=pl.coalesce("said_in", "span_id"))
            .filter(~(col("output").is_null() & col("complete") & col("asker").is_not_null() & ~col("failed")))
        )
    kept = ["reply", "subject", "session_key", "row", "until", "turn", "span_id", "is_cut"]
    if replies["is_cut"].any():  # "€3…" may have been €39.90
        whole_words = col("output").str.replace_all(r"\S*…\S*", "…")
        replies = replies.with_columns(output=pl.when("is_cut").then(whole_words).otherwise("output"))
    return replies.select(*kept, text=unescaped(replies["output"]))


def sources_of(scope: Scope, replies: pl.DataFrame) -> pl.DataFrame:
    """The texts given in the sessions of `replies`, in order. One with an `owner` was given to that reply alone."""
    items = scope.items.lazy().filter(col("session_key").is_in(replies["session_key"].implode()))
    is_given = (col("item") == "text") & col("role").ne_missing("assistant")
    given = items.filter(_IS_RESULT | is_given).select(
        "session_key",
        "trace_key",
        "row",
        "role",
        "spoken",
        text=pl.when(_IS_RESULT).then(pl.coalesce("output", "error")).otherwise(pl.coalesce("input", "output")),
    )
    # Prompts are stored at the start of their turn. One for a later call, such as a critic's, may quote the reply.
    asked = items.filter(_IS_MODEL).select("trace_key", prompt="input", asked_at="row")
    found = given.collect(engine="in-memory").drop_nulls("text")
    if (prompts := found.lazy().filter(col("role") == "user", ~col("spoken")).collect()).height:
        places = prompts.join(asked.collect(), left_on=["trace_key", "text"], right_on=["trace_key", "prompt"])
        found = found.join(places.group_by("row").agg(col("asked_at").min()), on="row", how="left")
        found = found.with_columns(row=pl.coalesce("asked_at", "row"))
    found = found.select("session_key", "row", "role", "text", owner=pl.lit(None, pl.UInt32))
    if scope.level == "step":
        own = replies.join(scope.items.select("row", "input").drop_nulls(), on="row").select(
            "session_key", "row", role=pl.lit("user"), text="input", owner="reply"
        )
        # A tool's result is no source for itself: it is there from the next row on.
        results = scope.items.filter(_IS_RESULT)["row"].implode()
        found = pl.concat([found.with_columns(col("row") + col("row").is_in(results)), own])
    return found.with_columns(raw="text", text=unescaped(found["text"])).sort("row")


def gaps(scope: Scope, replies: pl.DataFrame) -> pl.DataFrame:
    """For each of `replies` before which the spans may not show all that was given, the `gap` in words."""
    items = scope.items.join(replies, on="session_key", how="semi")
    is_session = col("item") == "session"
    gap = (
        pl.when(is_session & ~col("complete"))
        .then(pl.lit("spans are missing"))
        .when((col("item") == "trace") & ~col("tools_known"))
        .then(pl.lit("some tool calls were not recorded"))
        .when(_IS_RESULT & col("output").is_null() & ~col("failed").fill_null(False))
        .then(pl.format("the result of {} was not recorded", col("name").fill_null("a tool")))
        .when(col("truncated"))
        .then(pl.format("the record of {} was cut short", col("name").fill_null("a step")))
        .when((col("item") == "trace") & col("input").is_null() & (scope.level != "step"))
        .then(pl.lit("the user's words were not recorded"))
        .when(_IS_MODEL & ~(_IS_MODEL & col("input").is_not_null()).any().over("trace_key"))
        .then(pl.lit("the model's prompt was not recorded"))
    )
    first = (
        items.select("session_key", at="row", gap=gap).drop_nulls("gap").sort("at").unique("session_key", keep="first")
    )
    return replies.join(first, on="session_key").filter(col("at") < col("until")).select("reply", "gap")


def in_turn(scope: Scope) -> pl.Expr:
    """On replies: the words that say which of a session's is meant."""
    return pl.format(" in turn {}", "turn").fill_null("") if scope.level == "session" else pl.lit("")


def unrecorded(scope: Scope, replies: pl.DataFrame) -> pl.DataFrame:
    """The findings, for `concluded`, on replies that can't be read whole."""
    fault = pl.when("is_cut").then(pl.lit("cut short")).otherwise(pl.lit("not recorded"))
    reason = pl.format("the reply{} was {}", in_turn(scope), fault)
    unread = replies.filter(col("text").is_null() | col("is_cut"))
    return unread.select("subject", "span_id", is_sure=False, reason=reason)


def concluded(scope: Scope, findings: pl.DataFrame, passes: pl.DataFrame, otherwise: str) -> pl.DataFrame:
    """The verdicts, from `findings` (subject, is_sure, reason, span_id), and for the rest the reason in `passes`."""
    deciding = findings.filter(col("is_sure") == col("is_sure").max().over("subject"))
    reasons = col("reason").unique(maintain_order=True)
    more = pl.when(reasons.len() > 3).then(pl.format("; and {} more", reasons.len() - 3)).otherwise(pl.lit(""))
    found = deciding.group_by("subject").agg(
        col("is_sure").first(),
        finding=reasons.head(3).str.join("; ") + more,
        evidence=col("span_id").drop_nulls().unique(maintain_order=True),
    )
    judged = scope.subjects.select("subject", "complete").join(found, on="subject", how="left")
    judged = judged.join(passes, on="subject", how="left")
    missing = pl.when(~col("complete")).then(pl.lit("spans are missing, and could change the verdict"))
    doubt = pl.coalesce("finding", missing)
    status = pl.when(col("is_sure")).then(FAIL).when(doubt.is_not_null()).then(UNKNOWN).otherwise(PASS)
    return verdicts(judged, status, pl.coalesce(doubt, "reason", pl.lit(otherwise)), evidence=col("evidence"))
