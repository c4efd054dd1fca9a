"""Lets in those who have the read token: programs by a header, and people by a form that sets a cookie.

The cookie is its own end in time, signed with the token. So it holds no token, every receiver that has the same token
accepts it, and a new token signs everybody out.
"""

from __future__ import annotations

import hmac
import re
import time
from urllib.parse import quote

from anyio import to_thread
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from spanvet.ingest.access import Tokens
from spanvet.web.guard import read_form

_COOKIE = "spanvet-session"
_SESSION_SECONDS = 14 * 86400
_MAX_FORM_BYTES = 64 << 10
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")  # a browser reads `//name` and `/\name` as another site


async def answer(request: Request, tokens: Tokens) -> Response | None:
    """What the visitor gets in place of a page, if anything."""
    path = request.scope["path"]
    if request.method == "POST" and path == "/sign-in":
        return await _sign_in(request, tokens)
    if request.method == "POST" and path == "/sign-out":
        response = RedirectResponse("/", 303)
        response.delete_cookie(_COOKIE)
        return response
    if tokens.admit(request.headers) or _is_signed_in(request, tokens):
        return None
    wanted = f"{quote(path)}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")
    return await to_thread.run_sync(_for_strangers, path, wanted if request.method == "GET" else "/")


def _cookie(token: str, ends: str) -> str:
    return f"{ends}.{hmac.digest(token.encode(), f'{_COOKIE} {ends}'.encode(), 'sha256').hex()}"


def _is_signed_in(request: Request, tokens: Tokens) -> bool:
    found = re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]+", request.cookies.get(_COOKIE, ""))
    if not found or int(found[1]) < time.time():
        return False
    return any(hmac.compare_digest(found[0], _cookie(token, found[1])) for token in tokens.secrets)


async def _sign_in(request: Request, tokens: Tokens) -> Response:
    form = await read_form(request, _MAX_FORM_BYTES) or QueryParams()
    token, wanted = form.get("token", "").strip(), form.get("next", "")
    wanted = wanted if _OWN_PATH.fullmatch(wanted) else "/"
    if not tokens.include(token):
        return await to_thread.run_sync(_form, wanted, "That is not the read token.")
    response = RedirectResponse(wanted, 303)
    is_secure = "https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto"))
    cookie = _cookie(token, str(int(time.time()) + _SESSION_SECONDS))
    response.set_cookie(_COOKIE, cookie, _SESSION_SECONDS, httponly=True, secure=is_secure, samesite="lax")
    return response


def _for_strangers(path: str, wanted: str) -> Response:
    from spanvet.web.rendering import assets

    asset = assets().get(path.removeprefix("/static/"))
    return asset.response() if asset else _form(wanted)


def _form(wanted: str, problem: str = "") -> Response:
    from spanvet.web.rendering import templates

    page = templates().get_template("sign_in.html").render(next=wanted, problem=problem)
    return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})  # Basic would make a browser hide the form
