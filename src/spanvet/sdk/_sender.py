"""Hand finished spans to the standard exporter from a background thread.

OpenTelemetry's batch processor is not used because it loses data in ways that matter here: it drops what exceeds 2,048
waiting spans, builds requests of any size, cannot say whether a flush arrived, and holds the exit for 30 seconds.
"""

import logging
import math
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import cast

from opentelemetry import context
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from spanvet.sdk._destination import Destination
from spanvet.sdk._faults import log
from spanvet.sdk._record import Outgoing
from spanvet.sdk._settings import number_from_env

_MAX_WAITING_SPANS = 100_000
_MAX_WAITING_CHARS = 200_000_000
_MAX_BATCH_CHARS = 3_000_000  # gRPC receivers commonly stop at 4 MiB
_STALL_SECONDS = 5.0
_REFUSED_SECONDS = 0.5
_WARN_EVERY_SECONDS = 60.0
_EXPORTER_LOGGERS = (
    "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "opentelemetry.exporter.otlp.proto.grpc.exporter",
)
_UNAUTHORIZED = re.compile(r"code: (401|StatusCode.UNAUTHENTICATED)")  # the exporters say so in their log alone


def leave_thread_untraced() -> None:
    """For our own requests. The public `suppress_instrumentation` sets the same two keys, but is slow to import."""
    keys = "suppress_instrumentation", getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation")
    context.attach(context.Context(dict.fromkeys(keys, True)))


