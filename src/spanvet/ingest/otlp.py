"""The two OTLP signals that spanvet stores, and what can be wrong with a request."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar

from opentelemetry.proto.collector.logs.v1 import logs_service_pb2
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanvet.errors import SpanvetError

MAX_REQUEST_BYTES = 64 << 20  # as sent, and after inflating
# Each Content-Encoding, and the Arrow codec that reads it. Its gzip reads zlib data too.
ENCODINGS = {"identity": None, "gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "zstd": "zstd"}


@dataclass(frozen=True)
class Limits:
    """What one request may hold."""

    records: int  # spans or log records
    values: int  # records, attributes, events, links, and the items of lists and maps; in JSON, all members and items
    nested_bytes: int  # of lists and maps, with six for a control character, as JSON spells it
    repeated_bytes: int  # of its resources and scopes, once each record has its copy


FULL = Limits(records=250_000, values=2_000_000, nested_bytes=24 << 20, repeated_bytes=128 << 20)


class Refused(SpanvetError):
    """A request is not taken. Whatever the message quotes from it comes last, in brackets, which `gist` cuts off.

    Senders retry 429, 502, 503 and 504, and older Python exporters any 5xx but not 429. Python's retry
    RESOURCE_EXHAUSTED and others drop it. So what may pass is 503 or UNAVAILABLE, and nothing else is.
    See https://opentelemetry.io/docs/specs/otlp/#failures-1
    """

    label: ClassVar[str]  # in the metrics
    http_status: ClassVar[int]
    grpc_code: ClassVar[str] = "INVALID_ARGUMENT"


class Undecodable(Refused):
    label, http_status = "undecodable", 400


class Unauthorized(Refused):
    label, http_status, grpc_code = "unauthorized", 401, "UNAUTHENTICATED"

    def __init__(self) -> None:
        super().__init__("it lacks the receiver's SPANVET_SEND_TOKEN; send the header `Authorization: Bearer TOKEN`")


class OtherSite(Refused):
    label, http_status = "other_site", 403


class Incomplete(Refused):
    label, http_status, grpc_code = "incomplete", 408, "CANCELLED"

    def __init__(self) -> None:
        super().__init__("the request did not arrive whole")


class TooLarge(Refused):
    label, http_status, grpc_code = "too_large", 413, "RESOURCE_EXHAUSTED"


class Unread(TooLarge):
    """gRPC refuses a call that is too large by itself. To a handler, that looks like a call that was cancelled."""

    label = "too_large_or_cancelled"


class Unsupported(Refused):
    label, http_status = "unsupported", 415


class Unavailable(Refused):
    """The request is fine but cannot be taken now."""

    label, http_status, grpc_code = "overloaded", 503, "UNAVAILABLE"


class Unwritable(Unavailable):
    label = "unwritable"


class Unredactable(Unavailable):
    label = "redaction_rules"

    def __init__(self) -> None:
        super().__init__("the receiver cannot use its redaction rules; its log says why")


def gist(reason: str) -> str:
    """A refusal's reason without anything that was sent. Only its sender may see that, since it is not redacted."""
    return reason.partition(" (")[0]


@dataclass
class Refusals:
    """How many records were left out for each reason, and which was the first."""

    noun: str
    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)

    def add(self, reason: str, count: int = 1, name: Any = "", span_id: Any = "") -> None:
        if count:
            self.counts[reason] += count
            label = [repr(str(name)[:80]) if name else "", f"span id {str(span_id)[:32]!r}" if span_id else ""]
            self.firsts.setdefault(reason, ", ".join(filter(None, label)))

    def add_malformed(self, error: Exception, source: Any, name_key: str, id_key: str) -> None:
        """For a record that could not be read from JSON."""
        known = source if isinstance(source, dict) else {}
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:200]
        self.add(f"malformed ({cause})", 1, known.get(name_key), known.get(id_key))

    def explain(self) -> str:
        def one(reason: str, count: int) -> str:
            first = self.firsts[reason] and f" ({'the first is ' * (count > 1)}{self.firsts[reason]})"
            return f"{count:,} {self.noun}{'s' * (count > 1)} refused{first}: {reason}"

        return "; ".join(one(*counted) for counted in self.counts.most_common(5))


@dataclass(frozen=True, eq=False)
class Signal:
    table: str
    noun: str
    path: str  # over HTTP
    service: str  # over gRPC
    request: Any  # the protobuf classes
    response: Any
    record: Any
    nesting: tuple[str, str, str]  # the fields that lead from a request to its records


TRACES = Signal(
    "spans",
    "span",
    "/v1/traces",
    "opentelemetry.proto.collector.trace.v1.TraceService",
    trace_service_pb2.ExportTraceServiceRequest,
    trace_service_pb2.ExportTraceServiceResponse,
    Span,
    ("resource_spans", "scope_spans", "spans"),
)
LOGS = Signal(
    "logs",
    "log record",
    "/v1/logs",
    "opentelemetry.proto.collector.logs.v1.LogsService",
    logs_service_pb2.ExportLogsServiceRequest,
    logs_service_pb2.ExportLogsServiceResponse,
    LogRecord,
    ("resource_logs", "scope_logs", "log_records"),
)
SIGNALS = (TRACES, LOGS)
