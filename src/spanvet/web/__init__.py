"""The web pages, as an ASGI application. Nothing that they need is loaded before the first is asked for."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from anyio import to_thread
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from spanvet.ingest.access import Tokens
from spanvet.store.files import Address
from spanvet.web import guard, signing_in

if TYPE_CHECKING:
    from spanvet.web.site import Site

CASES_FILE = "recorded-cases.yaml"


class Pages:
    """Use it in a `with` block, whose end stops its background work.

    `cases` is the dataset that sessions are added to. With `tokens`, a visitor must show one of them.
    A page waits for at most `patience_seconds` for new data to be read, and then shows what was read last.
    """

    def __init__(
        self,
        store: Address,
        config: Path | None = None,
        *,
        cases: Path | None = None,
        tokens: Tokens | None = None,
        patience_seconds: float = 0.04,
    ) -> None:
        config = (config or Path("spanvet.yaml")).absolute()
        self._settings = store, config, cases or config.with_name(CASES_FILE), patience_seconds
        self._tokens, self._lock = tokens, threading.Lock()
        self._loaded: tuple[Site, ASGIApp] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if reason := guard.refusal(request, has_token=bool(self._tokens)):
            app: ASGIApp = PlainTextResponse(reason, 403)
        elif self._tokens and (answer := await signing_in.answer(request, self._tokens)):
            app = answer
        else:
            _, app = self._loaded or await to_thread.run_sync(self._load)
        await app(scope, receive, guard.with_headers(send))

    def _load(self) -> tuple[Site, ASGIApp]:
        with self._lock:
            if self._loaded is None:
                from spanvet.web.app import application
                from spanvet.web.site import Site

                site = Site(*self._settings)
                self._loaded = site, application(site)
            return self._loaded

    def __enter__(self) -> Pages:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._loaded:
                self._loaded[0].close()
