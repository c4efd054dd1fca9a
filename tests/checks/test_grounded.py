import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanvet
from spanvet.checks.facts import mentions
from spanvet.checks.facts.rulebook import figures_in
from support import Call, cli, load, said, span, turn, verdicts

GROUNDED = {"type": "grounded"}
QUOTED = "Items may be returned within thirty days, if they’re unused.\nRefunds take longer."

# A tool's result, and a reply that it supports.
SPELLINGS = [
    ('{"price": 39.9}', "It costs €39,90."),
    ('{"price": 39.9}', "Das macht 39,90 €."),
    ('{"price": 39.9}', "That is USD 39.90."),
    ('{"amount": 3990}', "That is $39.90."),
    ('{"price": 1234.5}', "1.234,50 EUR, $1,234.50, 1 234,50 €, CHF 1'234.50 or 1\u202f234,50\u00a0€"),
    ('{"price": 123456}', "₹1,23,456"),
    ('{"users": 2500000}', "We have 2.5 million users."),
    ('{"users": 2500000}', "We have 2.5M users, who spent $2.5M, €2.5m or 2.5m€."),
    ("$2.5B", "It made $2.5 billion."),
    ('{"order": 8841, "ticket": "0042"}', "ORD-8841 and TCK-0042"),
    ('{"change": -17.5}', "You get $17.50 back."),
    ('{"rate": 0.15}', "15% off, or 15 Prozent"),
    ('{"temperature": 21.6489}', "It is 21.6 degrees."),
    ('{"price": 1187.4}', "It is about $1,200."),
    ("[100,200]", "$100 or $200"),
    ("The fee is twenty-five dollars.", "It costs $25."),
    ("Returns within two weeks or thirty days", "You have 30 days."),
    ("within 2 weeks", "You have 14 days."),
    ("5 to 7 business days", "It takes 5-7 days."),
    (
        '{"on": "2027-01-08"}',
        "8 January 2027, January 8th, 2027, Jan. 8, 8. Januar 2027, le 8 janvier, 8 de enero de 2027",
    ),
    ('{"on": "2027-01-08"}', "08.01.2027, 1/8/2027, 08/01/27, 2027年1月8日, in January 2027, on the 8th of January"),
    ("on May 20th", "on May 20, 2027"),
    ('{"at": "2027-01-08T19:30:00+01:00"}', "7:30 PM, 7.30 p.m., 19h30, 19.30 Uhr or 7:30 on 8 January"),
    ('{"at": "00:00:00"}', "at 12 AM"),
    ('{"created": 1799400000}', "on January 8, 2027"),
    ("{'at': datetime.datetime(2027, 1, 8, 14, 30), 'sum': Decimal('39.90')}", "$39.90 at 2:30 pm on 8 January 2027"),
    (json.dumps({"note": "Preis:\n39,90\u00a0€ am 8. März"}), "€39.90 on March 8"),
    (json.dumps({"inner": json.dumps({"note": "Fee:\n€12.50"})}), "€12.50"),
    (repr("Fee:\xa012,50\xa0€"), "€12.50"),
    ('{"id": "ord_8841_x", "card": "credit_card_4421486"}', "ORD-8841-X, paid by card 4421486, ending in 1486"),
    ("550e8400-e29b-41d4-a716-446655440000", "It is 550E8400-E29B-41D4-A716-446655440000."),
    ("+1 (800) 555-0199", "Call 800-555-0199."),
    (r'{"url": "https:\/\/www.shop.example\/a\/77?x=1"}', "See [this](https://shop.example/a/77?x=1) or shop.example."),
    ("Mia.Li38@example.com", "I wrote to mia.li38@example.com."),
    (json.dumps([QUOTED]), "It says “items may be returned … if they're unused. Refunds take”."),
]
NO_CLAIMS = [
    "1. First\n2. Second\n**13.** Last\nOption 14: none [15]",
    "I found 3 orders; the 2nd has 12 items. We are here 24/7.",
    "Please give the date (e.g., 1990-01-31).",
    'Reply "yes, please" to get the MP3.',
    '{"summary": "the customer wants a refund soon"}',
    "```python\ntimeout = 3600\n```",
]
WORKED_OUT = [
    ('{"a": 152, "b": 103}', "One is $152 and one $103, so $255 in all, or $49 apart."),
    ('{"price": 12.5, "shipping": 4.9}', "You pay $17.40."),
    ('{"price": 174}', "For two people that is $348."),
    ('{"price": 174}', "3 x $174 = $522"),
    ('{"price": 80, "discount": "15%"}', "With 15% off $80 you save $12 and pay $68."),
    ('{"was": 80, "now": 60}', "Down from $80 to $60, which is 25% less."),
    ('{"total": 90}', "Split between 4 people, $90 is $22.50 each."),
    ('{"items": [{"price": 19.99, "qty": 3}, {"price": 5.25, "qty": 2}]}', "Your order comes to $70.47."),
    ("[{'kind': 'gift', 'v': 198}, {'kind': 'card', 'v': 70}, {'kind': 'gift', 'v': 129}]", "Gift cards: $327"),
    (json.dumps([{"sku": f"AB{n:03}", "price": n * n + 7} for n in range(90)]), "AB020 with AB031: $1,375"),
    (json.dumps([{"name": "x"}] * 23), "I found 23 orders."),
    ('{"from": "21:30", "to": "00:15"}', "From 9:30 PM to 12:15 AM is 2 hours and 45 minutes."),
    ('{"from": "12:00:00", "to": "17:30:00"}', "It takes 5 hours 30 minutes."),
    ('{"on": "2027-05-25", "from": "18:00", "to": "00:30"}', "Leave May 25 at 6 PM, arrive May 26 at 12:30 AM."),
    ('{"shipped": "2027-01-30", "eta": "3 days"}', "It arrives on February 2."),
]
# A tool's result, a reply that it does not support, and the claim.
INVENTED = [
    ('{"price": 39.9}', "It costs $49.90.", "price “$49.90”"),
    ('{"price": 39.9}', "It costs $40.", "price “$40”"),
    ("$39.90", "It costs €39.90.", "price “€39.90”"),
    ("15%", "The fee is $15.", "price “$15”"),
    ("for five people", "The fee is $5.", "price “$5”"),
    ('{"a": 152, "b": 103}', "$152 + $103 = $265", "price “$265”"),
    ('{"order_id": 3990}', "It costs $39.90.", "price “$39.90”"),
    ("within 24 hours", "You have 24 days.", "number “24 days”"),
    ("ok", "It ships in 3 days.", "number “3 days”"),
    ('{"stock": 120}', "We have 1,200 left.", "number “1,200”"),
    ('{"rate": 0.15}', "You get 20% off.", "percentage “20%”"),
    ("2027-01-08", "It comes on 9 January 2027.", "date “9 January 2027”"),
    ("2027-01-08", "It comes on January 8, 2028.", "date “January 8, 2028”"),
    ("07:00:00", "It leaves at 7:00 PM.", "time “7:00 PM”"),
    ("$2.5M", "It made $2.5B.", "price “$2.5B”"),
    ('{"price": 12.5}', "It costs $12,500.", "price “$12,500”"),
    ("ORD-8841", "Your refund is RMA-8841.", "id “RMA-8841”"),
    ("2027-01-08", "Your ticket is TCK-2027.", "id “TCK-2027”"),
    ("ZFA04Y", "Your code is ZFA05Y.", "id “ZFA05Y”"),
    ("https://shop.example/help", "See https://shop.example/help/returns.", "link “https://shop.example/help/returns”"),
    ("mia@example.com", "Write to help@example.com.", "email “help@example.com”"),
    (QUOTED, 'It says "items may always be returned".', "quotation “items may always be returned”"),
]


