"""The third table: traffic unlike that on which spanvet was tuned, from its arrival until it is scored."""

import json
import random
import time
from functools import partial

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.harness import TOOLS, cached, expect, generate, post_all
from benchmarks.stores import Ran, command, count_rows, score, serving
from benchmarks.suite import own_arguments, run_cases, same_checks
from benchmarks.traffic import SESSION_KEY, as_single_spans, spans_of, with_attribute, write_all

HEAD = ("Input", "Spans", "MB", "Seconds", "Spans a second", "MB a second", "Peak memory, MB")
_DATA = TOOLS.parent / "data"
_STACKS = ("langgraph-openinference", "openllmetry", "langfuse", "pydantic-ai", "strands")
_GROWING_HISTORY = """
import json, pathlib, random, sys
from otlp_build import RequestWriter
from workload import Shop

shop = Shop(rng := random.Random(5))
writer = RequestWriter(pathlib.Path(sys.argv[1]), rng, service="shop", content=True)
for number in range(2):
    turns = []
    while len(turns) < int(sys.argv[2]):
        turns += shop.session(skips_lookup=False, invents_price=False, tool_fails=False)
    writer.add_session(f"s-{number}", shop.words(300), turns, start_ns=(1_796_083_200 + number) * 10**9, model="gpt-4o")
writer.close()
print(json.dumps(writer.totals))
"""


def _row(name, spans, size, *steps):
    seconds, peak_mb = sum(step.seconds for step in steps), max(step.peak_mb for step in steps)
    speeds = (f"{amount / seconds:,.0f}" for amount in (spans, size / 1e6))
    return name, f"{spans:,}", f"{size / 1e6:,.0f}", f"{seconds:.1f}", *speeds, f"{peak_mb:,.0f}"


def _from_files(bench, name, files, truth):
    folder = bench.folder()
    steps = command(folder, "import", files[0].parent), score(folder, truth, truth["sessions"])
    count_rows(folder, truth)
    return _row(name, truth["spans"], sum(path.stat().st_size for path in files), *steps)


def seeds(bench):
    yield _from_files(bench, "The usual traffic, for comparison", *bench.traffic(0.5))
    yield _from_files(bench, "Another seed", *bench.traffic(0.5, 2718))
    files, truth = bench.traffic(0.5, 31, "--lean")
    del truth["sessions_with"]  # without text, an invented price cannot be found
    yield _from_files(bench, "Another seed, without messages or results", files, truth)


def _repeat(recording, sessions, folder):
    """A real library's session, again and again with other ids and times."""
    body, known = (recording / "001.pb").read_bytes(), json.loads((recording / "expected.json").read_text())
    spans, rng = spans_of(ExportTraceServiceRequest.FromString(body)), random.Random(0)

    def copy(number):
        changed = body.replace(known["session_id"].encode(), b"%06d" % number)
        for trace_id in sorted({span.trace_id for span in spans}):
            changed = changed.replace(trace_id, rng.randbytes(16))
        for span in spans_of(request := ExportTraceServiceRequest.FromString(changed)):
            span.start_time_unix_nano -= number * 60 * 10**9
            span.end_time_unix_nano -= number * 60 * 10**9
        return request.SerializeToString()

    write_all(folder / "otlp", (b"".join(map(copy, range(n, min(n + 40, sessions)))) for n in range(0, sessions, 40)))
    each = {"spans": len(spans), "sessions": 1, "traces": len(known["turns"]), "model_calls": known["model_calls"]}
    each["tool_calls"] = sum(len(turn["tool_calls"]) for turn in known["turns"])
    return {view: count * sessions for view, count in each.items()}


def dialects(bench):
    for stack in _STACKS:
        make = partial(_repeat, _DATA / "recordings" / stack / "A", sessions := bench.sessions // 4)
        yield _from_files(bench, f"Recorded from {stack}", *cached(f"{stack}-{sessions}", make))


def tau_bench(bench):
    files, truth = cached("tau-bench", partial(generate, "tau_to_otlp.py", _DATA / "tau-bench/gpt-4o-airline.json"))
    yield _from_files(bench, "tau-bench's airline runs", files, truth)
    (folder := bench.folder()).joinpath("spanvet.yaml").unlink()
    imported = command(folder, "import", files[0].parent)
    scored = command(folder, "eval", "--cases", files[0].parents[1] / "cases.jsonl")
    (counts,) = (check["counts"] for check in scored.output["checks"])
    expect(counts["pass"] + counts["fail"], truth["sessions"], "verdicts")
    yield _row("The same, against each task's expected writes", truth["spans"], truth["bytes"], imported, scored)


def one_span_requests(bench):
    (files, truth), folder = bench.traffic(0.05, 13), bench.folder()
    bodies = [single for path in files for single in as_single_spans(path.read_bytes())]
    (config := folder / "spanvet.yaml").rename(folder / "later")  # the scoring is left to `eval`
    with serving(folder) as server:
        began = time.perf_counter()
        post_all(server.ports["http"], bodies, senders=8)
        sent = Ran(time.perf_counter() - began, server.peak_mb)
    (folder / "later").rename(config)
    scored, amounts = score(folder, truth, truth["sessions"]), (truth["spans"], sum(map(len, bodies)))
    count_rows(folder, truth)
    yield _row("One-span requests from 8 senders, until answered", *amounts, sent)
    yield _row("The same, until scored", *amounts, sent, scored)


def long_sessions(bench):
    files, truth = bench.traffic(0.5)

    def join(folder):
        bodies = (path.read_bytes() for path in files)
        write_all(folder / "otlp", with_attribute(bodies, SESSION_KEY, lambda rank: f"s-{rank % 5}"))
        return {view: count for view, count in truth.items() if view != "sessions_with"} | {"sessions": 5}

    yield _from_files(bench, "The usual traffic as five sessions", *cached(f"joined-{truth['sessions']}", join))
    turns = max(bench.sessions // 50, 20)
    made = cached(f"growing-{turns}", lambda folder: generate("-c", _GROWING_HISTORY, folder / "otlp", turns))
    yield _from_files(bench, f"Two sessions of {turns} turns, whose calls repeat the whole history", *made)


def many_cases(bench):
    count = bench.sessions // 8
    for name, expected in {"the same checks": same_checks, "tool arguments of their own": own_arguments}.items():
        ran = run_cases(bench.folder(), count, expected)
        yield f"`run` of {count:,} cases with {name}", "", "", f"{ran.seconds:.1f}", "", "", f"{ran.peak_mb:,.0f}"


PARTS = [seeds, dialects, tau_bench, one_span_requests, long_sessions, many_cases]
