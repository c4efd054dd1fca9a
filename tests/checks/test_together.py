"""Cases' checks that are evaluated as one give what each gives alone."""

import json
import random
from pathlib import Path

import spanvet
from spanvet.checks import together
from support import Call, load, sql, turn


def test_checks_of_one_form_give_each_session_its_own_verdict_and_reason(monkeypatch):
    rng = random.Random(5)

    def args():
        return {"id": rng.randrange(2)}

    def case(number):
        steps = [{"tool": rng.choice("ab"), "args": args()} for _ in range(2)]
        checks = [
            {"type": "trajectory", "expected": steps, "match": "unordered"},
            {"type": "tool_order", "tools": steps[:1]},
            {"type": "tool_args", "tool": "a", "args": args()},
            {"type": "not", "check": {"type": "tool_called", "tool": "a", "args": rng.choice([args(), None])}},
            {"type": "in_turn", "turn": 1, "check": {"type": "contains", "text": f"Reply {rng.randrange(2)}"}},
        ]
        return {"id": number, "session_id": f"s{number}", "checks": checks, "gold": f"Reply {number % 3}"}

    calls = [[Call(rng.choice("ab"), rng.choice([args(), args(), None])) for _ in range(2)] for _ in range(10)]
    spans = [span for n, own in enumerate(calls) for span in turn(f"s{n}", reply=f"Reply {n % 2}", calls=own)]
    Path("cases.yaml").write_text(json.dumps([case(number) for number in range(10)]))
    evaluated, by_form = [], together.by_form
    ways = {
        "joint": lambda checks, units: evaluated.extend(found := by_form(checks, units)) or found,
        "apart": lambda checks, units: [(checks[index], own) for index, own in units.items()],
    }
    for store, way in ways.items():
        monkeypatch.setattr(together, "by_form", way)
        load(spans, store=store)
        spanvet.evaluate(store=store, cases="cases.yaml")
    query = "SELECT * EXCLUDE (scored_at) FROM scores ORDER BY check_name, case_id"
    assert sql(query, "joint") == sql(query, "apart")
    assert len(evaluated) == 6
    assert {status for (status,) in sql("SELECT status FROM scores", "joint")} == {"pass", "fail", "unknown"}