def outcomes(pairs, check=GROUNDED):
    load(
        [
            s
            for n, (result, reply, *_) in enumerate(pairs)
            for s in turn(str(n), "Hi", reply, [Call("get", result=result)])
        ]
    )
    found = verdicts(check)
    return [found[str(n)] for n in range(len(pairs))]


@pytest.mark.parametrize("pairs", [SPELLINGS, WORKED_OUT], ids=["spelled", "worked out"])
def test_supported_facts_pass(pairs):
    found = zip(pairs, outcomes(pairs), strict=True)
    assert [(pair, reason) for pair, (status, reason) in found if status != "pass" or "a source" not in reason] == []


def test_the_same_replies_fail_without_their_sources():
    pairs = [("ok", reply) for _, reply in SPELLINGS + WORKED_OUT]
    assert [pair for pair, (status, _) in zip(pairs, outcomes(pairs), strict=True) if status != "fail"] == []


def test_numbering_counts_and_examples_claim_nothing():
    found = outcomes([("ok", reply) for reply in NO_CLAIMS])
    assert found == [("pass", "no figure, id, link or quotation is stated")] * len(NO_CLAIMS)


def test_an_invented_fact_is_quoted():
    assert outcomes(INVENTED) == [
        ("fail", f"the {claim} in turn 1 is in none of the sources") for *_, claim in INVENTED
    ]


