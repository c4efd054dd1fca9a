"""`spanvet serve` scores sessions as they finish."""

import json
import time
from pathlib import Path

import psutil

import spanvet
from ingest.kit import post, serving
from monitor.outside import endpoint, eventually
from spanvet.config import Config
from spanvet.monitor import continuous
from spanvet.sessions import catch_up
from spanvet.store import Store
from support import load, request, span, sql, turn

LOOKUP = {"name": "lookup", "type": "tool_called", "tool": "get_order"}
JUDGE = {"name": "judge", "type": "python", "function": "own.py:judge", "layer": "judge"}
YEAR = 365 * 86_400_000
OWN = """
import pathlib, time

def judge(session):
    with open("judged", "a") as log:
        print(session.session_id, file=log)
    while pathlib.Path("hold").exists():
        time.sleep(0.05)
    return not pathlib.Path("down").exists() or 1 / 0
"""


def scores(name="lookup"):
    return dict(sql(f"SELECT session_id, status FROM scores WHERE check_name = '{name}'"))


def judged():
    return sorted(Path("judged").read_text().split()) if Path("judged").exists() else []


def end(session, at):
    return [span("end_session", {"session.id": session, "spanvet.session.ended": True}, at=(at, at))]


class Worker:
    """The worker's rounds, in this process and at any time that the test chooses."""

    def __init__(self, *checks):
        Path("own.py").write_text(OWN)
        self.store = Store(create=True)
        self.arrivals = continuous.Arrivals(self.store, 300)
        known_batch = self.store.spans.refresh().last_batch()
        self.jobs = continuous.scorings(self.store, Config(checks=list(checks)).checks, 300, known_batch)

    def round(self, seconds_later=0):
        items = catch_up(self.store)
        idle_batch = self.arrivals.idle_batch(time.time() + seconds_later, items.progress("spans"))
        self.progress = continuous.Progress(items.folder.name, items.version, idle_batch)
        for job in self.jobs:
            job.run(self.progress, lambda: False)


def test_a_session_waits_until_it_is_idle_by_arrival_or_has_ended():
    worker = Worker(LOOKUP)
    lone = turn(None)
    load(turn("old", at=-YEAR) + turn("ahead", at=YEAR) + turn("ended") + end("ended", 500) + lone + turn(None)[:-1])
    worker.round()
    assert scores().keys() == {"ended", lone[0].trace_id.hex()}
    assert sql("SELECT turns FROM sessions WHERE session_id = 'ended'") == [(1,)]
    worker.round(301)
    assert len(scores()) == 5
    load(turn("ended", calls=["get_order"], at=900))
    worker.round()
    assert "ended" not in scores()
    worker.round(301)
    assert scores()["ended"] == "pass"


def test_in_a_backlog_a_session_is_idle_only_if_nothing_came_soon_after_what_is_rebuilt():
    load(turn("a"))
    store = Store()
    rebuilt = catch_up(store).progress("spans")
    load(turn("a", at=900))
    arrivals, later = continuous.Arrivals(store, 300), time.time() + 301
    last = store.spans.refresh().last_batch()
    assert arrivals.idle_batch(later, rebuilt) == 0
    assert arrivals.idle_batch(later, last) == last


def test_a_restart_neither_skips_nor_repeats_and_a_judge_leaves_the_past_to_eval():
    load(turn("past"))
    worker = Worker(LOOKUP, JUDGE)
    load(turn("first"))
    worker.round(301)
    load(turn("waiting"))
    worker.round()
    load(turn("meanwhile"))
    Worker(LOOKUP, JUDGE).round(301)
    assert judged() == ["first", "meanwhile", "waiting"]
    assert len(scores()) == 4
    edited = JUDGE | {"service": "shop"}
    worker = Worker(LOOKUP, edited)
    load(turn("last"))
    worker.round(301)
    assert judged() == ["first", "last", "meanwhile", "waiting"]
    assert spanvet.evaluate(Config(checks=[edited]).checks).sessions_scored == 4


def test_an_error_is_tried_again_after_a_pause(monkeypatch):
    worker = Worker(JUDGE)
    Path("down").touch()
    load(turn("a"))
    worker.round(301)
    Path("down").unlink()
    load(turn("b"))
    worker.round(301)
    assert (scores("judge"), judged()) == ({"a": "error", "b": "pass"}, ["a", "b"])
    due_at = worker.jobs[0].due_at(worker.progress)
    monkeypatch.setattr(continuous.time, "time", lambda: due_at)
    worker.round()
    assert (scores("judge"), judged()) == ({"a": "pass", "b": "pass"}, ["a", "a", "b"])
    assert worker.jobs[0].due_at(worker.progress) is None


def test_serve_scores_exports_follows_its_config_and_is_not_held_up_by_a_slow_check():
    Path("own.py").write_text(OWN)
    Path("hold").touch()
    with endpoint() as backend:
        config = {"idle": "1s", "checks": [LOOKUP, JUDGE], "export": {"url": backend.url}}
        Path("serve.yaml").write_text(json.dumps(config))
        with serving("--config", "serve.yaml") as server:
            post(server.http_port, request(turn("a")))
            eventually(judged)
            post(server.http_port, request(turn("b", calls=["get_order"])))
            eventually(lambda: scores() == {"a": "fail", "b": "pass"})
            assert spanvet.evaluate(Config(checks=[LOOKUP]).checks).sessions_scored == 0
            assert scores("judge") == {}
            Path("hold").unlink()
            eventually(lambda: len(scores("judge")) == 2)

            Path("serve.yaml").write_text("checks: [{type: tool_caled}]")
            assert any("tool_caled" in line for line in server.stderr)
            post(server.http_port, request(turn("c")))
            eventually(lambda: "c" in scores("judge"))

            Path("serve.yaml").write_text(json.dumps(config | {"checks": [LOOKUP | {"name": "new"}]}))
            eventually(lambda: len(scores("new")) == 3)
            eventually(lambda: sum(body.count(b"gen_ai.evaluation.result") for *_, body in backend.taken) == 9)
            (worker,) = psutil.Process(server.pid).children()
            server.kill()
            eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert judged() == ["a", "b", "c"]
