"""Trace the `openai` client with OpenTelemetry's instrumentation, and keep the content that it captures private."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace

from spanvet.sdk._call import Call
from spanvet.sdk._capture import parsed
from spanvet.sdk._faults import guarded
from spanvet.sdk._imports import after_import
from spanvet.sdk._openai_repairs import repair
from spanvet.sdk._processor import Processor
from spanvet.sdk._provider import FollowingTracer
from spanvet.sdk._record import CONTENT, Record
from spanvet.sdk._settings import CAPTURE_VARIABLE

_INSTRUMENTATION = "opentelemetry.instrumentation.genai.openai"


def trace_openai() -> None:
    """Instrument the client now if it is imported, else when it is: importing it takes long."""
    if Call.processor and Call.processor.settings.trace_openai:
        after_import("openai", _instrument)


@guarded
def _instrument() -> None:
    if not (processor := Call.processor) or not processor.settings.trace_openai or _is_left_to_the_application():
        return
    instrumentor = importlib.import_module(_INSTRUMENTATION).OpenAIInstrumentor()
    repair(_INSTRUMENTATION)
    # The variable is the only switch for content, and is read once. Left set, it would turn on other libraries too.
    before = os.environ.get(CAPTURE_VARIABLE)
    os.environ[CAPTURE_VARIABLE] = "span_only"
    try:
        instrumentor.instrument(tracer_provider=_PrivateProvider(processor))
    finally:
        if before is None:
            del os.environ[CAPTURE_VARIABLE]
        else:
            os.environ[CAPTURE_VARIABLE] = before


def _is_left_to_the_application() -> bool:
    module = sys.modules.get(_INSTRUMENTATION)
    if module and not hasattr(module, "OpenAIInstrumentor"):  # the application is in the middle of importing it
        return True
    from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

    return any(
        re.match(r"openai(?![\w-])", requirement)
        for kind in BaseInstrumentor.__subclasses__()
        if kind._instance and kind._instance.is_instrumented_by_opentelemetry
        for requirement in kind._instance.instrumentation_dependencies()
    )


class _PrivateProvider(trace.TracerProvider):
    def __init__(self, processor: Processor) -> None:
        self._processor = processor

    def get_tracer(self, *scope: Any, **_: Any) -> trace.Tracer:
        return _PrivateTracer(self._processor, scope)


class _PrivateTracer(FollowingTracer):
    def __init__(self, processor: Processor, scope: tuple[Any, ...]) -> None:
        super().__init__(lambda: processor.provider, scope)
        self._processor = processor

    def start_span(self, *args: Any, **kwargs: Any) -> trace.Span:
        return _PrivateSpan(self._processor.new_record(super().start_span(*args, **kwargs), {}))


class _PrivateSpan(trace.NonRecordingSpan):
    """The span that the instrumentation writes to. It sorts what it is given into facts and content."""

    def __init__(self, record: Record) -> None:
        super().__init__(record.span.get_span_context())
        self._record = record
        for name in ("is_recording", "add_event", "add_link", "update_name", "record_exception"):
            setattr(self, name, getattr(record.span, name))

    @guarded
    def set_attribute(self, key: str, value: Any) -> None:
        if key in CONTENT:
            self._record.add_content(key, _without_blobs(parsed(value)))
        elif key.startswith("gen_ai.prompt.variable."):
            self._record.add_content(key, value)
        else:
            self._record.facts[key] = value

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for key, value in attributes.items():
            self.set_attribute(key, value)

    @guarded
    def set_status(self, status: trace.Status | trace.StatusCode, description: str | None = None) -> None:
        if isinstance(status, trace.StatusCode):
            status = trace.Status(status, description)
        if status.is_ok:
            self._record.span.set_status(status)
        else:  # the server's message may quote the prompt or the key
            self._record.settle()
            shown = status.description if self._record.captures else None
            self._record.error_message = self._record.capture.text(shown or "")

    @guarded
    def end(self, end_time: int | None = None) -> None:
        self._record.end(end_time)


def _without_blobs(messages: Any) -> Any:
    """One image would use up the room that the conversation needs."""
    for message in messages if isinstance(messages, list) else ():
        for part in message.get("parts", ()):
            if part.get("type") == "blob":
                part["content"] = ""
    return messages
