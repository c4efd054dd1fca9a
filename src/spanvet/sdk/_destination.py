"""Choose where spans go, and keep captured content away from the application's own backends."""

import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.util.re import parse_env_headers

from spanvet.errors import SpanvetError
from spanvet.sdk._settings import TOKEN_VARIABLE, Settings, from_env, otlp_variable

if TYPE_CHECKING:
    from spanvet.sdk._http import Connection

HTTP_PORT, GRPC_PORT = 4318, 4317
_TRACES_PATH = "/v1/traces"
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")

Backend = tuple[str, int]


def _env_headers() -> Mapping[str, str]:
    return parse_env_headers(otlp_variable("HEADERS"), liberal=True)


def _host_and_port(url: str) -> tuple[str, int]:
    """An empty host if `url` is not an address."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return "", 0


def _backend(url: str) -> Backend:
    """Names the receiver behind a URL: the two OTLP ports of one host are taken to be one receiver."""
    host, port = _host_and_port(url)
    return "localhost" if host in _LOOPBACK else host, HTTP_PORT if port == GRPC_PORT else port


@dataclass(frozen=True)
class Destination:
    url: str = field(repr=False)
    grpc: bool = False
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    takes_env_headers: bool = False
    is_spanvets: bool = True  # false if only OpenTelemetry's variable names it

    def __str__(self) -> str:
        return "{}:{}".format(*_host_and_port(self.url))  # a URL may hold a password

    @property
    def is_local(self) -> bool:
        return _backend(self.url)[0] == "localhost"

    def refuses_connections(self) -> bool:
        """True only where it is certain: a remote receiver may be reachable through a proxy alone."""
        if not self.is_local:
            return False
        try:
            socket.create_connection(_host_and_port(self.url), timeout=0.5).close()
        except OSError as error:
            return not isinstance(error, TimeoutError)
        return False

    def all_headers(self) -> dict[str, Any]:
        own = {name.lower(): value for name, value in self.headers.items()}
        return {**_env_headers(), **own} if self.takes_env_headers else own

    def refusal(self) -> str:
        """What to do about a 401."""
        if not self.is_spanvets:
            return (
                "it wants a token (401). If it is spanvet's receiver, name it with SPANVET_ENDPOINT: the token goes to"
                " no other address."
            )
        problem = "refuses this token" if "authorization" in self.all_headers() else "wants a token"
        return f"it {problem} (401). Set {TOKEN_VARIABLE} to the receiver's, or pass spanvet.init(token=...)."

    def connect(self) -> "Connection":
        from spanvet.sdk._http import Connection

        return Connection(is_local=self.is_local, has_authorization="authorization" in self.all_headers())

    def new_exporter(self) -> SpanExporter:
        headers = self.all_headers()
        if self.grpc:
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

            # Given no header at all, the exporter would read the variable.
            options: Any = (("grpc.enable_http_proxy", 0),) if self.is_local else None
            return grpc.OTLPSpanExporter(self.url, headers={"x-sender": "spanvet", **headers}, channel_options=options)

        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        # The exporter always reads the variable; a header set to None is not sent.
        headers = dict.fromkeys(_env_headers()) | headers
        return http.OTLPSpanExporter(self.url, headers=headers, session=self.connect())


@dataclass(frozen=True)
class Route:
    """Where our exporter sends, if anywhere; whether content goes on the span itself; and what to tell the user."""

    destination: Destination | None
    shares_content: bool
    notice: str = ""


def choose_route(settings: Settings, beside: Sequence[Iterable[str]] = (), anywhere: Iterable[str] = ()) -> Route:
    """The application's own endpoints: for each processor `beside` ours, and those of providers `anywhere`.

    An endpoint given to spanvet by name is always used. The standard variable and the default port are used only if
    the application does not export there itself, for then they mean the application's backend.
    """
    exports = [set(map(_backend, endpoints)) for endpoints in beside]
    reached = set().union(*exports)  # these get our spans from the application
    taken = reached.union(map(_backend, anywhere))
    route = Route(None, settings.share_content)
    if not settings.sends:
        return route

    if named := settings.endpoint or from_env("SPANVET_ENDPOINT"):
        destination = _destination(named, settings, taken)
        if _backend(destination.url) not in reached or settings.share_content:
            return replace(route, destination=destination)
        if all(backends == {_backend(destination.url)} for backends in exports):
            return Route(destination, shares_content=True)  # nobody else sees it, and both copies are then alike
        notice = (
            f"The application also exports to {destination}, so each span arrives there twice, once without content."
            " spanvet keeps the fuller copy. To send each once, remove that exporter."
        )
        return replace(route, destination=destination, notice=notice)

    if from_env("OTEL_TRACES_EXPORTER").lower() == "none":
        return route
    first = _destination(otlp_variable("ENDPOINT"), settings, taken, standard=True)
    if _backend(first.url) not in (reached if settings.share_content else taken):
        return replace(route, destination=first)
    if settings.share_content:
        return route
    default = _destination("", settings, taken)
    fallback = None if _backend(default.url) in taken else default
    notice = (
        f"The application exports to {first} itself, so spanvet sends {f'to {fallback}' if fallback else 'nothing'}"
        " and keeps captured content from that backend. Name spanvet's receiver with SPANVET_ENDPOINT or"
        " spanvet.init(endpoint=...), or pass share_content=True."
    )
    return replace(route, destination=fallback, notice=notice)


def _destination(endpoint: str, settings: Settings, taken: set[Backend], *, standard: bool = False) -> Destination:
    """With `standard`, the endpoint comes from the OTEL variables and is read by their rules."""
    endpoint = endpoint.strip()
    backend = _backend(endpoint or f"localhost:{HTTP_PORT}")
    if not backend[0] or ("://" in endpoint and not endpoint.lower().startswith(("http://", "https://"))):
        shown = endpoint.rpartition("@")[2]
        raise SpanvetError(f"The endpoint {shown!r} is not an address such as 'http://localhost:{HTTP_PORT}'.")
    variable = otlp_variable("ENDPOINT")
    meant_for = {_backend(variable)} if variable else taken
    env_applies = not meant_for or backend in meant_for  # else the headers hold another backend's key

    protocol = (settings.protocol or (otlp_variable("PROTOCOL") if env_applies else "")).lower()
    if protocol not in ("", "grpc", "http", "http/protobuf", "http/json"):
        raise SpanvetError(f"Unknown OTLP protocol {protocol!r}; use 'http/protobuf' or 'grpc'.")
    grpc = protocol == "grpc" or (not protocol and bool(endpoint) and _host_and_port(endpoint)[1] == GRPC_PORT)

    url = endpoint or f"http://localhost:{GRPC_PORT if grpc else HTTP_PORT}"
    if "://" not in url and not (standard and grpc):
        url = f"http://{url}"
    is_complete = standard and from_env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if not grpc and not is_complete:
        url = url.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
    is_spanvets = not standard or backend == _backend(f"localhost:{HTTP_PORT}")
    headers = {**(_authorization(settings) if is_spanvets else {}), **(settings.headers or {})}
    return Destination(url, grpc, headers, env_applies, is_spanvets)


def _authorization(settings: Settings) -> dict[str, str]:
    token = from_env(TOKEN_VARIABLE) if settings.token is None else settings.token.strip()
    if not re.fullmatch(r"[!-~]*", token):  # the HTTP client's own complaint would quote it
        source = TOKEN_VARIABLE if settings.token is None else "The token"
        raise SpanvetError(
            f"{source} has a space or a character outside ASCII. Give the token alone, without 'Bearer'."
        )
    return {"authorization": f"Bearer {token}"} if token else {}
