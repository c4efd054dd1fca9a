"""The receiver's answers, over real sockets and to real exporters."""

import gzip
import json
import socket
import threading
import time
import zlib
from contextlib import ExitStack
from pathlib import Path

import grpc
import pyarrow as pa
import pytest
from google.rpc.error_details_pb2 import BadRequest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc import log_exporter as grpc_logs
from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as grpc_metrics
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_traces
from opentelemetry.exporter.otlp.proto.http import log_exporter as http_logs
from opentelemetry.exporter.otlp.proto.http import metric_exporter as http_metrics
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_traces
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, MetricExportResult
from opentelemetry.sdk.trace import SpanLimits
from opentelemetry.sdk.trace.export import SpanExportResult

from ingest.kit import JSON, PROTOBUF, as_json, call, column, finished, json_bytes, logs, metrics, named, names, post
from spanvet.ingest.otlp import LOGS, TRACES
from spanvet.ingest.server import Server
from spanvet.store import Store
from support import ROOT, cli, load, request, span, sql

MIB = 1 << 20
EXPORTERS = {
    "http": (http_traces.OTLPSpanExporter, http_logs.OTLPLogExporter, http_metrics.OTLPMetricExporter),
    "grpc": (grpc_traces.OTLPSpanExporter, grpc_logs.OTLPLogExporter, grpc_metrics.OTLPMetricExporter),
}
transports = pytest.mark.parametrize("transport", EXPORTERS)


@pytest.fixture
def start():
    with ExitStack() as servers:
        yield lambda **options: servers.enter_context(Server(Store(create=True), "127.0.0.1", 0, 0, **options))


@pytest.fixture
def server(start):
    return start(max_request_bytes=MIB)


@pytest.fixture
def port(server):
    return server.http_port


@pytest.fixture
def exporters(monkeypatch):
    """Makes the SDK's exporters of spans, logs and metrics, set up by the standard variable."""

    def make(server, transport):
        port = server.http_port if transport == "http" else server.grpc_port
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        return [kind(timeout=30) for kind in EXPORTERS[transport]]

    return make


def failure(answer, status):
    """The message of a failure, whose body must be a Status in the request's own encoding."""
    assert answer.status == status
    is_json = answer.headers["Content-Type"] == JSON
    return json.loads(answer.body)["message"] if is_json else Status.FromString(answer.body).message


def first_span(document):
    return document["resourceSpans"][0]["scopeSpans"][0]["spans"][0]


@pytest.mark.parametrize(
    ("transport", "compression"),
    [("http", None), ("http", "gzip"), ("http", "deflate"), ("grpc", None), ("grpc", "gzip")],
)
def test_the_sdk_exports_all_three_signals(server, exporters, monkeypatch, transport, compression):
    if compression:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
    spans, records, measurements = exporters(server, transport)
    assert spans.export(finished("work", {"n": 25})) is SpanExportResult.SUCCESS
    loggers = LoggerProvider(shutdown_on_exit=False)
    loggers.add_log_record_processor(SimpleLogRecordProcessor(records))
    loggers.get_logger("tests").emit(body={"content": "Hi"}, event_name="gen_ai.user.message")
    reader = InMemoryMetricReader()
    MeterProvider([reader], shutdown_on_exit=False).get_meter("tests").create_counter("calls").add(1)
    assert measurements.export(reader.get_metrics_data()) is MetricExportResult.SUCCESS
    assert sql("SELECT name, attributes FROM spans") == [("work", '{"n":25}')]
    assert sql("SELECT event_name, body FROM logs") == [("gen_ai.user.message", '{"content":"Hi"}')]


def test_requests_recorded_from_nodes_json_exporter(start):
    port, recorded = start().http_port, sorted(ROOT.glob("tests/data/recordings/vercel-ai-7/retry/0*.json"))
    assert [post(port, path.read_bytes(), JSON).status for path in recorded] == [200] * len(recorded)
    assert len(names()) == sum(path.read_text().count('"spanId"') for path in recorded) > 0


