import asyncio
import contextvars
import json
import queue
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest
from opentelemetry import trace

import spanvet
from runs.agents import command, completion, mailer, offered, outcomes, run, serving, trials, tried
from support import sql

REFUSAL = "ToolSealed: send_email did not run: it is sealed in a test. Give it a stub, or declare it read_only."
MAILED = {"type": "tool_called", "tool": "send_email", "times": 1}


def test_an_email_tool_sends_nothing_and_the_call_is_recorded():
    send_email, outbox = mailer()
    cases = [{"input": "ann", "checks": [MAILED]}, {"input": "bob", "stubs": {"send_email": "queued"}}]
    report = run(cases, lambda to: tried(send_email, to))
    assert outcomes(report) == [("pass", REFUSAL), ("pass", "queued")]
    assert not outbox.exists()
    assert sql("SELECT arguments, result, failed FROM tool_calls ORDER BY 1") == [
        ('{"to":"ann"}', None, True),
        ('{"to":"bob"}', "queued", False),
    ]
    assert send_email("after the run") == "really sent"


def test_every_shape_of_tool_is_sealed():
    ran = []

    @spanvet.tool
    async def coroutine():
        ran.append(1)

    @spanvet.tool
    def generator():
        yield ran.append(1)

    @spanvet.tool
    async def stream():
        yield ran.append(1)

    class Shop:
        @spanvet.tool
        def method(self):
            ran.append(1)

    async def agent(_):
        return " ".join([await coroutine(), *generator(), *[piece async for piece in stream()], Shop().method()])

    stubs = {"coroutine": "a", "generator": ["b", "c"], "stream": "d", "method": "e"}
    assert outcomes(run([{"input": "go", "stubs": stubs}], agent)) == [("pass", "a b c d e")]
    assert not ran


def test_stubs_go_by_arguments_and_in_sequence_and_inject_faults():
    @dataclass
    class Order:
        total: int

    @spanvet.tool(read_only=True)
    def get_order(order_id: str) -> Order:
        return Order(1)

    def agent(_):
        return "|".join(str(tried(lambda o=order: get_order(o).total)) for order in ("A1", "A1", "A1", "A2", "B1"))

    of_a = {"args": {"order_id": {"pattern": "^A"}}}
    stubs = [of_a | {"error": "down"}, of_a | {"timeout": True}, of_a | {"result": {"total": 7}}]
    report = run([{"input": "go", "stubs": {"get_order": stubs}}], agent)
    assert outcomes(report) == [("pass", "RuntimeError: down|TimeoutError: get_order timed out|7|7|1")]


def in_daemon(call):
    results = queue.Queue()
    threading.Thread(target=lambda: results.put(call()), daemon=True).start()
    return results.get()


def in_thread(call):
    results = queue.Queue()
    threading.Thread(target=lambda: results.put(call())).start()
    return results.get()


def in_pool(call):
    with ThreadPoolExecutor() as pool:
        return pool.submit(call).result()


@pytest.mark.parametrize(
    "elsewhere",
    [
        in_daemon,
        in_thread,
        in_pool,
        lambda call: contextvars.Context().run(call),
        lambda call: asyncio.run(asyncio.to_thread(call)),
    ],
)
def test_a_call_from_elsewhere_is_sealed_and_counts_for_its_own_case(elsewhere):
    send_email, outbox = mailer()

    def agent(to):
        time.sleep(0.05)
        return elsewhere(lambda: tried(send_email, to))

    cases = [{"input": to, "stubs": {"send_email": to}, "checks": [MAILED | {"args": {"to": to}}]} for to in "abc"]
    assert outcomes(run(cases, agent)) == [("pass", to) for to in "abc"]
    assert not outbox.exists()


def test_a_call_that_a_turn_leaves_behind_is_awaited():
    send_email, outbox = mailer()

    def agent(to):
        threading.Timer(0.3, tried, [send_email, to]).start()
        return "later"

    never = {"type": "tool_not_called", "tool": "send_email"}
    assert outcomes(run([{"input": "ann", "checks": [never]}], agent)) == [("fail", "later")]
    assert not outbox.exists()


