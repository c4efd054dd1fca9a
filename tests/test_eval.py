"""`spanvet eval`: what it scores, what it prints, and how it reports mistakes."""

import json
import random
from pathlib import Path

import pytest

from spanvet.stats.rates import clustered, wilson
from support import Call, cli, load, request, sql, turn, verdicts

LOOKUP = "{name: lookup, type: tool_called, tool: get_order}"


def configure(*checks):
    Path("spanvet.yaml").write_text("checks:\n" + "".join(f"  - {check}\n" for check in checks))


def evaluate(*options):
    result = cli("eval", "--format", "json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_it_prints_rates_with_intervals_and_the_first_failures():
    load([span for number in range(10) for span in turn(f"s{number}", calls=["get_order"] * (number < 8), at=number)])
    configure(LOOKUP)
    lines = cli("eval").stdout.splitlines()
    assert lines[0] == "10 sessions, 10 scored now."
    assert lines[4].split() == ["lookup", "session", "80.0%", "49.0%", "to", "94.3%", "8", "2"]
    assert [line.split()[:2] for line in lines if line.startswith("  fail")] == [["fail", "s8:"], ["fail", "s9:"]]


def test_only_new_sessions_changed_sessions_and_edited_checks_are_scored():
    load(turn("a") + turn("b"))
    configure(LOOKUP, "{name: none, type: budget, max_tool_errors: 0, step: nothing}")
    assert [evaluate()["sessions_scored"] for _ in range(2)] == [2, 0]
    load(turn("a", calls=["get_order"], at=500) + turn("c"))
    assert sql("SELECT session_id FROM scores") == [("b",)]
    assert evaluate()["sessions_scored"] == 2
    configure(LOOKUP.replace("}", ", description: Looks first}"))
    assert evaluate()["sessions_scored"] == 0
    for check, passes in [(LOOKUP.replace("get_order", "other"), 0), (LOOKUP, 1)]:
        configure(check)
        assert evaluate()["sessions_scored"] == 3
        assert sql("SELECT count(*), count(DISTINCT check_version), count_if(status = 'pass') FROM scores") == [
            (3, 1, passes)
        ]


def test_a_trace_that_moves_into_a_session_leaves_no_score_behind():
    *children, root = turn(None, attributes={"gen_ai.conversation.id": "s"})
    configure(LOOKUP)
    for spans, expected in [(children, (root.trace_id.hex(), "unknown")), ([root], ("s", "fail"))]:
        load(spans)
        evaluate()
        assert sql("SELECT session_id, status FROM scores") == [expected]


def test_each_level_has_its_own_subjects():
    load(turn("s", calls=[Call("a", failed=True), "b"]) + turn("s", at=500))
    budget = "type: budget, max_tool_errors: 0"
    configure(f"{{name: s, {budget}}}", f"{{name: t, level: trace, {budget}}}", f"{{name: u, kind: tool, {budget}}}")
    evaluate()
    assert sql(
        "SELECT level, trace_id IS NOT NULL, span_id IS NOT NULL, status FROM scores ORDER BY check_name, start_time"
    ) == [
        ("session", False, False, "fail"),
        ("trace", True, False, "fail"),
        ("trace", True, False, "pass"),
        ("step", True, True, "fail"),
        ("step", True, True, "pass"),
    ]


def test_samples_nest_and_each_session_has_the_weight_of_the_largest():
    load([span for number in range(300) for span in turn(f"s{number}")])
    configure(LOOKUP)
    found = []
    for share in ("10%", "0.5", "10%"):
        evaluate("--sample", share)
        found.append(dict(sql("SELECT session_id, weight FROM scores")))
    assert 15 < len(found[0]) < 45 and found[0].keys() < found[1].keys()
    assert (set(found[0].values()), set(found[1].values()), found[2]) == ({10}, {2}, found[1])


def test_a_window_and_a_service_choose_sessions():
    day = 86_400_000
    load(turn("first") + turn("second", at=day) + turn("third", at=2 * day), request(turn("other", at=day), "travel"))
    configure(LOOKUP)
    assert evaluate("--since", "2027-01-02", "--until", "2027-01-03T00:00Z", "--service", "shop")["sessions"] == 1
    assert sql("SELECT session_id FROM scores") == [("second",)]
    later_then_earlier = [evaluate("--since", f"2027-01-0{day}")["sessions_scored"] for day in (3, 4, 2)]
    assert [*later_then_earlier, evaluate()["sessions_scored"]] == [1, 0, 1, 1]


def test_a_check_that_applies_to_nothing_says_so():
    load(turn("s"))
    configure(LOOKUP.replace("}", ", service: shpo}"))
    assert "lookup checked nothing: its filter" in cli("eval").stdout


def test_cases_score_their_sessions_and_forget_checks_that_they_lose():
    load(turn("a", calls=["get_order"]) + turn("b") + turn("unnamed"))
    rows = [f"- {{id: one, session_id: {name}, checks: [{LOOKUP}]}}\n" for name in ("a", "b", "absent")]
    Path("cases.yaml").write_text("".join(rows))
    assert evaluate("--cases", "cases.yaml")["cases"] == {"pass": 1, "fail": 1, "unknown": 1, "error": 0, "skipped": 0}
    Path("cases.yaml").write_text("".join(rows).replace("name: lookup", "name: renamed"))
    evaluate("--cases", "cases.yaml")
    assert sql("SELECT case_id, session_id, check_name FROM scores ORDER BY 2") == [
        ("one", "a", "renamed"),
        ("one", "b", "renamed"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("checks:\n  - name: x\n    type: tool_caled\n", ["line 3", "Did you mean 'tool_called'?", "trajectory"]),
        ("checks:\n  - type: tool_called\n    tool: a\n    timse: 1\n", ["line 4", "unknown key 'timse'", "'times'"]),
        ("checks:\n\n  - {type: tool_requires, tool: a}\n", ["line 3", "'after' is missing"]),
        ("checks:\n  - {type: grounded,\n     level: turn}\n", ["line 3", "'step', 'trace' or 'session'"]),
        ("checks:\n  - {type: grounded}\n  - {type: grounded}\n", ["line 3", "2 checks are named 'grounded'"]),
        ("check: []\n", ["line 1", "Did you mean 'checks'?"]),
        ("checks:\n  - {type: grounded\n", ["not valid YAML", "line 2"]),
        ("prices:\n  m: {input: free, output: 1}\n", ["line 2", "prices.m.input", "number"]),
        ("attributes:\n  sesion: x\n", ["line 2", "Did you mean 'session'?"]),
        ("checks: []\nchecks: []\n", ["line 2", "duplicate key"]),
        ("- a\n", ["line 1", "mapping"]),
        (
            "a: &a [x, x, x, x, x, x, x, x]\n"
            + "".join(f"{b}: &{b} [{f'*{a}, ' * 8}]\n" for a, b in zip("abcdefghi", "bcdefghij", strict=True)),
            ["aliases"],
        ),
        ("checks: " + "[" * 2000, ["nested too deeply"]),
    ],
    ids=range(13),
)
def test_a_mistake_in_the_config_gets_the_file_the_line_and_the_choices(text, expected):
    load(turn("s"))
    Path("spanvet.yaml").write_text(text)
    result = cli("eval")
    assert result.exit_code == 2
    assert [part for part in ["spanvet.yaml", *expected] if part not in result.stderr] == [], result.stderr


def test_letter_case_dates_and_padded_ids_mean_what_they_say():
    load(turn("s", calls=[Call("book", {"day": "2027-01-08", "room": "007"})]))
    configure("{Name: x, Type: Tool-Called, TOOL: book, Level: Trace, args: {day: 2027-01-08, room: 007}}")
    assert evaluate()["checks"][0]["counts"]["pass"] == 1


@pytest.mark.parametrize(
    "options", [["--since", "last week"], ["--sample", "10"], ["--cases", "none.jsonl"], ["--config", "none.yaml"]]
)
def test_a_bad_option_names_its_value(options):
    load(turn("s"))
    configure(LOOKUP)
    result = cli("eval", *options)
    assert result.exit_code == 2 and options[1] in result.stderr


def test_wilson_s_interval():
    interval = wilson(0.8, 10)
    assert (interval.low, interval.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)


@pytest.mark.parametrize("sessions", [20, 200])
def test_intervals_cover_the_true_rate_when_a_session_s_turns_agree(sessions):
    rng, covered = random.Random(sessions), 0
    for _ in range(1000):
        units = []
        for _ in range(sessions):
            weight, turns, chance = rng.choice([1, 1, 4]), rng.randint(1, 8), rng.choice([0.3, 0.95, 0.95, 1])
            units.append((weight * sum(rng.random() < chance for _ in range(turns)), weight * turns, weight**2 * turns))
        passed, decided, squares = map(sum, zip(*units, strict=True))
        pp, pd, dd = (sum(unit[i] * unit[j] for unit in units) for i, j in [(0, 0), (0, 1), (1, 1)])
        rate = clustered(passed=passed, decided=decided, pp=pp, pd=pd, dd=dd, most=decided**2 / squares)
        covered += rate.low <= 0.8 <= rate.high
    assert covered >= 930


def test_a_later_pass_looks_only_at_the_sessions_that_changed(monkeypatch):
    from spanvet.checks.scoring import Scorer

    check, looked_at, score = {"type": "tool_called", "tool": "get_order"}, [], Scorer.score
    load(turn("first"), turn("second"))
    verdicts(check)
    monkeypatch.setattr(
        Scorer, "score", lambda self, rows, *more: looked_at.append(len(rows)) or score(self, rows, *more)
    )
    verdicts(check)
    load(turn("third"))
    assert len(verdicts(check)) == 3
    assert looked_at == [1]
