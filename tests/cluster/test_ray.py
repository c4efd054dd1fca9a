"""`spanvet eval --ray`. The slow tests need the extra `ray`."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import spanvet
from chat_server import MODEL, chat_server
from cluster.ray_cluster import RayCluster, free_port, wait_for
from ingest.kit import post, serving
from support import cli, load, sql, turn

# It notes each call on a node, and hangs in the first call that finds a trap set for its node.
OWN_CHECKS = """
import os, pathlib, threading, time
import spanvet
from limits import MOST_TURNS

CLIENT = threading.Lock()  # as a real client, it cannot be pickled
WORDS = pathlib.Path(__file__).with_name("words.txt").read_text().split()

@spanvet.check(uses="words.txt")
def short(session):
    print("a stray line")
    if node := os.environ.get("NODE"):
        call = f"{os.getpid()} {session.session_id}\\n"
        with CLIENT, open(node + ".calls", "a") as calls:
            calls.write(call)
        if os.path.exists(node + ".trap"):
            os.remove(node + ".trap")
            pathlib.Path(node + ".caught").write_text(call)
            time.sleep(600)
    return len(session.traces) <= MOST_TURNS

def plain(trace):
    if trace.turn == 3:
        raise KeyError("third")
    return not any(word in (trace.output or "") for word in WORDS)
"""
CHECKS = """
python: checks.py
checks:
  - {name: lookup-first, type: tool_requires, tool: refund_order, after: get_order}
  - {name: no-invented-facts, type: grounded, level: trace}
  - {name: sampled, type: length, unit: words, max: 20, sample: {rate: 20%, suspicious: 60%}}
  - {name: capped, type: budget, max_tool_errors: 0, sample: {daily_cap: 5}}
  - {name: plain, type: python, function: "checks.py:plain", level: trace, sample: 30%}
  - {name: by-query, type: sql, query: "SELECT session_id FROM tool_calls WHERE name = 'refund_order'"}
