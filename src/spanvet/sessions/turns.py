"""Finds what was said in a trace: the user's text, the final reply, and all else that its models were given."""

from __future__ import annotations

import polars as pl

from spanvet.sessions import jsons, messages, tree
from spanvet.sessions.columns import first_text, spread
from spanvet.sessions.tree import NONE

col = pl.col
_DOCUMENT_TEXTS = [
    f"${at}[*].{key}" for at in ("", ".documents", ".output") for key in ("page_content", "content", "text")
]
_IS_WORDS = (col("type") == "text") & (col("text").str.len_bytes() > 0)
# How the decorators record a returned "". Other libraries may write the same for a reply that they did not capture.
_SAID_NOTHING = (col("scope") == "spanvet") & (
    col("reply") == '[{"role":"assistant","parts":[{"type":"text","content":""}]}]'
)


def _last_user_text(parts: pl.DataFrame, by: str) -> pl.DataFrame:
    """The last user message of each prompt, and whether it is new: whether no answer follows it."""
    is_user = col("role") == "user"
    last = parts.select(
        by, asked=pl.when(is_user).then("index"), answered=pl.when(col("role") == "assistant").then("index")
    )
    last = last.group_by(by).max().select(by, index="asked", is_new=(col("asked") > col("answered")).fill_null(True))
    words = parts.filter(is_user & _IS_WORDS).join(last, on=[by, "index"], maintain_order="left")
    return words.group_by(by).agg(col("is_new").first(), input=col("text").implode().list.join("\n"))


def with_texts(models: pl.DataFrame, inputs: pl.DataFrame, outputs: pl.DataFrame) -> pl.DataFrame:
    """Adds each model call's `input` (the user's last words), its `output` (its words) and its first request's id."""
    said = (
        outputs.filter(_IS_WORDS & (col("role") == "assistant"))
        .group_by("span")
        .agg(output=col("text").implode().list.join("\n"))
    )
    asked = outputs.filter(col("type") == "call").group_by("span").agg(col("call_id").first(), asks=True)
    models = models.drop("input", "output", "call_id")
    for found in (_last_user_text(inputs, "span"), said, asked):
        models = models.join(found, on="span", how="left", maintain_order="left")
    return models.with_columns(col("input").forward_fill().over("thread"))


def _final_reply(parts: pl.DataFrame) -> pl.DataFrame:
    """The words that end each document, which may hold a whole conversation, if they are the assistant's."""
    parts = parts.with_row_index("part")
    last_action = pl.when(col("type").is_in(["call", "result"])).then("part").max().over("doc")
    is_last = (col("index") == col("index").max().over("doc")) & (col("part") > last_action).fill_null(True)
    words = parts.filter(is_last).filter(_IS_WORDS & (col("role") == "assistant"))
    return words.group_by("doc").agg(output=col("text").implode().list.join("\n"))


def _texts_of(spans: pl.DataFrame, side: messages.Side) -> pl.Series:
    """For spans other than calls: the user's text, or the final reply, that their input or output holds."""
    documents = spans.select(first_text("prompt" if side == "input" else "reply", side)).to_series()
    if documents.null_count() == len(documents):
        return documents.alias(side)
    parts = messages.read(documents, side)
    found = _last_user_text(parts, "doc") if side == "input" else _final_reply(parts)
    return spread(found[side], found["doc"], len(spans))


def with_plain_texts(steps: pl.DataFrame) -> pl.DataFrame:
    """Agents and steps keep their input and output as recorded, except that chat messages become their words.

    Retrieved documents become a JSON list of their texts.
    """
    chats = steps.with_columns(input=pl.lit(None, pl.String), output=pl.lit(None, pl.String))
    found = pl.when(col("kind") == "retrieval").then("output")
    return steps.with_columns(
        input=pl.coalesce("input", _texts_of(chats, "input")),
        output=pl.coalesce(jsons.each(found, *_DOCUMENT_TEXTS), "output", _texts_of(chats, "output")),
    )


