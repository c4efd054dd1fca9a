"""What is recorded beside a span, and the span as our exporter alone sees it."""

from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.trace import Span, SpanContext, Status, StatusCode

from spanvet.sdk import _snapshot
from spanvet.sdk._capture import MAX_VALUE_CHARS, Capture, parsed
from spanvet.sdk._faults import guarded
from spanvet.sdk._settings import Settings

CONVERSATION_ID = "gen_ai.conversation.id"
INPUT_MESSAGES = "gen_ai.input.messages"
OUTPUT_MESSAGES = "gen_ai.output.messages"
SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"
TOOL_DEFINITIONS = "gen_ai.tool.definitions"
TOOL_ARGUMENTS = "gen_ai.tool.call.arguments"
TOOL_RESULT = "gen_ai.tool.call.result"
CONTENT = frozenset(
    (INPUT_MESSAGES, OUTPUT_MESSAGES, SYSTEM_INSTRUCTIONS, TOOL_DEFINITIONS, TOOL_ARGUMENTS, TOOL_RESULT)
)
_TRUNCATED = "spanvet.truncated"
_MOST_DEFERRED, _MOST_SNAPSHOTS = 3 * MAX_VALUE_CHARS, 1000

Reader = Callable[[Any], None]


class Record:
    """What we know about one open span. Facts are for every backend; content and error messages are for ours.

    While `defers` is set, the caller pays only for a snapshot of each value. `settle` does the rest.
    """

    error_message: str | None = None
    exception: dict[str, str] | None = None
    deferred_size = 0

    def __init__(
        self,
        span: Span,
        first_facts: Mapping[str, Any],
        capture: Capture,
        end: "Callable[[Record, int | None], None]",
        captures: bool,
        defers: bool,
    ) -> None:
        self.span = span
        self.first_facts = first_facts
        self.capture = capture
        self.captures = captures
        self.facts: dict[str, Any] = {}
        self.content: dict[str, str | bool] = {}
        self._end = end
        self._defers = defers
        self._deferred: list[tuple[str | Reader, _snapshot.Snapshot]] = []

    def add_content(self, reader: str | Reader, value: object) -> None:
        """`reader` is the attribute that the value becomes, or a function that gets the value or an equal one."""
        if not self.captures:
            return
        if self._defers and (snapshot := _snapshot.take(value, flatten=type(reader) is str)) is not None:
            self._deferred.append((reader, snapshot))
            self.deferred_size += len(snapshot)
            if self.deferred_size > _MOST_DEFERRED or len(self._deferred) > _MOST_SNAPSHOTS:  # a long stream
                self.settle()
        else:
            self.settle()
            self._read(reader, value)

    def settle(self) -> None:
        """Call it before using `capture`: a secret in an earlier value is masked in later ones too."""
        if self._deferred:
            deferred, self._deferred = self._deferred, []
            self._defers, self.deferred_size = False, 0
            for reader, snapshot in deferred:
                self._read_snapshot(reader, snapshot)

    @guarded
    def _read_snapshot(self, reader: str | Reader, snapshot: _snapshot.Snapshot) -> None:
        self._read(reader, _snapshot.restore(snapshot))

    def _read(self, reader: str | Reader, value: object) -> None:
        if isinstance(reader, str):
            by_name = reader != TOOL_DEFINITIONS  # a schema names a password without holding one
            self.content[reader] = self.capture.text(value, by_name=by_name, newest_first=reader == INPUT_MESSAGES)
        else:
            reader(value)

    def settled_content(self) -> dict[str, str | bool]:
        self.settle()
        return self.content | {_TRUNCATED: True} if self.capture.truncated else self.content

    def write_to_span(self, *, with_content: bool) -> None:
        if self.facts:
            self.span.set_attributes(self.facts)
        if with_content:
            self.span.set_attributes(self.settled_content())
        if with_content and self.exception:
            self.span.add_event("exception", self.exception)
            self.exception = None
        if self.error_message is not None:
            self.span.set_status(Status(StatusCode.ERROR, self.error_message if with_content else None))

    def end(self, end_time_ns: int | None = None) -> None:
        self._end(self, end_time_ns)


class Outgoing:
    """A finished span on its way to our exporter. What is laid over it escapes the provider's attribute limits."""

    def __init__(
        self, span: sdk.ReadableSpan, resource: Resource, record: Record | None, session_id: str, settings: Settings
    ) -> None:
        self._span = span
        self._record = record
        self._session_id = session_id
        self._settings = settings
        self.resource = resource
        self.context: SpanContext = span.context
        if record is None:
            self.size = _chars(span.attributes or {})  # roughly, until `finish`
        else:
            self.size = record.deferred_size + (_chars(record.content) if record.content else 0)
            self.size += _chars(record.exception) if record.exception else 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._span, name)

    def get_span_context(self) -> SpanContext:
        return self.context

    @guarded
    def finish(self) -> int:
        """Do the work that the caller was spared. Returns the length of the span's texts."""
        record, span = self._record, self._span
        self.attributes: dict[str, Any] = {}  # after a fault, nothing unmasked is sent
        added = {**record.first_facts, **record.facts, **record.settled_content()} if record else {}
        if self._session_id:  # again: a library may have set an id of its own, or filled the span
            added[CONVERSATION_ID] = self._session_id
        attributes = dict(span.attributes or {})
        capture = self._settings.new_capture()
        for key in CONTENT.intersection(attributes).difference(added):  # another library captured it
            value = attributes.pop(key)
            if self._settings.captures:
                attributes[key] = value if key == TOOL_DEFINITIONS else capture.text(parsed(value))
        if capture.truncated:
            attributes[_TRUNCATED] = True
        self.attributes = attributes | added
        if record and record.error_message:
            self.status = Status(StatusCode.ERROR, record.error_message)
        if record and record.exception:
            self.events = (*span.events, sdk.Event("exception", record.exception, span.end_time))
            return _chars(self.attributes) + _chars(record.exception)
        return _chars(self.attributes)


def _chars(attributes: Mapping[str, Any]) -> int:
    return sum([len(text) for text in attributes.values() if type(text) is str])
