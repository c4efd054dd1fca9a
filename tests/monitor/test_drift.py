"""`spanvet drift`, from spans to alarms."""

import json
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import spanvet
from monitor.traffic import LOOKUP, bad_release, configure, day, send
from spanvet import sampling
from support import Call, cli, load, run_tool, sql, turn


def metric(report, name):
    return next(metric for metric in report.metrics if metric.name == name)


@pytest.mark.parametrize("change", [["--change-at", 20], []])
def test_the_workload_alarms_on_its_release_and_only_then(shared, change):
    run_tool("workload.py", "traffic", "--lean", "--sessions", 3000, *change)
    spanvet.import_files("traffic/otlp")
    configure()
    result = cli("drift", "--format", "json")
    alarms = json.loads(result.stdout)["alarms"]
    assert (result.exit_code, bool(alarms)) == (bool(change), bool(change))
    for alarm in alarms[:1]:
        assert "lookup-first" in alarm["metric"]
        assert (alarm["causes"][0]["field"], alarm["causes"][0]["value"]) == ("service.version", "2.0")
        assert "2026-12-21T00:00:00Z" <= alarm["began"] < alarm["raised"] < "2026-12-27T00:00:00Z"


def test_one_release_is_one_group_led_by_the_check():
    def describe(when, rng):
        options = bad_release(when, rng)
        return options | {"tokens": (300, 3) if options else (100, 10)}

    configure()
    send(0, 12, describe)
    report = spanvet.drift()
    ((lead, others),) = report.groups()
    assert (lead.metric, lead.direction, lead.origin, lead.began) == (
        "lookup-first pass rate",
        "worse",
        "agent",
        day(8),
    )
    assert {alarm.metric: alarm.direction for alarm in others} == {
        "input tokens per session": "worse",
        "cost per session": "worse",
        "sessions that call get_order": "changed",
        "output tokens per session": "better",
    }
    rates = "SELECT avg(score) FROM scores GROUP BY start_time >= '2025-01-09' ORDER BY min(start_time)"
    assert [(lead.before.value,), (lead.after.value,)] == [pytest.approx(row) for row in sql(rates)]
    failed = {name for (name,) in sql("SELECT session_id FROM scores WHERE status = 'fail'")}
    assert [example.session_id in failed for example in lead.examples_before + lead.examples_after] == [
        0,
        0,
        0,
        1,
        1,
        1,
    ]
    assert sql("SELECT id, began, causes[1].value FROM alarms WHERE follows IS NULL") == [(lead.id, day(8), "2.0")]


def test_results_do_not_depend_on_how_often_it_ran_and_an_alarm_ends_with_the_rollback():
    def rolled_back(when, rng):
        return bad_release(when, rng) if when < 11 else {}

    configure()
    seen = []
    for since, until in [(0, 7), (7, 10), (10, 11), (11, 15)]:
        send(since, until, rolled_back)
        seen.append([alarm.id for alarm in spanvet.drift().alarms[:1]])
    send(0, 15, rolled_back, store="once")
    often, once = spanvet.drift(), spanvet.drift("once")
    assert often == once
    (past,) = (alarm for alarm in often.past_alarms if alarm.check)
    assert seen == [[], [past.id], [past.id], []]
    assert past.state == "recovered" and day(11) < past.ended < day(13)
    assert [alarm.id for alarm in spanvet.drift(until=day(10)).alarms[:1]] == [past.id]
    assert sql("SELECT DISTINCT state FROM alarms") == [("recovered",)]
    assert cli("drift").exit_code == 0


def test_late_sessions_move_an_alarm_but_it_keeps_its_id():
    configure()
    send(0, 11, bad_release)
    first = spanvet.drift().alarms[0]
    send(8, 9, lambda *_: {"version": "2.0", "fails": 1}, per_day=200, tag="late")
    second = spanvet.drift().alarms[0]
    assert second.id == first.id and second.raised < first.raised


