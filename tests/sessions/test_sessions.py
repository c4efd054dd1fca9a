"""How traces join sessions, and what a session's views hold."""

import json
from pathlib import Path

import pytest

from support import Call, load, request, said, span, sql, turn

AGENT = {"gen_ai.operation.name": "invoke_agent"}
CHAT = {"gen_ai.operation.name": "chat"}


def chat(prompt=None, reply=None, **others):
    documents = {"gen_ai.input.messages": prompt, "gen_ai.output.messages": reply}
    return span("chat", CHAT | {key: value and json.dumps(value) for key, value in documents.items()}, **others)


def test_a_span_whose_parent_never_came_is_listed_as_incomplete():
    child = span("chat", CHAT, parent=span("lost"))
    load([child])
    assert sql("SELECT session_id, complete FROM traces") == [(child.trace_id.hex(), False)]


def test_a_loop_of_parents_is_an_incomplete_trace():
    first = span("a", AGENT)
    second = span("b", CHAT, parent=first)
    first.parent_span_id = second.span_id
    load([first, second, span("c", CHAT, parent=second)])
    assert sql("SELECT complete, (SELECT count(*) FROM steps) FROM traces") == [(False, 3)]


@pytest.mark.parametrize("key", ["gen_ai.conversation.id", "session.id"])
def test_an_id_on_a_child_alone_names_the_session(key):
    roots = [span("handle", at=(start, start + 5)) for start in (10, 0)]
    load([*roots, *(span("chat", CHAT | {key: "s"}, parent=root, at=(12, 13)) for root in roots)])
    assert sql("SELECT session_id, turn, trace_id FROM traces ORDER BY turn") == [
        ("s", 1, roots[1].trace_id.hex()),
        ("s", 2, roots[0].trace_id.hex()),
    ]


def test_traces_that_carry_only_the_id_are_turns():
    load([span("x", {"gen_ai.conversation.id": "s"}, at=(start, start + 1)) for start in (0, 5)])
    assert sql("SELECT session_id, turns, input_tokens FROM sessions") == [("s", 2, None)]


def test_spans_that_are_not_about_agents_make_no_session_and_no_turn():
    named = {"gen_ai.conversation.id": "s"}
    page = span("GET", {"http.request.method": "GET", "session.id": "browser"})
    load([*turn("s"), span("cron"), page, span("save", named, at=(900, 901))])
    assert sql("SELECT session_id, turns FROM sessions") == [("s", 1)]
    assert sql("SELECT count(*) FROM spans") == [(5,)]


@pytest.mark.parametrize("order", [1, -1])
def test_the_outermost_id_wins_in_either_order(order):
    root = span("agent", AGENT | {"session.id": "A"}, at=(0, 9))
    for arriving in [root, span("chat", CHAT | {"session.id": "B"}, parent=root)][::order]:
        load([arriving])
        sql("FROM sessions")
    assert sql("SELECT session_id, turns, complete FROM sessions") == [("A", 1, True)]


def test_two_services_with_one_id_have_two_sessions():
    load(request(turn("s"), "shop"), request(turn("s"), "travel"))
    assert sql("SELECT service, session_id, turns FROM sessions ORDER BY 1") == [("shop", "s", 1), ("travel", "s", 1)]


def test_a_trace_belongs_to_the_service_of_its_root():
    *children, root = turn("s", calls=["lookup"])
    load(request(children, "backend"))
    assert sql("SELECT service FROM sessions") == [("backend",)]
    load(request([root], "front"))
    assert sql("SELECT service FROM sessions UNION ALL SELECT service FROM tool_calls") == [("front",), ("front",)]


def test_the_transcript_has_each_message_once_even_when_a_user_repeats_one():
    history, spans = [said("system", "Be brief.")], []
    for number, (user, reply) in enumerate([("Yes", "Sure?"), ("Yes", "Sure?"), ("No", "Fine.")]):
        root = span("agent", AGENT | {"session.id": "s"}, at=(number * 10, number * 10 + 5))
        history.append(said("user", user))
        spans += [root, chat(history, [said("assistant", reply)], parent=root, at=(number * 10, number * 10 + 4))]
        history.append(said("assistant", reply))
    load(spans)
    contents = ["Be brief.", "Yes", "Sure?", "Yes", "Sure?", "No", "Fine."]
    assert sql("SELECT position, content FROM messages ORDER BY 1") == list(enumerate(contents, 1))


