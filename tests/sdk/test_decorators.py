import asyncio
import dataclasses
import functools
import inspect
import pickle
import typing

import pytest

import spanvet
from spanvet.errors import SpanvetError
from spanvet.sdk._call import Call

ARGUMENTS, RESULT = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"


def test_a_turn_is_one_tree_in_its_session(traced):
    @spanvet.tool(read_only=True)
    def get_order(order_id: str, verbose=False):
        """Look up
        an order.

        Args: ...
        """
        return {"status": "shipped"}

    @spanvet.step
    def summarise(text):
        return text.upper()

    @spanvet.agent(name="support")
    def answer(user_id, message):
        return summarise(get_order("A1")["status"])

    with spanvet.session(17):
        assert answer("u1", "Where is A1?") == "SHIPPED"

    tool, step, agent = traced.spans()
    assert tool == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "get_order",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.description": "Look up an order.",
        "spanvet.tool.read_only": True,
        "gen_ai.conversation.id": "17",
        ARGUMENTS: '{"order_id":"A1"}',
        RESULT: '{"status":"shipped"}',
    }
    assert step == {
        "spanvet.span.kind": "step",
        "spanvet.input": "shipped",
        "spanvet.output": "SHIPPED",
        "gen_ai.conversation.id": "17",
    }
    assert (agent["gen_ai.operation.name"], agent["gen_ai.agent.name"]) == ("invoke_agent", "support")
    assert agent.json("gen_ai.input.messages") == [
        {"role": "user", "parts": [{"type": "text", "content": "Where is A1?"}]}
    ]
    assert agent.text("output") == "SHIPPED"
    assert [span.name for span in (tool, step, agent)] == [
        "execute_tool get_order",
        "summarise",
        "invoke_agent support",
    ]
    assert tool.parent == step.parent == agent.id
    assert not agent.parent


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"whatever": "hi", "retries": 3}, "hi"),
        ({"session_id": "s", "what": "hi"}, "hi"),
        ({"language": "de", "question": "hi"}, "hi"),
        ({"history": [{"role": "user", "content": "old"}], "message": "hi"}, "hi"),
        ({"history": [("user", "old"), ("assistant", "Yes")], "whatever": "hi"}, "hi"),
        ({"history": [("user", "hi")], "tone": "kind"}, "hi"),
        ({"turns": [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "hi"}]}, "hi"),
        ({"state": {"messages": [("human", "hi")]}}, "hi"),
        ({"city": "Oslo", "country": "Norway"}, None),
        ({"ticket_id": "T1", "urgent": True}, None),
        ({"staff": [{"role": "user", "name": "Ann"}]}, None),
    ],
)
def test_an_agent_reports_the_users_text_only_where_it_is_evident(traced, arguments, text):
    spanvet.agent(lambda **_: {"done": True})(**arguments)
    span = traced.one()
    assert span.json("spanvet.output") == {"done": True}
    if text:
        assert span.text("input") == text
    else:
        assert "gen_ai.input.messages" not in span
        assert span.json("spanvet.input") == arguments


@pytest.mark.parametrize(("ended", "is_in_turn"), [(None, True), ("new", True), ("old", False)])
def test_the_end_of_another_session_is_no_part_of_this_turn(traced, ended, is_in_turn):
    with spanvet.session("new"):
        spanvet.agent(lambda: spanvet.end_session(ended))()
    end, turn = traced.spans()
    assert (end.session, end.trace == turn.trace) == (ended or "new", is_in_turn)


@pytest.mark.parametrize("blank", ["None", "unknown"])
def test_traces_with_a_blank_session_id_are_drawn_one_by_one(traced, blank):
    traced.configure(share=0.5)
    with spanvet.session(blank):
        for _ in range(60):
            spanvet.step(len)("x")
    assert 0 < len(traced.spans()) < 60


def test_tool_arguments_are_named_without_the_instance_or_a_frameworks_context(traced):
    @dataclasses.dataclass
    class RunContext:
        tool_call_id: str

    class Shop:
        @spanvet.tool
        def search(self, ctx, query, /, *more, config: "RunnableConfig", **filters):  # noqa: F821
            return None

    Shop().search(RunContext("call-9"), "lamp", 1, 2, config={"thread": 1}, colour="red")
    span = traced.one()
    assert span.json(ARGUMENTS) == {"query": "lamp", "more": [1, 2], "colour": "red"}
    assert (span[RESULT], span["gen_ai.tool.call.id"], span["spanvet.tool.read_only"]) == ("null", "call-9", False)


@pytest.mark.parametrize("kind", [staticmethod, classmethod])
@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("streams", [True, False])
def test_static_and_class_methods_work_in_either_order(traced, kind, outside, streams):
    def static(n):
        return [n]

    def on_class(cls, n):
        return [n]

    def static_stream(n):
        yield n

    def stream_on_class(cls, n):
        yield n

    function = [[static, on_class], [static_stream, stream_on_class]][streams][kind is classmethod]

    class Shop:
        method = spanvet.tool(kind(function)) if outside else kind(spanvet.tool(function))

    assert list(Shop.method(1)) == list(Shop().method(1)) == [1]
    assert [(span[ARGUMENTS], span[RESULT]) for span in traced.spans()] == [('{"n":1}', "[1]")] * 2


@spanvet.tool
def plain(a: int, *, b: "str" = "x") -> int:
    """Doc."""


@spanvet.agent
async def coroutine(a: int, *, b: "str" = "x") -> int:
    """Doc."""