class Sender:
    """A bounded queue. `put` never waits, and every span that is lost is counted and reported."""

    def __init__(self, find_destination: Callable[[], Destination | None]) -> None:
        self._find_destination = find_destination
        self._delay_seconds = number_from_env("OTEL_BSP_SCHEDULE_DELAY", default=1000) / 1000
        self._max_waiting = max(number_from_env("OTEL_BSP_MAX_QUEUE_SIZE", default=_MAX_WAITING_SPANS), 1)
        self._batch_size = max(number_from_env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", default=512), 1)
        self._reset()
        self._connect()  # now, so that the background thread imports nothing while the application forks
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)
        for name in _EXPORTER_LOGGERS:
            logging.getLogger(name).addFilter(self._absorb)

    def lift_limits(self) -> None:
        """For a test run, which needs every span, whatever the variables say."""
        self._max_waiting, self._batch_size = _MAX_WAITING_SPANS, 4096

    def _reset(self) -> None:
        """Also runs in a forked child, which must neither resend its parent's spans nor share its connection."""
        self.is_behind = False  # callers then format their own content, so that a burst cannot outrun the thread
        self._lock = threading.RLock()  # the garbage collector may end a span at any point
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Outgoing] = deque()
        self._waiting_chars = 0
        self._accepted = self._settled = self._delivered = self._flush_through = 0
        self._lost = self._lost_at_last_flush = self._lost_reported = 0
        self._reported_at = -math.inf
        self._is_failing = self._is_refusal_reported = False
        self._trouble = self._loss_reason = ""
        self._thread: threading.Thread | None = None
        self._destination: Destination | None = None
        self._exporter: SpanExporter | None = None

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="spanvet-sender", daemon=True)
        self._thread.start()
        if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
            from multiprocessing.util import Finalize

            Finalize(None, self.drain, exitpriority=0)  # its children skip atexit

    def put(self, span: Outgoing) -> None:
        with self._lock:
            if self._thread is None:
                self._start()
            load = max(len(self._waiting) / self._max_waiting, self._waiting_chars / _MAX_WAITING_CHARS)
            self.is_behind = load >= 0.25
            if load < (0.1 if self._is_failing else 1):  # an outage must not cost the application much memory
                self._waiting.append(span)
                self._waiting_chars += span.size
                self._accepted += 1
                if len(self._waiting) in (1, self._batch_size):
                    self._changed.notify_all()
                return
            self._lose(1, "they came faster than they could be sent, and the queue is full")
        self._report()

    def flush(self, timeout_seconds: float) -> bool:
        """Wait for the spans put so far. False if some still wait, or if any were lost since the last flush."""
        with self._changed:
            done = self._wait_until_settled(self._accepted, timeout_seconds)
            lost, self._lost_at_last_flush = self._lost - self._lost_at_last_flush, self._lost
        return done and not lost

    def drain(self) -> None:
        """Before the exit: wait for as long as spans keep arriving at the receiver."""
        goal, delivered, progress_at = self._accepted, self._delivered, time.monotonic()
        while not self._wait_until_settled(goal, _REFUSED_SECONDS):
            if self._delivered > delivered:
                delivered, progress_at = self._delivered, time.monotonic()
            elif self._destination and self._destination.refuses_connections():
                return self._give_up("nothing listens there. Is `spanvet serve` running?")
            elif time.monotonic() - progress_at > _STALL_SECONDS:
                return self._give_up(self._trouble or "the receiver did not answer in time")
        return self._report(now=True)

    def _give_up(self, reason: str) -> None:
        with self._changed:
            self._lose(self._accepted - self._settled, reason)
            self._settled = self._accepted
            self._waiting.clear()
            self._waiting_chars = 0
        self._report(now=True)

    def _lose(self, count: int, reason: str) -> None:
        self._lost += count
        self._loss_reason = reason

    def _wait_until_settled(self, goal: int, timeout_seconds: float) -> bool:
        with self._changed:
            self._flush_through = max(self._flush_through, goal)
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._settled >= goal, timeout_seconds)

    def _run(self) -> None:
        leave_thread_untraced()
        while True:
            batch, through = self._next_batch()
            through -= len(batch)
            for request in _requests(batch):
                through += len(request)
                self._settle(len(request), through, delivered=self._export(request))

    def _settle(self, count: int, through: int, *, delivered: bool) -> None:
        with self._changed:
            self._is_failing = not delivered
            if delivered:
                self._delivered += count
                self._trouble, self._is_refusal_reported = "", False
            elif through > self._settled:  # else they were given up and counted
                self._lose(count, self._trouble or "the export failed")
            self._settled = max(self._settled, through)
            self._changed.notify_all()
        self._report()

    def _next_batch(self) -> tuple[list[Outgoing], int]:
        """The batch, and how many spans are settled once it is."""
        batch: list[Outgoing] = []
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            self._changed.wait_for(self._is_due, self._delay_seconds)
            room = _MAX_BATCH_CHARS
            while self._waiting and len(batch) < self._batch_size and room > 0:
                batch.append(span := self._waiting.popleft())
                room -= span.size
                self._waiting_chars -= span.size
            return batch, self._accepted - len(self._waiting)

    def _is_due(self) -> bool:
        is_batch_full = len(self._waiting) >= self._batch_size or self._waiting_chars >= _MAX_BATCH_CHARS
        return is_batch_full or self._settled < self._flush_through

    def _connect(self) -> SpanExporter | None:
        if (destination := self._find_destination()) != self._destination:
            exporter = destination.new_exporter() if destination else None
            if self._exporter:
                self._exporter.shutdown()
            self._destination, self._exporter = destination, exporter
        return self._exporter

    def _export(self, batch: list[Outgoing]) -> bool:
        try:
            exporter = self._connect()
            return not exporter or exporter.export(cast(list[ReadableSpan], batch)) is SpanExportResult.SUCCESS
        except Exception as error:
            self._trouble = repr(error)
            return False

    def _absorb(self, record: logging.LogRecord) -> bool:
        """Our exporter logs every retry. Keep its first complaint as the reason for one warning of our own."""
        if threading.current_thread() is not self._thread:
            return True
        if record.levelno >= logging.WARNING:
            message = record.getMessage()
            self._trouble = message if _UNAUTHORIZED.search(message) else self._trouble or message
        return False

    def _report(self, *, now: bool = False) -> None:
        with self._changed:
            count = self._lost - self._lost_reported
            is_refusal = self._is_failing and _UNAUTHORIZED.search(self._trouble) is not None
            is_due = now or time.monotonic() - self._reported_at >= _WARN_EVERY_SECONDS
            if not count or (self._is_refusal_reported if is_refusal else not is_due):
                return
            self._lost_reported, self._reported_at = self._lost, time.monotonic()
            self._is_refusal_reported = is_refusal
        if is_refusal and self._destination:
            log.warning("spanvet drops all spans for %s: %s", self._destination, self._destination.refusal())
        else:
            log.warning("spanvet could not send %d span(s) to %s: %s", count, self._destination, self._loss_reason)


def _requests(batch: list[Outgoing]) -> Iterator[list[Outgoing]]:
    """Finishes the spans, and only then knows their true size."""
    request: list[Outgoing] = []
    room = _MAX_BATCH_CHARS
    for span in batch:
        chars = span.finish() or 0
        if request and chars > room:
            yield request
            request, room = [], _MAX_BATCH_CHARS
        request.append(span)
        room -= chars
    if request:
        yield request
