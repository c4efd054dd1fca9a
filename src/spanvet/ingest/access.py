"""The tokens that let senders and readers in, and the certificate that keeps them private on their way."""

from __future__ import annotations

import base64
import binascii
import hmac
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from spanvet.errors import SpanvetError

SEND, READ = "SPANVET_SEND_TOKEN", "SPANVET_READ_TOKEN"
_TOKEN = re.compile(r"[!-~]{16,512}")


def how_to_make(variable: str) -> str:
    return f"Make one with: export {variable}=$(openssl rand -hex 24)"


@dataclass(frozen=True)
class Tokens:
    """Any of them admits a request. There are several while an old one is being replaced."""

    secrets: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def from_environment(cls, variable: str) -> Tokens:
        """The variable's value, or the lines of the file that `<variable>_FILE` names."""
        value, file = os.environ.get(variable), os.environ.get(f"{variable}_FILE")
        if value and file:
            raise SpanvetError(f"Set {variable} or {variable}_FILE, not both.")
        try:
            text = Path(file).read_text("utf-8-sig", "replace") if file else value or ""
        except OSError as error:  # the name is left out, since it may be a token in the wrong variable
            raise SpanvetError(f"Cannot read the file that {variable}_FILE names: {error.strerror}.") from None
        secrets = tuple(filter(None, map(str.strip, text.splitlines())))
        if (file and not secrets) or not all(map(_TOKEN.fullmatch, secrets)):
            raise SpanvetError(
                f"{variable}{'_FILE' if file else ''} must hold a token of 16 to 512 ASCII characters, with no space. "
                + how_to_make(variable)
            )
        return cls(secrets)

    def __bool__(self) -> bool:
        return bool(self.secrets)

    def include(self, given: str) -> bool:
        return any(hmac.compare_digest(given.encode(errors="replace"), secret.encode()) for secret in self.secrets)

    def admit(self, headers: Mapping[str, str]) -> bool:
        return any(map(self.include, _offered(headers)))


def _offered(headers: Mapping[str, str]) -> Iterator[str]:
    """Langfuse's clients can only send a Basic password, and LangSmith's an API key."""
    yield headers.get("x-api-key", "")
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield value.strip()
    elif scheme.lower() == "basic":
        try:
            yield base64.b64decode(value.encode()).decode("latin-1").partition(":")[2]
        except binascii.Error:
            return


@dataclass(frozen=True)
class Tls:
    """Two PEM files: the certificate with its chain, and its key."""

    certificate: Path
    key: Path

    def __post_init__(self) -> None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            cause = "both must be PEM files that belong together, the key without a password"
            cause = cause if isinstance(error, ssl.SSLError) else str(error.strerror)
            raise SpanvetError(f"Cannot use the certificate {self.certificate} and key {self.key}: {cause}.") from error


@dataclass(frozen=True)
class Access:
    """Without a token of a kind, only this machine may do that."""

    send: Tokens = field(default_factory=Tokens)
    read: Tokens = field(default_factory=Tokens)
    tls: Tls | None = None

    def __post_init__(self) -> None:
        if set(self.send.secrets) & set(self.read.secrets):
            raise SpanvetError(f"{SEND} and {READ} must differ, or every sender could read. {how_to_make(READ)}")

    @classmethod
    def from_environment(cls, tls: Tls | None = None) -> Access:
        return cls(Tokens.from_environment(SEND), Tokens.from_environment(READ), tls)
