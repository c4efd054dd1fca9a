"""The configs that pass everything on, in a real Collector."""

import itertools
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

import spanvet
from collector.kit import (
    RECORDINGS,
    TOKEN,
    Collector,
    Spanvet,
    contents,
    file_config,
    numbered,
    read_requests,
    stored,
    wait_for,
)
from ingest.kit import metrics
from spanvet.api.monitoring import export_scores
from spanvet.store import Store
from support import request, span, sql, turn, verdicts

pytestmark = pytest.mark.slow


def traffic(label, count=10, **options):
    return [message for number in range(count) for message in numbered(f"{label}{number}", **options)]


def test_real_stacks_give_the_same_store_as_without_a_collector(recordings):
    spanvet.import_files(RECORDINGS, "direct")
    # As the config's comment says to run it: on one machine, with no token.
    with Spanvet(token="") as server, Collector("forward", SPANVET_URL=server.url, SPANVET_SEND_TOKEN="") as collector:
        collector.start().send(*recordings)  # they wait in the queue
        server.start()
        collector.drain()
    for view in ("spans", "logs", "sessions", "messages"):
        assert sql(f"FROM {view} ORDER BY ALL") == sql(f"FROM {view} ORDER BY ALL", "direct") != []


def test_large_requests_pass_over_grpc_and_tls():
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=spanvet -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    sent = [request([span(f"large {number}", {"prompt": "x" * (31 << 20)})]) for number in range(3)]
    with Spanvet("--tls-cert", "cert.pem", "--tls-key", "key.pem") as server:
        url = server.url.replace("http", "https")
        with Collector("durable", SPANVET_URL=url, SPANVET_CA_FILE="cert.pem") as collector:
            collector.start().send(*sent[1:])
            with grpc.insecure_channel(f"127.0.0.1:{collector.grpc_port}") as channel:
                TraceServiceStub(channel).Export(sent[0])
            server.start()
            collector.drain()
    assert stored() == contents(sent)


def test_every_span_is_stored_once_though_both_programs_are_killed_under_load():
    sent, finished = [], threading.Event()

    def load(sender):
        for number in itertools.takewhile(lambda _: not finished.wait(0.05), itertools.count()):
            for message in numbered(f"{sender}.{number}", spans=100, padding=500):
                wait_for(lambda message=message: collector.offer(message) == 200)  # as an SDK retries
                sent.append(message)

    def let_requests_in(count=30):
        goal = len(sent) + count
        wait_for(lambda: len(sent) >= goal)

    def let_spans_through():
        before = collector.metric("exporter_sent_spans")
        wait_for(lambda: collector.metric("exporter_sent_spans") > before)

    with Spanvet() as server, Collector("durable", SPANVET_URL=server.url) as collector, ThreadPoolExecutor() as pool:
        server.start(), collector.start()
        senders = [pool.submit(load, sender) for sender in range(3)]
        try:
            for victims in ([server], [collector], [server], [server, collector], [collector], [server]):
                let_spans_through()
                for victim in victims:
                    let_requests_in()
                    victim.kill()
                for victim in reversed(victims):
                    victim.start()
            let_spans_through()
        finally:
            finished.set()
        for sender in senders:
            sender.result()
        collector.drain()
        server.kill()
    spans, logs = stored()
    print(f"Sent {list(map(len, contents(sent)))} spans and log records, stored {[len(spans), len(logs)]}.")
    print("Copies left out:", Store(".spanvet").read_state("duplicates"))
    assert (spans, logs) == contents(sent)


def test_a_full_queue_pushes_back_and_keeps_what_it_took():
    with Spanvet() as server, Collector("durable", SPANVET_URL=server.url, COLLECTOR_QUEUE_BYTES=4 << 20) as collector:
        collector.start()
        sent = [numbered(number, spans=10, padding=100_000)[0] for number in range(6)]
        assert [collector.offer(message) for message in sent] == [200] * 4 + [503] * 2
        collector.kill()
        assert Path("collector-queue").stat().st_mode & 0o777 == 0o700
        server.start(), collector.start().drain()
        assert stored() == contents(sent[:4])
        collector.send(*sent[4:])
        collector.drain()
    assert stored() == contents(sent)


def test_a_wrong_token_shows_in_the_metric_that_the_manual_names():
    with Spanvet(token=TOKEN[::-1]) as server, Collector("durable", SPANVET_URL=server.url) as collector:
        server.start(), collector.start().send(numbered("refused", spans=7)[0])
        wait_for(lambda: collector.metric("exporter_send_failed_spans") == 7)
    assert "SPANVET_SEND_TOKEN" in collector.log.read_text()
    assert TOKEN not in collector.log.read_text()


