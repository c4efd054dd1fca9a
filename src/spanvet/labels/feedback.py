"""`POST /v1/feedback`: users' thumbs. The server lets a sender in before a request gets here."""

from __future__ import annotations

import asyncio
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from spanvet.errors import SpanvetError
from spanvet.ingest.otlp import Unredactable
from spanvet.ingest.redaction import redactor
from spanvet.store import Store
from spanvet.store.files import Address

MAX_BODY_BYTES, MAX_THUMBS = 1 << 20, 1000
_MOST_AT_ONCE, _UPLOAD_SECONDS = 64, 30
_KEYS = ("thumb", "session_id", "trace_id", "service", "user", "comment")


def route(store: Address, config: Path | None = None) -> Route:
    """`config` is followed for its redaction rules."""
    return Route("/v1/feedback", partial(_receive, _Writer(store, config)), methods=["POST"])


class _Writer:
    """Requests that arrive during a commit share the next one."""

    def __init__(self, store: Address, config: Path | None) -> None:
        self._store = Store(store)
        self._redact = redactor(self._store, config)
        self._waiting: list[list[dict[str, Any]]] = []
        self._turn = asyncio.Lock()  # so that waiting takes no thread from the spans' requests
        self.under_way = 0

    async def add(self, rows: list[dict[str, Any]]) -> None:
        self._waiting.append(rows)
        try:
            async with self._turn:
                if any(rows is waiting for waiting in self._waiting):
                    taken = list(self._waiting)
                    await run_in_threadpool(self._write, [row for part in taken for row in part])
                    self._waiting = [part for part in self._waiting if not any(part is done for done in taken)]
        finally:
            self._waiting = [part for part in self._waiting if part is not rows]

    def _write(self, rows: list[dict[str, Any]]) -> None:
        from spanvet.labels import records

        try:
            self._redact.current()  # `write` applies the rules that this hands to the store
        except SpanvetError as error:
            raise Unredactable from error
        records.write(self._store, rows)


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"message": message}, status, {"Retry-After": "1"} if status == 503 else None)


async def _receive(writer: _Writer, request: Request) -> Response:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        return _refusal(415, "the Content-Type must be application/json")
    if writer.under_way >= _MOST_AT_ONCE:
        return _refusal(503, "too many thumbs are waiting to be stored")
    writer.under_way += 1
    try:
        body = bytearray()
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    return _refusal(413, f"the request is larger than {MAX_BODY_BYTES >> 20} MiB")
        await writer.add(rows := await run_in_threadpool(_records, body))
    except (ClientDisconnect, TimeoutError):
        return _refusal(408, "the request did not arrive whole")
    except Unredactable as error:
        return _refusal(503, str(error))
    except SpanvetError as error:
        return _refusal(400, str(error))
    except OSError as error:
        return _refusal(503, f"the thumbs cannot be stored: {error.strerror}")
    finally:
        writer.under_way -= 1
    return JSONResponse({"stored": len(rows)})


def _records(body: bytearray) -> list[dict[str, Any]]:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        raise SpanvetError("The body is not valid JSON.") from None
    thumbs = given if isinstance(given, list) else [given]
    if len(thumbs) > MAX_THUMBS:
        raise SpanvetError(f"A request may hold {MAX_THUMBS:,} thumbs.")
    return [_record(thumb) for thumb in thumbs]


def _record(thumb: Any) -> dict[str, Any]:
    """A thumb may come before its spans, so it is not looked up."""
    from spanvet.labels import records

    if not isinstance(thumb, dict) or thumb.keys() - _KEYS or any(isinstance(v, dict | list) for v in thumb.values()):
        raise SpanvetError(f"A thumb is an object of texts, with keys among {', '.join(_KEYS)}.")
    verdict = {"up": "pass", "true": "pass", "down": "fail", "false": "fail"}.get(str(thumb.get("thumb")).lower())
    if verdict is None:
        raise SpanvetError('`thumb` must be "up" or "down".')
    session_id, service, user = (
        records.text_of(key, thumb.get(key), 1000) for key in ("session_id", "service", "user")
    )
    trace_id = str(thumb.get("trace_id") or "").lower() or None
    if not (re.fullmatch("[0-9a-f]{32}", trace_id) if trace_id else session_id):
        raise SpanvetError("A thumb needs a `session_id`, or a `trace_id` of 32 hex digits.")
    return {
        **dict.fromkeys(["check_name", "source"], records.FEEDBACK),
        "level": "trace" if trace_id else "session",
        "subject": trace_id or json.dumps([service, session_id]),
        "trace_id": trace_id,
        "session_id": session_id,
        "service": service,
        "verdict": verdict,
        "note": records.text_of("comment", thumb.get("comment"), records.MAX_NOTE),
        "labeller": user or "",  # no user's id, so that forgetting one spares it
    }
