import asyncio

import openai
import pytest
from starlette.background import BackgroundTask

import spanvet
from sdk import scripted
from sdk.scripted import assert_is_the_scripted_reply

QUESTION = [{"role": "user", "content": "Where is A1?"}]


@pytest.mark.parametrize("reply", [scripted.CHAT, scripted.RESPONSE, scripted.ANTHROPIC])
def test_whole_replies(traced, reply):
    assert spanvet.model(lambda: reply)() is reply
    assert_is_the_scripted_reply(traced.one())


@pytest.mark.parametrize("stream", [scripted.CHAT_STREAM, scripted.RESPONSE_STREAM, scripted.ANTHROPIC_STREAM])
def test_streamed_replies(traced, stream):
    @spanvet.model
    def complete():
        yield from stream

    assert list(complete()) == stream
    assert_is_the_scripted_reply(traced.one())


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_clients_own_objects_come_back_and_are_read(traced, model_server, stream):
    options = {"base_url": f"{model_server.url}/v1", "api_key": "made-up"}

    async def main():
        async with openai.AsyncOpenAI(**options) as client:
            reply = await spanvet.model(client.responses.create)(model="m", input="Where is A1?", stream=stream)
            return [event async for event in reply] if stream else reply

    with openai.OpenAI(**options) as client:
        reply = spanvet.model(client.chat.completions.create)(model="m", messages=QUESTION, stream=stream)
        assert type(reply) is (openai.Stream if stream else openai.types.chat.ChatCompletion)
        assert not stream or len(list(reply)) == len(scripted.CHAT_STREAM)
    asyncio.run(main())

    spans = [span for span in traced.spans() if span.name == "chat m"]
    assert len(spans) == 2
    for span in spans:
        assert span.text("input") == "Where is A1?"
        assert_is_the_scripted_reply(span)


def test_a_stream_closed_early_has_what_came_and_no_usage(traced, model_server):
    with openai.OpenAI(base_url=f"{model_server.url}/v1", api_key="made-up") as client:
        with spanvet.model(client.chat.completions.create)(model="m", messages=QUESTION, stream=True) as stream:
            next(stream)
        assert stream.response.is_closed
    span = traced.one()
    assert span.text("output") == "It "
    assert not [key for key in span if "usage" in key]


def test_an_anthropic_stream_cut_short_has_no_output_count(traced):
    list(spanvet.model(lambda: (event for event in scripted.ANTHROPIC_STREAM[:3]))())
    span = traced.one()
    assert (span["gen_ai.usage.input_tokens"], span["gen_ai.usage.cache_write.input_tokens"]) == (100, 30)
    assert "gen_ai.usage.output_tokens" not in span


def test_a_gateway_that_gives_both_cache_counts_is_not_counted_twice(traced):
    usage = {"prompt_tokens": 100, "completion_tokens": 7, "cache_read_input_tokens": 60}
    spanvet.model(lambda: scripted.CHAT | {"usage": usage})()
    assert_is_the_scripted_reply(traced.one())


def test_plain_text_leaves_out_what_is_unknown(traced):
    spanvet.model(lambda prompt: "Fine.")("How are you?")
    span = traced.one("chat")
    assert set(span) == {"gen_ai.operation.name", "gen_ai.input.messages", "gen_ai.output.messages"}
    assert (span.text("input"), span.text("output")) == ("How are you?", "Fine.")


def test_a_setting_beside_a_history_is_no_message(traced):
    spanvet.model(lambda **_: "ok")(messages=[*QUESTION, {"role": "assistant", "content": "It"}], tool_choice="auto")
    assert traced.one().text("input") == "It"


@pytest.mark.parametrize("field", ["message", "delta"])
def test_several_choices_are_marked_as_alternatives(traced, field):
    choices = [{"index": index, field: {"content": text}} for index, text in enumerate(["Yes", "No"])]
    spanvet.model(lambda: {"choices": choices})()
    assert traced.one().get("gen_ai.request.choice.count") == 2


def test_where_the_models_name_comes_from(traced):
    class Client:
        model = "of-instance"

        @spanvet.model
        def ask(self, prompt, model=None):
            return ""

    Client().ask("q")
    Client().ask("q", "passed")
    spanvet.model(name="declared")(lambda prompt: "")("q")
    spanvet.model(lambda prompt, model="default": "")("q")
    assert [span["gen_ai.request.model"] for span in traced.spans()] == ["of-instance", "passed", "declared", "default"]


@pytest.mark.parametrize(
    "history",
    [
        [scripted.CHAT["choices"][0]["message"], {"role": "tool", "tool_call_id": "call-1", "content": "shipped"}],
        [*scripted.RESPONSE["output"], {"type": "function_call_output", "call_id": "call-1", "output": "shipped"}],
        [
            {"role": "assistant", "content": scripted.ANTHROPIC["content"]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call-1", "content": "shipped"}]},
        ],
    ],
)
def test_a_request_with_tool_calls_in_its_history(traced, history):
    schema = {"properties": {"password": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "a", "parameters": schema}}, {"name": "b", "input_schema": {}}]
    spanvet.model(lambda **_: "ok")(messages=QUESTION + history, system="Be brief.", tools=tools, max_tokens=50)

    span = traced.one()
    parts = [(message["role"], part) for message in span.json("gen_ai.input.messages") for part in message["parts"]]
    arguments = {"order_id": "A1", "password": "[masked]"}
    assert parts == [
        ("user", {"type": "text", "content": "Where is A1?"}),
        ("assistant", {"type": "text", "content": "It shipped."}),
        ("assistant", {"type": "tool_call", "id": "call-1", "name": "get_order", "arguments": arguments}),
        ("tool", {"type": "tool_call_response", "id": "call-1", "response": "shipped"}),
    ]
    assert span.json("gen_ai.system_instructions") == [{"type": "text", "content": "Be brief."}]
    assert [(tool["name"], tool["parameters"]) for tool in span.json("gen_ai.tool.definitions")] == [
        ("a", schema),
        ("b", {}),
    ]
    assert span["gen_ai.request.max_tokens"] == 50


def test_usage_is_kept_when_content_is_not(traced):
    traced.configure(capture_content=False)
    list(spanvet.model(lambda messages: (chunk for chunk in scripted.CHAT_STREAM))(QUESTION))
    assert traced.one()["gen_ai.usage.input_tokens"] == 100
    assert not traced.saw("order_id")
    assert not traced.saw("shipped")


def test_an_agent_that_passes_on_a_models_reply_reports_no_usage_of_its_own(traced):
    spanvet.agent(lambda: scripted.CHAT)()
    span = traced.one()
    assert span.text("output") == "It shipped."
    assert not [key for key in span if "usage" in key]


def test_a_returned_async_stream_is_closed_by_a_background_task(traced):
    closed = []

    async def pieces():
        yield "Hi"

    class AsyncStream:
        def __init__(self):
            self._iterator = pieces()

        async def close(self):
            closed.append(type(self))

    asyncio.run(BackgroundTask(spanvet.model(lambda: AsyncStream())().close)())
    assert closed == [AsyncStream]
    assert not traced.one().failed
