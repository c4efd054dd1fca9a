"""The agent's end of a test over HTTP."""

import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from spanvet import marks
from spanvet.errors import SpanvetError
from spanvet.sdk._session import session
from spanvet.sdk.sealing.state import Process, Seal, current, remember_remote, under
from spanvet.sdk.sealing.stubs import Stubs

SESSION_HEADER, STUBS_HEADER = "spanvet-session-id", "spanvet-stubs"


@contextmanager
def incoming(headers: Mapping[str, str]) -> Iterator[None]:
    """Handle an HTTP request in the `with` block. If a test run sent it, its spans join the run's trace and session.

    Only after `init(allow_test_mode=True)` does such a request also seal the tools. Other requests are left alone.
    """
    with _without_an_earlier_test(), _joined({name.lower(): value for name, value in headers.items()}):
        yield


@contextmanager
def _without_an_earlier_test() -> Iterator[None]:
    """A server may start a connection's next request in the context in which it sent the last response."""
    if not ((seal := current()) and not seal.lab and seal.is_closed):
        yield
        return
    token = context.attach(context.Context())
    try:
        with under(None):
            yield
    finally:
        context.detach(token)


@contextmanager
def _joined(given: dict[str, str]) -> Iterator[None]:
    if not re.match(marks.SESSION, session_id := given.get(SESSION_HEADER, "")):
        yield
        return
    seal, own = current(), None
    if Process.allows_test_mode and not (seal and seal.lab):
        try:
            stubs = Stubs.unpacked(given[STUBS_HEADER]) if STUBS_HEADER in given else Stubs()
        except (ValueError, TypeError, RecursionError, zlib.error):
            raise SpanvetError(f"The header {STUBS_HEADER} is damaged, or too large.") from None
        seal = own = Seal(None, remember_remote(session_id, stubs), session_id)
    parent = context.get_current()
    if not marks.run_of(trace.get_current_span().get_span_context().trace_id):
        parent = TraceContextTextMapPropagator().extract(given, parent)
    token = context.attach(parent)
    try:
        with session(session_id), under(seal):
            yield
    finally:
        if own:
            own.is_closed = True
        context.detach(token)
