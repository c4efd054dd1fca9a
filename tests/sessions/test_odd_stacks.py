"""Made-up spans in shapes that the recordings lack: loose conventions, side calls, cut values and odd content."""

import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanvet.sessions import repeats
from spanvet.sessions.dialects import DIALECTS
from spanvet.sessions.dialects.base import Dialect
from support import key_values, load, request, said, span, sql, turn

OPERATION = "gen_ai.operation.name"
AGENT = {OPERATION: "invoke_agent"}
LLM = {"openinference.span.kind": "LLM"}
ASKING = {"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "refund", "arguments": {"id": 7}}]}


def used(given, written):
    return {"gen_ai.usage.input_tokens": given, "gen_ai.usage.output_tokens": written}


def chat(user=None, reply=None, attributes=(), name="chat", **others):
    words = {
        "gen_ai.input.messages": user and json.dumps([said("user", user)]),
        "gen_ai.output.messages": reply and json.dumps([said("assistant", reply)]),
    }
    return span(name, {OPERATION: "chat", "gen_ai.request.model": "gpt-4o", **words, **dict(attributes)}, **others)


def tool(attributes=(), **others):
    return span("tool", {OPERATION: "execute_tool", "gen_ai.tool.name": "refund", **dict(attributes)}, **others)


def test_a_trace_that_cannot_be_read_is_an_incomplete_turn_and_holds_up_no_other(monkeypatch, caplog):
    fragile = Dialect({"ended": [pl.col("fragile").cast(pl.Int64).cast(pl.String)]})
    monkeypatch.setattr("spanvet.sessions.facts.DIALECTS", [*DIALECTS, fragile])
    odd = turn("b", at=500, attributes={"fragile": "no number"})
    load([*turn("a"), *turn("b"), *odd, *turn("c")])
    assert sql("SELECT session_id, turns, complete, tools_known FROM sessions ORDER BY 1") == [
        ("a", 1, True, True),
        ("b", 2, False, False),
        ("c", 1, True, True),
    ]
    assert odd[0].trace_id.hex() in caplog.text


def test_a_document_numbered_in_another_script_is_passed_over():
    found = {f"retrieval.documents.{number}.document.content": number for number in ("0", "\u0663")}
    load([span("search", {"openinference.span.kind": "RETRIEVER", **found})])
    assert sql("SELECT output FROM steps") == [('["0"]',)]


@pytest.mark.parametrize("operation", ["chat.streaming_completions", "acompletion", "responses", "Converse", None])
def test_a_model_call_by_another_name_counts_beside_a_standard_one(operation):
    root = span("agent", AGENT, at=(0, 9))
    other = chat(attributes={OPERATION: operation}, name="chat gpt-4o", parent=root, at=(3, 4), failed=True)
    again = chat(attributes=used(20, 2) | {OPERATION: operation}, parent=root, at=(5, 6))
    load([root, chat(attributes=used(10, 1), parent=root, at=(1, 2)), other, again])
    assert sql("SELECT count(*), sum(input_tokens) FROM model_calls") == [(3, 30)]


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("x", {OPERATION: "tool_call", "gen_ai.tool.name": "refund"}),
        ("x", {OPERATION: "framework", "spring.ai.tool.definition.name": "refund"}),
        ("x", {"gen_ai.tool.name": "refund"}),
        ("execute_tool refund", {}),
    ],
)
def test_a_tool_call_that_follows_the_conventions_loosely_is_found(name, attributes):
    load([span(name, attributes)])
    assert sql("SELECT name FROM tool_calls") == [("refund",)]


@pytest.mark.parametrize("blank", ["", "None", "undefined"])
def test_a_blank_name_hides_no_real_one_and_joins_no_sessions(blank):
    blanks = {"gen_ai.conversation.id": blank, "gen_ai.response.model": blank, "error.type": ""}
    load([chat(attributes=blanks | {"session.id": "s"}), chat(attributes=blanks), chat(attributes=blanks)])
    assert sql("SELECT count(*), count(*) FILTER (session_id = 's') FROM sessions") == [(3, 1)]
    assert sql("SELECT DISTINCT model, failed FROM model_calls") == [("gpt-4o", False)]


