"""A tracer provider for applications that have none, which steps aside if they set one later."""

import os
import random
from collections.abc import Callable
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from spanvet.sdk._faults import log
from spanvet.sdk._settings import from_env

_MAX_ATTRIBUTES = 10_000  # some libraries spend several attributes on each message, and pass the usual 128


class UnseededIds(RandomIdGenerator):
    """The SDK draws ids from `random`: that shifts a seeded program's numbers, and repeats its ids on every run."""

    def __init__(self) -> None:
        self._source = random.Random()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._source.seed)

    def generate_span_id(self) -> int:
        return self._source.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return self._source.getrandbits(128) or 1


class FollowingTracer(trace.Tracer):
    """Takes its spans from whichever provider is in use when they start."""

    def __init__(self, provider_in_use: Callable[[], trace.TracerProvider], scope: tuple[Any, ...]) -> None:
        self._provider_in_use = provider_in_use
        self._scope = scope
        self._known: tuple[trace.TracerProvider, trace.Tracer] | None = None

    def _tracer(self) -> trace.Tracer:
        provider = self._provider_in_use()
        if self._known is None or self._known[0] is not provider:
            self._known = provider, tracer_of(provider, *self._scope)
        return self._known[1]

    def start_span(self, *args: Any, **kwargs: Any) -> trace.Span:
        return self._tracer().start_span(*args, **kwargs)

    def start_as_current_span(self, *args: Any, **kwargs: Any) -> Any:
        return self._tracer().start_as_current_span(*args, **kwargs)


class OwnProvider(TracerProvider):
    def __init__(self, resource: Resource) -> None:
        is_limited = from_env("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT")
        self.limits = SpanLimits(max_span_attributes=None if is_limited else _MAX_ATTRIBUTES)
        super().__init__(
            resource=Resource.create(resource.attributes), id_generator=UnseededIds(), span_limits=self.limits
        )
        self._in_use: trace.TracerProvider = self

    def get_tracer(
        self,
        instrumenting_module_name: str,
        instrumenting_library_version: str | None = None,
        schema_url: str | None = None,
        attributes: Any = None,
        **_: Any,
    ) -> trace.Tracer:
        scope = instrumenting_module_name, instrumenting_library_version, schema_url, attributes
        return FollowingTracer(lambda: self._in_use, scope)

    def stand_in(self, on_replaced: Callable[[trace.TracerProvider], None]) -> None:
        """Be the global provider until the application sets its own.

        `set_tracer_provider` works once in a process, so calling it here would cut the application off from its
        own backend. The API has no public way to hold the place, and without the private one it is left empty.
        """
        if not (hasattr(trace, "_set_tracer_provider") and hasattr(trace, "_TRACER_PROVIDER")):
            log.warning(
                "With this version of OpenTelemetry, spanvet gets other libraries' spans only if the application sets"
                " a tracer provider before it calls spanvet.init()."
            )
            return
        set_provider = trace._set_tracer_provider

        def set_and_follow(*args: Any, **kwargs: Any) -> None:
            set_provider(*args, **kwargs)
            if (chosen := trace.get_tracer_provider()) is not self._in_use:
                on_replaced(chosen)
                if can_be_joined(chosen):
                    self._in_use = chosen

        trace._TRACER_PROVIDER = self
        trace._set_tracer_provider = set_and_follow


def tracer_of(provider: trace.TracerProvider, *scope: Any) -> trace.Tracer:
    """One that stays with this provider."""
    if isinstance(provider, OwnProvider):
        return TracerProvider.get_tracer(provider, *scope)
    return provider.get_tracer(*scope)


def can_be_joined(provider: trace.TracerProvider) -> bool:
    return hasattr(provider, "add_span_processor")
