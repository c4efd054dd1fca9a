"""The token and certificates for a receiver on another machine."""

import shutil
import ssl
import subprocess
import threading
from http.server import ThreadingHTTPServer

import pytest

from sdk.listener import QuietHandler
from spanvet.errors import SpanvetError
from spanvet.sdk._destination import choose_route
from spanvet.sdk._settings import Settings

TOKEN = "made-up-token-1"
BEARER = f"Bearer {TOKEN}"


@pytest.mark.parametrize(
    ("settings", "env", "sent"),
    [
        ({}, {}, BEARER),
        ({"endpoint": "https://spanvet.example"}, {}, BEARER),
        ({}, {"SPANVET_ENDPOINT": "spanvet.example:4317"}, BEARER),
        ({}, {"OTEL_EXPORTER_OTLP_ENDPOINT": "https://vendor.example"}, None),
        ({"token": "other"}, {"OTEL_EXPORTER_OTLP_ENDPOINT": "https://vendor.example"}, None),
        ({}, {"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=theirs"}, BEARER),
        ({"token": "other\n"}, {}, "Bearer other"),
        ({"token": ""}, {}, None),
        ({"headers": {"Authorization": "own"}}, {}, "own"),
    ],
)
def test_where_the_token_goes(monkeypatch, settings, env, sent):
    monkeypatch.setattr("os.environ", {"SPANVET_SEND_TOKEN": TOKEN, **env})
    route = choose_route(Settings(**settings))
    assert route.destination.all_headers().get("authorization") == sent
    assert TOKEN not in repr((route, Settings(token=TOKEN)))


def test_a_token_that_fits_no_header_is_refused_unquoted():
    with pytest.raises(SpanvetError, match="Give the token alone") as caught:
        choose_route(Settings(token=f"{TOKEN}\r\nx: y"))
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_refused_token_gives_one_warning(run, listener, protocol):
    listener.statuses = [401] * 3
    done = run(f"""
        import spanvet.sdk._sender as sender
        sender._WARN_EVERY_SECONDS = 0
        url = "{listener.grpc_url() if protocol == "grpc" else listener.url}"
        spanvet.init(endpoint=url, protocol="{protocol}", token="{TOKEN}")
        assert [(spanvet.step(abs)(n), spanvet.flush())[1] for n in range(4)] == [False, False, False, True]
    """)
    warning, once_accepted = done.stderr.splitlines()
    assert "could not send 2 span(s)" in once_accepted
    assert "refuses this token (401). Set SPANVET_SEND_TOKEN" in warning
    assert TOKEN not in done.stderr
    assert listener.requests[0]["headers"]["authorization"] == BEARER


@pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificate")
def test_spans_and_thumbs_trust_a_private_authority(run, tmp_path):
    certificate, key, netrc, seen = tmp_path / "ca.pem", tmp_path / "key.pem", tmp_path / "netrc", []
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    netrc.write_text("default login ann password made-up\n")

    class Handler(QuietHandler):
        def do_POST(self):
            self.body()
            seen.append((self.path, self.headers["Authorization"]))
            self.reply(200)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        done = run(
            "spanvet.init(); spanvet.step(abs)(1); spanvet.feedback('up', session='s')",
            SPANVET_ENDPOINT=f"https://127.0.0.1:{server.server_port}",
            SPANVET_SEND_TOKEN=TOKEN,
            OTEL_EXPORTER_OTLP_CERTIFICATE=str(certificate),
            REQUESTS_CA_BUNDLE=str(netrc),  # holds no certificate, and must not count
            NETRC=str(netrc),
        )
        server.shutdown()
    assert (sorted(seen), done.stderr) == ([("/v1/feedback", BEARER), ("/v1/traces", BEARER)], "")
