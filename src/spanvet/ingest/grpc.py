"""OTLP over gRPC."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import grpc

from spanvet.errors import SpanvetError
from spanvet.ingest import memory
from spanvet.ingest.access import Access
from spanvet.ingest.otlp import SIGNALS, Incomplete, Refused, Signal, Unauthorized, Unread
from spanvet.ingest.receiver import UPLOAD_SECONDS, Receiver, metrics_response, status_of

_METRICS = "opentelemetry.proto.collector.metrics.v1.MetricsService"


def start(receiver: Receiver, access: Access, host: str, port: int) -> tuple[Any, int]:
    """Returns the running server and its port."""
    options = [("grpc.max_receive_message_length", receiver.max_request_bytes), ("grpc.so_reuseport", 0)]
    # A call that waits for a thread has not been read yet: flow control leaves its bytes with the sender,
    # as long as the window does not grow by itself.
    options += [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 2 << 20)]
    server = grpc.server(ThreadPoolExecutor(8, "grpc"), options=options)
    calls = _Calls(receiver, access)
    for service, signal in {**{signal.service: signal for signal in SIGNALS}, _METRICS: None}.items():
        # On the wire one message is a stream too, and a stream's handler starts before anything is read.
        methods = {"Export": grpc.stream_unary_rpc_method_handler(partial(calls.export, signal))}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        if tls := access.tls:
            pair = tls.key.read_bytes(), tls.certificate.read_bytes()
            bound = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            bound = server.add_insecure_port(address)
    except RuntimeError as error:
        raise SpanvetError(f"Cannot listen on {host}:{port} for gRPC. Choose another --grpc-port.") from error
    server.start()
    return server, bound


class _Calls:
    def __init__(self, receiver: Receiver, access: Access) -> None:
        self._receiver, self._tokens = receiver, access.send

    def export(self, signal: Signal | None, messages: Iterator[bytes], context: Any) -> Any:
        try:
            if self._tokens and not self._tokens.admit(dict(context.invocation_metadata())):
                raise Unauthorized
            with ExitStack() as reserved:
                with self._receiver.blind_reads:
                    request = self._read(messages, context)
                    reserved.enter_context(self._receiver.room_for(len(request)))
                return (self._receiver.accept(signal, request) if signal else metrics_response()).SerializeToString()
        except Refused as error:
            memory.let_go(error)
            self._receiver.tally.refuse(error)
            code, status = grpc.StatusCode[error.grpc_code], status_of(error)
        request = b""  # `abort` raises, and its traceback would hold on to the request
        status.code = code.value[0]
        context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        return context.abort(code, status.message)

    def _read(self, messages: Iterator[bytes], context: Any) -> bytes:
        ends = time.monotonic() + UPLOAD_SECONDS
        (stalled := threading.Timer(UPLOAD_SECONDS, context.cancel)).start()
        try:
            return next(messages)
        except (grpc.RpcError, StopIteration) as error:
            if isinstance(error, StopIteration) or not context.time_remaining() or time.monotonic() >= ends:
                raise Incomplete from None
            raise Unread(f"unless its sender cancelled it, {self._receiver.too_large()}") from None
        finally:
            stalled.cancel()
