"""A small OTLP receiver on loopback, and a way to run a script against it."""

import gzip
import json
import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

ERROR = 2


def _value(value):
    kind = value.WhichOneof("value")
    return [_value(item) for item in value.array_value.values] if kind == "array_value" else getattr(value, kind)


def _attributes(holder):
    return {pair.key: _value(pair.value) for pair in holder.attributes}


class Span(dict):
    """A received span. It is a dict of its attributes."""

    def __init__(self, proto, resource):
        super().__init__(_attributes(proto))
        self.proto = proto
        self.name, self.id, self.parent, self.trace = proto.name, proto.span_id, proto.parent_span_id, proto.trace_id
        self.seconds = (proto.end_time_unix_nano - proto.start_time_unix_nano) / 1e9
        self.failed = proto.status.code == ERROR
        self.events = [_attributes(event) for event in proto.events]
        self.resource = _attributes(resource)
        self.session = self.get("gen_ai.conversation.id")

    def json(self, key):
        return json.loads(self[key])

    def text(self, direction):
        """The text of the last input or output message."""
        return "".join(part.get("content", "") for part in self.json(f"gen_ai.{direction}.messages")[-1]["parts"])


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def body(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        return gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body

    def reply(self, status, body=b"", content_type="application/x-protobuf"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def serve(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


class Listener:
    def __init__(self):
        self.spans, self.requests = [], []
        self.statuses = []  # to answer the next requests with
        self.answering = threading.Event()
        self.answering.set()
        self._grpc = None
        listener = self

        class Handler(QuietHandler):
            def do_POST(self):
                body = self.body()
                listener.answering.wait()
                status = listener.statuses.pop(0) if listener.statuses else 200
                if status == 200:
                    headers = {name.lower(): value for name, value in self.headers.items()}
                    listener.take(messages.ExportTraceServiceRequest.FromString(body), self.path, headers)
                self.reply(status)

        self._http = serve(Handler)
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def grpc_url(self):
        listener = self

        class Service(service.TraceServiceServicer):
            def Export(self, request, context):
                if listener.statuses and listener.statuses.pop(0) == 401:
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")
                listener.take(request, "grpc", dict(context.invocation_metadata()))
                return messages.ExportTraceServiceResponse()

        self._grpc = grpc.server(ThreadPoolExecutor(2))
        service.add_TraceServiceServicer_to_server(Service(), self._grpc)
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        return f"http://127.0.0.1:{port}"

    def take(self, request, path, headers):
        self.requests.append({"path": path, "headers": headers, "bytes": request.SerializeToString()})
        for resource in request.resource_spans:
            self.spans += [Span(span, resource.resource) for scope in resource.scope_spans for span in scope.spans]

    def saw(self, text):
        return any(text.encode() in request["bytes"] for request in self.requests)

    def one(self, name):
        (span,) = [span for span in self.spans if span.name == name]
        return span

    def close(self):
        self.answering.set()
        self._http.shutdown()
        self._http.server_close()
        if self._grpc:
            self._grpc.stop(None)


def run_script(path, code, *, default_port, python=sys.executable, **env):
    """Runs `code` in a new process, in which spanvet's default port is `default_port` and never the real one."""
    prelude = (
        "import os, spanvet, spanvet.sdk._destination as _destination\n"
        f"_destination.HTTP_PORT, _destination.GRPC_PORT = {default_port}, 1\n"
    )
    path.write_text(prelude + textwrap.dedent(code))
    clean = {
        k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "SPANVET_")) and "PROXY" not in k.upper()
    }
    done = subprocess.run([python, path], env=clean | env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done
