"""Keep or drop whole sessions on the way to spanvet, and say in tracestate with what chance."""

import os
import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

from spanvet import marks
from spanvet.sampling import randomness, threshold
from spanvet.sdk._record import CONVERSATION_ID, Outgoing

_SESSION_KEYS = (CONVERSATION_ID, "session.id")
_MAX_TRACES = 50_000
_MAX_WAITING_SPANS = 10_000


@dataclass
class _Trace:
    is_decided: bool = False
    random: int | None = None  # None once decided: it is sent as it is
    threshold: int = 0
    waiting: list[Outgoing] = field(default_factory=list)

    @property
    def is_dropped(self) -> bool:
        return self.random is not None and self.random < self.threshold


class SessionSampler:
    """A trace goes as the first session that it names. Until it names one, or its root ends, its spans wait."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._traces: OrderedDict[int, _Trace] = OrderedDict()
        self._waiting = 0

    def note(self, span: ReadableSpan, session_id: str, share: float) -> None:
        """Decides the span's trace, if the span is in a session or names one."""
        attributes = span.attributes or {}
        named = (str(attributes[key]) for key in _SESSION_KEYS if key in attributes)
        names = (name for name in named if name not in marks.BLANKS)
        if name := next(names, None) if session_id in marks.BLANKS else session_id:
            with self._lock:
                self._decide(span.context, name, share)

    def drops(self, trace_id: int) -> bool:
        return (trace := self._traces.get(trace_id)) is not None and trace.is_dropped

    def passed(self, span: Outgoing, share: float) -> list[Outgoing]:
        """Takes a span that has ended, and returns those that are to be sent now."""
        with self._lock:
            trace = self._trace(span.context.trace_id)
            trace.waiting.append(span)
            self._waiting += 1
            if span.parent is None:  # it is a session of its own
                self._decide(span.context, f"{span.context.trace_id:032x}", share)
            elif span.parent.is_remote or self._waiting > _MAX_WAITING_SPANS:
                trace.is_decided = True  # its session may be one that is kept
            found = self._release(trace) if trace.is_decided else []
            while len(self._traces) > _MAX_TRACES:
                found += self._release(self._traces.popitem(last=False)[1])
            return found

    def _trace(self, trace_id: int) -> _Trace:
        trace = self._traces.get(trace_id) or self._traces.setdefault(trace_id, _Trace())
        self._traces.move_to_end(trace_id)
        return trace

    def _decide(self, context: SpanContext, session_id: str, share: float) -> None:
        trace, earlier = self._trace(context.trace_id), _fields(context)
        # One threshold could not tell a check's sample which part of the chance shares its draw.
        is_drawn_by_trace = _threshold(earlier) and earlier.get("rv") != f"{randomness(session_id):014x}"
        if is_drawn_by_trace or marks.run_of(context.trace_id, session_id):  # a test run needs every span
            trace.is_decided = True
        elif not trace.is_decided:
            trace.is_decided, trace.random, trace.threshold = True, randomness(session_id), threshold(share)

    def _release(self, trace: _Trace) -> list[Outgoing]:
        spans, trace.waiting = trace.waiting, []
        self._waiting -= len(spans)
        if trace.is_dropped:
            return []
        if trace.random is not None:
            for span in spans:
                span.context = _marked(span.context, trace.random, trace.threshold)
        return spans


def _fields(context: SpanContext) -> dict[str, str]:
    return dict(part.split(":", 1) for part in (context.trace_state.get("ot") or "").split(";") if ":" in part)


def _threshold(fields: dict[str, str]) -> int:
    try:
        return int(fields.get("th", "")[:14].ljust(14, "0"), 16)
    except ValueError:
        return 0


def _marked(context: SpanContext, random: int, least: int) -> SpanContext:
    """With the chance of this stage, or of an earlier one with the same draw if that is smaller."""
    fields = _fields(context)
    fields |= {"rv": f"{random:014x}", "th": f"{max(least, _threshold(fields)):014x}".rstrip("0") or "0"}
    entry = ";".join(f"{key}:{value}" for key, value in fields.items())
    state = context.trace_state.delete("ot") if "ot" in context.trace_state else context.trace_state
    return SpanContext(
        context.trace_id, context.span_id, context.is_remote, context.trace_flags, state.add("ot", entry)
    )
