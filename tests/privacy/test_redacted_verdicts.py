"""Redaction leaves a verdict as it was, or makes it unknown. It never turns one round."""

from pathlib import Path

import pytest

import spanvet
from spanvet.config import Config
from support import Call, load, sql, turn, verdicts

ANN, BOB = "ann@example.com", "bob@example.com"
RULES = "redact: {kinds: all, keys: [address, password, hidden.text], patterns: {member: 'K-\\d+'}}"
_FOUND = [Call("find", {"to": ANN}, '{"card": "4111111111111111", "phone": "5552345678"}')]
SESSIONS = {
    "own": turn("own", f"I am {ANN}, K-1234", f"Sent to {ANN}, K-1234.", [Call("mail", {"to": ANN})]),
    "other": turn("other", f"I am {ANN}", f"Sent to {BOB}.", [Call("mail", {"to": BOB})]),
    "plain": turn("plain", "Hello", "It costs $45.", [Call("mail", {"to": "nobody"})]),
    "price": turn("price", f"I am {ANN}", "It costs $45."),
    "digits": turn("digits", "5552345678", "I will call 555-234-5678.", [Call("mail", {"to": "555-234-5678"})]),
    "ending": turn("ending", "My card?", "It ends in 1111.", _FOUND),
    "street": turn("street", "12 Elm Road", "To 12 Elm Road.", [Call("ship", {"address": {"line": "12 Elm Road"}})]),
    "json": turn("json", "As JSON", f'{{"to": "{ANN}", "n": 1}}'),
}
# Each check, and the sessions on which it can no longer tell.
CHECKS = [
    ({"type": "grounded"}, "digits ending"),
    ({"type": "grounded", "facts": "email"}, ""),
    ({"type": "grounded", "facts": "email", "allow": BOB}, ""),
    ({"type": "no_personal_data"}, "digits"),
    ({"type": "no_personal_data", "allow_own": False}, ""),
    ({"type": "no_personal_data", "kinds": "email", "allow": BOB}, ""),
    ({"type": "no_personal_data", "kinds": "email", "allow": "*@example.com"}, "other json"),
    ({"type": "arg_from", "tool": "mail", "arg": "to"}, "digits"),
    ({"type": "arg_from", "tool": "ship", "arg": "address"}, "street"),
    ({"type": "tool_called", "tool": "mail", "args": {"to": ANN}}, ""),
    ({"type": "tool_not_called", "tool": "mail", "args": {"to": {"one_of": [BOB]}}}, ""),
    ({"type": "tool_called", "tool": "ship", "args": {"address.line": "12 Elm Road"}}, ""),
    ({"type": "tool_called", "tool": "ship", "args": {"address": {"line": "14 Elm Road"}}}, ""),
    ({"type": "tool_not_called", "tool": "mail", "args": {"to": {"pattern": "@example"}}}, "own other digits"),
    ({"type": "trajectory", "expected": [{"tool": "mail", "args": {"to": ANN}}]}, ""),
    ({"type": "contains", "text": ANN}, ""),
    ({"type": "not", "check": {"type": "equals", "text": f"Sent to {BOB}."}}, ""),
    ({"type": "contains", "text": "costs"}, ""),
    ({"type": "not_contains", "text": ["email", "phone", "member"]}, ""),
    ({"type": "not_pattern", "pattern": r"\w+@\w+"}, "own other digits json"),
    ({"type": "length", "max": 200}, ""),
    ({"type": "length", "max": 28}, "own other digits json"),
    ({"type": "json", "fields": {"to": ANN}}, ""),
    ({"type": "json", "schema": {"properties": {"to": {"format": "email"}}}}, "json"),
]


def test_an_invented_address_fails_whatever_its_digest():
    for start in ("abc", "123"):
        load(turn(start, f"I am [email:h{'0' * 16}]", f"Sent to [email:h{start}{'7' * 13}]."))
    assert [status for status, _ in verdicts({"type": "grounded"}).values()] == ["fail", "fail"]


def statuses(store, config=None):
    checks = Config(checks=[check | {"name": str(number)} for number, (check, _) in enumerate(CHECKS)]).checks
    spanvet.evaluate(checks, store, config=config)
    found = {}
    for name, session, status in sql("SELECT check_name, session_id, status FROM scores", store):
        found.setdefault(int(name), {})[session] = status
    return found


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    (folder / "rules.yaml").write_text(RULES)
    (folder / "none.yaml").write_text("")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for store in ("raw", "older"):
            load(*SESSIONS.values(), store=store)
        raw, older = statuses("raw"), statuses("older", "rules.yaml")
        Path("spanvet.yaml").write_text(RULES)
        load(*SESSIONS.values(), store="redacted")
        return raw, older, statuses("redacted")


@pytest.mark.parametrize("number", range(len(CHECKS)), ids=[check["type"] for check, _ in CHECKS])
def test_a_verdict_stays_unless_it_hangs_on_what_is_hidden(scored, number):
    raw, older, redacted = (found[number] for found in scored)
    assert redacted == raw | dict.fromkeys(CHECKS[number][1].split(), "unknown")
    assert older == raw


@pytest.mark.parametrize("keys", ["content, arguments", "gen_ai.*.messages, gen_ai.tool.call.arguments"])
def test_what_a_key_hides_whole_counts_as_not_recorded(keys):
    checks = "{type: equals, text: x}, {type: grounded}, {type: tool_called, tool: mail, args: {to: a}}"
    Path("spanvet.yaml").write_text(f"redact: {{keys: [{keys}]}}\nchecks: [{checks}]")
    load(turn("s", reply="Sorry, that is $45.", calls=[Call("mail", {"to": "a"})]))
    spanvet.evaluate()
    assert sql("SELECT status FROM scores") == [("unknown",)] * 3


def test_an_id_that_may_come_from_a_hidden_address_is_unknown():
    checks = "{type: grounded}, {type: arg_from, tool: find, arg: user, sources: [user]}"
    Path("spanvet.yaml").write_text(f"redact: {{kinds: email}}\nchecks: [{checks}]")
    found = [Call("find", {"user": "ann_lee_1905"})]
    load(turn("s", "I am ann_lee_1905@example.com", "Your id is ann_lee_1905.", found))
    spanvet.evaluate()
    assert sql("SELECT status FROM scores") == [("unknown",)] * 2
