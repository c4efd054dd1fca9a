"""Runs a receiver on its two ports."""

from __future__ import annotations

import errno
import ipaddress
import socket
import threading
from collections.abc import Collection
from pathlib import Path
from types import TracebackType

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from spanvet.errors import SpanvetError
from spanvet.ingest import grpc, http
from spanvet.ingest.access import SEND, Access, how_to_make
from spanvet.ingest.guards import Gate, Lingering
from spanvet.ingest.otlp import MAX_REQUEST_BYTES
from spanvet.ingest.receiver import MAX_BACKLOG_BYTES, Receiver
from spanvet.ingest.status import Lags, Status
from spanvet.store import Store

_STOP_SECONDS = 10


class NeedsToken(SpanvetError):
    """Other machines could send, and nothing would tell who they are."""


def _with_pages(otlp: ASGIApp, taken: Collection[str], pages: ASGIApp) -> ASGIApp:
    """A sender that has the path wrong still gets the receiver's answer, since it posts no form."""

    async def either(scope: Scope, receive: Receive, send: Send) -> None:
        is_form = Headers(scope=scope).get("content-type", "").startswith("application/x-www-form-urlencoded")
        is_page = (is_form or scope["method"] in ("GET", "HEAD")) and scope["path"] not in taken
        await (pages if is_page else otlp)(scope, receive, send)

    return either


class Server:
    """Listens from the start of a `with` block; at its end, answers what it has begun and empties the journal.

    Port 0 picks a free port; `http_port` and `grpc_port` then say which. `pages` and `routes` share the HTTP port.
    `config` is followed for its redaction rules, and `lags` tells the metrics how far scoring is behind.
    """

    def __init__(
        self,
        store: Store,
        host: str = "127.0.0.1",
        http_port: int = 4318,
        grpc_port: int = 4317,
        *,
        config: Path | None = None,
        lags: Lags = dict,
        access: Access | None = None,
        allowed_hosts: Collection[str] = (),
        pages: ASGIApp | None = None,
        routes: Collection[Route] = (),
        max_request_bytes: int = MAX_REQUEST_BYTES,
        max_backlog_bytes: int = MAX_BACKLOG_BYTES,
    ) -> None:
        self.host, self.http_port, self.grpc_port = host, http_port, grpc_port
        self.receiver = Receiver(store, config, max_request_bytes, max_backlog_bytes)
        self._access = access = access or Access()
        routes = [*http.routes(self.receiver), *Status(self.receiver, store, lags).routes, *routes]
        app = Starlette(routes=routes, exception_handlers={404: http.not_found, 405: http.wrong_method})
        gate = Gate(app, self.receiver, access, allowed_hosts)
        settings = uvicorn.Config(
            Lingering(_with_pages(gate, {route.path for route in routes}, pages) if pages else gate),
            ssl_certfile=access.tls.certificate if access.tls else None,
            ssl_keyfile=access.tls.key if access.tls else None,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=120,  # longer than senders keep a connection, so that they close it first
            timeout_graceful_shutdown=_STOP_SECONDS,
        )
        self._http = uvicorn.Server(settings)

    def __enter__(self) -> Server:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.http_port), family=family)
        except OSError as error:
            reason = str(error.strerror).partition(" (while")[0]
            option = "--http-port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
            raise SpanvetError(
                f"Cannot listen on {self.host}:{self.http_port} for HTTP: {reason}. Choose another {option}."
            ) from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address, self.http_port = listener.getsockname()[:2]
        self.is_on_loopback = ipaddress.ip_address(address).is_loopback
        try:
            if not self.is_on_loopback and not self._access.send:
                raise NeedsToken(
                    f"Other machines can reach {self.host or address}, so senders need a token. {how_to_make(SEND)}"
                )
            self._grpc, self.grpc_port = grpc.start(self.receiver, self._access, address, self.grpc_port)
        except SpanvetError:
            listener.close()
            raise
        self._http_thread = threading.Thread(target=self._http.run, args=([listener],), name="http")
        self._writer = threading.Thread(target=self._write, name="writer")
        self._http_thread.start()
        self._writer.start()
        return self

    def _write(self) -> None:
        self.receiver.warm_up()
        self.receiver.run_writer()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._http.should_exit = True
        self._grpc.stop(_STOP_SECONDS).wait()
        self._http_thread.join()
        self.receiver.stop()
        self._writer.join()
