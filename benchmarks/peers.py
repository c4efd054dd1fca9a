"""The peers, each set up at its best, on loopback and with its telemetry off."""

import contextlib
import json
import os
import sqlite3
import sys
import time
from dataclasses import dataclass
from functools import cache

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.harness import OFFLINE, PROTOBUF, Watched, expect, free_port, peer, post_all, timed, wait_until
from benchmarks.traffic import spans_of
from tests.collector import build

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MLFLOW, PHOENIX, AGENTEVALS = "mlflow==3.19.0", "arize-phoenix==20.26.0", "agentevals-cli==0.11.0"
COLLECTOR = f"OpenTelemetry Collector {build.VERSION}"
IDLE_SECONDS = 4
# No setting keeps Phoenix's gRPC port on loopback, so it is left closed.
_PHOENIX_WITHOUT_GRPC = """
import asyncio
from phoenix.server.grpc_server import GrpcServer
from phoenix.server.main import main

GrpcServer.__aenter__ = lambda _: asyncio.sleep(0)
main()
"""


@dataclass
class Backend:
    ready_seconds: float
    idle_mb: float
    spans_a_second: float
    peak_mb: float
    bytes_a_span: float


def _bodies(files):
    bodies = [path.read_bytes() for path in files]
    return bodies, [len(spans_of(ExportTraceServiceRequest.FromString(body))) for body in bodies]


def _backend(start, port, health, database, files, headers):
    """It is measured on its second start, when its tables exist. Its first request, which loads much, is not timed."""

    def ask(sql):
        with contextlib.closing(sqlite3.connect(database, timeout=60)) as connection:
            return connection.execute(sql).fetchone()

    def packed_bytes():
        ask("VACUUM")
        return ask("PRAGMA page_count")[0] * ask("PRAGMA page_size")[0]

    def store(bodies, total):
        post_all(port, bodies, headers, senders=1)
        wait_until(lambda: ask("SELECT count(*) FROM spans") == (total,), f"{database.name} storing all spans")

    with start() as server:
        server.wait_for(port, health)
    (bodies, spans), empty_bytes = _bodies(files), packed_bytes()
    with start() as server:
        ready_seconds = server.wait_for(port, health)
        time.sleep(IDLE_SECONDS)
        idle_mb = server.memory_mb()
        store(bodies[:1], spans[0])
        began = time.perf_counter()
        store(bodies[1:], sum(spans))
        speed = sum(spans[1:]) / (time.perf_counter() - began)
    return Backend(ready_seconds, idle_mb, speed, server.peak_mb, (packed_bytes() - empty_bytes) / sum(spans))


@cache
def mlflow(bench):
    """One worker and one sender are its best on SQLite."""
    folder, port, program = bench.folder(), free_port(), peer(MLFLOW) / "mlflow"
    words = ["server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    return _backend(
        lambda: Watched(program, *words, "--backend-store-uri", "sqlite:///mlflow.db", cwd=folder),
        port,
        "/health",
        folder / "mlflow.db",
        bench.traffic()[0][:30],
        PROTOBUF | {"x-mlflow-experiment-id": "0"},
    )


@cache
def phoenix(bench):
    folder, port, python = bench.folder(), free_port(), peer(PHOENIX, "opentelemetry-sdk<1.46") / "python"
    settings = {"HOST": "127.0.0.1", "PORT": port, "WORKING_DIR": folder, "DISABLE_AGENT_ASSISTANT": "true"}
    env = OFFLINE | {f"PHOENIX_{name}": str(value) for name, value in settings.items()}
    return _backend(
        lambda: Watched(python, "-c", _PHOENIX_WITHOUT_GRPC, "serve", cwd=folder, env=env),
        port,
        "/healthz",
        folder / "phoenix.db",
        bench.traffic()[0][:2],
        PROTOBUF,
    )


def collector(folder, bodies, spans, senders):
    """Spans a second until its last answer, and its peak memory. It does not fsync, and may not yet have flushed."""
    port = free_port()
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
        "exporters": {"file": {"path": "spans.zst", "format": "json", "compression": "zstd"}},
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["file"]}},
        },
    }
    (folder / "collector.yaml").write_text(json.dumps(config))
    env = OFFLINE | {"GOGC": "400"}  # it is faster with fewer collections of garbage
    with Watched(build.binary(), "--config", "collector.yaml", cwd=folder, env=env) as server:
        server.wait_for(port, "/v1/traces", status=405)
        os.sync()
        began = time.perf_counter()
        post_all(port, bodies, senders=senders)
        seconds = time.perf_counter() - began
        server.process.terminate()
        server.process.wait()
    written = 0
    with (folder / "spans.zst").open("rb") as file:
        while length := file.read(4):  # before each request, which is compressed by itself
            written += zstd.decompress(file.read(int.from_bytes(length))).count(b'"spanId":')
    expect(written, spans, "spans in the Collector's file")
    return spans / seconds, server.peak_mb


def agentevals(traces, eval_set, passes, failures):
    """The seconds in which its command scores each session's tool calls."""
    words = ["--eval-set", eval_set, "--format", "otlp-json", "--group-by", "conversation", "--output", "summary"]
    program = peer(AGENTEVALS) / "agentevals"
    seconds, _, output = timed(
        program, "run", traces, *words, "--metric", "tool_trajectory_avg_score", "--threshold", 1, statuses=(0, 1)
    )
    expect([output.count(b"(PASSED)"), output.count(b"(FAILED)")], [passes, failures], "verdicts of agentevals")
    return seconds
