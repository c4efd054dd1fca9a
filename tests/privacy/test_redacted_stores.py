"""Nothing private reaches the disk, by any way in, and a slip with the config lets nothing in."""

import base64
import json
import tempfile
from pathlib import Path

import pytest

import spanvet
from ingest.kit import JSON, logs, post, serving
from spanvet.api.privacy import redaction
from support import Call, cli, key_values, load, request, span, sql, turn
from upkeep.kit import holding

MAIL = "canary@example.com"
RULES = "redact: {kinds: all, keys: [password, '*token*', user.id], patterns: {member: 'K-\\d+'}}\n"


def configure(text=RULES):
    Path("spanvet.yaml").write_text(text)


def everywhere():
    attributes = {
        "text": f"Hi\n{MAIL}",
        "number": 4111111111111111,
        "bytes": b"\xff " + MAIL.encode(),
        "list": [1, MAIL, MAIL.encode()],
        "map": {"inner": {"password": "canary"}},
        "db.password": "canary",
        "user.id": 41111111,
        "nested": json.dumps({"arguments": json.dumps({"password": "canary", "to": MAIL}).replace("@", "\\u0040")}),
        MAIL: True,
    }
    sent = span(f"mail {MAIL}", attributes)
    sent.status.message = sent.trace_state = f"to={MAIL}"
    sent.events.add(name=MAIL, attributes=key_values(attributes))
    sent.links.add(trace_id=b"1" * 16, span_id=b"1" * 8, trace_state=f"to={MAIL}", attributes=key_values(attributes))
    traces = request([sent, span("plain")], service=MAIL, scope=MAIL, resource=attributes)
    traces.resource_spans[0].scope_spans[0].scope.attributes.extend(key_values(attributes))
    bodies = [MAIL, {"password": "canary"}, MAIL.encode(), 4111111111111111]
    return traces, logs(*bodies, attributes=key_values(attributes), event_name=MAIL, severity_text=MAIL)


def leaks():
    encoded = [base64.b64encode(lead + MAIL.encode()).decode()[4:16] for lead in (b"", b"\xff ")]
    return {text: places for text in ["canary", "41111111", *encoded] if (places := holding(text))}


def test_an_import_leaves_nothing_in_any_place_that_text_can_be():
    load(*everywhere(), store="raw")
    assert holding("canary", "raw") >= {"tables/spans", "tables/logs"}
    configure()
    load(*everywhere())
    assert sql("SELECT (SELECT count(*) FROM spans), (SELECT count(*) FROM logs)") == [(2, 4)]
    assert leaks() == {}


def test_an_import_with_rules_spills_nothing_to_disk(monkeypatch):
    monkeypatch.setattr("spanvet.ingest.files.scratch._IN_MEMORY_BYTES", 10)
    spills, real = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda *given, **named: spills.append(1) or real(*given, **named))
    large = request([span("large", {"text": "x" * 100_000}) for _ in range(50)])
    load(large, store="raw")
    assert spills
    spills.clear()
    configure()
    assert load(large).spans == 50
    assert not spills


def test_a_receiver_follows_edits_at_once_and_takes_nothing_while_the_rules_have_a_mistake():
    traces, records = everywhere()
    thumb = json.dumps({"thumb": "down", "session_id": MAIL, "user": "canary", "comment": f"I am {MAIL}"}).encode()
    configure("")
    with serving() as server:
        port = server.http_port
        assert post(port, request([span("before")])).status == 200
        configure("redact: {kinds: emial}")
        assert post(port, traces).status == post(port, thumb, JSON, "/v1/feedback").status == 503
        configure(RULES + "checks: [{type: nonsense}]")
        assert post(port, traces).status == post(port, records, path="/v1/logs").status == 200
        Path("spanvet.yaml").unlink()
        assert post(port, request(turn(MAIL, MAIL))).status == post(port, thumb, JSON, "/v1/feedback").status == 200
        assert leaks() == {}
    assert sql("SELECT verdict FROM labels JOIN sessions USING (session_id)") == [("fail",)]
    assert leaks() == {}


def test_the_rules_hold_from_another_folder_and_go_only_by_a_reset(tmp_path, monkeypatch):
    configure()
    load(turn("first", "K-1"))
    (tmp_path / "elsewhere").mkdir()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("elsewhere")
        load(turn("second", MAIL), store=tmp_path / ".spanvet")
    configure("redact: {keys: password}")
    load(turn("third", MAIL))
    assert leaks() == {}
    assert "kept until `spanvet redact --reset`: the kinds email" in cli("redact").stdout
    assert cli("redact", "--reset").stdout == "Redacted from now on: the keys password.\n"
    load(turn("fourth", MAIL))
    assert "tables/spans" in holding(MAIL)


