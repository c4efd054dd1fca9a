"""Send the spans of sealed code to the run, whichever tracer provider makes them, and to no other backend."""

import copy
import functools
import importlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace import export, sampling

from spanvet import marks
from spanvet.sdk._call import Call
from spanvet.sdk._capture import MAX_VALUE_CHARS
from spanvet.sdk._destination import Destination, Route
from spanvet.sdk._imports import after_import
from spanvet.sdk._processor import TAKEN_OVER_BY, Processor
from spanvet.sdk._provider import UnseededIds
from spanvet.sdk._settings import Settings
from spanvet.sdk.sealing import guard
from spanvet.sdk.sealing.state import Lab, Process, Seal, claimed, current

_UNSET = sdk.SpanLimits.UNSET
_NO_LIMITS = sdk.SpanLimits(*[_UNSET] * 8)
_EVERYTHING: dict[str, Any] = {"capture_content": True, "share": 1.0, "value_limit": MAX_VALUE_CHARS}
_STEP_KEYS = ("gen_ai.operation.name", "openinference.span.kind", "spanvet.span.kind")
_LOG_PACKAGES = {  # and their exporters: since OpenTelemetry 1.46, and before
    "opentelemetry.sdk.logs": "opentelemetry.exporter.otlp.proto.http.log_exporter",
    "opentelemetry.sdk._logs": "opentelemetry.exporter.otlp.proto.http._log_exporter",
}
_diverted_loggers: set[type] = set()


class RunProcessor(Processor):
    """Has the service name and the masking of the application's `init()`, and none of its other settings."""

    _followed: Settings | None = None

    def _choose_route(self, settings: Settings, provider: trace.TracerProvider) -> Route:
        return Route(None, shares_content=False)

    def _destination(self) -> Destination | None:
        lab = Process.lab
        return Destination(f"{lab.endpoint}/v1/traces") if lab and not lab.is_over else None

    def follow(self) -> None:
        if Call.processor and (theirs := Call.processor.settings) is not self._followed:
            self.configure(replace(theirs, **_EVERYTHING), self.provider)
            self._followed = theirs


@functools.cache
def processor() -> RunProcessor:
    made = RunProcessor(Settings(**_EVERYTHING), trace.NoOpTracerProvider())
    made.sender.lift_limits()
    return made


class _Ids(UnseededIds):
    def generate_trace_id(self) -> int:
        return int(marks.new_trace_id(cast(Lab, cast(Seal, current()).lab).run_id), 16)


_IDS = _Ids()


class _Diverter(sdk.SpanProcessor):
    """Stands in for a span's processors. They see it start, since some add attributes then, and never see it end."""

    def __init__(self, seal: Seal, lab: Lab, theirs: Any) -> None:
        self._seal, self._lab, self._theirs = seal, lab, theirs
        self._recorder = processor()

    def on_start(self, span: sdk.Span, parent_context: Context | None = None) -> None:
        setattr(span, TAKEN_OVER_BY, self._recorder)
        self._seal.open_spans.add(span.get_span_context().span_id)
        self._theirs.on_start(span, parent_context)
        self._recorder.on_start(span, parent_context)

    def on_end(self, span: sdk.ReadableSpan) -> None:
        if not self._lab.is_over:
            self._recorder.on_end(span)
        self._seal.open_spans.discard(span.context.span_id)
        # Some libraries say only now that the span was a tool's. This call is past, but no other follows.
        guard.check(self._seal, _tools_in(span.attributes), "The agent has executed {}")


def _tools_in(attributes: Mapping[str, Any] | None) -> list[str]:
    facts = attributes or {}
    is_tool = facts.get("gen_ai.operation.name") == "execute_tool" or facts.get("openinference.span.kind") == "TOOL"
    name = is_tool and (facts.get("gen_ai.tool.name") or facts.get("tool.name"))
    return [str(name)] if name else []


def _parent(seal: Seal, context: Context | None) -> Context | None:
    """A span that would start a trace of its own, or join one from outside the run, goes under the turn."""
    trace_id = trace.get_current_span(context).get_span_context().trace_id
    if f"{trace_id:032x}" == seal.trace_id or (not seal.trace_id and marks.run_of(trace_id)):
        return context
    turn = trace.SpanContext(int(seal.trace_id or "0", 16), int(seal.span_id or "0", 16), True, trace.TraceFlags(1))
    return trace.set_span_in_context(trace.NonRecordingSpan(turn), context)


def divert() -> None:
    start_span = sdk.Tracer.start_span

    @functools.wraps(start_span)
    def start_diverted(tracer: sdk.Tracer, name: str, context: Context | None = None, *args: Any, **kwargs: Any) -> Any:
        if (seal := current()) is None:
            return start_span(tracer, name, context, *args, **kwargs)
        tracer = copy.copy(tracer)
        tracer.sampler = sampling.ALWAYS_ON
        if lab := seal.lab:
            if not all(hasattr(tracer, name) for name in ("span_processor", "id_generator")):
                lab.refuse("With this version of OpenTelemetry, spanvet cannot keep a test's spans from your backend.")
            attributes = kwargs.get("attributes") or (args[1] if len(args) > 1 else None) or {}
            seal = cast(Seal, claimed()) if any(key in attributes for key in _STEP_KEYS) else seal
            guard.check(seal, _tools_in(attributes), "The agent is about to execute {}")
            processor().follow()
            tracer.span_processor = cast(Any, _Diverter(seal, lab, tracer.span_processor))
            tracer.id_generator, tracer._span_limits = _IDS, _NO_LIMITS
            context = _parent(seal, context)
        return start_span(tracer, name, context, *args, **kwargs)

    sdk.Tracer.start_span = start_diverted  # type: ignore[method-assign, assignment]
    for exporting in (export.BatchSpanProcessor, export.SimpleSpanProcessor):  # Logfire exports a span as it starts
        _silence(exporting)
    for package in _LOG_PACKAGES:
        after_import(package, functools.partial(_divert_logs, package))


def _silence(exporting: Any) -> None:
    on_end = exporting.on_end

    def on_end_unless_sealed(self: Any, span: sdk.ReadableSpan) -> None:
        if not ((seal := current()) and seal.lab and marks.run_of(span.context.trace_id)):
            on_end(self, span)

    exporting.on_end = on_end_unless_sealed


def _divert_logs(package: str) -> None:
    """Some libraries record messages as log records. The run gets those; other records go nowhere."""
    logger = sys.modules[package].Logger
    if logger in _diverted_loggers:  # the old package is now another name for the new
        return
    _diverted_loggers.add(logger)
    emit = logger.emit

    @functools.wraps(emit)
    def emit_diverted(self: Any, *args: Any, **kwargs: Any) -> None:
        if (seal := current()) and seal.lab:
            if not hasattr(self, "_multi_log_record_processor"):  # it would reach the application's backend
                return
            self = copy.copy(self)
            self._multi_log_record_processor = _log_sink(package, seal.lab)
        emit(self, *args, **kwargs)

    logger.emit = emit_diverted


@functools.lru_cache(1)
def _log_sink(package: str, lab: Lab) -> Any:
    url = f"{lab.endpoint}/v1/logs"
    exporter = importlib.import_module(_LOG_PACKAGES[package]).OTLPLogExporter(url, session=Destination(url).connect())
    sink = importlib.import_module(f"{package}.export").SimpleLogRecordProcessor(exporter)
    send = sink.on_emit

    def send_messages(emitted: Any) -> None:
        record = emitted.log_record
        if not lab.is_over and (record.event_name or "event.name" in (record.attributes or ())):
            send(emitted)

    sink.on_emit = send_messages
    return sink
