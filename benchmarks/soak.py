"""Steady traffic at half of top speed, with scoring, upkeep and queries: is anything lost, and what grows?

Each interval's line goes to standard error at once. `python -m benchmarks.soak --help` has the settings.
"""

import argparse
import contextlib
import itertools
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import polars as pl
import psutil

import spanvet
from benchmarks.harness import SPANVET, TEN_CHECKS, Watched, expect, free_port, median_of, post_all, workload
from benchmarks.traffic import Copies
from spanvet.store import Store, by_session

SESSIONS = 1000  # in each copy of the traffic
INTERVALS = 20
IDLE_SECONDS = 10
AGE_NS = 90 * 10**9  # of a session when it is sent, so that it has ended by then
LEAST_FREE_BYTES = 3 << 30
BY_NAME = "SELECT name, count(*), max(duration_ms) FROM spans GROUP BY 1"
# With `--since`, a query has as much to do at the end as at the start. The other has ever more.
QUERIES = {
    "new spans s": [BY_NAME, "--since", "150s"],
    "new scores s": ["SELECT check_name, status, count(*) FROM scores GROUP BY ALL", "--since", "150s"],
    "all spans s": [BY_NAME],
}
COLUMNS = [
    "minute",
    "spans/s",
    "receiver MB",
    "worker MB",
    "disk MB",
    "files",
    *QUERIES,
    "rebuild lag s",
    "scoring lag s",
]


@contextlib.contextmanager
def serving(store, *options):
    port = free_port()
    command = [SPANVET, "serve", "--store", store, "--http-port", port, "--grpc-port", 0, *options]
    with Watched(*command, stderr=None, cwd=store.parent) as server:
        server.wait_for(port, "/healthz")
        yield server, port


def top_speed(store, copies, spans):
    """Spans a second until they are in the table, with nothing else to do."""
    with serving(store) as (_, port):

        def speed(number):
            began, some = time.perf_counter(), range(10 * number, 10 * number + 10)
            post_all(port, (body for copy in some for body in copies.requests(copy, time.time_ns(), 10**9)))
            Store(store).drain()
            return len(some) * spans / (time.perf_counter() - began)

        found = median_of(3, speed)
    shutil.rmtree(store, ignore_errors=True)
    return found


class Soak:
    """Its threads note their faults and go on, so that one fault does not cost the whole run."""

    def __init__(self, store, server, spans_per_copy):
        self.store, self.server, self.spans_per_copy = Store(store), server, spans_per_copy
        self.began, self.is_over = time.monotonic(), threading.Event()
        self.copies_sent, self.copies_begun, self.faults, self.lines = 0, 0.0, [], []
        self.measured = defaultdict(list)  # in this interval, by column
        self.asking_since = {}

    def start(self, work, *arguments):
        def guarded():
            try:
                work(*arguments)
            except (Exception, SystemExit) as error:
                self.note_fault(f"{work.__name__}: {error!r}")

        (thread := threading.Thread(target=guarded, daemon=True)).start()
        return thread

    def note_fault(self, text):
        self.faults.append(text)
        print(f"Fault in {text}", file=sys.stderr, flush=True)

    def send(self, port, copies, requests_per_copy, rate):
        """Whole copies, whose true counts are known."""
        copy_seconds = self.spans_per_copy / rate

        def bodies():
            for copy in itertools.takewhile(lambda _: not self.is_over.is_set(), itertools.count()):
                for index, body in enumerate(copies.requests(copy, time.time_ns() - AGE_NS, int(copy_seconds * 1e9))):
                    self.copies_begun = copy + index / requests_per_copy
                    time.sleep(max(0, self.began + self.copies_begun * copy_seconds - time.monotonic()))
                    yield body
                self.copies_sent = copy + 1

        post_all(port, bodies())

    def ask(self, column, pause_seconds):
        """A query of scores rebuilds the sessions first, and gets the worker's low priority for that."""
        while not self.is_over.wait(pause_seconds):
            command = [
                "nice",
                "-n",
                10 * ("scores" in column),
                SPANVET,
                "sql",
                *QUERIES[column],
                "--store",
                self.store.path,
            ]
            self.asking_since[column] = began = time.monotonic()
            with Watched(*command, stderr=None, cwd=self.store.path.parent) as asking:
                while asking.process.poll() is None:
                    if self.is_over.wait(0.02):
                        return
            del self.asking_since[column]
            self.measured[column].append(time.monotonic() - began)
            if asking.process.returncode:
                self.note_fault(f"the query for {column!r}: status {asking.process.returncode}")

    def watch_memory(self):
        receiver = psutil.Process(self.server.process.pid)
        while not self.is_over.wait(1):
            with contextlib.suppress(psutil.Error):
                self.measured["receiver MB"].append(receiver.memory_info().rss / 1e6)
                self.measured["worker MB"].append(sum(one.memory_info().rss for one in receiver.children()) / 1e6)

    def lags(self):
        """How long ago the oldest span arrived that is in no session, and the newest session that has scores."""
        rebuilt, scores = self.store.items().refresh().progress("spans"), self.store.scores.refresh()
        waiting = [file.written for file in self.store.spans.refresh().files if file.high["batch"] > rebuilt]
        newest = sorted(scores.files, key=lambda file: file.high["start_ns"])[-3:]
        found = (
            by_session.scan(scores, newest).filter(level="session").select(pl.col("start_ns").max()).collect().item()
        )
        scoring = (time.time_ns() - AGE_NS - found) / 1e9 if found else time.monotonic() - self.began
        return {"rebuild lag s": time.time() - min(waiting, default=time.time()), "scoring lag s": scoring}

    def sample(self):
        """Memory and query times are the interval's medians. A query that is still running counts as far as it got."""
        measured, self.measured, now = self.measured, defaultdict(list), time.monotonic()
        line = {column: now - since for column, since in dict(self.asking_since).items()}
        line |= {name: statistics.median(values) for name, values in dict(measured).items() if values}
        line |= {"minute": (now - self.began) / 60, "sent": self.copies_begun * self.spans_per_copy}
        last = self.lines[-1] if self.lines else {"minute": 0, "sent": 0}
        line["spans/s"] = (line["sent"] - last["sent"]) / (line["minute"] - last["minute"]) / 60
        try:
            entries = self.store.folder.list()
            line |= {"disk MB": sum(entry.size for entry in entries) / 1e6, "files": len(entries), **self.lags()}
        except Exception as error:
            self.note_fault(f"sample: {error!r}")
        self.lines.append(line)
        print_line(shown(line.get(name, math.nan)) for name in COLUMNS)


