import socket

import pytest

from spanvet.errors import SpanvetError
from spanvet.sdk._destination import choose_route
from spanvet.sdk._settings import Settings

ONE_SPAN = "spanvet.init(); spanvet.step(len)('x' * 500)"


def test_a_short_script(run, listener):
    done = run("""
        import atexit, random, sys

        @spanvet.agent
        def stream():
            yield "unfinished"
            yield "never"

        note = spanvet.step(name="note")(lambda text: None)
        note("before init")
        atexit.register(note, "at exit")
        spanvet.init(service="shop", version="2.0")
        spanvet.init()
        for _ in range(2):
            random.seed(1)
            note("seeded")
            assert random.random() == random.Random(1).random()
        suspended = stream()
        next(suspended)
        assert not {"openai", "grpc", "polars", "pyarrow", "duckdb", "numpy", "pydantic"} & set(sys.modules)
    """)
    assert done.stderr == ""
    *notes, agent = listener.spans
    assert [note["spanvet.input"] for note in notes] == ["seeded", "seeded", "at exit"]
    assert len({note.trace for note in notes}) == 3
    assert agent.text("output") == "unfinished"
    assert (agent.resource["service.name"], agent.resource["service.version"]) == ("shop", "2.0")
    assert listener.requests[0]["path"] == "/v1/traces"


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_standard_variables_are_obeyed(run, new_listener, protocol):
    receiver = new_listener()
    run(
        ONE_SPAN,
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_EXPORTER_OTLP_ENDPOINT=receiver.grpc_url() if protocol == "grpc" else f"{receiver.url}/base/",
        OTEL_EXPORTER_OTLP_HEADERS="x-team=blue",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_SERVICE_NAME="shop",
        OTEL_RESOURCE_ATTRIBUTES="region=north",
        OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT="100",
    )
    (request,), span = receiver.requests, receiver.one("len")
    assert (request["path"], request["headers"]["x-team"]) == (
        "grpc" if protocol == "grpc" else "/base/v1/traces",
        "blue",
    )
    assert (span.resource["service.name"], span.resource["region"]) == ("shop", "north")
    assert len(span["spanvet.input"]) <= 100
    assert span["spanvet.truncated"]


def test_arguments_win_over_variables(run, listener, new_listener):
    ours = new_listener()
    address = ours.grpc_url().removeprefix("http://")
    run(
        f"spanvet.init('shop', endpoint='{address}', protocol='grpc', headers={{'X-Own': '1'}})\n{ONE_SPAN}",
        OTEL_EXPORTER_OTLP_ENDPOINT=listener.url,
        OTEL_EXPORTER_OTLP_HEADERS="x-their-key=k",
        OTEL_SERVICE_NAME="other",
    )
    assert (ours.one("len").resource["service.name"], listener.spans) == ("shop", [])
    assert {"x-own", "x-their-key"} & set(ours.requests[0]["headers"]) == {"x-own"}


@pytest.mark.parametrize(
    "env", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_SAMPLER": "always_off"}, {"OTEL_TRACES_EXPORTER": "none"}]
)
def test_variables_that_turn_tracing_off(run, listener, env):
    assert run(ONE_SPAN, **env).stderr == ""
    assert listener.requests == []