def test_a_usage_of_zeros_is_unknown_and_not_free():
    load([chat(attributes=used(0, 0))])
    assert sql("SELECT input_tokens, output_tokens, cost_usd FROM sessions") == [(None, None, None)]


@pytest.mark.parametrize(("total", "output"), [(150, 50), (140, 40), (None, 40)])
def test_reasoning_tokens_are_added_only_if_the_total_shows_them_apart(total, output):
    counts = {"prompt": 100, "completion": 40, "completion_details.reasoning": 10, "total": total}
    load([span("llm", LLM | {f"llm.token_count.{name}": count for name, count in counts.items()})])
    assert sql("SELECT output_tokens FROM sessions") == [(output,)]


def test_an_agent_with_no_model_span_keeps_its_usage_beside_other_calls():
    first, second, third = (span("agent", AGENT | usage, at=(0, 20)) for usage in (used(50, 5), {}, {}))
    embedding = span("embed", {OPERATION: "embeddings", "gen_ai.usage.input_tokens": 7}, parent=first, at=(1, 2))
    remote = span("remote", AGENT | used(50, 5), parent=second, at=(5, 9))
    roll_up = span("beside its call", AGENT | used(10, 1), parent=third, at=(0.5, 3))
    calls = [chat(attributes=used(10, 1), parent=root, at=(1, 2)) for root in (second, third)]
    load([first, second, third, embedding, remote, roll_up, *calls])
    assert sql("SELECT input_tokens FROM traces ORDER BY trace_id") == [(57,), (60,), (10,)]


def test_building_a_request_is_no_model_call_and_a_tool_in_itself_is_one_call():
    root = span("run", {"openinference.span.kind": "CHAIN"}, at=(0, 9))
    called = {"openinference.span.kind": "TOOL", "tool.name": "add", "input.value": '{"kwargs": {"a": 1}}'}
    outer = span("FunctionTool.__call__", called, parent=root, at=(5, 8))
    prepare = span("OpenAI._prepare_chat_with_tools", LLM, parent=root, at=(1, 2))
    call = span("OpenAI.chat", LLM | {"llm.token_count.prompt": 9}, parent=root, at=(3, 4))
    load([root, prepare, call, outer, span("FunctionTool.call", called, parent=outer, at=(6, 7))])
    assert sql("SELECT input_tokens FROM sessions") == [(9,)]
    assert sql("SELECT arguments FROM tool_calls") == [('{"a":1}',)]


@pytest.mark.parametrize(
    ("model", "reply", "calls"),
    [
        (None, "Other", 2),
        (None, None, 2),
        ("gpt-4o", "Other", 2),
        ("gpt-4o-mini", "Same", 2),
        (None, "Same\n", 1),
        ("openai/gpt-4o-2024-08-06", None, 1),
    ],
)
def test_a_call_without_tokens_is_one_with_its_neighbour_only_by_model_or_reply(model, reply, calls):
    root = span("agent", AGENT, at=(0, 9))
    beside = chat(None, reply, {"gen_ai.request.model": model}, parent=root, at=(1, 8))
    load([root, chat("Hi", "Same", used(10, 1), parent=root, at=(2, 7))], request([beside], scope="other"))
    assert sql("SELECT count(*), sum(input_tokens) FROM model_calls") == [(calls, 10)]


