"""The first table: spanvet beside its peers and its targets."""

import json
import time
from collections import defaultdict

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import decorators, peers
from benchmarks.harness import SPANVET, TEN_CHECKS, cached, expect, median_of, timed, workload
from benchmarks.stores import TRANSPORTS, command, count_rows, ingest, score, seconds_until_scored, serving, times
from benchmarks.traffic import (
    DAY_NS,
    SESSION_KEY,
    START_NS,
    Copies,
    as_json,
    spans_of,
    text_of,
    with_attribute,
    write_all,
)
from spanvet.store import Store

HEAD = ("Measure", "spanvet", "Beside", "Ratio", "Target", "Met")


def _ahead(measure, ours, theirs, ratio, least):
    return measure, ours, theirs, f"{ratio:,.2f}×", f"at least {least}×", "yes" if ratio >= least else "**no**"


def _within(measure, ours, theirs, ratio, most):
    return measure, ours, theirs, f"{ratio:.2f}×", f"at most {most}×", "yes" if 0 < ratio <= most else "**no**"


def _under(measure, seconds, most):
    return measure, f"{seconds:.2f} s", "", "", f"at most {most} s", "yes" if seconds <= most else "**no**"


def _speed(spans_a_second, peak_mb):
    return f"{spans_a_second:,.0f} spans/s, {peak_mb:,.0f} MB"


def _beside_mlflow(bench, measure, ours, least):
    mlflow = peers.mlflow(bench)
    theirs = f"MLflow's ingest: {_speed(mlflow.spans_a_second, mlflow.peak_mb)}"
    return _ahead(measure, _speed(*ours), theirs, ours[0] / mlflow.spans_a_second, least)


def durable_ingest(bench):
    measure, transport = "Durable ingest, until queryable", TRANSPORTS[0]
    bodies, spans = bench.arrivals[transport]
    ours = median_of(3, lambda _: ingest(bench.folder(), transport, bodies, spans))
    yield _beside_mlflow(bench, measure, ours, 100)
    theirs = max(peers.collector(bench.folder(), bodies, spans, senders) for senders in (2, 4))
    yield _ahead(measure, _speed(*ours), f"The Collector, without fsync: {_speed(*theirs)}", ours[0] / theirs[0], 2)


def kept_up(bench):
    folder, truth = bench.folder(), times(bench.traffic()[1], 10)
    (folder / "spanvet.yaml").write_text(f"{TEN_CHECKS}idle: 1s\n")
    bodies = bench.copies.month(10)
    with serving(folder) as server:
        ours = truth["spans"] / seconds_until_scored(server, Store(folder / ".spanvet"), bodies), server.peak_mb
    score(folder, truth, new_sessions=0)
    count_rows(folder, truth)
    measure = f"Ingest of {truth['spans']:,} spans, until sessions are rebuilt and ten checks scored"
    yield _beside_mlflow(bench, measure, ours, 30)


def _write_cases(folder, files):
    """One file of OTLP JSON, and each session's right calls for both tools: those that it made, with a lookup first."""
    # Without a case's id on its spans, agentevals holds each session's text against that of every case.
    bodies = list(with_attribute((path.read_bytes() for path in files), "agentevals.eval.case.id", str))
    (folder / "otlp/spans.jsonl").write_bytes(b"\n".join(map(as_json, bodies)))
    calls, turns = defaultdict(list), defaultdict(list)
    for span in (span for body in bodies for span in spans_of(ExportTraceServiceRequest.FromString(body))):
        if name := text_of(span, "gen_ai.tool.name"):
            calls[span.trace_id].append({"name": name, "args": json.loads(text_of(span, "gen_ai.tool.call.arguments"))})
        elif session := text_of(span, SESSION_KEY):
            turns[session].append(calls[span.trace_id])
    ours, theirs, said = [], [], {"role": "user", "parts": [{"text": "Any"}]}
    for rank, (session, made) in enumerate(turns.items()):
        made[0][0]["name"] = "get_order"
        expected = [{"tool": call["name"], "args": call["args"]} for turn in made for call in turn]
        check = {"name": "calls", "type": "trajectory", "match": "exact", "args_match": "exact", "expected": expected}
        ours.append(json.dumps({"id": str(rank), "session_id": session, "checks": [check]}))
        conversation = [{"user_content": said, "intermediate_data": {"tool_uses": turn}} for turn in made]
        theirs.append({"eval_id": str(rank), "conversation": conversation})
    (folder / "cases.jsonl").write_text("\n".join(ours))
    (folder / "eval_set.json").write_text(json.dumps({"eval_set_id": "shop", "eval_cases": theirs}))


