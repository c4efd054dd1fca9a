import socket
import subprocess
import sys
import threading
from email.utils import formatdate
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from chat_server import MODEL, SILENCE, Raw, chat_server, completion, in_turn, refused
from spanvet import models
from spanvet.errors import SpanvetError
from spanvet.models import CapReachedError, Chat, ChatModel, EndpointError, Meter
from spanvet.store.cache import Cache

GOOD = '{"why": "fine", "verdict": "pass"}'
PRICES = {MODEL: {"input": 1.0, "output": 10.0}}  # so a call of the test server costs $0.002


class Shape(BaseModel):
    why: str
    verdict: Literal["pass", "fail"]


@pytest.fixture
def server():
    with chat_server(lambda body: GOOD) as running:
        yield running


@pytest.fixture
def clock(monkeypatch):
    """Time passes only while a chat waits."""

    class Clock(threading.Event):
        now = 0.0

        def wait(self, timeout=None):
            Clock.now += timeout

        @staticmethod
        def monotonic():
            return Clock.now

        @staticmethod
        def time():
            return 1e9 + Clock.now

    monkeypatch.setattr(models, "time", Clock)
    monkeypatch.setattr(models, "Event", Clock)
    return Clock


def question(text="Well?"):
    return [{"role": "system", "content": "Be fair."}, {"role": "user", "content": text}]


def chat(server, meter=None, cache=None, **settings):
    return Chat(ChatModel(**{**server.settings, **settings}), meter, cache)


def outcome(asking, text):
    try:
        return asking.ask(question(text), Shape).value.verdict
    except (CapReachedError, EndpointError) as error:
        return str(error)


def test_a_reply_has_its_value_its_model_and_its_cost(server):
    with chat(server, Meter(PRICES), parameters={"seed": 1}) as asking:
        reply = asking.ask(question(), Shape)
        assert asking.ask(question()).value == GOOD
    assert reply == models.Reply(Shape(why="fine", verdict="pass"), f"{MODEL}-2027-01-01", pytest.approx(0.002))
    assert (asking.meter.bill.calls, asking.meter.bill.cost_usd) == (2, pytest.approx(0.004))
    shaped, plain = server.requests
    assert shaped["response_format"]["json_schema"]["schema"]["additionalProperties"] is False
    assert '"verdict"' in shaped["messages"][0]["content"]
    assert plain == {"model": MODEL, "messages": question(), "seed": 1, "max_tokens": 4096, "temperature": 0}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"why": "a {nested {brace}", "verdict": "fail"}', "a {nested {brace}"),
        ('```json\n{"why": "two\nlines", "verdict": "fail"}\n```', "two\nlines"),
        (f'<think>{GOOD}</think> Here it is: {{"why": "\\ud83d", "verdict": "fail"}} Bye.', "?"),
    ],
)
def test_replies_that_can_be_read(server, text, why):
    server.answer = in_turn(text)
    assert chat(server).ask(question(), Shape).value == Shape(why=why, verdict="fail")


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ("{}", "does not fit (why: Field required; verdict: Field required)"),
        ("Yes, it passes.", "holds no JSON object"),
        ('{"quoted": ' + GOOD, "is not valid JSON"),
        (f'It says {GOOD}, but: {{"why": "no", "verdict": "fail"}}', "holds more than one JSON object"),
        ('{"why": "", "verdict": "fail", "verdict": "pass"}', "gives 'verdict' two values"),
        (f"<think>{GOOD}", "is empty"),
        (completion(GOOD, "length"), "was cut off at `max_output_tokens`"),
        (completion(None, refusal="I can't."), "is a refusal"),
        (completion(GOOD, "content_filter"), "is a refusal"),
    ],
)
def test_a_reply_that_cannot_be_read_is_asked_for_again_and_never_cached(server, answer, problem):
    server.answer = in_turn(answer, answer, answer, GOOD)
    asking = chat(server, Meter(PRICES), Cache(Path()))
    assert outcome(asking, "Well?") == f"the reply {problem}"
    assert problem in server.requests[1]["messages"][1]["content"]
    assert asking.ask(question(), Shape).cost_usd == pytest.approx(0.004)


