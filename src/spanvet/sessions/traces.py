"""Reads whole traces, each by itself: its steps, its texts, and the turn that it is."""

from __future__ import annotations

import polars as pl

from spanvet import marks
from spanvet.sessions import jsons, messages, repeats, tool_calls, tree, turns, upstream
from spanvet.sessions.columns import first_text, per_distinct, running_count, spread
from spanvet.sessions.cost import Prices
from spanvet.sessions.tree import NONE

col = pl.col
# A test run's span around a turn gives the turn its words, and is no step of the agent.
_IS_TURN_SPAN = col("scope").eq_missing(marks.TURN_SCOPE) & col("kind").eq_missing("step")
_OPERATION = r"^(?:execute_tool|invoke_agent|invoke_workflow) "


def read(spans: pl.DataFrame, prices: Prices) -> pl.DataFrame:
    """From `facts.read` to the items of kind trace, step and text. What needs the session is left out.

    Each trace's items are in order, but do not stand together.
    """
    spans = _with_ancestry(repeats.merge(_with_own_content(spans)))
    models = _without_repeated_history(_model_calls(spans))
    inputs, outputs = (_parts(models, side) for side in ("input", "output"))
    tools = spans.filter(col("kind") == "tool").select(
        *("trace", "span", "span_id", "name", "agent", "scope", "start_ns", "end_ns", "failed", "error", "truncated"),
        *("arguments", "result", "call_id", "unheard", "outer_tool"),
    )
    calls = tool_calls.find(tools, models, inputs, outputs)
    models = prices.add_cost(turns.with_texts(models, inputs, outputs))
    traces = upstream.with_weights(_traces(spans, models, calls))
    traces, texts = turns.read(traces, spans, models, inputs)
    steps = _steps(spans, models, calls)
    identity = traces.select("trace", "trace_key", "trace_id", "service", "session_id")
    before, after = (texts.filter(col("place") == place) for place in (-1, 1))
    inside = [
        rows.join(identity, on="trace", how="left", maintain_order="left").drop_nulls("trace_key")
        for rows in (before, steps, after)
    ]
    return pl.concat([traces.with_columns(item=pl.lit("trace")), *inside], how="diagonal_relaxed")


def _with_own_content(spans: pl.DataFrame) -> pl.DataFrame:
    """A model's or a tool's plain input and output are its messages, or its arguments and result."""
    is_model, is_tool = col("kind") == "model", col("kind") == "tool"
    spans = spans.with_columns(
        name=pl.coalesce(
            pl.when(col("kind") == "agent").then("agent"),
            "name",
            per_distinct(spans["span_name"], pl.first().str.replace(_OPERATION, "")),
        ),
        prompt=first_text("prompt", pl.when(is_model).then("input")),
        reply=first_text("reply", pl.when(is_model).then("output")),
        arguments=pl.when(is_tool).then(first_text("arguments", "input")),
        result=pl.when(is_tool).then(first_text("result", "output")),
        is_wrapper=False,
    ).with_columns(result=messages.result_text(col("result")))
    cut = {name: _is_cut(spans[name]) for name in ("prompt", "reply", "arguments", "result")}
    return spans.with_columns(
        truncated=pl.any_horizontal("truncated", *cut.values()),
        arguments=pl.when(~cut["arguments"]).then("arguments"),  # a part of them would read as wrong arguments
    )


def _is_cut(texts: pl.Series) -> pl.Series:
    """JSON that stops short. A limit on an attribute's length leaves no other sign."""
    opens, closes = texts.str.starts_with, texts.str.ends_with
    rows = ((opens("[") & ~closes("]")) | (opens("{") & ~closes("}"))).arg_true()
    head, tail = texts[rows].str.head(16), texts[rows].str.strip_chars_end()
    is_list, is_object = head.str.contains(r'^\[\s*\{\s*"'), head.str.contains(r'^\{\s*"')
    is_cut = (is_list & ~tail.str.ends_with("]")) | (is_object & ~tail.str.ends_with("}"))
    return spread(is_cut, rows, len(texts)).fill_null(False)


def _with_ancestry(spans: pl.DataFrame) -> pl.DataFrame:
    """Adds each span's agent, and whether it ran inside a tool or aside, where the user does not see it."""
    parents = spans["parent"].to_numpy()
    spans = spans.with_columns(agent=pl.coalesce("agent", pl.when(col("kind") == "agent").then("name")))
    owner = pl.Series(tree.nearest(parents, spans["agent"].is_not_null().to_numpy())).replace(NONE, None)
    outer_tool = tree.nearest(parents, spans["kind"].eq_missing("tool").to_numpy())
    spans = spans.with_columns(
        agent=pl.coalesce("agent", col("agent").gather(owner)),
        outer_tool=outer_tool,
        unheard=outer_tool != NONE,
    )
    marked = (spans["aside"].eq_missing("true") & spans["kind"].ne_missing("tool")).to_numpy()
    if not marked.any():
        return spans
    # A guardrail around all of a trace's model calls holds the conversation itself.
    is_aside = pl.lit(pl.Series(tree.outermost(parents, marked) != NONE))
    has_other_calls = (col("kind").eq_missing("model") & ~col("unheard") & ~col("is_aside")).any().over("trace")
    return spans.with_columns(is_aside=is_aside).with_columns(
        unheard=col("unheard") | (col("is_aside") & has_other_calls)
    )


