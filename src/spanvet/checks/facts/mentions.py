"""Finds the facts that a text mentions, and reads them however they are spelled.

Polars cuts the mentions out of whole columns, and Python reads each distinct one. A fact `wants` some keys as a
claim and `offers` some as a source; a source supports a claim if they share a key.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime
from functools import cache, lru_cache
from typing import Literal, NamedTuple
from urllib.parse import unquote

import polars as pl

from spanvet.checks.facts.words import CURRENCIES, LETTER_SCALES, MONTHS, PERCENT, RANGE, SCALES, UNITS, either

FactKind = Literal["price", "number", "percentage", "date", "time", "id", "link", "email", "quotation"]
MAX_COUNT = 12  # a whole number up to this, with no unit, is taken for a count or a label


class Fact(NamedTuple):
    """`values` has each reading of an ambiguous spelling, the likeliest first. `step` is what it is rounded to.

    A price's `unit` is its currency. A number's is what it measures, and `size` that of the unit as written.
    Dates, times and ids are in `names`: 2027-01-08 (or -01-08, 2027-01), 14:30.
    """

    kind: FactKind
    values: tuple[float, ...] = ()
    names: tuple[str, ...] = ()
    unit: str = ""
    size: float = 1.0
    step: float = 1.0

    @property
    def is_count(self) -> bool:
        return self.kind == "number" and not self.unit and self.step == 1 and self.values[0] <= MAX_COUNT


_END = r"(?-u:\b)"  # Unicode's word boundary would put Polars on a far slower engine
_GAP = "[ \u00a0\u202f]"
_DIGITS = r"[0-9]+(?:[.,][0-9]+|['’\u00a0\u202f\u2009][0-9]{3})*"
_SPACED = rf"(?:[0-9]{{1,3}}(?: [0-9]{{3}})+(?:[.,][0-9]{{1,2}})?{_END}|{_DIGITS})"
_SPLITTER = f"({_SPACED})"
_SCALE = rf"(?:{_GAP}?{either(SCALES)}{_END})"
_PRICE_SCALE = rf"(?:{_SCALE}|{either(LETTER_SCALES)}{_END})"
_SIGN = either(sign for sign in CURRENCIES if not (sign.isascii() and sign.isalpha()) and len(sign) < 4)
_CODE = either(code for code in CURRENCIES if code.isascii() and code.isalpha() and len(code) < 4)
_CURRENCY_WORD = either(word for word in CURRENCIES if word[-1].isascii() and word[-1].isalpha())
_CURRENCY = either(CURRENCIES)
_MONTH = rf"{either(MONTHS)}{_END}"
_DAY = r"(?:3[01]|[12][0-9]|0?[1-9])"
_NTH = rf"{_DAY}(?:st|nd|rd|th|er|º)?"
_YEAR = rf"(?:19|20)[0-9]{{2}}{_END}"
_AND_YEAR = rf"(?:\.?,?(?: de)?[ -]{_YEAR})?"
_TO = rf"(?:{_GAP}?[-–—]{_GAP}?| {either(RANGE)} )"
_MERIDIEM = rf"{_GAP}?(?:[AaPp]\.[Mm]\.|[AaPp][Mm]{_END})"
_CLOCK = r"(?:2[0-4]|[01]?[0-9])"
_FORMS = {
    "repr": r"date(?:time)?\([0-9]{4}(?:, ?[0-9]+){2,6}",
    "iso": rf"[12][0-9]{{3}}[-/.][01]?[0-9][-/.]{_DAY}(?:T|{_END})|[0-9]{{4}}年[01]?[0-9]月{_DAY}日",
    "numeric": rf"{_DAY}[-/.]{_DAY}[-/.]{_YEAR}|{_DAY}/{_DAY}/[0-9]{{2}}{_END}|[0-3][0-9]\.[01][0-9]\.[0-9]{{2}}{_END}",
    "written": rf"(?:{_NTH}\.?[-–])?{_NTH}\.?(?: of| de)?(?:{_GAP}|-)?{_MONTH}{_AND_YEAR}"
    rf"|{_END}{_MONTH}\.?(?: de)?{_GAP}{_YEAR}"
    rf"|{_END}{_MONTH}\.?(?: the)?{_GAP}{_NTH}{_END}(?:[-–]{_NTH}{_END})?{_AND_YEAR}",
    "clock": rf"{_CLOCK}:[0-5][0-9](?::[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-][0-9]{{2}}:?[0-9]{{2}})?)?(?:{_MERIDIEM})?"
    rf"|{_CLOCK}(?:\.[0-5][0-9])?(?:{_MERIDIEM}|{_GAP}Uhr{_END})|{_CLOCK}{_GAP}?h{_GAP}?[0-5][0-9]{_END}",
    "price": rf"(?:{_SIGN}|{_END}{_CODE}){_GAP}?-?{_DIGITS}{_PRICE_SCALE}?"
    rf"|{_SPACED}{_PRICE_SCALE}?(?:[.,]-)?{_GAP}?{_CURRENCY_WORD}{_END}"
    # In "2 $50 vouchers" the sign belongs to what follows it.
    rf"|{_SPACED}{_PRICE_SCALE}?(?:[.,]-)?{_GAP}?{_SIGN}(?:{_DIGITS})?",
    "percentage": rf"(?:{_DIGITS}{_TO})?{_DIGITS}{_GAP}?(?:%|{either(PERCENT[1:])})",
    "duration": r"[0-9]+ ?(?:hours?|hrs?|h|Stunden?|heures?|horas?),? (?:and |und |et |y )?"
    rf"[0-9]+ ?[Mm](?:in[a-z]*)?{_END}",
    "quantity": rf"(?:{_DIGITS}{_TO})?{_DIGITS}(?:{_GAP}|-)?{either(UNITS)}{_END}",
    "phone": rf"\+[0-9]{{1,3}}(?:[ .-]?\(?[0-9]{{2,5}}\)?){{3,5}}{_END}|\([0-9]{{3}}\) ?[0-9]{{3}}[ .-][0-9]{{4}}",
    "scaled": rf"{_DIGITS}{_SCALE}|[0-9]+\.[0-9]+[MB]{_END}|[0-9]{{1,3}}(?: [0-9]{{3}})+,[0-9]{{1,2}}{_END}",
    "code": r"(?:[A-Za-z]+[_-]?){1,6}[0-9][0-9A-Za-z]*(?:[_-][0-9A-Za-z]+)*(?:\.[0-9]+)*"
    r"|[0-9]+(?:-[0-9]+-[0-9A-Za-z]|[_-]?[A-Za-z])[0-9A-Za-z]*(?:[_-][0-9A-Za-z]+)*",
    "number": _DIGITS,
}
FIGURE = "|".join(f"(?:{pattern})" for pattern in _FORMS.values())
_SCALES = SCALES | LETTER_SCALES
_PLAIN = re.compile(r"([$€£]?)([1-9][0-9]{0,5}(?:\.[0-9]{1,2})?)")
_HOST = r"(?:[A-Za-z0-9-]+\.)+"
_PATH = r"""[^\s"'<>()\[\]{}\\|*`“”‘’]*"""
_DOMAIN = rf"(?:com|org|net|edu|gov|eu|de|fr|es|nl|uk|ch|example){_END}"
ADDRESS = (
    rf"[A-Za-z0-9][A-Za-z0-9._%+-]*@{_HOST}[A-Za-z]{{2,}}|(?i:https?://|www\.){_PATH}|{_HOST}{_DOMAIN}(?:/{_PATH})?"
)
MAYBE_ADDRESS = rf"@|://|(?i:www)\.|\.{_DOMAIN}"


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(_END, r"(?a:\b)"))


