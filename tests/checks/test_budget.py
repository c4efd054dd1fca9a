import pytest
from pydantic import ValidationError

from spanvet.checks import All, Budget
from support import Call, load, span, sql, turn, verdicts


def budget(**settings):
    return verdicts({"type": "budget", **settings})["s"]


def test_a_time_at_the_limit_is_within_it():
    for ms in (300, 700, 15_000):
        load([span("invoke_agent a", {"gen_ai.operation.name": "invoke_agent", "session.id": str(ms)}, at=(0, ms))])
    for ms in (300, 700, 15_000):
        assert verdicts({"type": "budget", "max_latency": f"{ms}ms"})[str(ms)][0] == "pass"


def test_turns_cannot_be_counted_inside_a_check_on_one_turn():
    with pytest.raises(ValidationError, match="`max_turns` needs the level session"):
        All(level="trace", checks=[Budget(max_turns=1)])


@pytest.fixture
def two_turns():
    """Turns of 121 ms and 102 ms, a minute apart."""
    load(turn("s", calls=["get", Call("pay", failed=True, agent="billing")]), turn("s", at=60_000, tokens=(200, 20)))


@pytest.mark.parametrize(
    ("key", "reached", "lower", "reason"),
    [
        ("max_latency", "223ms", "0.2 s", "latency: 0.223 s, over the limit of 0.2 s"),
        ("max_duration", "60.102s", "1m", "duration: 60.102 s, over the limit of 60 s"),
        ("max_turns", 2, 1, "turns: 2, over the limit of 1"),
        ("max_tokens", 330, 329, "tokens: 330, over the limit of 329"),
        ("max_input_tokens", 300, 299, "input tokens: 300, over the limit of 299"),
        ("max_output_tokens", 30, 29, "output tokens: 30, over the limit of 29"),
        ("max_cost_usd", 0.000063, 0.00006, "cost: $0.000063, over the limit of $0.00006"),
        ("max_model_calls", 2, 1, "model calls: 2, over the limit of 1"),
        ("max_tool_calls", 2, 1, "tool calls: 2, over the limit of 1"),
        ("max_tool_errors", 1, 0, "tool errors: 1, over the limit of 0"),
        ("max_error_rate", 0.25, "10%", "error rate: 25%, over the limit of 10%"),
    ],
)
def test_each_limit(two_turns, key, reached, lower, reason):
    assert budget(**{key: reached})[0] == "pass"
    assert budget(**{key: lower}) == ("fail", reason)


def test_a_turn_a_step_and_an_agent(two_turns):
    assert [status for status, _ in budget(level="trace", max_latency="110ms")] == ["fail", "pass"]
    assert budget(step="get", max_latency="5ms") == [("fail", "latency: 0.008 s, over the limit of 0.005 s")]
    assert [status for status, _ in budget(kind="agent", max_tokens=200)] == ["pass", "fail"]
    assert budget(agent="billing", max_latency="1s", max_tool_calls=1) == (
        "pass",
        "latency: 0.008 s, within 1 s; tool calls: 1, within 1",
    )


def test_the_failed_call_is_the_evidence(two_turns):
    assert budget(max_tool_errors=0, max_tokens=999) == ("fail", "tool errors: 1, over the limit of 0")
    assert sql("SELECT unnest(evidence) FROM scores") == sql("SELECT span_id FROM tool_calls WHERE failed")


def test_the_known_part_can_only_break_a_limit():
    load(turn("s"), turn("s", at=1000, tokens=(None, None)))
    assert budget(max_tokens=100) == ("fail", "tokens: at least 110, over the limit of 100")
    assert budget(max_tokens=999)[0] == "unknown"
    assert budget(max_cost_usd=1) == ("unknown", "cost: a model call has no price or no token count")


def test_a_failed_attempt_without_usage_costs_nothing():
    spans = turn("s")
    load([*spans, span("chat", {"gen_ai.operation.name": "chat"}, parent=spans[-1], failed=True)])
    assert budget(max_tokens=110)[0] == "pass"
    assert budget(max_model_errors=0) == ("fail", "model errors: 1, over the limit of 0")


def test_missing_spans():
    load(turn("s", calls=[Call("pay", failed=True)])[:-1])
    assert budget(max_tool_calls=5) == ("unknown", "tool calls: spans are missing")
    assert budget(max_tool_errors=0)[0] == "fail"
    assert budget(max_error_rate="1%")[0] == "unknown"
    assert budget(step="pay", max_latency="1s")[0][0] == "pass"


def test_a_model_that_is_not_traced_is_not_free():
    tool, _, root = turn("s", calls=["get"])
    load([tool, root])
    assert budget(max_cost_usd=1) == ("unknown", "cost: the spans show no model call")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a limit"),
        ({"max_latency": 5}, "Write a number and a unit"),
        ({"max_error_rate": 5}, "less than 1"),
        ({"max_turns": 1, "level": "trace"}, "needs the level session"),
    ],
)
def test_bad_limits(settings, message):
    with pytest.raises(ValidationError, match=message):
        Budget(**settings)
