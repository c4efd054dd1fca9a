"""Reads chat messages in any common JSON shape, whichever attribute held them.

The shapes: OpenTelemetry GenAI, OpenAI (chat and responses), Anthropic, Gemini, Bedrock, Vercel AI and LangChain.
They differ in the names of their fields more than in structure, so one reading covers them all.
"""

from __future__ import annotations

import re
from typing import Any, Literal

import polars as pl

from spanvet.sessions import jsons
from spanvet.sessions.columns import first_text, per_distinct

Side = Literal["input", "output"]
col = pl.col

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(
        ["assistant", "ai", "bot", "chatbot", "agent", "model", "aimessagechunk", "tool-call"], "assistant"
    ),
    **dict.fromkeys(["tool", "function", "tool-response"], "tool"),
}
# Where a request, a response or a function's arguments keep the messages, or the one text that stands for them.
_ENVELOPES: dict[Side, list[str]] = {
    "input": [
        *("$.messages", "$.contents", "$.input", "$.inputs", "$.prompt", "$.question", "$.query", "$.message"),
        *("$.user_message", "$.user_input", "$.chatInput", "$.task", "$.text"),
    ],
    "output": [
        *("$.messages", "$.choices[0].message", "$.choices[0].text", "$.generations[0][0].message"),
        *("$.generations[0][0].text", "$.candidates[0].content", "$.output", "$.outputs", "$.message"),
    ],
}
_INSTRUCTIONS = ["$.system", "$.instructions", "$.config.system_instruction", "$.systemInstruction.parts"]


def _texts(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, "VARCHAR")


_CALL_WRAPPERS = {
    "function": _texts("name", "arguments"),
    "toolUse": _texts("toolUseId", "name", "input"),
    "function_call": _texts("id", "name", "args"),
    "functionCall": _texts("id", "name", "args"),
}
_RESULT_WRAPPERS = {
    "toolResult": _texts("toolUseId", "content", "status"),
    "function_response": _texts("id", "name", "response"),
    "functionResponse": _texts("id", "name", "response"),
}
_ID_FIELDS = ("call_id", "toolCallId", "tool_use_id", "toolUseId", "id")
_ARGUMENT_FIELDS = ("arguments", "args", "input")
_RESULT_FIELDS = ("response", "result", "output", "content")
_PART = {
    **_texts(
        "type",
        "text",
        "refusal",
        "thought",
        "name",
        "toolName",
        "is_error",
        *_ID_FIELDS,
        *_ARGUMENT_FIELDS,
        *_RESULT_FIELDS,
    ),
    **_CALL_WRAPPERS,
    **_RESULT_WRAPPERS,
}
_MESSAGE = {
    **_texts("role", "type", "tool_call_id", "id", "name", "status"),
    **dict.fromkeys(["parts", "content", "tool_calls", "kwargs", "data"], "JSON"),
}
_TEXT_TYPES = ["text", "input_text", "output_text", "refusal"]
_CALL_TYPES = ["tool_call", "tool-call", "tool_use", "function", "function_call", "server_tool_call"]
_RESULT_TYPES = [
    "tool_call_response",
    "tool-result",
    "tool_result",
    "function_call_output",
    "server_tool_call_response",
]
_PART_TYPES = _TEXT_TYPES + _CALL_TYPES + _RESULT_TYPES
# How the first message of a list begins.
_START = rf'^\[(\{{"(?:lc|{"|".join(_MESSAGE)})": ?)'
_LISTS_RESULTS = r'"(tool_call_response|tool-result|toolResult|function_?[rR]esponse)"'

PARTS = pl.Schema(
    {
        "doc": pl.UInt32,  # the document's index
        "index": pl.Int64,  # orders a document's messages
        "role": pl.String,  # system, user, assistant or tool
        "type": pl.String,  # text, call or result; NULL for anything else, such as an image
        "text": pl.String,  # the words, a call's arguments, or a result
        "call_id": pl.String,
        "name": pl.String,
        "failed": pl.Boolean,
    }
)
_NO_PARTS = PARTS.to_frame().drop("index").rename({"doc": "message"})


