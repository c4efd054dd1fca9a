"""Find out where the application's own exporters send. OpenTelemetry has no public way to ask."""

import functools
import gc
from collections.abc import Iterator
from typing import Any, ClassVar

from opentelemetry.sdk.trace import ConcurrentMultiSpanProcessor, SpanProcessor, SynchronousMultiSpanProcessor
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.trace import TracerProvider

from spanvet.sdk._faults import guarded
from spanvet.sdk._settings import otlp_variable

_HOLDERS = SynchronousMultiSpanProcessor, ConcurrentMultiSpanProcessor  # every provider keeps its processors in one


class Seen:
    """The exporters of all tracer providers in the process, global or not."""

    endpoints: ClassVar[frozenset[str]] = frozenset()
    changes = 0


@functools.cache
def watch() -> None:
    for holder in _HOLDERS:
        _note_additions(holder)
    # The search reads the whole heap, so it is made only if some exporter has been imported.
    if any(not kind.__module__.startswith("opentelemetry.sdk.") for kind in SpanExporter.__subclasses__()):
        kinds = {*_HOLDERS, *(kind for holder in _HOLDERS for kind in holder.__subclasses__())}
        for found in gc.get_referrers(*kinds):
            if type(found) in kinds:
                _note(found)


def _note_additions(holder: Any) -> None:
    add = holder.add_span_processor

    @functools.wraps(add)
    def add_and_note(self: SpanProcessor, *args: Any, **kwargs: Any) -> None:
        add(self, *args, **kwargs)
        _note(self)

    holder.add_span_processor = add_and_note


@guarded
def _note(holder: SpanProcessor) -> None:
    Seen.endpoints |= endpoints_of(holder)
    Seen.changes += 1


def processors_of(provider: TracerProvider) -> tuple[SpanProcessor, ...]:
    """Empty if they cannot be read. Content is then put on no span, unless the application asks for that."""
    inner = getattr(provider, "provider", provider)  # Logfire wraps the SDK's provider
    return getattr(getattr(inner, "_active_span_processor", None), "_span_processors", ())


def endpoints_of(processor: SpanProcessor) -> set[str]:
    found = set()
    for part in _parts(processor):
        if isinstance(part, SpanExporter) and isinstance(endpoint := getattr(part, "_endpoint", None), str):
            found.add(endpoint)
        elif type(part).__name__ == "OTLPSpanExporter":  # it hides its address, so assume the usual one
            found.add(otlp_variable("ENDPOINT") or "localhost:4318")
    return found


def _parts(whole: object, depth: int = 8) -> Iterator[Any]:
    """A processor or exporter, and those it is built from."""
    yield whole
    if not depth:
        return
    for value in list(getattr(whole, "__dict__", {}).values()):
        for part in value[:64] if isinstance(value, tuple | list) else (value,):
            is_plumbing = type(part).__name__.endswith(("Processor", "Exporter"))
            if is_plumbing or isinstance(part, SpanProcessor | SpanExporter):
                yield from _parts(part, depth - 1)
