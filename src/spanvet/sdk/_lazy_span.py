"""A span that skips the SDK's set-up while spanvet is all that listens. That set-up is half the cost of a call."""

import time
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace import sampling
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from spanvet.sdk._settings import from_env

_SAMPLED_WITH_A_RANDOM_ID = trace.TraceFlags(3)


class LazyTracer(sdk.SpanProcessor):
    """Stands in for a tracer of our own provider, and for its processors."""

    def __init__(self, tracer: sdk.Tracer, limits: sdk.SpanLimits, scope: InstrumentationScope) -> None:
        self.tracer, self.limits, self.scope = tracer, limits, scope

    def on_end(self, span: sdk.ReadableSpan) -> None:
        """As usual, a processor that was added after the start sees only the end."""
        self.tracer.span_processor.on_end(span)

    @classmethod
    def of(cls, tracer: Any, limits: sdk.SpanLimits, scope: InstrumentationScope) -> "LazyTracer | None":
        """None if a sampler or a meter wants to see each span, or if this SDK builds its spans in another way."""
        try:
            is_watched = tracer.sampler not in (sampling.DEFAULT_ON, sampling.ALWAYS_ON)
            if is_watched or from_env("OTEL_PYTHON_SDK_INTERNAL_METRICS_ENABLED").lower() == "true":
                return None
            lazy = cls(tracer, limits, scope)
            probe: Any = lazy.start_span("probe", Context(), trace.SpanKind.INTERNAL, {"probe": True})
            probe.end_unbuilt(None)
            return lazy if probe.attributes["probe"] and tracer.span_processor else None
        except (AttributeError, TypeError):
            return None

    def start_span(self, name: str, parent: Context, kind: trace.SpanKind, facts: dict[str, Any]) -> "LazySpan | None":
        """None under a parent that is not sampled, where the sampler has a choice."""
        above, ids = trace.get_current_span(parent).get_span_context(), self.tracer.id_generator
        if not above.is_valid:
            context = trace.SpanContext(
                ids.generate_trace_id(), ids.generate_span_id(), False, _SAMPLED_WITH_A_RANDOM_ID
            )
            return LazySpan(self, name, context, None, kind, facts)
        if not above.trace_flags.sampled:
            return None
        context = trace.SpanContext(above.trace_id, ids.generate_span_id(), False, above.trace_flags, above.trace_state)
        return LazySpan(self, name, context, above, kind, facts)


class LazySpan(sdk.Span):
    """It is built as the SDK's own span when anything but its context is first used."""

    is_built = False
    _ended_ns: int | None = None

    def __new__(cls, *_: Any) -> "LazySpan":
        return object.__new__(cls)

    def __init__(
        self,
        source: LazyTracer,
        name: str,
        context: trace.SpanContext,
        parent: trace.SpanContext | None,
        kind: trace.SpanKind,
        facts: dict[str, Any],
    ) -> None:
        self._own_context = context
        self._plan = source, name, parent, kind, facts, time.time_ns()

    def get_span_context(self) -> trace.SpanContext:
        return self._own_context

    def __getattr__(self, name: str) -> Any:
        if "_plan" in (own := vars(self)):
            # Threads that race agree on one built span, and none overwrites what another has set since.
            for key, value in (own.get("_built") or own.setdefault("_built", self._build())).items():
                own.setdefault(key, value)
            self.is_built = True
        return object.__getattribute__(self, name)

    def _build(self) -> dict[str, Any]:
        source, name, parent, kind, facts, began_ns = self._plan
        ended_ns, built = self._ended_ns, object.__new__(LazySpan)
        sdk.Span.__init__(
            built,
            name,
            self._own_context,
            parent,
            resource=source.tracer.resource,
            attributes=facts,
            kind=kind,
            span_processor=sdk.SpanProcessor() if ended_ns else source,
            limits=source.limits,
            instrumentation_scope=source.scope,
        )
        built.start(began_ns)
        if ended_ns:
            built.end(ended_ns)
        return vars(built)

    def end_unbuilt(self, end_time_ns: int | None) -> sdk.ReadableSpan:
        """Tells no processor."""
        source, name, parent, kind, facts, began_ns = self._plan
        self._ended_ns = end_time_ns or time.time_ns()
        return sdk.ReadableSpan(
            name,
            self._own_context,
            parent,
            source.tracer.resource,
            facts,
            kind=kind,
            start_time=began_ns,
            end_time=self._ended_ns,
            instrumentation_scope=source.scope,
        )


def has_ended(span: trace.Span) -> bool:
    """Builds no lazy span. False for another process's span, whose end is unknown."""
    if type(span) is LazySpan and not span.is_built:
        return span._ended_ns is not None
    return getattr(span, "end_time", None) is not None
