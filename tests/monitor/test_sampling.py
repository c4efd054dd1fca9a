"""Which sessions are scored, and what each stands for."""

import json
import sys
from pathlib import Path

import pytest

import spanvet
from sdk.listener import Listener, run_script
from spanvet import sampling
from spanvet.checks import Budget
from support import ROOT, START_NS, Call, cli, load, request, span, sql, turn, verdicts

sys.path.append(str(ROOT))
from benchmarks import sampling as benchmark

HOUR = 3_600_000
NAMES = [f"s{number}" for number in range(240)]


def evaluate(*checks, **options):
    Path("spanvet.yaml").write_text(json.dumps({"checks": checks}))
    return spanvet.evaluate(**options)


def quick(sample, **more):
    return {"name": "quick", "type": "budget", "max_latency": "1s", "sample": sample, **more}


def weights(name="quick"):
    return dict(sql(f"SELECT session_id, weight FROM scores WHERE check_name = '{name}'"))


def drawn(share, names=NAMES):
    return {name for name in names if sampling.draw(name) < share}


def marked(spans, state):
    for one in spans:
        one.trace_state = state
    return spans


def by_session(name, threshold):
    return f"other=1,ot=rv:{sampling.randomness(name):014x};th:{threshold}"


def test_the_draw_is_the_start_of_the_sha_256_and_high_numbers_are_kept():
    assert f"{sampling.randomness('hello'):014x}" == "2cf24dba5fb0a3"
    assert sampling.threshold(0.25) == 0xC0000000000000
    assert drawn(0.1) == {name for name in NAMES if sampling.randomness(name) >= sampling.threshold(0.1)}


def test_an_edited_rate_scores_only_what_it_adds_and_mends_the_weights():
    load([one for name in NAMES for one in turn(name)])
    assert evaluate(quick("10%")).sessions_scored == len(drawn(0.1))
    assert weights() == dict.fromkeys(drawn(0.1), 10)
    assert evaluate(quick("50%"), sample="25%").sessions_scored == len(drawn(0.25) - drawn(0.1))
    assert weights() == dict.fromkeys(drawn(0.25), 4)
    later = [f"later{number}" for number in range(60)]
    load([one for name in later for one in turn(name, at=HOUR)])
    evaluate(quick(0.1))
    assert weights() == dict.fromkeys(drawn(0.25), 4) | dict.fromkeys(drawn(0.1, later), 10)
    evaluate(quick(None))
    assert weights() == dict.fromkeys([*NAMES, *later], 1)
    assert sql("SELECT DISTINCT check_version FROM scores") == [(Budget(max_latency="1s").version,)]


def test_suspicious_sessions_are_drawn_more_often_and_weigh_less():
    calls = {name: [Call("get_order", failed=True)] for name in NAMES[:20]} | {name: ["drop"] for name in NAMES[20:40]}
    load([one for name in NAMES for one in turn(name, calls=calls.get(name, []))])
    evaluate(quick({"rate": "10%", "suspicious": "50%"}), {"type": "tool_not_called", "tool": "drop"})
    assert weights() == dict.fromkeys(drawn(0.1), 10) | dict.fromkeys(drawn(0.5, calls), 2)


def test_a_retried_error_keeps_the_weight_of_the_sample_that_drew_it():
    load([one for name in NAMES[:40] for one in turn(name)])
    Path("own.py").write_text("import os\ndef ready(session):\n    return os.path.getsize('ready') == 0\n")
    check = {"name": "quick", "type": "python", "function": "own.py:ready"}
    assert evaluate(check | {"sample": 0.5}).checks[0].counts["error"] == len(drawn(0.5, NAMES[:40]))
    Path("ready").touch()
    assert evaluate(check | {"sample": 0.1}).checks[0].counts["error"] == 0
    assert weights() == dict.fromkeys(drawn(0.5, NAMES[:40]), 2)


