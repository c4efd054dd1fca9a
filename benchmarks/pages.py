"""How long the web pages take to answer: at rest, and while spans arrive."""

import contextlib
import http.client
import itertools
import re
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

from benchmarks.harness import expect, post_all, workload
from benchmarks.stores import command, serving
from benchmarks.suite import run_cases
from benchmarks.traffic import DAY_NS, SESSION_KEY, START_NS, Copies, with_attribute, write_all

ROUNDS = 3
_WORDS = ["refund", "order", "price", "zebra", "sorry", "cancel"]
_CHECK = "- {name: tried, type: grounded}"


def _ask(port, path, wanted, form=None):
    """The milliseconds until the whole answer has come, and its text, which must hold `wanted`."""
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as client:
        began = time.perf_counter()
        client.request("POST" if form else "GET", path, form and urlencode(form), headers)
        text = (answer := client.getresponse()).read().decode()
        milliseconds = (time.perf_counter() - began) * 1000
    expect((answer.status < 400, wanted in text), (True, True), f"{path} is answered, with {wanted!r}")
    return milliseconds, text


def _visit(port, number, session, runs):
    """Each page once. The addresses differ from one number to the next, so that no answer is a kept one."""
    since, asked = f"since={3650 + number}d", {}
    for name, request in {
        "overview": (f"/?{since}", "lookup-first"),
        "sessions, sorted": (f"/sessions?{since}&sort=cost", "/session?id="),
        "sessions that fail a check": (f"/sessions?{since}&check=lookup-first&status=fail", 'id="total"'),
        "text search": (f"/sessions?q={_WORDS[number]}", 'id="total"'),
        "one session": (f"/session?id={session}", "The price is"),
        "its spans": (f"/session?id={session}&view=spans", "invoke_agent"),
        "a session of 1,300 spans": ("/session?id=long", "The price is"),
        "its 1,300 spans": ("/session?id=long&view=spans", "invoke_agent"),
        "drift": ("/drift", "lookup-first"),
        "a query": ("/sql", "get_order", {"q": f"SELECT name, count(*), {number} FROM tool_calls GROUP BY name"}),
        "runs": ("/runs", runs[0]),
        "a run of 100 cases": (f"/runs/run?id={runs[number % 2]}", "/runs/case"),
        "one case": (f"/runs/case?id={runs[0]}&case=A{number}", "has shipped"),
        "two runs compared": (f"/runs/compare?before={runs[0]}&after={runs[1]}", runs[1]),
        "queues": ("/label", "/label/queue"),
        "an item to label": (f"/label/queue?queue=some&item={number + 1}", "data-subject"),
        "playground": ("/playground", "<textarea"),
        "a check tried on the latest 50": ("/playground", "tried-head", {"yaml": _CHECK, "count": 50 - number}),
    }.items():
        asked[name] = _ask(port, *request)
    subject = re.search('data-subject="(.*?)"', asked["an item to label"][1])[1]
    label = {"position": number + 1, "subject": subject, "verdict": "pass"}
    asked["a label saved"] = _ask(port, "/label/answer?queue=some", "", label)
    return {name: milliseconds for name, (milliseconds, _) in asked.items()}


@contextlib.contextmanager
def _arriving(port, copies):
    """Two requests, or about 1,000 spans, a second."""
    stopped = threading.Event()
    bodies = (body for n in itertools.count(2000) for body in copies.requests(n, START_NS + 30 * DAY_NS, DAY_NS))
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(post_all, port, itertools.takewhile(lambda _: not stopped.wait(0.5), bodies))
        try:
            time.sleep(6)  # until the worker has joined in
            yield
        finally:
            stopped.set()
        sending.result()


def measure(folder, sessions, *, also_busy):
    """Yields names and figures: the median at rest and, if `also_busy`, the worst while spans arrive."""
    files, _ = workload(100)
    as_one = with_attribute((path.read_bytes() for path in files), SESSION_KEY, lambda _: "long")
    command(folder, "import", write_all(folder / "long", as_one))
    command(folder, "drift", statuses=(0, 1))
    command(folder, "label", "queue", "some", "--size", 2 * ROUNDS)
    runs = [run_cases(folder, 100).output["run_id"] for _ in range(2)]
    with serving(folder) as server:
        port = server.ports["http"]
        yield "Page: the first after a start", f"{_ask(port, '/sessions', '/session?id=')[0]:,.0f} ms"
        visits = [_visit(port, number, sessions[number], runs) for number in range(ROUNDS)]
        busy = []
        if also_busy:
            with _arriving(port, Copies(files)):
                busy = [_visit(port, number, sessions[number], runs) for number in range(ROUNDS, 2 * ROUNDS)]
    for name in visits[0]:
        worst = f" ({max(visit[name] for visit in busy):,.0f})" if busy else ""
        yield f"Page: {name}", f"{statistics.median(visit[name] for visit in visits):,.0f} ms{worst}"
    yield "Pages: peak memory, with the worker", f"{server.peak_mb:,.0f} MB"
    expect(len(command(folder, "label", "list").output), len(visits + busy), "labels")
