"""What both transports do with a request: decode it, put it on disk, and say what was refused."""

from __future__ import annotations

import importlib
import math
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.rpc.error_details_pb2 import BadRequest
from google.rpc.status_pb2 import Status

from spanvet.errors import SpanvetError
from spanvet.ingest import memory, otlp
from spanvet.ingest.otlp import FULL, TRACES, Refusals, Signal, TooLarge, Unavailable, Undecodable
from spanvet.ingest.redaction import redactor
from spanvet.ingest.tally import Tally
from spanvet.store import Store

if TYPE_CHECKING:
    import pyarrow as pa

RETRY_AFTER_SECONDS = 1  # exporters give up on a batch when told to wait past their deadline
UPLOAD_SECONDS = 60  # a stalled upload must give back the memory reserved for it
MAX_BACKLOG_BYTES = 256 << 20  # in the journal, compressed
_DRAIN_BYTES = 32 << 20
_DRAIN_SECONDS = 1.0
_BLIND_READS = 2  # at once, of requests whose size shows only afterwards, as over gRPC
_PROBE_SECONDS, _PROBE_BYTES = 1.0, 64 << 10
# Decoding is what takes memory. A request tries to make do with one share of it, then with two, then with all.
_SHARES = 4
_SHARE_BYTES, _SHARE_RECORDS, _SHARE_REPEATED_BYTES = 3 << 19, 25_000, 16 << 20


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

    def __init__(self, store: Store, config: Path | None, max_request_bytes: int, max_backlog_bytes: int) -> None:
        self._store, self._max_backlog, self._redact = store, max_backlog_bytes, redactor(store, config)
        self.max_request_bytes = max_request_bytes
        self._max_in_flight = max(max_request_bytes, otlp.MAX_REQUEST_BYTES) * 3 // 2  # in memory
        self._state, self._probing, self._next_in_line = threading.Lock(), threading.Lock(), threading.Lock()
        self._shares = threading.Semaphore(_SHARES)
        self.blind_reads = threading.Semaphore(_BLIND_READS)
        self._decoding = threading.Lock()  # it needs the interpreter's lock, which threads lose time passing round
        self._wake = threading.Event()
        self._stopping = False
        self._in_flight = self._undrained = 0
        self._write_problem = self._drain_problem = ""
        self._written_at = -math.inf  # or tried in vain
        store.journal.keeps_rows = True
        self.tally = Tally()
        self.backlog, self.damaged_segments = store.journal.size(), len(store.journal.damaged())
        self.last_accepted: float | None = None  # on the monotonic clock

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        """Reserves memory for a request, or refuses it: waiting requests would make an unbounded queue."""
        with self._state:
            if self.backlog > self._max_backlog or self._in_flight + size > self._max_in_flight:
                raise Unavailable("the receiver is overloaded; retry shortly")
            self._in_flight += size
        try:
            yield
        finally:
            with self._state:
                self._in_flight -= size

    def too_large(self) -> str:
        return f"the request is larger than {self.max_request_bytes >> 20} MiB; send smaller batches"

    def accept(self, signal: Signal, body: bytes, *, is_json: bool = False, encoding: str = "identity") -> Any:
        """Returns the export response, once the request's valid records are on disk."""
        for shares in (1, 2, _SHARES):
            with suppress(*([TooLarge] if shares < _SHARES else [])), self._memory(shares):
                size, refusals = self._take(signal, body, shares, is_json, encoding)
                if size > _DRAIN_BYTES:  # moving these rows takes so much that no other may be decoded meanwhile
                    self._try_to_drain()
                break
        response = signal.response()
        if refusals.counts:
            setattr(response.partial_success, f"rejected_{signal.nesting[2]}", refusals.counts.total())
            response.partial_success.error_message = refusals.explain()
        return response

    @contextmanager
    def _memory(self, shares: int) -> Iterator[None]:
        with ExitStack() as held:
            with self._next_in_line:
                for _ in range(shares):
                    held.enter_context(self._shares)
            for _ in range(_BLIND_READS if shares == _SHARES else 0):
                if self.blind_reads.acquire(timeout=1):  # a slow upload must not stall all other senders
                    held.callback(self.blind_reads.release)
            try:
                yield
            except Exception as error:
                memory.let_go(error)
                if isinstance(error, MemoryError):
                    raise Unavailable("the receiver is short of memory; retry, or send smaller batches") from None
                raise
            finally:
                if shares == _SHARES:
                    memory.give_back()

    def _take(self, signal: Signal, body: bytes, shares: int, is_json: bool, encoding: str) -> tuple[int, Refusals]:
        """Returns what its rows take in memory, and which were left out."""
        from spanvet.ingest import census
        from spanvet.ingest.decode import decode
        from spanvet.ingest.inflate import inflate
        from spanvet.ingest.otlp_json import decode_json, parse

        max_bytes, limits = self.max_request_bytes, FULL
        if shares < _SHARES:
            max_bytes = min(max_bytes, shares * _SHARE_BYTES)
            limits = replace(FULL, records=shares * _SHARE_RECORDS, repeated_bytes=shares * _SHARE_REPEATED_BYTES)
        body = inflate(body, encoding, max_bytes)
        if is_json:
            census.check_json(body)
            decoded = decode_json(signal, parse(body or b"{}"), limits)
        else:
            census.check_protobuf(signal, body)
            with self._decoding:
                decoded = decode(signal, body, limits=limits)
        del body
        if decoded.rows.num_rows:
            self._journal(signal, decoded.rows)
        self.tally.add(signal, decoded.rows.num_rows, decoded.refusals)
        return decoded.rows.get_total_buffer_size(), decoded.refusals

    def _journal(self, signal: Signal, rows: pa.Table) -> None:
        with self._writing():
            size = self._store.journal.append(signal.table, self._redact(signal.table, rows))
        with self._state:
            self.backlog += size
            self.last_accepted = time.monotonic()
            self._undrained += rows.get_total_buffer_size()
            if self._undrained >= _DRAIN_BYTES:
                self._wake.set()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Notes whether it went well. Only redaction raises a SpanvetError, and nothing is stored unredacted."""
        try:
            yield
        except (OSError, SpanvetError) as error:
            refusal = (
                otlp.Unwritable(f"the receiver cannot write to its store: {error.strerror}")
                if isinstance(error, OSError)
                else otlp.Unredactable()
            )
            self._write_problem = str(refusal)
            self.tally.say(f"Senders are told to wait: {str(refusal).partition(';')[0]} ({error})")
            raise refusal from error
        else:
            self._write_problem = ""
        finally:
            self._written_at = time.monotonic()

    def problem(self) -> str:
        """Why spans cannot be stored now, if they can't. Unless a request has just tried, it tries a write itself."""
        with self._probing, suppress(Unavailable):
            if time.monotonic() - self._written_at > _PROBE_SECONDS:
                with self._writing():
                    if self._write_problem:
                        self._redact.current()
                    self._store.folder.write(name := f".probe-{uuid.uuid4().hex}", bytes(_PROBE_BYTES))
                    self._store.folder.delete(name)
        return self._write_problem or self._drain_problem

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
            self._try_to_drain()
            if is_last:
                return
            time.sleep(_DRAIN_SECONDS if self._drain_problem else 0)

    def _try_to_drain(self) -> None:
        try:
            try:
                self._undrained = 0
                self._store.drain()
                self.tally.save(self._store)
            finally:
                journal = self._store.journal
                self.backlog, self.damaged_segments = journal.size(), len(journal.damaged())
            self._drain_problem = ""
        except BaseException as error:  # a panic in a data library is no Exception
            self._drain_problem = "the receiver cannot move its journal into the tables"
            self.tally.say(f"Cannot write to the store {self._store.path}; its journal keeps the spans ({error})")

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
