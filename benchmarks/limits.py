"""How soon a receiver that is capped at 1 GB refuses a request past each limit."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.harness import SPANVET, Watched, expect, free_port
from tests.ingest.oversized import PAST, cap_memory, peak_bytes

_REFUSALS = {400, 413, "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}


def _seconds(send):
    began = time.perf_counter()
    expect(send() in _REFUSALS, True, "A request was refused")
    return time.perf_counter() - began


def run(scratch):
    http, grpc = free_port(), free_port()
    with Watched(SPANVET, "serve", "--store", scratch / "store", "--http-port", http, "--grpc-port", grpc) as server:
        cap_memory(server.process.pid)
        server.wait_for(http, "/healthz")
        _seconds(partial(PAST["records"]().over_http, http))  # the libraries are loaded by then
        for name, make in PAST.items():
            sent = make()
            times = {"HTTP": _seconds(partial(sent.over_http, http))}
            times |= {"gRPC": _seconds(partial(sent.over_grpc, grpc))} if sent.suits_grpc else {}
            shown = ", ".join(f"{seconds:.2f} s over {way}" for way, seconds in times.items())
            yield f"Refusal under a 1 GB cap: {name}", shown, "1 s", f"{max(times.values()):.2f}"
        with ThreadPoolExecutor(8) as senders:
            slowest = max(senders.map(_seconds, [partial(PAST["inflated size"]().over_http, http)] * 8))
        yield "The slowest of 8 at once that inflate to 4 GiB", f"{slowest:.2f} s", "1 s", f"{slowest:.2f}"
        peak = peak_bytes(server.process.pid)
        yield "The receiver's peak memory meanwhile", f"{peak / 1e6:.0f} MB", "1,000 MB", f"{peak / 1e9:.2f}"
