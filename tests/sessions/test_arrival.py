"""However spans arrive, the views and the scores end up the same."""

import json
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

import spanvet
from spanvet.sessions import progress
from spanvet.store import Store
from support import ROOT, load, request, said, span, sql, turn

VIEWS = ["sessions", "traces", "steps", "model_calls", "tool_calls", "messages"]
CONFIG = ROOT / "examples/support_agent/spanvet.yaml"


def contents(store):
    """The views, and beneath them the texts that only checks read."""
    connection = spanvet.connect(store)
    queries = [
        *(f"FROM {view}" for view in VIEWS),
        "SELECT * EXCLUDE (revision, batch) FROM stored.items",
        "SELECT * EXCLUDE (scored_at) FROM scores",
    ]
    return [connection.sql(f"{query} ORDER BY ALL").fetchall() for query in queries]


@st.composite
def traffic(draw):
    """Requests of one span each. Turns overlap, repeat words, lose spans and disagree about their session."""
    sessions, words, sent = st.sampled_from(["a", "a", "b", None]), st.sampled_from(["yes", "no", "$5"]), []
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, 3)) * 60
        spans = turn(
            draw(sessions),
            draw(words),
            draw(words),
            draw(st.lists(st.sampled_from(["get_order", "refund_order"]), max_size=2)),
            at=start,
            system="Be kind.",
        )
        history = [said(role, draw(words)) for role in ("user", "assistant", "user")]
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": json.dumps(history),
            "session.id": draw(sessions),
        }
        spans.append(span("chat", attributes, parent=draw(st.sampled_from(spans)), at=(start + 1, start + 2)))
        sent += [
            request([one], draw(st.sampled_from(["shop", "shop", "other"]))) for one in spans if draw(st.integers(0, 9))
        ]
        if draw(st.booleans()):
            twin = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 10}
            sent.append(request([span("twin", twin, at=(start + 20, start + 100))], scope="second"))
    return draw(st.permutations(sent))


@settings(max_examples=20)
@given(traffic(), st.lists(st.integers(0, 20), min_size=2, max_size=4))
def test_any_order_and_batching_gives_the_same_result(requests, cuts):
    with tempfile.TemporaryDirectory() as at_once, tempfile.TemporaryDirectory() as in_pieces:
        Store(at_once), Store(in_pieces)
        load(*reversed(requests), store=at_once)
        for end in [*sorted(cuts), len(requests)]:
            load(*requests[:end], store=in_pieces)
            spanvet.connect(in_pieces)
        assert contents(in_pieces) == contents(at_once)


def test_scoring_halfway_and_again_leaves_the_scores_of_one_pass(workload):
    files = sorted((workload / "otlp").iterdir())
    spanvet.import_files(files, "once")
    whole = spanvet.evaluate(store="once", config=CONFIG)
    scored = []
    for part in (files[::2], files, files):
        spanvet.import_files(part, "twice")
        scored.append(spanvet.evaluate(store="twice", config=CONFIG))
    assert contents("twice") == contents("once")
    assert scored[-1].checks == whole.checks
    assert 0 < scored[1].sessions_scored < whole.sessions_scored
    assert scored[2].sessions_scored == 0


def test_every_count_of_the_workload_comes_out_of_sql(workload):
    spanvet.import_files(workload / "otlp")
    spanvet.evaluate(config=CONFIG)
    truth = json.loads((workload / "truth.json").read_text())
    for view in ("sessions", "traces", "spans", "model_calls", "tool_calls"):
        assert sql(f"SELECT count(*) FROM {view}") == [(truth[view],)]
    for view in ("sessions", "traces", "model_calls"):
        assert sql(f"SELECT sum(input_tokens), sum(output_tokens) FROM {view}") == [
            (truth["input_tokens"], truth["output_tokens"])
        ]
    failures = sql("SELECT count_if(status = 'fail') FROM scores GROUP BY check_name ORDER BY check_name")
    assert failures == [(truth["sessions_with"][fault],) for fault in ("skips_lookup", "invents_price", "tool_fails")]


def test_a_better_reading_applies_to_stored_spans_and_keeps_the_scores_that_it_does_not_change(monkeypatch):
    from spanvet.sessions.dialects import DIALECTS
    from spanvet.sessions.dialects.base import Dialect

    load(turn("same") + turn(None, attributes={"new.thread": "found"}))
    spanvet.evaluate(config=CONFIG)
    monkeypatch.setattr("spanvet.sessions.facts.DIALECTS", [*DIALECTS, Dialect({"session": ["new.thread"]})])
    monkeypatch.setattr(progress, "_code_version", lambda: b"the next release")
    assert sql("SELECT session_id FROM sessions ORDER BY 1") == [("found",), ("same",)]
    assert sql("SELECT DISTINCT session_id FROM scores") == [("same",)]
    assert len(list(Path(".spanvet/tables").glob("items-*/"))) == 2


def test_a_call_whose_span_comes_after_its_result_was_seen_counts_once():
    def chat(prompt, reply, at):
        words = {"gen_ai.input.messages": json.dumps(prompt), "gen_ai.output.messages": json.dumps([reply])}
        return span("chat", {"gen_ai.operation.name": "chat", "session.id": "s", **words}, at=(at, at + 1))

    asking = {"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "refund", "arguments": {}}]}
    told = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "paid"}]}
    prompt = [said("user", "Refund it.")]
    load([chat(prompt, asking, 0), chat([*prompt, asking, told], said("assistant", "Done."), 20)])
    assert sql("SELECT name, has_span FROM tool_calls") == [("refund", False)]
    ran = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund", "gen_ai.tool.call.id": "c"}
    load([span("tool", {**ran, "session.id": "s"}, at=(10, 11))])
    assert sql("SELECT name, has_span FROM tool_calls") == [("refund", True)]