def files_to_scores(bench):
    files, truth = bench.traffic()
    (spans,), _ = cached(f"cases-{bench.sessions}", lambda folder: _write_cases(folder, files))
    failures = truth["sessions_with"]["skips_lookup"]
    right = [truth["sessions"] - failures, failures]
    theirs = peers.agentevals(spans, spans.parents[1] / "eval_set.json", *right)
    for measure, checks, words in (
        ("each with its own expected calls", "", ["--cases", spans.parents[1] / "cases.jsonl"]),
        ("with one rule that finds the same", "{name: calls, type: tool_at, tool: get_order, position: 1}", []),
    ):
        ((folder := bench.folder()) / "spanvet.yaml").write_text(f"checks: [{checks}]")
        imported, scored = command(folder, "import", spans), command(folder, "eval", *words)
        (counts,) = (check["counts"] for check in scored.output["checks"])
        expect([counts["pass"], counts["fail"]], right, "verdicts")
        ours = imported.seconds + scored.seconds
        measure = f"OTLP JSON to scores, {truth['sessions']:,} sessions, {measure}"
        yield _ahead(measure, f"{ours:.1f} s", f"agentevals: {theirs:.1f} s", theirs / ours, 10)


def disk(bench):
    folder, truth = bench.folder("usual"), bench.built("usual").truth
    command(folder, "upkeep")
    for table in Store(folder / ".spanvet").tables():
        table.purge()
    ours = sum(path.stat().st_size for path in folder.glob(".spanvet/**/*") if path.is_file()) / truth["spans"]
    count_rows(folder, truth)
    score(folder, truth, new_sessions=0)
    theirs = peers.phoenix(bench).bytes_a_span
    yield _ahead("Bytes on disk for a span, all tables", f"{ours:,.0f}", f"Phoenix: {theirs:,.0f}", theirs / ours, 20)


def decorated_call(_bench):
    for case, costs in decorators.costs():
        shown = {name: f"{caller:,.0f} µs ({process:,.0f})" for name, (caller, process) in costs.items()}
        ours, own_cost = shown.pop("spanvet"), costs.pop("spanvet")[0]
        theirs = "; ".join(f"{name}: {cost}" for name, cost in shown.items())
        measure = f"A decorated call's cost to its caller (to the process): {case}"
        yield _ahead(measure, ours, theirs, min(costs.values())[0] / own_cost, 4)


def start(bench):
    (folder := bench.folder()).joinpath("spanvet.yaml").unlink()

    def once(_):
        with serving(folder) as server:
            return (server.ready_seconds,)

    with serving(folder) as server:
        time.sleep(peers.IDLE_SECONDS)
        idle_mb = server.memory_mb()
    (seconds,), others = median_of(3, once), {"MLflow": peers.mlflow(bench), "Phoenix": peers.phoenix(bench)}
    theirs = "; ".join(f"{name}: {other.ready_seconds:.1f} s" for name, other in others.items())
    soonest = min(other.ready_seconds for other in others.values())
    yield _ahead("Start until ready", f"{seconds:.2f} s", theirs, soonest / seconds, 10)
    theirs = "; ".join(f"{name}: {other.idle_mb:,.0f} MB" for name, other in others.items())
    least = min(other.idle_mb for other in others.values())
    yield _within("Idle memory", f"{idle_mb:,.0f} MB", theirs, idle_mb / least, 0.5)


def small_commands(bench):
    tiny = bench.built("tiny")
    yield _under("`spanvet --help`", median_of(5, lambda _: timed(SPANVET, "--help"))[0], 0.2)
    (seconds,) = median_of(5, lambda _: (count_rows(tiny.folder, tiny.truth).seconds,))
    yield _under(f"`spanvet sql` on five views of {tiny.truth['spans']:,} spans", seconds, 1)


def scale(bench):
    tiny, large, huge = map(bench.built, ("tiny", "large", "huge"))
    files, truth = workload(100)
    copies = Copies(files)

    def with_100_more(number, folder, known):
        arrived = copies.requests(2000 + number, START_NS + (30 + number) * DAY_NS, DAY_NS)
        command(folder, "import", write_all(folder / "new", arrived))
        return (score(folder, {"sessions": known + truth["sessions"]}, truth["sessions"]).seconds,)

    (ours,) = median_of(3, lambda n: with_100_more(n, huge.folder, huge.truth["sessions"] + n * truth["sessions"]))
    (empty,) = median_of(3, lambda n: with_100_more(n, bench.folder(), 0))
    measure = f"Scoring 100 new sessions in a store of {huge.truth['spans']:,} spans"
    yield _within(measure, f"{ours:.2f} s", f"In an empty store: {empty:.2f} s", ours / empty, 2)

    def micros(built, step):
        """Start-up, which is all that the tiny store took, would flatter the larger size."""
        return (built.steps[step].seconds - tiny.steps[step].seconds) / built.spans_added * 1e6

    for what, unit, whole, figure in (
        ("Time for a span", "µs", sum, micros),
        ("Peak memory", "MB", max, lambda built, step: built.steps[step].peak_mb),
    ):
        ours, theirs = ({step: figure(built, step) for step in built.steps} for built in (huge, large))
        shown = [
            f"{whole(of.values()):,.0f} {unit} ({', '.join(f'{step} {value:,.0f}' for step, value in of.items())})"
            for of in (ours, theirs)
        ]
        measure, beside = f"{what}, at {huge.truth['spans']:,} spans", f"At {large.truth['spans']:,}: {shown[1]}"
        yield _within(measure, shown[0], beside, whole(ours.values()) / whole(theirs.values()), 1.3)


PARTS = [durable_ingest, kept_up, files_to_scores, disk, decorated_call, start, small_commands, scale]
