"""Finds a trace's tool calls, from tool spans and from what the model asked for and was told."""

from __future__ import annotations

import polars as pl

from spanvet.sessions import jsons
from spanvet.sessions.columns import first_text, with_place

col = pl.col
# A hand-off's span only names the next agent, so its tool's name is a guess until the request for it is found.
_IS_HANDOFF = col("name").str.starts_with("transfer_to_") & col("arguments").is_null()


def _with_json_arguments(calls: pl.DataFrame) -> pl.DataFrame:
    """Makes `arguments` JSON: an object if they have names, else an array or a lone value."""
    recorded, value, positional, named = col("arguments"), col("value"), col("positional"), col("named")
    # Some stacks record a Python call: its args and kwargs, or its kwargs alone.
    call = pl.when(value.str.contains(r'^\{("args":\[(?s:.*))?"kwargs":\{')).then(value)
    parsed = calls.select(recorded, value=jsons.compact(jsons.unquoted(recorded)))
    parsed = parsed.with_columns(positional=jsons.raw(call, "$.args"), named=jsons.raw(call, "$.kwargs"))
    arguments = pl.coalesce(
        pl.when((positional == "[]") | (value == '{"kwargs":' + named + "}")).then(named),
        pl.when(named == "{}").then(positional),
        pl.concat_str(positional.str.strip_suffix("]"), pl.lit(","), named, pl.lit("]")),
        jsons.raw(pl.when(value.str.starts_with('{"input_str":')).then(value), "$.inputs"),  # a LangChain callback's
        value,
        pl.when(recorded == "").then(pl.lit("{}")).when(recorded.is_not_null()).then(jsons.quoted(recorded)),
    )
    return calls.with_columns(parsed.select(arguments=arguments))


def find(tools: pl.DataFrame, models: pl.DataFrame, inputs: pl.DataFrame, outputs: pl.DataFrame) -> pl.DataFrame:
    """One row for each call. `inputs` and `outputs` are the parts of the models' messages, by `span`.

    A call with no span of its own has that of the model call that asked for it.
    """
    requests = _with_results(_requests(models, outputs), inputs, outputs)
    tools = _with_json_arguments(tools)
    paired = tools.join(_pairs(tools, requests), on="span", how="left").join(
        requests.drop("trace"), on="request", how="left", suffix="_asked"
    )
    is_named = col("arguments").str.starts_with("{")
    with_span = paired.with_columns(
        arguments=pl.coalesce(pl.when(is_named).then("arguments"), "arguments_asked", "arguments"),
        name=pl.coalesce(pl.when(_IS_HANDOFF).then("name_asked"), "name"),
        result=first_text("result", "result_asked"),
        call_id=pl.coalesce("call_id", "call_id_asked"),
        failed=col("failed") | col("failed_asked").fill_null(False),
        agent=pl.coalesce("agent_asked", "agent"),
        has_span=True,
    )
    # Where tools have spans, a request with neither a span nor a result did not run.
    ran = col("answered") | ~col("trace").is_in(tools["trace"].implode())
    without_span = (
        requests.join(paired, on="request", how="anti")
        .filter(ran)
        .with_columns(span="requested_by", start_ns="asked_ns", end_ns="asked_ns", has_span=False)
    )
    calls = pl.concat(
        [with_span.select(*tools.columns, "request", "requested_by", "has_span"), without_span], how="diagonal"
    )
    return _with_order(calls.select(*tools.columns, "request", "requested_by", "has_span"))


def _requests(models: pl.DataFrame, outputs: pl.DataFrame) -> pl.DataFrame:
    asking = models.select("span", "trace", "agent", "span_id", "unheard", "outer_tool", asked_ns="end_ns")
    return (
        outputs.filter(col("type") == "call", col("name").is_not_null())
        .join(asking, on="span", maintain_order="left")
        .select(*asking.columns[1:], "call_id", "name", requested_by="span", arguments="text")
        .pipe(_with_json_arguments)
        .with_row_index("request")
    )


