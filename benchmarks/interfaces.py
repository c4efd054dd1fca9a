"""The second table: each interface on stores of three sizes."""

import contextlib
import threading
import time
from functools import partial, wraps
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import spanvet
from benchmarks import pages
from benchmarks.harness import SPANVET, TEN_CHECKS, expect, median_of, timed, workload
from benchmarks.stores import SIZES, TRANSPORTS, Ran, command, ingest, score
from benchmarks.suite import run_cases
from benchmarks.traffic import DAY_NS, START_NS, Copies, write_all

HEAD = ("Interface", "Tiny store", "Usual store", "Large store")


def _on_each_store(measure):
    """`measure(bench, size, folder)` gets a copy of a store, and yields names and figures. Each store is a column."""

    @wraps(measure)
    def part(bench):
        columns = {size: {} for size in SIZES}
        try:
            for size, column in columns.items():
                column.update(measure(bench, size, bench.folder(size)))
        finally:  # a failure loses nothing that came before it
            for name in columns[SIZES[0]]:
                yield name, *(str(column.get(name, "")) for column in columns.values())

    return part


def _some_sessions(folder, count):
    query = f"SELECT session_id FROM sessions ORDER BY hash(session_id) LIMIT {count}"
    return [session for (session,) in spanvet.connect(folder / ".spanvet", views=["sessions"]).sql(query).fetchall()]


@contextlib.contextmanager
def _sink():
    """The address of a backend that takes anything."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def ways_in(bench):
    built = [bench.built(size) for size in SIZES]
    yield "Spans stored", *(f"{one.truth['spans']:,}" for one in built)
    for transport in TRANSPORTS:
        speeds = (ingest(bench.folder(size), transport, *bench.arrivals[transport])[0] for size in SIZES)
        yield f"More spans over {transport}", *(f"{speed:,.0f} spans/s" for speed in speeds)
    bodies, spans = bench.arrivals[TRANSPORTS[0]]
    files = write_all(bench.folder() / "files", bodies)
    imports = [command(bench.folder(size), "import", files) for size in SIZES]
    expect([ran.output["spans"] for ran in imports], [spans] * len(SIZES), "spans imported")
    yield "More spans by `import`", *(f"{spans / ran.seconds:,.0f} spans/s" for ran in imports)
    yield "`sql`, which first rebuilds all sessions", *(str(one.steps["rebuild"]) for one in built)
    yield "`eval` of all sessions", *(str(one.steps["scoring"]) for one in built)


@_on_each_store
def commands(bench, size, folder):
    truth, sessions = bench.built(size).truth, _some_sessions(folder, 10)
    count, one, check = truth["sessions"], sessions[0], ["--check", "no-invented-facts"]
    (folder / "sheet.csv").write_text("session_id,verdict\n" + "".join(f"{session},pass\n" for session in sessions))

    def ran(words, is_right, **options):
        done = command(folder, *words, **options)
        expect(bool(is_right(done.output)), True, f"the output of `{words[0]}` is right")
        return done

    def plain(*words):
        return Ran(*timed(SPANVET, *words, cwd=folder))

    if size == SIZES[0]:  # a store's size is nothing to these
        yield "`schema`", plain("schema")
        yield "`init`", plain("init", bench.folder() / "suite")
        yield "`redact`", command(folder, "redact", "ann@example.com")
        yield "`demo`", command(bench.folder(), "demo")
    query = "SELECT name, count(*) AS calls FROM tool_calls GROUP BY name"
    yield "`sql`, calls by tool", ran(["sql", query], lambda rows: sum(r["calls"] for r in rows) == truth["tool_calls"])
    yield "`show`", ran(["show", one], lambda shown: shown["session_id"] == one)
    yield "`case`", ran(["case", one], lambda case: case["id"])
    yield "`doctor`", ran(["doctor"], lambda found: found["services"][0]["spans"] == truth["spans"])
    yield "`eval` with nothing new", score(folder, truth, new_sessions=0)
    yield "`suggest`", ran(["suggest"], lambda found: found["sessions"] == min(count, 20_000))
    yield "`drift`", ran(["drift"], lambda report: report["sessions"] == count, statuses=(0, 1))
    (folder / "alerts.yaml").write_text(f"{TEN_CHECKS}alerts: [{{type: command, run: ['true']}}]")
    yield "`alerts`", ran(["alerts", "--config", "alerts.yaml"], lambda done: done["verdict"], statuses=(0, 1))
    with _sink() as url:
        yield "`export-scores`, all", ran(["export-scores", "--url", url], lambda done: done["sent"] >= 9 * count)
    queue = ["label", "queue", "some", *check, "--size", 10]
    yield "`label queue`", ran(queue, lambda made: made["size"] == 10)
    yield "`label add`", ran(["label", "add", one, "pass", *check], lambda label: label["verdict"] == "pass")
    yield "`label import`", ran(["label", "import", "sheet.csv", *check, "--random"], bool)
    yield "`label list`", ran(["label", "list"], lambda labels: len(labels) == len(sessions))
    yield "`calibrate`", ran(["calibrate", check[1]], bool)
    first, second = run_cases(folder, 100), run_cases(folder, 100)
    yield "`run`, 100 cases", first
    runs = [done.output["run_id"] for done in (first, second)]
    yield "`compare`", ran(["compare", *runs], lambda compared: compared["overall"]["cases"] == 100)
    yield "`upkeep`", command(folder, "upkeep")
    yield "`backup`", ran(["backup", bench.folder() / "copy"], lambda copied: copied["files"])
    yield "`forget`, one session", ran(["forget", one], lambda forgotten: len(forgotten["sessions"]) == 1)


@_on_each_store
def python(bench, size, folder):
    count, sessions, (files, truth) = bench.built(size).truth["sessions"], _some_sessions(folder, 3), workload(100)
    copies, store = Copies(files), {"store": folder / ".spanvet"}
    scoring = store | {"config": folder / "spanvet.yaml"}
    arrived = [write_all(folder / str(n), copies.requests(2000 + n, START_NS + 30 * DAY_NS, DAY_NS)) for n in range(3)]

    def add_and_score(number):
        spanvet.import_files(arrived[number], **store)
        return spanvet.evaluate(**scoring).sessions_scored

    def seconds(call, wanted, number):
        began = time.perf_counter()
        expect(call(number), wanted, "the result")
        return (time.perf_counter() - began,)

    for name, (call, wanted) in {
        "`connect` and a query": (lambda _: len(spanvet.connect(**store).sql("FROM sessions").pl()), count),
        "`get_session`": (lambda n: spanvet.get_session(sessions[n], **store).session_id == sessions[n], True),
        "`evaluate` with nothing new": (lambda _: spanvet.evaluate(**scoring).sessions, count),
        "`import_files` and `evaluate`, 100 sessions": (add_and_score, truth["sessions"]),
        "`Labels.add`": (lambda n: spanvet.Labels(**scoring).add(sessions[n], "pass").verdict, "pass"),
    }.items():
        yield f"Python: {name}", f"{median_of(3, partial(seconds, call, wanted))[0] * 1000:,.0f} ms"


@_on_each_store
def web_pages(_bench, size, folder):
    yield from pages.measure(folder, _some_sessions(folder, 2 * pages.ROUNDS), also_busy=size == SIZES[-1])


PARTS = [ways_in, commands, python, web_pages]