@cache
def _forms() -> re.Pattern[str]:
    return _compiled("|".join(f"(?P<{name}>{pattern})" for name, pattern in _FORMS.items()))


def unescaped(texts: pl.Series) -> pl.Series:
    """Texts without the escapes of JSON and of Python's reprs, however often they were applied."""
    places = texts.str.contains("\\", literal=True).arg_true()
    if places.is_empty():
        return texts
    some = texts.gather(places).str.replace_all(r"\\{2,}", "\\")
    codes = some.str.extract_all(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})").explode().drop_nulls().unique()
    signs = {code: chr(int(code[2:], 16)).encode(errors="replace").decode() for code in codes}
    signs |= {"\\n": "\n", "\\r": "\n", "\\t": " ", "\\/": "/", '\\"': '"', "\\'": "'"}
    return texts.clone().scatter(places, some.str.replace_many(signs))


def located(text: str, mentions: list[str]) -> Iterator[tuple[int, int, tuple[Fact, ...]]]:
    """The start, the end and the facts of each of the `FIGURE`s that were cut from `text`."""
    end = 0
    for mention in mentions:
        start = text.index(mention, end)
        end = start + len(mention)
        yield start, end, figure(mention)


def readings(digits: str) -> tuple[tuple[float, ...], float]:
    """What a number may mean, and what it is rounded to: 1,234 is 1234 or 1.234. No reading if it is no number."""
    if digits.isdigit():
        return (float(digits),), 1.0
    whole, point, part = digits.partition(".")
    if len(part) < 3 and point and (whole + part).isdigit():
        return (float(digits),), 10.0 ** -len(part)
    parts = re.split(r"([.,])", re.sub(r"['’\s]", "", digits))
    groups, marks = parts[::2], parts[1::2]

    def is_grouped(groups: list[str], marks: list[str]) -> bool:
        sizes = [len(group) for group in groups]
        fits = sizes[0] <= 3 and groups[0][0] != "0" and sizes[-1] == 3 and set(sizes[1:]) <= {2, 3}
        return not marks or (fits and len(set(marks)) == 1)

    found = []
    if is_grouped(groups, marks):
        found.append((float("".join(groups)), 1.0))
    if marks and marks[-1] not in marks[:-1] and is_grouped(groups[:-1], marks[:-1]):
        decimal = (float(f"{''.join(groups[:-1])}.{groups[-1]}"), 10.0 ** -len(groups[-1]))
        found.insert(0 if marks[-1] == "." else len(found), decimal)
    return tuple(value for value, _ in found), found[0][1] if found else 1.0


