import csv
import datetime
import json
from pathlib import Path

import pytest
import xlsxwriter

import spanvet
from spanvet.runs.dataset_cells import items
from spanvet.runs.dataset_files import read_dataset
from support import load, turn

YAML = """
cases:
  - id: late
    input: |
      Where is order 17, please?
    expected_tools: [get_order, track]
    must_contain: [shipped, 39.90]
    gold: It has shipped.
    tags: [orders, easy]
    date: 2027-01-31
    max_latency: 2.5s
    max_cost_usd: 0.015
    max_tokens: 12000
  - id: talk
    date: 2027-02-03
    turns:
      - {input: Refund the café kettle 🙂, forbidden_tools: refund}
      - {user: Cancel, expected_tools: [], must_not_contain: refunded}
"""
HEADER = ["Case ID", "Turn #", "User message", "Expected tool(s)", "Must NOT call", "Should contain", "Mustn't contain"]
HEADER += ["Expected answer", "Category", "Date added", "Max latency (ms)", "Cost limit", "maxTokens", "Owner"]
LATE = ["late", "", "Where is order 17, please?", "get_order; track", "none", "shipped\n39.90", "", "It has shipped."]
ROWS = [
    [*LATE, "easy, orders", "31/01/2027", "2.500", "$0,015", "12,000", "Al"],
    ["talk", "1", "Refund the cafe\u0301 kettle 🙂", "-", "refund()", "", "", "", "", "03/02/2027", "", "", "", ""],
    ["", "2", "Cancel", "None", "", "", "refunded", "", "", "", "", "", "", ""],
]


def read(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return read_dataset(name)


def save(name, rows, **dialect):
    path = Path(name)
    if path.suffix == ".xlsx":
        with xlsxwriter.Workbook(name, {"default_date_format": "d mmm yy"}) as book:
            book.add_worksheet("Read me").write(0, 0, "The cases are on the next sheet.")
            sheet = book.add_worksheet("Cases")
            for number, row in enumerate(rows, 2):
                sheet.write_row(number, 1, row)
    elif path.suffix in (".json", ".jsonl"):
        objects = [{key: cell for key, cell in zip(rows[0], row, strict=True) if cell} for row in rows[1:]]
        path.write_text(json.dumps(objects) if path.suffix == ".json" else "\n".join(map(json.dumps, objects)))
    else:
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, **dialect).writerows(rows)
    return read_dataset(path)


def meaning(dataset):
    return dataset.version, {case.id: [(c.name, c.version) for c in dataset.checks_of(case)] for case in dataset.cases}


def test_every_way_of_saving_reads_the_same():
    typed = [*LATE, "easy|orders", datetime.date(2027, 1, 31), 2500, 0.015, 12000, "Al"]
    saved = [
        save("plain.csv", [HEADER, *ROWS]),
        save("titled.csv", [["Our cases"], [], HEADER, ROWS[0], [], *ROWS[1:]], delimiter=";"),
        save("tabs.tsv", [row[::-1] for row in (HEADER, *ROWS[1:], ROWS[0])], delimiter="\t"),
        save("book.xlsx", [HEADER, typed, [*ROWS[1][:9], "Feb 3rd, 2027"], ["talk", 2, *ROWS[2][2:]]]),
        save("lines.jsonl", [HEADER, *ROWS]),
        save("list.json", [HEADER, *ROWS]),
    ]
    assert [meaning(dataset) for dataset in saved] == [meaning(read("tree.yaml", YAML))] * len(saved)
    late, talk = saved[0].cases
    assert (late.metadata, talk.date) == ({"Owner": "Al"}, datetime.date(2027, 2, 3))
    assert saved[-1].cases[1].turns[0].input.endswith("🙂")
    assert [name for name, _ in meaning(saved[0])[1]["talk"]] == [
        "turn 1: forbidden-tools",
        "turn 2: expected-tools",
        "turn 2: must-not-contain",
    ]


