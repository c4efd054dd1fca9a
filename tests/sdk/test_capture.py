import collections
import dataclasses
import datetime
import decimal
import enum
import io
import json
import sqlite3

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanvet
from spanvet.credentials import MASK, Secrets
from spanvet.sdk._capture import Capture

ARGUMENTS, RESULT = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"
RANDOM = "f3A9x" * 8  # made up, as are all the keys here
SECRET_NAMES = """
    password newPassword db_pwd PASSWD api_key apiKey X-API-Key OPENAI_API_KEY apikey aws_secret_access_key token
    access_token githubToken client_secret private_key_pem Authorization Set-Cookie credentials password_hash
    password2 api_keys refresh_tokens cvv
"""
HARMLESS_NAMES = """
    max_tokens tokens input_tokens token_count tokenizer next_page_token key sort_key keyword keys monkey author
    password_length secretary secret_name auth_method passenger passport boarding_pass shipping key_id
"""


def captured(value, limit=10_000):
    return Capture(Secrets(), limit).text(value)


@dataclasses.dataclass
class Node:
    name: str
    other: object = None
    internal: str = dataclasses.field(default="hidden", repr=False)


class Login(pydantic.BaseModel):
    user: str
    phrase: pydantic.SecretStr
    api_key: str


class Colour(enum.Enum):
    RED = "red"


class Plain:
    def __init__(self):
        self.total, self._cache = 5, "private"


class BrokenRepr:
    def __repr__(self):
        raise RuntimeError


def sqlite_row():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    row = connection.execute("select 1 as id, 'x' as password").fetchone()
    connection.close()
    return row


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (
            Login(user="ann", phrase="x", api_key="y"),
            {"user": "ann", "phrase": "SecretStr('**********')", "api_key": MASK},
        ),
        (collections.namedtuple("Row", "id token")(1, "t"), {"id": 1, "token": MASK}),
        (sqlite_row(), {"id": 1, "password": MASK}),
        ([("Authorization", "x"), ("Accept", "y")], [["Authorization", MASK], ["Accept", "y"]]),
        ([["X-Api-Key", "x"], ["Accept", "y"]], [["X-Api-Key", MASK], ["Accept", "y"]]),
        ('[["X-Api-Key", "x"]]', f'[["X-Api-Key","{MASK}"]]'),
        ({"columns": ["password", "email"]}, {"columns": ["password", "email"]}),
        ({(1, 2): Colour.RED, 3: {4}}, {"[1,2]": "red", "3": [4]}),
        ([datetime.date(2030, 1, 2), decimal.Decimal("1.50"), b"abc"], ["2030-01-02", "1.50", "<3 bytes>"]),
        ([float("nan"), 10**5000, np.int64(3), np.arange(2)], ["nan", "<int>", 3, [0, 1]]),
        ([Plain(), BrokenRepr(), object()], [{"total": 5}, "<BrokenRepr>", "<object>"]),
        ("half \ud83d", "half ?"),
    ],
    ids=range(12),
)
def test_values_become_json(value, expected):
    assert json.loads(captured([value])) == [expected]


def test_cycles_are_marked_and_the_rest_is_kept(traced):
    loop = {"name": "loop"}
    loop["self"] = loop
    parent = Node("parent")
    parent.other = Node("child", parent)
    shared = [1]

    assert spanvet.tool(lambda **_: loop)(loop=loop, tree=parent, twice=[shared, shared]) is loop
    assert traced.one().json(ARGUMENTS) == {
        "loop": {"name": "loop", "self": "<cycle>"},
        "tree": {"name": "parent", "other": {"name": "child", "other": "<cycle>"}},
        "twice": [[1], [1]],
    }


@pytest.mark.parametrize("decorator", [spanvet.tool, spanvet.agent, spanvet.model, spanvet.step])
def test_arguments_are_neither_used_up_nor_changed(traced, decorator):
    @decorator
    def use(messages, file, tools, options):
        options["later"] = True
        return [list(messages), file.read(), list(tools), options]

    result = use(iter("ab"), io.StringIO("text"), (n for n in (1, 2)), {"password": "hunter2"})
    assert result == [["a", "b"], "text", [1, 2], {"password": "hunter2", "later": True}]
    span = traced.one()
    assert "later" not in span.get(ARGUMENTS, span.get("spanvet.input"))


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_secret_names_are_masked_at_any_depth(name):
    assert json.loads(captured({"a": [{"b": {name: "plain"}}]})) == {"a": [{"b": {name: MASK}}]}


@pytest.mark.parametrize("name", HARMLESS_NAMES.split())
def test_harmless_names_are_kept(name):
    assert json.loads(captured({name: "price"})) == {name: "price"}


def test_a_key_is_judged_by_its_value():
    data = {"stripe_key": RANDOM, "key": RANDOM, "idempotency_key": RANDOM[::-1], "has_password": True, "token": None}
    assert json.loads(captured(data)) == data | {"stripe_key": MASK, "key": MASK}


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("use {} please", f"sk-proj-{RANDOM}"),
        ("use {} please", f"sk_live_{RANDOM}"),
        ("use {} please", f"ghp_{RANDOM}"),
        ("use {} please", "AKIA" + "A1B2" * 4),
        ("use {} please", f"eyJ{RANDOM}.{RANDOM}.{RANDOM}"),
        ("a\n{}\nb", f"-----BEGIN RSA PRIVATE KEY-----\n{RANDOM}\n-----END RSA PRIVATE KEY-----"),
        ("Authorization: Bearer {}", RANDOM),
        ("postgres://ann:{}@db/shop", "p@ssword"),
        ("https://shop.example/find?q=lamp&api_key={}&page=2", "abcdef"),
        ("My password: {}", "hunter2"),
        ("Client(user='ann', password='{}')", "correct horse"),
        ('the reply was {{"access_token": "{}", "ttl": 5}}', "abc"),
    ],
)
def test_secrets_are_masked_inside_text(text, secret):
    assert captured(text.format(secret)) == text.format(MASK)


