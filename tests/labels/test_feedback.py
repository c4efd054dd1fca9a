import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from spanvet import Labels, forget
from spanvet.ingest.server import Server
from spanvet.labels import feedback
from spanvet.store import Store
from support import load, sql, turn


@pytest.fixture
def port():
    store = Store(create=True)
    with Server(store, "127.0.0.1", 0, 0, routes=[feedback.route(store.path)]) as server:
        yield server.http_port


def post(port, body, **headers):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        sent = body if isinstance(body, str) else json.dumps(body)
        connection.request("POST", "/v1/feedback", sent, {"Content-Type": "application/json", **headers})
        return connection.getresponse().status


def test_forgetting_a_user_spares_anonymous_thumbs(port):
    load(turn("theirs", attributes={"user.id": "user"}), turn("other"))
    assert post(port, {"thumb": "up", "session_id": "other"}) == 200
    forget(users="user")
    assert sql("SELECT session_id FROM sessions") == sql("SELECT session_id FROM labels") == [("other",)]


def test_thumbs_come_before_their_spans_and_feed_no_estimate(port):
    spans = turn("b")
    assert post(port, {"thumb": "up", "session_id": "a", "user": 7}) == 200
    later = [{"thumb": "down", "session_id": "a", "user": 7}, {"thumb": False, "trace_id": spans[0].trace_id.hex()}]
    assert post(port, later) == 200
    load(turn("a"), spans, turn("c"))
    assert sql("SELECT session_id, verdict FROM labels WHERE current ORDER BY 1") == [("a", "fail"), ("b", "fail")]
    labels = Labels()
    assert [(one.session_id, one.source) for name in "ab" for one in labels.current(name)] == [
        ("a", "feedback"),
        ("b", "feedback"),
    ]
    assert {item.session.session_id for item in labels.new_queue(kind="failures").open_items()} == {"a", "b"}
    assert labels.labelled_checks() == [] and labels.modes().sessions == 0


def test_thumbs_at_once_are_each_stored_once(port):
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(lambda n: post(port, {"thumb": "up", "session_id": n}), range(1, 101))) == {200}
    assert sql("SELECT count(*), count(DISTINCT session_id) FROM labels") == [(100, 100)]


def test_refusals(port):
    good = {"thumb": "up", "session_id": "a"}
    assert post(port, good, Origin="http://other.example") == post(port, good, Host="other.example") == 403
    assert post(port, good, **{"Content-Type": "text/plain"}) == 415
    assert post(port, good | {"comment": "x" * (1 << 20)}) == 413
    bad = ["{", "[" * 100_000, {"thumb": "up"}, good | {"thumb": 5}, good | {"trace_id": "zz"}, [good, good | {"x": 1}]]
    assert {post(port, body) for body in bad} == {400}
    assert Labels().current() == []


def run_agent(port, code):
    lead = f"import sys, spanvet; spanvet.init('shop', endpoint='http://127.0.0.1:{port}', trace_openai=False)\n"
    return subprocess.run([sys.executable, "-c", lead + code], capture_output=True, text=True, check=True)


def test_the_sdk(port):
    code = """
with spanvet.session("chat-1"):
    spanvet.feedback("down", comment="Wrong", user=7)
spanvet.feedback("up", trace_id="no id")
spanvet.feedback(True, trace_id=255)
spanvet.feedback("sideways", session="chat-1")
spanvet.feedback("up")
print({"polars", "pyarrow", "numpy", "pydantic"} & set(sys.modules))
"""
    done = run_agent(port, code)
    assert done.stdout == "set()\n" and "not 'sideways'" in done.stderr and "name a session" in done.stderr
    assert sql("SELECT service, session_id, trace_id, verdict, note, labeller FROM labels ORDER BY labelled_at") == [
        ("shop", "chat-1", None, "fail", "Wrong", "7"),
        ("shop", None, f"{255:032x}", "pass", None, ""),
    ]


def test_the_sdk_without_a_receiver():
    with Server(Store(create=True), "127.0.0.1", 0, 0) as server:
        pass
    assert "could not send all thumbs" in run_agent(server.http_port, "spanvet.feedback('up', session='a')").stderr
