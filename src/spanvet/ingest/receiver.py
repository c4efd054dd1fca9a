"""What both transports do with a request: decode it, put it on disk, and say what was refused."""

from __future__ import annotations

import importlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.rpc.error_details_pb2 import BadRequest
from google.rpc.status_pb2 import Status

from spanvet.errors import SpanvetError
from spanvet.ingest.otlp import MAX_REQUEST_BYTES, TRACES, Refused, Signal, Unavailable, Undecodable, Unwritable, gist
from spanvet.store import Store

RETRY_AFTER_SECONDS = 1  # exporters give up on a batch when told to wait past their deadline
MAX_BACKLOG_BYTES = 256 << 20  # in the journal, compressed
_DRAIN_BYTES = 32 << 20
_DRAIN_SECONDS = 1.0
_log = logging.getLogger(__name__)


def status_of(error: SpanvetError) -> Any:
    """A failure as both transports describe it."""
    status = Status(message=str(error))
    if isinstance(error, Undecodable):
        status.details.add().Pack(BadRequest(field_violations=[{"description": str(error)}]))
    return status


def metrics_response() -> Any:
    """Success with a warning: an error would make an SDK that exports all signals log it, or retry, without end."""
    from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse

    response = ExportMetricsServiceResponse()
    response.partial_success.error_message = "spanvet stores no metrics; set OTEL_METRICS_EXPORTER=none"
    return response


class Receiver:
    """Thread-safe. `run_writer` must run in one thread for as long as requests come."""

    def __init__(self, store: Store, max_request_bytes: int, max_backlog_bytes: int) -> None:
        self._store, self._max_backlog = store, max_backlog_bytes
        self.max_request_bytes = max_request_bytes
        self._max_in_flight = 2 * max(max_request_bytes, MAX_REQUEST_BYTES)  # in memory
        self._state = threading.Lock()
        self._decoding = threading.Semaphore(4)  # inflated and decoded requests are what takes memory
        self._wake = threading.Event()
        self._stopping = False
        self._in_flight = self._undrained = 0
        store.journal.keeps_rows = True
        self._backlog = store.journal.size()
        self._refused: Counter[str] = Counter()
        self.last_accepted: float | None = None  # on the monotonic clock

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        """Reserves memory for a request, or refuses it: waiting requests would make an unbounded queue."""
        with self._state:
            if self._backlog > self._max_backlog or self._in_flight + size > self._max_in_flight:
                raise Unavailable("the receiver is overloaded; retry shortly")
            self._in_flight += size
        try:
            yield
        finally:
            with self._state:
                self._in_flight -= size

    def accept(self, signal: Signal, body: bytes, *, is_json: bool = False, encoding: str = "identity") -> Any:
        """Returns the export response, once the request's valid records are on disk."""
        from spanvet.ingest.decode import decode
        from spanvet.ingest.inflate import inflate
        from spanvet.ingest.otlp_json import decode_json, parse

        with self._decoding:
            body = inflate(body, encoding, self.max_request_bytes)
            decoded = decode_json(signal, parse(body or b"{}")) if is_json else decode(signal, body)
            if decoded.rows.num_rows:
                try:
                    size = self._store.journal.append(signal.table, decoded.rows)
                except OSError as error:
                    raise Unwritable(f"the receiver cannot write to its store: {error.strerror}") from error
                with self._state:
                    self._backlog += size
                    self.last_accepted = time.monotonic()
                    self._undrained += decoded.rows.get_total_buffer_size()
                    if self._undrained >= _DRAIN_BYTES:
                        self._undrained = 0
                        self._wake.set()
        response = signal.response()
        if refused := decoded.refusals.counts:
            setattr(response.partial_success, f"rejected_{signal.nesting[2]}", refused.total())
            response.partial_success.error_message = decoded.refusals.explain()
            for reason, count in refused.items():
                self._count(f"{signal.noun} refused: {gist(reason)}", count)
        return response

    def note_refusal(self, error: Refused) -> None:
        if not isinstance(error, Unavailable):
            self._count(f"request refused: {gist(str(error))}", 1)

    def _count(self, reason: str, count: int) -> None:
        """Exporters do not show refusals, so the store keeps count of them for `spanvet doctor`."""
        with self._state:
            self._refused[reason] += count

    def warm_up(self) -> None:
        """Loads and prepares all that a request needs, while the ports already answer and before one has to wait."""
        importlib.import_module("spanvet.store.received")
        from spanvet.ingest.otlp_json import decode_json

        span = {"traceId": "1" * 32, "spanId": "1" * 16, "attributes": [{"key": "", "value": {"doubleValue": 1}}]}
        decode_json(TRACES, {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})

    def run_writer(self) -> None:
        """Moves the journal into the tables until `stop`, and once more after it."""
        while True:
            self._wake.wait(_DRAIN_SECONDS)
            self._wake.clear()
            is_last = self._stopping
            try:
                self._store.drain()
                self._save_refusals()
            except Exception as error:  # the journal keeps the data, and the next round tries again
                _log.error("Cannot write to the store %s: %s", self._store.path, error)
                time.sleep(_DRAIN_SECONDS)
            with self._state:
                self._backlog = self._store.journal.size()
            if is_last:
                return

    def _save_refusals(self) -> None:
        with self._state:
            refused, self._refused = self._refused, Counter()
        for reason, count in refused.most_common(3):
            _log.warning("%s (%d)", reason, count)
        self._store.count_refusals(refused)

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