@pytest.mark.parametrize(
    ("old", "new", "changes_what_is_sent"),
    [("order 17", "order 18", True), ("gold:", "stubs: {track: late}\n    gold:", True), ("12000", "900", False)],
)
def test_versions_follow_the_meaning(old, new, changes_what_is_sent):
    before, after = read("a.yaml", YAML), read("b.yaml", YAML.replace(old, new))
    assert before.version != after.version
    assert (before.cases[0].version != after.cases[0].version) == changes_what_is_sent


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("refund, 30 days", ["refund", "30 days"]),
        ("$1,200, today", ["$1,200", "today"]),
        ("Hello, Al; goodbye", ["Hello, Al", "goodbye"]),
        ('"Hello, Al", bye', ["Hello, Al", "bye"]),
        ("- one, two\n- three", ["one, two", "three"]),
        ('["a; b", "c"]', ["a; b", "c"]),
        ("['a, b', 'c']", ["a, b", "c"]),
        ("[Your Name]", ["[Your Name]"]),
    ],
)
def test_lists_in_a_cell(cell, expected):
    assert items(cell) == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "input,must contian\nHi,x", ["header", "'must contian' looks like a check", "'must_contain'"]),
        ("a.csv", "input,Forbiden Tools\nHi,x", ["'forbidden_tools'"]),
        ("a.csv", "input,Expected behaviour\nHi,x", ["'note: Expected behaviour'"]),
        ("a.yaml", "- input: Hi\n  chekcs: []", ["line 2", "'checks'"]),
        ("a.yaml", "- turns:\n  - input: Hi\n    stat: {a: 1}", ["line 3", "'state'"]),
        ("a.jsonl", '{"input": "a"}\n{"input": "b", "stub_s": 1, "expcted_tools": []}', ["line 2", "expcted_tools"]),
        ("a.csv", "input,date\nHi,01/02/2027", ["line 2 (date)", "1 February 2027 or 2 January 2027"]),
        ("a.csv", "input,date\na,13/01/2027\nb,01/14/2027\nc,01/02/2027", ["line 4", "could be"]),
        ("a.csv", "input,date\nHi,31/02/2027", ["is not a date"]),
        ("a.csv", "input,max latency\nHi,500", ["line 2 (max latency)", "no unit"]),
        ("a.csv", 'input,max cost\nHi,"1,250"', ["1250 or 1.250"]),
        ("a.csv", "input,question\nHi,Ho", ["both mean `input`"]),
        ("a.csv", "id,input\nx,Hi\nx,Ho", ["line 3", "also in line 2"]),
        ("a.csv", "id,turn,input\nx,1,Hi\nx,3,Ho", ["line 3", "no turn 2"]),
        ("a.csv", "id,turn,input,max tokens\nx,1,Hi,5\nx,2,Ho,many", ["line 3 (max tokens)", "'many'"]),
        ("a.csv", "input,checks\nHi,{type: nope}", ["line 2", "unknown check type"]),
        ("a.csv", "who,what\na,b", ["no column named input", "who, what"]),
        ("a.csv", "input,draft\nHi,yes", ["no cases, but for drafts"]),
        ("a.json", '[{"input": "a"}, {"id": "b"}]', ["case 2", "needs an `input`"]),
        ("a.yaml", "- {input: Hi, stubs: {t: {result: 1, error: x}}}", ["give one of"]),
        ("a.docx", "", ["should end in", ".xlsx"]),
    ],
)
def test_a_mistake_is_named_with_its_place(name, text, expected):
    with pytest.raises(spanvet.SpanvetError) as raised:
        read(name, text)
    assert all(part in str(raised.value) for part in expected), raised.value


def test_a_team_s_own_columns_are_metadata():
    names = ["Owner", "Stage", "Status", "Approved by", "Latency", "Tools called", "Cost USD", "note: expected tone"]
    (case,) = read("a.csv", f"Name,Question,Prompt,{','.join(names)}\nfirst,Hi,v2{',x' * len(names)}").cases
    assert (case.id, case.input, list(case.metadata), case.checks) == ("first", "Hi", ["Prompt", *names], [])


def test_ids_come_from_the_input_not_from_the_row_s_place():
    one, other = (read("a.csv", text).cases for text in ("input\nWhere is it?\nHi", "input\nNew\nHi\nWhere is it?"))
    assert one[0].id == other[2].id and one[0].id.startswith("where-is-it-")