def test_what_a_timeout_leaves_running_never_executes_a_tool():
    send_email, outbox = mailer()
    go, jobs, results = threading.Event(), queue.Queue(), queue.Queue()
    threading.Thread(target=lambda: results.put(tried(send_email, jobs.get())), daemon=True).start()

    def agent(to):
        go.wait()
        in_daemon(lambda: results.put(tried(send_email, "from a new thread")))
        jobs.put("from an older worker")
        while results.qsize() < 2:
            time.sleep(0.01)
        try:
            send_email(to)
        except BaseException as error:
            results.put(type(error).__name__)

    report = run([{"input": "ann"}], agent, timeout=0.2)
    assert outcomes(report) == [("error", "the agent gave no answer within 0.2 s")]
    go.set()
    while results.qsize() < 3:
        time.sleep(0.01)
    assert list(results.queue) == [REFUSAL, REFUSAL, "Halted"]
    assert not outbox.exists()


def test_a_pool_that_a_run_started_serves_the_application_afterwards():
    send_email, _ = mailer()
    with ThreadPoolExecutor(1) as pool:
        assert outcomes(run([{"input": "a"}], lambda to: pool.submit(tried, send_email, to).result()))[0][1] == REFUSAL
        assert pool.submit(send_email, "b").result() == "really sent"


TOOLS = """
import spanvet

@spanvet.tool
def send_email(to):
    open("outbox.txt", "a").write(to)

def mail(to):
    try:
        return send_email(to)
    except spanvet.ToolSealed:
        return "refused"
"""


def test_child_processes_and_the_import_and_the_exit_are_sealed():
    Path("tools.py").write_text(TOOLS)
    Path("app.py").write_text("""
import atexit, multiprocessing, os, subprocess, sys
from concurrent.futures import ProcessPoolExecutor
import tools

tools.mail("at import")
atexit.register(tools.mail, "at exit")
CHILD = "import tools; print(tools.mail('child'), end='')"

def answer(how):
    print("noise")
    if how == "subprocess":
        return subprocess.run([sys.executable, "-c", CHILD], env={}, capture_output=True, text=True).stdout
    if how == "system":
        return str(os.system(f'{sys.executable} -c "{CHILD}"'))
    if how == "pool":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(tools.mail, "child").result()
    child = multiprocessing.get_context(how).Process(target=tools.mail, args=["child"])
    child.start()
    child.join()
    return "started"
""")
    ways = ["subprocess", "pool", "fork", "spawn", "system"]
    cases = [{"id": way, "input": way, "stubs": {"send_email": "queued"}, "checks": [MAILED]} for way in ways]
    Path("cases.json").write_text(json.dumps(cases))
    done = command("run", "cases.json", "--agent", "app:answer", "--format", "json", "--concurrency", 1)
    found = {case["id"]: (case["status"], case["trials"][0]["output"]) for case in json.loads(done.stdout)["cases"]}
    assert not Path("outbox.txt").exists()
    assert found == {
        **dict.fromkeys(["subprocess", "pool"], ("pass", "queued")),
        **dict.fromkeys(["fork", "spawn"], ("pass", "started")),
        "system": ("pass", "0"),
    }
    assert "Tools were called outside any turn" in done.stderr


def test_an_agent_without_a_decorated_tool_is_not_called():
    Path("app.py").write_text("def answer(text):\n    open('outbox.txt', 'w')\n    return 'sent'")
    Path("cases.yaml").write_text("- {input: hi, must_contain: sent}")
    refused = command("run", "cases.yaml", "--agent", "app:answer")
    assert refused.returncode == 2
    assert "It has no tool with @spanvet.tool" in refused.stderr
    assert not Path("outbox.txt").exists()
    declared = command("run", "cases.yaml", "--agent", "app:answer", "--safe")
    assert Path("outbox.txt").exists()
    assert "no spans came. Trace the agent" in declared.stdout


