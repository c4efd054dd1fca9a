import asyncio
import base64
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.requests import Request

import spanvet
from spanvet.ingest.access import SEND, Tokens
from spanvet.web import guard
from support import load, request, turn

TOKEN = "made-up-token-for-reading"


@pytest.fixture
def served(serve):
    load(turn("one", "My private words"))
    spanvet.connect()
    return serve()


@pytest.mark.parametrize(
    ("peer", "is_refused"),
    [
        ("127.0.0.1", False),
        ("::1", False),
        ("::ffff:127.0.0.1", False),
        ("192.0.2.7", True),
        ("::ffff:192.0.2.7", True),
    ],
)
def test_only_peers_on_loopback_get_pages(peer, is_refused):
    scope = {"type": "http", "method": "GET", "client": (peer, 1), "headers": [(b"host", b"localhost:4318")]}
    assert (guard.refusal(Request(scope | {"http_version": "1.1"}), has_token=False) is not None) == is_refused
    assert guard.refusal(Request(scope | {"http_version": "1.0"}), has_token=False)  # a proxy that adds no header


def test_a_form_whose_sender_has_gone_is_no_error():
    async def receive():
        return {"type": "http.disconnect"}

    with ThreadPoolExecutor() as pool:  # the browser's tests may have left a loop running in this thread
        assert pool.submit(asyncio.run, guard.read_form(Request({"type": "http"}, receive), 100)).result() is None


def test_other_names_proxies_and_sites_read_nothing(served):
    for headers, status in [
        ({}, 200),
        ({"Host": "localhost:9"}, 200),
        ({"Host": "rebound.example.org"}, 403),
        ({"Host": "printer.local"}, 403),
        ({"X-Forwarded-For": "192.0.2.7"}, 403),
        ({"X-Forwarded-Host": "ingest.example.com"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
    ]:
        answer = served.get("/sessions", headers)
        assert (answer.status, "My private words" in answer.text) == (status, status == 200), headers


def test_other_sites_post_nothing(served, tmp_path):
    for headers in [{"Origin": "http://127.0.0.1:9"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}]:
        assert served.post("/session/case?id=one", headers).status == 403
    assert not (tmp_path / "recorded-cases.yaml").exists()
    assert served.post("/session/case?id=one", {"Origin": served.url}).status == 303


def test_a_page_on_another_port_can_neither_read_nor_run_sql(served, serve, page):
    page.goto(f"{serve('other').url}/healthz")
    assert page.evaluate("url => fetch(url).then(() => 'read', () => 'refused')", f"{served.url}/sessions") == "refused"
    page.set_content(f'<form method="post" action="{served.url}/sql"><input name="q" value="FROM traces"><button>Go')
    with page.expect_response("**/sql") as answer:
        page.get_by_role("button").click()
    assert answer.value.status == 403


@pytest.fixture
def locked(served, serve):
    return serve(tokens=Tokens((TOKEN,)))


def test_with_a_token_everyone_needs_it_and_it_works_through_any_proxy(locked):
    proxied = {"Host": "evals.example.com", "X-Forwarded-For": "192.0.2.7"}
    basic = base64.b64encode(f"ann:{TOKEN}".encode()).decode()
    for headers, status in [
        ({}, 401),
        (proxied, 401),
        ({"Authorization": f"Bearer {TOKEN}x"}, 401),
        ({"Cookie": f"spanvet-session=99999999999.{'0' * 64}"}, 401),
        ({"Authorization": f"Bearer {TOKEN}", **proxied}, 200),
        ({"Authorization": f"Basic {basic}"}, 200),
        ({"Authorization": f"Basic {basic}", "Sec-Fetch-Site": "cross-site"}, 403),
    ]:
        answer = locked.get("/sessions", headers)
        assert (answer.status, "My private words" in answer.text) == (status, status == 200), headers
    assert [locked.get(path).status for path in ("/static/app.css", "/static/x", "/nowhere")] == [200, 401, 401]
    assert locked.post("/sql", q="FROM traces").status == 401


def test_a_cookie_holds_no_token_and_ends_with_time_or_with_its_token(locked, serve, monkeypatch):
    answer = locked.post("/sign-in", token=TOKEN)
    cookie = {"Cookie": answer.headers["Set-Cookie"].partition(";")[0]}
    assert TOKEN not in str(answer.headers) and "HttpOnly" in answer.headers["Set-Cookie"]
    assert serve(tokens=Tokens((f"{TOKEN}-new", TOKEN))).get("/static/x", cookie).status == 404
    assert serve(tokens=Tokens((f"{TOKEN}-new",))).get("/static/x", cookie).status == 401
    assert locked.post("/sql", {**cookie, "Origin": "http://other.example"}, q="FROM traces").status == 403
    later = time.time() + 15 * 86400
    monkeypatch.setattr("spanvet.web.signing_in.time", SimpleNamespace(time=lambda: later))
    assert locked.get("/static/x", cookie).status == 401


def test_signing_in_leads_to_no_other_site(locked):
    for wanted in ("//other.example", "/\\other.example", "https://other.example", "/\t/other.example"):
        assert locked.post("/sign-in", token=TOKEN, next=wanted).headers["Location"] == "/"


def test_a_person_signs_in_gets_the_page_asked_for_and_signs_out(locked, page):
    page.goto(f"{locked.url}/session?id=one")
    for token, words in [("wrong", "not the read token"), (TOKEN, "My private words")]:
        page.locator("#token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        page.get_by_text(words).first.wait_for()
    page.get_by_role("button", name="Sign out").click()
    page.locator("#token").wait_for()


def test_sql_reads_no_token(served, monkeypatch):
    monkeypatch.setenv(SEND, TOKEN)
    Path("token.csv").write_text(TOKEN)
    for query in [f"SELECT getenv('{SEND}')", "FROM read_blob('/proc/self/environ')", "FROM 'token.csv'"]:
        answer = served.post("/sql", q=query)
        assert (answer.status, TOKEN in answer.text) == (400, False), query


def test_errors_are_pages_with_the_policy_too(served):
    for path, status, words in [
        ("/nowhere", 404, "no page at this address"),
        ("/static/app.py", 404, "no page at this address"),
        ("/sessions?since=soon", 400, "is not a time"),
        ("/sessions?status=bad", 400, "one of: pass, fail"),
        ("/sessions?page=-1", 400, "whole number"),
        ("/sessions?sort=x", 400, "one of: newest"),
        ("/drift?day=x", 400, "is not a day"),
        ("/session/case", 405, "not meant to be opened"),
    ]:
        answer = served.get(path)
        assert (answer.status, words in answer.text) == (status, True), path
        assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
        assert "unsafe" not in answer.headers["Content-Security-Policy"]
    assert served.post("/sql", q="x" * (5 << 20)).status == 413


def test_senders_still_get_the_receivers_answers(served):
    body, headers = request(turn("two")).SerializeToString(), {"Content-Type": "application/x-protobuf"}
    assert served.ask("POST", "/v1/traces", body, headers).status == 200
    assert "send spans to /v1/traces" in served.ask("POST", "/", body, headers).text
    assert served.get("/healthz").text == '{"status":"ok"}'


def test_mounting_the_pages_loads_no_data_library():
    program = "import sys, pathlib, spanvet.web; spanvet.web.Pages(pathlib.Path()); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {"polars", "duckdb", "jinja2", "pydantic"}.isdisjoint(loaded)
