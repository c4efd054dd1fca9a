"""What `init` was told, and what the environment adds."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from opentelemetry.sdk.resources import Resource

from spanvet.credentials import Secrets
from spanvet.errors import SpanvetError
from spanvet.sampling import parse_share
from spanvet.sdk._capture import MAX_VALUE_CHARS, Capture

CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
TOKEN_VARIABLE = "SPANVET_SEND_TOKEN"


def from_env(*names: str) -> str:
    """The first of these variables that is set and not empty."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def otlp_variable(name: str) -> str:
    return from_env(f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")


def number_from_env(*names: str, default: int) -> int:
    text = from_env(*names)
    if text and not text.isdecimal():
        raise SpanvetError(f"{' or '.join(names)} is {text!r}; set it to a whole number, or unset it.")
    return int(text) if text else default


@dataclass(frozen=True)
class Settings:
    """The arguments of `init`, which documents them."""

    service: str | None = None
    version: str | None = None
    endpoint: str | None = None
    protocol: str | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    capture_content: bool | None = None
    share_content: bool = False
    mask: bool | tuple[str, ...] = True
    unmask: tuple[str, ...] = ()
    trace_openai: bool = True
    value_limit: int | None = None  # in place of the variables
    sends: bool = True  # false while only a test run has turned tracing on
    share: float = field(default_factory=lambda: parse_share(from_env("SPANVET_SAMPLE") or 1))

    @cached_property
    def resource(self) -> Resource:
        """What our exporter lays over the provider's resource."""
        named = {"service.name": self.service, "service.version": self.version}
        return Resource({key: str(value) for key, value in named.items() if value})

    @cached_property
    def captures(self) -> bool:
        if self.capture_content is not None:
            return self.capture_content
        return from_env(CAPTURE_VARIABLE).lower() not in ("false", "no_content", "0", "no", "off")

    @cached_property
    def _secrets(self) -> Secrets | None:
        if self.mask is False:
            return None
        return Secrets(() if self.mask is True else self.mask, self.unmask)

    @cached_property
    def _value_limit(self) -> int:
        names = "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"
        return self.value_limit or number_from_env(*names, default=MAX_VALUE_CHARS)

    def new_capture(self) -> Capture:
        return Capture(self._secrets, self._value_limit)
