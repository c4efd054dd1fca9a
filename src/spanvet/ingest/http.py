"""OTLP over HTTP."""

from __future__ import annotations

import asyncio
import io
from contextlib import ExitStack
from functools import partial
from typing import Any

from anyio import CapacityLimiter, to_thread
from google.protobuf.json_format import MessageToJson
from google.rpc.status_pb2 import Status
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from spanvet.ingest import memory
from spanvet.ingest.otlp import (
    ENCODINGS,
    SIGNALS,
    Incomplete,
    Refused,
    Signal,
    TooLarge,
    Unauthorized,
    Unavailable,
    Unsupported,
)
from spanvet.ingest.receiver import RETRY_AFTER_SECONDS, UPLOAD_SECONDS, Receiver, metrics_response, status_of

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"
# Langfuse's and LangSmith's clients put these before the standard path.
_PREFIXES = ("", "/api/public/otel", "/otel")


def routes(receiver: Receiver) -> list[Route]:
    threads = CapacityLimiter(8)  # its own, so that health is answered however many requests wait
    exports = [
        Route(prefix + signal.path, partial(_export, receiver, threads, signal), methods=["POST"])
        for signal in SIGNALS
        for prefix in _PREFIXES
    ]
    return [*exports, Route("/v1/metrics", _metrics, methods=["POST"])]


async def not_found(request: Request, _: Exception) -> Response:
    return _failure(request, 404, "nothing is served at this path; send spans to /v1/traces and logs to /v1/logs")


async def wrong_method(request: Request, error: Any) -> Response:
    return _failure(request, 405, f"this path takes only {error.headers['Allow']}", error.headers)


def refusal(receiver: Receiver, request: Request, error: Refused) -> Response:
    """Counts a request that is refused, and answers it."""
    receiver.tally.refuse(error)
    headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if isinstance(error, Unavailable) else {}
    headers |= {"WWW-Authenticate": "Bearer"} if isinstance(error, Unauthorized) else {}
    return _reply(request, status_of(error), error.http_status, headers)


async def _export(receiver: Receiver, threads: CapacityLimiter, signal: Signal, request: Request) -> Response:
    encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
    try:
        if _media_type(request) not in (_PROTOBUF, "application/protobuf", _JSON):
            raise Unsupported(f"the Content-Type must be {_PROTOBUF} or {_JSON}")
        if encoding not in ENCODINGS:
            raise Unsupported(f"the Content-Encoding must be one of {', '.join(ENCODINGS)}")
        accept = partial(receiver.accept, signal, is_json=_media_type(request) == _JSON, encoding=encoding)
        with ExitStack() as reserved:
            reply = await to_thread.run_sync(accept, await _body(request, receiver, reserved), limiter=threads)
    except Refused as error:
        memory.let_go(error)
        return refusal(receiver, request, error)
    except (ClientDisconnect, TimeoutError):
        return refusal(receiver, request, Incomplete())
    return _reply(request, reply)


async def _body(request: Request, receiver: Receiver, reserved: ExitStack) -> bytes:
    body = io.BytesIO()
    _check_size(receiver, int(request.headers.get("content-length", 0)))
    async with asyncio.timeout(UPLOAD_SECONDS):
        async for part in request.stream():
            _check_size(receiver, body.tell() + len(part))
            reserved.enter_context(receiver.room_for(len(part)))
            body.write(part)
    return body.getvalue()


def _check_size(receiver: Receiver, size: int) -> None:
    if size > receiver.max_request_bytes:
        raise TooLarge(receiver.too_large())


async def _metrics(request: Request) -> Response:
    return _reply(request, metrics_response())


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _reply(request: Request, message: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    if _media_type(request) == _JSON:
        return Response(MessageToJson(message, indent=None), status, headers, _JSON)
    return Response(message.SerializeToString(), status, headers, _PROTOBUF)


def _failure(request: Request, status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return _reply(request, Status(message=message), status, headers)