@spanvet.model
def generator(a: int, *, b: "str" = "x") -> int:
    """Doc."""
    yield


@spanvet.step
async def async_generator(a: int, *, b: "str" = "x") -> int:
    """Doc."""
    yield


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
def test_a_decorated_function_looks_like_the_original(function):
    original = function.__wrapped__
    for look in (
        inspect.signature,
        inspect.getdoc,
        inspect.getsource,
        inspect.isfunction,
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
        typing.get_type_hints,
    ):
        assert look(function) == look(original)
    assert (function.__name__, function.__module__) == (original.__name__, original.__module__)
    assert pickle.loads(pickle.dumps(function)) is function


def test_partials_and_callable_objects(traced):
    class Search:
        async def __call__(self, query):
            return "found"

    def count(start, stop):
        yield from range(start, stop)

    assert asyncio.run(spanvet.tool(Search())("lamp")) == "found"
    assert list(spanvet.tool(functools.partial(count, 1))(3)) == [1, 2]
    assert [(span["gen_ai.tool.name"], span[ARGUMENTS], span[RESULT]) for span in traced.spans()] == [
        ("Search", '{"query":"lamp"}', "found"),
        ("count", '{"stop":3}', "[1,2]"),
    ]


def test_an_async_function_hidden_by_another_decorator_is_awaited_in_its_span(traced):
    async def fetch():
        spanvet.step(name="inner")(lambda: None)()
        return "page"

    assert asyncio.run(spanvet.tool(name="fetch")(lambda: fetch())()) == "page"
    inner, tool = traced.spans()
    assert (inner.parent, tool[RESULT]) == (tool.id, "page")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


@pytest.mark.parametrize(
    "error", [KeyError("A9"), Frozen(3), KeyboardInterrupt(), StopIteration(), Unprintable()], ids=type
)
def test_the_same_error_comes_out_and_marks_the_span(traced, error):
    @spanvet.tool
    def fail():
        raise error

    with pytest.raises(type(error)) as raised, spanvet.session("s"):
        fail()
    span = traced.one()
    assert raised.value is error
    assert span.failed
    assert span["error.type"].endswith(type(error).__name__)
    assert RESULT not in span
    assert "in fail" in span.events[0]["exception.stacktrace"]


def test_a_tool_cancelled_by_a_time_out_has_failed(traced):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(spanvet.tool(asyncio.sleep)(60), 0.01))
    assert traced.one()["error.type"] == "asyncio.exceptions.CancelledError"


def test_interleaved_runs_keep_their_own_parents_and_sessions(traced):
    @spanvet.tool
    async def look_up(key):
        await asyncio.sleep(0)

    @spanvet.agent
    async def answer(message):
        await asyncio.sleep(0)
        await look_up(message)

    async def chat(name):
        with spanvet.session(name):
            await answer(name)

    async def main():
        await asyncio.gather(chat("a"), chat("b"))

    asyncio.run(main())
    for name in "ab":
        tool, agent = [span for span in traced.spans() if span.session == name]
        assert (tool.json(ARGUMENTS), tool.parent, agent.parent) == ({"key": name}, agent.id, b"")
    assert len({span.trace for span in traced.spans()}) == 2


def test_the_innermost_session_counts_and_a_missing_id_changes_nothing(traced):
    note = spanvet.step(lambda: None)
    with spanvet.session("outer"):
        with spanvet.session("inner"):
            note()
        with spanvet.session(None):
            note()
    note()
    assert [span.session for span in traced.spans()] == ["inner", "outer", None]


def test_a_span_crowded_with_attributes_keeps_its_session_and_usage(run, listener):
    run("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())  # with the usual limit of 128 attributes
        spanvet.init()
        flattened = {f"llm.messages.{n}.{field}": "x" for n in range(70) for field in ("role", "content")}

        @spanvet.model
        def complete(messages):
            trace.get_current_span().set_attributes(flattened)
            return {"role": "assistant", "content": "hi", "usage": {"input_tokens": 9, "output_tokens": 2}}

        with spanvet.session("s"):
            complete([{"role": "user", "content": str(n)} for n in range(70)])
            trace.get_tracer("library").start_span("foreign", attributes=flattened).end()
    """)
    own, foreign = listener.spans
    assert (own.session, own["gen_ai.operation.name"], own["gen_ai.usage.input_tokens"]) == ("s", "chat", 9)
    assert len(own.json("gen_ai.input.messages")) == 70
    assert foreign.session == "s"
    assert own.proto.dropped_attributes_count and foreign.proto.dropped_attributes_count


def test_without_init_decorated_functions_just_run(monkeypatch):
    monkeypatch.setattr(Call, "processor", None)

    async def main():
        return await coroutine(1), [item async for item in async_generator(1)]

    with spanvet.session("s"):
        assert (plain(1), list(generator(1)), asyncio.run(main())) == (None, [None], (None, [None]))
    assert spanvet.flush()


def test_misuse_says_what_to_write():
    class FrameworkTool:
        name = description = "x"
        __call__ = print

    with pytest.raises(SpanvetError, match=r"Write @spanvet.tool\(name='search'\)"):
        spanvet.tool("search")
    with pytest.raises(SpanvetError, match="under the other decorators"):
        spanvet.tool(FrameworkTool())
    with pytest.raises(SpanvetError, match="Decorate a method of FrameworkTool"):
        spanvet.agent(FrameworkTool)
