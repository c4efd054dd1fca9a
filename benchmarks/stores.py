"""One run's stores, each built once, and the ways into them. Each is a folder's `.spanvet`, beside its config."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import grpc

import spanvet
import spanvet.store.received  # a reader empties the journal itself; loading that is no part of ingest
from benchmarks.harness import (
    SPANVET,
    TEN_CHECKS,
    Watched,
    expect,
    free_port,
    post_all,
    send_all,
    timed,
    wait_until,
    workload,
)
from benchmarks.traffic import DAY_NS, START_NS, Copies, as_json

SIZES = ("tiny", "usual", "large")
TRANSPORTS = ("HTTP protobuf", "gRPC", "HTTP JSON")
COUNTED = ("spans", "sessions", "traces", "model_calls", "tool_calls")
_PLANTED = {"lookup-first": "skips_lookup", "no-invented-facts": "invents_price", "no-tool-errors": "tool_fails"}
# `serve` would start its worker during the longer ingests only, and so blur the steps.
_RECEIVER_ALONE = """
import sys
from spanvet.ingest.server import Server
from spanvet.store import Store

with Server(Store(create=True), http_port=int(sys.argv[1]), grpc_port=0):
    sys.stdin.read()
"""


@dataclass
class Ran:
    seconds: float
    peak_mb: float
    output: object = None

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_mb:,.0f} MB"


@dataclass
class Built:
    """A store with ten checks scored, its true counts, and what each step took for the spans last added."""

    folder: Path
    truth: dict
    spans_added: int
    steps: dict


def command(folder, *words, **options):
    """Runs a command that prints JSON."""
    seconds, peak_mb, output = timed(SPANVET, *words, "--format", "json", cwd=folder, **options)
    return Ran(seconds, peak_mb, json.loads(output))


def times(truth, factor):
    return {key: times(value, factor) if isinstance(value, dict) else value * factor for key, value in truth.items()}


def count_rows(folder, truth):
    """Holds the views against the true counts. It first rebuilds what is new."""
    ran = command(folder, "sql", "SELECT " + ", ".join(f"(SELECT count(*) FROM {view}) AS {view}" for view in COUNTED))
    expect(ran.output, [{view: truth[view] for view in COUNTED}], "rows")
    return ran


def score(folder, truth, new_sessions, **options):
    """Runs `eval`. Every session must then have ten scores, and those with planted faults must fail."""
    ran = command(folder, "eval", **options)
    counts = {check["name"]: check["counts"] for check in ran.output["checks"]}
    expect(ran.output["sessions_scored"], new_sessions, "sessions scored")
    expect([sum(of.values()) - of["error"] for of in counts.values()], [truth["sessions"]] * 10, "scores")
    for check, fault in _PLANTED.items() if "sessions_with" in truth else ():
        expect(counts[check]["fail"], truth["sessions_with"][fault], f"failures of {check}")
    return ran


@contextlib.contextmanager
def serving(folder, **options):
    """Yields the process, with its `ports` and its `ready_seconds`."""
    ports = {"http": free_port(), "grpc": free_port()}
    words = ["serve", "--http-port", ports["http"], "--grpc-port", ports["grpc"]]
    with Watched(SPANVET, *words, cwd=folder, **options) as server:
        server.ports, server.ready_seconds = ports, server.wait_for(ports["http"], "/healthz")
        yield server


def send(server, transport, bodies):
    @contextlib.contextmanager
    def connect():
        with grpc.insecure_channel(f"127.0.0.1:{server.ports['grpc']}", [("grpc.enable_http_proxy", 0)]) as channel:
            yield channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")

    if transport == "gRPC":
        send_all(bodies, 2, connect)
    elif transport == "HTTP JSON":
        post_all(server.ports["http"], bodies, {"Content-Type": "application/json"})
    else:
        post_all(server.ports["http"], bodies)


def ingest(folder, transport, bodies, spans):
    """Spans a second, from the first request until a query counts them all, and the receiver's peak memory."""

    def stored():
        return spanvet.connect(folder / ".spanvet", views=["spans"]).sql("SELECT count(*) FROM spans").fetchall()[0][0]

    (folder / "spanvet.yaml").unlink(missing_ok=True)  # with checks, a worker would start at once
    with serving(folder) as server:
        before = stored()
        os.sync()  # what was written earlier must not slow the fsyncs
        time.sleep(1)
        began = time.perf_counter()
        send(server, transport, bodies)
        expect(stored() - before, spans, "new spans")
        return spans / (time.perf_counter() - began), server.peak_mb


def seconds_until_scored(server, store, bodies):
    """From the first request until the worker has scored the last session."""

    def is_scored():
        reached = [state.get("reached", 0) for state in store.read_state("continuous").values()]
        return store.journal.is_empty() and min(reached, default=0) >= store.spans.refresh().last_batch()

    os.sync()
    began = time.perf_counter()
    post_all(server.ports["http"], bodies)
    wait_until(is_scored, "scoring")
    return time.perf_counter() - began


class Bench:
    """What the parts of one run share. `sessions` is the usual amount of traffic."""

    def __init__(self, scratch, sessions):
        self.scratch, self.sessions, self._built = scratch, sessions, {}

    def traffic(self, share=1, seed=11, *flags):
        return workload(max(round(self.sessions * share), 10), seed, *flags)

    @cached_property
    def copies(self):
        return Copies(self.traffic()[0])

    @cached_property
    def arrivals(self):
        """For each transport, requests that no store holds; and how many spans that is."""
        later = [list(self.copies.requests(1000 + n, START_NS + (30 + n) * DAY_NS, DAY_NS)) for n in range(2)]
        spans = self.traffic()[1]["spans"]
        binary = later[0] + later[1], 2 * spans
        return {"HTTP protobuf": binary, "gRPC": binary, "HTTP JSON": ([as_json(body) for body in later[0]], spans)}

    def folder(self, copy_of=None):
        """A new one with the ten checks, and with no store or a copy of the one of some size."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "spanvet.yaml").write_text(TEN_CHECKS)
        if copy_of:
            shutil.copytree(self.built(copy_of).folder / ".spanvet", folder / ".spanvet")
        return folder

    def built(self, size):
        """One of SIZES, or "huge". That grows out of the large one, and is ten times its size."""
        if size not in self._built:
            self._built[size] = self._build(size)
        return self._built[size]

    def _build(self, size):
        files, each = self.traffic(0 if size == "tiny" else 1)
        before, after = {"large": (0, 10), "huge": (10, 100)}.get(size, (0, 1))
        bodies = (Copies(files) if size == "tiny" else self.copies).month(after - before, first=before)
        folder, port = self.folder("large" if before else None), free_port()
        with Watched(sys.executable, "-c", _RECEIVER_ALONE, port, cwd=folder, stdin=subprocess.PIPE) as receiver:
            receiver.wait_for(port, "/healthz")
            post_all(port, bodies)
            receiver.process.communicate()
            received = Ran(time.perf_counter() - receiver.began, receiver.peak_mb)
        truth, added = times(each, after), times(each, after - before)
        rebuilt, scored = count_rows(folder, truth), score(folder, truth, added["sessions"])
        return Built(folder, truth, added["spans"], {"ingest": received, "rebuild": rebuilt, "scoring": scored})
