"""The session that spans belong to, kept in the OpenTelemetry context."""

from contextlib import AbstractContextManager, nullcontext
from uuid import UUID

from opentelemetry.context import Context, attach, create_key, get_current, set_value

from spanvet.sdk._capture import well_formed

_KEY = create_key("spanvet.session")
LOAN = create_key("spanvet.loan")  # in a thread that has a test's context and may go on to serve real users


class Session(AbstractContextManager[None]):
    def __init__(self, session_id: str) -> None:
        self.id = session_id
        self._outer: Session | None = None

    def __enter__(self) -> None:
        self._outer = current_session()
        attach(set_value(_KEY, self))

    def __exit__(self, *exception: object) -> None:
        # No token is kept: in a generator the block may end in another task, where a token cannot be reset.
        if current_session() is self:
            attach(set_value(_KEY, self._outer))


def current_session(context: Context | None = None) -> Session | None:
    found = (get_current() if context is None else context).get(_KEY)
    return found if isinstance(found, Session) else None


def session(id: str | int | UUID | None) -> AbstractContextManager[None]:
    """Put `gen_ai.conversation.id` on every span that starts in the `with` block, other libraries' spans too.

    None or an empty id changes nothing, so that requests without an id are not merged into one session.
    """
    return nullcontext() if id is None or id == "" else Session(well_formed(str(id)))
