"""An acknowledged span is on disk, once, whenever the receiver stops."""

import contextlib
import http.client
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from ingest.kit import PROTOBUF, column, journal_of, named, names, post, serving
from spanvet.ingest.otlp import TRACES
from spanvet.ingest.server import Server
from spanvet.store import Store
from support import request, span, sql


def test_tau_bench_sent_to_the_command(tau):
    with serving() as server:
        assert {post(server.http_port, path.read_bytes()).status for path in (tau / "otlp").iterdir()} == {200}
        assert sql("SELECT (SELECT count(*) FROM sessions), (SELECT count(*) FROM tool_calls)") == [(200, 1164)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_request_in_hand_and_empties_the_journal(number):
    body = named("in hand").SerializeToString()
    head = f"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: {PROTOBUF}\r\nContent-Length: {len(body)}\r\n"
    with serving() as server, socket.create_connection(address := ("127.0.0.1", server.http_port), 30) as sender:
        sender.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert b"100 Continue" in sender.recv(100)
        server.send_signal(number)
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                socket.create_connection(address).close()
                time.sleep(0.02)
        sender.sendall(body)
        assert sender.recv(12) == b"HTTP/1.1 200"
        assert server.wait(30) == 0
        assert "Traceback" not in server.stderr.read()
    assert Store().journal.is_empty()
    assert names() == ["in hand"]


def test_the_commands_options_reach_the_receiver():
    with serving("--allow-host", "otel.example.com", "--max-request-mib", "1") as server:
        assert post(server.http_port, named("a"), headers={"Host": "otel.example.com"}).status == 200
        assert post(server.http_port, bytes(2**20 + 1)).status == 413


@pytest.mark.parametrize("kept", [1, 19, 20, 500])
@pytest.mark.parametrize("zeros", [0, 100])
def test_a_torn_tail_loses_only_the_unanswered_record(kept, zeros):
    segment, ends = journal_of("a", "b", "torn")
    segment.write_bytes(segment.read_bytes()[: ends[1] + kept] + bytes(zeros))
    with Server(Store(), "127.0.0.1", 0, 0) as server:
        assert post(server.http_port, named("c")).status == 200
    assert Store().journal.is_empty()
    assert names() == ["a", "b", "c"]


@pytest.mark.parametrize("offset", [0, 6, 9, 13, 300], ids=["length", "length high", "checksum", "table", "rows"])
def test_a_damaged_record_costs_no_other_and_is_kept_aside(offset, caplog):
    segment, ends = journal_of("a", "damaged", "c")
    data = bytearray(segment.read_bytes())
    data[ends[0] + offset] ^= 0xFF
    segment.write_bytes(data)
    assert names() == ["a", "c"]
    assert segment.with_suffix(".damaged").read_bytes() == data
    assert "is damaged" in caplog.text


def test_a_segment_that_is_replayed_adds_nothing_twice():
    segment, _ = journal_of("a", "b")
    data = segment.read_bytes()
    assert names() == ["a", "b"]
    segment.write_bytes(data)
    assert names() == ["a", "b"]
    assert Store().journal.is_empty()


def test_the_answer_waits_for_the_fsync_of_the_record_and_of_a_new_segments_folder(monkeypatch):
    store, fsync, synced, answered_early = Store(create=True), os.fsync, [], []
    answered = threading.Event()

    def slow_fsync(descriptor):
        synced.append(os.fstat(descriptor))
        answered_early.append(answered.wait(0.3))
        fsync(descriptor)

    with Server(store, "127.0.0.1", 0, 0) as server, store.lock("drain"), monkeypatch.context() as patch:
        patch.setattr(os, "fsync", slow_fsync)
        for is_new in (True, False):
            answered.clear()
            synced.clear()
            assert post(server.http_port, named("a")).status == 200
            answered.set()
            (segment,) = store.journal.folder.iterdir()
            expected = [path.stat() for path in [segment, store.journal.folder][: 1 + is_new]]
            assert [(s.st_ino, s.st_size) for s in synced] == [(s.st_ino, s.st_size) for s in expected]
    assert answered_early == [False] * 3


def test_a_segment_outlives_the_sync_of_its_rows_and_of_their_commit(monkeypatch):
    segment, _ = journal_of("a")
    store, fsync, synced = Store(), os.fsync, []
    folder = store.spans.refresh().folder.address

    def noting_fsync(descriptor):
        fsync(descriptor)
        is_committed = len(list(folder.glob("_delta_log/*.json"))) == 2
        synced.append((os.fstat(descriptor).st_ino, is_committed, segment.with_suffix(".sealed").exists()))

    monkeypatch.setattr(os, "fsync", noting_fsync)
    store.drain()
    (file,) = store.spans.files
    steps = [(file.path, False), (folder, False), (folder / "_delta_log", True)]
    assert synced == [(path.stat().st_ino, is_committed, True) for path, is_committed in steps]
    assert store.journal.is_empty()


def test_deltalake_syncs_its_commit_before_the_segment_goes():
    """It does so outside Python, where only the system calls show it."""
    if not shutil.which("strace"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs strace")
    journal_of("a")
    drain = [sys.executable, "-c", "from spanvet.store import Store; Store().drain()"]
    subprocess.run(["strace", "-fyo", "calls", "-e", "trace=fsync,%file", *drain], check=True)
    in_order = [
        r"fsync\(\d+<\S+/spans/\.0+1-\w+\.parquet",
        r"rename\w*\([^\n]*/spans/0+1-\w+\.parquet\"",
        r"fsync\(\d+<\S+/spans>",
        r"fsync\(\d+<\S+/_delta_log/0+1\.json",
        r"(link|rename)\w*\([^\n]*/_delta_log/0+1\.json\"",
        r"fsync\(\d+<\S+/_delta_log>",
        r"unlink\w*\([^\n]*\.sealed",
    ]
    assert re.search("(?s:.*?)".join(in_order), Path("calls").read_text())


class Sender:
    """Sends until the receiver is gone, and later sends again what was not answered."""

    def __init__(self, seed, transport):
        self.rng, self.transport = random.Random(seed), transport
        self.acknowledged, self.waiting, self.resent = [], None, 0

    def run(self, server, is_answered, requests=sys.maxsize):
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
            export = channel.unary_unary(f"/{TRACES.service}/Export")
            self.resent += self.waiting is not None
            with contextlib.suppress(ConnectionError, http.client.HTTPException, grpc.RpcError):
                for _ in range(requests):
                    self.waiting = self.waiting or [
                        span("s", {"text": "x" * 2000}) for _ in range(self.rng.randint(1, 200))
                    ]
                    body = request(self.waiting).SerializeToString()
                    if self.transport == "grpc":
                        export(body, timeout=60)
                    else:
                        assert post(server.http_port, body).status == 200
                    is_answered.set()
                    if self.rng.random() < 0.1:  # as if the answer were lost
                        self.resent += 1
                        continue
                    self.acknowledged += [sent.span_id.hex() for sent in self.waiting]
                    self.waiting = None


@pytest.mark.parametrize("rounds", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_killed_under_load_the_store_holds_each_acknowledged_span_once(rounds):
    rng, senders = random.Random(rounds), [Sender(seed, kind) for seed, kind in enumerate(["http", "http", "grpc"])]

    def stored_ids(store=None):
        stored = column("SELECT span_id FROM spans", store)
        acknowledged = {span_id for sender in senders for span_id in sender.acknowledged}
        unanswered = {sent.span_id.hex() for sender in senders for sent in sender.waiting or ()}
        assert len(stored) == len(distinct := set(stored))
        assert acknowledged <= distinct <= acknowledged | unanswered
        return stored

    for _ in range(rounds):
        with serving() as server, ThreadPoolExecutor() as threads:
            is_answered = threading.Event()
            running = [threads.submit(sender.run, server, is_answered) for sender in senders]
            try:
                assert is_answered.wait(60)
                time.sleep(rng.uniform(0, 1.5))  # the journal moves into the table about once a second
            finally:
                server.kill()
            for sending in running:
                sending.result()
        # Reading empties the journal, so a copy is read, and the next receiver finds what the last one left.
        stored_ids(shutil.copytree(".spanvet", "copy"))
        shutil.rmtree("copy")
    with serving() as server:
        for sender in senders:
            while sender.waiting:
                sender.run(server, threading.Event(), 1)
    stored = stored_ids()
    assert stored == sorted(span_id for sender in senders for span_id in sender.acknowledged)
    assert not list(Path(".spanvet/journal").iterdir())
    print(f"{rounds} kills, {len(stored):,} spans, {sum(sender.resent for sender in senders):,} requests resent")