def _enclosing(spans: pl.DataFrame, calls: pl.DataFrame, side: messages.Side) -> pl.DataFrame:
    """What the outermost span around each of `calls` recorded: its words, and the raw value.

    A trace without model calls takes it from its outermost agent or step.
    """
    is_recorded = pl.any_horizontal(col("prompt" if side == "input" else "reply", side).is_not_null())
    has_value = col("kind").is_in(["agent", "step"]).fill_null(False) & is_recorded & ~col("is_wrapper")
    holders = tree.outermost(spans["parent"].to_numpy(), spans.select(has_value).to_series().to_numpy())
    around = holders[calls["span"].to_numpy()]
    alone = spans.filter(has_value & ~col("unheard")).join(calls, on="trace", how="anti")
    alone = alone.sort("depth", col("kind") != "agent", col("span") * (1 if side == "input" else -1))
    found = pl.concat([spans[around[around != NONE]], alone.unique("trace", keep="first")])
    words = pl.lit(_texts_of(found, side))
    if side == "output":
        words = pl.when(_SAID_NOTHING).then(pl.lit("")).otherwise(words)
    return found.select("trace", words=words, raw=side)


def _is_object(words: pl.Expr, raw: pl.Expr, spoken: pl.Expr) -> pl.Expr:
    """Whether a returned value only reads as text: an object's dump or placeholder, or `answer, sources`."""
    as_is = pl.when(words == raw).then(raw)
    is_tuple = (jsons.text(as_is, "$[0]") == spoken) | as_is.str.contains(r'^\["([^"\\]|\\.)*", ?[\[{](?s:.*)\]$')
    is_placeholder = as_is.str.contains(r"^<([A-Z]\w*[a-z]\w*|\d+ bytes)>$")
    is_dump = words.str.contains(r"^(<[\w.]+ object |[A-Z]\w+\((?s:.*)\)$)")
    return (is_dump | is_placeholder | is_tuple).fill_null(False)


def read(
    traces: pl.DataFrame, spans: pl.DataFrame, models: pl.DataFrame, inputs: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the traces with `input` and `output`, and the texts that are not the output of a step.

    What the application received and returned comes first, since prompts are often templates and replies are often
    edited. Where that is not plain words, the first and the last model call decide.
    """
    heard = models.filter((col("kind") == "model") & ~col("unheard"))
    first = heard.sort(col("input").is_null(), "span").unique("trace", keep="first")
    last = heard.filter(~col("failed")).unique("trace", keep="last")
    words, raw, spoken = col("words"), col("raw"), col("spoken")

    asked = traces.select("trace").join(_enclosing(spans, first, "input"), on="trace", how="left")
    asked = asked.join(first.select("trace", "is_new", spoken="input"), on="trace", how="left").select(
        "trace", input=pl.coalesce(words, spoken, raw), is_new=words.is_not_null() | col("is_new").fill_null(True)
    )
    is_object_dump = _is_object(words, raw, spoken) & spoken.is_not_null()
    answered = traces.select("trace").join(_enclosing(spans, last, "output"), on="trace", how="left")
    # What an earlier call said is no answer if the last one failed.
    is_answer = col("asks").is_null() & ~col("failed")
    ending = heard.unique("trace", keep="last").select("trace", spoken=pl.when(is_answer).then("output"))
    answered = answered.join(ending, on="trace", how="left").select(
        "trace", "spoken", output=pl.coalesce(pl.when(~is_object_dump).then(words), spoken, raw)
    )

    is_edited = col("output").str.strip_chars().ne_missing(spoken.str.strip_chars())
    texts = pl.concat(
        [
            _given(inputs, heard),
            asked.filter("is_new").select("trace", role=pl.lit("user"), text="input", spoken=True, place=-1),
            answered.filter(is_edited).select("trace", role=pl.lit("assistant"), text="output", spoken=True, place=1),
        ],
        how="diagonal_relaxed",
    ).drop_nulls("text")
    is_input = col("role").is_in(["system", "user"])
    texts = texts.with_columns(
        item=pl.lit("text"), input=pl.when(is_input).then("text"), output=pl.when(~is_input).then("text")
    )
    traces = traces.join(asked.drop("is_new"), on="trace").join(answered.drop("spoken"), on="trace")
    return traces, texts.drop("text")


def _given(inputs: pl.DataFrame, heard: pl.DataFrame) -> pl.DataFrame:
    """Each distinct text in a trace's prompts. Of these, only the instructions belong to the transcript."""
    texts = inputs.filter(col("type").is_in(["text", "result"]) & (col("text").str.len_bytes() > 0))
    is_instruction = (col("role") == "system") & col("span").is_in(heard["span"].implode())
    return texts.select("trace", "role", "text", "call_id", "failed", spoken=is_instruction, place=-1).filter(
        pl.struct("trace", "spoken", "call_id", col("text").hash()).is_first_distinct()
    )
