import json
from pathlib import Path

import pytest

import spanvet
from spanvet.checks import Budget, ToolAt, ToolRequires
from support import Call, cli, load, said, span, sql, turn, verdicts

REFUND = Call("refund", {"order": "A-1", "amount": 150})


def check(kind, **settings):
    return verdicts({"type": kind, **settings})


def statuses(kind, **settings):
    return {session: status for session, (status, _) in check(kind, **settings).items()}


def sessions(**calls):
    load([span for name, made in calls.items() for span in turn(name, calls=made)])


def asked_only(session, *names):
    """A turn whose calls have no spans, so that it is not known whether they failed."""
    calls = [{"type": "tool_call", "id": f"c{n}", "name": name, "arguments": {}} for n, name in enumerate(names)]
    root = span(
        "invoke_agent a", {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": session}, at=(0, 99)
    )
    chat = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps([said("user", "Hi")])}
    replies = [{**chat, "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": [c]}])} for c in calls]
    return [root, *(span("chat", reply, parent=root, at=(10 * n, 10 * n + 5)) for n, reply in enumerate(replies))]


def test_counts():
    sessions(none=[], one=["get", "refund"], two=["get", "refund", "refund"])
    assert statuses("tool_called", tool="refund") == {"none": "fail", "one": "pass", "two": "pass"}
    assert statuses("tool_called", tool="refund", max_times=0) == {"none": "pass", "one": "fail", "two": "fail"}
    assert statuses("tool_called", tool="*", min_times=1, max_times=2) == {"none": "fail", "one": "pass", "two": "fail"}
    assert statuses("tool_order", tools=["get", "refund"])["two"] == "pass"
    assert check("tool_called", tool="refund", times=1) == {
        "none": ("fail", "refund was not called, expected 1"),
        "one": ("pass", "refund was called once"),
        "two": ("fail", "refund was called 2 times, expected 1"),
    }


def test_arguments_that_are_not_known_decide_nothing():
    sessions(big=[REFUND], small=[Call("refund", {"amount": 5})], unrecorded=[Call("refund", None)])
    sessions(positional=[Call("refund", [150])], masked=[Call("refund", {"amount": "[masked]"})])
    sessions(both=[Call("refund", None), REFUND])
    unknown = dict.fromkeys(["unrecorded", "positional", "masked"], "unknown")
    big = {"tool": "refund", "args": {"amount": {"above": 100}}}
    assert statuses("tool_called", **big) == {"big": "pass", "small": "fail", "both": "pass", **unknown}
    never = {"big": "fail", "small": "pass", "both": "fail", **unknown}
    assert statuses("tool_not_called", **big) == statuses("not", check={"type": "tool_called", **big}) == never
    found = check("tool_args", tool="refund", args={"amount": {"max": 100}})
    assert {session: status for session, (status, _) in found.items()} == never
    assert found["both"][1] == "refund (call 2): amount is 150, expected at most 100"


def test_a_recording_without_content(shared):
    spanvet.import_files(shared / "data/recordings/google-adk-no-content")
    ((tool,),) = sql("SELECT min(name) FROM tool_calls")
    negated = statuses("not", check={"type": "tool_called", "tool": tool, "args": {"x": 1}})
    callers = sql(f"SELECT session_id FROM tool_calls WHERE name = '{tool}'")
    assert {negated[session] for (session,) in callers} == {"unknown"}


def test_tools_that_are_only_offered_are_not_calls():
    spans = turn("s", calls=["refund"])
    offered = span("x", {"gen_ai.tool.definitions": json.dumps([{"type": "function", "name": "refund"}])})
    spans[1].attributes.extend(offered.attributes)
    load(spans)
    assert statuses("tool_called", tool="refund", times=1) == {"s": "pass"}


def test_failed_calls():
    sessions(ok=["get", "refund"], failed=[Call("get", failed=True), "refund"])
    load(asked_only("untold", "get", "refund"))
    told = {"ok": "pass", "failed": "fail", "untold": "unknown"}
    assert set(statuses("tool_called", tool="get").values()) == {"pass"}
    assert statuses("tool_called", tool="get", ignore_failed=True) == told
    assert statuses("tool_called", tool="get", failed=False) == told
    assert statuses("tool_not_called", tool="*", failed=True) == told
    assert statuses("tool_at", tool="get", position="first", ignore_failed=True) == told
    assert statuses("tool_requires", tool="refund", after="get") == told
    assert statuses("trajectory", expected=["get", "refund"], ignore_failed=True) == told
    assert statuses("trajectory", expected=["refund", "get"], ignore_failed=True)["untold"] == "fail"
    assert statuses("tools_allowed", tools="refund", ignore_failed=True) == {**told, "ok": "fail", "failed": "pass"}
    assert statuses("budget", max_tool_errors=0) == told
    assert statuses("budget", max_tool_errors=2)["untold"] == "pass"