def read(documents: pl.Series, side: Side) -> pl.DataFrame:
    """The parts of each document's messages, in order. A plain text is one message, from the side's usual speaker."""
    lists = _message_lists(documents.alias("json").to_frame().with_row_index("doc").drop_nulls(), side)
    if lists.is_empty():
        return PARTS.to_frame()
    pieces, messages = _messages(lists)
    parts = _parts(messages.drop("piece").with_row_index("message")).sort("message", maintain_order=True)
    return (
        pieces.select("doc", "piece", place=pl.int_range(pl.len()))
        .join(parts.with_columns(messages["piece"].gather(parts["message"])), on="piece", maintain_order="left_right")
        .with_columns(
            col("role").fill_null("user" if side == "input" else "assistant"),
            index=col("place") * len(messages) + col("message"),
        )
        .select(PARTS.names())
    )


def _messages(lists: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The lists' pieces (`doc`, and a hash as `piece`), and the fields of the messages in each distinct piece.

    Each call repeats the history, so lists are cut apart before they are parsed, wherever another message seems to
    begin as the first does. If all of a list's pieces are JSON then the cuts were right; else it is parsed whole.
    """
    json, start = col("json"), col("start")
    lists = lists.with_row_index("list").with_columns(
        start=pl.when(json.str.ends_with("}]")).then(json.str.extract(_START))
    )
    inside = json.str.slice(start.str.len_bytes() + 1).str.head(-2)
    cut = [
        lists.filter(start == text)
        .with_columns(inside.str.split(r"\}, ?" + re.escape(text), literal=False))
        .explode("json")
        for text in lists["start"].drop_nulls().unique()
    ]
    pieces = pl.concat([lists.clear(), *cut]).with_columns(piece=json.hash() ^ start.hash(1))
    parsed = _parsed(pieces, pl.concat_str(pl.lit("["), start, json, pl.lit("}]")))
    miscut = pieces.join(parsed.filter(col("messages").is_null()), on="piece", how="semi")["list"].implode()
    whole = lists.filter(start.is_null() | col("list").is_in(miscut)).with_columns(piece=json.hash())
    if not whole.is_empty():
        pieces = pl.concat([pieces.filter(~col("list").is_in(miscut)), whole])
        parsed = pl.concat([parsed, _parsed(whole, json)])
    messages = parsed.select("piece", "messages").explode("messages").unnest("messages")
    # A part that stands by itself among the messages is read again, as a part.
    unparsed = jsons.shaped(parsed["json"], ["JSON"]).explode() if messages["type"].is_in(_PART_TYPES).any() else None
    return pieces.sort("list", maintain_order=True), messages.with_columns(json=pl.lit(unparsed, pl.String))


def _parsed(pieces: pl.DataFrame, json: pl.Expr) -> pl.DataFrame:
    distinct = pieces.filter(col("piece").is_first_distinct()).select("piece", json=json)
    return distinct.with_columns(messages=jsons.shaped(distinct["json"], [_MESSAGE]))


def as_message(role: str, content: pl.Expr) -> pl.Expr:
    """A message with the given JSON content: a string, or a list of parts."""
    return pl.concat_str(pl.lit(f'{{"role":"{role}","content":'), content, pl.lit("}"))


def _message_lists(docs: pl.DataFrame, side: Side) -> pl.DataFrame:
    """Opens envelopes until each document is a JSON array of messages."""
    json = col("json")
    speaker = "user" if side == "input" else "assistant"
    looks_like_json = json.str.contains(r'^\s*(\[\s*[\[{\]]|\{\s*["}]|".*"\s*$)')
    is_tight = json.str.starts_with('[{"') & json.str.ends_with("}]")  # the usual case, which needs no copy
    found, docs = [docs.filter(is_tight)], docs.filter(~is_tight)
    if docs.is_empty():
        return found[0]
    docs = docs.with_columns(plain=pl.when(~looks_like_json).then(json)).select(
        "doc", json=pl.when(col("plain").is_null()).then(json.str.strip_chars()).otherwise(jsons.quoted(col("plain")))
    )
    for _ in range(5):
        is_list = json.str.starts_with("[") & ~json.str.contains(r"^\[\s*\[")
        found.append(docs.filter(is_list))
        docs = docs.filter(~is_list)
        if docs.is_empty():
            break
        inside = jsons.raw_columns(
            docs["json"],
            instructions=_INSTRUCTIONS,
            own_field=["$.role", "$.lc", "$.data.content", "$.additional_kwargs"],
            enveloped=["$[0]", *_ENVELOPES[side]],
            content=["$.content"],
            argument=["$.args[0]", "$.kwargs"],
            other_argument=["$.args[1]"],
        )
        docs = docs.hstack(inside)
        if side == "input":
            found.insert(0, docs.select("doc", json="[" + as_message("system", col("instructions")) + "]").drop_nulls())
        opened = first_text(
            "[" + as_message(speaker, pl.when(json.str.starts_with('"')).then(json)) + "]",
            "[" + pl.when(col("own_field").is_not_null()).then(json) + "]",
            "enveloped",
            pl.when(col("content").str.starts_with("{")).then("content"),
            pl.when(col("other_argument").is_null()).then("argument"),
        )
        docs = docs.select("doc", json=opened).drop_nulls()
    return pl.concat(found).sort("doc", maintain_order=True)


def _parts(fields: pl.DataFrame) -> pl.DataFrame:
    # LangChain puts a message's fields one level down, and the GenAI events put Gemini's message in `content`.
    inner = pl.coalesce(
        pl.when(col("role").is_null() & col("content").is_null()).then(pl.coalesce("kwargs", "data")),
        pl.when(col("content").str.contains(r'^\{("role":"\w+",)?"parts":\[')).then("content"),
    )
    wrapped = fields.select("message", json=inner, outer=pl.coalesce("role", "type")).drop_nulls("json")
    if not wrapped.is_empty():
        opened = wrapped.hstack(jsons.shaped(wrapped["json"], _MESSAGE).struct.unnest())
        opened = opened.with_columns(type=pl.coalesce("type", "outer")).select(fields.columns)
        fields = pl.concat([fields.filter(inner.is_null()), opened])
    fields, content = fields.with_columns(content=first_text("parts", "content")), col("content")
    # A role may be an enum's text, as in `MessageRole.USER`.
    named = fields.select(pl.coalesce("role", "type")).to_series()
    role = per_distinct(
        named, pl.first().str.to_lowercase().str.replace(r"^\w*role\.", "").replace_strict(_ROLES, default=None)
    )
    is_bare_part = col("role").is_null() & col("type").is_in(_PART_TYPES)
    # A tool's message is its result, unless it lists results that carry their own ids.
    lists_results = content.str.starts_with("[{") & (
        pl.when(col("role") == "tool").then(content).str.contains(_LISTS_RESULTS)
    )
    fields = (
        fields.with_columns(role=role, is_unsigned=col("role").is_null() & col("parts").is_not_null())
        .filter(col("role").is_not_null() | is_bare_part | col("is_unsigned"))
        .with_columns(
            parts=first_text("[" + pl.when(is_bare_part).then("json") + "]", content),
            is_result=((col("role") == "tool") & ~lists_results).fill_null(False),
        )
    )
    is_list = col("parts").str.starts_with("[") & ~col("is_result")
    whole = fields.filter(~is_list.fill_null(False)).with_columns(text=jsons.unquoted(col("parts")))
    whole = whole.select(
        "message",
        "role",
        type=pl.when("is_result").then(pl.lit("result")).when(col("text").is_not_null()).then(pl.lit("text")),
        text="text",
        call_id=pl.when("is_result").then(pl.coalesce("tool_call_id", "id")),
        name=pl.when("is_result").then("name"),
        failed=col("status").replace_strict({"error": True, "success": False}, default=None, return_dtype=pl.Boolean),
    )
    listed = _listed_parts(fields.filter(is_list), "parts", are_calls=False)
    # Anthropic messages in LangChain give each call twice: among the parts, and in `tool_calls`.
    with_calls = listed.filter(col("type") == "call").select("message")
    calling = fields.filter(col("tool_calls").str.starts_with("[{")).join(with_calls, on="message", how="anti")
    parts = pl.concat([whole, listed, _listed_parts(calling, "tool_calls", are_calls=True)])
    is_result = col("type") == "result"
    return parts.with_columns(
        role=pl.when(is_result)
        .then(pl.lit("tool"))
        .when(col("type") == "call")
        .then(pl.lit("assistant"))
        .otherwise("role"),
        text=first_text(result_text(pl.when(is_result).then("text")), "text"),
    )


def _listed_parts(messages: pl.DataFrame, column: str, *, are_calls: bool) -> pl.DataFrame:
    if messages.is_empty():
        return _NO_PARTS
    # Each field that is looked for takes time, and any one stack uses few of them.
    named = set(messages[column].str.extract_many([f'"{name}":' for name in _PART]).explode().unique())
    shape = {name: kind for name, kind in _PART.items() if f'"{name}":' in named or name == "type"}
    parts = messages.select("message", "role", jsons.shaped(messages[column], [shape])).explode(column).unnest(column)
    parts = parts.with_columns(pl.lit(None, pl.String).alias(name) for name in _PART if name not in shape)

    def first(*names: str) -> pl.Expr:
        """The first of these fields that the part has, in a wrapper or by itself."""
        wrappers = {key: fields for key, fields in shape.items() if isinstance(fields, dict)}
        inside = [col(key).struct.field(name) for key, fields in wrappers.items() for name in names if name in fields]
        return first_text(*inside, *(name for name in names if name in _PART))

    def has(wrappers: dict[str, Any]) -> pl.Expr:
        return pl.any_horizontal(col(key).is_not_null() for key in wrappers)

    is_call = pl.lit(are_calls) | col("type").is_in(_CALL_TYPES) | has(_CALL_WRAPPERS)
    is_result = col("type").is_in(_RESULT_TYPES) | has(_RESULT_WRAPPERS)
    words = first_text("text", "content", "refusal")
    is_text = col("type").is_in(_TEXT_TYPES).fill_null(True) & words.is_not_null() & col("thought").ne_missing("true")
    failed = pl.coalesce(
        col("is_error") == "true",
        *([first("status") == "error"] if "toolResult" in shape else []),
        pl.when(is_result).then(col("output").str.extract(r'^\{"type":"([\w-]+)","value"').str.starts_with("error")),
    )
    kind = (
        pl.when(is_call).then(pl.lit("call")).when(is_result).then(pl.lit("result")).when(is_text).then(pl.lit("text"))
    )
    texts = {"call": first(*_ARGUMENT_FIELDS), "result": first(*_RESULT_FIELDS), "text": words}
    return parts.with_columns(kind=kind).select(
        "message",
        "role",
        type="kind",
        text=first_text(*(pl.when(col("kind") == name).then(text) for name, text in texts.items())),
        call_id=first(*_ID_FIELDS),
        name=first("name", "toolName"),
        failed=failed,
    )


def result_text(result: pl.Expr) -> pl.Expr:
    """What a tool returned, without the wrapper that a framework put around it."""

    def inside(is_wrapped: pl.Expr, *paths: str) -> pl.Expr:
        return jsons.text(pl.when(is_wrapped).then(result), *paths)

    string, has = r'"([^"\\]|\\.)*"', result.str.contains
    return first_text(
        inside(has(rf'^\[\{{("type": ?"text", ?)?"text": ?{string}(, ?"type": ?"text")?\}}\]$'), "$[0].text"),
        inside(has(r'^\{"type": ?"(json|text|error-text|error-json)", ?"value":'), "$.value"),
        inside(
            result.str.starts_with("{") & has('"tool_call_id": ?"'),  # a LangChain ToolMessage
            *("$.data.content", "$.output.content", "$.output.kwargs.content", "$.kwargs.content", "$.content"),
        ),
        result,
    )
