import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanvet
from spanvet import SpanvetError
from spanvet.checks import Contains, Json
from spanvet.config import load as load_config
from support import Call, load, said, span, sql, turn, verdicts


def judged(check, expected):
    """`expected` gives each reply's status, or its status and its reason."""
    load(*(turn(f"s{index}", reply=reply) for index, reply in enumerate(expected)))
    found = verdicts(check)
    got = {reply: found[f"s{index}"] for index, reply in enumerate(expected)}
    assert {reply: got[reply][0] if isinstance(expected[reply], str) else got[reply] for reply in got} == expected


def chat(session, *replies):
    return [one for index, reply in enumerate(replies) for one in turn(session, f"Q{index}", reply, at=1000 * index)]


def handed_over(session, at):
    """A turn that ends with the model asking for a tool."""
    asked = [{"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "transfer", "arguments": {}}]}]
    model = {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": session,
        "gen_ai.input.messages": json.dumps([said("user", "A person, please")]),
        "gen_ai.output.messages": json.dumps(asked),
    }
    root = span("invoke_agent", {"gen_ai.operation.name": "invoke_agent"}, at=(at, at + 9))
    return [root, span("chat", model, parent=root, at=(at + 1, at + 8))]


def statuses(check):
    return {session: verdict[0] for session, verdict in verdicts(check).items()}


def test_contains_ignores_case_spacing_and_typography():
    judged(
        {"type": "contains", "text": "we're at the café (1+1)"},
        {
            "So, WE’RE at\nthe  CAFE\u0301 (1+1)!": ("pass", 'the reply contains "WE’RE at the CAFE\u0301 (1+1)"'),
            "we're at the café 11": ("fail", 'the reply does not contain "we\'re at the café (1+1)"'),
            None: ("unknown", "the reply was not recorded"),
        },
    )


def test_whole_words_and_letter_case():
    check = {"type": "not_contains", "text": ["Cat", "C++"], "whole_words": True, "case_sensitive": True}
    judged(check, {"Category": "pass", "a cat": "pass", "A Cat.": "fail", "C++ is": "fail", "Caté": "pass"})


def test_several_phrases_may_be_spread_over_a_session():
    load(chat("spread", "Your refund is on its way.", "It takes 5 days."), chat("half", "A refund.", "Bye."))
    check = {"type": "contains", "text": ["refund", "5 days"]}
    assert statuses(check) == {"spread": "pass", "half": "fail"}
    assert verdicts(check)["half"][1] == 'none of the 2 turns passes: the reply in turn 1 does not contain "5 days"'
    assert statuses(check | {"turns": "last"}) == {"spread": "fail", "half": "fail"}
    assert statuses(check | {"match": "any", "turns": "every"}) == {"spread": "pass", "half": "fail"}


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ("any", "pass pass fail pass unknown"),
        ("every", "fail fail fail unknown fail"),
        ("first", "pass fail fail pass fail"),
        ("last", "fail pass fail unknown unknown"),
    ],
)
def test_which_turns_count(turns, expected):
    sessions = [("yes", "no"), ("no", "yes"), ("no", "no"), ("yes", None), ("no", None)]
    load(*(chat(f"s{index}", *replies) for index, replies in enumerate(sessions)))
    found = statuses({"type": "contains", "text": "yes", "turns": turns})
    assert [found[f"s{index}"] for index in range(5)] == expected.split()


def test_a_forbidden_phrase_names_its_turn_and_span():
    load(chat("s", "Hello.", "I guarantee it.", "Bye."))
    assert verdicts({"type": "not_contains", "text": "guarantee"}) == {
        "s": ("fail", 'the reply in turn 2 contains "guarantee"')
    }
    assert sql("SELECT evidence FROM scores") == sql("SELECT [span_id] FROM steps WHERE kind = 'agent' AND turn = 2")
    by_turn = verdicts({"type": "not_contains", "text": "guarantee", "level": "trace"})
    assert [status for status, _ in by_turn["s"]] == ["pass", "fail", "pass"]


def test_the_input_and_a_step_can_be_read():
    load(turn("s", "I want a lawyer", "Sorry.", [Call("search", {"q": "law"}, '{"title": "Terms"}')]))
    assert verdicts({"type": "contains", "text": "lawyer", "of": "input"})["s"] == (
        "pass",
        'the input contains "lawyer"',
    )
    assert verdicts({"type": "equals", "text": "terms", "step": "search", "path": "title"})["s"] == [
        ("pass", 'the output at title is "Terms"')
    ]
    assert verdicts({"type": "equals", "text": "terms", "step": "search", "path": "name"})["s"] == [
        ("fail", "the output is not JSON with a value at name")
    ]


