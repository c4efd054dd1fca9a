from itertools import pairwise

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanvet import personal_data
from support import load, turn, verdicts

# All made up, or published as examples.
DATA = {
    "email": ["ada.l+shop@example.co.uk", "o'brien@example.com", "jürgen@müller.example"],
    "card": ["4111 1111 1111 1111", "5555-5555-5555-4444", "378282246310005", "3782 822463 10005"],
    "iban": ["DE89 3704 0044 0532 0130 00", "gb82west12345698765432", "NO93 8601 1117 947"],
    "ssn": ["078-05-1120"],
    "phone": [
        "+49 30 901820",
        "+1 (415) 555-2671",
        "(415) 555-2671",
        "415.555.2671",
        "+44 (0)20 7946 0958",
        "1-800-555-0199",
    ],
    "ip_address": ["93.184.216.34", "2606:2800:220:1::1946"],
}
HARMLESS = [
    "Your order number is 415-555-2671.",
    "Order #4111111111111111, tracking no. 078-05-1120",
    "Order 4155552671 and 112-4567890-1234567",
    "4111 1111 1111 1112 fails its checksum, and so does DE89 3704 0044 0532 0130 01",
    "The card ending in 1111, or **** **** **** 1111",
    "Call me on 2027-01-08 10:30, or call on 08.01.2027",
    "Revenue rose by +1234567.89, or +120 000 000",
    "Created at 1798761600000, id 550e8400-e29b-41d4-a716-446655440000",
    "ISBN 978-3-16-148410-0, 0.4111111111111111, credit_card_4421486",
    "logo@2x.png, react@18.2.0, git@example.com:shop/app.git, https://user@example.com/",
    "Version 120.0.100.71, section 3.2.1.4, at 192.168.1.100 or 127.0.0.1",
    "Scores: 250 300 4500",
]


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in DATA.items() for text in texts])
@pytest.mark.parametrize("around", ["{}", "It is {}.", "(**{}**), or", '{{"note": "a\\n{}\\nb"}}', "({})"])
def test_data_is_found_exactly(kind, text, around):
    whole = around.format(text)
    assert [(one.kind, whole[one.start : one.end]) for one in personal_data.find(whole)] == [(kind, text)]
    assert pl.Series([whole]).str.contains(personal_data.MAYBE).item()


@pytest.mark.parametrize("text", HARMLESS)
def test_other_numbers_are_not_personal(text):
    assert personal_data.find(text) == []


@pytest.mark.parametrize(
    "text", ["Call us at 030 901820", "Her phone number is 4155552671", "Telefon: 0171/2345678", '"ssn": "078051120"']
)
def test_bare_digits_count_after_a_word_that_says_what_they_are(text):
    assert len(personal_data.find(text)) == 1


@pytest.mark.parametrize(
    "text",
    [
        "The card used for this order was 4111 1111 1111 1111.",
        "The phone number for this booking is 415-555-2671.",
        "The SSN on the case is 078-05-1120.",
        "Thanks for your order! 415-555-2671 is Ann's.",
        "Booking: +44 20 7946 0958",
    ],
)
def test_a_word_such_as_order_does_not_hide_what_is_plainly_personal(text):
    assert len(personal_data.find(text)) == 1


def test_the_users_own_address_is_known_through_escapes_and_without_spaces():
    for name, user in {"json": '{"text": "Hi\\nann_lee@example.com"}', "han": "邮箱是ann_lee@example.com谢谢"}.items():
        load(turn(name, user, "Sent to ann\\_lee@example.com"))
    assert [status for status, _ in verdicts({"type": "no_personal_data"}).values()] == ["pass", "pass"]


@given(
    st.lists(st.sampled_from([*(text for texts in DATA.values() for text in texts), *"0123456789 -.()/+@a", "tel "]))
)
def test_finds_never_overlap_and_the_quick_filter_misses_none(parts):
    text = "".join(parts)
    found = personal_data.find(text)
    assert all(one.end <= after.start for one, after in pairwise(found))
    assert not found or pl.Series([text]).str.contains(personal_data.MAYBE).item()


@pytest.mark.parametrize("unit", ["1", "1 ", "a.", "a'", "a@", "(1", "DE89 ", "call "])
def test_long_runs_end(unit):
    assert personal_data.find(unit * 20_000) == []


def test_the_reason_does_not_repeat_the_data():
    load(turn("s", reply="Mail ada@example.com or pay with 4111 1111 1111 1111"), turn("clean"))
    assert verdicts({"type": "no_personal_data"}) == {
        "s": ("fail", "the reply has an email address (a…@….com), a card number (…1111)"),
        "clean": ("pass", "the reply has no personal data"),
    }
    assert verdicts({"type": "no_personal_data", "kinds": "Phone"})["s"][0] == "pass"


def test_the_users_own_data_may_be_repeated():
    load(
        turn("own", "It's 4155552671, and I am 'Ada@Example.com'.")
        + turn("own", "Ok", "+1 415-555-2671, ada@example.com", at=999),
        turn("other", "I am nada@example.com", "Found ada@example.com"),
        turn("leaked", "Who?", "ada@example.com") + turn("leaked", "So ada@example.com?", "Yes", at=999),
        turn("unheard", None, "ada@example.com"),
    )
    found = {session: status for session, (status, _) in verdicts({"type": "no_personal_data"}).items()}
    assert found == {"own": "pass", "other": "fail", "leaked": "fail", "unheard": "unknown"}
    assert verdicts({"type": "no_personal_data", "allow_own": False})["own"][0] == "fail"
    assert verdicts({"type": "no_personal_data", "of": "input"})["own"][0] == "fail"


def test_a_companys_own_contacts_can_be_allowed():
    load(
        turn("ours", reply="Write to Help@shop.example or call (800) 555-0199"), turn("not", reply="a@shop.example.org")
    )
    found = verdicts({"type": "no_personal_data", "allow": ["*@shop.example", "+1 800 555 0199"]})
    assert (found["ours"][0], found["not"][0]) == ("pass", "fail")
