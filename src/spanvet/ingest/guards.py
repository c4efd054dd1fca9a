"""What every HTTP request passes through before it reaches a route."""

from __future__ import annotations

import asyncio
import contextlib
import re
import socket
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spanvet.ingest.access import Access
from spanvet.ingest.http import refusal
from spanvet.ingest.otlp import OtherSite, Refused, Unauthorized
from spanvet.ingest.receiver import Receiver

_LINGER_SECONDS = 30
# Addresses, names without a dot, and the domains that public DNS never answers for. Docker and Podman use `.internal`.
_LOCAL = re.compile(r"\[.*\]|[\d.]+|[^.]*|.*\.(localhost|internal|local|localdomain|home\.arpa)")


class Gate:
    """Lets senders in: by their token or, if there is none, for being on this machine and no page of another site.

    Such a page can reach a local port by making its own name resolve to 127.0.0.1. It cannot hide that name: it is
    the request's Host, and the Origin of whatever the page posts.
    """

    def __init__(self, app: ASGIApp, receiver: Receiver, access: Access, allowed_hosts: Collection[str]) -> None:
        self._app, self._receiver, self._access = app, receiver, access
        self._allowed = {host_name(host) for host in (socket.gethostname(), *allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        error = self._lacks_token(request) if self._access.send else self._is_of_other_site(request)
        await (refusal(self._receiver, request, error) if error else self._app)(scope, receive, send)

    def _lacks_token(self, request: Request) -> Refused | None:
        path, headers = request.scope["path"], request.headers
        is_let_in = path == "/healthz" or (path == "/metrics" and self._access.read.admit(headers))
        return None if is_let_in or self._access.send.admit(headers) else Unauthorized()

    def _is_of_other_site(self, request: Request) -> Refused | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if (name := host_name(host)) not in self._allowed and not _LOCAL.fullmatch(name):
            return OtherSite(
                f"its Host is not a name of this machine; if it is, serve with --allow-host ({name[:100]})"
            )
        if origin is None or request.method in ("GET", "HEAD") or origin.partition("://")[2].lower() == host.lower():
            return None
        return OtherSite("it comes from a web page of another site")


def host_name(address: str) -> str:
    return re.sub(r"^\w+://|\.?(:\d*)?/?$", "", address.strip().lower())


class Lingering:
    """After an early answer, reads and drops the rest of the upload.

    Most senders read only once they have sent all. Closing on them resets the connection, which loses the answer and
    looks like a failure to retry.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_uploading = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"

        async def receive_part() -> Message:
            nonlocal is_uploading
            message = await receive()
            is_uploading = message.get("more_body", False)
            return message

        async def send_part(message: Message) -> None:
            if is_uploading and message["type"] == "http.response.start" and message["status"] >= 400:
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            elif is_uploading and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LINGER_SECONDS):
                        while is_uploading:
                            await receive_part()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_part, send_part)