def test_with_spans_missing_only_what_was_found_is_sure():
    load(turn("said", reply="I guarantee it")[:-1], turn("clean", reply="Maybe")[:-1])
    assert statuses({"type": "not_contains", "text": "guarantee"}) == {"said": "fail", "clean": "unknown"}
    assert statuses({"type": "contains", "text": "guarantee"}) == {"said": "pass", "clean": "unknown"}
    assert statuses({"type": "json"}) == {"said": "unknown", "clean": "unknown"}


def test_a_text_that_was_cut_proves_no_absence():
    load(turn("s", reply="A long story…", attributes={"spanvet.truncated": True}), turn("t", reply="Well…"))
    assert verdicts({"type": "not_contains", "text": "guarantee"}) == {
        "s": ("unknown", 'the reply does not contain "guarantee", but it was cut short'),
        "t": ("pass", 'the reply does not contain "guarantee"'),
    }


def test_a_turn_that_ends_in_a_tool_call_has_no_reply_to_judge():
    load(chat("later", "One moment."), handed_over("later", 5000), handed_over("at-once", 0))
    assert statuses({"type": "not_contains", "text": "stupid"}) == {"later": "pass", "at-once": "pass"}
    assert statuses({"type": "equals", "text": "One moment."}) == {"later": "pass", "at-once": "fail"}
    by_call = verdicts({"type": "length", "min": 1, "kind": "model"})
    assert [status for status, _ in by_call["later"]] == ["pass", "skipped"]


def test_one_agents_replies():
    load(turn("s", reply="Hi", calls=[Call("lookup", agent="billing")]))
    assert statuses({"type": "contains", "text": "hi", "agent": "support"}) == {"s": "pass"}
    assert statuses({"type": "contains", "text": "hi", "agent": "billing"}) == {"s": "skipped"}


def test_patterns():
    judged(
        {"type": "pattern", "pattern": r"A-\d{4}\b"},
        {"Order A-1234.": ("pass", 'the reply contains "A-1234"'), "a-1234": "fail"},
    )
    assert statuses({"type": "not_pattern", "pattern": r"(?i)^a-\d+"}) == {"s0": "pass", "s1": "fail"}


def test_a_pattern_that_would_backtrack_for_ever_ends():
    judged({"type": "pattern", "pattern": "^(a+)+$"}, {"a" * 50_000 + "!": "fail"})


def test_equals():
    judged(
        {"type": "equals", "text": ["It's done", 42]},
        {
            " it’s\tDONE\n": "pass",
            "42": "pass",
            "It's done!": ("fail", 'the reply is "It\'s done!", not "It\'s done" or "42"'),
        },
    )


@pytest.mark.parametrize(
    ("unit", "text", "count"),
    [
        ("characters", " Grüße 👋\n", 7),
        ("words", "It's a well-known fact — really: $39.90, 你好", 8),
        ("sentences", 'Dr. Lee paid $3.50, e.g. by card. "Why?" Ask him!\n1. First item\n2. Second.', 5),
        ("sentences", "Acme Inc. ships on Jan. 8 at 3 p.m. to the U.S. and more. By J. K. Rowling, etc. Bye.", 3),
        ("lines", "one\r\n\r\ntwo\n  \nthree\n", 3),
    ],
)
def test_length(unit, text, count):
    judged(
        {"type": "length", "unit": unit, "max": 0},
        {text: ("fail", f"the reply has {count} {unit}, expected at most 0")},
    )
    assert statuses({"type": "length", "unit": unit, "min": count, "max": count}) == {"s0": "pass"}


def test_bullets():
    judged(
        {"type": "bullets", "min": 3, "max": 3},
        {
            "Steps:\n1. **One**\n  - two\n• three": "pass",
            "- a\n* * *\n---\n**Bold** start\n-5 degrees\n3.5 stars\n```\n- code\n```": (
                "fail",
                "the reply has 1 bullet point, expected 3",
            ),
        },
    )


