"""Queries after 10,000 requests of one span and upkeep, beside the same spans imported at once."""

import itertools
import os
import statistics
import time

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import spanvet
from benchmarks.harness import SPANVET, TEN_CHECKS, Watched, expect, free_port, post_all, timed, workload
from benchmarks.traffic import spans_of
from spanvet.store import Store

REQUESTS = 10_000
# A reader empties the journal after so many, so the files are as small as if the requests had come seconds apart.
REQUESTS_PER_FILE = 10
QUERIES = {
    "spans by name": "SELECT name, count(*), max(duration_ms) FROM spans GROUP BY 1 ORDER BY 1",
    "text in spans": "SELECT count(*) FROM spans WHERE attributes::VARCHAR LIKE '%timeout%'",
    "sessions": "SELECT count(*), sum(turns), sum(input_tokens) FROM sessions",
    "tool calls": "SELECT name, count(*), count(*) FILTER (failed) FROM tool_calls GROUP BY 1 ORDER BY 1",
    "scores": "SELECT check_name, status, count(*) FROM scores GROUP BY ALL ORDER BY ALL",
}


def one_by_one(files):
    for path in files:
        whole = ExportTraceServiceRequest.FromString(path.read_bytes())
        (resource,) = whole.resource_spans
        for span in spans_of(whole):
            scoped = {"scope": resource.scope_spans[0].scope, "spans": [span]}
            yield ExportTraceServiceRequest(
                resource_spans=[{"resource": resource.resource, "scope_spans": [scoped]}]
            ).SerializeToString()


def send(store, config, bodies):
    port = free_port()
    command = [SPANVET, "serve", "--store", store, "--config", config, "--http-port", port, "--grpc-port", 0]
    with Watched(*command) as server:
        server.wait_for(port, "/healthz")
        opened = Store(store)
        for first in range(0, len(bodies), REQUESTS_PER_FILE):
            post_all(port, bodies[first : first + REQUESTS_PER_FILE], senders=1)
            opened.drain()
        server.process.terminate()
        server.process.wait()


def seconds_of(query, stores):
    """For each store, from opening it to the answer, in a process that has loaded the libraries."""
    seconds, answers = {store: [] for store in stores}, []
    for store in list(stores) * 15:
        began = time.perf_counter()
        views = [view for view in ("spans", "sessions", "tool_calls", "scores") if f"FROM {view}" in query]
        answers.append(spanvet.connect(store, views=views).sql(query).fetchall())
        seconds[store].append(time.perf_counter() - began)
    expect(answers[0], answers[1], "the answer")
    return [statistics.median(seconds[store]) for store in stores]


def run(scratch, requests=REQUESTS):
    bodies = list(itertools.islice(one_by_one(workload(1000)[0]), requests))
    (config := scratch / "spanvet.yaml").write_text(f"{TEN_CHECKS}idle: 10s\n")
    (whole := scratch / "all.pb").write_bytes(b"".join(bodies))
    stores = trickled, imported = scratch / "trickled", scratch / "imported"
    send(trickled, config, bodies)
    timed(SPANVET, "import", whole, "--store", imported)
    for store in stores:
        timed(SPANVET, "eval", "--store", store, "--config", config)
        expect(spanvet.connect(store).sql("SELECT count(*) FROM spans").fetchall(), [(requests,)], "spans")
    for when in ("right away", "past the grace period"):
        timed(SPANVET, "upkeep", "--store", trickled, "--config", config)
        for name, query in QUERIES.items():
            ours, beside = seconds_of(query, stores)
            yield (
                f"Query of {name}, after {requests:,} one-span requests and upkeep, {when}",
                f"{ours * 1000:.0f} ms",
                f"imported at once: {beside * 1000:.0f} ms",
                f"{ours / beside:.2f}× the time",
            )
        # Old commits stay for the grace period, which dating them back stands in for.
        for path in trickled.glob("tables/*/_delta_log/*"):
            os.utime(path, (time.time() - 2 * 3600,) * 2)
