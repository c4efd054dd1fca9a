"""Runs the Collector and `spanvet serve` on loopback, and sends them traffic."""

import http.client
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from collector.build import binary
from ingest import kit
from support import ROOT, SHARED, request, span

CONFIGS = ROOT / "collector-config"
RECORDINGS = [folder / "data/recordings" for folder in (ROOT / "tests", SHARED)]
TOKEN = "made-up-token-for-senders"
_numbers = itertools.count(1)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        logs = (log.read_text()[-2000:] for log in Path().glob("*.log"))
        assert time.monotonic() < deadline, "\n".join(logs)
        time.sleep(0.1)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def is_open(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


class Program:
    """Keeps its ports across restarts. Entering it does not start it, and leaving it kills it."""

    def __init__(self, command, environment):
        self.command, self.process = list(map(str, command)), None
        self.environment = {"PATH": os.environ["PATH"], **{key: str(value) for key, value in environment.items()}}
        self.log = Path(f"program-{next(_numbers)}.log")

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, env=self.environment, stdout=log, stderr=log)
        wait_for(lambda: self.process.poll() is not None or is_open(self.port))
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait(120) == 0, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.kill()


class Spanvet(Program):
    def __init__(self, *options, token=TOKEN):
        self.port, grpc_port = free_ports(2)
        self.url = f"http://127.0.0.1:{self.port}"
        command = [sys.executable, "-m", "spanvet", "serve", "--http-port", self.port, "--grpc-port", grpc_port]
        super().__init__([*command, *options], {"SPANVET_SEND_TOKEN": token})


class Collector(Program):
    """`config` is the name of a shipped one, or a file. What it lets the environment set is given by keyword."""

    def __init__(self, config, *options, **environment):
        self.port, self.grpc_port, self.metrics_port = free_ports(3)
        self.url = f"http://127.0.0.1:{self.port}"
        path = config if isinstance(config, Path) else CONFIGS / f"{config}.yaml"
        defaults = {
            "COLLECTOR_HTTP_PORT": self.port,
            "COLLECTOR_GRPC_PORT": self.grpc_port,
            "COLLECTOR_METRICS_PORT": self.metrics_port,
            "SPANVET_SEND_TOKEN": TOKEN,
        }
        super().__init__([binary(), "--config", path, *options], defaults | environment)

    def offer(self, message):
        """The status of the answer, or None if there is none."""
        is_json = isinstance(message, bytes)
        signal = "traces" if is_json else message.DESCRIPTOR.file.package.split(".")[-2].replace("trace", "traces")
        with suppress(OSError, http.client.HTTPException):
            return kit.post(self.port, message, kit.JSON if is_json else kit.PROTOBUF, f"/v1/{signal}").status
        return None

    def send(self, *messages):
        for message in messages:
            assert self.offer(request(message) if isinstance(message, list) else message) == 200

    def metric(self, name, label=""):
        page = kit.post(self.metrics_port, b"", path="/metrics", method="GET").body.decode()
        return sum(map(float, re.findall(rf"^otelcol_{name}(?:_total)?{{[^}}]*{label}[^}}]*}} (\S+)", page, re.M)))

    def drain(self, exporter=""):
        wait_for(lambda: self.metric("exporter_queue_size", exporter) == 0)


def numbered(label, spans=20, padding=0):
    """A request of spans and one of log records, whose names and bodies differ from all others."""
    sent = [span(f"{label}.{number}", {"padding": "x" * padding}) for number in range(spans)]
    return request(sent), kit.logs(f"{label}.log", trace_id=sent[0].trace_id, span_id=sent[0].span_id)


def contents(messages):
    """What `stored` gives once the messages are stored, each record once."""
    spans = [
        one.name
        for sent in messages
        for group in getattr(sent, "resource_spans", ())
        for one in group.scope_spans[0].spans
    ]
    logs = [
        one.body.string_value
        for sent in messages
        for group in getattr(sent, "resource_logs", ())
        for one in group.scope_logs[0].log_records
    ]
    return sorted(spans), sorted(logs)


def stored(store=None):
    return kit.names(store), kit.column("SELECT body ->> '$' FROM logs", store)


def file_config(**settings):
    """A config that writes traces, logs and metrics with the file exporter."""
    pipelines = {signal: {"receivers": ["otlp"], "exporters": ["file"]} for signal in ("traces", "logs", "metrics")}
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": "127.0.0.1:${env:COLLECTOR_HTTP_PORT}"}}}},
        "exporters": {"file": {"create_directory": True, **settings}},
        "service": {"pipelines": pipelines, "telemetry": {"metrics": {"level": "none"}}},
    }
    path = Path(f"config-{next(_numbers)}.yaml")
    path.write_text(json.dumps(config))
    return path


def read_requests(folder):
    """Protobuf requests as messages, and JSON ones as bytes."""

    def read(path):
        kind = ExportLogsServiceRequest if path.name.startswith("logs") else ExportTraceServiceRequest
        return path.read_bytes() if path.suffix == ".json" else kind.FromString(path.read_bytes())

    return [read(path) for path in sorted(folder.rglob("*[0-9].*")) if path.is_file()]