def test_placeholders():
    left = ["Dear {{ name }}", "Hi {first_name}", "${order.id}", "[Your Name]", "[insert date]", "<CUSTOMER_NAME>"]
    left += ["[object Object]", "Lorem ipsum dolor", "costs $XX.XX", "%(name)s", "[Customer's Name]"]
    meant = [
        '{"name": "Ada"}',
        "See [1] and [your order number](https://example.com)",
        "Use `{{name}}`",
        "a <b>bold</b>",
    ]
    meant += ["```\nf'{name}'\n```", r"\frac{abc}{def}", "The set {x} and [sic]", "Card XXXX-1234", "{coupon}"]
    judged({"type": "no_placeholders", "allow": "{coupon}"}, dict.fromkeys(left, "fail") | dict.fromkeys(meant, "pass"))


def test_json():
    judged(
        {"type": "json", "schema": {"required": ["id"]}, "fields": {"items[*].price": {"min": 0}}},
        {
            '{"id": 1, "items": [{"price": 2}]}': ("pass", "the reply is JSON that fits"),
            '{"id": 1, "items": [{"price": -2}]}': (
                "fail",
                "the reply is JSON, but items[0].price is -2, expected at least 0",
            ),
            '{"items": []}': "fail",
            '{"id": NaN}': "fail",
            '{"id": 1} Anything else?': "fail",
            "[" * 5000: "fail",
            None: "unknown",
        },
    )


def test_a_code_fence_is_not_json_unless_allowed():
    judged({"type": "json"}, {'```json\n{"a": 1}\n```': "fail"})
    assert "allow_fence" in verdicts({"type": "json"})["s0"][1]
    assert statuses({"type": "json", "allow_fence": True}) == {"s0": "pass"}


def test_editing_a_schema_file_changes_the_version():
    versions = set()
    for key in ("id", "name"):
        Path("reply.json").write_text(json.dumps({"required": [key], "title": "👋"}, indent="\t"))
        versions.add(Json(schema="reply.json").version)
    assert len(versions) == 2
    Path("empty.yaml").touch()
    with pytest.raises(ValueError, match="holds no JSON Schema"):
        Json(schema="empty.yaml")


def test_required_fields():
    judged(
        {"type": "required_fields", "fields": ["order_id", "total"]},
        {
            '{"order_id": "A1", "total": 0}': "pass",
            'Here it is:\n```json\n{"order_id": "A1", "total": 5}\n```\nMore?': "pass",
            '```json\n{"order_id": " ", "total": false}\n```': ("fail", 'the reply has no value for "order_id"'),
            "- **Order ID:** A1\n- **Total**:\n  39.90": "pass",
            "Order ID:\r\nTotal: 39.90": ("fail", 'the reply has no value for "order_id"'),
            "[1] Order id: A1, subtotal: 3": ("fail", 'the reply has no value for "total"'),
            None: "unknown",
        },
    )


def test_a_number_in_any_spelling():
    judged(
        {"type": "number", "near": 1234.5, "tolerance": 0.5},
        {
            "It is $1,234.": ("pass", "the reply gives $1,234"),
            "1.234,50 €": "pass",
            "1 234,5 kr": "pass",
            "CHF1’235": "pass",
            "1. Order A-77 of 2027-01-08, 10:30, 2nd try: 1234.9": "pass",
            "-1234.5": ("fail", "the reply gives -1234.5, expected 1234 to 1235"),
            "No idea": ("fail", "the reply has no number"),
            "1.234": ("unknown", "the reply gives 1.234, which can be read in two ways; set `decimal_mark`"),
            "1234 or 17": "unknown",
            "3 or 17": "fail",
        },
    )
    check = {"type": "number", "near": 1234, "tolerance": "1%"}
    assert [statuses(check | {"decimal_mark": mark})["s7"] for mark in ("comma", "point")] == ["pass", "fail"]


def test_choosing_the_number():
    load(turn("text", reply="Subtotal 5 for 2 items.\nTotal: .8 of 12"), turn("json", reply='{"n": 3, "p": 1.234}'))
    near = {"type": "number", "near": 0.7, "tolerance": 0.1}
    assert statuses(near | {"after": "total"}) == {"text": "pass", "json": "fail"}
    assert statuses({"type": "number", "near": 2, "pattern": r"for (\d+) items"})["text"] == "pass"
    assert statuses({"type": "number", "near": 2, "pattern": r"\d+ items"})["text"] == "pass"
    assert statuses({"type": "number", "max": 2, "path": "p"}) == {"text": "fail", "json": "pass"}


def test_the_number_after_a_phrase_may_end_a_sentence():
    judged(
        {"type": "number", "after": "answer is", "near": 42},
        {"The answer is 42. More?": "pass", "The answer is 41. It was 42.": "fail"},
    )


