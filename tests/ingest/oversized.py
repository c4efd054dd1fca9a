"""Made-up requests around the receiver's limits, for the tests and the benchmark."""

import gzip
import http.client
import itertools
import re
import resource
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import grpc

from spanvet.ingest.otlp import FULL, LOGS, MAX_REQUEST_BYTES, TRACES, Signal
from spanvet.ingest.wire import CHILD, ENTRY, wrapped

MIB, CAP_BYTES = 1 << 20, 10**9
ROOM = MAX_REQUEST_BYTES - 1000
_numbers = itertools.count(1)


def cap_memory(pid):
    resource.prlimit(pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


@dataclass
class Sent:
    body: bytes
    is_json: bool = False
    signal: Signal = TRACES
    is_gzip: bool = False

    @property
    def suits_grpc(self):
        return not self.is_json and not self.is_gzip

    def zipped(self):
        return self if self.is_gzip else Sent(gzip.compress(self.body, 1), self.is_json, self.signal, True)

    def over_http(self, port):
        """The status."""
        headers = {"Content-Type": "application/json" if self.is_json else "application/x-protobuf"}
        headers["Content-Encoding"] = "gzip" if self.is_gzip else "identity"
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as client:
            client.request("POST", self.signal.path, self.body, headers)
            return client.getresponse().status

    def over_grpc(self, port, **options):
        """The name of the code."""
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            call = channel.unary_unary(f"/{self.signal.service}/Export").future(self.body, timeout=300, **options)
            return call.code().name


def _span(rest=b""):
    number = next(_numbers)
    return wrapped(0x0A, number.to_bytes(16)) + wrapped(0x12, number.to_bytes(8)) + rest


def _request(records, described=b"", signal=TRACES):
    return Sent(wrapped(ENTRY, wrapped(ENTRY, described) + wrapped(CHILD, records)), signal=signal)


def _one_span(rest):
    return _request(wrapped(CHILD, _span(rest)))


def _spans(count, described=b""):
    return _request(b"".join(wrapped(CHILD, _span()) for _ in range(count)), described)


def _pair(value):
    return wrapped(0x0A, b"key") + wrapped(0x12, value)


def _key(number):
    return b"\x0a\x09\x0a\x07%07d" % number


def _listing(items):
    return _one_span(wrapped(0x4A, _pair(wrapped(0x2A, items))))


def _nested(depth, text):
    heads, size = [], len(inner := wrapped(0x0A, text))
    for tag in (0x0A, 0x2A) * depth:
        heads.append(bytes([tag, *(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14)), size >> 21]))
        size += 5
    return _one_span(wrapped(0x4A, _pair(b"".join(reversed(heads)) + inner)))


def _json(members):
    ids = b'"traceId":"%032x","spanId":"%016x",' % (next(_numbers), 1)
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
    "nesting": lambda: _nested(1000, b'"' * (20 * MIB)),
    "nesting of groups": lambda: Sent(b"\x7b" * MIB),
    "nesting of groups in a large span": lambda: _one_span(b"\x7b" * ROOM),
    "repeated resource": lambda: _spans(2000, _resource(b"r" * MIB)),
    "repeated control characters": lambda: _spans(FULL.repeated_bytes // MIB - 1, _resource(bytes(MIB))),
    "JSON records": lambda: Sent(
        b'{"resourceSpans":[{"scopeSpans":[{"spans":[%s{}]}]}]}' % (b"{}," * FULL.records), True
    ),
    "JSON values": lambda: _json(b'"events":[%s{}]' % (b"{}," * (ROOM // 3))),
    "JSON with an emoji": lambda: _json_text(b"x" * ROOM + "😀".encode()),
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
    "unknown fields": lambda: _one_span(b"\xf8\7\0\x2a\1x" * (ROOM // 6)),
    "empty attributes": lambda: _one_span(b"\x4a\0" * _MOST),
    "empty events": lambda: _one_span(b"\x5a\0" * _MOST),
    "empty links": lambda: _one_span(b"\x6a\0" * _MOST),
    "items of a list": lambda: _listing(b"\x0a\0" * _MOST),
    "keys of a map": lambda: _one_span(wrapped(0x4A, _pair(wrapped(0x32, b"".join(map(_key, range(_MOST // 2))))))),
    "repeated resource": lambda: _spans(FULL.repeated_bytes // MIB - 1, _resource(b"r" * MIB)),
    "JSON events": lambda: _json(b'"events":[%s{}]' % (b"{}," * (_MOST // 2))),
    "JSON objects": lambda: _json(b'"unknown":[%s0]' % ((b'{"a":' * 99 + b"0" + b"}" * 99 + b",") * (_MOST // 100))),
    "JSON text": lambda: _json_text(b"x" * ROOM),
    "JSON text with an emoji": lambda: _json_text(b"x" * (ROOM // 2) + "😀".encode()),
    "JSON text with half an emoji": lambda: _json_text(b"x" * (ROOM // 2) + "😀".encode() + rb"\ud83d"),
}
