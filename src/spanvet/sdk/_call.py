"""One call of a decorated function, from the start of its span to the end."""

import os
import time
import traceback
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

from opentelemetry import trace
from opentelemetry.context import Context, create_key

from spanvet.sdk._arguments import Parameters
from spanvet.sdk._capture import Capture, Copier
from spanvet.sdk._faults import guarded
from spanvet.sdk._processor import Processor
from spanvet.sdk.sealing import guard, state
from spanvet.sdk.sealing.tools import Tool

R = TypeVar("R")

IN_CALL = create_key("spanvet.call")  # holds the `Capture` of the outermost call
_TEXTS_AT_ONCE = 64


class Target:
    """What is known about a function when it is decorated."""

    def __init__(self, kind: "type[Call]", parameters: Parameters, name: str, facts: dict[str, Any]) -> None:
        self.kind = kind
        self.parameters = parameters
        self.name = name
        self.facts = facts
        tool = facts.get("gen_ai.tool.name")
        self._tool = Tool(tool, parameters, read_only=facts["spanvet.tool.read_only"]) if tool else None

    def body(self, function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., R]:
        """What the call executes. It is not `guarded`: after a fault here, a sealed tool must not run."""
        if not state.Process.is_armed or (seal := state.current()) is None:
            return function
        guard.stop_if_over(seal)
        if self.facts.get("gen_ai.operation.name") == "chat":
            guard.check_request(seal, self.parameters.defaults | self.parameters.named(args, kwargs))
        return self._tool.choose(state.claimed() or seal, function, args, kwargs) if self._tool else function

    @guarded
    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any], parent: Context) -> "Call | None":
        """None if tracing is off."""
        if Call.processor and (Call.processor.settings.sends or state.current()):
            return self.kind(Call.processor, self, args, kwargs, parent)
        return None


class Call:
    """Records a plain step. Subclasses say what an agent, a tool and a model record instead.

    A `take_` method runs in the caller, which waits for it. It may leave the rest to the sending thread.
    """

    processor: ClassVar[Processor | None] = None
    span_kind = trace.SpanKind.INTERNAL
    follows_returned_streams = False
    _suspended: ClassVar[set["Call"]] = set()

    is_stream = False
    _copier: Copier | None = None
    _last_item_ns: int | None = None
    _has_ended = False

    def __init__(
        self, processor: Processor, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any], parent: Context
    ) -> None:
        name, facts = self.describe(target, args, kwargs)
        self.record = processor.start_span(name, parent, self.span_kind, facts)
        self.context = trace.set_span_in_context(
            self.record.span, cast(Context, {IN_CALL: self.record.capture, **parent})
        )
        if self.record.captures:
            self._read_arguments(target, args, kwargs)

    def describe(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """The span's name, and the attributes that it starts with."""
        return target.name, target.facts

    def is_secret(self, name: str, value: object) -> bool:
        secrets = self.record.capture.secrets
        return secrets is not None and secrets.named(name, value)

    def take_input(self, arguments: dict[str, Any]) -> None:
        if arguments:
            (name, first), *others = arguments.items()
            is_plain = not others and isinstance(first, str) and not self.is_secret(name, first)
            self.record.add_content("spanvet.input", first if is_plain else arguments)

    def read_output(self, result: Any) -> None:
        if result is not None:
            self.record.add_content("spanvet.output", result)

    def take_texts(self, pieces: list[str]) -> None:
        self.record.add_content(self._keep_items, pieces)

    def take_item(self, item: Any) -> None:
        self.record.add_content(self.keep_item, item)

    def take_stream_end(self, result: Any) -> None:
        self.pass_on_texts()
        self.record.add_content(self.read_stream_end, result)

    def _keep_items(self, items: list[Any]) -> None:
        for item in items:
            self.keep_item(item)

    def keep_item(self, item: Any) -> None:
        self._copier = self._copier or Copier(self.record.capture, self.record.capture.limit)
        if not self._copier.has_room(len(self.items)):
            return
        if isinstance(item, str):  # masked once it is joined, as a secret may come in pieces
            self._copier.spend(len(item) + 1)
            self.items.append(item)
        else:
            self.items.append(self._copier.copy(item))

    def read_stream_end(self, result: Any) -> None:
        """`result` is the generator's return value, which counts if it yielded nothing."""
        is_text = all(isinstance(item, str) for item in self.items)
        self.read_output(result if not self.items else "".join(self.items) if is_text else self.items)

    @guarded
    def _read_arguments(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.take_input(target.parameters.named(args, kwargs))

    def begin_stream(self) -> None:
        self.is_stream = True
        self.items: list[Any] = []
        self.texts: list[str] = []  # they cannot change, so they are taken many at a time
        self._last_item_ns = time.time_ns()
        self._suspended.add(self)

    def yielded(self, item: Any) -> None:
        self._last_item_ns = time.time_ns()
        if type(item) is str and len(self.texts) < _TEXTS_AT_ONCE:
            self.texts.append(item)
        elif not self._has_ended:
            self._pass_on(item)

    @guarded
    def _pass_on(self, item: Any) -> None:
        self.pass_on_texts()
        self.take_item(item)

    def pass_on_texts(self) -> None:
        if texts := self.texts:
            self.texts = []
            self.take_texts(texts)

    @guarded
    def end(self, result: Any = None, error: BaseException | None = None, *, abandoned: bool = False) -> None:
        """Only the first call counts. An abandoned stream ends at its last item, not when it is found."""
        if self._has_ended:
            return
        self._has_ended = True
        self._suspended.discard(self)
        end_time_ns = self._last_item_ns if abandoned else time.time_ns()
        try:
            if error is not None and _is_failure(error):
                self._read_error(error)
            if self.is_stream:
                self.take_stream_end(result)
            elif error is None and not abandoned:
                self.read_output(result)
        finally:
            self.record.end(end_time_ns)

    def _read_error(self, error: BaseException) -> None:
        kind, record = type(error), self.record
        name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
        record.facts["error.type"] = name
        record.error_message = ""
        if record.captures:
            record.settle()
            message, stack = _message_of(error), "".join(traceback.format_exception(error))
            record.capture.share_echoes(cast(Capture, self.context[IN_CALL]), stack)  # the error travels outwards
            message, stack = record.capture.text(message), record.capture.text(stack)
            record.error_message = message or name
            record.exception = {"exception.type": name, "exception.message": message, "exception.stacktrace": stack}

    @classmethod
    def end_suspended(cls) -> None:
        """At the exit, for streams that were neither finished nor closed."""
        for call in list(cls._suspended):
            call.end(abandoned=True)

    @classmethod
    def _forget_suspended(cls) -> None:
        """In a forked child: they are the parent's to end."""
        while cls._suspended:
            cls._suspended.pop()._has_ended = True


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _is_failure(error: BaseException) -> bool:
    return not isinstance(error, GeneratorExit) and not (isinstance(error, SystemExit) and not error.code)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Call._forget_suspended)