"""
SCORES = "SELECT * EXCLUDE (scored_at) FROM scores ORDER BY check_name, case_id, session_id, trace_id"


def write_checks():
    files = {"checks.py": OWN_CHECKS, "limits.py": "MOST_TURNS = 2", "words.txt": "refund", "spanvet.yaml": CHECKS}
    for name, text in files.items():
        Path(name).write_text(text)


def summary_of(process):
    printed, errors = process.communicate(timeout=900)
    assert process.returncode == 0, errors
    return json.loads(printed)


def alone(*options):
    return json.loads(cli("eval", "--format", "json", *options).stdout)


def refusal(process):
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 2 and "Traceback" not in errors, errors
    return errors


def rounded(summary):
    """Weights are added up in the order of the files."""
    return json.loads(json.dumps(summary), parse_float=lambda number: round(float(number), 10))


@pytest.mark.slow
def test_two_receivers_on_s3_and_two_nodes_score_as_one_process_does_though_a_worker_and_a_node_die(bucket, workload):
    with serving("--store", bucket) as first, serving("--store", bucket) as second, ThreadPoolExecutor(4) as pool:
        files = sorted((workload / "otlp").iterdir())
        answers = pool.map(lambda n: post([first, second][n % 2].http_port, files[n].read_bytes()), range(len(files)))
        assert {answer.status for answer in answers} == {200}
    write_checks()
    spanvet.import_files(workload / "otlp", "local")
    expected = alone("--store", "local")

    def caught(node):
        Path(f"{node}.trap").touch()
        note = Path(f"{node}.caught")
        return wait_for(lambda: note.exists() and note.read_text().split(), lambda: running.communicate(timeout=1), 600)

    with RayCluster() as cluster:
        cluster.add_node(NODE=str(Path("head").absolute()))
        other = cluster.add_node(NODE=str(Path("other").absolute()))
        running = cluster.evaluating("--store", bucket)
        with ThreadPoolExecutor(2) as pool:  # each node is inside a task, and stays there until it is killed
            hung = list(pool.map(caught, ["head", "other"]))
        os.kill(int(hung[0][0]), signal.SIGKILL)
        cluster.kill(other)
        assert rounded(summary_of(running)) == rounded(expected)
    assert sql(SCORES, bucket) == sql(SCORES, "local")
    assert len({weight for (weight,) in sql("SELECT weight FROM scores", bucket)}) > 3
    calls = [line.split() for line in Path("head.calls").read_text().splitlines()]
    for killed, session in hung:
        assert any(worker != killed and called == session for worker, called in calls)
    assert len({session for _, session in calls}) > 500


@pytest.mark.slow
def test_cases_and_judges_are_scored_as_without_a_cluster_and_the_cap_holds():
    write_checks()
    for store in ("local", "shared"):
        load([span for n in range(30) for span in turn(f"s{n}", f"Question {n}", at=1000 * n)], store=store)
        load(turn("s1", at=100) + turn("s1", at=300), store=store)
    own = [[{"type": "contains", "text": "Done" if n % 3 else f"No {n}"}] for n in range(10)]
    Path("cases.yaml").write_text(json.dumps([{"id": n, "session_id": f"s{n}", "checks": own[n]} for n in range(10)]))
    with (
        chat_server(lambda _: {"reasoning": "Fine.", "steps": [], "verdict": "pass"}) as server,
        RayCluster() as cluster,
    ):
        judge = {**server.settings, "max_output_tokens": 200, "concurrency": 1}
        config = {"judge": judge, "python": "checks.py", "checks": [{"type": "helpful"}]}
        Path("spanvet.yaml").write_text(json.dumps(config | {"prices": {MODEL: {"input": 1, "output": 10}}}))
        cluster.add_node(2, NODE=str(Path("head").absolute()))
        summary_of(cluster.evaluating("--store", "shared", "--cases", "cases.yaml"))
        assert len(server.requests) == 5  # the others failed a cheaper check on a node
        assert set(Path("head.calls").read_text().split()[1::2]) == {f"s{n}" for n in range(10)}
        capped = summary_of(cluster.evaluating("--store", "shared", "--max-judge-cost", "0.03"))
        assert capped["spent"]["cost_usd"] <= 0.03 and 0 < capped["checks"][0]["unscored"] < 25
        assert capped["spent"]["calls"] == len(server.requests) - 5
        alone("--store", "local", "--cases", "cases.yaml")
        assert alone("--store", "local", "--max-judge-cost", "0.03") == capped
    verdicts = "SELECT check_name, case_id, session_id, status, reason, weight FROM scores ORDER BY ALL"
    assert sql(verdicts, "shared") == sql(verdicts, "local")


@pytest.mark.slow
def test_a_node_that_cannot_do_the_work_says_why(bucket):
    write_checks()
    load(turn("s"), store=bucket)
    source = Path(spanvet.__file__).parent
    (other := shutil.copytree(source, Path("other/spanvet").absolute())).joinpath("more.py").write_text("NEW = 1")
    (none := Path("none").absolute()).mkdir()
    (none / "spanvet.py").write_text("raise ModuleNotFoundError(\"No module named 'spanvet'\")")
    with RayCluster() as cluster:
        cluster.add_node(0)
        assert "Cannot join the Ray cluster" in refusal(cluster.evaluating("--store", bucket, RAY_AUTH_TOKEN="another"))
        for variables, expected in [
            ({"PYTHONPATH": str(none)}, "No module named 'spanvet'. Install spanvet"),
            ({"PYTHONPATH": str(other.parent)}, "Install the same on every node"),
            ({"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, f"cannot read the store {bucket}"),
        ]:
            node = cluster.add_node(**variables)
            said = refusal(cluster.evaluating("--store", bucket))
            assert expected in said and "-secret" not in said
            cluster.kill(node)
        assert sql(SCORES, bucket) == []
        cluster.add_node()
        Path("checks.py").write_text(OWN_CHECKS.replace('(uses="words.txt")', ""))
        assert "under `uses`" in refusal(cluster.evaluating("--store", bucket))
        Path("checks.py").write_text(OWN_CHECKS.replace('print("a stray line")', "os._exit(1)"))
        assert "died in each of 4 tries" in refusal(cluster.evaluating("--store", bucket))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "expected"), [("127.0.0.1:{}", "No Ray cluster answers at"), ("local", "is no Ray address")]
)
def test_an_address_with_no_cluster_is_refused(address, expected):
    load(turn("s"))
    Path("spanvet.yaml").write_text("checks: [{type: grounded}]")
    result = cli("eval", "--ray", address.format(free_port()))
    assert result.exit_code == 2 and expected in result.stderr


def test_without_the_extra_it_gives_the_command_that_installs_it(monkeypatch):
    load(turn("s"))
    Path("spanvet.yaml").write_text("checks: [{type: grounded}]")
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli("eval", "--ray", "127.0.0.1:1")
    assert result.exit_code == 2 and 'pip install ".[ray]"' in result.stderr