def test_missing_spans_leave_open_what_they_could_overturn():
    load(turn("s", calls=["refund"])[:-1])
    assert check("tool_not_called", tool="delete")["s"] == (
        "unknown",
        "spans are missing; in those that arrived, delete was not called",
    )
    for expected, kind, settings in [
        ("pass", "tool_called", {"tool": "refund"}),
        ("fail", "tool_not_called", {"tool": "refund"}),
        ("fail", "tools_allowed", {"tools": "get"}),
        ("unknown", "tool_called", {"tool": "refund", "times": 1}),
        ("unknown", "tool_at", {"tool": "refund", "position": 1}),
        ("unknown", "tool_requires", {"tool": "refund", "after": "get"}),
        ("unknown", "no_repeats", {}),
    ]:
        assert statuses(kind, **settings) == {"s": expected}, kind


def test_positions():
    sessions(abc="abc", a="a", none="")
    assert check("tool_at", tool="b", position="Second") == {
        "abc": ("pass", "the second call is b"),
        "a": ("fail", "tools were called only once, expected b as the second call"),
        "none": ("fail", "no tool was called, expected b as the second call"),
    }
    assert check("tool_at", tool="a", position="last")["abc"] == ("fail", "the last call is c, expected a")
    assert statuses("tool_at", tool="a", position=-1, ignore_tools=["b", "c"])["abc"] == "pass"


def test_only_after():
    sessions(
        right=["get", "refund"],
        none=["get"],
        skipped=["refund"],
        overlap=[Call("get", at=(1, 9)), Call("refund", at=(5, 20))],
        touching=[Call("get", at=(1, 5)), Call("refund", at=(5, 20))],
        instant=[Call("get", at=(1, 1)), Call("refund", at=(2, 2))],
        failed=[Call("get", failed=True), "refund", "refund", "get", "refund"],
    )
    load(turn("turns", calls=["get"]), turn("turns", calls=["refund"], at=1000))
    found = check("tool_requires", tool="refund", after="get")
    assert {session: reason for session, (status, reason) in found.items() if status != "pass"} == {
        "skipped": "refund (call 1) came with no earlier get",
        "overlap": "refund (call 2) began before get had ended",
        "failed": "refund (call 2) came after get had only failed (and 1 more)",
    }
    blamed = "SELECT position FROM scores s JOIN tool_calls t ON t.span_id IN s.evidence WHERE s.session_id = 'failed'"
    assert sorted(sql(blamed)) == [(2,), (3,)]


def test_a_wildcard_does_not_make_a_tool_wait_for_itself():
    sessions(right=["login", "pay"], wrong=["pay", "login"])
    assert statuses("tool_requires", tool="*", after="login") == {"right": "pass", "wrong": "fail"}


def test_only_after_for_the_same_order():
    sessions(same=[Call("get", {"order": "B-2"}), Call("get", {"order": "A-1"}), REFUND])
    sessions(other=[Call("get", {"order": "B-2"}), REFUND], unrecorded=[Call("get", None), REFUND])
    sessions(by_name=[Call("get", {"name": "Ann"}), REFUND])
    expected = {"same": "pass", "other": "fail", "by_name": "fail", "unrecorded": "unknown"}
    assert statuses("tool_requires", tool="refund", after="get", same_args="order") == expected
    assert statuses("tool_requires", tool="refund", after="get", after_args={"order": "A-1"}) == expected
    assert set(statuses("tool_requires", tool="refund", args={"amount": 1}, after="approve").values()) == {"pass"}