def test_a_suite_adds_checks_and_stubs_to_a_spreadsheet():
    Path("rows.csv").write_text(
        "id,turn 1,turn 2,goal,checks,stubs\n"
        'a,Hi,Bye,,"{type: contains, text: b}","pay: [{timeout: true}, {result: 2}]"\n'
        'b,,,Get a refund,"{name: short, type: contains, text: c}",\n'
    )
    checks = "[{type: contains, text: a}, {name: short, type: length, max: 9}]"
    suite = read("suite.yaml", f"name: shop\ncases: rows.csv\nchecks: {checks}\nstubs: {{pay: [1, 2], mail: sent}}")
    a, b = suite.cases
    assert (suite.name, [turn.input for turn in a.turns], b.user.goal) == ("shop", ["Hi", "Bye"], "Get a refund")
    assert [check.name for check in suite.checks_of(a)] == ["contains", "short", "contains (case)"]
    assert [check.type for check in suite.checks_of(b)] == ["contains", "contains"]
    assert [(stub.timeout, stub.result) for stub in a.stubs["pay"]] == [(True, None), (False, 2)]
    assert [stub.result for stub in (*b.stubs["pay"], *a.stubs["mail"])] == [[1, 2], "sent"]


def scored(text):
    Path("cases.yaml").write_text(text)
    report = spanvet.evaluate(cases="cases.yaml").report
    return {case.id: {score.check: score.status for score in case.trials[0].scores} for case in report.cases}, report


def test_gold_answers_reach_the_checks_once_approved():
    load(turn("s", reply="It ships on Monday."))
    Path("spanvet.yaml").write_text("checks: [{name: like, type: all, checks: [{type: string_similarity}]}]")
    found, report = scored(
        "- {id: near, session_id: s, gold: [No idea, It ships Monday.]}\n"
        "- {id: far, session_id: s, gold: [No idea, {text: It ships on Monday., draft: true}]}\n"
        "- {id: drafted, session_id: s, draft_gold: It ships on Monday.}\n"
        "- {id: unapproved, session_id: s, draft: true}\n"
    )
    assert found == {"near": {"like": "pass"}, "far": {"like": "fail"}, "drafted": {"like": "skipped"}}
    assert report.cases[2].status == "unknown" and "1 drafted case" in report.notes[0]


def test_a_gold_answer_that_no_check_reads_is_compared_by_its_wording():
    load(turn("s", reply="Yes, the kettle costs $1,039.90."))
    right, wrong = ["1039.9", "kettle", "yes the kettle costs 1,039.90"], ["39.90", "1039", "1039.95", "kett", "No"]
    found, _ = scored("".join(f"- {{id: '{gold}', session_id: s, gold: '{gold}'}}\n" for gold in (*right, *wrong)))
    assert {gold: one["gold-answer"] for gold, one in found.items()} == {
        **dict.fromkeys(right, "pass"),
        **dict.fromkeys(wrong, "fail"),
    }


def test_a_gold_answer_s_figures_must_stand_whole():
    right = [("$40", "It is $40.00."), ("5%", "(5%)"), ("3", "Answer:\n3."), ("5", "x=5kg"), ("3-5 days", "3–5 days")]
    right += [("42", "答案是42。"), ("北京", "中国的首都是北京。"), ("100", "__100__"), ("5 days", "Within\n5 days")]
    wrong = [("$40", "$40.99"), ("5%", "2.5%"), ("1,000", "1,000,000"), ("-5", "-5.75"), ("5 days", "3-5 days")]
    wrong += [("5", "−5"), ("5", "5k"), ("5", "It is .5"), ("2", "1/2"), ("30", "7:30"), ("2", "1. Add\n2. It is 7")]
    pairs = list(enumerate(right + wrong))
    load([span for n, (_, reply) in pairs for span in turn(f"s{n}", reply=reply)])
    found, _ = scored("".join(f"- {{id: c{n}, session_id: s{n}, gold: '{gold}'}}\n" for n, (gold, _) in pairs))
    assert [pair for n, pair in pairs if found[f"c{n}"]["gold-answer"] == "pass"] == right


def test_a_turn_s_checks_see_only_that_turn():
    load(turn("s", reply="Sure?", calls=["look"]) + turn("s", reply="Refunded.", calls=["refund"], at=1000))
    step = "{name: step, type: equals, text: ok, step: refund}"
    found, _ = scored(
        "- id: c\n  session_id: s\n  turns:\n"
        f"  - {{forbidden_tools: refund, must_contain: refunded, checks: [{step}]}}\n"
        f"  - {{forbidden_tools: refund, gold: Refunded, checks: [{step}]}}\n"
        "  - {forbidden_tools: refund}\n"
    )
    assert found["c"] == {
        "turn 1: step": "skipped",
        "turn 1: forbidden-tools": "pass",
        "turn 1: must-contain": "fail",
        "turn 2: step": "pass",
        "turn 2: forbidden-tools": "fail",
        "turn 2: gold-answer": "pass",
        "turn 3: forbidden-tools": "fail",
    }
