"""Encodes requests as senders do, and talks to a receiver on loopback."""

import base64
import http.client
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.sdk.trace import TracerProvider

import spanvet
from spanvet.ingest.decode import decode
from spanvet.ingest.otlp import TRACES
from spanvet.store import Store
from support import START_NS, any_value, request, span

PROTOBUF, JSON = "application/x-protobuf", "application/json"


def as_json(message, **options):
    """OTLP's JSON form, as a dict: protobuf's own, but with hex ids."""

    def with_hex_ids(value):
        if isinstance(value, list):
            return [with_hex_ids(item) for item in value]
        if not isinstance(value, dict):
            return value
        is_id = re.compile("(?i)(trace|span)_?id$").search
        return {k: base64.b64decode(v).hex() if is_id(k) else with_hex_ids(v) for k, v in value.items()}

    return with_hex_ids(MessageToDict(message, **{"use_integers_for_enums": True, **options}))


def json_bytes(message):
    return json.dumps(as_json(message), separators=(",", ":")).encode()


def named(*names):
    return request([span(name) for name in names])


def logs(*bodies, **fields):
    records = [{"time_unix_nano": START_NS, "body": any_value(body), **fields} for body in bodies]
    return ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": records}]}])


def metrics(name="requests", description=""):
    metric = {"name": name, "description": description, "gauge": {"data_points": [{"as_int": 1}]}}
    return ExportMetricsServiceRequest(resource_metrics=[{"scope_metrics": [{"metrics": [metric]}]}])


def column(query, store=None):
    """The first column of a query on the spans and logs, sorted."""
    return sorted(row[0] for row in spanvet.connect(store, views=["spans", "logs"]).sql(query).fetchall())


def names(store=None):
    return column("SELECT name FROM spans", store)


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def post(port, body, media_type=PROTOBUF, path="/v1/traces", method="POST", headers=()):
    """Sends all of the body before it reads the answer."""
    body = body.SerializeToString() if hasattr(body, "SerializeToString") else body
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, body, {"Content-Type": media_type, **dict(headers)})
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


def finished(name, attributes=None, **options):
    made = TracerProvider(**options).get_tracer("tests").start_span(name, attributes=attributes)
    made.end()
    return [made]


def call(server, body, signal=TRACES, **options):
    body = body if isinstance(body, bytes) else body.SerializeToString()
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        return signal.response.FromString(channel.unary_unary(f"/{signal.service}/Export")(body, **options))


def journal_of(*span_names):
    """A segment with a record for each name, and where each record ends."""
    journal, ends = Store(create=True).journal, []
    for name in span_names:
        journal.append("spans", decode(TRACES, named(name).SerializeToString()).rows)
        ends.append(journal.size())
    (segment,) = journal.folder.iterdir()
    return segment, ends


@contextmanager
def serving(*options, prefix=()):
    """Runs `spanvet serve` on free ports. Yields its process, with `http_port` and `grpc_port`."""
    command = [*prefix, sys.executable, "-m", "spanvet", "serve", "--http-port", "0", "--grpc-port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            ports = re.findall(r"127\.0\.0\.1:(\d+)", line)
            assert len(ports) == 2, line + process.stderr.read()
            process.http_port, process.grpc_port = map(int, ports)
            yield process
        finally:
            process.terminate()
