"""Which code is sealed, and for which case."""

import fnmatch
import sys
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NoReturn
from weakref import WeakKeyDictionary, WeakSet

from opentelemetry import context, trace

from spanvet import marks
from spanvet.errors import SpanvetError
from spanvet.sdk._session import LOAN, current_session
from spanvet.sdk.sealing.stubs import Stubs

_MAX_REMOTE_SESSIONS = 256


class ToolSealed(SpanvetError):
    """In a test run, a tool was called for which the case has no stub and no recorded result."""


class Halted(BaseException):
    """Stops an agent that must not go on. It is no `Exception`, which agents catch and retry."""


@dataclass(eq=False)
class Lab:
    """One run, as the agent's process knows it."""

    run_id: str
    endpoint: str  # the run's receiver
    safe: bool | Collection[str] = False  # all undecorated tools may execute, or those with these names
    refusal: str | None = None
    is_over: bool = False
    orphans: set[str] = field(default_factory=set)  # tools that were called while no turn was under way
    turns: "set[Seal]" = field(default_factory=set)  # those that the agent is working on, timed out or not
    earlier_threads: Collection[threading.Thread] = ()  # sealed after the run while a timed-out turn goes on

    def is_safe(self, tool: str) -> bool:
        if isinstance(self.safe, bool):
            return self.safe
        return any(fnmatch.fnmatchcase(tool, pattern) for pattern in self.safe)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise Halted(reason)


@dataclass(eq=False)
class Seal:
    """One turn of a case. Code that has lost its case has a seal with no `trace_id`; a remote agent's has no `lab`."""

    lab: Lab | None
    stubs: Stubs = field(default_factory=Stubs)
    session_id: str = ""
    trace_id: str = ""
    span_id: str = ""
    has_timed_out: bool = False
    is_closed: bool = False  # the turn, or the request, is over
    is_in_doubt: bool = False  # a call that may be this turn's could not be told from another's
    open_spans: set[int] = field(default_factory=set)
    open_jobs: set[object] = field(default_factory=set)
    actors: WeakSet[object] = field(default_factory=WeakSet)  # tasks and threads that made a call or started a job
    left_a_worker: bool = False  # one of those outlived the turn, and may have served other cases under this seal

    def note_actor(self) -> None:
        self.actors.add(threading.current_thread())
        with suppress(RuntimeError, AttributeError):  # no loop is running, or asyncio is being imported
            if (asyncio := sys.modules.get("asyncio")) and (task := asyncio.current_task()):
                self.actors.add(task)

    def open_job(self, job: object) -> None:
        self.note_actor()
        self.open_jobs.add(job)

    @property
    def has_worker(self) -> bool:
        return not self.has_timed_out and any(job in self.actors for job in self.open_jobs.copy())

    def close(self) -> None:
        self.left_a_worker = self.has_worker
        self.is_closed = True


class Loan:
    """A remote agent's seal, for a thread that may be a lasting worker. It ends with the request that started it."""

    def __init__(self, seal: Seal) -> None:
        self._seal, self._span, self.session_id = seal, trace.get_current_span(), _session_id()

    def seal(self) -> Seal | None:
        is_open = not self._seal.is_closed if self._seal.session_id else self._span.is_recording()
        return self._seal if is_open else None


class Process:
    """What is sealed in this process."""

    is_armed = False  # false in production, where nothing else here is looked at
    allows_test_mode = False
    unwatched: ClassVar[set[str]] = set()  # imported clients in which the guard could not be placed
    lab: Lab | None = None  # the current run's, or the last one's
    own: Seal | None = None  # in a process that was started for a case
    threads: ClassVar[WeakKeyDictionary[threading.Thread, Lab]] = WeakKeyDictionary()  # started by sealed code
    remote_stubs: ClassVar[OrderedDict[str, Stubs]] = OrderedDict()  # by session


# "free" is a job that unsealed code gave to a pool, whose worker may have been started in a run.
_SEAL: ContextVar[Seal | Literal["free"] | None] = ContextVar("spanvet.seal", default=None)


@contextmanager
def under(seal: Seal | Literal["free"] | None) -> Iterator[None]:
    token = _SEAL.set(seal)
    try:
        yield
    finally:
        _SEAL.reset(token)


def current() -> Seal | None:
    if not Process.is_armed:
        return None
    if isinstance(carried := _SEAL.get(), Seal):
        has_lost_its_case = carried.lab and carried.is_closed and not carried.has_timed_out
        return Seal(carried.lab) if has_lost_its_case else carried
    lab, thread = Process.lab, threading.current_thread()
    if lab and not lab.is_over:
        return Process.own or Seal(lab)
    if carried != "free":
        if thread in Process.threads:
            return Seal(Process.threads[thread])
        if lab and lab.turns and thread in lab.earlier_threads:
            return Seal(lab)
    return _of_request() if Process.allows_test_mode else None


def claimed() -> Seal | None:
    """For a call that belongs in a case's spans. Code that has lost its case joins the only turn that is under way."""
    if seal := current():
        seal.note_actor()
    if seal and seal.lab and not seal.trace_id and not seal.lab.is_over:
        turns = list(seal.lab.turns)
        known = f"{trace.get_current_span().get_span_context().trace_id:032x}"
        turns = [turn for turn in turns if turn.trace_id == known] or turns
        if len(turns) == 1:
            return turns[0]
        for turn in turns:
            turn.is_in_doubt = True
    return seal


def _session_id() -> str:
    return session.id if (session := current_session()) else ""


def _of_request() -> Seal | None:
    session_id, trace_id = _session_id(), trace.get_current_span().get_span_context().trace_id
    if isinstance(loan := context.get_value(LOAN), Loan):
        if session_id == loan.session_id:
            return loan.seal()
        trace_id = 0  # it came with the loan, and says nothing about this session
    if marks.run_of(trace_id, session_id):
        return Seal(None, Process.remote_stubs.get(session_id) or Stubs())
    return None


def remember_remote(session_id: str, stubs: Stubs) -> Stubs:
    """The turns of a session go through its stubs together."""
    stubs = Process.remote_stubs.setdefault(session_id, stubs)
    if len(Process.remote_stubs) > _MAX_REMOTE_SESSIONS:
        Process.remote_stubs.popitem(last=False)
    return stubs


def living_threads() -> Collection[threading.Thread]:
    return WeakSet(thread for thread in threading.enumerate() if thread is not threading.current_thread())
