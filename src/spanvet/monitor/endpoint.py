"""An HTTP endpoint that the user configured. Its address may hold a secret, so only its host is ever shown."""

from __future__ import annotations

import hashlib
import os
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from spanvet.credentials import is_variable
from spanvet.documents import Settings
from spanvet.errors import SpanvetError

_TIMEOUT_SECONDS = 15
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def _host(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and re.fullmatch(r"[!-~]+", url):
            host = parts.hostname + (f":{parts.port}" if parts.port else "")
            return "" if "@" in parts.netloc else host
    except ValueError:
        pass
    return ""


def _variable(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise SpanvetError(f"the environment variable {name} is not set")
    return value


class Recipient(Settings):
    @property
    def identity(self) -> str:
        """Stays the same across restarts and edits of other settings, and gives away no secret."""
        where = self.model_dump_json(include={"type", "url", "url_env", "run"})
        return hashlib.sha256(where.encode()).hexdigest()[:16]


class Endpoint(Recipient):
    url: Annotated[str | None, Field(repr=False)] = None
    """Where to post."""
    url_env: str | None = None
    """In place of `url`: the environment variable that holds it."""
    headers: Annotated[dict[str, str], Field(repr=False)] = Field(default_factory=dict)
    """Sent with each request."""
    headers_env: dict[str, str] = Field(default_factory=dict)
    """More headers, each with the environment variable that holds its value."""

    @field_validator("url", "url_env", "headers", "headers_env", mode="wrap")
    @classmethod
    def _without_quoting(cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        try:
            return validate(value)
        except ValidationError:
            wanted = "a mapping of names to texts" if "headers" in str(info.field_name) else "one address"
            raise ValueError(f"should be {wanted}") from None

    @model_validator(mode="after")
    def _has_address(self) -> Endpoint:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("give either `url` or `url_env`")
        if self.url is not None and not _host(self.url):
            raise ValueError("`url` must begin with http:// or https://, and have no spaces or user name")
        if not all(map(is_variable, (self.url_env or "_", *self.headers_env.values()))):
            raise ValueError("`url_env` and `headers_env` take the name of an environment variable, not its value")
        return self

    @property
    def shown(self) -> str:
        return _host(self.url) if self.url else f"${self.url_env}"

    def address(self) -> str:
        if not _host(url := self.url or _variable(self.url_env or "")):
            raise SpanvetError(f"{self.shown} does not hold an http:// or https:// address")
        return url

    def own_headers(self) -> dict[str, str]:
        return self.headers | {name: _variable(key) for name, key in self.headers_env.items()}

    def post(
        self, body: bytes, headers: dict[str, str], timeout_seconds: float = _TIMEOUT_SECONDS, most_bytes: int = 1 << 16
    ) -> bytes:
        """Returns the answer. Redirects are not followed: they would lose the body, or carry the headers elsewhere."""
        import urllib.request as web
        from http.client import HTTPException

        url = self.address()
        headers = headers | self.own_headers()
        opener: Any = web.OpenerDirector()
        proxies = web.ProxyHandler({} if urlsplit(url).hostname in _LOOPBACK else None)
        for handler in (proxies, web.HTTPHandler(), web.HTTPSHandler(), web.UnknownHandler()):
            opener.add_handler(handler)
        try:
            with opener.open(
                web.Request(url, body, {"User-Agent": "spanvet"} | headers), None, timeout_seconds
            ) as reply:
                if not 200 <= reply.status < 300:
                    raise SpanvetError(f"it answered with status {reply.status}")
                if len(answer := bytes(reply.read(most_bytes))) < most_bytes and reply.length:
                    raise SpanvetError("its answer broke off")
                return answer
        except (OSError, HTTPException, ValueError) as error:
            # An error's own text may quote the address or a header.
            cause = getattr(error, "reason", error)
            raise SpanvetError(
                f"the request failed: {getattr(cause, 'strerror', None) or type(cause).__name__}"
            ) from None