def test_cases_are_never_sampled():
    left_out = min(set(NAMES) - drawn(0.5))
    load(marked(turn(left_out), "ot=th:0"))
    Path("cases.jsonl").write_text(json.dumps({"id": "one", "session_id": left_out}))
    assert evaluate(quick({"rate": "1%", "daily_cap": 1}), cases="cases.jsonl").cases["pass"] == 1
    assert weights() == {left_out: 1}
    assert "never sampled" in cli("eval", "--cases", "cases.jsonl", "--sample", "5%").stderr


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        (quick(10), "such as 10% or 0.1"),
        (quick({"rate": "50%", "suspicious": "10%"}), "at least the `rate`"),
        (quick({"cap": 5}), "daily_cap"),
        ({"type": "not", "check": quick("5%")}, "on the outer one"),
    ],
)
def test_a_mistaken_sample_is_explained(check, expected):
    load(turn("s"))
    with pytest.raises(spanvet.SpanvetError, match=expected):
        evaluate(check)


def traffic(hours, each=40, prefix="h"):
    times = [(f"{prefix}{hour}-{n}", (hour + n / each) * HOUR) for hour in hours for n in range(each)]
    return [span("run", {"gen_ai.operation.name": "invoke_agent", "session.id": n}, at=(at, at + 1)) for n, at in times]


def by_part_of_day():
    part = f"(epoch(start_time) - {START_NS // 10**9 - 48 * 3600})::INT // 21600"
    return sql(f"SELECT count(*), sum(weight) FROM scores GROUP BY {part} ORDER BY {part}")


def test_a_cap_is_spent_evenly_and_a_rerun_adds_nothing():
    check, day = quick({"daily_cap": 120}), -48
    for hour in range(day, day + 24, 6):
        load(traffic(range(hour, hour + 6)))
        evaluate(check)
        assert len(weights()) == min((hour - day + 6) * 5, 119)
    load(traffic([day + 24], each=1))
    evaluate(check)
    first = weights()
    *parts, _ = by_part_of_day()
    assert sum(count for count, _ in parts) == 120
    assert all(18 <= count <= 42 and 150 < total < 330 for count, total in parts)
    Path(".spanvet/scoring.json").unlink()
    assert evaluate(check).sessions_scored == 0
    assert weights() == first


def test_a_whole_day_under_a_cap_is_its_lowest_draws_and_latecomers_have_a_chance():
    check, hours = quick({"daily_cap": 50}), range(-48, -24)
    load(traffic(hours, each=10) + traffic([-24], each=1))
    evaluate(check)
    ranked = sorted((f"h{hour}-{n}" for hour in hours for n in range(10)), key=sampling.draw)
    expected = dict.fromkeys(ranked[:50], 1 / sampling.draw(ranked[50])) | {"h-24-0": 1}
    assert weights() == pytest.approx(expected)
    load(traffic(hours, each=10, prefix="late"))
    evaluate(check)
    ranked = sorted([*ranked, *(f"late{hour}-{n}" for hour in hours for n in range(10))], key=sampling.draw)
    late = {name: 1 / sampling.draw(ranked[50]) for name in ranked[:50] if name.startswith("late")}
    assert late and weights() == pytest.approx(expected | late)


def test_a_pass_that_can_draw_nothing_under_a_cap_changes_no_weight():
    check = quick({"daily_cap": 4})
    for service, each in (("big", 3), ("small", 1)):
        load(request(traffic(range(-240, -23, 4), each=each, prefix=service), service=service))
    evaluate(check)
    before = {name: weight for name, weight in weights().items() if weight > 1}
    evaluate(check, service="small")
    assert len(before) > 30 and weights().items() >= before.items()


def test_samples_that_share_the_draw_nest_and_others_multiply():
    load([one for name in drawn(0.25) for one in marked(turn(name), by_session(name, "c"))])
    lone = [marked(turn(None), "ot=th:8") for _ in range(60)]
    load(request([one for spans in lone for one in spans], "lone"))
    assert sql("SELECT DISTINCT service, weight, complete FROM sessions ORDER BY 1") == [
        ("lone", 2, True),
        ("shop", 4, True),
    ]
    for share, expected in [("10%", [("lone", 20), ("shop", 10)]), ("50%", [("lone", 4), ("shop", 4)])]:
        evaluate(quick(share))
        assert sql("SELECT DISTINCT service, weight FROM scores ORDER BY 1") == expected


@pytest.mark.parametrize("state", ["", "ot=th:0", "ot=th:zz", "ot=rv:00000000000000", "slot=th:8", "ot=oth:8"])
def test_a_tracestate_without_a_threshold_weighs_one(state):
    load(marked(turn("s"), state))
    assert sql("SELECT weight, complete, turns FROM sessions") == [(1, True, 1)]