def test_trying_rules_keeps_none():
    configure("redact: {patterns: '.'}")
    assert cli("redact", "a").stdout.startswith("[text:h") and not Path(".spanvet").exists()
    assert "There is no store" in cli("redact", "--store", "typo").stderr
    Path(".spanvet").mkdir()
    assert cli("redact", "a").stdout.startswith("[text:h")
    configure("")
    assert not redaction().rules


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("redact: {kinds: [email, emial]}", "(redact.kinds[1]): unknown kind 'emial'. Did you mean 'email'?"),
        ("redaction: {kinds: all}", "unknown key 'redaction'. Did you mean 'redact'?"),
        ("redact: {key: password}", "Did you mean 'keys'?"),
        ("redact: true", "say what to redact"),
        ("redact:\nkinds: all", "line 2 (kinds): `redact:` must begin its line"),
        ("drift:\n  redact: all", "`redact:` must begin its line"),
        ("redact: {keys: ['.*token.*']}", "only `*` stands for other text"),
        ("redact: {patterns: ['(?<=no )\\d+']}", "no look-around"),
        ("redact: {patterns: ['\\d*']}", "matches an empty text"),
        ('redact: {patterns: ["\\bK"]}', "Put it in single quotes"),
        ("redact: {patterns: [{name: member, pattern: 'K-1'}]}", "'name' cannot label a pattern"),
        ("redact: {kinds: all", "not valid YAML"),
    ],
)
def test_a_mistake_stops_an_import_before_anything_is_stored(text, cause):
    configure(text)
    Path("sent.pb").write_bytes(request(turn("s", MAIL)).SerializeToString())
    result = cli("import", "sent.pb")
    assert result.exit_code == 2
    assert cause in result.stderr
    assert leaks() == {}


@pytest.mark.parametrize(
    "text",
    [
        "redact: {kinds: [email, card]}",
        "Redact:\n  KINDS: E-Mail, credit cards\n  keys:\n  patterns:",
        "redact: [emails, card_number]",
        '{"redact": "email address, card"}',
    ],
)
def test_rules_may_be_typed_in_several_ways(text):
    configure(text)
    assert redaction().rules.kinds == ("email", "card")


def test_broad_keys_leave_sessions_tools_tokens_and_cost_as_they_were():
    calls = [Call("find", {"name": "canary", "id": 1})]
    turns = [turn(name, calls=calls, at=at) for name in ("ann@example.com", "bob@example.com") for at in (0, 1000)]
    load(*turns, store="raw")
    configure("redact: {keys: ['*token*', '*name*', id, type, role, model]}")
    load(*turns)
    for query in (
        "SELECT service, turns, input_tokens, output_tokens, cost_usd FROM sessions",
        "SELECT kind, name FROM steps ORDER BY ALL",
        "SELECT model, input_tokens FROM model_calls",
        "SELECT input, output FROM traces",
    ):
        assert sql(query) == sql(query, "raw") != []
    assert not holding("ann@")
    assert leaks() == {}


def test_a_session_is_found_scored_and_forgotten_by_its_real_id():
    configure()
    load(turn(MAIL, reply="mine"), turn("other@example.com"))
    assert spanvet.get_session(MAIL).traces[0].output == "mine"
    Path("cases.jsonl").write_text(json.dumps({"session_id": MAIL, "gold": "mine"}))
    assert [case.status for case in spanvet.evaluate(cases="cases.jsonl").report.cases] == ["pass"]
    assert leaks() == {}
    assert cli("forget", MAIL).exit_code == 0
    assert sql("SELECT output FROM traces") == [("Done.",)]


def test_a_case_without_a_session_is_not_passed_over():
    configure()
    load(turn("s", reply="mine"))
    Path("cases.json").write_text(json.dumps([{"session_id": "s", "gold": "mine"}, {"input": "Hi", "gold": "mine"}]))
    assert "name no `session_id`" in cli("eval", "--cases", "cases.json").stderr


def test_a_key_that_hides_messages_hides_a_runs_turns_too():
    configure("redact: {keys: content}")
    Path("cases.json").write_text(json.dumps([{"id": "a", "input": "I am a canary", "gold": "Hello"}]))
    report = spanvet.run("cases.json", lambda text: "Hello canary", safe=True)
    assert [case.status for case in report.cases] == ["unknown"]
    assert leaks() == {}


def test_a_run_sends_the_real_text_judges_it_rightly_and_keeps_none_of_it():
    configure()
    got = []

    @spanvet.tool
    def mail(to):
        return "sent"

    def agent(text):
        got.append(text)
        if "crash" in text:
            raise ValueError(text)
        mail(MAIL)
        return {"output": f"I wrote to {MAIL}", "state": {"to": MAIL, "password": "canary"}}

    expected = {"type": "tool_called", "tool": "mail", "args": {"to": MAIL}}
    right = {"input": f"Write to {MAIL}", "gold": MAIL, "state": {"to": MAIL}, "checks": [expected]}
    cases = [right, right | {"id": "wrong", "gold": "canary@example.org"}, right | {"input": f"crash {MAIL}"}]
    Path("cases.json").write_text(json.dumps({"stubs": {"mail": "sent"}, "cases": cases}))
    report = spanvet.run("cases.json", agent)
    assert sorted(case.status for case in report.cases) == ["error", "fail", "pass"]
    assert f"Write to {MAIL}" in got
    assert "canary" not in repr([case.trials for case in report.cases])
    assert leaks() == {}