@pytest.mark.parametrize(
    "text",
    [
        "Your password: must be long. The bearer of this letter is a risk-averse-and-very-careful-person.",
        "https://shop.example:8080/users/@ann?sort_key=price&max_tokens=5",
        "order 3f2504e0-4f89-11d3-9a0c-0305e82c3301 at commit " + "a1" * 20,
        '{"key":  "colour", "tokens": 5}',
    ],
)
def test_ordinary_text_is_kept(text):
    assert captured(text) == text


def test_a_long_run_of_pairs_is_read_once():
    assert captured("key=" * 100_000, limit=10**6) == "key=" * 100_000


def test_json_in_a_string_is_masked_and_stays_json():
    assert json.loads(captured('{"pin": 1234, "credentials": {"user": "a"}, "n": 1}')) == {
        "pin": MASK,
        "credentials": MASK,
        "n": 1,
    }


@pytest.mark.parametrize("decorator", [spanvet.tool, spanvet.agent, spanvet.model, spanvet.step])
def test_a_masked_argument_stays_masked_in_results_and_errors(traced, decorator):
    @decorator
    def log_in(password, fail=False):
        if fail:
            raise ValueError(f"{password} is wrong")
        return f"Welcome, {password}"

    secret = "opensesame"
    log_in(secret)
    with pytest.raises(ValueError, match=secret):
        log_in(secret, fail=True)
    assert traced.spans()[1].proto.status.message == f"{MASK} is wrong"
    assert not traced.saw(secret)


def test_a_secret_in_an_error_stays_masked_in_the_calls_that_it_passes_through(traced):
    @spanvet.tool
    def log_in(password):
        raise ValueError(f"{password} is wrong")

    secret = "opensesame"
    with pytest.raises(ValueError, match=secret):
        spanvet.agent(lambda: spanvet.step(lambda: log_in(secret))())()
    assert [span.proto.status.message for span in traced.spans()] == [f"{MASK} is wrong"] * 3
    assert not traced.saw(secret)


@pytest.mark.parametrize(
    "credentials",
    [
        {"user": "annabel", "db": {"password": "opensesame"}},
        Login(user="annabel", phrase="x", api_key="opensesame"),
        ["opensesame"],
    ],
)
@pytest.mark.parametrize("decorator", [spanvet.tool, spanvet.agent])
def test_a_secret_inside_a_masked_argument_stays_masked_in_the_result(traced, decorator, credentials):
    decorator(lambda credentials: "annabel used opensesame")(credentials)
    assert traced.saw(f"annabel used {MASK}")


def test_a_weak_password_does_not_mask_field_names():
    assert json.loads(captured({"password": "content", "content": 1})) == {"password": MASK, "content": 1}


def test_a_secret_streamed_in_pieces_is_masked(traced):
    @spanvet.agent
    def stream():
        yield from ("key sk-", RANDOM[:9], RANDOM[9:])

    list(stream())
    assert traced.one().text("output") == f"key {MASK}"


def test_masking_can_be_widened_narrowed_and_turned_off(traced):
    call = spanvet.tool(lambda **_: None)
    arguments = {"customerSsn": "1", "token": "ETH", "password": "x"}
    traced.configure(mask=("ssn",), unmask=("token",))
    call(**arguments)
    traced.configure(mask=False)
    call(**arguments)
    assert [span.json(ARGUMENTS) for span in traced.spans()] == [
        {"customerSsn": MASK, "token": "ETH", "password": MASK},
        arguments,
    ]


def test_a_huge_argument_is_cut_without_losing_the_others(traced):
    spanvet.tool(lambda **_: json.dumps([{"n": n} for n in range(200_000)]))(page="x" * 3_000_000, order_id="A1")
    span = traced.one()
    arguments = span.json(ARGUMENTS)
    assert (arguments["order_id"], arguments["page"][-2:], span["spanvet.truncated"]) == ("A1", "x…", True)
    assert 800_000 < len(span[ARGUMENTS]) <= 1_000_000
    assert span.json(RESULT)[0] == {"n": 0}


def test_a_conversation_that_is_too_long_keeps_its_end(traced):
    spanvet.model(lambda messages: "ok")([{"role": "user", "content": f"{n} " + "x" * 9000} for n in range(300)])
    span = traced.one()
    assert span.text("input") == "299 " + "x" * 9000
    assert span["spanvet.truncated"]


def test_deep_nesting_is_cut():
    nested = []
    for _ in range(5000):
        nested = [nested]
    assert "<too deep>" in captured(nested)


DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(DATA, max_size=4), st.integers(2, 600))
def test_json_stays_valid_within_any_limit_and_is_whole_unless_marked(data, limit):
    capture = Capture(None, limit)
    text = capture.text(data)
    assert len(text) <= limit
    assert (json.loads(text) == data) != capture.truncated
