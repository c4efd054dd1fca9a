"""Stop an agent before it can execute a tool that is not decorated: when its model is offered one, or asks for one."""

import functools
import importlib
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from spanvet.sdk._imports import after_import
from spanvet.sdk._messages import get, get_list, get_text
from spanvet.sdk.sealing.state import Halted, Lab, Process, Seal, current
from spanvet.sdk.sealing.tools import Tool

# What sends a request, and the attribute of a request that has its body.
_SENDERS = {
    "httpx": (("Client", "AsyncClient"), "send", "content"),
    "httpx2": (("Client", "AsyncClient"), "send", "content"),
    "requests.sessions": (("Session",), "send", "body"),
    "urllib.request": (("OpenerDirector",), "open", "data"),
}
_CLIENTS = ("openai", "anthropic", "groq")  # all parse replies in one place
_PROMPTS = ("messages", "input", "contents", "prompt", "model")
_AROUND_CALLS = ("choices", "message", "delta", "output", "content", "content_block", "item", "response")
_CALLS = ("function_call", "custom_tool_call", "tool_use", "tool_call")


def check(seal: Seal | None, tools: Iterable[str], what: str) -> None:
    """`what` happened to `tools`, in words with a place for their names."""
    if seal is None or (lab := seal.lab) is None or lab.safe is True:
        return
    if uncontrolled := sorted({tool for tool in tools if not lab.is_safe(tool)} - Tool.names()):
        lab.refuse(
            f"{what.format(', '.join(uncontrolled))}, which spanvet cannot seal. Put @spanvet.tool on each, with "
            f"`name=` if the model knows it by another name. If they may really execute in a test, say so under "
            f"`agent:` in the config, with `safe: {json.dumps(uncontrolled)}`."
        )


def stop_if_over(seal: Seal) -> None:
    if seal.has_timed_out:
        raise Halted("its time in the test run is up")
    if seal.lab and seal.lab.refusal:
        raise Halted(seal.lab.refusal)


def check_request(seal: Seal | None, request: Any) -> None:
    check(seal, _offered(request), "The agent offers its model {}")


def check_reply(reply: Any) -> None:
    if seal := current():
        check(seal, _asked_for(reply), "The agent's model asks for {}")


def _offered(request: Any) -> Iterator[str]:
    for tool in (*get_list(request, "tools"), *get_list(request, "functions"), *get_list(request, "mcp_servers")):
        if group := get_list(tool, "functionDeclarations") or get_list(tool, "function_declarations"):
            yield from _offered({"tools": group})
            continue
        inner = get(tool, "function") or get(tool, "custom") or tool
        # A tool that the provider executes, such as a web search, has only a type or a key.
        name = get_text(tool, "name") or get_text(inner, "name") or get_text(inner, "__name__")
        yield name or get_text(tool, "type") or str(next(iter(tool), "") if isinstance(tool, dict) else tool)


def _asked_for(reply: Any, depth: int = 8) -> Iterator[str]:
    for part in reply if isinstance(reply, list | tuple) else [reply]:
        calls = [*get_list(part, "tool_calls"), get(part, "function_call")]
        calls += [part] if get_text(part, "type") in _CALLS else []
        yield from filter(None, (get_text(call, "function", "name") or get_text(call, "name") for call in calls))
        for key in _AROUND_CALLS if depth else ():
            if (inner := get(part, key)) is not None and not isinstance(inner, str):
                yield from _asked_for(inner, depth - 1)


def _check_body(body: Any) -> None:
    if not isinstance(body, bytes | str) or (seal := current()) is None:
        return
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        return
    if isinstance(request, dict) and any(key in request for key in _PROMPTS):
        stop_if_over(seal)
        check_request(seal, request)


def _before(owner: Any, method: str, look: Callable[[tuple[Any, ...], dict[str, Any]], None]) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        look(args, kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, checked)


def _watch_requests(module: str) -> None:
    owners, method, attribute = _SENDERS[module]

    def look(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in (*args[1:], *kwargs.values()):
            body = None
            with suppress(RuntimeError):  # httpx: the body is a stream, which must not be read
                body = getattr(value, attribute, value if isinstance(value, bytes) else None)
            _check_body(body)

    for owner in owners:
        _before(getattr(sys.modules[module], owner), method, look)


def _watch_replies(module: str) -> None:
    """These clients have no public hook that sees each parsed reply, and each piece of a stream."""
    client = importlib.import_module(f"{module}._base_client").BaseClient
    if "data" not in inspect.signature(client._process_response_data).parameters:
        raise AttributeError("data")
    _before(client, "_process_response_data", lambda _, kwargs: check_reply(kwargs.get("data")))


def _watch_or_refuse(watch: Callable[[str], None], module: str) -> None:
    """The import goes on in any case: outside a run, the application must not notice."""
    try:
        watch(module)
    except (AttributeError, ImportError):
        Process.unwatched.add(module.partition(".")[0])
        if (seal := current()) and seal.lab and (reason := blind_spot(seal.lab)):
            seal.lab.refuse(reason)


def blind_spot(lab: Lab) -> str | None:
    """Why the run must not go on, if a client has changed so that it cannot be watched."""
    if not Process.unwatched or lab.safe is True:
        return None
    return (
        f"spanvet cannot watch this version of {', '.join(sorted(Process.unwatched))} for tools that are not "
        "decorated. Update spanvet, or pass --safe if such tools may really execute."
    )


def watch_clients() -> None:
    for modules, watch in ((_SENDERS, _watch_requests), (_CLIENTS, _watch_replies)):
        for module in modules:
            after_import(module, functools.partial(_watch_or_refuse, watch, module))
