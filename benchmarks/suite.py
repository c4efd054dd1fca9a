"""A test suite whose agent answers at once, so that `spanvet run` is all that takes time."""

import json

from benchmarks.harness import expect
from benchmarks.stores import command

_AGENT = """
import spanvet

@spanvet.tool(read_only=True)
def get_order(order_id):
    return {"order_id": order_id}

@spanvet.agent
def answer(message):
    return f"Order {get_order(message)['order_id']} has shipped."
"""


def same_checks(_order):
    return {"expected_tools": "get_order", "must_contain": "shipped"}


def own_arguments(order):
    return {"checks": [{"type": "tool_called", "tool": "get_order", "args": {"order_id": order}}]}


def run_cases(folder, count, expected=same_checks):
    (folder / "app.py").write_text(_AGENT)
    (folder / "suite.yaml").write_text("agent: app:answer")
    rows = (json.dumps({"id": f"A{n}", "input": f"A{n}", **expected(f"A{n}")}) for n in range(count))
    (folder / "cases.jsonl").write_text("\n".join(rows))
    ran = command(folder, "run", "cases.jsonl", "--config", "suite.yaml")
    expect(ran.output["counts"]["pass"], count, "cases that pass")
    return ran
