"""Makes each model call and each tool call count once, however many spans report it."""

from __future__ import annotations

import numpy as np
import polars as pl

from spanvet.sessions import messages, tree
from spanvet.sessions.cost import DATE
from spanvet.sessions.tree import NONE, Nodes

col = pl.col
TOKENS = ["input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens"]
_CONTENT = [
    "instructions",
    "prompt",
    "reply",
    "arguments",
    "result",
    "call_id",
    "model",
    "provider",
    "finish_reason",
    "agent",
]
_CALLS = ["model", "embedding", "tool"]


def merge(spans: pl.DataFrame) -> pl.DataFrame:
    """Keeps the innermost report of each call, filled in from the others, which lose their kind.

    A model span around several calls (a retry loop, or a roll-up) becomes a plain step, and its last good call gets
    what it alone recorded.
    """
    wrappers = _wrappers(spans)
    if (wrappers == NONE).all():
        return spans
    inner = spans.select("span", "failed", wrapper=wrappers).filter(col("wrapper") != NONE)
    if not (fallbacks := _fallbacks(spans, inner)).is_empty():
        is_replaced = col("wrapper").is_in(fallbacks.implode())
        is_attempt = col("span").is_in(inner.filter(is_replaced)["span"].implode())
        spans = spans.with_columns(aside=pl.when(is_attempt).then(pl.lit("true")).otherwise("aside"))
        inner = inner.filter(~is_replaced)
    heirs = inner.group_by("wrapper").agg(
        heir=col("span").sort_by(~col("failed"), "span").last(), calls=pl.len(), good=(~col("failed")).sum()
    )

    def innermost(links: pl.DataFrame) -> tuple[Nodes, Nodes]:
        below = np.full(len(spans), NONE)
        below[links["wrapper"].to_numpy()] = links["heir"].to_numpy()
        return tree.tops(below)

    def fill(spans: pl.DataFrame, links: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
        owner, distance = innermost(links)
        reports = spans.select(*columns, span=owner, distance=distance).filter(col("distance") > 0).sort("distance")
        outer = reports.group_by("span").agg(col(columns).drop_nulls().first())
        spans = spans.join(outer, on="span", how="left", suffix="_outer", maintain_order="left")
        return spans.with_columns(pl.coalesce(name, f"{name}_outer") for name in columns).drop(
            f"{n}_outer" for n in columns
        )

    spans = fill(fill(spans, heirs, _CONTENT), heirs.filter(col("good") <= 1), TOKENS)
    # A framework may catch the error of a tool that it wraps, or raise one after it; either way the call failed.
    failed_tools = innermost(heirs)[0][
        spans.select(col("failed").eq_missing(True) & col("kind").eq_missing("tool")).to_series().to_numpy()
    ]
    calls = spans.select(wrapper="span").join(heirs, on="wrapper", how="left", maintain_order="left")["calls"]
    return spans.with_columns(
        kind=pl.when(calls.is_null()).then("kind").when(calls > 1).then(pl.lit("step")),
        is_wrapper=calls.is_not_null(),
        failed=col("failed") | col("span").is_in(pl.Series(failed_tools).implode()),
    )


def _fallbacks(spans: pl.DataFrame, inner: pl.DataFrame) -> pl.Series:
    """Model spans that got an answer though the calls inside them got none. It came from a client with no span."""
    if not inner["failed"].any():
        return inner["wrapper"].clear()
    is_lost = col("failed") & col("input_tokens").is_null() & col("response_id").is_null() & (col("kind") != "tool")
    if not (begun := spans[inner["span"]].filter(is_lost, col("reply").is_not_null())).is_empty():
        is_lost &= ~col("span").is_in(_said(begun)["span"].implode())
    lost = (
        inner.with_columns(spans.select(is_lost=is_lost)[inner["span"]]).group_by("wrapper").agg(col("is_lost").all())
    )
    outer = spans[lost.filter("is_lost")["wrapper"]].filter(~col("failed"))
    if outer.is_empty():
        return outer["span"]
    return outer.filter(col("input_tokens").is_not_null() | col("span").is_in(_said(outer)["span"].implode()))["span"]


def _wrappers(spans: pl.DataFrame) -> Nodes:
    """For each call's span, the span that reports the same call from further out."""
    kind = col("kind")
    is_boundary = spans.select(kind.is_in([*_CALLS, "agent"]).fill_null(False)).to_series().to_numpy()
    spans = spans.with_columns(
        above=pl.Series(tree.nearest(spans["parent"].to_numpy(), is_boundary)).replace(NONE, None)
    )

    def outer(name: str) -> pl.Expr:
        return col(name).gather(col("above"))

    is_same_tool = (col("name") == outer("name")) & pl.any_horizontal(
        *(col(name) != outer(name) for name in ("scope", "service")),
        *(col(name) == outer(name) for name in ("call_id", "arguments")),
    )
    is_nested = kind.is_in(_CALLS) & (kind == outer("kind")) & ((kind != "tool") | is_same_tool)
    wrappers = spans.select(pl.when(is_nested).then("above").otherwise(NONE)).to_series().to_numpy().copy()

    # Two instrumentations that do not share a context report a call side by side.
    calls = spans.filter(kind.is_in(_CALLS) & pl.Series(wrappers == NONE))
    calls = calls.filter(col("scope").n_unique().over("trace", "kind") > 1).with_columns(id=col("span"))
    if not calls.is_empty():
        is_tool = kind == "tool"
        pairs = pl.concat(
            [
                twins(calls.filter(~is_tool), ["trace", "kind", "input_tokens", "output_tokens"]),
                twins(calls.filter(~is_tool), ["trace", "kind", "response_id"]),
                _uncounted_twins(calls.filter(~is_tool)),
                twins(calls.filter(is_tool), ["trace", "name"]),
            ]
        )
        pairs = one_to_one(pairs.filter(_is_longer()))
        wrappers[pairs["id"].to_numpy()] = pairs["id_twin"].to_numpy()
    return wrappers


def _is_longer() -> pl.Expr:
    own, other = col("end_ns") - col("start_ns"), col("end_ns_twin") - col("start_ns_twin")
    return (other > own) | ((other == own) & (col("id_twin") < col("id")))


def _uncounted_twins(calls: pl.DataFrame) -> pl.DataFrame:
    """Twins of which one lacks token counts. They share the model or the outcome, and differ in neither."""
    pairs = twins(calls.filter(col("input_tokens").is_null().any().over("trace")), ["trace", "kind"])
    if pairs.is_empty():
        return pairs
    calls = calls.filter(col("id").is_in(pairs["id"].implode()))
    model = col("model").str.to_lowercase().str.replace(r"^.*/", "").str.replace(DATE, "")
    own = calls.select("id", "input_tokens", "failed", model)
    own = own.join(_said(calls), left_on="id", right_on="span", how="left")
    same_model = col("model") == col("model_twin")
    same_reply = col("said").list.set_intersection("said_twin").list.len() > 0
    same_outcome = pl.when(col("failed") & col("failed_twin")).then(True).otherwise(same_reply)
    return (
        pairs.join(own, on="id")
        .join(own, left_on="id_twin", right_on="id", suffix="_twin")
        .filter(col("input_tokens").is_null() | col("input_tokens_twin").is_null())
        .filter(same_model | same_outcome, (same_model & same_outcome).fill_null(True))
        .select(pairs.columns)
    )


def _said(calls: pl.DataFrame) -> pl.DataFrame:
    """For each `span` whose reply holds any: its words without spaces, and the names of the tools that it asks for."""
    parts = messages.read(calls["reply"], "output").filter(col("role") == "assistant")
    words = parts.filter(col("type") == "text").group_by("doc").agg(said=col("text").str.join(""))
    names = parts.filter(col("type") == "call").select("doc", said="name")
    said = pl.concat([words, names]).with_columns(col("said").str.replace_all(r"\s", "")).filter(col("said") != "")
    return said.with_columns(calls["span"].gather(said["doc"])).group_by("span").agg("said")


def twins(calls: pl.DataFrame, same: list[str]) -> pl.DataFrame:
    """Pairs of calls, each way round, that agree on `same`, ran at the same time and come from different libraries."""
    own = calls.select("id", "scope", "start_ns", "end_ns", "model", "input_tokens")
    pairs = _simultaneous(calls, same)
    pairs = pl.concat([pairs, pairs.select(id="id_twin", id_twin="id")]).unique()
    pairs = pairs.join(own, on="id").join(own, left_on="id_twin", right_on="id", suffix="_twin")
    overlap = pl.min_horizontal("end_ns", "end_ns_twin") - pl.max_horizontal("start_ns", "start_ns_twin")
    shorter = pl.min_horizontal(col("end_ns") - col("start_ns"), col("end_ns_twin") - col("start_ns_twin"))
    model, other = col("model"), col("model_twin")
    same_model = (model.str.contains(other, literal=True) | other.str.contains(model, literal=True)).fill_null(True)
    same_count = (col("input_tokens") == col("input_tokens_twin")).fill_null(True)
    return pairs.filter(overlap * 2 >= shorter, overlap >= 0, same_model, same_count).select(
        f"{name}{side}" for name in ("id", "start_ns", "end_ns") for side in ("", "_twin")
    )


def _simultaneous(calls: pl.DataFrame, same: list[str]) -> pl.DataFrame:
    """Candidates for `twins`: a call, and one from another library that runs at about the time of its middle.

    Time is cut into cells about as wide as the second call is long, so that no call meets those far from it.
    """
    start, length = col("start_ns"), col("end_ns") - col("start_ns")
    calls = calls.filter(length >= 0)
    width = pl.lit(2, pl.Int64).pow((64 - length.bitwise_leading_zeros()).clip(upper_bound=62))
    around = calls.select(*same, "start_ns", "end_ns", id_twin="id", other="scope", width=width)
    grid = [*same, "other", "width"]
    middles = (
        calls.select(*same, "id", "scope", middle=start + length // 2)
        .join(around.select(grid).unique(), on=same)
        .filter(col("scope") != col("other"))
        .with_columns(cell=col("middle") // col("width"))
    )
    cells = pl.concat(around.with_columns(cell=col(end) // col("width")) for end in ("start_ns", "end_ns")).unique()
    return middles.join(cells, on=[*grid, "cell"]).select("id", "id_twin")


def one_to_one(pairs: pl.DataFrame) -> pl.DataFrame:
    """Keeps one pair for each call on either side, those closest in time first."""
    distance = (col("start_ns") - col("start_ns_twin")).abs() + (col("end_ns") - col("end_ns_twin")).abs()
    pairs, kept = pairs.sort(distance, "id", "id_twin"), [pairs.clear()]
    while not pairs.is_empty():
        kept.append(pairs.filter(col("id").is_first_distinct() & col("id_twin").is_first_distinct()))
        pairs = pairs.join(kept[-1], on="id", how="anti", maintain_order="left")
        pairs = pairs.join(kept[-1], on="id_twin", how="anti", maintain_order="left")
    return pl.concat(kept)