def test_sampling_by_trace_leaves_turns_valid_and_sessions_open():
    refund = Call("refund_order", {"id": "A17"})
    load(
        marked(
            turn("s", "Refund it", "You get $41.", [refund]) + turn("s", calls=[Call("x", failed=True)], at=500),
            "ot=th:8",
        )
    )
    assert sql("SELECT weight, complete, turns, duration_ms, input_tokens FROM sessions") == [
        (None, False, *[None] * 3)
    ]
    assert sql("SELECT DISTINCT weight, complete, input_tokens FROM traces") == [(2, True, 100)]
    assert verdicts({"type": "tool_requires", "tool": "refund_order", "after": "get_order"})["s"][0] == "unknown"
    errors = {"type": "budget", "max_tool_errors": 0}
    whole, turns, *backward = evaluate(
        errors | {"name": "whole"},
        errors | {"level": "trace"},
        {"type": "grounded", "level": "trace"},
        {"type": "arg_from", "level": "trace", "tool": "refund_order", "arg": "id"},
    ).checks
    assert (whole.counts["fail"], whole.rate, whole.unweighted) == (1, None, 1)
    assert (turns.rate.value, weights("budget")) == (0.5, {"s": 2})
    assert [(c.counts["pass"], c.counts["unknown"], c.rate) for c in backward] == [(1, 1, None)] * 2
    assert "whole: the rate leaves out 1 verdict" in cli("eval").stdout


AGENT = """
    from opentelemetry import trace
    spanvet.init(service="shop", sample="25%", trace_openai=False)
    tracer = trace.get_tracer("app")

    @spanvet.agent
    def reply(message):
        return "Done."

    for number in range(240):
        with tracer.start_as_current_span("POST /chat"):
            tracer.start_span("check the password").end()
            with spanvet.session(f"s{number}"):
                reply("Hello")
        with tracer.start_as_current_span("framework", attributes={"session.id": f"s{number}"}):
            reply("Bye")
        spanvet.end_session(f"s{number}")
        reply("No session")
"""


def import_from(script, tmp_path):
    listener = Listener()
    try:
        run_script(tmp_path / "agent.py", script, default_port=listener.port)
    finally:
        listener.close()
    Path("sent").mkdir()
    for number, sent in enumerate(listener.requests):
        Path(f"sent/{number}.pb").write_bytes(sent["bytes"])
    spanvet.import_files("sent")
    return listener


def test_the_agent_does_not_draw_again_what_was_drawn_by_trace(tmp_path):
    script = """
        from opentelemetry import trace
        spanvet.init(service="shop", sample="25%", trace_openai=False)
        for number in range(1, 41):
            caller = trace.SpanContext(number, 1, True, trace.TraceFlags(1), trace.TraceState([("ot", "th:8")]))
            with trace.use_span(trace.NonRecordingSpan(caller)), spanvet.session(f"s{number}"):
                spanvet.agent(lambda message: "Done.")("Hello")
    """
    import_from(script, tmp_path)
    assert sql("SELECT weight, count(*) FROM traces GROUP BY ALL") == [(2, 40)]


def test_the_agent_sends_whole_sessions_that_nest_with_a_check_s_sample(tmp_path):
    listener = import_from(AGENT, tmp_path)
    named = sql("SELECT session_id, turns, weight, complete FROM sessions WHERE session_id LIKE 's%'")
    assert set(named) == {(name, 2, 4, True) for name in drawn(0.25)}
    lone = sql("SELECT weight FROM sessions WHERE session_id NOT LIKE 's%'")
    assert 35 < len(lone) < 85 and set(lone) == {(4,)}
    assert len(listener.spans) == 6 * len(named) + len(lone)
    evaluate(quick("10%"))
    assert set(weights().values()) == {10} and drawn(0.1) <= weights().keys()


@pytest.mark.parametrize("scenario", [benchmark.SCENARIOS[index] for index in (2, 4, 6)], ids=lambda one: one.name)
def test_weighted_intervals_cover_the_true_rate(scenario):
    covered, mean, total = benchmark.measure(scenario, 400)
    assert covered >= 0.93
    assert mean == pytest.approx(benchmark.TRUE_RATE, abs=0.006)
    assert total == pytest.approx(scenario.sessions * (1 + scenario.most_turns) / 2, rel=0.03)