@lru_cache(maxsize=1 << 15)
def figure(mention: str) -> tuple[Fact, ...]:
    """The facts in one match of `FIGURE`. A range has two, and what only looks like a fact has none."""
    if plain := _PLAIN.fullmatch(mention):  # by far the commonest, so it is spared the long pattern
        values, step = readings(plain[2])
        return (Fact("price" if plain[1] else "number", values, (), plain[1], 1.0, step),)
    match = _forms().fullmatch(mention) if len(mention) <= 200 else None
    form, text = match and match.lastgroup, mention.lower()
    if form in ("price", "percentage", "quantity", "scaled", "number"):
        return _amounts(form, text)
    if form in ("code", "phone"):
        return _code(mention, is_phone=form == "phone")
    numbers = [int(digits) for digits in re.findall("[0-9]+", text)] if form else []
    match form:
        case "repr":
            return _dates(numbers[:3]) + (_times(numbers[3] * 60 + numbers[4]) if len(numbers) > 4 else ())
        case "iso":
            return _dates(numbers)
        case "numeric":
            first, second, year = numbers
            years = [year] if year > 99 else [2000 + year, 1900 + year]
            orders = [(second, first), (first, second)][: 1 if "." in text else 2]
            return _dates(*([year, *order] for year in years for order in orders))
        case "written":
            month = next((MONTHS[word] for word in re.findall(r"[^\W\d]+", text) if word in MONTHS), None)
            if month is None or re.fullmatch(r"[0-9]+ may", mention):  # as in "2 may apply"
                return _amounts("number", str(numbers[0]))
            year = numbers.pop() if numbers[-1] > 31 else 0
            days = tuple(fact for day in numbers for fact in _dates([year, month, day]))
            return days if numbers else (Fact("date", names=(f"{year}-{month:02}",)),)
        case "clock":
            hour, minute = [*numbers, 0][:2]
            if half := re.search(r"([ap])\.?m", text):
                return _times((hour % 12 + 12 * (half[1] == "p" or hour > 12)) * 60 + minute)
            is_open = len(numbers) < 3 and hour <= 12 and text[0] != "0"
            return _times(*((hour + later) * 60 + minute for later in (0, 12)[: 1 + is_open]))
        case "duration":
            return (Fact("number", (numbers[0] * 60.0 + numbers[1],), unit="time", size=60.0),)
    return ()