@pytest.mark.parametrize(
    ("reply", "usage", "inner_usage", "calls"),
    [
        ("Hello!", used(10, 1), {}, [("claude", False, 10), ("gpt-4o", True, None)]),
        ("Hello!", {}, {}, [("claude", False, None), ("gpt-4o", True, None)]),
        (None, used(10, 1), {}, [("claude", False, 10), ("gpt-4o", True, None)]),
        (None, {}, {}, [("gpt-4o", True, None)]),
        (None, used(10, 1), used(10, 1), [("gpt-4o", True, 10)]),
    ],
)
def test_a_fallback_around_a_failed_call_is_a_call_of_its_own(reply, usage, inner_usage, calls):
    outer = chat("Hi", reply, usage | {"gen_ai.request.model": "claude"}, at=(0, 9))
    load([outer, chat("Hi", None, inner_usage, parent=outer, at=(1, 2), failed=True)])
    assert sql("SELECT model, failed, input_tokens FROM model_calls ORDER BY 1") == calls
    assert sql("SELECT input, output FROM traces") == [("Hi", reply)]


@pytest.mark.parametrize(("reply", "facts"), [("Hel", {}), (None, {"gen_ai.response.id": "r1"})])
def test_a_stream_that_was_left_early_is_one_call_with_the_span_around_it(reply, facts):
    outer = chat("Hi", "Hel", at=(0, 9))
    load([outer, chat("Hi", reply, facts, parent=outer, at=(1, 2), failed=True)])
    assert sql("SELECT count(*) FROM model_calls") == [(1,)]


@pytest.mark.parametrize(
    ("scope", "returned", "reply"),
    [
        ("spanvet", {"spanvet.output": '["Draft.",["a source"]]'}, "Draft"),
        ("spanvet", {"spanvet.output": '["Draft",0.9]'}, "Draft"),
        ("spanvet", {"spanvet.output": "<JSONResponse>"}, "Draft"),
        ("spanvet", {"spanvet.output": '["tea","milk"]'}, '["tea","milk"]'),
        ("spanvet", {"spanvet.output": "<DONE>"}, "<DONE>"),
        ("spanvet", {"gen_ai.output.messages": [said("assistant", '["a",[1]]')]}, '["a",[1]]'),
        ("spanvet", {"gen_ai.output.messages": [said("assistant", "")]}, ""),
        ("other", {"gen_ai.output.messages": [said("assistant", "")]}, "Draft"),
    ],
)
def test_what_an_agent_returns_is_its_reply_only_if_it_is_text(scope, returned, reply):
    root = span("agent", AGENT | returned, at=(0, 9))
    load(request([root, chat("Hi", "Draft", parent=root, at=(1, 2))], scope=scope))
    assert sql("SELECT output FROM traces") == [(reply,)]


def test_a_turn_whose_last_call_failed_has_no_reply():
    root = span("agent", AGENT, at=(0, 9))
    load([root, chat("Hi", "billing", parent=root, at=(1, 2)), chat("Hi", parent=root, at=(3, 4), failed=True)])
    assert sql("SELECT input, output FROM traces") == [("Hi", None)]


def test_a_guardrail_and_a_title_are_counted_but_are_not_the_conversation():
    root = span("handle", at=(0, 9))
    guard = span("check", {"openinference.span.kind": "GUARDRAIL", "output.value": "ok"}, parent=root, at=(1, 2))
    calls = [
        chat("Is this safe? Hi", "safe", used(1, 1), parent=guard, at=(1, 2)),
        chat("Hi", "Hello!", used(10, 1), parent=root, at=(3, 4)),
        chat("Name this chat", "Greeting", used(100, 1), name="generateTitle", parent=root, at=(5, 6)),
    ]
    load([root, guard, *calls])
    assert sql("SELECT input, output, input_tokens FROM traces") == [("Hi", "Hello!", 111)]
    assert sql("SELECT content FROM messages ORDER BY position") == [("Hi",), ("Hello!",)]


def test_a_guardrail_around_the_only_call_holds_the_conversation():
    guard = span("guard", {"openinference.span.kind": "GUARDRAIL"}, at=(0, 9))
    load([guard, chat("Hi", "Hello!", parent=guard, at=(1, 2))])
    assert sql("SELECT input, output FROM traces") == [("Hi", "Hello!")]


