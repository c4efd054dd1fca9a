"""What redaction makes of single texts."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanvet import personal_data, placeholders
from spanvet.ingest.redaction.settings import Redact
from spanvet.ingest.redaction.texts import Texts

CARD, IBAN = "4111 1111 1111 1111", "DE89 3704 0044 0532 0130 00"


def redacting(key=b"key", **rules):
    return Texts(Redact(**rules).rules, key)


ALL = redacting(
    kinds="all", keys=["password", "name", "*token*", "address", "user_id", "pet.age"], patterns={"member": r"\bK-\d+"}
)


def labels(text):
    return re.sub(placeholders.PATTERN, r"<\1>", text)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"Mail ann@example.com, card {CARD}, {IBAN}.", "Mail <email>, card <card>, <iban>."),
        ("Call 555-234-5678 about order 5552345678", "Call <phone> about order 5552345678"),
        (f"For the booking: {CARD}", "For the booking: <digits>"),
        ("SSN 123-45-6789 from 203.1.113.200", "SSN <ssn> from <ip_address>"),
        ("key sk-abcdefghij1234567890 at db://app:pw@host/x", "key <secret> at db://app:<secret>@host/x"),
        ("Member K-12, not OK-12", "Member <member>, not OK-12"),
        ("GET /x?password=a1&to=ann%40example.com", "GET /x?password=<redacted>&to=<email>"),
        ("Name: Ann Lee\nCity: Bonn", "Name: <redacted>\nCity: Bonn"),
        (r'{"a": "Hi\nann@example.com\nK-1"}', r'{"a": "Hi\n<email>\n<member>"}'),
        (r'{"a":"ann\u0040example.com","pass\u0077ord":1}', r'{"a":"<email>","pass\u0077ord":"<redacted>"}'),
        (r"cut off: Hi\\nann\\u0040example.com", r"cut off: Hi\\n<email>"),
        ('{"n": 4111111111111111, "phoneNumber": 5552345678}', '{"n": "<card>", "phoneNumber": "<phone>"}'),
        ("[null, 4111111111111111]", '[null, "<card>"]'),
        ('{"ann@example.com": 1.50}', '{"<email>": 1.50}'),
        (
            '{"address": {"zip": 53111, "lines": ["a", null]}}',
            '{"address": {"zip": "<redacted>", "lines": ["<redacted>", null]}}',
        ),
        ('{"address": "write to ann@example.com"}', '{"address": "<redacted+email>"}'),
        (
            '{"PassWord": "a", "userId": 7, "user.id": 7}',
            '{"PassWord": "<redacted>", "userId": "<redacted>", "user.id": "<redacted>"}',
        ),
        ('{"a": 1, "password": "cut sho', '{"a": 1, "password": "<redacted>'),
        ('It gave {"password": "a b"} twice', 'It gave {"password": "<redacted>"} twice'),
        ("{'password': 'it\\'s', 'x': User(name='Ann')}", "{'password': '<redacted>', 'x': User(name='<redacted>')}"),
        (
            '{"max_tokens": 5, "id_tokens": ["x"], "token": 5}',
            '{"max_tokens": 5, "id_tokens": ["<redacted>"], "token": "<redacted>"}',
        ),
        ('{"name": "find", "arguments": {"name": "Ann"}}', '{"name": "find", "arguments": {"name": "<redacted>"}}'),
        ('{"role": "user", "name": "Ann", "content": "Hi"}', '{"role": "user", "name": "<redacted>", "content": "Hi"}'),
        ('{"properties": {"name": {"type": "string"}}}', '{"properties": {"name": {"type": "string"}}}'),
        ("_ann@example.com_ at https://x.org?to=ann@example.com:a", "_<email>_ at https://x.org?to=<email>:a"),
        ("请发给ann@example.com谢谢IBAN是DE89370400440532013000的", "请发给<email>谢谢IBAN是<iban>的"),
        ("Card #4111111111111111/123 at /x/4111111111111111", "Card #<card>/123 at /x/<digits>"),
        ("Tel.030 1234567, ssn#123-45-6789, /to/+14155552671", "Tel.<phone>, ssn#<ssn>, /to/<phone>"),
        ("#555-234-5678 at /call/5552345678", "#555-234-5678 at /call/5552345678"),
        ("Cookie: a=1; id=abc\nAuthorization: Token a1b2", "Cookie: <secret>\nAuthorization: Token <secret>"),
        (
            "**Name:** Ann\n**Name**: Bo\npassword  =  a1",
            "**Name:** <redacted>\n**Name**: <redacted>\npassword  =  <redacted>",
        ),
        ("User(address=At(street='Elm)'), n=1)", "User(address=<redacted>, n=1)"),
        ("User(address={'street': 'Elm'}, name=['Ann'])", "User(address=<redacted>, name=<redacted>)"),
        (
            "{'at': date(2020, 1, 1), 'name': None, 'address': {'street': 'Elm'}, 'n': 1}",
            "{'at': date(2020, 1, 1), 'name': <redacted>, 'address': <redacted>, 'n': 1}",
        ),
        ("{'address': ('Elm', 1), 'password': b'a,b'}", """{'address': "<redacted>", 'password': "<redacted>"}"""),
        ('{"address": {"zip": 5311', '{"address": {"zip": "<redacted>"'),
        ('{"properties": {"address": {"line": "Elm"}}}', '{"properties": {"address": {"line": "<redacted>"}}}'),
        ('{"pet": [{"age": 7, "n": 1}], "age": 7}', '{"pet": [{"age": "<redacted>", "n": 1}], "age": 7}'),
        ('{"usage": {"phone": {"number": 5552345678}}}', '{"usage": {"phone": {"number": "<phone>"}}}'),
        ('{"tokens": 4111111111111111, "pin": true}', '{"tokens": "<card>", "pin": true}'),
        ('{"toolUse": {"name": "find"}}', '{"toolUse": {"name": "find"}}'),
        ('Pick ["a" or "b"] on 2027-01-08 for $1,234,567.89', 'Pick ["a" or "b"] on 2027-01-08 for $1,234,567.89'),
    ],
)
def test_private_parts_go_and_the_rest_stays_as_written(text, left):
    assert labels(redacted := ALL.text(text)) == left
    assert ALL.text(redacted) == redacted


def test_one_value_has_one_placeholder_and_two_have_two():
    same = [f"card {CARD}", '{"n": 4111111111111111}', '{"password": "4111-1111-1111-1111"}']
    assert len({re.search(placeholders.PATTERN, ALL.text(text))[0] for text in same}) == 1
    different = ["+1 212 555 1234", "+1 312 555 1234", *(f"u{n}@example.com" for n in range(500))]
    assert len(set(map(ALL.text, different))) == len(different)
    assert redacting(b"other", kinds="email").text("ann@example.com") != ALL.text("ann@example.com")


def test_rules_that_overlap_leave_nothing_of_either_match():
    texts = redacting(kinds="email", patterns=[r"From: \w+ \w+"])
    assert labels(texts.text("From: Ann ann@example.com!")) == "<text+email>!"


def test_rules_spare_token_counts_placeholders_and_a_runs_session():
    texts, session = redacting(patterns=[r"\d{2,}"]), "spanvet-12345678-123456789012"
    assert texts.value("12345", "gen_ai.usage.input_tokens") == "12345"
    assert ALL.value(usage := '{"input_tokens": 12345}', "mlflow.chat.tokenUsage") == usage
    assert texts.text(session) == session
    assert texts.text(once := texts.text("zip 12345")) == once != "zip 12345"


@settings(max_examples=300)
@given(
    st.sampled_from(["", "tel ", "tel-", "tel -", "tel\\n", "ssn#", "x.", "(", "é"]),
    st.sampled_from([CARD, IBAN, "123-45-6789", "+2012 345 678", "2 34 56 78", "20-123456", "2012-345", "201 2345"]),
    st.sampled_from(["", ".", "_", "/1", "é"]),
)
def test_the_quick_sieve_lets_through_all_that_would_be_found(before, number, after):
    for found in personal_data.find(text := before + number + after):
        assert re.search(personal_data.SIGNS[found.kind], text)


def test_json_in_strings_past_the_limit_is_replaced_whole():
    text = "ann@example.com"
    for _ in range(14):
        text = json.dumps([text])
    assert "ann" not in ALL.text(text)


_PRIVATE = ["zoë@example.com", CARD, "K-77123", "sk-abcdefghij1234567890"]
_text = st.lists(st.sampled_from([*_PRIVATE, '"', "\\", "'", "{", '["', "é😀", "x", ":", "\ud800"]), max_size=4)
_value = st.recursive(
    st.one_of(_text.map("\n".join), st.none(), st.integers(), st.just(4111111111111111)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.dictionaries(st.sampled_from(["a", "b c", "password", "name", "type"]), inner, max_size=3),
        inner.map(lambda value: json.dumps([value])),
        inner.map(lambda value: f"Result: {[value]!r}"),
    ),
    max_leaves=8,
)


def shape(value):
    if isinstance(value, dict):
        return {key: shape(member) for key, member in value.items()}
    return [shape(member) for member in value] if isinstance(value, list) else value is None


@settings(max_examples=200)
@given(_value, st.booleans(), st.sampled_from([None, 1]))
def test_json_keeps_its_shape_and_loses_all_private_values(value, is_ascii, indent):
    redacted = ALL.text(json.dumps({"v": value}, ensure_ascii=is_ascii, indent=indent))
    assert shape(json.loads(redacted)) == shape({"v": value})
    assert not re.search("example|1111 ?1111|K-77|abcdefghij", redacted)


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"{}[]\"':,\\ 1\n=", '"password"', "name", "\\u00", "true", " ann@example.com "])))
def test_broken_json_loses_its_addresses_too(pieces):
    assert "example" not in ALL.text("".join(pieces))
