"""The span that spanvet uses while nothing else listens behaves as the SDK's own."""

from opentelemetry import trace
from opentelemetry.sdk import trace as sdk
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import spanvet
from spanvet.sdk._lazy_span import LazySpan


def test_both_kinds_of_span_arrive_alike(traced, monkeypatch):
    spans = []

    @spanvet.tool
    def look(touch):
        spans.append(span := trace.get_current_span())
        if touch:
            span.set_attribute("own", span.attributes["gen_ai.tool.name"])
            span.add_event("note")
            span.update_name("renamed")

    def work():
        remote = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b"}
        parent = trace.get_current_span(TraceContextTextMapPropagator().extract(remote))
        look(False)
        with spanvet.session("s"), trace.use_span(parent):
            look(False)
            look(True)

    work()
    monkeypatch.setattr(traced.processor, "_lazy_tracer", None)
    work()
    assert [type(span) is LazySpan for span in spans] == [True] * 3 + [False] * 3
    assert all(isinstance(span, sdk.Span) and not span.is_recording() for span in spans)
    assert [span.get_span_context().trace_flags for span in spans] == [3, 1, 1] * 2
    seen = [
        (dict(s), s.name, s.parent, s.events, s.resource, s.proto.kind, s.proto.flags, s.proto.trace_state)
        for s in traced.spans()
    ]
    assert seen[:3] == seen[3:]
    assert (seen[2][0]["own"], seen[2][1]) == ("look", "renamed")


def test_a_parent_that_is_not_sampled_is_obeyed(traced):
    with trace.use_span(trace.NonRecordingSpan(trace.SpanContext(1, 2, True))):
        spanvet.step(abs)(1)
    assert traced.spans() == []


def test_a_processor_that_is_added_during_a_call_sees_its_span(run, listener):
    done = run("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanProcessor

        class Printer(SpanProcessor):
            def on_end(self, span):
                print(span.name, *span.attributes.values())

        @spanvet.step
        def outer():
            trace.get_tracer_provider().add_span_processor(Printer())
            spanvet.step(abs)(1)

        spanvet.init()
        outer()
    """)
    assert done.stdout == "abs step\nouter step\n"
    assert listener.one("abs").parent == listener.one("outer").id