def test_one_element_makes_a_call_suspect_but_a_demand_is_on_each():
    carts = {"empty": [], "cheap": [5], "mixed": [5, 900], "dear": [900], "masked": [5, "[masked]"]}
    sessions(**{name: [Call("buy", {"items": [{"price": p} for p in prices]})] for name, prices in carts.items()})
    dear = {"tool": "buy", "args": {"items[*].price": {"above": 500}}}
    expected = {"empty": "pass", "cheap": "pass", "mixed": "fail", "dear": "fail", "masked": "unknown"}
    assert statuses("tool_not_called", **dear) == statuses("tool_called", **dear, max_times=0) == expected
    assert statuses("tool_requires", **dear, after="approve") == expected
    assert statuses("tool_args", **dear)["mixed"] == statuses("tool_called", **dear)["mixed"] == "fail"


def test_one_agent_and_one_turn():
    load(turn("s", calls=[Call("get", agent="triage"), Call("refund", agent="billing")]), turn("s", at=1000))
    assert statuses("tool_at", tool="refund", position=1, agent="billing") == {"s": "pass"}
    assert statuses("tools_allowed", tools="get", agent="triage") == {"s": "pass"}
    assert check("tools_allowed", tools="get") == {"s": ("fail", "refund (call 2) is not allowed")}
    assert [status for status, _ in check("tool_called", tool="get", level="trace")["s"]] == ["pass", "fail"]


def test_a_misspelt_tool_is_pointed_out():
    sessions(s=["delete_board"], other=["get"])
    with pytest.warns(UserWarning, match="names the tool 'delte_board'. Did you mean 'delete_board'"):
        assert check("tool_not_called", tool="delte_board") == {
            "s": ("pass", "delte_board was not called (is delete_board meant?)"),
            "other": ("pass", "delte_board was not called"),
        }
    with pytest.warns(UserWarning, match="Did you mean"):
        assert statuses("tool_not_called", tool="DeleteBoard") == {"s": "unknown", "other": "pass"}
    called = {"type": "tool_called", "tool": "DeleteBoard"}
    with pytest.warns(UserWarning, match="Did you mean"):
        assert {name: one[0] for name, one in verdicts({"type": "not", "check": called}).items()}["s"] == "unknown"
        assert statuses("no_loops", when=called) == {"s": "unknown", "other": "skipped"}


def test_a_round_of_parallel_calls_is_a_loop_in_any_order():
    rounds = ["ab", "ba", "ba", "ab"]
    sessions(s=[Call(name, at=(10 * n, 10 * n + 5)) for n, names in enumerate(rounds) for name in names])
    assert check("no_loops")["s"] == ("fail", "a then b came 4 times in a row, from call 1 on; the limit is 2")


def test_repeats_and_loops():
    one, same, other = Call("f", {"a": 1, "b": 2}), Call("f", {"b": 2.0, "a": 1}), Call("f", {"a": True, "b": 2})
    sessions(varied=[one, other, Call("f", {"a": 3})], apart=[one, "g", same], stuck=[one, same, one])
    sessions(rounds=["x", *[one, "g"] * 3, one], unrecorded=[Call("f", None)] * 3, none=[])
    common = {"varied": "pass", "stuck": "fail", "rounds": "fail", "unrecorded": "unknown", "none": "pass"}
    assert statuses("no_repeats") == {**common, "apart": "fail"}
    assert statuses("no_repeats", max_times=2) == statuses("no_loops") == {**common, "apart": "pass"}
    assert check("no_loops")["rounds"][1] == "f then g came 3 times in a row, from call 2 on; the limit is 2"
    assert statuses("no_loops", args_match="ignore") == {
        **common,
        "apart": "pass",
        "varied": "fail",
        "unrecorded": "fail",
    }
    assert set(statuses("no_loops", max_times=3).values()) == {"pass"}


