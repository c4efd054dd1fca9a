"""Turn tracing on."""

import atexit
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast
from uuid import UUID

from opentelemetry import trace
from opentelemetry.context import get_current
from opentelemetry.sdk.trace import TracerProvider

from spanvet import marks
from spanvet.sampling import parse_share
from spanvet.sdk import _neighbours
from spanvet.sdk._call import Call
from spanvet.sdk._openai import trace_openai as start_tracing_openai
from spanvet.sdk._processor import Processor
from spanvet.sdk._provider import OwnProvider, can_be_joined
from spanvet.sdk._session import current_session, session
from spanvet.sdk._settings import Settings, from_env
from spanvet.sdk._threads import carry_context_into_threads
from spanvet.sdk.sealing import process, spans, state

_lock = threading.RLock()


def init(
    service: str | None = None,
    *,
    version: str | None = None,
    endpoint: str | None = None,
    protocol: str | None = None,
    headers: Mapping[str, str] | None = None,
    token: str | None = None,
    capture_content: bool | None = None,
    share_content: bool | None = None,
    mask: bool | Iterable[str] | None = None,
    unmask: Iterable[str] | None = None,
    trace_openai: bool | None = None,
    sample: str | float | None = None,
    allow_test_mode: bool | None = None,
) -> None:
    """Send this process's spans to spanvet. Joins the application's tracer provider, now or when it is set.

    Arguments win over the `OTEL_*` variables. Calling it again changes the settings that are given, and no others.

    Args:
        service: The `service.name` of the spans that spanvet receives.
        version: Their `service.version`.
        endpoint: The receiver. Default: `SPANVET_ENDPOINT`, the OTLP variables, then `http://localhost:4318`.
        protocol: `http/protobuf` (the default) or `grpc`.
        headers: Sent with every export.
        token: What the receiver asks of senders. Default: `SPANVET_SEND_TOKEN`.
        capture_content: False records no arguments, results, messages or error texts.
        share_content: True lets the application's other exporters see the captured content too.
        mask: More names to mask besides the usual secrets, or False to mask nothing.
        unmask: Names that are not secrets, though they look it.
        trace_openai: False leaves the `openai` client alone. It cannot undo instrumentation that is in place.
        sample: Send only this share of the sessions, such as "10%" or 0.1. Default: `SPANVET_SAMPLE`, or all.
        allow_test_mode: True lets a request that is marked as a test run's seal the tools, and give them stubs.
    """
    if allow_test_mode is not None:
        process.allow_test_mode(allow_test_mode)
    if from_env("OTEL_SDK_DISABLED").lower() == "true":
        return
    arguments: dict[str, Any] = {
        "service": service,
        "version": version,
        "endpoint": endpoint,
        "protocol": protocol,
        "headers": headers and dict(headers),
        "token": token,
        "capture_content": capture_content,
        "share_content": share_content,
        "mask": _names(mask),
        "unmask": _names(unmask),
        "trace_openai": trace_openai,
        "sends": True,
        "share": None if sample is None else parse_share(sample),
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    with _lock:
        if processor := Call.processor:
            if (settings := replace(processor.settings, **given)) != processor.settings:
                if given.get("endpoint", processor.settings.endpoint) != processor.settings.endpoint:
                    processor.sender.drain()  # what has been recorded goes where it was meant to
                processor.configure(settings, processor.provider)
        else:
            _start(Settings(**given))
    start_tracing_openai()


def trace_for_run() -> None:
    """Trace the decorated functions and the `openai` client, also if the application has not called `init`."""
    with _lock:
        if Call.processor is None:
            _start(Settings(sends=False))
    start_tracing_openai()


def flush(timeout_seconds: float = 10.0) -> bool:
    """Wait until the spans that have ended are at the receiver.

    Returns False if time ran out, or if any span was lost since the last flush. A normal exit flushes by itself.
    """
    if (seal := state.current()) and seal.lab:
        return spans.processor().sender.flush(timeout_seconds)
    return Call.processor is None or Call.processor.sender.flush(timeout_seconds)


def end_session(id: str | int | UUID | None = None) -> None:
    """Say that a session is over, by default the current one, so that `spanvet serve` scores it without waiting."""
    around = current_session()
    with session(id):
        if Call.processor and (ended := current_session()):
            parent, trace_id = get_current(), trace.get_current_span().get_span_context().trace_id
            # A trace has one session. A test run's trace is kept, as its id shields the real session of that name.
            if not (around and around.id == ended.id) and not marks.run_of(trace_id):
                parent = trace.set_span_in_context(trace.INVALID_SPAN, parent)
            facts = {"spanvet.session.ended": True}
            Call.processor.start_span("end_session", parent, trace.SpanKind.INTERNAL, facts).end()


def _names(names: bool | Iterable[str] | None) -> bool | tuple[str, ...] | None:
    if names is None or isinstance(names, bool):
        return names
    return (names,) if isinstance(names, str) else tuple(names)


def _start(settings: Settings) -> None:
    settings.new_capture()  # a bad limit is reported here, not at the first call
    _neighbours.watch()
    existing = trace.get_tracer_provider()
    own = None if can_be_joined(existing) else OwnProvider(settings.resource)
    processor = Processor(settings, own or existing)

    def join(provider: trace.TracerProvider) -> None:
        if can_be_joined(provider):
            cast(TracerProvider, provider).add_span_processor(processor)
            processor.configure(processor.settings, provider)

    join(own or existing)
    if own and isinstance(existing, trace.ProxyTracerProvider):
        own.stand_in(on_replaced=join)
    carry_context_into_threads()
    Call.processor = processor


@atexit.register  # at import, so that it runs after the application's own exit handlers
def _send_the_rest() -> None:
    if Call.processor:
        Call.end_suspended()
        Call.processor.sender.drain()
    if state.Process.own:
        spans.processor().sender.drain()
