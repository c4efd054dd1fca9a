"""A full disk, damage and company, and what health and metrics say of them."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

import spanvet
from ingest.kit import JSON, call, journal_of, json_bytes, logs, named, names, post, serving
from spanvet.ingest.server import Server
from spanvet.monitor.lag import Lag
from spanvet.store import Store
from support import load, request, span, sql, turn

CONFIG = "idle: 1s\nchecks: [{name: polite, type: contains, text: Done}]\n"


def get(server, path):
    return post(server.http_port, None, path=path, method="GET")


def health(server):
    answer = get(server, "/healthz")
    return answer.status, json.loads(answer.body)


def metrics(server):
    """Each of spanvet's samples, by its name and its labels' values."""
    samples = (s for one in text_string_to_metric_families(get(server, "/metrics").body.decode()) for s in one.samples)
    return {(s.name.removeprefix("spanvet_"), *(s.labels[key] for key in sorted(s.labels))): s.value for s in samples}


def wait_until(is_so, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 8 MiB, in a namespace of its own. Yields a command that enters that, and its path."""
    (folder := tmp_path / "disk").mkdir()
    mounting = ["unshare", "-rm", "sh", "-c", "mount -t tmpfs -o size=8m none disk && echo mounted && exec cat"]
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    with subprocess.Popen(mounting, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs leave to make a user namespace")
        entering = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials", "--wd"]
        yield entering, Path(f"/proc/{holder.pid}/root{folder}")


def test_a_full_disk_is_503_and_costs_nothing_that_was_acknowledged(small_disk):
    (entering, disk), rng, acknowledged = small_disk, random.Random(1), []
    Path("spanvet.yaml").write_text(CONFIG)
    (disk / "ballast").write_bytes(bytes(5 << 20))

    def send(server):
        sent = request([span(f"{len(acknowledged):03}", {"noise": rng.randbytes(100_000).hex()})])
        answer = post(server.http_port, sent)
        acknowledged.extend([f"{len(acknowledged):03}"] * (answer.status == 200))
        return answer

    with serving("--store", "disk/store", prefix=entering) as server:
        assert health(server) == (200, {"status": "ok"})
        while (answer := send(server)).status == 200:
            pass
        assert (answer.status, answer.headers["Retry-After"], b"No space left" in answer.body) == (503, "1", True)
        with pytest.raises(grpc.RpcError) as raised:
            call(server, request([span("refused", {"noise": rng.randbytes(2_000_000)})]))
        assert raised.value.code() is grpc.StatusCode.UNAVAILABLE
        with pytest.raises(OSError), (disk / "ballast").open("ab", buffering=0) as ballast:
            while ballast.write(bytes(4096)):
                pass
        assert post(server.http_port, b"x", "text/plain").status == 415  # which cannot be counted in the store yet
        assert health(server)[0] == 503
        assert (metrics(server)["healthy",], metrics(server)["refused_requests_total", "unwritable"]) == (0, 2)
        server.terminate()
        assert (server.wait(60), "Traceback" in server.stderr.read()) == (0, False)
    with serving("--store", "disk/store", prefix=entering) as server:
        wait_until(lambda: health(server)[0] == 503)
        (disk / "ballast").unlink()
        wait_until(lambda: health(server) == (200, {"status": "ok"}))
        assert send(server).status == 200
    shutil.copytree(disk / "store", "copy")
    assert names("copy") == acknowledged and len(acknowledged) > 5


def test_health_fails_while_the_tables_cannot_be_written_and_the_journal_keeps_all():
    with Server(Store(create=True), "127.0.0.1", 0, 0) as server:
        (obstacle := Path(".spanvet/tables/spans")).touch()
        assert post(server.http_port, named("kept")).status == 200
        wait_until(lambda: health(server)[0] == 503)
        assert health(server)[1] == {
            "status": "failing",
            "problem": "the receiver cannot move its journal into the tables",
        }
        assert metrics(server)["journal_bytes",] > 0
        obstacle.unlink()
        wait_until(lambda: health(server)[0] == 200)
    assert names() == ["kept"]


def test_a_damaged_segment_shows_in_health_metrics_and_the_doctor():
    segment, ends = journal_of("a", "damaged", "c")
    with segment.open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", ends[0] + 300)
    with Server(Store(), "127.0.0.1", 0, 0) as server:
        wait_until(lambda: health(server) == (200, {"status": "ok", "damaged_segments": 1}))
        assert metrics(server)["damaged_segments",] == 1
    (finding,) = (finding for finding in spanvet.diagnose().findings if finding.code == "damaged-journal")
    assert f"{segment.stem}.damaged" in finding.problem


def test_metrics_count_what_was_accepted_refused_and_there_already():
    with Server(Store(create=True), "127.0.0.1", 0, 0, max_request_bytes=1 << 20) as server:
        twice = request([span("a"), span("b"), {"name": "no id"}])
        for _ in range(2):
            post(server.http_port, twice)
        post(server.http_port, logs("one"), path="/v1/logs")
        post(server.http_port, b"{", JSON)
        post(server.http_port, bytes(2 << 20))
        with pytest.raises(grpc.RpcError):
            call(server, bytes(2 << 20))
        wait_until(lambda: metrics(server)["duplicate_records_total", "spans"])
        assert {key: value for key, value in metrics(server).items() if value and "process" not in key[0]}.items() >= {
            ("accepted_records_total", "spans"): 4,
            ("accepted_records_total", "logs"): 1,
            ("duplicate_records_total", "spans"): 2,
            ("refused_records_total", "the trace id must be 16 bytes, not all zero", "spans"): 2,
            ("refused_requests_total", "undecodable"): 1,
            ("refused_requests_total", "too_large"): 1,
            ("refused_requests_total", "too_large_or_cancelled"): 1,
            ("healthy",): 1,
        }.items()


def test_only_the_sender_sees_what_a_refusal_quotes(caplog):
    record = {"name": "PRIVATE", "spanId": "PRIVATE", "kind": "PRIVATE"}
    bodies = [
        [{"scopeSpans": [{"spans": [record, {"name": "PRIVATE"}]}]}],
        [{"resource": {"droppedAttributesCount": "PRIVATE"}}],
    ]
    with Server(Store(create=True), "127.0.0.1", 0, 0) as server:
        for body in bodies:
            assert b"PRIVATE" in post(server.http_port, json.dumps({"resourceSpans": body}), JSON).body
        told = str(metrics(server))
    assert sum(Store().read_state("refused").values()) == 3
    assert "refused" in caplog.text
    assert "PRIVATE" not in f"{told} {caplog.text} {Store().read_state('refused')}"


def test_spans_are_redacted_before_the_journal_and_wait_while_the_rules_have_a_mistake():
    (config := Path("spanvet.yaml")).write_text("redact: {keys: [card]}")
    sent = json_bytes(request([span("pay", {"card": "PRIVATE"})]))
    with Server(Store(create=True), "127.0.0.1", 0, 0, config=config) as server:
        assert post(server.http_port, sent, JSON).status == 200
        config.write_text("redact: {kyes: [card]}")
        assert (post(server.http_port, sent, JSON).status, health(server)[0]) == (503, 503)
        config.write_text("redact: {keys: [card, pin]}")
        wait_until(lambda: health(server)[0] == 200)
    ((attributes,),) = sql("SELECT attributes FROM spans")
    assert "card" in attributes and "PRIVATE" not in attributes


def test_the_lag_is_the_age_of_the_oldest_spans_that_scoring_has_not_reached(monkeypatch):
    load(turn("one"))
    store = Store()
    lag, first, now = Lag(store), store.spans.refresh().last_batch(), time.time()
    store.write_state("continuous", {"score sessions": {"reached": first}, "score tone": {}})
    assert lag() == {}
    store.write_state("worker", {"has_checks": True})
    monkeypatch.setattr("spanvet.monitor.lag.time", SimpleNamespace(time=lambda: now + 1000))
    assert lag() == {"sessions": 0, "tone": pytest.approx(1000, abs=60)}


def test_two_receivers_share_a_store_and_its_scoring():
    Path("spanvet.yaml").write_text(CONFIG)
    spans = turn("one")
    with serving() as first, serving() as second:
        for server, part in [(first, spans[:1]), (second, spans)]:
            assert post(server.http_port, request(part)).status == 200
        wait_until(lambda: metrics(second).get(("scoring_lag_seconds", "sessions")) == 0)
        assert sql("SELECT (SELECT count(*) FROM spans), status FROM scores") == [(len(spans), "pass")]
        for server, is_told in [(first, False), (second, True)]:
            server.terminate()
            assert ("Another receiver uses this store" in server.stderr.read()) == is_told