def _model_calls(spans: pl.DataFrame) -> pl.DataFrame:
    """The model calls. An agent's own usage is a roll-up of them, and stands in for them only if it has none."""
    kind = col("kind").fill_null("")
    is_call, is_model = kind.is_in(["model", "embedding"]), kind == "model"
    stands_in = col("input_tokens").is_not_null() & kind.is_in(["agent", "step"])
    around_others = spans["span"].clear()
    if spans.select(stands_in.any()).item():
        # A model span that lost its parent still belongs to the agent that ran at its time.
        next_start = pl.when(is_model).then("start_ns").backward_fill().over("trace")
        last_end = pl.when(is_model).then("end_ns").cum_max().forward_fill().over("trace")
        is_apart = (next_start > col("end_ns")).fill_null(True) & (last_end < col("start_ns")).fill_null(True)
        writes = (col("output_tokens") > 0).fill_null(False)  # so it is no roll-up of embeddings
        stands_in &= ~is_call.any().over("trace") | (
            writes & (~is_model.any().over("trace") | (is_apart & (kind == "agent")))
        )
        marked = spans.select(stands_in | is_model).to_series().to_numpy()
        around_others = pl.Series(tree.nearest(spans["parent"].to_numpy(), marked)[marked])
    return spans.filter(is_call | (stands_in & ~col("span").is_in(around_others.implode()))).with_columns(
        pl.when(col("kind") == "model").then(col("instructions", "prompt", "reply")).name.keep(),
        output_tokens=pl.when((col("kind") == "embedding") & col("input_tokens").is_not_null())
        .then(0)
        .otherwise("output_tokens"),
    )


def _without_repeated_history(models: pl.DataFrame) -> pl.DataFrame:
    """Cuts a prompt that extends the one before it down to its new messages, which spares parsing the rest again.

    Calls that build on one another get the same `thread`.
    """
    prompt, head, before = col("prompt"), col("head"), col("prompt").shift()
    is_list = (col("trace") == col("trace").shift()) & before.str.starts_with("[") & before.str.ends_with("]")
    models = models.with_columns(head=pl.when(is_list).then(before.str.head(-1))).with_columns(
        rest=pl.when(prompt.str.starts_with(head)).then(prompt).str.strip_prefix(head)
    )
    extends = col("rest").str.starts_with(",").fill_null(False)
    return models.with_columns(
        prompt=first_text("[" + pl.when(extends).then(col("rest").str.slice(1)), prompt),
        thread=(~extends).cum_sum(),
    ).drop("head", "rest")


def _parts(models: pl.DataFrame, side: messages.Side) -> pl.DataFrame:
    documents = models["prompt" if side == "input" else "reply"]
    parts = messages.read(documents, side)
    if side == "input" and models["instructions"].count():
        given = col("instructions")
        content = pl.coalesce(jsons.compact(pl.when(given.str.starts_with("[")).then(given)), jsons.quoted(given))
        system = pl.when(given.is_not_null()).then("[" + messages.as_message("system", content) + "]")
        first = messages.read(models.select(system).to_series(), side).with_columns(index=pl.lit(-1, pl.Int64))
        parts = pl.concat([first, parts]).sort("doc", maintain_order=True)
    return parts.hstack(models.select("span", "trace")[parts["doc"]]).drop("doc")


