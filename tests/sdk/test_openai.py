from sdk.scripted import assert_is_the_scripted_reply

ASK = """
        import openai
        client = openai.OpenAI()
        question = [{"role": "user", "content": "Where is A1?"}]
        client.chat.completions.create(model="m", messages=question)
"""


def test_every_way_to_call_is_traced_and_only_spanvet_sees_the_content(run, listener, new_listener, model_server):
    theirs = new_listener()
    done = run(
        """
        import asyncio, sys
        spanvet.init()
        spanvet.init()
        assert "openai" not in sys.modules
        import openai
        assert not any("CAPTURE" in name for name in os.environ)

        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter(os.environ["THEIRS"])))
        trace.set_tracer_provider(provider)

        question = [{"role": "user", "content": "Where is A1?"}]

        @spanvet.agent
        async def answer():
            client, async_client = openai.OpenAI(), openai.AsyncOpenAI()
            client.chat.completions.create(model="m", messages=question)
            list(client.chat.completions.create(model="m", messages=question, stream=True))
            client.responses.create(model="m", input=question)
            list(client.responses.create(model="m", input=question, stream=True))
            await async_client.responses.create(model="m", input="Where is A1?")
            async for _ in await async_client.chat.completions.create(model="m", messages=question, stream=True):
                pass
            try:
                client.chat.completions.create(model="refusing", messages=question)
            except openai.BadRequestError:
                pass
            await async_client.close()

        with spanvet.session("s"):
            asyncio.run(answer())
        """,
        THEIRS=f"{theirs.url}/v1/traces",
        **model_server.env,
    )
    assert done.stderr == ""
    *calls, refused, agent = listener.spans
    assert len(calls) == 6
    for call in calls:
        assert (call.name, call.parent, call.session, call.text("input")) == ("chat m", agent.id, "s", "Where is A1?")
        assert_is_the_scripted_reply(call)
    assert refused.failed
    assert "Cannot answer" in refused.proto.status.message

    assert [span.get("gen_ai.usage.input_tokens") for span in theirs.spans] == [100] * 6 + [None] * 2
    assert theirs.one("chat refusing").failed
    assert not any(map(theirs.saw, ["Where is", "shipped", "hunter2"]))


def test_a_client_made_before_init_is_traced_and_may_sit_under_a_model_decorator(run, listener, model_server):
    run(
        ASK
        + """
        spanvet.init(capture_content=False)

        @spanvet.model
        def ask(messages):
            return client.chat.completions.create(model="m", messages=messages, stream=True)

        assert len(list(ask(question))) == 6
        """,
        **model_server.env,
    )
    inner, outer = listener.one("chat m"), listener.one("chat")
    assert inner.parent == outer.id
    assert inner["gen_ai.usage.input_tokens"] == outer["gen_ai.usage.input_tokens"] == 100
    assert not listener.saw("Where is")


def test_the_applications_own_instrumentation_is_not_doubled(run, listener, model_server):
    done = run(
        """
        spanvet.init()
        from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
        OpenAIInstrumentor().instrument()
        spanvet.init()
        """
        + ASK,
        OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="span_only",
        **model_server.env,
    )
    assert done.stderr == ""
    assert_is_the_scripted_reply(listener.one("chat m"))


def test_the_instrumentation_changes_no_request_and_raises_on_no_reply(run, listener, model_server):
    done = run(
        """
        import openai
        spanvet.init()
        create = openai.OpenAI().chat.completions.create
        calls = [{"id": "1", "type": "function", "function": {"name": "a", "arguments": "{}"}}]
        tools = [{"type": "function", "function": {"name": "a"}}]
        messages = iter([{"role": "assistant", "tool_calls": iter(calls)}])
        sent = create(model="echo", messages=messages, tools=iter(tools)).request
        assert (sent["messages"], sent["tools"]) == ([{"role": "assistant", "tool_calls": calls}], tools)

        create(model="loose", messages=[])
        chunks = list(create(model="loose", messages=[], stream=True))
        assert chunks[0].choices[0].index is None
        """,
        **model_server.env,
    )
    assert done.stderr == ""
    _, whole, streamed = listener.spans
    assert_is_the_scripted_reply(whole)
    assert_is_the_scripted_reply(streamed)


def test_a_stream_that_is_left_early_has_not_failed(run, listener, model_server):
    run(
        """
        import gc, openai
        spanvet.init()
        client = openai.OpenAI()

        def pieces():
            with client.chat.completions.create(model="m", messages=[], stream=True) as stream:
                yield from stream

        next(pieces())
        next(client.chat.completions.create(model="m", messages=[], stream=True))
        next(client.responses.create(model="m", input="Hi", stream=True))
        gc.collect()
        """,
        **model_server.env,
    )
    assert [span.failed for span in listener.spans] == [False] * 3