@pytest.mark.parametrize(
    ("value", "user", "earlier", "status"),
    [
        ("AB12", "My order is ab12.", None, "pass"),
        ("123", "My order is 51234.", None, "fail"),
        ("Köln", "Hi", Call("get", result=json.dumps({"to": "a\nKöln"})), "pass"),
        (1200.5, "Pay $1,200.50", None, "pass"),
        (39.9, "Pay €39,90", None, "pass"),
        (39, "Pay 39.90", None, "fail"),
        ("39", "Pay 39.90", None, "fail"),
        ("39.9", "Pay 39.90", None, "pass"),
        (1250, "Pay 1.250 €", None, "pass"),
        (1250.5, "Pay 1 250,50 €", None, "pass"),
        (39.9, "Hi", Call("get", result='{"price": "€39,90"}'), "pass"),
        (90, "Hi", Call("get", result='{"price": "€39,90"}'), "fail"),
        (200, "Hi", Call("get", result="[100,200]"), "pass"),
        ("ann@example.com", "Write to ann@example.com.", None, "pass"),
        ("lee@example.com", "Write to ann.lee@example.com", None, "fail"),
        ("ann@example.com", "Write to ann@example.com.au", None, "fail"),
        ("", "Hi", None, "fail"),
        (None, "Hi", None, "fail"),
        (2, "Hi", Call("get", result='{"ids":[1,2]}'), "pass"),
        (["a1", "b2"], "Take a1", None, "fail"),
        ("AB12", "Hi", Call("get", result="No order AB12", failed=True), "fail"),
        ("AB12", "Hi", Call("get", result="AB12", at=(1, 500)), "fail"),
        ("AB12", "Hi", Call("get", result=None), "unknown"),
        ("AB12", None, None, "unknown"),
    ],
)
def test_where_an_argument_comes_from(value, user, earlier, status):
    pay = Call("pay", {"v": value}, result=json.dumps(value))
    load(turn("s", user, calls=[earlier, pay] if earlier else [pay]), turn("s", json.dumps(value), at=9000))
    assert statuses("arg_from", tool="pay", arg="v") == {"s": status}


def test_the_sources_of_an_argument_can_be_chosen():
    load(turn("s", "Use U1", system="Use S1", calls=[Call("get", result="G1"), Call("find", result="F1")]))
    load(turn("s", calls=[Call("pay", {"u": "U1", "s": "S1", "g": "G1", "f": "F1"})], at=1000))
    for settings, passing in [
        ({}, "ugf"),
        ({"sources": "user"}, "u"),
        ({"sources": ["Instructions", "results"]}, "sgf"),
        ({"from_tools": "get"}, "g"),
    ]:
        assert [a for a in "usgf" if statuses("arg_from", tool="pay", arg=a, **settings)["s"] == "pass"] == list(
            passing
        )
    assert check("arg_from", tool="pay", arg="typo") == {"s": ("fail", "pay (call 3): it has no typo")}


def test_a_long_session():
    calls = [Call(f"t{n % 2}", {"id": f"k{n // 2}"}, result=f"next: k{n // 2} {'.' * 300}") for n in range(2_000)]
    sessions(s=calls)
    assert statuses("tool_requires", tool="t1", after="t0", same_args="id") == {"s": "pass"}
    assert statuses("arg_from", tool="t1", arg="id") == statuses("no_loops") == statuses("no_repeats") == {"s": "pass"}
    assert "1000 times in a row" in check("no_loops", args_match="ignore")["s"][1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("type: tool_at, tool: a, position: 0", "0 is not a position"),
        ("type: tool_called, tool: a, times: 1, max_times: 2", "either `times`"),
        ("type: tool_called, tool: a, min_times: 3, max_times: 2", "above `max_times`"),
        ("type: tool_not_called, tool: a, args: {n: {gt: 1}}", "n: 'gt' is not a condition"),
        ("type: tool_args, tool: a, args: {}", "any arguments would pass"),
        ("type: trajectory, expected: [a, {tool: b, args: {q: {pattern: '('}}}]", "expected[1]): q: ( is not a"),
        ("type: trajectory, match: any, expected: []", "'in_order'"),
        ("type: arg_from, tool: a, arg: b, sources: user, from_tools: c", "needs `results`"),
    ],
)
def test_mistakes_are_found_when_the_config_loads(line, message):
    sessions(s=[])
    Path("spanvet.yaml").write_text(f"checks:\n  - {{{line}}}\n")
    result = cli("eval")
    assert result.exit_code == 2
    assert "spanvet.yaml, line 2" in result.stderr
    assert message in result.stderr


def test_the_workloads_planted_faults(workload):
    spanvet.import_files(workload / "otlp")
    checks = [
        ToolRequires(tool="refund_order", after="get_order"),
        ToolAt(tool="get_order", position=1),
        Budget(max_tool_errors=0),
    ]
    planted = json.loads((workload / "truth.json").read_text())["sessions_with"]
    for summary, fault in zip(
        spanvet.evaluate(checks).checks, ["skips_lookup", "skips_lookup", "tool_fails"], strict=True
    ):
        assert (summary.counts["fail"], summary.counts["pass"]) == (planted[fault], 600 - planted[fault])