def shown(number):
    return f"{number:,.{1 if number < 100 else 0}f}"


def print_line(cells):
    print(" ".join(cell.rjust(len(name) + 1) for cell, name in zip(cells, COLUMNS, strict=True)), file=sys.stderr)


def scored(store):
    """By status, the sessions that have a score of the first check. Unlike a query, it waits for no backlog."""
    scores = store.scores.refresh()
    rows = by_session.scan(scores, scores.files).filter(check_name="lookup-first")
    return rows.group_by("session_key").agg(fails=(pl.col("status") == "fail").any()).collect()["fails"]


def trends(lines):
    """The last quarter beside the second. The first is left for warming up."""
    quarter = max(1, len(lines) // 4)
    for name in COLUMNS[2:]:
        parts = [
            [line[name] for line in part if name in line] for part in (lines[-quarter:], lines[quarter:][:quarter])
        ]
        if all(parts):
            late, early = map(statistics.median, parts)
            ratio = f"{late / early:.2f}×" if early else ""
            yield (
                f"Soak, last quarter: {'query of ' * (name in QUERIES)}{name}",
                shown(late),
                f"second quarter: {shown(early)}",
                ratio,
            )


def run(scratch, minutes=20, rate=None, settle_seconds=120):
    files, truth = workload(SESSIONS)
    copies, store, config = Copies(files), scratch / "soak", scratch / "soak.yaml"
    rate = rate or top_speed(scratch / "top", copies, truth["spans"]) / 2
    config.write_text(f"{TEN_CHECKS}idle: {IDLE_SECONDS}s\n")
    with serving(store, "--config", config) as (server, port):
        print(f"Sending {rate:,.0f} spans a second for {minutes:g} minutes.", file=sys.stderr)
        print_line(COLUMNS)
        soak, interval = Soak(store, server, truth["spans"]), max(10, minutes * 60 / INTERVALS)
        sender = soak.start(soak.send, port, copies, len(files), rate)
        others = [
            soak.start(soak.watch_memory),
            *(soak.start(soak.ask, column, interval / (1 if "all" in column else 2)) for column in QUERIES),
        ]
        for number in range(1, round(minutes * 60 / interval) + 1):
            time.sleep(max(0, soak.began + number * interval - time.monotonic()))
            soak.sample()
            if shutil.disk_usage(scratch).free < LEAST_FREE_BYTES:
                soak.note_fault("the disk: it is nearly full")
                break
            if not sender.is_alive():
                break
        soak.is_over.set()
        for thread in (sender, *others):
            thread.join()
        seconds, sent = time.monotonic() - soak.began, soak.copies_sent * truth["spans"]
        speed = sent / seconds
        yield (
            f"Soak of {seconds / 60:.0f} minutes",
            f"{speed:,.0f} spans/s",
            f"asked: {rate:,.0f}",
            f"{speed / rate:.2f}×",
        )
        yield from trends(soak.lines)
        sessions, deadline = soak.copies_sent * truth["sessions"], time.monotonic() + settle_seconds
        while len(fails := scored(soak.store)) < sessions and time.monotonic() < deadline:
            time.sleep(10)
        server.process.terminate()  # which ends its worker too
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(30)
    counting = "SELECT count(*), count(DISTINCT hash(trace_id, span_id)) FROM spans"
    ((stored, distinct),) = spanvet.connect(store, views=["spans"]).sql(counting).fetchall()
    yield "Soak: spans", f"{sent - distinct:,} lost, {stored - distinct:,} doubled", f"sent: {sent:,}", ""
    yield f"Soak: sessions scored within {settle_seconds} s of its end", f"{len(fails):,}", f"sent: {sessions:,}", ""
    expect((stored, distinct, soak.faults), (sent, sent, []), "spans stored, distinct ones, and faults")
    if len(fails) == sessions:
        expect(fails.sum(), soak.copies_sent * truth["sessions_with"]["skips_lookup"], "skipped lookups")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=float, help="spans a second; by default half of the top speed, measured first")
    parser.add_argument("--settle-seconds", type=int, default=120, help="how long scoring gets to finish afterwards")
    with tempfile.TemporaryDirectory(prefix="spanvet-soak-") as folder:
        for row in run(Path(folder), **vars(parser.parse_args())):
            print(f"| {' | '.join(row)} |", flush=True)
