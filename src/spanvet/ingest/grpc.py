"""OTLP over gRPC."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc

from spanvet.errors import SpanvetError
from spanvet.ingest.access import Access
from spanvet.ingest.otlp import SIGNALS, Refused, Signal, Unauthorized
from spanvet.ingest.receiver import Receiver, metrics_response, status_of

_METRICS = "opentelemetry.proto.collector.metrics.v1.MetricsService"


def start(receiver: Receiver, access: Access, host: str, port: int) -> tuple[Any, int]:
    """Returns the running server and its port."""
    options = [("grpc.max_receive_message_length", receiver.max_request_bytes), ("grpc.so_reuseport", 0)]
    # A call that waits for a thread has not been read yet: flow control leaves its bytes with the sender.
    server = grpc.server(ThreadPoolExecutor(8, "grpc"), options=options)
    for service, signal in {**{signal.service: signal for signal in SIGNALS}, _METRICS: None}.items():
        # On the wire one message is a stream too, and a stream's handler starts before anything is read.
        methods = {"Export": grpc.stream_unary_rpc_method_handler(partial(_export, receiver, access, signal))}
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


def _export(receiver: Receiver, access: Access, signal: Signal | None, messages: Iterator[bytes], context: Any) -> Any:
    try:
        if access.send and not access.send.admit(dict(context.invocation_metadata())):
            raise Unauthorized
        request = next(messages)
        with receiver.room_for(len(request)):
            return (receiver.accept(signal, request) if signal else metrics_response()).SerializeToString()
    except Refused as error:
        receiver.note_refusal(error)
        code, status = grpc.StatusCode[error.grpc_code], status_of(error)
        status.code = code.value[0]
        context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        return context.abort(code, status.message)