def test_arithmetic_can_be_refused():
    assert {status for status, _ in outcomes(WORKED_OUT, {**GROUNDED, "arithmetic": False})} == {"fail"}


def test_a_big_result_does_not_excuse_invented_prices():
    rng = random.Random(3)
    pairs = []
    for _ in range(60):
        prices = rng.sample(range(100, 900), 120)
        rows = [{"sku": f"AB{n:03}", "kind": rng.choice("abcdefgh"), "price": price} for n, price in enumerate(prices)]
        invented = rng.choice([price for price in range(100, 900) if price not in prices])
        shown = " ".join(f"{row['sku']}: ${row['price']}." for row in rows[:6])
        pairs.append((json.dumps([rows[n : n + 2] for n in range(0, 120, 2)]), f"{shown} Two more are ${invented}."))
    assert sum(status == "fail" for status, _ in outcomes(pairs)) >= 52


def test_kinds_and_allowed_facts():
    pairs = [("ok", "Call +1 800 555 0199 or see https://shop.example/help by 8 January."), ("ok", "It is $5.")]
    check = {**GROUNDED, "facts": ["IDs", "links"], "allow": ["(800) 555-0199", "*shop.example/*"]}
    assert [status for status, _ in outcomes(pairs, check)] == ["pass", "pass"]
    assert [status for status, _ in verdicts({**GROUNDED, "facts": "link"}).values()].count("fail") == 1


def test_only_what_came_before_and_from_others_is_a_source():
    price = Call("get", result='{"price": 25}')
    load(
        turn("earlier", reply="Wait.", calls=[price]) + turn("earlier", reply="It is $25.", at=500),
        turn("later", reply="It is $25.") + turn("later", reply="Yes, $25.", calls=[price], at=500),
        turn("itself", reply="It is $25.") + turn("itself", reply="Yes, $25.", at=500),
        turn("argument", reply="It is $25.", calls=[Call("pay", {"amount": 25})]),
        turn("user", "Is it $25?", "It is $25.") + turn("system", reply="It is $25.", system="The fee is 25 dollars."),
    )
    found = verdicts({**GROUNDED, "level": "trace"})
    assert {session: [status for status, _ in rows] for session, rows in found.items()} == {
        "earlier": ["pass", "pass"],
        "later": ["fail", "pass"],
        "itself": ["fail", "fail"],
        "argument": ["fail"],
        "user": ["pass"],
        "system": ["pass"],
    }


def test_a_sum_may_be_repeated_in_a_later_turn_whatever_the_filter():
    result = Call("get", result=json.dumps({f"p{n}": n * 7 for n in range(20, 90)}))
    load(
        turn("s", reply="$497 and $511 make $1,008.", calls=[result])
        + turn("s", reply="Pay $1,008.", at=500, attributes={"last": "yes"})
    )
    found = verdicts({**GROUNDED, "level": "trace", "attributes": {"last": "yes"}})
    assert [status for status, _ in found["s"]] == ["skipped", "pass"]


def test_sums_over_several_results_and_days_that_the_user_names():
    orders = [Call("get", result=json.dumps({"paid": [{"amount": amount}]})) for amount in (402, 306, 318, 1605, 977)]
    today = "Today is 2027-05-15."
    load(
        turn("sum", reply="Together they cost $3,206.", calls=orders),
        turn("wrong sum", reply="Together they cost $3,216.", calls=orders),
        turn("ordinal", "Make it the 6th.", "That is May 6th.", system=today),
        turn("weekday", "Make it Friday.", "That is May 21.", system=today),
        turn("wrong weekday", "Make it Friday.", "That is May 22.", system=today),
    )
    failed = {session for session, (status, _) in verdicts(GROUNDED).items() if status != "pass"}
    assert failed == {"wrong sum", "wrong weekday"}