def test_a_turn_is_what_the_application_received_and_returned():
    root = span(
        "agent",
        AGENT | {"spanvet.input": '{"question": "Price?", "user": 7}', "spanvet.output": "It is $5. Bye!"},
        at=(0, 9),
    )
    load(
        [
            root,
            chat([said("user", "Context: tea, $5. Question: Price?")], [said("assistant", "It is $5.")], parent=root),
        ]
    )
    assert sql("SELECT input, output FROM traces") == [("Price?", "It is $5. Bye!")]
    assert sql("SELECT content FROM messages ORDER BY position") == [("Price?",), ("It is $5.",), ("It is $5. Bye!",)]


@pytest.mark.parametrize("broken", ['[{"role": "user", "parts": [{"type": "te', '{"a": 1}', "[]", '[{"role": 5}]'])
def test_messages_that_cannot_be_read_are_unknown_and_spoil_no_others(broken):
    load(
        [
            span("chat", CHAT | {"gen_ai.input.messages": broken, "gen_ai.output.messages": broken}),
            *turn("s", "Hi", "Hello"),
        ]
    )
    assert sql("SELECT input, output FROM traces ORDER BY input") == [("Hi", "Hello"), (None, None)]


def test_structured_messages_read_as_their_json_does():
    load(
        [
            span(
                "chat",
                CHAT
                | {
                    "gen_ai.input.messages": [said("user", 'Say "é"')],
                    "gen_ai.output.messages": [said("assistant", "é\n")],
                },
            )
        ]
    )
    assert sql("SELECT input, output FROM traces") == [('Say "é"', "é\n")]


def asking(*calls):
    parts = [{"type": "tool_call", "id": id, "name": name, "arguments": arguments} for id, name, arguments in calls]
    return {"role": "assistant", "parts": parts}


def told(id, result):
    return {"role": "tool", "parts": [{"type": "tool_call_response", "id": id, "response": result}]}


def test_calls_that_share_an_id_each_get_their_own_result():
    root, history, spans = span("agent", AGENT, at=(0, 99)), [said("user", "Go")], []
    for number, reply in enumerate(
        [asking(("c", "f", {"n": 1})), asking(("c", "f", {"n": 2})), said("assistant", "Done")]
    ):
        spans.append(chat(history, [reply], parent=root, at=(number * 10, number * 10 + 5)))
        history += [reply, told("c", f"result {number + 1}")]
    load([root, *spans])
    assert sql("SELECT position, arguments, result, failed, parallel FROM tool_calls ORDER BY 1") == [
        (1, '{"n":1}', "result 1", None, False),
        (2, '{"n":2}', "result 2", None, False),
    ]


def tool(name, parent, at, **attributes):
    return span(
        name, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, **attributes}, parent=parent, at=at
    )


def test_calls_asked_for_together_are_parallel_and_stand_as_listed():
    root = span("agent", AGENT, at=(0, 99))
    model = chat([said("user", "Go")], [asking(("1", "first", {}), ("2", "second", {}))], parent=root)
    load([root, model, tool("second", root, (2, 3)), tool("first", root, (4, 5)), tool("third", root, (6, 7))])
    assert sql("SELECT name, parallel FROM tool_calls ORDER BY position") == [
        ("first", True),
        ("second", True),
        ("third", False),
    ]


def test_overlapping_calls_are_parallel_and_consecutive_ones_are_not():
    load(turn("s", calls=[Call("a", at=(0, 5)), Call("b", at=(4, 6)), Call("c", at=(6, 7))]))
    assert sql("SELECT parallel FROM tool_calls ORDER BY position") == [(True,), (True,), (False,)]


def test_an_offered_tool_is_no_call_and_an_undecorated_one_is():
    root = span("agent", AGENT, at=(0, 99))
    first, request_ = [said("user", "Go")], asking(("1", "traced", {}), ("2", "plain", {}))
    offered = span("chat", CHAT | {"gen_ai.tool.definitions": '[{"name": "unused"}]'}, parent=root, at=(20, 21))
    later = chat(
        [*first, request_, told("1", "a"), told("2", "b")], [said("assistant", "Done")], parent=root, at=(9, 10)
    )
    load([root, chat(first, [request_], parent=root), tool("traced", root, (2, 3)), later, offered])
    assert sql("SELECT name, result, has_span FROM tool_calls ORDER BY position") == [
        ("traced", "a", True),
        ("plain", "b", False),
    ]