def _amounts(form: str, text: str) -> tuple[Fact, ...]:
    if form == "number" and text.isdigit() and (len(text) > 6 or (text[0] == "0" and len(text) > 2)):
        return (Fact("id", (float(text),) if len(text) < 16 else (), (text,)),)
    pieces = _compiled(_SPLITTER).split(text)
    numbers, before, after = pieces[1::2], pieces[0], pieces[-1].strip(" \u00a0\u202f-.,")
    if form == "price" and len(numbers) == 2:
        numbers, before = numbers[1:], pieces[2]
    scale = next((_SCALES[word] for word in re.findall(r"\w+", after) if word in _SCALES), 1.0)
    kind: FactKind = "price" if form == "price" else "percentage" if form == "percentage" else "number"
    unit, size = UNITS.get(after, ("", 1.0)) if form == "quantity" else ("", 1.0)
    if form == "price":
        sign = _compiled(_CURRENCY).search(before + after)
        unit = CURRENCIES.get(sign[0], "") if sign else ""
    facts = []
    for digits in numbers:
        values, step = readings(digits)
        if unit in ("$", "£") and "," in digits:  # $1,250 is never a dollar and a quarter
            values = values[:1]
        if values:
            facts.append(Fact(kind, tuple(value * scale for value in values), (), unit, size, step * scale))
        elif "," not in digits:  # a version, or an IP address
            facts.append(Fact("id", names=(digits,)))
        else:  # a list without spaces
            facts += [Fact(kind, readings(part)[0], (), unit, size) for part in digits.split(",") if readings(part)[0]]
    return tuple(facts)


def bare_id(text: str) -> str:
    return text.lower().replace("-", "").replace("_", "").lstrip("#")


def _code(mention: str, *, is_phone: bool) -> tuple[Fact, ...]:
    if word := re.fullmatch(r"([0-9]+)(?:(?:-[A-Za-z][a-z]+)+|[a-z]+|[A-Z])|[a-z]+-([0-9]+)|[x×]([0-9]+)", mention):
        return _amounts("number", word[1] or word[2] or word[3])  # 2nd, 5-star, mid-2027, x3
    bare = re.sub("[^0-9]", "", mention) if is_phone else bare_id(mention)
    names = [bare]
    if bare.isdigit() and len(bare) > 9:  # a telephone number, with or without its country
        names.append(bare[-9:])
    elif serial := re.fullmatch(r"[A-Za-z_-]+[_-]([0-9]{4,})", mention):
        names.append(serial[1])
    return (Fact("id", names=tuple(names)),)


def _dates(*candidates: list[int]) -> tuple[Fact, ...]:
    names = [f"{year or ''}-{month:02}-{day:02}" for year, month, day in candidates if 0 < month < 13 and 0 < day < 32]
    return (Fact("date", names=tuple(dict.fromkeys(names))),) if names else ()


