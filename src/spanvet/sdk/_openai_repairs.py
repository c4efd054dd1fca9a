"""Keep the openai instrumentation from changing what the client sends or raises.

As released, it uses up `messages` and `tools` that are iterators before the client can send them, and it raises into
the application on replies that compatible servers give: stream pieces without an index, arguments that are not text.
It also reports a failure when the application merely stops reading a stream.
"""

import functools
import importlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from spanvet.sdk._faults import guarded
from spanvet.sdk._messages import get


def repair(package: str) -> None:
    patch, utils, streams = (
        importlib.import_module(f"{package}.{name}") for name in ("patch", "utils", "chat_wrappers")
    )
    chat = getattr(streams, "_ChatStreamMixin", None)
    responses = getattr(sys.modules.get(f"{package}.response_wrappers"), "_ResponseStreamMixin", None)
    for owner, name, fix in (
        (patch, "create_chat_invocation", _with_lists),
        (patch, "_set_response_properties", guarded),
        (utils, "extract_tool_calls_new", _with_text_arguments),
        (chat, "_build_streaming_response", _with_indexes),
        (chat, "_on_stream_error", _unless_left_early),
        (responses, "_on_stream_error", _unless_left_early),
    ):
        if original := getattr(owner, name, None):
            setattr(owner, name, functools.wraps(original)(fix(original)))


def _with_lists(original: Callable[..., Any]) -> Callable[..., Any]:
    def begin(handler: Any, request: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        # `request` is the dict that goes on to the client, which would make these lists itself.
        for name in ("messages", "tools"):
            if isinstance(request.get(name), Iterator):
                request[name] = list(request[name])
        if isinstance(messages := request.get("messages"), list | tuple):
            request["messages"] = [_with_listed_calls(message) for message in messages]
        return original(handler, request, *args, **kwargs)

    return begin


def _with_listed_calls(message: Any) -> Any:
    if isinstance(message, dict) and isinstance(calls := message.get("tool_calls"), Iterator):
        return message | {"tool_calls": list(calls)}
    return message


def _with_text_arguments(original: Callable[..., Any]) -> Callable[..., Any]:
    def as_text(call: Any) -> Any:
        if not isinstance(arguments := get(call, "function", "arguments"), dict | list):
            return call
        function = {"name": get(call, "function", "name"), "arguments": json.dumps(arguments, default=str)}
        return {"id": get(call, "id"), "type": "function", "function": function}

    return lambda calls: original([as_text(call) for call in calls])


def _unless_left_early(original: Callable[..., Any]) -> Callable[..., Any]:
    def end(stream: Any, error: BaseException) -> Any:
        is_left = isinstance(error, GeneratorExit) or type(error).__name__ == "AbandonedStreamError"
        return stream._on_stream_end() if is_left and hasattr(stream, "_on_stream_end") else original(stream, error)

    return end


def _with_indexes(original: Callable[..., Any]) -> Callable[..., Any]:
    @guarded
    def read(stream: Any, chunk: Any) -> None:
        choices = chunk.choices or ()
        calls = [call for choice in choices for call in get(choice, "delta", "tool_calls") or ()]
        if any(piece.index is None for piece in (*choices, *calls)):
            chunk = chunk.model_copy(deep=True)
            for choice in chunk.choices:
                choice.index = choice.index or 0
                _number_calls(stream, get(choice, "delta", "tool_calls") or ())
        original(stream, chunk)

    return read


def _number_calls(stream: Any, calls: Any) -> None:
    """A piece with a name begins a call; one without continues the last."""
    for call in calls:
        if call.index is None:
            stream._self_last_call = getattr(stream, "_self_last_call", -1) + bool(get(call, "function", "name"))
            call.index = max(stream._self_last_call, 0)
