"""Finds which of a reply's figures a table has a say in, and which rows each is about."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from spanvet.checks.facts.mentions import Fact, located
from spanvet.checks.facts.rulebook import Column, Named, Rulebook, topics_of
from spanvet.checks.facts.words import DAY, FREE, JOINS, NEGATIONS, NUMBER_WORDS, SHIFTS, UNITS, either

# Figures without digits: "two days", "tomorrow", "free". Polars reads this pattern too.
_NEXT_DAY = [words for words, days in SHIFTS.items() if days == 1] + ["next-day"]
IN_WORDS = (
    rf"(?P<count>{either(NUMBER_WORDS)})[ -](?P<unit>{either(word for word in UNITS if len(word) > 2)})"
    rf"|(?P<day>{either(_NEXT_DAY)})|{either(FREE)}"
)
_IN_WORDS = rf"(?<![\w-])(?<![Ff]eel )(?:{IN_WORDS})\b"  # slow to compile, so only on use
_SENTENCE_END = re.compile(r"(?<!incl)(?<!inkl)(?<!zzgl)(?<!approx)(?<!\bca)[.!?]\s|\n")
_CLAUSE_END = re.compile(rf"[,;()|]|\s[-–—+]\s|\b{either(JOINS)}(?!\w)")
_DENIAL = re.compile(rf"\b{either(NEGATIONS)}\b|n['’]t\b")
_Located = tuple[int, int, tuple[Fact, ...]]
_START = itemgetter(0)
_REACH = 400  # characters of a sentence that count on each side of a figure
# The topics that tell figures of one kind apart: a price may be the goods', the delivery's or a refund's.
_RIVALS = {"price": {"delivery", "discount", "return", "tax", "total"}, "percentage": {"discount", "tax", "return"}}
_OTHER_RIVALS = {"delivery", "return", "warranty"}


class Reply(NamedTuple):
    """A reply, with what a pass over all replies found: its `FIGURE`s, and whether it may hold more or name a row."""

    text: str
    mentions: list[str]
    in_words: bool
    may_name: bool


class Promise(NamedTuple):
    """A figure that must agree with one of `columns` in one of `rows`, or in any row if none is named."""

    mention: str
    facts: Sequence[Fact]
    columns: list[Column]
    rows: frozenset[int] | None
    counts: list[float]


def _in_words(text: str) -> Iterator[_Located]:
    for match in re.finditer(_IN_WORDS, text):
        if match["count"]:
            unit, size = UNITS.get(match["unit"].lower(), ("", 1.0))
            fact = Fact("number", (NUMBER_WORDS.get(match["count"].lower(), 0),), unit=unit, size=size)
        else:
            fact = Fact("number", (1.0,), unit="time", size=DAY) if match["day"] else Fact("price", (0.0,))
        yield match.start(), match.end(), (fact,)


def _around(text: str, start: int, end: int, ends: re.Pattern[str], within: tuple[int, int]) -> tuple[int, int]:
    before, after = list(ends.finditer(text, within[0], start)), ends.search(text, end, within[1])
    return before[-1].end() if before else within[0], after.start() if after else within[1]


def narrowed(namings: Iterable[Sequence[Named]], keys: int) -> frozenset[int] | None:
    """The rows that some texts name. For each key column the first text counts; a later one may only narrow them."""
    rows, settled = None, set[int]()
    for named in namings:
        for column in sorted({one.column for one in named} - settled):
            these = frozenset[int]().union(*(one.rows for one in named if one.column == column))
            rows = these if rows is None else rows & these or rows
            settled.add(column)
        if len(settled) == keys or (rows and len(rows) == 1):
            break
    return rows


def promises(
    reply: Reply, book: Rulebook, about: Sequence[str], earlier: Callable[[], Iterable[list[Named]]]
) -> Iterator[Promise]:
    """`earlier` gives the rows named in each text before the reply, latest first."""
    text, spelled = reply.text, _in_words(reply.text) if reply.in_words else ()
    figures = sorted(found for found in (*located(text, reply.mentions), *spelled) if found[2])
    claims = [found for found in figures if any(column.takes(found[2][0]) for column in book.columns)]
    if not claims:
        return
    signs = list(text)
    for start, end, _ in claims:  # so that their digits name no row, and their marks end no sentence
        signs[start:end] = "\0" * (end - start)
    rest = "".join(signs)
    named = book.named_in(rest) if reply.may_name else []
    for start, end, facts in claims:
        sentence = _around(rest, start, end, _SENTENCE_END, (max(0, start - _REACH), end + _REACH))
        clause = _around(rest, start, end, _CLAUSE_END, sentence)
        if _DENIAL.search(rest, clause[0], start):
            continue
        first, last = (bisect_left(named, edge, key=_START) for edge in sentence)
        before, here, after = named[max(0, first - 20) : first], named[first:last], named[last : last + 20]
        is_listed = bool(before) and re.match(r"\s*[-*•|]", rest[sentence[0] : start]) is not None
        words = rest[slice(*clause)].lower(), rest[slice(*sentence)].lower()
        columns = _columns(book, facts[0], words, about, is_named=bool(here) or is_listed)
        if text[start:end].lower() in FREE:  # of the many things that are free, only a column's own topic counts
            columns = [column for column in columns if column.topics & topics_of(words[0]) - {"price"}]
        if not columns:
            continue
        others = _within(claims, sentence)
        is_paired = len(here) > 1 and len(others) > 1 and here[-1].start < others[0][0]  # A and B cost x and y
        nearest = [here] if is_paired else [[one for one in here if clause[0] <= one.start < clause[1]]]
        nearest += [[one] for one in sorted(here, key=lambda one: (one.start > start, abs(one.start - start)))]
        nearest += [[one] for one in reversed(before)] + [after]
        rows = narrowed((found for some in (nearest, earlier()) for found in some), len(book.keys))
        counts = [found[0].values[0] for _, _, found in _within(figures, sentence) if _is_count(found[0])]
        counts += [NUMBER_WORDS[word] for word in words[1].split() if word in NUMBER_WORDS]
        yield Promise(text[start:end], facts, columns, rows, counts if facts[0].kind == "price" else [])


def _within(figures: list[_Located], span: tuple[int, int]) -> list[_Located]:
    return figures[bisect_left(figures, span[0], key=_START) : bisect_left(figures, span[1], key=_START)]


def _is_count(fact: Fact) -> bool:
    return fact.kind == "number" and fact.step == 1 and fact.values[0] > 0


def _columns(
    book: Rulebook, fact: Fact, words: tuple[str, str], about: Sequence[str], *, is_named: bool
) -> list[Column]:
    """The columns that a figure is about, by the `words` of its clause and of its sentence."""
    columns = [column for column in book.columns if column.takes(fact)]
    if about:
        columns = columns if any(re.search(rf"\b{re.escape(word.lower())}", words[1]) for word in about) else []
    rivals = _RIVALS.get(fact.kind, _OTHER_RIVALS)
    topics = topics_of(words[0]) or (set() if fact.kind == "price" else topics_of(words[1]))
    if topics & rivals:
        chosen = [column for column in columns if column.topics & topics & rivals]
        is_lead_time = fact.kind != "price" and "delivery" in topics  # whatever its column is called
        chosen = chosen or [column for column in columns if about or (is_lead_time and not column.topics)]
    else:
        plain = [column for column in columns if not column.topics & rivals]
        is_priced = fact.kind == "price" and "price" in topics
        chosen = (plain or columns) if is_named or about else plain if is_priced else []
    said = set(re.findall(r"\w{4,}", words[0]))
    names = [set(re.findall(r"[^\W_]{4,}", column.name.lower())) for column in columns]
    # "Express" tells the column Express delivery from Standard delivery, and "weight" finds the column Weight.
    shared = set.intersection(*names) if len(names) > 1 else set()
    own = [{word for word in name - shared if not topics_of(word) and word not in UNITS} for name in names]
    called = [column for column, name in zip(columns, own, strict=True) if name & said]
    return [column for column in called if column in chosen or not topics & rivals] or chosen