def test_accepting_ends_the_group_and_the_next_change_alarms_again():
    configure()
    send(0, 12, bad_release)
    lead = spanvet.drift().alarms[0]
    refused = cli("drift", "--accept", "nope")
    assert refused.exit_code == 2 and lead.id in refused.stderr
    assert cli("drift", "--accept", lead.id).exit_code == 0
    assert sql("SELECT state, ended FROM alarms WHERE check_name IS NOT NULL") == [("accepted", day(12))]
    send(12, 14, bad_release)
    assert spanvet.drift().state == "steady"
    send(14, 16, lambda *_: {"version": "3.0", "fails": 0.95})
    later = spanvet.drift().alarms[0]
    assert (later.causes[0].value, later.began) == ("3.0", day(14)) and later.id != lead.id
    assert later.before.value == pytest.approx(0.63, abs=0.05)
    assert spanvet.drift(accept=True).alarms == []


def test_an_edited_check_is_a_new_series():
    configure()
    send(0, 6)
    assert metric(spanvet.drift(), "lookup-first pass rate").baseline.value > 0.9
    configure(checks=[LOOKUP | {"after": "ask_manager"}])
    send(6, 9)
    report = spanvet.drift()
    assert (report.alarms, report.past_alarms, metric(report, "lookup-first pass rate").baseline.value) == ([], [], 0)


def test_services_are_apart_and_the_demo_and_cases_are_left_out():
    configure()
    send(0, 11, bad_release, service="spanvet-demo")
    assert spanvet.drift().alarms[0].service == "spanvet-demo"
    send(0, 11)
    send(6, 11, lambda *_: {"fails": 0.5}, service="travel")
    never = {"name": "lookup-first", "type": "tool_called", "tool": "never"}
    cases = [{"id": f"c{n}", "session_id": f"s-{n}", "service": "shop", "checks": [never]} for n in range(300, 360)]
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    Path("none.yaml").touch()
    spanvet.evaluate(cases="cases.jsonl", config="none.yaml", service="shop")
    report = spanvet.drift()
    assert (report.services, report.alarms, report.past_alarms) == (["shop", "travel"], [], [])
    assert sql("SELECT count(*) FROM alarms") == [(0,)]


def test_sampling_that_favours_failures_is_weighed_out():
    def describe(when, rng):
        name = f"chat-{when}"
        fails, is_kept = rng.random() < 0.1, sampling.draw(name) < 0.25
        state = f"ot=th:c;rv:{sampling.randomness(name):014x}" if when >= 5 and not fails else ""
        return None if state and not is_kept else {"session": name, "fails": fails, "trace_state": state}

    configure()
    send(0, 10, describe, per_day=200)
    report = spanvet.drift()
    assert sql("SELECT avg(score) < 0.75, max(weight) FROM scores WHERE start_time >= '2025-01-06'") == [(True, 4)]
    assert (report.alarms, report.past_alarms) == ([], [])
    for name in ("lookup-first pass rate", "sessions that call get_order"):
        assert metric(report, name).recent.value == pytest.approx(0.9, abs=0.02)


def test_a_new_tool_tool_errors_and_scores_are_watched():
    def describe(when, rng):
        late = [Call("search", failed=True, at=(0, 900))] if when >= 5 else []
        return {"calls": ["get_order", *late], "reply": "word " * (5 if when >= 5 else 50)}

    Path("own.py").write_text(
        "import spanvet\n@spanvet.check\ndef wordy(session):\n    return len(session.traces[0].output) / 1000\n"
    )
    configure(checks=[], python="own.py", drift={"ignore": "latency*"})
    send(0, 7, describe)
    assert {alarm.metric: alarm.direction for alarm in spanvet.drift().alarms} == {
        "wordy score": "worse",
        "sessions with a tool error": "worse",
        "sessions that call search": "changed",
        "reply length": "changed",
    }


