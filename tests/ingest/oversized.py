"""Made-up requests around the receiver's limits, for the tests and the benchmark."""

import gzip
import resource
from dataclasses import dataclass

from spanvet.ingest.otlp import FULL, LOGS, MAX_REQUEST_BYTES, TRACES, Signal
from spanvet.ingest.wire import CHILD, ENTRY, wrapped

MIB, CAP_BYTES = 1 << 20, 10**9
ROOM = MAX_REQUEST_BYTES - 1000


def cap_memory(pid):
    resource.prlimit(pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))


@dataclass
class Sent:
    body: bytes
    is_json: bool = False
    signal: Signal = TRACES
    is_gzip: bool = False

    def zipped(self):
        return Sent(gzip.compress(self.body, 1), self.is_json, self.signal, True)


def _span(rest=b"", number=1):
    return wrapped(0x0A, number.to_bytes(16)) + wrapped(0x12, number.to_bytes(8)) + rest


def _request(records, described=b"", signal=TRACES):
    return Sent(wrapped(ENTRY, wrapped(ENTRY, described) + wrapped(CHILD, records)), signal=signal)


def _one_span(rest):
    return _request(wrapped(CHILD, _span(rest)))


def _spans(count, described=b""):
    return _request(b"".join(wrapped(CHILD, _span(number=n + 1)) for n in range(count)), described)


def _pair(value):
    return wrapped(0x0A, b"key") + wrapped(0x12, value)


def _listing(items):
    return _one_span(wrapped(0x4A, _pair(wrapped(0x2A, items))))


def _nested(depth, text):
    heads, size = [], len(inner := wrapped(0x0A, text))
    for tag in (0x0A, 0x2A) * depth:
        heads.append(bytes([tag, *(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14)), size >> 21]))
        size += 5
    return _one_span(wrapped(0x4A, _pair(b"".join(reversed(heads)) + inner)))


def _json(members):
    ids = b'"traceId":"%s","spanId":"%s",' % (b"1" * 32, b"1" * 16)
    return Sent(b'{"resourceSpans":[{"scopeSpans":[{"spans":[{%s%s}]}]}]}' % (ids, members), True)


def _json_text(text):
    return _json(b'"attributes":[{"key":"k","value":{"stringValue":"%s"}}]' % text)


def _resource(text):
    return wrapped(0x0A, _pair(wrapped(0x0A, text)))


PAST = {
    "size": lambda: Sent(bytes(MAX_REQUEST_BYTES + 1)),
    "inflated size": lambda: Sent(gzip.compress(bytes(16 * MIB)) * 256, is_gzip=True),
    "records": lambda: _request(b"\x12\0" * (FULL.records + 1)),
    "empty resources": lambda: Sent(b"\x0a\0" * (ROOM // 2)),
    "empty attributes": lambda: _one_span(b"\x4a\0" * (ROOM // 2)),
    "items of a list": lambda: _listing(b"\x0a\0" * (FULL.values + 200_000)),
    "control characters": lambda: _listing(wrapped(0x0A, wrapped(0x0A, bytes(6 * MIB)))),
    "text in a list": lambda: _listing(wrapped(0x0A, wrapped(0x0A, b"x" * ROOM))),
    "nesting": lambda: _nested(1000, b'"' * (30 * MIB)),
    "repeated resource": lambda: _spans(2000, _resource(b"r" * MIB)),
    "repeated control characters": lambda: _spans(FULL.repeated_bytes // MIB - 1, _resource(bytes(MIB))),
    "JSON records": lambda: Sent(
        b'{"resourceSpans":[{"scopeSpans":[{"spans":[%s{}]}]}]}' % (b"{}," * FULL.records), True
    ),
    "JSON values": lambda: _json(b'"events":[%s{}]' % (b"{}," * (ROOM // 3))),
    "JSON nesting": lambda: Sent(b"[" * 1_000_000 + b" " * (60 * MIB), True),
}
_MOST = FULL.values - 100
WITHIN = {
    "one text": lambda: _one_span(wrapped(0x4A, _pair(wrapped(0x0A, b'"' * ROOM)))),
    "one text in a list": lambda: _listing(
        wrapped(0x0A, wrapped(0x0A, b'"' * (FULL.nested_bytes - 1000) + "😀".encode()))
    ),
    "spans": lambda: _spans(FULL.records),
    "empty log records": lambda: _request(b"\x12\0" * FULL.records, signal=LOGS),
    "empty attributes": lambda: _one_span(b"\x4a\0" * _MOST),
    "empty events": lambda: _one_span(b"\x5a\0" * _MOST),
    "empty links": lambda: _one_span(b"\x6a\0" * _MOST),
    "items of a list": lambda: _listing(b"\x0a\2\x32\0" * _MOST),
    "repeated resource": lambda: _spans(FULL.repeated_bytes // MIB - 1, _resource(b"r" * MIB)),
    "JSON events": lambda: _json(b'"events":[%s{}]' % (b"{}," * (_MOST // 2))),
    "JSON objects": lambda: _json(b'"unknown":[%s0]' % ((b'{"a":' * 99 + b"0" + b"}" * 99 + b",") * (_MOST // 100))),
    "JSON text": lambda: _json_text(b"x" * ROOM + "😀".encode()),
    "JSON text with half an emoji": lambda: _json_text(b"x" * ROOM + "😀".encode() + rb"\ud83d"),
}