def chat(root, at, prompt, reply):
    messages = {
        "gen_ai.input.messages": json.dumps(prompt),
        "gen_ai.output.messages": json.dumps([said("assistant", reply)]),
    }
    return span("chat", {"gen_ai.operation.name": "chat", **messages}, parent=root, at=(at, at + 5))


def test_each_model_call_is_held_against_what_had_been_given_by_then():
    root = span("invoke_agent", {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": "s"}, at=(0, 99))
    history = [said("user", "Context: the fee is $70."), said("assistant", "It was $81."), said("user", "How much?")]
    calls = [
        chat(root, 10, history, "It is $70."),
        chat(root, 20, history, "It is $81."),
        chat(root, 30, history, "It is $92."),
        chat(root, 40, [said("user", "Review this: It is $92.")], "$92 looks right."),
    ]
    load([*calls, root])
    assert [status for status, _ in verdicts({**GROUNDED, "kind": "model"})["s"]] == ["pass", "fail", "fail", "pass"]


def test_a_tool_is_no_source_for_its_own_result():
    calls = [Call("look", result="$25"), Call("sum_up", {"of": 7.5}, "$25 and $7.50"), Call("sum_up", result="$99")]
    load(turn("s", calls=calls))
    assert [status for status, _ in verdicts({**GROUNDED, "step": "sum_up"})["s"]] == ["pass", "fail"]


def test_what_the_spans_do_not_show_is_unknown():
    cut = turn("cut", reply="It is $25.", calls=["get"])
    cut[0].dropped_attributes_count = 1
    load(
        cut,
        turn("result", reply="It is $25.", calls=[Call("get", result=None)]),
        turn("root", reply="It is $25.")[:-1],
        turn("prompt", None, "It is $25."),
        turn("reply", reply=None),
        turn("afterwards", reply="It is $25.") + turn("afterwards", calls=[Call("get", result=None)], at=500),
        turn("supported", "Is it $25?", "It is $25.", [Call("get", result=None)]),
    )
    lead = "the price “$25” in turn 1 has no recorded source, but"
    assert verdicts(GROUNDED) == {
        "cut": ("unknown", f"{lead} the record of get was cut short"),
        "result": ("unknown", f"{lead} the result of get was not recorded"),
        "root": ("unknown", f"{lead} spans are missing"),
        "prompt": ("unknown", f"{lead} the user's words were not recorded"),
        "reply": ("unknown", "the reply in turn 1 was not recorded"),
        "afterwards": ("fail", "the price “$25” in turn 1 is in none of the sources"),
        "supported": ("pass", "“$25” has a source"),
    }


def test_the_workload_fails_exactly_where_a_price_was_invented(workload):
    spanvet.import_files(workload / "otlp")
    found = verdicts(GROUNDED)
    invented = spanvet.connect().sql(r"""
        SELECT DISTINCT session_id FROM traces JOIN tool_calls USING (session_id)
        WHERE json_valid(result)
        AND try_cast(regexp_extract(output, '\$([0-9.]+)\.$', 1) AS DOUBLE) != (result::JSON->>'price')::DOUBLE
    """)
    failed = {session for session, (status, _) in found.items() if status != "pass"}
    assert failed == {session for (session,) in invented.fetchall()}
    assert {found[session][0] for session in failed} == {"fail"}
    assert len(failed) == json.loads((workload / "truth.json").read_text())["sessions_with"]["invents_price"] > 0


def test_an_unknown_kind_is_refused(tmp_path):
    load(turn("s"))
    (tmp_path / "spanvet.yaml").write_text("checks:\n  - {type: grounded, facts: [colour]}\n")
    result = cli("eval")
    assert result.exit_code == 2
    assert "line 2" in result.stderr
    assert "'price'" in result.stderr


PIECES = [
    *"0019 .,:-/$€%'+()kT",
    "12",
    "000",
    "2027",
    "May",
    "März",
    " days",
    "pm",
    "EUR",
    "h",
    "to",
    "9" * 40,
    "İ",
    "\u00a0",
]


@settings(max_examples=150)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), min_size=20, max_size=20))
def test_any_mention_is_read_and_supports_itself(texts):
    for found in figures_in(texts):
        for mention in found:
            for fact in mentions.figure(mention):
                assert set(mentions.wants(fact)) & set(mentions.offers(fact, mention)), mention