def _traces(spans: pl.DataFrame, models: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """What a trace is apart from its words. Where its spans disagree, the outermost and then the earliest counts."""
    outer_first = spans.select(
        *("trace", "trace_key", "trace_id", "span_id", "service", "resource", "trace_state", "attributes", "session"),
        *("start_ns", "end_ns", "cut_off", "depth", "failed", "kind", "scope", "ended", "batch", "tool_set"),
    ).sort("depth", "cut_off", maintain_order=True)
    traces = outer_first.group_by("trace").agg(
        col("trace_key", "trace_id", "span_id", "service", "resource", "attributes", "failed").first(),
        upstream.STATE,
        session_id=col("session").drop_nulls().first(),
        start_ns=col("start_ns").min(),
        end_ns=col("end_ns").max(),
        batch=col("batch").max(),
        tool_set=col("tool_set").first(),
        ended=col("ended").eq_missing("true").any(),
        complete=~col("cut_off").any(),
        steps=col("kind").count(),
        turn_spans=_IS_TURN_SPAN.sum(),
        calls=col("kind").is_in(["model", "embedding"]).sum(),
        tools=(col("kind") == "tool").sum(),
    )
    # A model that stopped to call a tool, in a trace that shows no call: there were calls that we cannot see.
    wants_tools = col("finish_reason").str.contains("(?i)tool|function_call") | (
        col("truncated") & col("reply").str.contains("(?i)tool.?(call|use)|function.?call")
    )
    unread = models.filter(col("asks").is_null(), col("output").is_null()).filter(wants_tools)
    unseen = unread.join(calls.filter("has_span"), on="trace", how="anti")["trace"]
    # Without steps, only a trace that names a session and is no plain HTTP, RPC or database call can be a turn.
    is_plumbing = col("attributes").str.contains(r'[{,]"(http|url|db|rpc|messaging)\.').fill_null(False)
    named = col("session_id")
    named_run, traced_run = named.str.extract(marks.SESSION), col("trace_id").str.extract(marks.TRACE)
    return (
        traces.with_columns(
            shape=pl.when((col("steps") == 0) & col("ended"))
            .then(pl.lit("end"))
            .when(col("steps") == 0)
            .then(pl.when(col("session_id").is_not_null() & ~is_plumbing).then(pl.lit("bare")))
            .when((col("steps") == 1) & (col("calls") == 1))
            .then(pl.lit("call"))
            .when((col("steps") == 1) & (col("tools") == 1))
            .then(pl.lit("tool"))
            .otherwise(pl.lit("agent")),
            # A test that reuses the id of a real session must not join it.
            session_id=pl.coalesce(
                pl.when(named_run.is_null()).then(pl.concat_str(pl.lit("spanvet-"), traced_run, pl.lit("-"), named)),
                named,
                "trace_id",
            ),
            run_id=pl.coalesce(named_run, traced_run),
            tools_known=~col("trace").is_in(unseen.implode()) & ((col("turn_spans") == 0) | (col("steps") > 1)),
            attributes=col("attributes").fill_null("{}"),
            service_version=per_distinct(traces["resource"], jsons.text(pl.first(), '$."service.version"')),
        )
        .drop_nulls("shape")
        .drop("steps", "calls", "tools", "turn_spans")
    )


def _steps(spans: pl.DataFrame, models: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    shared = [
        "trace",
        "span",
        "span_id",
        "name",
        "agent",
        "scope",
        "start_ns",
        "end_ns",
        "failed",
        "error",
        "truncated",
    ]
    others = turns.with_plain_texts(spans.filter(col("kind").is_in(["agent", "step", "retrieval"]), ~_IS_TURN_SPAN))
    is_heard = ~col("unheard")
    steps = pl.concat(
        [
            others.select(*shared, "kind", "input", "output", has_span=True),
            models.select(
                *shared,
                *("input", "output", "model", "provider", "input_tokens", "output_tokens", "cache_write_tokens"),
                *("cost_usd", "call_id"),
                cached_input_tokens="cached_tokens",
                kind=pl.lit("model"),
                has_span=True,
                role=pl.when(is_heard & col("output").is_not_null()).then(pl.lit("assistant")),
            ),
            calls.select(
                *shared,
                *("call_id", "has_span", "requested_by", "parallel", "began_ns", "ended_ns", "order"),
                kind=pl.lit("tool"),
                input="arguments",
                output="result",
                role=pl.when(is_heard).then(pl.lit("tool")),
            ),
        ],
        how="diagonal_relaxed",
    )
    # Parallel calls stand together, as the model listed them, and never before the model call that asked for them.
    is_tool = col("kind") == "tool"
    first_span = pl.when(is_tool).then(col("span").min().over("trace", "began_ns", "requested_by")).otherwise("span")
    steps = steps.sort(
        "trace",
        pl.coalesce("began_ns", "start_ns"),
        pl.max_horizontal(first_span, "requested_by"),
        "order",
        nulls_last=False,
        maintain_order=True,
    )
    steps = steps.with_columns(step=running_count(col("trace").is_not_null(), "trace"))
    numbers = steps.filter(col("kind") == "model").select(requested_by="span", asking_step="step")
    steps = steps.join(numbers, on="requested_by", how="left", maintain_order="left")
    owners = steps.filter("has_span").unique("span", keep="first").select(above="span", parent_step="step")
    is_step = spans["span"].is_in(owners["above"].implode()).to_numpy()
    above = tree.nearest(spans["parent"].to_numpy(), is_step)[steps["span"].to_numpy()]
    return (
        steps.with_columns(above=above)
        .join(owners, on="above", how="left", maintain_order="left")
        .with_columns(
            requested_by="asking_step",
            item=pl.lit("step"),
            spoken=col("role").is_not_null(),
            truncated=col("truncated").fill_null(False),
            error=pl.when("failed").then("error"),
        )
    )
