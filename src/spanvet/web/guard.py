"""Who may see the pages. They hold transcripts, so: no other site, and without a token no other machine."""

from __future__ import annotations

import ipaddress
import socket

from starlette.datastructures import MutableHeaders, QueryParams
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Send

from spanvet.ingest.access import READ
from spanvet.ingest.guards import host_name

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with none at all, a browser would send our own forms with `Origin: null`
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_OF_PROXIES = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text.strip("[]"))
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def refusal(request: Request, *, has_token: bool) -> str | None:
    """Why a request gets no page, not even the one for signing in."""
    if not has_token and not _is_local(request):
        return f"The pages are for this machine only, unless `spanvet serve` is given a token in {READ}."
    return None if _is_own(request) else "This request comes from a page of another site."


def _is_local(request: Request) -> bool:
    peer = _address(request.client.host) if request.client else None
    name = host_name(request.headers.get("host", ""))
    # Any name that another party resolves could be pointed at this machine.
    is_ours = name in ("localhost", socket.gethostname().lower()) or name.endswith(".localhost") or _address(name)
    # Unless told otherwise, nginx adds no header. But many of its versions speak HTTP/1.0, which no browser does.
    is_proxied = request.scope["http_version"] == "1.0" or any(header in request.headers for header in _OF_PROXIES)
    return bool(peer and peer.is_loopback and is_ours) and not is_proxied


def _is_own(request: Request) -> bool:
    headers = request.headers
    site = headers.get("sec-fetch-site")
    if request.method in ("GET", "HEAD"):
        return site in (None, "same-origin", "none") or headers.get("sec-fetch-dest") == "document"
    if site:
        return site == "same-origin"
    # A program, or a browser on a plain-HTTP name.
    hosts = [headers.get(name, "").lower() for name in ("host", "x-forwarded-host") if name in headers]
    return "origin" not in headers or headers["origin"].partition("://")[2].lower() in hosts


async def read_form(request: Request, max_bytes: int) -> QueryParams | None:
    """None if it is too large, or its sender has gone."""
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > max_bytes:
                return None
    except ClientDisconnect:
        return None
    return QueryParams(body.decode(errors="replace"))


def with_headers(send: Send) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            for name, value in _HEADERS.items():
                headers.setdefault(name, value)
        await send(message)

    return sending
