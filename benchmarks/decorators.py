"""What a decorated call costs with spanvet, OpenInference and Langfuse.

Each library runs in a process of its own, traces the same made-up calls with their arguments and results, and exports
to a receiver on loopback, which counts the spans. The libraries take turns, round by round. Costs are CPU time above
that of the bare function: in the calling thread, and in the whole process, which adds what is left to a background
thread. Spanvet masks secrets as it does by default; the peers don't.
"""

import asyncio
import contextlib
import dataclasses
import gzip
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import SpanProcessor

PEERS = "langfuse==5.4.0", "openinference-instrumentation==0.1.86", "opentelemetry-exporter-otlp-proto-http"
ROUNDS = 7


def with_spanvet(url):
    """The decorators for each kind of call, how to enter a session, and how to flush."""
    import spanvet

    spanvet.init(endpoint=url)
    return {"tool": spanvet.tool, "agent": spanvet.agent, "model": spanvet.model}, spanvet.session, spanvet.flush


def with_openinference(url):
    from openinference.instrumentation import TracerProvider, using_session
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
    tracer = provider.get_tracer("benchmark")
    return {"tool": tracer.tool, "agent": tracer.agent, "model": tracer.llm}, using_session, provider.force_flush


def with_langfuse(url):
    from langfuse import Langfuse, observe, propagate_attributes

    client = Langfuse(public_key="made-up", secret_key="made-up", base_url=url)
    kinds = {"tool": "tool", "agent": "agent", "model": "generation"}
    decorators = {kind: observe(as_type=name) for kind, name in kinds.items()}
    return decorators, lambda id: propagate_attributes(session_id=id), client.flush


LIBRARIES = {"spanvet": with_spanvet, "OpenInference": with_openinference, "Langfuse": with_langfuse}

SENTENCE = "The desk lamp left our warehouse on Monday, and shipping takes three to five days. "
ROWS = [{"id": f"A-{n:05}", "name": f"Desk lamp {n}", "price": n / 4, "tags": ["home", "sale"]} for n in range(200)]
CHAT = [{"role": ("user", "assistant")[n % 2], "content": f"{n}. {SENTENCE * 5}"} for n in range(41)]
PAGE = SENTENCE * 600


@dataclasses.dataclass
class Order:
    order_id: str
    status: str
    total: float
    items: list


def get_order(order_id: str, include_items: bool = False):
    """Look up an order."""
    return {"order_id": order_id, "status": "shipped", "total": 59.9, "items": [{"name": "Desk lamp", "count": 2}]}


async def get_order_async(order_id: str, include_items: bool = False):
    """Look up an order."""
    return get_order(order_id, include_items)


def get_order_object(order_id: str, include_items: bool = False):
    """Look up an order."""
    return Order(**get_order(order_id, include_items))


def rank(rows: list):
    """Choose the best products."""
    return rows[:20]


def summarise(page: str):
    """Shorten a page."""
    return page[:500]


def answer(messages: list):
    return SENTENCE


def stream(message: str):
    yield from SENTENCE.split(" ")


def order_by_order(function, calls):
    for number in range(calls):
        function(f"A-{number:05}", include_items=True)


def awaiting(function, calls):
    async def all_calls():
        for number in range(calls):
            await function(f"A-{number:05}", include_items=True)

    asyncio.run(all_calls())


def reading(function, calls):
    for _ in range(calls):
        list(function("Where is my order?"))


def passing(argument):
    def call_all(function, calls):
        for _ in range(calls):
            function(argument)

    return call_all


# A round fits the peers' default queue, so that none of them saves time by dropping spans.
CASES = {
    "small tool": ("tool", get_order, order_by_order, 1000),
    "small tool in a session": ("tool", get_order, order_by_order, 1000),
    "async tool": ("tool", get_order_async, awaiting, 1000),
    "tool that returns a dataclass": ("tool", get_order_object, order_by_order, 1000),
    "tool given 200 records": ("tool", rank, passing(ROWS), 100),
    "tool given 50 kB of text": ("tool", summarise, passing(PAGE), 100),
    "agent given 41 messages": ("agent", answer, passing(CHAT), 100),
    "model that yields 16 pieces": ("model", stream, reading, 500),  # OpenInference follows no other kind's generator
    "small tool beside another span processor": ("tool", get_order, order_by_order, 1000),  # last, as it stays there
}


def measure(library, url):
    """For each case named on standard input, prints microseconds per call: in this thread, and in the process."""
    decorators, session, flush = LIBRARIES[library](url)
    neighbours = [SpanProcessor()]
    for case in map(str.strip, sys.stdin):
        if "beside" in case and neighbours:
            trace.get_tracer_provider().add_span_processor(neighbours.pop())
        kind, function, call_all, calls = CASES[case]
        traced = decorators[kind](function)
        began = time.thread_time()
        call_all(function, calls)
        bare = time.thread_time() - began
        with session("chat-17") if "session" in case else contextlib.nullcontext():
            thread_began, process_began = time.thread_time(), time.process_time()
            call_all(traced, calls)
            caller = time.thread_time() - thread_began
        flush()
        print(*((cost - bare) / calls * 1e6 for cost in (caller, time.process_time() - process_began)), flush=True)


@contextlib.contextmanager
def receiver(received):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            resources = ExportTraceServiceRequest.FromString(body).resource_spans
            received[self.path.split("/")[1]] += sum(len(scope.spans) for r in resources for scope in r.scope_spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def costs():
    """Yields each case, with each library's median microseconds: to the caller, and to the process."""
    from benchmarks import harness  # not at the top: the peers' environment runs this file too

    peers, received = harness.peer(*PEERS) / "python", Counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": harness.OFFLINE}
    with receiver(received) as url, contextlib.ExitStack() as stack:
        workers = {}
        for library in LIBRARIES:
            command = [sys.executable if library == "spanvet" else peers, "-P", __file__, library, f"{url}/{library}"]
            workers[library] = stack.enter_context(subprocess.Popen(command, **pipes))

        def one_round(library, case):
            print(case, file=workers[library].stdin, flush=True)
            found = [float(cost) for cost in workers[library].stdout.readline().split()]
            harness.expect(received.pop(library, 0), CASES[case][-1], f"spans from {library}")
            return found

        for case in CASES:
            _warm_up, *rounds = [
                {library: one_round(library, case) for library in LIBRARIES} for _ in range(ROUNDS + 1)
            ]
            yield (
                case,
                {name: tuple(statistics.median(r[name][i] for r in rounds) for i in (0, 1)) for name in LIBRARIES},
            )


if __name__ == "__main__":
    measure(*sys.argv[1:])