@pytest.mark.parametrize("down", ["spanvet", "backend"])
def test_one_side_of_a_fan_out_being_down_does_not_hurt_the_other(down):
    sent = traffic("fits", 3, padding=50_000), traffic("overflows", 3, padding=50_000)
    with Spanvet() as server, Collector(file_config(path="backend/all.json")) as backend:
        sides = {"spanvet": server, "backend": backend}
        (up,) = sides.keys() - {down}
        sides[up].start()
        with Collector(
            "fan-out", SPANVET_URL=server.url, BACKEND_URL=backend.url, COLLECTOR_QUEUE_BYTES=3_500_000
        ) as fan:
            fan.start().send(metrics("visits"))
            for count, message in enumerate(sent[0] + sent[1], 1):
                fan.send(message)
                if count % 2:
                    wait_for(lambda count=count: fan.metric("exporter_sent_spans", up) == 10 * (count + 1))
            wait_for(lambda: fan.metric("exporter_enqueue_failed_spans", down) == 60)
            fan.drain(up)
            fan.kill()
            sides[down].start(), fan.start().drain()
        backend.stop()
    assert spanvet.import_files("backend", "copy").duplicates == 0
    assert Path("backend/all.json").read_text().count('"visits"') == 1
    found = {"spanvet": stored(), "backend": stored("copy")}
    spans, logs = contents(sent[0] + sent[1])
    assert found == {up: (spans, logs), down: (contents(sent[0])[0], logs)}


def test_two_receivers_share_the_load_and_one_store(workload):
    spanvet.import_files(workload / "otlp", "direct")
    logged = traffic("logged", 16, spans=1)
    with (
        Spanvet() as first,
        Spanvet() as second,
        Collector("several-receivers", SPANVET_URL=first.url, SPANVET_URL_2=second.url) as collector,
    ):
        first.start(), collector.start().send(*read_requests(workload / "otlp"), *logged)
        collector.drain("first")
        part = len(stored()[0])
        second.start()
        collector.drain()
        shares = [collector.metric("exporter_sent_spans", name) for name in ("first", "second")]
    total = len(stored("direct")[0]) + 16
    assert shares == [part, total - part]
    assert 0.4 < part / total < 0.6
    assert stored()[1] == contents(logged)[1]
    assert sql("FROM sessions ORDER BY ALL") == sql("FROM sessions ORDER BY ALL", "direct")


@pytest.mark.parametrize("rotation", [False, True], ids=["single", "rotated"])
@pytest.mark.parametrize("compression", ["none", "messages", "file"])
@pytest.mark.parametrize("form", ["json", "proto"])
def test_import_reads_what_the_file_exporter_writes(form, compression, rotation, workload, recordings):
    settings = {"format": form} if compression == "none" else {"format": form, "compression": "zstd"}
    if rotation:  # the exporter refuses a request that is larger than a file
        settings["rotation"] = {"max_megabytes": 4 if compression == "none" else 1}
    options = ["--feature-gates=exporter.file.nativeCompression"] * (compression == "file")
    expected = spanvet.import_files([workload / "otlp", *RECORDINGS], "direct")
    with Collector(file_config(path="out/telemetry.data", **settings), *options) as collector:
        collector.start().send(metrics(), *read_requests(workload / "otlp"), metrics(), *recordings)
        collector.stop()
    found = spanvet.import_files("out")
    assert (found.spans, found.logs, found.problems) == (expected.spans, expected.logs, [])
    assert (found.files > 1) == rotation
    for view in ("spans", "logs"):
        query = f"SELECT bit_xor(hash(row)) FROM {view} AS row"
        assert sql(query) == sql(query, "direct")


def test_scores_that_come_back_through_the_collector_are_not_sent_again():
    check = {"type": "tool_requires", "tool": "refund_order", "after": "get_order"}
    with Spanvet() as server, Collector("durable", SPANVET_URL=server.url) as collector:
        server.start(), collector.start().send(turn("chat", calls=["refund_order"]))
        collector.drain()
        for expected in (1, 0):
            assert verdicts(check)["chat"][0] == "fail"
            assert export_scores(url=collector.url).sent == expected
            collector.drain()
    assert sql("SELECT event_name FROM logs") == [("gen_ai.evaluation.result",)]
