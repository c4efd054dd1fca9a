"""Send users' thumbs to the receiver from a background thread."""

import atexit
import os
import threading
import time
from collections import deque
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from opentelemetry import trace

from spanvet.sdk._call import Call
from spanvet.sdk._destination import GRPC_PORT, HTTP_PORT, Destination, choose_route
from spanvet.sdk._faults import log
from spanvet.sdk._sender import leave_thread_untraced
from spanvet.sdk._session import current_session
from spanvet.sdk._settings import Settings, from_env
from spanvet.sdk.sealing import state

_MOST_WAITING, _AT_ONCE, _COMMENT_CHARS = 10_000, 20, 4000
_PAUSES_SECONDS = (0.2, 1, 4, 15)
_EXIT_SECONDS = 3


def feedback(
    thumb: str | bool,
    *,
    session: str | int | UUID | None = None,
    trace_id: str | int | None = None,
    comment: str | None = None,
    user: str | int | UUID | None = None,
) -> None:
    """Record a user's thumb, `"up"` or `"down"`. It neither waits nor raises: a problem is logged.

    It is about the turn `trace_id`, or else the `session`: by default the current one, or the current trace. A user's
    later thumb replaces their earlier one. A test run sends none.
    """
    try:
        settings = Call.processor.settings if Call.processor else Settings()
        if state.current() or from_env("OTEL_SDK_DISABLED").lower() == "true":
            return
        if session is None and trace_id is None:
            current = current_session()
            session = current.id if current else None
            trace_id = None if current else trace.get_current_span().get_span_context().trace_id or None
        if str(thumb).lower() not in ("up", "down", "true", "false"):
            raise ValueError(f'the thumb must be "up" or "down", not {thumb!r}')
        if session is None and trace_id is None:
            raise ValueError("name a session or a trace_id")
        capture = replace(settings, value_limit=_COMMENT_CHARS).new_capture()
        given = {
            "thumb": thumb,
            "session_id": session,
            "trace_id": trace.format_trace_id(trace_id) if isinstance(trace_id, int) else trace_id,
            "service": settings.service,
            "user": user,
            "comment": capture.text(comment) if comment and settings.captures else None,
        }
        route = Call.processor.route if Call.processor else choose_route(settings)
        if route.destination:
            _Outbox.current.put(
                route.destination, {key: str(value) for key, value in given.items() if value is not None}
            )
    except Exception as error:
        log.warning("spanvet.feedback: %s", error)


class _Outbox:
    """A bounded queue, with a thread for as long as it holds something."""

    current: "_Outbox"

    def __init__(self) -> None:
        self._waiting: deque[tuple[Destination, dict[str, str]]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._warned_at = float("-inf")
        _Outbox.current = self

    def put(self, destination: Destination, thumb: dict[str, str]) -> None:
        with self._lock:
            if len(self._waiting) >= _MOST_WAITING:
                return self._warn(destination, "too many are waiting")
            self._waiting.append((destination, thumb))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="spanvet-feedback", daemon=True)
                self._thread.start()
        return None

    def finish(self) -> None:
        if thread := self._thread:
            thread.join(_EXIT_SECONDS)
            if thread.is_alive():
                log.warning("spanvet could not send all thumbs before the exit. Is `spanvet serve` running?")

    def _run(self) -> None:
        leave_thread_untraced()
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return
                destination, thumbs = self._waiting[0][0], list[dict[str, str]]()
                while self._waiting and self._waiting[0][0] == destination and len(thumbs) < _AT_ONCE:
                    thumbs.append(self._waiting.popleft()[1])
            self._send(destination, thumbs)

    def _send(self, destination: Destination, thumbs: list[dict[str, str]]) -> None:
        for pause in (*_PAUSES_SECONDS, None):
            try:
                status = _post(destination, thumbs)
                reason = destination.refusal() if status == 401 else f"HTTP Error {status}"
            except Exception as error:
                status, reason = 503, str(error)
            if status < 300:
                return
            if status == 400 and len(thumbs) > 1:  # one bad thumb must not cost the others
                for thumb in thumbs:
                    self._send(destination, [thumb])
                return
            if pause is None or status not in (408, 429, 502, 503, 504):
                self._warn(destination, reason)
                return
            time.sleep(pause)

    def _warn(self, destination: Destination, reason: str) -> None:
        if time.monotonic() - self._warned_at > 60:
            self._warned_at = time.monotonic()
            log.warning("spanvet could not send thumbs to %s: %s", destination, reason)


def _post(destination: Destination, thumbs: list[dict[str, Any]]) -> int:
    """Returns the status. The receiver takes thumbs on its HTTP port only."""
    address = urlsplit(destination.url if "://" in destination.url else f"http://{destination.url}")
    if destination.grpc and address.port == GRPC_PORT:
        address = address._replace(netloc=address.netloc.replace(f":{GRPC_PORT}", f":{HTTP_PORT}"))
    url = address._replace(path=address.path.rstrip("/").removesuffix("/v1/traces") + "/v1/feedback").geturl()
    headers = destination.all_headers()
    with destination.connect() as connection:
        return connection.post(url, json=thumbs, headers=headers, timeout=10, allow_redirects=False).status_code


_Outbox()
atexit.register(lambda: _Outbox.current.finish())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Outbox)  # a child must not resend its parent's
