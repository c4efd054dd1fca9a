"""How a message reaches an agent that is outside this process, and how any agent's answer is read."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

from spanvet.checks.values import MISSING, at, parsed
from spanvet.credentials import hosts_only, without_secrets
from spanvet.errors import SpanvetError
from spanvet.runs import templates
from spanvet.runs.agent import Agent
from spanvet.sdk._capture import MAX_VALUE_CHARS, Capture
from spanvet.sdk._messages import get, get_list, to_message
from spanvet.sdk._reply import Reply
from spanvet.sdk.sealing import process, remote
from spanvet.sdk.sealing.state import Lab, Seal

MAX_ANSWER_BYTES = 16 << 20
_MAX_STUBS_HEADER_BYTES = 60_000
_REPLY_NAMES = ("output", "reply", "answer", "response", "final_output", "text", "message", "content", "result")
_DEFAULT_BODY = {"input": "{{input}}", "session_id": "{{session_id}}"}


class AgentError(Exception):
    """The agent gave no answer. The message says so in full."""


@dataclass
class Conversation:
    """What lasts from one turn of a trial to the next."""

    values: dict[str, Any]  # for `templates.NAMES`, as of the current turn
    instance: Any = None  # of an agent that is a class
    cancel: Callable[[], object] = field(default=lambda: None)  # stops the current turn, as far as it can be stopped


@dataclass(frozen=True)
class Answer:
    text: str | None  # None leaves it to the spans
    state: Any = MISSING


class Target:
    """`ask` is called from the trial's own thread."""

    is_local = True  # all its spans have been sent when it has answered
    traces_its_tools = False  # so a turn without spans had no tool call

    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    @contextmanager
    def opened(self, lab: Lab) -> Iterator[None]:
        """Refuses an agent whose tools cannot be sealed."""
        yield

    def ask(self, conversation: Conversation, seal: Seal) -> Answer:
        raise NotImplementedError

    def given(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """The part of a case's metadata that reaches the agent, once it is opened."""
        names = templates.names_in([self.agent.body, self.agent.command])
        return {name: value for name, value in metadata.items() if {"metadata", f"metadata.{name}"} & set(names)}

    def flush(self) -> bool:
        """Sends the spans that still wait here. False if some were lost."""
        return True

    def _answer(self, given: Any) -> Answer:
        path, state = self.agent.output, self.agent.state or "state"
        said = given if path is None else _found(given, path)
        if said is MISSING:
            shown = without_secrets(templates.as_text(given)[:10_000], self.agent.secrets())[:200]
            raise AgentError(f"the agent's answer has no {path}: {shown}")
        return Answer(text_of(said), _found(given, state) if isinstance(state, str) else MISSING)

    def _refuse_unless_safe(self, what: str, remedy: str) -> None:
        if self.agent.safe is not True:
            raise SpanvetError(
                f"Nothing was run. The agent {self.agent.shown} is {what}, so spanvet cannot see whether its tools are "
                f"sealed. {remedy} Then declare it safe: --safe, or `safe: true` under `agent:` in the config."
            )


def _found(given: Any, path: str) -> Any:
    """n8n answers with a list of one item."""
    if not isinstance(given, dict | list):
        return MISSING if isinstance(given, str) or (found := get(given, *path.split("."))) is None else found
    for value in (given, *(given if isinstance(given, list) and len(given) == 1 else ())):
        if (places := at(value, path)) and places[0][1] is not MISSING:
            return places[0][1]
    return MISSING


def text_of(said: Any) -> str | None:
    """The words of an answer in any usual shape; other data as JSON. None for an object of unknown shape."""
    if said is None or isinstance(said, str):
        return said
    last = (get_list(said, "messages") or get_list(said) or [None])[-1]
    reply = Reply(Capture(None, MAX_VALUE_CHARS))
    message = to_message(last) or (next(iter(reply.messages()), None) if reply.read(said) else None)
    if message and message["role"] == "assistant":
        return "".join(part["content"] for part in message["parts"] if part["type"] == "text")
    inner = said[0] if isinstance(said, list) and len(said) == 1 else said
    # Beside other fields, `answer` or `text` may be one part of a structured reply, which the checks need whole.
    others = set(inner) - {*_REPLY_NAMES, "state"} if isinstance(inner, dict) else set()
    for name in _REPLY_NAMES[: 2 if others else None]:
        if (part := get(inner, name)) is not None and not callable(part):
            return text_of(part)
    return templates.as_text(said) if isinstance(said, dict | list | int | float) else None


def _read(answer: bytes) -> Any:
    if len(answer) > MAX_ANSWER_BYTES:
        raise AgentError(f"the agent's answer is longer than {MAX_ANSWER_BYTES >> 20} MiB")
    text = answer.decode(errors="replace").strip()
    return text if not isinstance(value := parsed(text), dict | list | str) else value


def _json(value: Any) -> bytes:
    return json.dumps(value, default=str).encode()


class HttpTarget(Target):
    is_local = False

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._refuse_unless_safe(
            "remote", "Point it at a test instance, or give it a test mode: `spanvet.init(allow_test_mode=True)`."
        )
        self._endpoint = agent.endpoint()
        try:
            self._endpoint.address(), self._endpoint.own_headers()
        except SpanvetError as error:
            raise SpanvetError(f"Cannot call the agent: {error}.") from None

    def ask(self, conversation: Conversation, seal: Seal) -> Answer:
        headers = {
            "Content-Type": "application/json",
            "traceparent": f"00-{seal.trace_id}-{seal.span_id}-01",
            remote.SESSION_HEADER: seal.session_id,
        }
        if seal.stubs.given:
            headers[remote.STUBS_HEADER] = seal.stubs.packed
            if len(seal.stubs.packed) > _MAX_STUBS_HEADER_BYTES:
                raise AgentError(f"the case's stubs take more than {_MAX_STUBS_HEADER_BYTES:,} bytes of a header")
        body = templates.filled(_DEFAULT_BODY if self.agent.body is None else self.agent.body, conversation.values)
        try:
            seconds = self.agent.timeout.total_seconds() + 1  # the runner's own time-out comes first
            answer = self._endpoint.post(_json(body), headers, timeout_seconds=seconds, most_bytes=MAX_ANSWER_BYTES + 1)
        except SpanvetError as error:
            raise AgentError(f"the agent at {self.agent.shown} gave no answer: {error}") from None
        return self._answer(_read(answer))


class CommandTarget(Target):
    def __init__(self, agent: Agent) -> None:
        super().__init__(agent)
        self._refuse_unless_safe("a command", "Tools with @spanvet.tool are sealed in it; make sure of the others.")
        self._words = agent.command or []
        program = self._words[0]
        if not shutil.which(str(agent.folder / program) if os.sep in program else program):
            shown = hosts_only(program).partition("=")[0]
            raise SpanvetError(f"The agent's program {shown!r} was not found. A function is named as `app:answer`.")

    def ask(self, conversation: Conversation, seal: Seal) -> Answer:
        values, body = conversation.values, self.agent.body
        words = [templates.as_text(templates.filled(word, values)) for word in self._words]
        for index, (word, template) in enumerate(zip(words, self._words, strict=True)):
            if "\0" in word or (word.startswith("-") and template.startswith("{{") and "--" not in self._words[:index]):
                raise AgentError(f"{word[:40]!r} cannot be passed as an argument; put `--` before it, or read stdin")
        given = templates.as_text(values["input"] if body is None else templates.filled(body, values))
        # Files, since a process that the command leaves behind would keep a pipe open.
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            stdin.write(given.encode(errors="replace"))
            stdin.seek(0)
            child = subprocess.Popen(
                words,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=self.agent.folder,
                env=process.environment(seal, os.environ),
                start_new_session=True,
            )
            conversation.cancel = lambda: _kill(child)
            if seal.has_timed_out:  # while it was starting
                _kill(child)
            if status := child.wait():
                raise AgentError(f"the command exited with status {status}{_last_line(stderr)}")
            stdout.seek(0)
            return self._answer(_read(stdout.read(MAX_ANSWER_BYTES + 1)))


def _kill(child: subprocess.Popen[bytes]) -> None:
    """With all that it has started."""
    if child.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()


def _last_line(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 1000))
    line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f": {line}" if line else ""
