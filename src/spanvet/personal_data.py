"""Finds personal data that has a fixed form. It prefers missing an odd spelling to taking an order number for a phone.

Only the standard library is used. Every repetition in a pattern is bounded, so time is linear in the text.
"""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal

Kind = Literal["email", "iban", "card", "ssn", "phone", "ip_address"]
NOUNS: dict[Kind, str] = {
    "email": "an email address",
    "iban": "an IBAN",
    "card": "a card number",
    "ssn": "a US social security number",
    "phone": "a phone number",
    "ip_address": "an IP address",
}
# These are found by their own form. The others may be found in one place and not in another, by the words before them.
ALWAYS_FOUND: tuple[Kind, ...] = ("email", "iban")
_SPACES = " \u00a0\u202f"
_DASHES = "\u2011\u2013"
_GAP = f"[{_SPACES}{_DASHES}-]"

_IBAN_COUNTRIES = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_IBAN_LENGTHS = {country: length for length, countries in _IBAN_COUNTRIES.items() for country in countries.split()}
# For Polars and RE2, to leave few texts for `find`: a text has no data of a kind unless it matches that kind's sign.
# Ids and dates are in most texts, so a sign begins where a word does, and a phone's passes over 2027-01-31.
_WORD_START = r"(?:^|[^0-9A-Za-z_]|\\[nrt])"
_NUMBER_START = rf"(?:^|[^0-9A-Za-z_-]|\\[nrt]|{_WORD_START}-)"
_NEXT = rf"(?:[{_SPACES}{_DASHES}()./-]{{0,3}}[0-9])"
_LIKE_A_YEAR = rf"20(?:[0-9]{{0,2}}[^0-9-]{_NEXT}{{2}}|[0-9]?-{_NEXT}{{3}}|[0-9]{{2}}-?[0-9]{{3}})"
SIGNS: dict[Kind, str] = {
    "email": r"@[^\s@]+\.",
    "iban": rf"{_WORD_START}(?i:{'|'.join(_IBAN_LENGTHS)})[0-9]{{2}}(?:{_GAP}?[A-Za-z0-9]){{11}}",
    "card": rf"{_NUMBER_START}[2-6][0-9]{{3}}(?:(?:{_GAP}|\.)?[0-9]){{10}}",
    "ssn": rf"{_NUMBER_START}[0-9]{{3}}[- ]?[0-9]{{2}}[- ]?[0-9]{{4}}(?:$|[^0-9A-Za-z])",
    "phone": rf"{_NUMBER_START}(?:[013-9]{_NEXT}{{6}}|2[^0]{_NEXT}{{5}}|{_LIKE_A_YEAR})",
    "ip_address": r"[0-9]\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]|[0-9A-Fa-f]{4}:[0-9A-Fa-f]{0,4}:",
}
MAYBE = "|".join(SIGNS.values())
# The first digits and the lengths that Visa, Mastercard, Amex, Diners, JCB, Discover, UnionPay, Maestro and Mir issue.
_ISSUED = re.compile(
    r"4\d{15}(\d{3})?|(5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3(0[0-5]|[689]\d)\d{11}|35\d{14}|6\d{15}(\d{3})?"
)

