"""An agent that is a Python function or class, called in this process."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from opentelemetry import context, trace

from spanvet.checks.values import MISSING
from spanvet.errors import SpanvetError
from spanvet.runs.agent import FUNCTION
from spanvet.runs.targets import Answer, Conversation, Target
from spanvet.sdk import session
from spanvet.sdk._capture import MAX_VALUE_CHARS, Capture
from spanvet.sdk._messages import get
from spanvet.sdk._reply import Reply
from spanvet.sdk._setup import trace_for_run
from spanvet.sdk.sealing import process, spans
from spanvet.sdk.sealing.state import Halted, Lab, Seal, current
from spanvet.sdk.sealing.tools import Tool

_SESSION_NAMES = ("session_id", "conversation_id", "thread_id", "chat_id")
_FLUSH_SECONDS = 60


class FunctionTarget(Target):
    @contextmanager
    def opened(self, lab: Lab) -> Iterator[None]:
        with process.sealed(lab), _event_loop() as self._loop:
            self._load()
            trace_for_run()
            self.traces_its_tools = bool(Tool.names())
            if not self.traces_its_tools and not self.agent.safe:
                raise SpanvetError(
                    f"The agent {self.agent.shown} was not called. It has no tool with @spanvet.tool, so spanvet can "
                    "seal none. Decorate its tools. If it has none, or they may really execute in a test, declare it "
                    "safe, with `safe: true` under `agent:` in the config, or with --safe."
                )
            yield

    def _load(self) -> None:
        function, state = self.agent.function, self.agent.state
        self._class: type | None = None
        if isinstance(function, str):
            *owners, function = _imported(function, self.agent.folder)
            self._class = owners[-1] if isinstance(owners[-1], type) and not inspect.ismethod(function) else None
            if self._class and isinstance(inspect.getattr_static(self._class, function.__name__, None), staticmethod):
                self._class = None
        if isinstance(function, type):
            own = (vars(base)["__call__"] for base in function.__mro__ if "__call__" in vars(base))
            self._class, function = function, next(own, None)
        if not callable(function):
            raise SpanvetError(f"The agent {self.agent.shown} cannot be called. Name a function, or a method of it.")
        self._function: Callable[..., Any] = function
        is_named = isinstance(state, str) and FUNCTION.fullmatch(state)
        self._state = _imported(str(state), self.agent.folder)[-1] if is_named else state

    def given(self, metadata: dict[str, Any]) -> dict[str, Any]:
        called = filter(callable, (self._class, self._function, self._state))
        return metadata if any("metadata" in inspect.signature(one).parameters for one in called) else {}

    def ask(self, conversation: Conversation, seal: Seal) -> Answer:
        turn = trace.SpanContext(int(seal.trace_id, 16), int(seal.span_id, 16), True, trace.TraceFlags(1))
        token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(turn), context.Context()))
        try:
            with process.working_on(seal), session(seal.session_id):
                return self._ask(conversation)
        finally:
            context.detach(token)

    def _ask(self, conversation: Conversation) -> Answer:
        values, function = conversation.values, self._function
        if self._class:
            if conversation.instance is None:
                conversation.instance = _call(self._class, values, with_input=False)
            function = functools.partial(function, conversation.instance)
        given = self._settled(_call(function, values, with_input=True), conversation)
        answer = self._answer(given)
        if callable(self._state):
            state = _call(self._state, values, with_input=False)
        elif answer.state is MISSING and conversation.instance is not None:
            found = get(conversation.instance, *(self._state or "state").split("."))
            state = MISSING if found is None else found() if inspect.ismethod(found) else found
        else:
            return answer
        return replace(answer, state=self._settled(state, conversation))

    def _settled(self, given: Any, conversation: Conversation) -> Any:
        """What a coroutine returns, or the whole of a stream."""
        while inspect.isawaitable(given) or isinstance(given, AsyncIterable):
            future = asyncio.run_coroutine_threadsafe(_awaited(given), self._loop)
            conversation.cancel = future.cancel
            given, error = future.result()
            if error:
                raise error
        return _joined(list(given)) if isinstance(given, Iterator) else given

    def flush(self) -> bool:
        return spans.processor().sender.flush(_FLUSH_SECONDS)


async def _awaited(given: Awaitable[Any] | AsyncIterable[Any]) -> tuple[Any, BaseException | None]:
    """SystemExit, raised in a task, would stop the loop of all trials."""
    try:
        return (_joined([piece async for piece in given]) if isinstance(given, AsyncIterable) else await given), None
    except SystemExit as error:
        return None, error


def _joined(pieces: list[Any]) -> str | None:
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(pieces)
    reply = Reply(Capture(None, MAX_VALUE_CHARS))
    for piece in pieces:
        reply.read(piece)
    words = [part["content"] for message in reply.messages() for part in message["parts"] if part["type"] == "text"]
    return "".join(words) or None


def _call(function: Callable[..., Any], values: dict[str, Any], *, with_input: bool) -> Any:
    """Parameters get what their names ask for. The first of the others gets the user's message."""
    known = {
        **dict.fromkeys(_SESSION_NAMES, values["session_id"]),
        "messages": values["messages"],
        "history": values["messages"][:-1],
        "metadata": values["metadata"],
    }
    parameters = [p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
    others = [p for p in parameters if p.name not in known]
    has_messages = any(p.name == "messages" for p in parameters)
    if with_input and others and not (has_messages and others[0].default is not others[0].empty):
        known[others[0].name] = values["input"]
    given = {p: deepcopy(known[p.name]) for p in parameters if p.name in known}
    by_place = [value for p, value in given.items() if p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)]
    by_name = {p.name: value for p, value in given.items() if p.kind not in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL)}
    return function(*by_place, **by_name)


def _imported(name: str, folder: Path) -> list[Any]:
    """The module, and each object on the way to the one that is named."""
    module, _, path = name.rpartition(":")
    if module.endswith(".py"):
        file = folder / module
        if not file.is_file():
            raise SpanvetError(f"Cannot load {name}: there is no file {file}.")
        folder, module = file.parent, file.stem
        while (folder / "__init__.py").exists():
            folder, module = folder.parent, f"{folder.name}.{module}"
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        found = [importlib.import_module(module)]
        for attribute in path.split("."):
            found.append(getattr(found[-1], attribute))
    except Halted as error:
        raise SpanvetError(str(error)) from None
    except (Exception, SystemExit) as error:
        raise SpanvetError(f"Cannot load {name}: {described(error)}") from None
    return found


def described(error: BaseException) -> str:
    """With the last place outside spanvet and the installed libraries."""
    ours = str(Path(__file__).parents[1])
    libraries = (ours, "<", sys.base_prefix + "/lib/", sys.prefix + "/lib/")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{traceback.format_exception_only(error)[-1].strip()[:1000]}{place}"


@contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """One for the whole run, since an agent's clients are tied to the loop on which they were first used."""

    def new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if seal := current():
            seal.open_job(task)
            task.add_done_callback(seal.open_jobs.discard)
        return task

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):  # cancels what is left, and closes the loop
            loop.run_forever()

    loop = asyncio.new_event_loop()
    loop.set_task_factory(new_task)
    threading.Thread(target=serve, name="spanvet-agent-loop", daemon=True).start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