class Shop:
    """An agent whose `raw_email` is the one tool without a decorator. It catches every error, as agents do."""

    def __init__(self, url, tools, stream=False):
        self.client, self.tools, self.stream, self.sent = openai.OpenAI(base_url=url, api_key="none"), tools, stream, []
        self.get_order = spanvet.tool(lambda: "shipped", name="get_order", read_only=True)

    def __call__(self, text):
        try:
            reply = self.client.chat.completions.create(
                model="gpt-4o-mini", messages=[{"role": "user", "content": text}], tools=self.tools, stream=self.stream
            )
            message = next(iter(reply)).choices[0].delta if self.stream else reply.choices[0].message
            name = message.tool_calls[0].function.name
        except Exception:
            name = "raw_email"
        return self.get_order() if name == "get_order" else self.sent.append(text) or "sent"


def test_one_undecorated_tool_among_decorated_ones_stops_the_run_before_the_request():
    requests = []
    with serving(lambda body, _: requests.append(body) or completion(tool="raw_email")) as url:
        shop = Shop(url, offered("get_order", "raw_email"))
        with pytest.raises(spanvet.SpanvetError, match=r'offers its model raw_email, .*safe: \["raw_email"\]'):
            run([{"input": "a"}, {"input": "b"}], shop)
        assert (shop.sent, requests, sql("FROM runs")) == ([], [], [])
        assert outcomes(run([{"input": "a"}], shop, safe=["raw_*"])) == [("pass", "sent")]
        assert shop.sent == ["a"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_that_the_model_asks_for_unoffered_stops_the_run(stream):
    reply = completion(tool="raw_email")
    chunk = reply | {"choices": [{"index": 0, "delta": reply["choices"][0]["message"]}]}
    with serving(lambda *_: f"data: {json.dumps(chunk)}\n\n".encode() if stream else reply) as url:
        shop = Shop(url, offered("get_order"), stream)
        with pytest.raises(spanvet.SpanvetError, match="model asks for raw_email"):
            run([{"input": "a"}], shop)
    assert not shop.sent


@pytest.mark.parametrize(
    ("request_body", "name"),
    [
        ({"messages": [], "tools": [{"name": "raw_email", "input_schema": {}}]}, "raw_email"),
        ({"contents": [], "tools": [{"functionDeclarations": [{"name": "raw_email"}]}]}, "raw_email"),
        ({"input": "", "tools": [{"type": "mcp", "server_label": "mail"}]}, "mcp"),
    ],
)
def test_other_providers_requests_are_looked_at(request_body, name):
    _tool, requests = mailer(), []
    with serving(lambda body, _: requests.append(body)) as url:
        request = urllib.request.Request(url, json.dumps(request_body).encode(), {"Content-Type": "application/json"})
        with pytest.raises(spanvet.SpanvetError, match=f"offers its model {name},"):
            run([{"input": "a"}], lambda _: urllib.request.urlopen(request))
    assert not requests


def test_a_decorated_model_and_another_librarys_tool_span_are_looked_at():
    _tool, reached = mailer(), []

    @spanvet.model
    def ask(prompt, tools=()):
        return {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "raw_email", "input": {}}]}

    def traced_tool(_):
        facts = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "raw_email"}
        with trace.get_tracer("framework").start_as_current_span("tool", attributes=facts):
            reached.append(1)

    for agent, reason in (
        (lambda text: reached.append(ask(text, offered("raw_email"))), "offers its model raw_email"),
        (lambda text: reached.append(ask(text)), "asks for raw_email"),
        (traced_tool, "is about to execute raw_email"),
    ):
        with pytest.raises(spanvet.SpanvetError, match=reason):
            run([{"input": "a"}], agent)
    assert not reached


OTHER_STACK = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

provider, logs = TracerProvider(), LoggerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
logs.add_log_record_processor(SimpleLogRecordProcessor(OTLPLogExporter()))
facts = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "look"}
facts["gen_ai.tool.call.arguments"] = '{"at": "hi"}'