@pytest.mark.parametrize("events", ["own ask run", "ask run own ask run", "own own ask run ask run own"])
def test_a_call_that_the_code_makes_itself_takes_no_later_request(events):
    root, history, spans, ids = span("agent", AGENT, at=(0, 99)), [said("user", "Go")], [], []
    for at, event in enumerate(events.split(), 1):
        if event == "ask":
            spans.append(chat(history, [reply := asking((f"c{at}", "f", {}))], parent=root, at=(at, at + 0.5)))
            history += [reply, told(f"c{at}", "ok")]
        else:
            spans.append(tool("f", root, (at, at + 0.5), **{"gen_ai.tool.call.arguments": "{}"}))
            ids.append((f"c{at - 1}" if event == "run" else None,))
    load([root, *spans, chat(history, [said("assistant", "Done")], parent=root, at=(50, 51))])
    assert sql("SELECT call_id FROM tool_calls ORDER BY position") == ids


def test_a_call_that_waits_for_approval_counts_once():
    roots = [span("agent", AGENT | {"session.id": "s"}, at=(start, start + 9)) for start in (0, 100)]
    load([roots[0], chat([said("user", "Refund")], [asking(("c1", "refund", {}))], parent=roots[0])])
    assert sql("SELECT turn, has_span FROM tool_calls") == [(1, False)]
    load([roots[1], tool("refund", roots[1], (101, 102), **{"gen_ai.tool.call.id": "c1"})])
    assert sql("SELECT turn, has_span FROM tool_calls") == [(2, True)]


def test_a_tool_that_two_libraries_trace_counts_once():
    root = span("agent", AGENT, at=(0, 99))
    outer = tool("f", root, (1, 9), **{"gen_ai.tool.call.id": "c"})
    inner, beside = tool("f", outer, (2, 8)), tool("g", root, (12, 18))
    inner.status.code = 2
    load(
        request([root, outer, tool("g", root, (11, 19))], scope="framework"), request([inner, beside], scope="spanvet")
    )
    assert sql("SELECT name, call_id, failed FROM tool_calls ORDER BY position") == [
        ("f", "c", True),
        ("g", None, False),
    ]


def test_calls_that_no_span_shows_are_not_taken_for_none():
    load(
        [
            span("chat", CHAT | {"gen_ai.response.finish_reasons": [reason], "session.id": reason})
            for reason in ("stop", "tool_calls")
        ]
    )
    assert sql("SELECT session_id, tools_known FROM sessions ORDER BY 1") == [("stop", True), ("tool_calls", False)]


def test_own_attribute_names_apply_to_stored_spans_once_configured():
    load([span("lookup", {"app.chat": 17, "app.kind": "tool", "app.args": '{"id": 1}'})])
    assert sql("FROM sessions") == []
    Path("spanvet.yaml").write_text("attributes: {session: app.chat, Kind: app.kind, arguments: [app.a, app.args]}")
    assert sql("SELECT session_id, name, arguments FROM tool_calls") == [("17", "lookup", '{"id":1}')]
    Path("spanvet.yaml").write_text("")
    assert sql("FROM sessions") == []


def test_n8n_workflows_are_sessions_only_if_they_have_an_agent():
    """Built from n8n's documentation, not recorded."""

    def workflow(*nodes):
        root = span("workflow.execute", {"n8n.workflow.name": "Inbox"}, at=(0, 99))
        described = [{"n8n.node.name": name, "n8n.node.type": kind} for name, kind in nodes]
        return [root, *(span("node.execute", node, parent=root, at=(i + 1, i + 2)) for i, node in enumerate(described))]

    hook, own = ("Webhook", "n8n-nodes-base.webhook"), "@n8n/n8n-nodes-langchain."
    load(
        workflow(hook),
        workflow(
            hook, ("AI Agent", own + "agent"), ("GPT", own + "lmChatOpenAi"), ("Get_board", "n8n-nodes-base.trelloTool")
        ),
    )
    assert sql("SELECT kind, name FROM steps ORDER BY step") == [
        ("step", "Inbox"),
        ("step", "Webhook"),
        ("agent", "AI Agent"),
        ("model", "GPT"),
        ("tool", "Get_board"),
    ]


def test_times_far_from_now_and_an_end_before_the_start_break_nothing():
    spans = [span("chat", CHAT | {"gen_ai.request.model": "gpt-4o"}) for _ in range(3)]
    for changed, (start, end) in zip(spans, [(0, 0), (2**63 - 2, 2**63 - 1), (10**18, 5)], strict=True):
        changed.start_time_unix_nano, changed.end_time_unix_nano = start, end
    load(spans)
    assert sql("SELECT year(start_time), duration_ms FROM model_calls ORDER BY 1") == [
        (1970, 0),
        (2001, None),
        (2262, 1e-6),
    ]


def test_instructions_that_the_user_repeats_stay_in_the_transcript():
    load(turn("s", "Be brief.", "Yes.", system="Be brief."))
    assert sql("SELECT role FROM messages ORDER BY position") == [("system",), ("user",), ("assistant",)]