def test_success_is_an_empty_response_in_the_requests_encoding(port):
    for body, media_type, expected in [
        (named("a"), PROTOBUF, b""),
        (json_bytes(named("b")), "Application/JSON; charset=utf-8", b"{}"),
        (b"", PROTOBUF, b""),
        (request([]), PROTOBUF, b""),
        (b"{}", JSON, b"{}"),
    ]:
        answer = post(port, body, media_type)
        assert (answer.status, answer.body) == (200, expected)
        assert answer.headers["Content-Type"] == (JSON if expected else PROTOBUF)
    assert names() == ["a", "b"]


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", lambda data: pa.compress(data, "zstd", True))],
)
def test_compressed_bodies_give_the_same_rows(port, encoding, compress):
    first, second = request([span("a", {"n": 1})]), request([span("b", {"list": [1.5]})])
    headers = {"Content-Encoding": encoding}
    assert post(port, compress(first.SerializeToString()), headers=headers).status == 200
    assert post(port, iter([compress(json_bytes(second))]), JSON, headers=headers).status == 200  # chunked
    load(first, second, store="plain")
    assert sql("FROM spans ORDER BY name") == sql("FROM spans ORDER BY name", "plain")


def test_the_specifications_examples(port, shared):
    for name, path in [("trace", "traces"), ("logs", "logs"), ("events", "logs"), ("metrics", "metrics")]:
        assert post(port, (shared / f"data/otlp-examples/{name}.json").read_bytes(), JSON, f"/v1/{path}").status == 200
    ids = ("5b8efff798038103d269b633813fc60c", "eee19b7ec3c1b174", "eee19b7ec3c1b173")
    assert sql("SELECT trace_id, span_id, parent_span_id FROM spans") == [ids]
    assert column("SELECT count(*) FROM logs") == [2]


def test_json_integers_are_exact_as_strings_or_numbers_and_unknown_fields_are_skipped(port):
    for written in (str, int):
        document = {**as_json(named("a")), "future": [1]}
        attributes = [{"key": "n", "value": {"intValue": written(2**53 + 1)}}]
        first_span(document).update(startTimeUnixNano=written(2**60 + 1), attributes=attributes, future={})
        assert post(port, json.dumps(document), JSON).body == b"{}"
    assert sql("SELECT start_time_unix_nano, attributes FROM spans") == [(2**60 + 1, f'{{"n":{2**53 + 1}}}')] * 2


def test_half_an_emoji_is_replaced(port):
    assert post(port, json_bytes(named("cut HALF")).replace(b"HALF", rb"\ud83d"), JSON).status == 200
    assert names() == ["cut \ufffd"]


def test_a_token_count_that_is_no_number_is_unknown(port):
    usage = {"gen_ai.usage.input_tokens": [25], "gen_ai.usage.output_tokens": 3}
    post(port, request([span("chat", {"gen_ai.operation.name": "chat", **usage})]))
    assert sql("SELECT input_tokens, output_tokens FROM model_calls") == [(None, 3)]


def test_attributes_that_the_sender_dropped_are_counted(server, exporters):
    flattened = {f"message.{number}": "text" for number in range(140)}
    exporters(server, "http")[0].export(finished("chat", flattened, span_limits=SpanLimits(max_attributes=128)))
    assert column("SELECT dropped_attributes FROM spans") == [12]


def test_a_bad_span_is_a_partial_success(server):
    sent = named("bad", "good")
    sent.resource_spans[0].scope_spans[0].spans[0].ClearField("span_id")
    reason = "1 span refused ('bad'): the span id must be 8 bytes, not all zero"
    for response in (TRACES.response.FromString(post(server.http_port, sent).body), call(server, sent)):
        assert (response.partial_success.rejected_spans, response.partial_success.error_message) == (1, reason)
    answer = post(server.http_port, json_bytes(sent), JSON)
    assert json.loads(answer.body) == {"partialSuccess": {"rejectedSpans": "1", "errorMessage": reason}}
    assert call(server, logs("bad", trace_id=b"123"), LOGS).partial_success.rejected_log_records == 1
    assert names() == ["good"]


def test_the_reason_stays_short_whatever_is_refused(port):
    spans = [{"name": "n" * 500, "kind": f"{number}?" * 100} for number in range(500)]
    answer = post(port, json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}), JSON)
    assert json.loads(answer.body)["partialSuccess"]["rejectedSpans"] == "500"
    assert len(answer.body) < 4096