# A number stands alone: it is not the rest of an id, a decimal or a link.
_ALONE = re.compile(r"(?<![#/])(?<!\w\.)", re.A)  # unless the word before it says what it is, as in "Tel.030 123456"
_BEGINS = r"(?<![\w+])(?<!\w-)(?<!\d[./])"
_ENDS = r"(?![^\W_]|[-./]\d)"
_EMAIL = re.compile(r"(?<![\w.%+-])(\w[\w.%+'-]{0,63}@(?:[^\W_][\w-]{0,62}\.){1,8}([^\W\d_]{2,24}))(?![^\W_])")
# What parts words too: a line break written in JSON, and the scripts that put no space around an address or a number.
BREAK = re.compile(r"\\[nrt]|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
_FILE_TYPES = {"png", "jpg", "jpeg", "gif", "svg", "webp", "js", "css"}
_IBAN_START = re.compile(rf"\b([A-Za-z]{{2}})[0-9]{{2}}(?={_GAP}?[A-Za-z0-9])")
_CARD = re.compile(
    rf"{_BEGINS}(?=(\d{{14,19}}|\d{{4}}({_GAP}|\.)(?:\d{{4}}\2\d{{4}}\2\d{{4}}|\d{{6}}\2\d{{4,5}}))(?![^\W_]|[-.]\d))",
    re.A,
)
_SSN = re.compile(rf"{_BEGINS}(?!000|666|9)\d{{3}}([- ]?)(?!00)\d\d\1(?!0000)\d{{4}}{_ENDS}", re.A)
_DIALLED = re.compile(
    rf"{_BEGINS}\(?\+?\(?\d(?:(?:\)?(?:[{_SPACES}]?/[{_SPACES}]?|\.|{_GAP})?\(?)\d){{6,16}}{_ENDS}", re.A
)
_NORTH_AMERICAN = re.compile(
    rf"(?:1(?:{_GAP}|\.))?(?:\([2-9]\d\d\){_GAP}?[2-9]\d\d{_GAP}|[2-9]\d\d([.\u2011\u2013-])[2-9]\d\d\1)\d{{4}}"
)
_DATE_OR_AMOUNT = re.compile(
    r"(?:19|20)\d\d([-./])\d\d?\1\d\d?\b.*|\d\d?([-./])\d\d?\2(?:19|20)\d\d\b.*"
    r"|\+?\d+\.\d+|\+?\d{1,3}(?:[. ]\d{3})*[. ]000"
)
_ADDRESS = re.compile(
    r"(?<![\w.])(?:\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)|[23][0-9a-f]{3}(?::[0-9a-f]{0,4}){2,7}(?!\w))", re.A | re.I
)


def _label(words: str, between: str = "") -> re.Pattern[str]:
    """Matches the end of the text before a number, if that says what the number is."""
    fillers = f"number|numbers|nummer|no|nr|id|code|is|was|ist|lautet{between}"
    return re.compile(rf"(?<![^\W_])(?:{words})(?:[\W_]{{0,6}}(?:{fillers})){{0,4}}[\W_]{{0,8}}$", re.I)


_OTHER_ID = _label(
    "order|invoice|tracking|ticket|ref|reference|booking|reservation|confirmation|transaction|shipment|case|serial|"
    "part|item|sku|isbn|ean|imei|version|build|v|bestell|rechnungs|sendungs|auftrags"
)
_SENTENCE_END = re.compile(r"(?<!no)(?<!nr)(?<!ref)[.!?]\s", re.I)
_DATA_FOR = re.compile(
    r"\b(?:card|phone|telephone|mobile|ssn|security)(?: number)?(?: used| given| listed| on file)? "
    r"(?:for|on|of|with|in) (?:this|that|the|your|my) $",
    re.I,
)
_PHONE = _label(
    "phones?|telephone|tel|mobile|cell|cellphone|fax|whatsapp|call|called|dial|reach|reached|text|"
    "telefon|ruf|handy|mobil|téléphone|tél|teléfono|telefono",
    "|us|me|him|her|them|you|back|at|on|to|file|unter|es|est",
)
_SOCIAL_SECURITY = _label("ssn|social security")
_PAYMENT = _label("cards?|cc|visa|mastercard|amex|karte")


@dataclass(frozen=True)
class Found:
    """One piece of personal data: `text` stands from `start` to `end`."""

    kind: Kind
    start: int
    end: int
    text: str

    @property
    def identity(self) -> str:
        return identity(self.kind, self.text)

    @property
    def hint(self) -> str:
        """Enough to recognise it by, and too little to use it."""
        if self.kind == "email":
            return f"{self.text[0]}…@….{self.text.rpartition('.')[2]}"
        return "…" + re.sub(r"\W", "", self.text)[-4 if self.kind in ("card", "iban") else -2 :]


def identity(kind: Kind, text: str) -> str:
    """The same for all spellings of one piece of data. A phone number may come with or without its country's code."""
    return normal(kind, text)[-8 if kind == "phone" else 0 :]


def normal(kind: str, text: str) -> str:
    """Without differences of letter case and separator. Unlike `identity`, it is never the same for two pieces."""
    return text.lower() if kind in ("email", "ip_address") else re.sub(r"\W", "", text).lower()


def find(text: str, kinds: Collection[Kind] = NOUNS) -> list[Found]:
    """The personal data in a text, in order and without overlaps."""
    text = BREAK.sub(lambda found: "\n" * len(found[0]), text)
    taken = bytearray(len(text))
    found = []
    for kind, finder in _FINDERS.items():  # all of them, so that the digits of an IBAN are never a phone number
        for start, end in finder(text):
            if not any(taken[start:end]):
                taken[start:end] = b"\1" * (end - start)
                found.append(Found(kind, start, end, text[start:end]))
    return sorted((one for one in found if one.kind in kinds), key=lambda one: one.start)


def _follows(label: re.Pattern[str], match: re.Match[str]) -> bool:
    return label.search(match.string, max(0, match.start() - 60), match.start()) is not None


def _is_other_id(match: re.Match[str]) -> bool:
    """As in "order number 123", but not in "your order! 123" or "the phone number for this order is 123"."""
    before = match.string[max(0, match.start() - 100) : match.start()]
    label = _OTHER_ID.search(before, max(0, len(before) - 60))
    return bool(label and not _SENTENCE_END.search(label[0]) and not _DATA_FOR.search(before, 0, label.start()))


def _is_alone(match: re.Match[str]) -> bool:
    return _ALONE.match(match.string, match.start()) is not None


def _emails(text: str) -> Iterator[tuple[int, int]]:
    for match in _EMAIL.finditer(text) if "@" in text else ():
        before, after = text[max(0, match.start() - 80) : match.start()], text[match.end() : match.end() + 80]
        # In a URL, or user@host:path
        is_login = re.search(r"://[^\s/?#]*$", before) or re.match(r":(~|[\w.-]*/|[\w-]+\.git)", after)
        if match[2].lower() not in _FILE_TYPES and not is_login:
            is_italic = match[1].startswith("_") and after.startswith("_")
            yield match.start(1) + is_italic, match.end(1)


def _ibans(text: str) -> Iterator[tuple[int, int]]:
    for start in _IBAN_START.finditer(text):
        length = _IBAN_LENGTHS.get(start[1].upper())
        rest = length and re.compile(rf"(?:{_GAP}?[A-Za-z0-9]){{{length - 4}}}\b").match(text, start.end())
        if rest and int("".join(str(int(sign, 36)) for sign in rest[0] + start[0] if sign.isalnum())) % 97 == 1:
            yield start.start(), rest.end()


def possible_cards(text: str) -> Iterator[re.Match[str]]:
    """Numbers, in group 1, that a card could have, whatever the words before them say."""
    for match in _CARD.finditer(text):
        digits = re.sub(r"\D", "", match[1])
        luhn = sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits)))
        if luhn % 10 == 0 and _ISSUED.fullmatch(digits):
            yield match