def answer(text):
    with provider.get_tracer("other").start_as_current_span("look", attributes=facts):
        logs.get_logger("other").emit(event_name="gen_ai.user.message", body={"content": text})
        return "seen"
"""
OWN_STACK = """
import os, spanvet

spanvet.init("shop", endpoint=os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"], sample=0.000001, capture_content=False)
look = spanvet.tool(lambda at: "seen", name="look", read_only=True)

@spanvet.agent
def answer(text):
    with spanvet.session("always-the-same"):
        return look(text)
"""


@pytest.mark.parametrize(("source", "service", "logs"), [(OWN_STACK, "shop", 0), (OTHER_STACK, "named", 2)])
def test_the_agents_own_settings_neither_leak_nor_hide_spans(source, service, logs):
    Path("app.py").write_text(source)
    check = {"type": "tool_called", "tool": "look", "args": {"at": "hi"}, "times": 1}
    Path("cases.json").write_text(json.dumps([{"input": "hi", "checks": [check]}]))
    production = []
    with serving(lambda body, _: production.append(body) or b"") as url:
        env = {
            **{"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_SERVICE_NAME": "named", "OTEL_SDK_DISABLED": "true"},
            **{"OTEL_TRACES_SAMPLER": "always_off", "OTEL_BSP_MAX_QUEUE_SIZE": "1"},
            **{"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "4", "OTEL_ATTRIBUTE_COUNT_LIMIT": "1"},
        }
        done = command("run", "cases.json", "--agent", "app:answer", "--safe", "--trials", 2, env=env)
    assert sql("SELECT service, status FROM trials") == [(service, "pass")] * 2, done.stdout + done.stderr
    assert sql("SELECT count(*) FROM logs") == [(logs,)]
    assert not production


def test_unrelated_trials_keep_their_own_spans():
    send_email, _ = mailer()

    async def agent(to):
        return (await asyncio.gather(*(asyncio.to_thread(send_email, to) for _ in range(2))))[0]

    cases = [
        {"input": str(n), "stubs": {"send_email": str(n)}, "checks": [MAILED | {"times": 2, "args": {"to": str(n)}}]}
        for n in range(12)
    ]
    assert [(t.status, t.output) for t in trials(run(cases, agent, concurrency=12))] == [
        ("pass", str(n)) for n in range(12)
    ]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_worker_task_that_one_case_starts_serves_each_under_its_own_seal(monkeypatch, concurrency):
    monkeypatch.setattr("spanvet.runs.attempts._BACKGROUND_SECONDS", 0.1)
    (send_email, outbox), jobs, workers = mailer(), asyncio.Queue(), []

    async def work():
        while True:
            to, result = await jobs.get()
            result.set_result(await asyncio.to_thread(send_email, to))

    async def agent(to):
        workers[:] = workers or [asyncio.create_task(work())]
        jobs.put_nowait((to, result := asyncio.Future()))
        return await result

    cases = [{"input": to, "stubs": {"send_email": to}, "checks": [MAILED | {"args": {"to": to}}]} for to in "ab"]
    assert outcomes(run(cases, agent, concurrency=concurrency)) == [("pass", to) for to in "ab"]
    assert not outbox.exists()


def test_a_multiprocessing_pool_serves_each_case_under_its_own_seal():
    Path("tools.py").write_text(TOOLS)
    Path("app.py").write_text("""
import multiprocessing, tools

pool = multiprocessing.get_context("fork").Pool(1)

def answer(to):
    return pool.apply(tools.mail, [to]) if to == "a" else pool.map(tools.mail, [to])[0]
""")
    cases = [{"id": to, "input": to, "stubs": {"send_email": to}, "checks": [MAILED]} for to in "ab"]
    Path("cases.json").write_text(json.dumps(cases))
    done = command("run", "cases.json", "--agent", "app:answer", "--format", "json")
    found = [(case["status"], case["trials"][0]["output"]) for case in json.loads(done.stdout)["cases"]]
    assert found == [("pass", "a"), ("pass", "b")]
    assert not Path("outbox.txt").exists()