def _times(*minutes: int) -> tuple[Fact, ...]:
    names = tuple(f"{minute // 60 % 24:02}:{minute % 60:02}" for minute in minutes)
    return (Fact("time", tuple(float(minute % 1440) for minute in minutes), names),)


def as_date(name: str, year: int) -> date | None:
    """The day that a date's name stands for, in `year` if it has none."""
    try:
        return date.fromisoformat(f"{year}{name}" if name[0] == "-" else name)
    except ValueError:
        return None


def address(mention: str) -> tuple[Fact, ...]:
    """The fact in one match of `ADDRESS`."""
    if "@" in mention and "/" not in mention:
        return (Fact("email", names=(mention.lower(),)),)
    link = re.sub(r"(?i)^(https?://)?(www\.)?", "", unquote(mention).replace("&amp;", "&").rstrip("/"))
    host, rest = re.split(r"(?=[/?#])|$", link, maxsplit=1)
    return (Fact("link", names=(host.lower() + rest,)),) if host else ()


def _amount_keys(prefix: str, fact: Fact, factor: float = 1.0) -> list[str]:
    return [f"{prefix} {value * factor:.15g}" for value in fact.values]


def wants(fact: Fact) -> list[str]:
    """A figure with a unit is supported by a bare one, or by one with the same unit, but not by another unit."""
    match fact.kind:
        case "percentage":
            return _amount_keys("bare", fact) + _amount_keys("%", fact) + _amount_keys("bare", fact, 0.01)
        case "price" | "number" if fact.unit:
            return _amount_keys("bare", fact) + _amount_keys(fact.unit, fact, fact.size)
        case "price" | "number":
            return _amount_keys("any", fact)
        case "date":  # a source that names no year leaves it open
            return [f"date {name}" for name in fact.names] + [f"yearless {name[4:]}" for name in fact.names]
        case "id":  # ORD-8841 may be made of a bare 8841, but not of RMA-8841
            whole, *parts = fact.names
            return [f"any {whole}", *(f"{'any' if whole.isdigit() else 'bare'} {part}" for part in parts)]
    return [f"{fact.kind} {name}" for name in fact.names]


def offers(fact: Fact, mention: str) -> list[str]:
    keys = [f"{fact.kind} {name}" for name in fact.names]
    match fact.kind:
        case "price" | "number" | "percentage":
            unit = "%" if fact.kind == "percentage" else fact.unit or "bare"
            keys = _amount_keys(unit, fact, fact.size) + _amount_keys("any", fact)
            if unit == "bare" and "," in mention:  # [100,200] in compact JSON, or a line of CSV
                keys += [key for part in mention.split(",") for one in figure(part) for key in offers(one, part)]
        case "date":
            for name in fact.names:
                year, *rest = name.split("-")
                keys += [f"date -{'-'.join(rest)}", f"date {year}-{rest[0]}", f"any {year}", f"any {int(rest[-1])}"]
                keys += [] if year else [f"yearless {name}"]
        case "id":
            parts = re.split("[_-]", mention.lower())
            keys = [f"any {name}" for name in (*fact.names, *parts, *re.findall("[0-9]{2,}", mention), mention[-4:])]
            keys += _amount_keys("bare", fact) + _amount_keys("any", fact) + [f"bare {mention}"] * mention.isdigit()
            if mention.isdigit() and len(mention) in (10, 13) and mention[0] in "12":  # a Unix time
                moment = datetime.fromtimestamp(int(mention[:10]), UTC)
                keys += [*offers(Fact("date", names=(f"{moment:%Y-%m-%d}",)), mention), f"time {moment:%H:%M}"]
        case "link":  # a page vouches for the site and the folders that it is in
            name = fact.names[0]
            keys += [f"link {name[: cut.start()]}" for cut in re.finditer("[/?#]", name[:500])]
        case "email":
            keys.append(f"link {fact.names[0].partition('@')[2]}")
    return keys
