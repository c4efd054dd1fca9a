"""The workload's requests in any amount, and in other encodings and shapes."""

import base64
import json
import struct

import numpy as np
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

DAY_NS = 86_400 * 10**9
START_NS = 1_796_083_200 * 10**9  # 1 December 2026, the generator's first day
SESSION_KEY = "gen_ai.conversation.id"


def spans_of(request):
    return [span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans]


def text_of(span, key):
    return next((pair.value.string_value for pair in span.attributes if pair.key == key), None)


class Copies:
    """Makes new sessions out of a workload's, by overwriting the ids and times in its encoded requests.

    That costs far less than receiving them. Every copy has the workload's true counts.
    """

    def __init__(self, files):
        bodies = [path.read_bytes() for path in files]
        spans = [spans_of(ExportTraceServiceRequest.FromString(body)) for body in bodies]
        firsts, placed = {}, {}
        for root in (span for some in spans for span in some if not span.parent_span_id):
            placed[root.trace_id] = firsts.setdefault(
                text_of(root, SESSION_KEY), (len(firsts), root.start_time_unix_nano)
            )
        self._sessions = len(firsts)
        self._requests = [_Template(body, some, placed) for body, some in zip(bodies, spans, strict=True)]

    def requests(self, copy, start_ns, length_ns):
        """The requests of the copy with this number. Its sessions begin evenly over the given period."""
        return (request.filled(copy, start_ns, length_ns // self._sessions) for request in self._requests)

    def month(self, copies, first=0):
        """The requests of so many copies, in order of time over 30 days."""
        length_ns = 30 * DAY_NS // copies
        for copy in range(copies):
            yield from self.requests(first + copy, START_NS + copy * length_ns, length_ns)


class _Template:
    """One request, and where its ids and times lie. `placed` has each trace's session: its rank and its start."""

    def __init__(self, body, spans, placed):
        traces, ids, times, names, at = [], [], [], [], 0
        for span in spans:
            # The fields are encoded in order, each after a tag and, for an id, a length.
            traces.append(at := body.index(span.trace_id + b"\x12\x08" + span.span_id, at))
            ids += [at + 18, at + 28] if span.parent_span_id else [at + 18]
            at = body.index(struct.pack("<QBQ", span.start_time_unix_nano, 0x41, span.end_time_unix_nano), at)
            times += [at, at + 9]
            for pair in span.attributes:
                if pair.key in (SESSION_KEY, "gen_ai.response.id"):
                    names.append(body.index(name := pair.value.string_value.encode(), at) + len(name) - 6)
        self._body = np.frombuffer(body, np.uint8)
        self._traces, self._ids, self._times, self._name_ends = (
            np.array(starts, np.int32)[:, None] + np.arange(width, dtype=np.int32)
            for starts, width in ((traces, 16), (ids, 8), (times, 8), (names, 6))
        )
        self._ranks, began = np.repeat([placed[span.trace_id] for span in spans], 2, axis=0).T
        self._into_session_ns = self._body[self._times].view("<i8")[:, 0] - began

    def filled(self, copy, start_ns, gap_ns):
        body, mask = self._body.copy(), np.random.default_rng(copy).integers(256, size=16, dtype=np.uint8)
        body[self._traces] ^= mask
        body[self._ids] ^= mask[:8]
        body[self._times] = (start_ns + self._ranks * gap_ns + self._into_session_ns)[:, None].view(np.uint8)
        body[self._name_ends] = np.frombuffer(b"%06x" % copy, np.uint8)
        return body.tobytes()


def as_json(body):
    document = MessageToDict(ExportTraceServiceRequest.FromString(body), use_integers_for_enums=True)
    for resource in document["resourceSpans"]:
        for span in (span for scope in resource["scopeSpans"] for span in scope["spans"]):
            span |= {
                key: base64.b64decode(span[key]).hex() for key in ("traceId", "spanId", "parentSpanId") if key in span
            }
    return json.dumps(document).encode()


def as_single_spans(body):
    """One request for each span, as a SimpleSpanProcessor sends them."""
    request = ExportTraceServiceRequest.FromString(body)
    for span in spans_of(ExportTraceServiceRequest.FromString(body)):
        del (spans := request.resource_spans[0].scope_spans[0].spans)[:]
        spans.append(span)
        yield request.SerializeToString()


def with_attribute(bodies, key, value_of):
    """Sets an attribute of each root span to `value_of(rank)`, where `rank` numbers the sessions."""
    ranks = {}
    for request in map(ExportTraceServiceRequest.FromString, bodies):
        for root in (span for span in spans_of(request) if not span.parent_span_id):
            pair = next((pair for pair in root.attributes if pair.key == key), None) or root.attributes.add(key=key)
            pair.value.string_value = value_of(ranks.setdefault(text_of(root, SESSION_KEY), len(ranks)))
        yield request.SerializeToString()


def write_all(folder, bodies):
    folder.mkdir(exist_ok=True)
    for number, body in enumerate(bodies):
        (folder / f"{number:06}.pb").write_bytes(body)
    return folder