def _cards(text: str) -> Iterator[tuple[int, int]]:
    for match in possible_cards(text):
        if _follows(_PAYMENT, match) or (_is_alone(match) and not _is_other_id(match)):
            yield match.span(1)


def _ssns(text: str) -> Iterator[tuple[int, int]]:
    for match in _SSN.finditer(text):
        if _follows(_SOCIAL_SECURITY, match) or (match[1] == "-" and _is_alone(match) and not _is_other_id(match)):
            yield match.span()


def _addresses(text: str) -> Iterator[tuple[int, int]]:
    for match in _ADDRESS.finditer(text):
        try:
            is_public = ipaddress.ip_address(match[0]).is_global
        except ValueError:
            continue
        # Four small numbers are more often a version or a section.
        if is_public and re.search(r"\d{3}|:", match[0]) and not _is_other_id(match):
            yield match.span()


def _phones(text: str) -> Iterator[tuple[int, int]]:
    for match in _DIALLED.finditer(text):
        number, start = match[0], match.start()
        if number.count("(") > number.count(")"):
            number, start = number[1:], start + 1
        digits = sum(sign.isdigit() for sign in number)
        if _DATE_OR_AMOUNT.fullmatch(number) or (_is_other_id(match) and "+" not in number):
            continue
        if not (_is_alone(match) or number[0] == "+" or (text[match.start() - 1] != "/" and _follows(_PHONE, match))):
            continue
        if american := _NORTH_AMERICAN.match(number):
            if not number[american.end() : american.end() + 1].strip():
                yield start, start + american.end()
        elif (digits >= 9 and re.match(r"\(?\+[1-9]", number)) or (digits <= 15 and _follows(_PHONE, match)):
            yield start, match.end()


_FINDERS: dict[Kind, Callable[[str], Iterator[tuple[int, int]]]] = {
    "email": _emails,
    "iban": _ibans,
    "card": _cards,
    "ssn": _ssns,
    "ip_address": _addresses,
    "phone": _phones,
}