@pytest.mark.parametrize(
    ("body", "media_type", "encoding", "cause"),
    [
        (b"\x0a\x7fshort", PROTOBUF, "identity", "not an OTLP protobuf request"),
        (b'{"resourceSpans": [', JSON, "identity", "not valid JSON"),
        (b'{"resourceSpans": 3}', JSON, "identity", "`resourceSpans` is not a list"),
        (b'{"resourceSpans": [{"resource": 1}]}', JSON, "identity", "expected an object for Resource"),
        (b"[]", JSON, "identity", "expected an object"),
        (b"[" * 100_000, JSON, "identity", "nested too deeply"),
        (b'{"a": "\xff"}', JSON, "identity", "not valid JSON"),
        (json_bytes(logs("hello")), JSON, "identity", "send it to /v1/logs"),
        (b"not compressed", PROTOBUF, "gzip", "not valid gzip"),
        (gzip.compress(named("a").SerializeToString())[:-12], PROTOBUF, "gzip", "not valid gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_undecodable_request_is_400(port, body, media_type, encoding, cause):
    answer = post(port, body, media_type, headers={"Content-Encoding": encoding})
    assert cause in failure(answer, 400)
    assert answer.headers["Content-Type"] == media_type
    assert post(port, named("next")).status == 200
    assert names() == ["next"]


def test_an_undecodable_call_is_an_invalid_argument(server):
    with pytest.raises(grpc.RpcError) as raised:
        call(server, b"\x0a\x7fshort")
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    (detail,) = Status.FromString(dict(raised.value.trailing_metadata())["grpc-status-details-bin"]).details
    assert "not an OTLP protobuf request" in BadRequest.FromString(detail.value).field_violations[0].description


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("connection", ["keep-alive", "close"])
def test_a_sender_that_reads_only_after_a_long_upload_sees_413(port, is_chunked, connection):
    body = (bytes(MIB) for _ in range(40)) if is_chunked else bytes(40 * MIB)
    assert "larger than 1 MiB" in failure(post(port, body, headers={"Connection": connection}), 413)


@pytest.mark.parametrize("rest", [b"\r\nsome of it", b"Expect: 100-continue\r\n\r\n"])
def test_413_comes_before_the_upload_ends(port, rest):
    with socket.create_connection(("127.0.0.1", port), timeout=20) as sender:
        head = f"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: {JSON}\r\nContent-Length: {99 * MIB}\r\n"
        sender.sendall(head.encode() + rest)
        assert sender.recv(12) == b"HTTP/1.1 413"


def test_the_default_limit_is_64_mib_after_inflating(start):
    port, headers = start().http_port, {"Content-Encoding": "gzip"}
    assert post(port, gzip.compress(b" " * (64 * MIB - 2) + b"{}", 1), JSON, headers=headers).status == 200
    answer = post(port, gzip.compress(b" " * (64 * MIB - 1) + b"{}", 1), JSON, headers=headers)
    assert "inflates to more than 64 MiB" in failure(answer, 413)


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_an_oversized_call_is_resource_exhausted(server, compression):
    with pytest.raises(grpc.RpcError) as raised:
        call(server, named("x" * 2 * MIB), compression=compression)
    assert raised.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED


def test_grpc_takes_more_than_its_librarys_4_mib(start):
    assert call(start(), request([span("large", {"text": "x" * 6 * MIB})])) == TRACES.response()
    assert names() == ["large"]


def test_other_types_methods_and_paths(port):
    assert "Content-Type must be" in failure(post(port, b"{}", "text/plain"), 415)
    assert "Content-Encoding must be" in failure(post(port, b"", headers={"Content-Encoding": "br"}), 415)
    assert "/v1/traces" in failure(post(port, named("a"), path="/"), 404)
    for method in ("GET", "PUT", "OPTIONS"):
        for path in ("/v1/traces", "/v1/logs", "/v1/metrics"):
            answer = post(port, None, JSON, path, method)
            assert (failure(answer, 405), answer.headers["Allow"]) == ("this path takes only POST", "POST")
    assert post(port, None, path="/healthz", method="GET").status == 200


def test_metrics_succeed_with_a_warning(port):
    warning = json.loads(post(port, json_bytes(metrics()), JSON, "/v1/metrics").body)["partialSuccess"]
    assert warning == {"errorMessage": "spanvet stores no metrics; set OTEL_METRICS_EXPORTER=none"}


def test_what_is_resent_is_stored_once(server):
    spans, records = named("a", "b"), logs("one", "two")
    for _ in range(2):
        post(server.http_port, spans)
        post(server.http_port, json_bytes(records), JSON, "/v1/logs")
        call(server, spans)
        call(server, records, LOGS)
        assert (names(), column("SELECT body FROM logs")) == (["a", "b"], ['"one"', '"two"'])


@transports
def test_overload_is_retried_and_the_retry_lands_once(start, exporters, caplog, transport):
    server = start(max_backlog_bytes=0)
    exporter, results = exporters(server, transport)[0], []
    retrying = threading.Thread(target=lambda: results.append(exporter.export(finished("retried"))))
    with Store().lock("drain"):  # the journal cannot empty
        assert post(server.http_port, named("first")).status == 200
        answer = post(server.http_port, bytes(30 * MIB))
        assert ("overloaded" in failure(answer, 503), answer.headers["Retry-After"]) == (True, "1")
        with pytest.raises(grpc.RpcError) as raised:
            call(server, named("refused"))
        assert raised.value.code() is grpc.StatusCode.UNAVAILABLE
        retrying.start()
        while "retrying" not in caplog.text.lower() and retrying.is_alive():
            time.sleep(0.01)
        assert not results
    retrying.join()
    assert results == [SpanExportResult.SUCCESS]
    assert names() == ["first", "retried"]


def test_a_journal_that_cannot_be_written_is_503_until_it_can(port):
    journal = Path(".spanvet/journal").rename("away")
    assert "cannot write to its store" in failure(post(port, named("a")), 503)
    journal.rename(".spanvet/journal")
    assert post(port, named("b")).status == 200
    assert names() == ["b"]


def test_refusals_are_counted_in_the_store():
    with Server(Store(create=True), "127.0.0.1", 0, 0) as server:
        post(server.http_port, b"", "text/plain")
        post(server.http_port, request([{"name": "a"}, {"name": "b"}]))
    assert Store().read_state("refused") == {
        "span refused: the trace id must be 16 bytes, not all zero": 2,
        f"request refused: the Content-Type must be {PROTOBUF} or {JSON}": 1,
    }


@pytest.mark.parametrize("option", ["--http-port", "--grpc-port"])
def test_a_busy_port_is_a_clear_error(server, monkeypatch, option):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    busy = server.http_port if option == "--http-port" else server.grpc_port
    result = cli("serve", "--http-port", 0, "--grpc-port", 0, option, busy)
    assert result.exit_code == 2
    assert f"Cannot listen on 127.0.0.1:{busy}" in result.stderr
    assert f"Choose another {option}" in result.stderr


def test_local_and_allowed_names_are_served(start):
    port = start(allowed_hosts=["https://Otel.example.com/"]).http_port
    hosts = ["localhost", "LOCALHOST.", "[::1]", "10.0.2.2", "host.docker.internal", "host.containers.internal"]
    hosts += ["spanvet", "app.localhost", "laptop.local", socket.gethostname(), "otel.example.com"]
    for host in hosts:
        assert post(port, named(host), headers={"Host": f"{host}:{port}"}).status == 200
    assert names() == sorted(hosts)


def test_a_page_of_another_site_can_neither_post_nor_read(server):
    port, body = server.http_port, json_bytes(named("planted"))
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example"):
        rebound = {"Host": f"{host}:{port}"}
        assert "--allow-host" in failure(post(port, body, JSON, headers=rebound), 403)
        assert post(port, None, path="/healthz", method="GET", headers=rebound).status == 403
    for origin in ("https://other.example", "http://203.0.113.7", "null"):
        for media_type in (JSON, "text/plain"):
            assert "another site" in failure(post(port, body, media_type, headers={"Origin": origin}), 403)
        preflight = post(port, None, method="OPTIONS", headers={"Origin": origin})
        assert "Access-Control-Allow-Origin" not in preflight.headers
    assert post(port, named("own page"), headers={"Origin": f"http://127.0.0.1:{port}"}).status == 200
    assert names() == ["own page"]