def _with_results(requests: pl.DataFrame, inputs: pl.DataFrame, outputs: pl.DataFrame) -> pl.DataFrame:
    """Adds the result that the next model call was given.

    Ids repeat within a session, or are missing. So a request gets the first later prompt that has its id, else its
    name, and within that prompt is counted from the end.
    """
    told = pl.concat([inputs.with_columns(at=col("span") * 2), outputs.with_columns(at=col("span") * 2 + 1)])
    told = (
        told.filter(col("type") == "result")
        .with_columns(key=pl.coalesce("call_id", "name", pl.lit("")))
        .select("trace", "at", "key", "text", "failed")
        .pipe(with_place, ["at", "key"], "last", reverse=True)
        .sort("at")
    )
    requests = requests.with_columns(
        at=col("requested_by") * 2 + 1, result=pl.lit(None, pl.String), failed=pl.lit(None, pl.Boolean), answered=False
    )
    for key in (col("call_id"), col("name"), pl.lit("")):
        found = with_place(requests.with_columns(key=key), ["at", "key"], "last", reverse=True)
        found = found.join_asof(
            told.with_columns(is_told=True),
            on="at",
            by=["trace", "key", "last"],
            strategy="forward",
            check_sortedness=False,
        )
        requests = found.with_columns(
            result=first_text("result", pl.when(~col("answered")).then("text")),
            failed=pl.when("answered").then("failed").otherwise("failed_right"),
            answered=col("answered") | col("is_told").fill_null(False),
        ).select(requests.columns)
        if requests["answered"].all():
            break
    return requests.drop("at")


def _pairs(tools: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    """Gives tool spans their requests, one to one and in order: by id, then by name and arguments, then by name."""
    pairs = [pl.DataFrame(schema={"span": pl.Int64, "request": pl.UInt32})]
    for key in (["call_id"], ["name", "arguments"], ["name"], []):
        tools = tools if key else tools.filter(_IS_HANDOFF)
        if tools.is_empty() or requests.is_empty():
            break
        same = ["trace", *key]
        ran = tools.select("span", *same)
        asked = with_place(requests.select("request", "requested_by", *same), same, "nth")
        found = with_place(ran, same, "nth").join(asked, on=[*same, "nth"])
        if key != ["call_id"] and not (early := found.filter(col("span") < col("requested_by"))).is_empty():
            unasked = _unasked(ran.join(early, on=same, how="semi"), asked.join(early, on=same, how="semi"), same)
            ran = ran.join(unasked, on="span", how="anti", maintain_order="left")
            found = with_place(ran, same, "nth").join(asked, on=[*same, "nth"])
        pairs.append(found.select("span", "request"))
        tools = tools.join(pairs[-1], on="span", how="anti", maintain_order="left")
        requests = requests.join(pairs[-1], on="request", how="anti", maintain_order="left")
    return pl.concat(pairs)


def _unasked(tools: pl.DataFrame, requests: pl.DataFrame, same: list[str]) -> pl.DataFrame:
    """The tool spans that began while no request like them was open: the code made those calls itself."""
    events = pl.concat([tools.select(*same, "span", opens=-1), requests.select(*same, span="requested_by", opens=1)])
    shortfall = col("opens").cum_sum().cum_min().clip(upper_bound=0)
    return events.sort("span").filter((shortfall < shortfall.shift(fill_value=0)).over(same))


def _with_order(calls: pl.DataFrame) -> pl.DataFrame:
    """Adds the stretch of time that decides order: one call precedes another if it ended before that one began.

    Calls asked for in one reply share one stretch, since the model saw none of their results before asking.
    """
    reply = pl.coalesce("requested_by", "span")
    calls = calls.with_columns(
        began_ns=col("start_ns").min().over(reply),
        ended_ns=pl.max_horizontal(
            col("end_ns").max().over(reply), (col("start_ns").min() + (pl.len() > 1)).over(reply)
        ),
    ).sort("trace", "began_ns", reply, "request", "span")
    # A sub-agent's calls overlap the tool that it runs in, and are not parallel to it.
    overlaps_earlier = col("began_ns") < col("ended_ns").cum_max().shift().over("trace", "outer_tool")
    overlaps_later = col("ended_ns") > col("began_ns").shift(-1).over("trace", "outer_tool")
    return calls.with_columns(
        parallel=(overlaps_earlier | overlaps_later).fill_null(False), order=pl.int_range(pl.len())
    )
