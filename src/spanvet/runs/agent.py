"""The `agent:` of spanvet.yaml: what `spanvet run` tests, and how."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, JsonValue, PrivateAttr, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from spanvet.checks.base import Texts
from spanvet.checks.budget import Duration
from spanvet.credentials import hosts_only, without_secrets
from spanvet.documents import Settings, folder_of, mistake, spelled
from spanvet.errors import SpanvetError
from spanvet.monitor.endpoint import Endpoint
from spanvet.runs import templates

FUNCTION = re.compile(r"([\w.]+|.+\.py):(\w+(?:\.\w+)*)")
_KINDS = ("function", "url", "url_env", "command")
_ADDRESS = ("url", "url_env", "headers", "headers_env")
_TAKES_CODE = re.compile(r"-[a-z]*[ce]|--(eval|command)|/[ck]|-command", re.IGNORECASE)


class Agent(Settings):
    """The agent under test. A bare text is its function, its address or its command."""

    function: str | SkipJsonSchema[Callable[..., Any]] | None = None
    """A Python function or class, as `app:answer`, `src/app.py:answer` or `app:Chat.answer`."""
    url: Annotated[str | None, Field(repr=False)] = None
    """An address that answers a POST of each message."""
    url_env: str | None = None
    """In place of `url`: the environment variable that holds it."""
    command: Texts | None = None
    """A program and its arguments, started for each message. No shell reads them."""
    headers: Annotated[dict[str, str], Field(repr=False)] = Field(default_factory=dict)
    """Sent with each request."""
    headers_env: dict[str, str] = Field(default_factory=dict)
    """More headers, each with the environment variable that holds its value."""
    body: JsonValue = None
    """The JSON of a request, or of a command's standard input, with placeholders such as `{{input}}`."""
    output: str | None = None
    """The path of the reply's text in the agent's answer, such as `data.text`. By default, a usual name."""
    state: str | SkipJsonSchema[Callable[..., Any]] | None = None
    """Where the agent exposes its state: a path in its answer, an attribute, or a function such as `app:state`."""
    safe: bool | list[str] = False
    """True declares that the agent may be run although its tools cannot be sealed. A list names such tools."""
    timeout: Duration = Field(default_factory=lambda: timedelta(minutes=2))
    """How long one turn may take: by default `2m`."""
    concurrency: int = Field(default=4, ge=1, le=256)
    """How many trials run at once."""
    wait_for_spans: Duration = Field(default_factory=lambda: timedelta(seconds=30))
    """How long after its answer the spans of an agent at a `url` may come: by default `30s`."""
    listen: str | None = Field(default=None, pattern=r"^(.+:)?\d{1,5}$")
    """Where the run receives the spans of an agent at a `url`. By default 127.0.0.1:4318, and 4317 for gRPC."""
    _folder: Path = PrivateAttr()

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, data: Any) -> Any:
        if isinstance(data, dict | Agent):
            return data
        if isinstance(data, str) and re.match(r"https?://", data := data.strip(), re.IGNORECASE):
            return {"url": data}
        is_function = callable(data) or (isinstance(data, str) and FUNCTION.fullmatch(data))
        return {"function" if is_function else "command": data}

    @field_validator("command", mode="before")
    @classmethod
    def _words(cls, command: Any) -> Any:
        return shlex.split(templates.compact(command)) if isinstance(command, str) else command

    @field_validator("command")
    @classmethod
    def _stays_text(cls, command: list[str] | None) -> list[str] | None:
        for place, (before, word) in enumerate(zip(["-c", *(command or ())], command or (), strict=False), 1):
            is_whole = re.fullmatch(r"(--?[\w-]+=)?\{\{[^{}]*\}\}", word)
            if templates.names_in(word) and (not is_whole or _TAKES_CODE.fullmatch(before)):
                raise ValueError(
                    f"in word {place} of the command, a user's text could be run as code. Make the placeholder "
                    "an argument of its own, or leave it out and read standard input"
                )
        return command

    @field_validator("safe", mode="before")
    @classmethod
    def _one_tool(cls, safe: Any) -> Any:
        is_name = isinstance(safe, str) and spelled(safe) not in ("true", "false", "yes", "no")
        return [safe] if is_name else safe

    @model_validator(mode="after")
    def _consistent(self, info: ValidationInfo) -> Agent:
        if not hasattr(self, "_folder"):
            self._folder = folder_of(info)
        if sum(getattr(self, kind) is not None for kind in _KINDS) > 1:
            raise ValueError("give one of `function`, `url`, `url_env` and `command`")
        if isinstance(self.function, str) and not FUNCTION.fullmatch(self.function):
            raise mistake(f"{self.function!r} does not name a function, as `app:answer` does", "function")
        if self.function and self.body is not None:
            raise mistake("a function takes arguments, not a body", "body")
        if self.timeout <= timedelta(0):
            raise mistake("must be longer than 0", "timeout")
        if self.url or self.url_env:
            try:
                self.endpoint()
            except ValidationError as error:
                raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        return self

    @field_validator("body")
    @classmethod
    def _known_placeholders(cls, body: JsonValue) -> JsonValue:
        if isinstance(body, str) and body.lstrip()[:1] in ("{", "[") and not body.lstrip().startswith("{{"):
            raise ValueError("write it as a mapping, not as text that holds JSON, so that values are escaped")
        templates.names_in(body)
        return body

    @property
    def folder(self) -> Path:
        """Where modules are found and commands run: that of the config."""
        return self._folder

    def endpoint(self) -> Endpoint:
        return Endpoint(**{name: getattr(self, name) for name in _ADDRESS})

    def secrets(self) -> list[str]:
        """What the agent may quote from a request, and must not be shown."""
        headers = [*self.headers.values(), *(os.environ.get(name, "") for name in self.headers_env.values())]
        address = urlsplit(self.url or os.environ.get(self.url_env or "", ""))
        in_address = [
            *(part for part in address.path.split("/") if len(part) > 15),
            *dict(parse_qsl(address.query)).values(),
        ]
        return [*headers, *(header.rpartition(" ")[2] for header in headers), *in_address]

    @property
    def shown(self) -> str:
        """Without secrets."""
        if self.url or self.url_env:
            return self.endpoint().shown
        if self.command:
            words = [word for word in self.command[:2] if not re.search(r"[=:\s]", word)]
            return without_secrets(shlex.join(words)) + (" …" if len(words) < len(self.command) else "")
        if isinstance(self.function, str):
            return self.function
        named: Any = self.function if hasattr(self.function, "__qualname__") else type(self.function)
        return f"{named.__module__}:{named.__qualname__}"

    def overridden(self, target: Any, settings: Mapping[str, Any]) -> Agent:
        """Another target takes over neither the headers nor the declaration that this one is safe."""
        try:
            own = {name: getattr(self, name) for name in self.model_fields_set}
            folder = self.folder
            if target is not None:
                other = Agent.model_validate(target)
                if any(getattr(self, kind) not in (None, getattr(other, kind)) for kind in _KINDS):
                    own = {name: own[name] for name in own.keys() & {"timeout", "concurrency"}}
                    folder = other.folder
                own |= {name: getattr(other, name) for name in other.model_fields_set}
            given = {name: value for name, value in settings.items() if value is not None}
            agent = Agent.model_validate(own | given, context={"folder": folder})
        except ValidationError as error:
            first = error.errors()[0]
            place = "".join(f"{key}: " for key in first["loc"][:1])
            cause = first["msg"].removeprefix("Value error, ").rstrip(".")
            raise SpanvetError(f"The agent's {place}{without_secrets(hosts_only(cause))}.") from None
        if all(getattr(agent, kind) is None for kind in _KINDS):
            raise SpanvetError(
                "There is no agent to test. Name one with --agent, or in the config: `agent: app:answer`."
            )
        return agent