def test_of_several_choices_the_first_is_the_reply():
    both = json.dumps([said("assistant", "One"), said("assistant", "Two")])
    listed = chat(attributes={"gen_ai.request.choice.count": 2, "gen_ai.output.messages": both})
    texts = {f"llm.output_messages.{index}.message.content": text for index, text in enumerate(["One", "Two"])}
    flat = span("llm", LLM | texts | {"llm.invocation_parameters": '{"n": 2}'})
    events = chat()
    for index, text in enumerate(["One", "Two"]):
        events.events.add(name="gen_ai.choice", attributes=key_values({"index": index, "message": text}))
    load([listed, flat, events])
    assert sql("SELECT output FROM traces") == [("One",)] * 3


@pytest.mark.parametrize(
    "reply",
    [
        [{"role": "MessageRole.ASSISTANT", "content": "No."}],
        [{"parts": [{"text": "No."}]}],
        [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}],
        [{"role": "assistant", "parts": [{"type": "reasoning", "content": "Hm"}, {"type": "text", "content": "No."}]}],
        {"output": {"message": {"role": "assistant", "content": [{"text": "No."}]}}},
    ],
)
def test_a_reply_in_a_less_common_shape_is_read(reply):
    load([chat(attributes={"gen_ai.output.messages": json.dumps(reply)})])
    assert sql("SELECT output FROM traces") == [("No.",)]


def test_messages_listed_as_events_in_one_attribute_are_read():
    events = [{"role": "user", "content": "Hi"}, {"index": 0, "message": {"role": "assistant", "content": "Hello!"}}]
    load(request([chat(attributes={"events": json.dumps(events)})], scope="pydantic-ai"))
    assert sql("SELECT input, output FROM traces") == [("Hi", "Hello!")]


def test_json_cut_by_a_length_limit_is_truncated_and_hides_no_call():
    load([chat(attributes={"gen_ai.output.messages": json.dumps([ASKING])[:70]})])
    assert sql("SELECT tools_known, (SELECT truncated FROM steps) FROM traces") == [(False, True)]
    load([tool({"gen_ai.tool.call.arguments": '{"id": 7, "why": "bro'}), tool({"gen_ai.tool.call.arguments": "{}"})])
    assert sql("SELECT truncated FROM steps WHERE kind = 'tool' ORDER BY trace_id") == [(True,), (False,)]
    assert sql("SELECT arguments FROM tool_calls ORDER BY trace_id") == [(None,), ("{}",)]


def test_hidden_arguments_are_unknown_and_not_empty():
    call = "llm.output_messages.0.message.tool_calls.0.tool_call.function."
    load([span("llm", LLM | {call + "name": "refund", call + "arguments": "__REDACTED__"})])
    assert sql("SELECT name, arguments FROM tool_calls") == [("refund", None)]


def calls_at(times):
    rows = [(index, scope, start, start + length) for index, (scope, start, length) in enumerate(times)]
    calls = pl.DataFrame(rows, ["id", "scope", "start_ns", "end_ns"], orient="row")
    return rows, calls.with_columns(name=pl.lit("f"), model=pl.lit("m"), input_tokens=1)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 99), st.integers(-1, 70)), min_size=1, max_size=30))
def test_twins_are_all_pairs_that_share_half_of_the_shorter_call(times):
    rows, calls = calls_at(times)
    expected = {
        (one, other)
        for one, scope, start, end in rows
        for other, other_scope, began, ended in rows
        if scope != other_scope and 2 * (min(end, ended) - max(start, began)) >= min(end - start, ended - began) >= 0
    }
    assert set(repeats.twins(calls, ["name"]).select("id", "id_twin").rows()) == expected


def test_equal_calls_far_apart_in_time_are_never_compared():
    _, calls = calls_at([(scope, 1000 * index, 100) for index in range(2000) for scope in "ab"])
    assert len(repeats._simultaneous(calls, ["name"])) <= 2 * len(calls)
