"""How to reach an OpenAI-compatible endpoint, and which key may go there."""

from __future__ import annotations

import base64
import os
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import Field, field_validator

from spanvet.credentials import is_variable
from spanvet.documents import Settings
from spanvet.errors import SpanvetError

if TYPE_CHECKING:
    from openai import OpenAI


class EndpointError(Exception):
    """The endpoint gave no usable answer, even when asked again. A later try may work."""


class Endpoint(Settings):
    """What chat models and embedding models have in common."""

    base_url: str | None = Field(None, pattern="^https?://", repr=False)
    """An OpenAI-compatible endpoint. By default OPENAI_BASE_URL, or OpenAI's own."""
    api_key_env: str | None = None
    """The environment variable that holds the key. For the default endpoint alone, OPENAI_API_KEY by default."""
    timeout_seconds: float = Field(60, gt=0)
    """How long one request may take."""
    retries: int = Field(4, ge=0, le=20)
    """How often a request is repeated after a timeout, a 429 or a 5xx answer."""

    @field_validator("api_key_env")
    @classmethod
    def _no_key(cls, name: str | None) -> str | None:
        if name is not None and not is_variable(name):
            raise ValueError("give the name of an environment variable, not its value")
        return name

    @property
    def url(self) -> str:
        return (self.base_url or _default_url()).rstrip("/")

    def secrets(self) -> list[str]:
        """What a server may quote from a request, and must not be shown."""
        address = urlsplit(self.url)
        login = base64.b64encode(unquote(address.netloc.rpartition("@")[0]).encode()).decode()
        key = os.environ.get(self.api_key_env or "OPENAI_API_KEY", "")
        return [key, login, address.password or "", *(value for _, value in parse_qsl(address.query))]

    def client(self, what: str, retries: int) -> OpenAI:
        """A client to use with `post`. `what` names the model in an error."""
        import openai

        # What the environment holds for the default endpoint never goes to another one unasked.
        is_default = self.url == _default_url()
        variable = self.api_key_env or ("OPENAI_API_KEY" if is_default else None)
        key = os.environ.get(variable, "").strip() if variable else "none"
        if not (key and key.isascii() and key.isprintable()):
            raise SpanvetError(f"{what} needs a key in the environment variable {variable}.")
        custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
        withheld: Any = dict.fromkeys(filter(None, ["OpenAI-Organization", "OpenAI-Project", *custom]), openai.omit)
        try:
            return openai.OpenAI(
                base_url=self.url,
                api_key=key,
                default_headers=None if is_default else withheld | {"Authorization": f"Bearer {key}"},
                timeout=self.timeout_seconds,
                max_retries=retries,
                http_client=openai.DefaultHttpxClient(follow_redirects=False),
            )
        except Exception as error:  # the HTTP library's own text quotes the address, which may hold a password
            raise SpanvetError(
                f"{what} has a `base_url` or a proxy that is no address ({type(error).__name__})."
            ) from None


def post(client: OpenAI, path: str, body: dict[str, Any]) -> Any:
    """A request that leaves no span, and the JSON that answers it.

    Instrumentations wrap the client's typed methods, and some trace them even while suppressed. The suppression is
    for those that wrap `request`, or the HTTP library.
    """
    from opentelemetry.instrumentation.utils import suppress_instrumentation

    with suppress_instrumentation():
        return client.post(path, body=body, cast_to=object)


def is_passing(status: int) -> bool:
    """Whether the same request may succeed later."""
    return status in (408, 409, 429) or status >= 500


def _default_url() -> str:
    return (os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1").rstrip("/")