def test_the_cache_is_by_question_and_model(server):
    first, again = (chat(server, Meter(PRICES), Cache(Path()), concurrency=n) for n in (1, 2))
    assert first.ask(question(), Shape) == again.ask(question(), Shape)
    assert (len(server.requests), again.meter.bill.reused, again.meter.bill.cost_usd) == (1, 1, 0)
    assert again.known(question("Other"), Shape) is None
    assert chat(server, cache=Cache(Path()), model="other").known(question(), Shape) is None


def openai_reasoning(body):
    if "max_tokens" in body:
        return refused(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
    return refused(400, "Unsupported value: 'temperature' does not support 0") if "temperature" in body else GOOD


def form(body):
    return body.get("response_format", {}).get("type")


@pytest.mark.parametrize(
    ("answer", "accepted"),
    [
        (openai_reasoning, lambda body: body["max_completion_tokens"] == 4096 and form(body) == "json_schema"),
        (
            lambda body: (
                refused(400, "This response_format type is unavailable") if form(body) == "json_schema" else GOOD
            ),
            lambda body: form(body) == "json_object",
        ),
        (lambda body: refused(422, "Invalid request") if form(body) else GOOD, lambda body: form(body) is None),
        (
            lambda body: refused(400, "System role not supported") if len(body["messages"]) > 1 else GOOD,
            lambda body: body["messages"][0]["content"].startswith("Be fair.") and form(body) == "json_schema",
        ),
    ],
)
def test_what_a_server_rejects_is_learnt_once(server, answer, accepted):
    server.answer = answer
    asking = chat(server)
    assert outcome(asking, "one") == "pass"
    server.requests.clear()
    assert outcome(asking, "two") == "pass"
    assert [accepted(body) for body in server.requests] == [True]


def test_a_question_that_is_too_long_spoils_no_other(server):
    too_long = refused(400, "The maximum context length is 8 tokens. Lower max_completion_tokens.")
    server.answer = lambda body: too_long if "long" in body["messages"][1]["content"] else GOOD
    asking = chat(server, concurrency=1)
    found = asking.each(lambda text: outcome(asking, text), ["long"] * 12 + ["short"])
    assert found == ["the server answered 400: the text is too long for the model"] * 12 + ["pass"]
    assert form(server.requests[-1]) == "json_schema"


@pytest.mark.parametrize(
    ("answer", "message", "most_requests"),
    [
        (refused(401, "Incorrect key: sk-ours"), "answered 401. Check the key", 1),
        (refused(404), "answered 404. Check `model`", 1),
        (refused(429, code="insufficient_quota"), "no credit left", 1),
        (refused(429, retry_after="3600"), "a wait of 3,600 seconds", 1),
        (refused(307, location="/elsewhere"), "answered 307", 1),
        (refused(400, "No such model for sk-ours"), r"rejects even a short test: .*No such model for \[masked]", 4),
        (Raw(200, "<html>", {"content-type": "text/html"}), "was no chat completion. Check `base_url`", 2),
    ],
)
def test_wrong_settings_stop_at_once(server, monkeypatch, answer, message, most_requests):
    monkeypatch.setenv("OUR_KEY", "sk-ours")
    server.answer = in_turn(answer)
    asking = chat(server, api_key_env="OUR_KEY", retries=0)
    with pytest.raises(SpanvetError, match=message) as raised:
        asking.each(lambda number: outcome(asking, str(number)), range(500))
    assert len(server.requests) <= most_requests
    assert "sk-ours" not in str(raised.value)


def test_a_server_that_is_not_there_or_goes_down_stops_the_work(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SpanvetError, match="could not be reached"):
            chat(server, base_url=f"http://127.0.0.1:{unused.getsockname()[1]}", retries=0).ask(question())
    server.answer = in_turn(GOOD, refused(503))
    asking = chat(server, retries=0, concurrency=2)
    with pytest.raises(SpanvetError, match="is not available: the server answered 503"):
        asking.each(lambda number: outcome(asking, str(number)), range(500))
    assert len(server.requests) < 12


def test_a_key_goes_only_to_its_own_endpoint(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "for-the-default")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: for-the-default\nauthorization: for-the-default")
    monkeypatch.setenv("OUR_KEY", "ours\n")
    chat(server).ask(question())
    chat(server, api_key_env="OUR_KEY").ask(question())
    assert "for-the-default" not in "".join(map(str, server.headers))
    assert server.headers[1]["authorization"] == "Bearer ours"
    monkeypatch.setenv("OPENAI_BASE_URL", server.settings["base_url"])
    chat(server, base_url=None).ask(question())
    assert server.headers[2]["x-gateway-key"] == "for-the-default"
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(SpanvetError, match="needs a key in the environment variable OPENAI_API_KEY"):
        chat(server, base_url=None).ask(question())


def test_retries_wait_as_long_as_the_server_asks(server, clock):
    times, date = [], formatdate(1e9 + 30, usegmt=True)
    waits = [{"retry_after": "7"}, {"retry_after_ms": "1500"}, {"retry_after": date}, {"retry_after": "soon"}]
    answers = in_turn(*(refused(429, **wait) for wait in waits), GOOD)
    server.answer = lambda body: times.append(clock.now) or answers(body)
    assert outcome(chat(server), "Well?") == "pass"
    assert times[:4] == [0, 7, 8.5, 30]
    assert 34 <= times[4] <= 35


@pytest.mark.parametrize(("limit", "gap"), [({"requests_per_minute": 20}, 3), ({"tokens_per_minute": 600}, 10)])
def test_rate_limits_space_the_requests(server, clock, limit, gap):
    times = []
    server.answer = lambda body: times.append(clock.now) or GOOD
    asking = chat(server, **limit)
    for _ in range(3):
        asking.ask([{"role": "user", "content": "x" * 350}])
    assert times == [0, gap, 2 * gap]


def test_concurrency_is_used_and_bounded(server):
    together, under_way, counts = threading.Barrier(3, timeout=30), [], []

    def answer(body):
        under_way.append(None)
        counts.append(len(under_way))
        together.wait()
        under_way.pop()
        return GOOD

    asking = chat(server, concurrency=3)
    asking.ask(question())
    server.answer = answer
    threads = [threading.Thread(target=asking.ask, args=[question()]) for _ in range(12)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert (len(counts), max(counts)) == (12, 3)


def test_the_cap_is_never_passed_and_little_of_it_is_left(server):
    asking = chat(server, Meter(PRICES, cap_usd=0.03), max_output_tokens=100)
    found = asking.each(lambda number: outcome(asking, f"{number:01000}"), range(40))
    assert set(found) == {"pass", "The spending cap of $0.03 leaves no room for another call."}
    assert found.count("pass") == len(server.requests) == 14
    assert asking.meter.bill.cost_usd == pytest.approx(0.028)


def test_a_cap_needs_a_price(server):
    with pytest.raises(SpanvetError, match=f"needs the price of {MODEL}"):
        chat(server, Meter(cap_usd=1)).ask(question())
    assert not server.requests
    assert chat(server).ask(question()).cost_usd is None
    assert chat(server, model="gpt-4o-mini").ask(question()).cost_usd == pytest.approx(0.00015 + 0.00006)


def test_calls_that_no_server_counted_are_estimated(server):
    server.answer = in_turn(SILENCE, completion(GOOD, usage=None))
    asking = chat(server, Meter(PRICES), timeout_seconds=1)
    asking.ask([{"role": "user", "content": "x" * 3500}])
    assert (asking.meter.bill.estimated, asking.meter.bill.input_tokens) == (2, 2000)


def test_its_calls_are_not_traced(server):
    program = f"""
import os, openai, spanvet
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from spanvet.models import Chat, ChatModel

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
spanvet.init(service="shop", endpoint={server.settings["base_url"]!r})
chat, messages = Chat(ChatModel(**{server.settings})), {question()}
chat.ask(messages), chat.each(chat.ask, [messages] * 3)
print(len(exporter.get_finished_spans()))
client = openai.OpenAI(base_url=chat.model.url, api_key="none")
client.chat.completions.create(model="agent", messages=messages)
print(len(exporter.get_finished_spans()), flush=True)
os._exit(0)  # the chat server is no receiver to flush to
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["0", "1"]
