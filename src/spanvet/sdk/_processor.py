"""The span processor, by which content reaches our exporter alone."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Span, SpanKind, TracerProvider

from spanvet.sdk._destination import Destination, Route, choose_route
from spanvet.sdk._faults import log
from spanvet.sdk._lazy_span import LazySpan, LazyTracer
from spanvet.sdk._neighbours import Seen, endpoints_of, processors_of
from spanvet.sdk._provider import OwnProvider, tracer_of
from spanvet.sdk._record import CONVERSATION_ID, Outgoing, Record
from spanvet.sdk._sampler import SessionSampler
from spanvet.sdk._sender import Sender
from spanvet.sdk._session import Session, current_session
from spanvet.sdk._settings import Settings
from spanvet.sdk.sealing.state import Process

_SCOPE = "spanvet"
TAKEN_OVER_BY = "spanvet_processor"  # set on a span that belongs to a test run


class _KeyResource(Resource):
    """The exporter hashes the resource of every span, and a plain one writes itself as JSON for that each time."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


class Processor(sdk.SpanProcessor):
    def __init__(self, settings: Settings, provider: TracerProvider) -> None:
        self._sessions: WeakValueDictionary[int, Session] = WeakValueDictionary()  # of other libraries' open spans
        self._ending: dict[int, Record] = {}
        self._noticed = ""
        self._sampler = SessionSampler()
        self.configure(settings, provider)
        self.sender = Sender(self._destination)

    def configure(self, settings: Settings, provider: TracerProvider) -> None:
        self._choose_route(settings, provider)  # bad settings are refused before any is taken
        self._resources: tuple[Resource, Resource] | None = None
        self.settings, self.provider = settings, provider
        self._tracer = tracer_of(provider, _SCOPE)
        self._look_around()

    def _look_around(self) -> None:
        """Again whenever the application has added a processor."""
        changes, settings, provider = Seen.changes, self.settings, self.provider
        self._route = self._choose_route(settings, provider)
        self._lazy_tracer = None
        if isinstance(provider, OwnProvider) and processors_of(provider) == (self,) and settings.share == 1:
            self._lazy_tracer = LazyTracer.of(self._tracer, provider.limits, InstrumentationScope(_SCOPE, ""))
        self._changes = changes

    @property
    def route(self) -> Route:
        if Seen.changes != self._changes:
            self._look_around()
        return self._route

    def _choose_route(self, settings: Settings, provider: TracerProvider) -> Route:
        beside = [endpoints_of(other) for other in processors_of(provider) if other is not self]
        return choose_route(settings, beside, Seen.endpoints)

    def _destination(self) -> Destination | None:
        route = self.route
        if route.notice and route.notice != self._noticed:
            self._noticed = route.notice
            log.warning(route.notice)
        return route.destination

    def start_span(self, name: str, parent: Context, kind: SpanKind, facts: dict[str, Any]) -> Record:
        if session := current_session(parent):
            facts = {CONVERSATION_ID: session.id, **facts}
        lazy = self._lazy_tracer if Seen.changes == self._changes and not Process.is_armed else None
        if lazy and (span := lazy.start_span(name, parent, kind, facts)):
            settings, defers = self.settings, not self.sender.is_behind
            return Record(span, facts, settings.new_capture(), self._end_span, settings.captures, defers)
        return self.new_record(self._tracer.start_span(name, parent, kind, facts), facts)

    def new_record(self, span: Span, first_facts: Mapping[str, Any]) -> Record:
        owner: Processor = getattr(span, TAKEN_OVER_BY, self)
        settings = owner.settings
        captures = settings.captures and span.is_recording() and not (settings.share < 1 and owner._drops(span))
        defers = not owner.sender.is_behind
        return Record(span, first_facts, settings.new_capture(), owner._end_span, captures, defers)

    def _drops(self, span: Span) -> bool:
        """Whether the span is known to be outside the sample, and no other backend wants its content."""
        return self._sampler.drops(span.get_span_context().trace_id) and not self.route.shares_content

    def _end_span(self, record: Record, end_time_ns: int | None) -> None:
        span, route = record.span, self.route
        if type(span) is LazySpan and not span.is_built and self._lazy_tracer and record.error_message is None:
            ended = span.end_unbuilt(end_time_ns)
            self.sender.put(Outgoing(ended, self._resource(ended.resource), record, "", self.settings))
            return
        record.write_to_span(with_content=route.shares_content)
        span_id = span.get_span_context().span_id
        self._ending[span_id] = record
        try:
            span.end(end_time_ns)
        finally:
            self._ending.pop(span_id, None)

    def on_start(self, span: sdk.Span, parent_context: Context | None = None) -> None:
        session_id = ""
        is_ours = (scope := span.instrumentation_scope) is not None and scope.name == _SCOPE  # then it has its session
        if not is_ours and (session := current_session(parent_context) or current_session()):
            self._sessions[span.get_span_context().span_id], session_id = session, session.id
            if CONVERSATION_ID not in (span.attributes or ()):
                span.set_attribute(CONVERSATION_ID, session_id)
        if self.settings.share < 1:
            self._sampler.note(span, session_id, self.settings.share)

    def on_end(self, span: sdk.ReadableSpan) -> None:
        context, settings = span.context, self.settings
        span_id = context.span_id
        record = self._ending.get(span_id)
        session = None if record and record.first_facts else self._sessions.pop(span_id, None)
        if not context.trace_flags.sampled:
            return
        session_id = session.id if session else ""
        outgoing = Outgoing(span, self._resource(span.resource), record, session_id, settings)
        if settings.share < 1:
            self._sampler.note(span, session_id, settings.share)
            for kept in self._sampler.passed(outgoing, settings.share):
                self.sender.put(kept)
        else:
            self.sender.put(outgoing)

    def _resource(self, original: Resource) -> Resource:
        known = self._resources
        if known is None or known[0] is not original:
            merged = original.merge(self.settings.resource)
            known = self._resources = original, _KeyResource(merged.attributes, merged.schema_url)
        return known[1]

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self.sender.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        self.sender.drain()
