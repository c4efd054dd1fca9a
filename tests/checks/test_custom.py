import asyncio
import functools
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import spanvet
from spanvet import Result, Session, SpanvetError, Step, Trace
from spanvet.config import load as load_config
from support import Call, cli, key_values, load, request, said, span, sql, turn, verdicts


@pytest.fixture
def shop():
    load(
        turn("good", calls=[Call("get_order"), Call("refund", {"amount": 20})]) + turn("good", "Thanks", "Bye", at=999),
        turn("bad", calls=[Call("refund", {"amount": 500}, agent="billing")]),
        turn("idle"),
    )


def statuses(check):
    return {
        name: found[0] if isinstance(found, tuple) else [s for s, _ in found] for name, found in verdicts(check).items()
    }


def test_the_annotation_sets_the_level(shop):
    @spanvet.check
    def one_turn(session: Session):
        """Done at once."""
        return len(session.traces) == 1

    @spanvet.check
    def says_bye(trace: "spanvet.Trace"):
        return trace.output == "Bye", f"it said {trace.output}"

    @spanvet.check(step="refund", name="small")
    def small_refund(step: Step):
        return Result(step.arguments["amount"] <= 100, "too much", [step])

    assert (one_turn.name, one_turn.description) == ("one_turn", "Done at once.")
    assert verdicts(one_turn)["good"] == ("fail", "one_turn returned False")
    assert verdicts(says_bye)["good"] == [("fail", "it said Done."), ("pass", "it said Bye")]
    assert statuses(small_refund) == {"good": ["pass"], "bad": ["fail"]}
    assert sql("SELECT DISTINCT evidence = [span_id] FROM scores WHERE check_name = 'small'") == [(True,)]
    assert one_turn(spanvet.get_session("idle")) is True


def test_what_a_function_may_return():
    expected = [
        (np.True_, "pass", 1),
        (0.7, "pass", 0.7),
        (Result(0.69, "half an emoji \ud83d"), "fail", 0.69),
        (Result.unknown("no data"), "unknown", None),
        (Result.skipped("no refund"), "skipped", None),
        *((wrong, "error", None) for wrong in (None, "yes", 3, float("nan"), [True], (True, 5), Result(True, "", "a"))),
    ]
    load(*(turn(f"{index:02}") for index in range(len(expected))))
    verdicts(spanvet.check(lambda session: expected[int(session.session_id)][0], name="any", min_score=0.7))
    assert sql("SELECT status, score FROM scores ORDER BY session_id") == [row[1:] for row in expected]


@pytest.mark.parametrize("error", [KeyError("x"), SpanvetError("x"), SystemExit(1), asyncio.CancelledError()])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_is_an_error_of_that_subject_alone(shop, error, is_async):
    def fragile(session: Session):
        if session.session_id == "bad":
            raise error
        return True

    async def awaited(session: Session):
        return fragile(session)

    check = spanvet.check(awaited if is_async else fragile)
    assert statuses(check) == {"good": "pass", "bad": "error", "idle": "pass"}
    assert f"raised {type(error).__name__}" in verdicts(check)["bad"][1]


def test_async_calls_overlap_even_inside_a_running_loop(shop):
    together = asyncio.Barrier(3)

    @spanvet.check(timeout_seconds=20)
    async def meets(session: Session):
        await together.wait()
        return True

    async def notebook():
        return statuses(meets)

    assert set(asyncio.run(notebook()).values()) == {"pass"}


def test_an_async_call_that_hangs_is_given_up(shop):
    @spanvet.check(timeout_seconds=0.05)
    async def hangs(session: Session):
        return session.session_id != "bad" or await asyncio.Event().wait()

    assert verdicts(hangs)["bad"] == ("error", "hangs raised TimeoutError: no result after 0.05 s")


def test_a_turn_that_has_several_traces_is_judged_whole():
    question = said("user", "Where is it?")
    asked = {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "track", "arguments": {}}]}
    result = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "Berlin"}]}
    for at, prompt, answer in [(0, [question], asked), (9, [question, asked, result], said("assistant", "In Berlin"))]:
        messages = {"gen_ai.input.messages": json.dumps(prompt), "gen_ai.output.messages": json.dumps([answer])}
        load(
            [
                span(
                    "chat",
                    {"gen_ai.operation.name": "chat", "gen_ai.conversation.id": "s", **messages},
                    at=(at, at + 5),
                )
            ]
        )

    @spanvet.check
    def whole(turn: Trace):
        return True, f"{turn.input} {[call.name for call in turn.tool_calls]} {turn.output}"

    assert verdicts(whole) == {"s": [("pass", "Where is it? ['track'] In Berlin")]}
    assert statuses(query("SELECT trace_id FROM tool_calls", level="trace")) == {"s": ["fail"]}
    assert statuses({"type": "contains", "text": "berlin", "turns": "every"}) == {"s": "pass"}


