import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import Timeout

import spanvet
from ingest.kit import named, names, post, serving
from spanvet.ingest.server import Server
from spanvet.store import Store, lease
from spanvet.web import Pages
from support import Call, cli, load, request, sql, turn

pytestmark = pytest.mark.slow

CONFIG = """
checks:
  - {name: lookup-first, type: tool_requires, tool: refund_order, after: get_order}
  - {name: no-invented-facts, type: grounded}
  - {name: no-tool-errors, type: budget, max_tool_errors: 0}
"""


def test_every_view_and_command_gives_on_s3_what_it_gives_in_a_folder(bucket, workload):
    Path("spanvet.yaml").write_text(CONFIG)

    def answers(store):
        assert cli("import", workload / "otlp", "--store", store).exit_code == 0
        assert spanvet.import_files(workload / "otlp", store).spans == 0
        found = [json.loads(cli("eval", "--store", store, "--format", "json").stdout)["checks"]]
        ((session,),) = sql("SELECT min(session_id) FROM sessions", store)
        found += [cli(*words, "--store", store).stdout for words in (["show", session], ["doctor"], ["suggest"])]
        found.append(json.loads(cli("drift", "--store", store, "--format", "json").stdout)["metrics"])
        views = ["spans", "sessions", "traces", "steps", "messages", "(SELECT * EXCLUDE (scored_at) FROM scores)"]
        return found + [sql(f"SELECT count(*), sum(hash(v::VARCHAR)) FROM {view} v", store) for view in views]

    assert answers(bucket) == answers("local")
    assert not Path(".spanvet").exists() and not Path("s3:").exists()


def test_what_two_receivers_acknowledged_is_stored_once_though_both_are_killed(bucket):
    sent = [named(f"{number:03}") for number in range(120)]
    with serving("--store", bucket) as first, serving("--store", bucket) as second:

        def send_to_both(one):
            return [post(server.http_port, one).status for server in (first, second)]

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(send_to_both, sent)) == [[200, 200]] * 120
        first.kill()
        second.kill()
    assert names(bucket) == [f"{number:03}" for number in range(120)]
    assert Store(bucket).journal.is_empty()


def test_the_receivers_worker_scores_on_s3(bucket):
    Path("spanvet.yaml").write_text(CONFIG + "idle: 1s\n")
    with serving("--store", bucket) as server:
        assert post(server.http_port, request(turn("s", calls=[Call("refund_order")]))).status == 200
        deadline, scores = time.monotonic() + 120, Store(bucket).scores
        while not scores.refresh().files and time.monotonic() < deadline:
            time.sleep(0.5)
    assert sql("SELECT status FROM scores WHERE check_name = 'lookup-first'", bucket) == [("fail",)]


def test_the_pages_read_from_s3(bucket):
    load(turn("chat-17", "Where is my parcel?"), store=bucket)
    sql("FROM sessions", bucket)
    with Pages(bucket, None) as pages, Server(Store(bucket), http_port=0, grpc_port=0, pages=pages) as server:
        listed = post(server.http_port, None, path="/sessions?q=parcel", method="GET")
        form = b"q=SELECT+session_id+FROM+sessions"
        queried = post(server.http_port, form, "application/x-www-form-urlencoded", "/sql")
    assert [(answer.status, b"chat-17" in answer.body) for answer in (listed, queried)] == [(200, True)] * 2


def test_a_lease_excludes_other_holders(bucket):
    store = Store(bucket, create=True)

    def add_one(_):
        with store.lock("count"):
            store.write_state("count", {"n": store.read_state("count").get("n", 0) + 1})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_one, range(60)))
    assert store.read_state("count") == {"n": 60}


def test_a_paused_holder_loses_its_lease_and_cannot_commit(bucket, monkeypatch):
    load(turn("old"), store=bucket)
    monkeypatch.setattr(lease, "SECONDS", 4)
    program = f"""
from spanvet.store import Store, lease
lease.SECONDS = 4
table = Store({bucket!r}).spans
with table.lock:
    files = table.refresh().files
    input("holding\\n")
    table.commit([], files)
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], text=True, **pipes) as holder:
        try:
            assert holder.stdout.readline() == "holding\n"
            time.sleep(6)
            with pytest.raises(Timeout):
                Store(bucket).spans.lock.acquire(blocking=False)
            holder.send_signal(signal.SIGSTOP)
            load(turn("new"), store=bucket)
        finally:
            holder.send_signal(signal.SIGCONT)
        assert "another process wrote first" in holder.communicate("\n")[1]
    assert sql("SELECT session_id FROM sessions ORDER BY 1", bucket) == [("new",), ("old",)]


def test_credentials_that_only_read_see_the_published_state(bucket, become_reader):
    load(turn("old"), store=bucket)
    sql("FROM sessions", bucket)
    load(turn("new"), store=bucket)
    become_reader()
    with pytest.warns(UserWarning, match="read-only here"):
        assert sql("SELECT session_id FROM sessions", bucket) == [("old",)]


def test_while_s3_is_away_senders_are_told_to_retry(bucket, monkeypatch):
    store, broken = Store(bucket, create=True), socket.create_server(("127.0.0.1", 0))

    def hang_up():
        while True:
            broken.accept()[0].close()

    threading.Thread(target=hang_up, daemon=True).start()
    with Server(store, http_port=0, grpc_port=0) as server:
        with monkeypatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{broken.getsockname()[1]}")
            assert post(server.http_port, named("a")).status == 503
            assert "Cannot open the store" in cli("sql", "FROM spans", "--store", bucket).stderr
        assert post(server.http_port, named("b")).status == 200
    assert names(bucket) == ["b"]


@pytest.mark.parametrize(
    ("variables", "store", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "canary-secret"}, None, "S3 denied access"),
        ({"AWS_ACCESS_KEY_ID": ""}, None, "needs credentials"),
        ({}, None, "There is no store at s3://traces/"),
        ({}, "s3://no-such-bucket/x", "There is no store at"),
        ({}, "s3://key:canary-secret@traces/x", "s3://bucket/folder"),
        ({}, "gs://traces/x", "cannot be at gs://"),
    ],
)
def test_mistakes_are_named(bucket, variables, store, message):
    command = [sys.executable, "-m", "spanvet", "sql", "FROM spans", "--store", store or bucket]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr and "canary" not in result.stderr


def test_clearing_the_caches_reaches_a_running_process_on_another_machine(bucket, monkeypatch, tmp_path):
    (there := Store(bucket, create=True)).cache.put("judge", {"question": b"answer"})
    assert there.cache.get("judge", ["question"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "here"))
    Store(bucket).clear_caches()
    assert there.cache.get("judge", ["question"]) == {}
