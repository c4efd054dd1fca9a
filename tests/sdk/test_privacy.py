"""Captured content reaches spanvet's receiver, and the application's other backends only on request."""

import pytest

THEIR_PROVIDER = """
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider, export
        library = trace.get_tracer("library")
        provider = TracerProvider(resource=Resource({"service.name": "theirs"}))
        trace.set_tracer_provider(provider)
        provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
"""
WORK = """
        @spanvet.tool
        def look_up(name):
            raise LookupError(f"no {name}")

        with spanvet.session("s"), library.start_as_current_span("request"):
            try:
                look_up("Ann Private")
            except LookupError:
                pass
"""


def init(arguments=""):
    return f"\n        spanvet.init({arguments})\n"


def their_variables(theirs):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": theirs.url, "OTEL_EXPORTER_OTLP_HEADERS": "x-their-key=k"}


@pytest.mark.parametrize("init_first", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_the_applications_backend_gets_the_spans_without_content(run, listener, new_listener, init_first, named):
    theirs, ours = new_listener(), new_listener() if named else listener
    setup = init(f"service='shop', endpoint={ours.url if named else None!r}")
    done = run((setup + THEIR_PROVIDER if init_first else THEIR_PROVIDER + setup) + WORK, **their_variables(theirs))

    for backend, service in ((ours, "shop"), (theirs, "theirs")):
        tool, request = backend.spans
        assert (tool.parent, tool.session, request.session) == (request.id, "s", "s")
        assert (tool.failed, tool["error.type"], tool.resource["service.name"]) == (True, "LookupError", service)
    assert ours.spans[0].events[0]["exception.message"] == ours.spans[0].proto.status.message == "no Ann Private"
    assert not theirs.saw("Ann Private")
    assert "x-their-key" not in ours.requests[0]["headers"]
    assert done.stderr == "" if named else "SPANVET_ENDPOINT" in done.stderr


def test_a_backend_of_the_application_on_the_default_port_gets_no_content(run, listener):
    done = run(THEIR_PROVIDER + init() + WORK, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://localhost:{listener.port}")
    assert len(listener.spans) == 2
    assert not listener.saw("Ann Private")
    assert "spanvet sends nothing" in done.stderr


def test_the_standard_variable_is_ours_if_the_application_exports_elsewhere(run, listener, new_listener):
    ours = new_listener()
    printing = THEIR_PROVIDER.replace("OTLPSpanExporter()", "export.ConsoleSpanExporter()")
    done = run(printing + init() + WORK, OTEL_EXPORTER_OTLP_ENDPOINT=ours.url)
    assert ours.saw("Ann Private")
    assert "look_up" in done.stdout
    assert "Ann Private" not in done.stdout
    assert not listener.spans


@pytest.mark.parametrize("init_first", [True, False])
def test_the_backend_of_a_provider_that_is_not_global_gets_no_content(run, listener, new_listener, init_first):
    theirs, private = new_listener(), THEIR_PROVIDER.replace("trace.set_tracer_provider(provider)", "")
    own_span = "        provider.get_tracer('theirs').start_span('own').end()"
    done = run((init() + private if init_first else private + init()) + WORK + own_span, **their_variables(theirs))
    assert [span.name for span in theirs.spans] == ["own"]
    assert listener.saw("Ann Private")
    assert "x-their-key" not in listener.requests[0]["headers"]
    assert "SPANVET_ENDPOINT" in done.stderr


def test_an_exporter_that_hides_its_address_is_taken_to_use_the_standard_one(run, listener, new_listener):
    theirs = new_listener()
    hiding = THEIR_PROVIDER.replace("OTLPSpanExporter()", "(e := OTLPSpanExporter(), vars(e).pop('_endpoint'))[0]")
    run(hiding + init() + WORK, **their_variables(theirs))
    assert (len(theirs.spans), theirs.saw("Ann Private"), listener.saw("Ann Private")) == (2, False, True)


def test_content_is_shared_on_request(run, listener, new_listener):
    theirs = new_listener()
    run(THEIR_PROVIDER + init("share_content=True") + WORK, SPANVET_ENDPOINT=listener.url, **their_variables(theirs))
    for backend in (listener, theirs):
        tool = backend.one("execute_tool look_up")
        assert tool.json("gen_ai.tool.call.arguments") == {"name": "Ann Private"}
        assert [event["exception.message"] for event in tool.events] == ["no Ann Private"]


def test_if_the_application_exports_to_spanvet_too_both_copies_have_the_content(run, listener):
    run(THEIR_PROVIDER + init() + WORK, SPANVET_ENDPOINT=listener.url, **their_variables(listener))
    first, second = [span for span in listener.spans if span.failed]
    assert first == second
    assert "Ann Private" in first["gen_ai.tool.call.arguments"]


def test_a_processor_added_to_our_provider_sees_no_content(run, listener):
    adding = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import export
        library = trace.get_tracer("library")
        trace.get_tracer_provider().add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
    """
    done = run(init() + adding + WORK)
    assert listener.saw("Ann Private")
    assert "look_up" in done.stdout
    assert "Ann Private" not in done.stdout


@pytest.mark.parametrize(
    ("setup", "env"),
    [
        (init("capture_content=False") + init("service='again'"), {}),
        (init(), {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "false"}),
    ],
)
def test_capture_can_be_turned_off(run, listener, setup, env):
    library = """
        from opentelemetry import trace
        library = trace.get_tracer("library")
        library.start_span("chat", attributes={"gen_ai.input.messages": "Ann Private"}).end()
    """
    run(setup + library + WORK, **env)
    assert listener.one("execute_tool look_up")["error.type"] == "LookupError"
    assert not listener.saw("Ann Private")


def test_a_proxy_does_not_get_local_traffic(run, listener, new_listener):
    proxy = new_listener()
    run(init() + "        spanvet.step(len)('x')", HTTP_PROXY=proxy.url)
    assert (len(listener.spans), proxy.requests) == (1, [])