def test_one_agents_steps(shop):
    check = spanvet.check(lambda session: (True, str([step.name for step in session.steps])), agent="billing")
    assert verdicts(check)["bad"] == ("pass", "['refund']")


def test_one_agents_replies_and_totals():
    def agent(name, **place):
        return span(f"invoke_agent {name}", {**invoked, "gen_ai.agent.name": name}, **place)

    def chat(parent, reply, at):
        said_so = {"gen_ai.output.messages": json.dumps([said("assistant", reply)]), "gen_ai.usage.input_tokens": at}
        return span("chat m", {"gen_ai.operation.name": "chat", **said_so}, parent=parent, at=(at, at + 5))

    invoked = {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": "s"}
    inner = agent("research", parent=(root := agent("boss", at=(0, 100))), at=(1, 50))
    load([chat(inner, "Notes", 10), inner, chat(root, "Answer", 60), root])

    def shown(turn: Trace):
        return True, f"{turn.output} {turn.input_tokens}"

    assert verdicts(spanvet.check(shown, agent="research")) == {"s": [("pass", "Notes 10")]}
    totals = query("SELECT session_id, true AS passed, input_tokens AS reason FROM sessions", agent="research")
    assert verdicts(totals) == {"s": ("pass", "10")}
    later = agent("research", at=(200, 300))
    cached = chat(later, "More", 210)
    cached.attributes.extend(key_values({"gen_ai.usage.cache_read.input_tokens": 7}))
    load([cached, later])
    totals = query("SELECT session_id, true AS passed, cached_input_tokens AS reason FROM sessions", agent="research")
    assert verdicts(totals) == {"s": ("pass", "7")}


@pytest.mark.parametrize(
    "check",
    [{"type": "python", "function": lambda session: True}, {"type": "sql", "query": "FROM sessions WHERE false"}],
)
def test_missing_spans_make_it_unknown_unless_allowed(check):
    load(turn("s")[:-1])
    assert statuses(check) == {"s": "unknown"}
    assert statuses(check | {"allow_incomplete": True}) == {"s": "pass"}


FILE = """
from spanvet import Session, check
from shop_limits import MOST

@check(min_score=0.9)
def few_calls(session: Session):
    print(session.session_id)
    return len(session.tool_calls) <= MOST

def plain(session):
    return 1 / len(session.tool_calls)
"""


@pytest.fixture
def project(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "shop_limits", raising=False)
    Path("evals").mkdir()
    Path("evals/shop_limits.py").write_text("MOST = 1")
    Path("evals/own.py").write_text(FILE)
    return Path("evals/spanvet.yaml")


def test_a_file_of_checks_and_editing_it(shop, project):
    project.write_text("python: own.py")
    assert [spanvet.evaluate(config=project).sessions_scored for _ in range(2)] == [3, 0]
    assert sql("SELECT session_id FROM scores WHERE status = 'fail'") == [("good",)]
    Path("evals/own.py").write_text(FILE.replace("<=", ">="))
    assert json.loads(cli("eval", "--config", project, "--format", "json").stdout)["sessions_scored"] == 3
    assert sql("SELECT session_id FROM scores WHERE status = 'fail'") == [("idle",)]


def test_a_function_by_name_inside_another_check(shop, project):
    project.write_text("""checks:
      - {type: not, check: {type: python, function: own.py:few_calls}}
      - {type: python, function: own.py:plain}
    """)
    negated, plain = load_config(project).checks
    assert negated.check.min_score == 0.9
    assert statuses(negated) == {"good": "pass", "bad": "fail", "idle": "fail"}
    assert verdicts(plain)["idle"] == ("error", "plain raised ZeroDivisionError: division by zero (own.py, line 11)")


def test_the_version_covers_what_a_function_holds_and_uses():
    def at_most(limit):
        return lambda session: len(session.steps) <= limit

    def version(function, **settings):
        return spanvet.check(function, **settings).version

    assert version(at_most(1)) == version(at_most(1), concurrency=2) != version(at_most(2))
    bound = [functools.partial(lambda limit, session: limit > 1, limit) for limit in (1, 2)]
    assert version(bound[0]) != version(bound[1])
    versions = set()
    for words in ("a", "b"):
        Path("words.txt").write_text(words)
        versions.add(version(at_most(1), uses=Path("words.txt").absolute()))
    assert len(versions) == 2


@pytest.mark.parametrize(
    ("source", "config", "message"),
    [
        ("x = (", "python: own.py", "own.py raised SyntaxError"),
        ("\nimport nothing_like_it", "python: own.py", r"ModuleNotFoundError.*\(own.py, line 2\)"),
        ("", "python: own.py", "has no function with @spanvet.check"),
        ("", "python: other.py", "Cannot read"),
        ("", "checks: [{type: python, function: own.py:absent}]", "own.py has no function 'absent'"),
        ("", "checks: [{type: python, function: absent}]", "does not name a file and a function"),
        ("import spanvet\n@spanvet.check\ndef f(a, b): ...", "python: own.py", "f must take one argument"),
        ("import spanvet\n@spanvet.check\ndef f(a: str): ...", "python: own.py", "a Trace or a Step, not str"),
        ("import spanvet\n@spanvet.check(knid=1)\ndef f(a): ...", "python: own.py", "Did you mean 'kind'"),
        (FILE, "{python: own.py, checks: [{name: few_calls, type: json}]}", "named 'few_calls'"),
    ],
)
def test_mistakes_in_python_checks(project, source, config, message):
    Path("evals/own.py").write_text(source)
    project.write_text(config)
    with pytest.raises(SpanvetError, match=f"spanvet.yaml, line 1.*{message}"):
        load_config(project)


def test_a_level_that_contradicts_the_annotation():
    def by_turn(trace: Trace): ...

    with pytest.raises(SpanvetError, match="takes a Trace, so its level cannot be session"):
        spanvet.check(by_turn, level="session")


def query(text, **settings):
    return {"type": "sql", "query": text, **settings}


def test_each_row_of_a_query_is_a_failure(shop):
    big = "SELECT *, 'refunded ' || arguments.amount AS reason FROM tool_calls WHERE arguments.amount::INT > 100; -- €"
    assert verdicts(query(big)) == {
        "good": ("pass", "the query returned no row for it"),
        "bad": ("fail", "refunded 500"),
        "idle": ("pass", "the query returned no row for it"),
    }
    assert sql("SELECT evidence FROM scores WHERE status = 'fail'") == sql(
        "SELECT [span_id] FROM tool_calls WHERE agent = 'billing'"
    )
    assert statuses(query(big, kind="tool")) == {"good": ["pass", "pass"], "bad": ["fail"]}
    assert statuses({"type": "not", "level": "trace", "check": query("FROM traces WHERE turn = 2")})["good"] == [
        "fail",
        "pass",
    ]


def test_a_query_with_verdicts(shop):
    Path("small.sql").write_text(
        "SELECT session_id, arguments.amount::INT < 100 AS Passed, 0.25 AS score FROM tool_calls"
    )
    assert verdicts(query("small.sql")) == {
        "good": ("unknown", "`passed` is NULL"),
        "bad": ("fail", "`passed` is false"),
        "idle": ("skipped", "the query returned no row for it"),
    }
    assert sql("SELECT DISTINCT score FROM scores ORDER BY 1") == [(0.25,), (None,)]
    assert statuses(query("SELECT session_id, true AS passed, turns AS score FROM sessions"))["good"] == "error"


def test_a_query_that_breaks_on_one_session_judges_the_others(shop):
    check = query("FROM traces WHERE (CASE WHEN session_id = 'bad' THEN output ELSE '1' END)::INT > 5")
    assert statuses(check) == {"good": "pass", "bad": "error", "idle": "pass"}


def test_a_query_that_never_ends_is_stopped(shop):
    endless = "SELECT session_id FROM sessions, range(1_000_000_000_000) AS r(n) WHERE hash(n, session_id) = 1"
    assert verdicts(query(endless, timeout_seconds=0.2))["idle"] == ("error", "the query took over 0.2 s")


def test_two_services_with_one_session_id_are_kept_apart():
    load(request(turn("s", calls=["a"]), "one"), request(turn("s"), "two"))
    verdicts(query("SELECT session_id FROM tool_calls"))
    assert sql("SELECT service, status FROM scores ORDER BY 1") == [("one", "fail"), ("two", "pass")]


def test_a_query_on_text_that_was_not_recorded_is_unknown():
    load(turn("s", None, None))
    assert statuses(query("SELECT session_id FROM traces WHERE output LIKE '%sorry%'")) == {"s": "unknown"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("FROM sessions; FROM sessions", "exactly one SELECT"),
        ("COPY sessions TO 'out.csv'", "exactly one SELECT"),
        ("SET enable_external_access = true", "exactly one SELECT"),
        ("FROM read_csv('ids.csv')", "cannot read files"),
        ("FROM 'ids.csv'", "cannot read files"),
        ("FROM glob('*')", "cannot read files"),
        ("FROM scores", "A check sees the views sessions, production, traces"),
        ("SELECT nope FROM sessions", "nope"),
        ("SELECT 1", "must return session_id"),
        ("SELECT session_id, 'no' AS passed FROM sessions", "must be true or false"),
        ("absent.sql", "Cannot read"),
    ],
)
def test_a_query_is_one_select_that_reaches_no_file(text, message):
    Path("ids.csv").write_text("session_id\ns\n")
    Path("spanvet.yaml").write_text(f'checks:\n  - type: sql\n    query: "{text}"')
    with pytest.raises(SpanvetError, match=f"line 3.*{message}"):
        load_config(None)
    assert not Path("out.csv").exists()
