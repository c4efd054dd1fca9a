"""The session that spans belong to, kept in the OpenTelemetry context."""

import os
from contextlib import AbstractContextManager, nullcontext
from uuid import UUID

from opentelemetry import trace
from opentelemetry.context import Context, attach, create_key, get_current, set_value

from spanvet import marks
from spanvet.sdk._capture import well_formed
from spanvet.sdk._lazy_span import has_ended

_KEY = create_key("spanvet.session")
LOAN = create_key("spanvet.loan")  # in a thread that has a test's context and may go on to serve real users


class Session(AbstractContextManager[None]):
    _forked_under: trace.Span | None = None

    def __init__(self, session_id: str) -> None:
        self.id = session_id
        self._outer: Session | None = None
        self._left: trace.Span | None = None

    def __enter__(self) -> None:
        self._outer, span, inside = current_session(), trace.get_current_span(), set_value(_KEY, self)
        self._left = span if self._is_stranger_to(span) else None
        attach(trace.set_span_in_context(trace.INVALID_SPAN, inside) if self._left else inside)

    def __exit__(self, *exception: object) -> None:
        # No token is kept: in a generator the block may end in another task, where a token cannot be reset.
        if current_session() is self:
            outside = set_value(_KEY, self._outer)
            attach(trace.set_span_in_context(self._left, outside) if self._left else outside)

    def _is_stranger_to(self, span: trace.Span) -> bool:
        """A worker keeps the span under which it was started. A trace has one session, so others need their own."""
        if span is trace.INVALID_SPAN or (self._outer and self._outer.id == self.id):
            return False
        if LOAN in get_current():
            return True
        is_stale = span is self._forked_under or has_ended(span)
        return is_stale and not marks.run_of(span.get_span_context().trace_id)  # a test is known by its trace

    @classmethod
    def _note_fork(cls) -> None:
        cls._forked_under = trace.get_current_span()


def current_session(context: Context | None = None) -> Session | None:
    found = (get_current() if context is None else context).get(_KEY)
    return found if isinstance(found, Session) else None


def session(id: str | int | UUID | None) -> AbstractContextManager[None]:
    """Put `gen_ai.conversation.id` on every span that starts in the `with` block, other libraries' spans too.

    None or an empty id changes nothing, so that requests without an id are not merged into one session.
    """
    return nullcontext() if id is None or id == "" else Session(well_formed(str(id)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Session._note_fork)
