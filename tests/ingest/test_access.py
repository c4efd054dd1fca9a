"""Tokens and TLS, on both ports."""

import base64
import http.client
import json
import socket
import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from ingest.kit import JSON, PROTOBUF, call, finished, named, names, post, serving
from spanvet.ingest.access import READ, SEND, Access, Tokens
from spanvet.ingest.otlp import TRACES
from spanvet.ingest.server import Server
from spanvet.labels import feedback
from spanvet.store import Store
from support import cli

SENDING, READING = "made-up-token-for-sending", "made-up-token-for-reading"


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def basic(token):
    return {"authorization": f"Basic {base64.b64encode(f'anyone:{token}'.encode()).decode()}"}


@pytest.fixture
def server():
    store, access = Store(create=True), Access(Tokens((SENDING,)), Tokens((READING,)))
    with Server(store, "127.0.0.1", 0, 0, access=access, routes=[feedback.route(store.path)]) as running:
        yield running


def test_only_the_send_token_sends(server):
    for headers in [bearer(SENDING), basic(SENDING), {"x-api-key": SENDING}, {"authorization": f"bearer {SENDING}"}]:
        assert post(server.http_port, named("let in"), headers={**headers, "Host": "otel.example.com"}).status == 200
        assert call(server, named("let in"), metadata=list(headers.items())) == TRACES.response()
    wrong = [{}, bearer(""), bearer(READING), bearer(SENDING[:-1]), basic(READING), {"authorization": "Basic a"}]
    for headers in wrong:
        answer = post(server.http_port, named("stranger"), headers=headers)
        assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
        with pytest.raises(grpc.RpcError) as raised:
            call(server, named("stranger"), metadata=list(headers.items()))
        assert raised.value.code() is grpc.StatusCode.UNAUTHENTICATED
    assert post(server.http_port, named("stranger"), headers=bearer("é" * 20)).status == 401
    assert names() == ["let in"] * 8


def test_every_path_that_takes_data_needs_it(server):
    for path in ("/v1/logs", "/v1/metrics", "/v1/feedback", "/otel/v1/traces", "/api/public/otel/v1/traces"):
        body = json.dumps({"thumb": "up", "session_id": "one"} if "feedback" in path else {})
        assert [post(server.http_port, body, JSON, path, headers=h).status for h in ({}, bearer(SENDING))] == [401, 200]


def test_a_stranger_is_refused_before_the_body_comes(server):
    with socket.create_connection(("127.0.0.1", server.http_port), timeout=20) as sender:
        head = f"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: {PROTOBUF}\r\nContent-Length: 999\r\n\r\n"
        sender.sendall(head.encode())
        assert sender.recv(12) == b"HTTP/1.1 401"


def test_health_is_open_and_metrics_take_either_token(server):
    def status(path, headers=()):
        return post(server.http_port, None, path=path, method="GET", headers=headers).status

    assert (status("/healthz"), status("/metrics")) == (200, 401)
    assert (status("/metrics", bearer(SENDING)), status("/metrics", bearer(READING))) == (200, 200)


def test_a_file_may_hold_the_old_token_and_the_new(monkeypatch):
    Path("tokens").write_text(f"\ufeff{SENDING}\r\n\r\n {SENDING}-new \r\n", "utf-8")
    monkeypatch.setenv(f"{SEND}_FILE", "tokens")
    access = Access.from_environment()
    assert [access.send.admit(bearer(token)) for token in (SENDING, f"{SENDING}-new", "")] == [True, True, False]
    assert SENDING not in repr(access)


@pytest.mark.parametrize(
    ("variables", "options", "words"),
    [
        ({}, ["--host", "0.0.0.0"], f"senders need a token. Make one with: export {SEND}="),
        ({READ: READING}, ["--host", ""], "senders need a token"),
        ({SEND: "made-up-short"}, [], "16 to 512"),
        ({READ: f"{READING} and more"}, [], f"{READ} must hold a token"),
        ({SEND: SENDING, READ: SENDING}, [], "must differ"),
        ({f"{SEND}_FILE": SENDING}, [], "Cannot read the file"),
        ({f"{SEND}_FILE": "empty"}, [], "must hold a token"),
        ({SEND: SENDING, f"{SEND}_FILE": "empty"}, [], "not both"),
        ({}, ["--tls-cert", "empty"], "both --tls-cert and --tls-key"),
        ({}, ["--tls-cert", "empty", "--tls-key", "empty"], "PEM files that belong together"),
        ({}, ["--tls-cert", "missing", "--tls-key", "empty"], "No such file"),
    ],
)
def test_unsafe_or_broken_settings_stop_the_command(monkeypatch, variables, options, words):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("empty").touch()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = cli("serve", "--http-port", 0, "--grpc-port", 0, *options)
    assert (result.exit_code, words in result.stderr, "made-up" in result.stderr) == (2, True, False)


def test_a_test_run_listens_beyond_loopback_only_with_a_token():
    Path("cases.yaml").write_text("- {id: one, input: Hello, checks: [{type: contains, text: Hi}]}")
    Path("spanvet.yaml").write_text("agent: {url: 'http://127.0.0.1:9/never-called', safe: true, listen: '0.0.0.0:0'}")
    result = cli("run", "cases.yaml")
    assert (result.exit_code, "senders need a token" in result.stderr) == (2, True)


def test_stock_exporters_send_over_tls_with_the_standard_variables(monkeypatch):
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    subject = "-subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{making} {subject}".split(), check=True, capture_output=True)
    monkeypatch.setenv(SEND, SENDING)
    monkeypatch.setenv(READ, READING)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", "cert.pem")
    for overriding in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(overriding, raising=False)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", f"authorization=Bearer%20{SENDING}")
    with serving("--tls-cert", "cert.pem", "--tls-key", "key.pem") as server:
        for exporter, port in [(HttpExporter, server.http_port), (GrpcExporter, server.grpc_port)]:
            monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"https://127.0.0.1:{port}")
            assert exporter(timeout=10).export(finished("private")) is SpanExportResult.SUCCESS
        with pytest.raises(ConnectionError):
            post(server.http_port, named("plain"), headers=bearer(SENDING))
        with pytest.raises(grpc.RpcError):
            call(server, named("plain"), metadata=list(bearer(SENDING).items()))
        trusting = ssl.create_default_context(cafile="cert.pem")
        with closing(http.client.HTTPSConnection("127.0.0.1", server.http_port, context=trusting)) as client:
            client.request(
                "POST", "/sign-in", f"token={READING}", {"Content-Type": "application/x-www-form-urlencoded"}
            )
            assert "Secure" in client.getresponse().headers["Set-Cookie"]
        server.terminate()
        assert "made-up" not in server.stderr.read()
    assert names() == ["private"] * 2
    assert not any(b"made-up" in path.read_bytes() for path in Path(".spanvet").rglob("*") if path.is_file())