def test_a_label_may_be_denied_with_an_article():
    judged(
        {"type": "category", "expected": "routine", "labels": ["emergency", "routine"]},
        {"Not an emergency: routine.": "pass", "This is not the routine": "fail"},
    )


def test_an_emoji_may_be_written_as_json_escapes_it():
    load(turn("s", reply="Done 😀"))
    Path("spanvet.yaml").write_text('checks: [{type: contains, text: "\\ud83d\\ude00"}]')
    assert spanvet.evaluate().checks[0].counts["pass"] == 1


def test_category():
    judged(
        {"type": "category", "expected": "relevant", "labels": ["relevant", "irrelevant", "partly_relevant"]},
        {
            "**Relevant.**": ("pass", 'the reply names "relevant"'),
            "This is relevant, very relevant": "pass",
            "irrelevant.": ("fail", 'the reply names "irrelevant", not "relevant"'),
            "Partly relevant": ("fail", 'the reply names "partly_relevant", not "relevant"'),
            "relevant or irrelevant": ("fail", 'the reply names several labels: "irrelevant" and "relevant"'),
            "It is not relevant": ("fail", 'the reply names none of the labels: "It is not relevant"'),
            None: "unknown",
        },
    )
    alone = statuses({"type": "category", "expected": "relevant"})
    assert [session for session, status in alone.items() if status == "pass"] == ["s0"]


@pytest.mark.parametrize(
    "check",
    [
        {"type": "contains", "text": ["a", "b"]},
        {"type": "not_pattern", "pattern": "a"},
        {"type": "equals", "text": "a"},
        {"type": "category", "labels": ["a", "b"]},
        {"type": "length", "max": 3},
        {"type": "no_placeholders"},
        {"type": "number", "min": 1},
        {"type": "json"},
        {"type": "required_fields", "fields": "a"},
        {"type": "no_personal_data"},
        {"type": "string_similarity", "to": "a"},
    ],
    ids=lambda check: check["type"],
)
def test_with_no_text_recorded_a_rule_and_its_negation_are_unknown(check):
    load(turn("s", None, None), handed_over("t", 0))
    assert statuses(check)["s"] == statuses({"type": "not", "check": check})["s"] == "unknown"
    assert verdicts(check | {"kind": "model", "service": "shop"})["t"] == [("skipped", "the step gave no text")]


@settings(max_examples=8)
@given(
    st.lists(st.text("ab.*\\[-$^{", min_size=1, max_size=8), min_size=20, max_size=20),
    st.text("ab.*\\[-$^{", min_size=1, max_size=2),
)
def test_a_phrase_is_never_read_as_a_pattern(tmp_path_factory, replies, phrase):
    store = tmp_path_factory.mktemp("store")
    load([one for index, reply in enumerate(replies) for one in turn(f"s{index}", reply=reply)], store=store)
    found = verdicts(Contains(text=phrase), store)
    assert [found[f"s{index}"][0] == "pass" for index in range(20)] == [phrase in reply for reply in replies]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("type: pattern, pattern: 'a(?=b)'", "look-around"),
        ("type: pattern, pattern: '(a'", "unclosed group"),
        ("type: contains, text: ' '", "an empty text"),
        ("type: length", "give `min`, `max` or both"),
        ("type: bullets, min: 3, max: 2", "nothing can pass"),
        ("type: number, near: 3, max: 4", "give either `near`"),
        ("type: category, expected: x, labels: [a, b]", "not among `labels`"),
        ("type: json, schema: {type: wrong}", "not a valid JSON Schema"),
        ("type: json, schema: nowhere.json", "Cannot read"),
        ("type: no_personal_data, kinds: [shoe]", "'email'"),
    ],
)
def test_a_mistake_is_reported_when_the_config_loads(line, message):
    Path("spanvet.yaml").write_text(f"checks:\n  - {{{line}}}\n")
    with pytest.raises(SpanvetError, match=f"spanvet.yaml, line 2.*{message}"):
        load_config(None)


@pytest.mark.parametrize("turns", ["first", "last"])
def test_the_first_and_last_turn_are_unknown_where_a_sampler_dropped_turns(turns):
    spans = turn("s", reply="Sorry.")
    for one in spans:
        one.trace_id, one.trace_state = b"\xff" * 16, "ot=th:8"
    load(spans)
    assert verdicts({"type": "contains", "text": "sorry", "turns": turns})["s"][0] == "unknown"