def test_a_pinned_baseline_is_what_later_traffic_is_held_to():
    send(0, 9, lambda when, _: {"fails": 0.6 if when < 2 or when >= 6 else 0.02})
    configure(drift={"baseline": {"since": "2025-01-03", "until": "2025-01-07"}})
    report = spanvet.drift()
    assert (report.alarms[0].before.sessions, report.past_alarms) == (240, [])
    configure(drift={"baseline": {"since": "2024-01-01", "until": "2024-02-01"}})
    assert "pinned baseline" in spanvet.drift().metrics[0].note


def test_too_little_data_and_missing_values_say_so():
    configure()
    Path(".spanvet").mkdir()
    assert cli("drift").stdout == "Not enough data: no finished session is stored yet.\n"
    send(0, 1, lambda *_: {"tokens": (None, None)})
    result = cli("drift")
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, "Not enough data yet to tell a change from chance.")
    send(1, 4, lambda *_: {"tokens": (None, None)})
    report = spanvet.drift()
    tokens = metric(report, "input tokens per session")
    assert (report.state, tokens.state, tokens.note) == ("steady", "not enough data", "no session has a value")
    assert spanvet.drift(until=day(3)).until == day(3) - timedelta(minutes=24, milliseconds=-121)


class Embedder(BaseHTTPRequestHandler):
    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        vectors = [[float(word in text) for word in ("refund", "parcel", "password")] for text in texts]
        body = json.dumps({"data": [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_new_kind_of_question_is_a_change_of_traffic():
    def describe(when, rng):
        return {"user": f"My {rng.choice(['refund', 'parcel', *['password'] * 2 * (when >= 8)])}, number {when}"}

    send(0, 11, describe)
    with HTTPServer(("127.0.0.1", 0), Embedder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        configure(embeddings={"model": "m", "base_url": f"http://127.0.0.1:{server.server_port}", "retries": 0})
        report = spanvet.drift()
        server.shutdown()
    ((lead, _),) = report.groups()
    assert (lead.metric, lead.origin, lead.before.value) == ("questions unlike earlier ones", "traffic", 0)
    topics = [one.name.partition(" (")[2] for one in report.metrics if one.name.startswith("questions on topic")]
    assert sorted(topics) == ["parcel, number)", "refund, number)"]
    send(11, 12, describe)
    assert "was not looked at" in spanvet.drift().notes[0]


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"drift": {"false_alarms": 5}}, "drift.false_alarms"),
        ({"drift": {"baseline": {"since": "7d", "until": "2025-01-01"}}}, "not a date"),
        ({"drift": {"baseline": {"since": "2025-02-01", "until": "2025-01-01"}}}, "an hour after"),
        ({"drift": {"session_url": "javascript:{session}"}}, "session_url"),
        ({"objectives": [{"check": "lookup", "target": "99%"}]}, "The checks are: lookup-first"),
        ({"objectives": [{"check": "lookup-first", "target": "100%"}]}, "objectives[0].target"),
    ],
)
def test_bad_settings_are_named(sections, expected):
    Path(".spanvet").mkdir()
    configure(**sections)
    result = cli("drift")
    assert result.exit_code == 2 and expected in result.stderr


def test_the_report_says_how_a_rate_of_turns_is_taken_and_which_service_it_missed():
    configure(checks=[LOOKUP | {"level": "trace"}])
    send(0, 3, per_day=25)
    assert "each session's own" in metric(spanvet.drift(), "lookup-first pass rate").note
    assert "Only the service shpo was looked for" in spanvet.drift(service="shpo").notes[0]


def test_a_turn_that_ends_before_it_starts_has_no_latency():
    sessions = [turn(f"s{n}", at=n * 3_600_000) for n in range(6)]
    for spans in sessions[:3]:
        del spans[:-1]
        spans[0].end_time_unix_nano = spans[0].start_time_unix_nano - 10**6
    load([span for spans in sessions for span in spans])
    latency = metric(spanvet.drift(), "latency per turn").recent
    assert latency.value == pytest.approx(102) and latency.sessions <= 3