@pytest.mark.parametrize(
    ("endpoint", "url", "grpc"),
    [
        (None, "http://localhost:4318/v1/traces", False),
        ("host:4318", "http://host:4318/v1/traces", False),
        ("https://host/otel/", "https://host/otel/v1/traces", False),
        ("http://host:9/v1/traces", "http://host:9/v1/traces", False),
        ("host:4317", "http://host:4317", True),
    ],
)
def test_ways_to_write_the_endpoint(monkeypatch, endpoint, url, grpc):
    monkeypatch.setattr("os.environ", {})
    destination = choose_route(Settings(endpoint=endpoint)).destination
    assert (destination.url, destination.grpc) == (url, grpc)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (Settings(endpoint="host:port"), "'host:port' is not an address"),
        (Settings(endpoint="ftp://ann:secret@host"), "'host' is not an address"),
        (Settings(protocol="udp"), "use 'http/protobuf' or 'grpc'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(SpanvetError, match=message):
        choose_route(settings)


def test_a_second_init_changes_only_what_it_names(run, listener, new_listener):
    second = new_listener()
    run(f"""
        spanvet.init(service="shop")
        spanvet.step(len)("first")
        spanvet.init(endpoint="{second.url}")
        spanvet.step(len)("second")
    """)
    assert listener.one("len")["spanvet.input"] == "first"
    assert (second.one("len")["spanvet.input"], second.one("len").resource["service.name"]) == ("second", "shop")


def test_a_global_provider_that_cannot_be_joined_is_left_alone(run, listener):
    run(f"from opentelemetry import trace; trace.set_tracer_provider(trace.NoOpTracerProvider()); {ONE_SPAN}")
    assert len(listener.spans) == 1


def test_other_libraries_spans_keep_all_their_attributes(run, listener):
    run("""
        from opentelemetry import trace
        tracer = trace.get_tracer("library")
        spanvet.init()
        with spanvet.session("s"), tracer.start_as_current_span("chat") as span:
            span.set_attributes({f"message.{n}": "x" for n in range(140)})
            span.set_attributes({"gen_ai.usage.input_tokens": 9, "gen_ai.conversation.id": "the library's own"})
    """)
    span = listener.one("chat")
    assert (span.session, span["gen_ai.usage.input_tokens"], len(span)) == ("s", 9, 142)


def test_threads_work_in_the_session_that_gave_them_the_work(run, listener):
    run("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        spanvet.init()
        note = spanvet.step(name="note")(lambda text: None)
        pool = ThreadPoolExecutor(1)

        @spanvet.agent
        def answer(message):
            pool.submit(note, text=message).result()
            thread = threading.Thread(target=note, args=(message,))
            thread.start()
            thread.join()

        for name in "ab":
            with spanvet.session(name):
                answer(name)
        pool.submit(note, "outside").result()
    """)
    *inside, outside = listener.spans
    for name, (pooled, threaded, agent) in zip("ab", (inside[:3], inside[3:]), strict=True):
        assert (pooled.session, threaded.session, pooled.parent, threaded.parent) == (name, name, agent.id, agent.id)
    assert (outside.session, outside.parent) == (None, b"")


def test_a_worker_that_one_call_started_gives_other_sessions_their_own_traces(run, listener):
    run("""
        import contextvars, multiprocessing
        spanvet.init()
        note = spanvet.step(name="note")(lambda: None)

        def work(*names):
            for name in names:
                with spanvet.session(name):
                    note()
            note()
            spanvet.flush()

        @spanvet.agent
        def answer():
            (child := multiprocessing.get_context("fork").Process(target=work, args=["ann", "bob"])).start()
            child.join()
            return contextvars.copy_context()

        with spanvet.session("ann"):
            worker = answer()
        worker.run(work, "ann", "bob")
    """)
    agent = listener.one("invoke_agent answer")
    found = [(span.session, span.parent) for span in listener.spans if span.name == "note"]
    assert found == [("ann", agent.id), ("bob", b""), ("ann", agent.id)] * 2


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_child_processes_send_their_own_spans_once(run, listener, protocol):
    run(f"""
        import multiprocessing, sys
        spanvet.init(endpoint="{listener.grpc_url() if protocol == "grpc" else listener.url}", protocol="{protocol}")
        note = spanvet.step(name="note")(lambda text: None)

        def work(text):
            note(text)

        if __name__ == "__main__":
            note("sent")
            assert spanvet.flush()
            note("waiting")
            if (pid := os.fork()) == 0:
                note("os.fork")
                sys.exit()
            os.waitpid(pid, 0)
            for method in ("fork", "spawn"):
                child = multiprocessing.get_context(method).Process(target=work, args=(method,))
                child.start()
                child.join()
    """)
    assert sorted(span["spanvet.input"] for span in listener.spans) == ["fork", "os.fork", "sent", "spawn", "waiting"]
    assert len({span.id for span in listener.spans}) == 5


def test_a_burst_arrives_whole_in_requests_of_bounded_size(run, listener):
    done = run("""
        spanvet.init()
        note = spanvet.step(lambda text: None)
        for n in range(6000):
            note("x" * 500_000 if n < 20 else "x")
    """)
    assert (len(listener.spans), done.stderr) == (6000, "")
    assert max(len(request["bytes"]) for request in listener.requests) < 4 * 2**20


def test_an_overloaded_receiver_is_asked_again_before_the_exit(run, listener):
    listener.statuses = [503]
    assert run(ONE_SPAN).stderr == ""
    assert len(listener.spans) == 1


def test_a_refused_batch_is_reported(run, listener):
    listener.statuses = [403]
    done = run(f"{ONE_SPAN}; assert not spanvet.flush(); assert spanvet.flush()")
    assert "could not send 1 span(s)" in done.stderr
    assert "403" in done.stderr


def test_fewer_spans_are_held_while_exports_fail(run, listener):
    listener.statuses = [403]
    script = f"{ONE_SPAN}; spanvet.flush(); [spanvet.step(abs)(n) for n in range(50)]"
    done = run(script, OTEL_BSP_MAX_QUEUE_SIZE="100", OTEL_BSP_SCHEDULE_DELAY="60000")
    assert len(listener.spans) == 10
    assert "could not send 40 span(s)" in done.stderr


def test_with_the_receiver_down_the_script_ends_with_one_warning(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        done = run(ONE_SPAN, default_port=port)
    assert done.stderr == (
        f"spanvet could not send 1 span(s) to localhost:{port}: nothing listens there. Is `spanvet serve` running?\n"
    )


def test_a_receiver_that_never_answers_blocks_nothing_and_every_loss_is_counted(run, listener):
    listener.answering.clear()
    done = run(
        """
        import spanvet.sdk._sender as sender
        sender._STALL_SECONDS = 0.1
        spanvet.init()
        assert [spanvet.step(abs)(-n) for n in range(50)] == list(range(50))
        assert not spanvet.flush(0.05)
        """,
        OTEL_BSP_MAX_QUEUE_SIZE="10",
    )
    full, stalled = done.stderr.splitlines()
    assert "queue is full" in full
    assert "did not answer" in stalled
    assert int(full.split()[4]) + int(stalled.split()[4]) == 50
