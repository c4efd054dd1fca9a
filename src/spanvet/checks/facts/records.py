"""The figures that structured results hold, and the totals that follow from their structure."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import orjson

from spanvet.checks.facts.mentions import bare_id

_MAX_DEPTH = 12
_FEW_TOTALS = 10
_RUN = 8
_MAX_REPR = 200_000  # characters; Python's parser needs a hundred times the text's size in memory
_AMOUNT = re.compile(r"[$€£]?-?[0-9]{1,9}\.[0-9]{1,4}|[$€£][0-9]{1,9}")
_NO_AMOUNT = re.compile(r"(?i)(?:^|[_.])(?:id|zip|code|year|phone|number)$|(?-i:Id)$")
_QUANTITY = re.compile(r"(?i)qty|quantity|count|nights|units|menge|anzahl|cantidad|quantit")
_MONEY = re.compile(r"(?i)amount|price|total|cost|fee|balance|cents|refund|tax")
Figures = dict[str, float]  # by their path in a record, such as "prices.economy"


@dataclass
class Records:
    """What the results read so far hold. In each list the latest comes last."""

    figures: list[float] = field(default_factory=list)
    totals: list[float] = field(default_factory=list)
    bulk: list[float] = field(default_factory=list)
    """The totals of results that have many, such as a search's. They must not crowd out those of an order."""
    results: list[Figures] = field(default_factory=list)
    """Each result's own figures and totals. One that only repeats an earlier one's is left out."""
    counts: list[float] = field(default_factory=list)
    """The lengths of lists, and the quantities in records."""
    cents: set[float] = field(default_factory=set)
    """Whole amounts of money, divided by 100."""
    by_name: dict[str, list[Figures]] = field(default_factory=lambda: defaultdict(list))
    """The figures of the records that each id occurs in."""

    def read(self, text: str) -> bool:
        """False if the text is neither JSON nor a Python literal."""
        value = _parsed(text)
        known = len(self.totals)
        if (figures := self._walk(value, 0)) and figures not in self.results[-_RUN:]:
            self.results.append(figures)
        if len({*self.totals[known:]}) > _FEW_TOTALS:
            self.bulk += self.totals[known:]
            del self.totals[known:]
        return value is not None

    def across_results(self) -> list[float]:
        """The totals of runs of the last results, as when each of several orders was looked up in turn."""
        last = self.results[-_RUN:]
        runs = (last[start:end] for start in range(len(last)) for end in range(start + 2, len(last) + 1))
        return [total for run in runs for total in sums(run, shared=True).values()]

    def _walk(self, value: Any, depth: int) -> Figures:
        if isinstance(value, str):
            if _AMOUNT.fullmatch(value):
                return {"": abs(float(value.lstrip("$€£")))}
            inner = _parsed(value) if depth <= _MAX_DEPTH else None
            return {} if inner is None else self._walk(inner, depth + 1)
        if type(value) in (int, float):
            return {"": abs(value)} if abs(value) < 1e12 else {}
        if depth > _MAX_DEPTH:
            return {}
        if isinstance(value, list | tuple):
            figures = [self._walk(member, depth + 1) for member in value]
            self._add_up(value, figures)
            return {f"{path}[]": total for path, total in sums(figures).items()} if depth else {}
        return self._record(value, depth) if isinstance(value, dict) else {}

    def _record(self, record: dict[Any, Any], depth: int) -> Figures:
        members = {str(key): self._walk(member, depth + 1) for key, member in record.items()}
        if len(record) > 1 and all(isinstance(member, dict) for member in record.values()):  # a list, keyed by id
            self._add_up(list(record.values()), list(members.values()))
        own = {key: found[""] for key, found in members.items() if "" in found and not _NO_AMOUNT.search(key)}
        self.figures += own.values()
        self.cents.update(value / 100 for key, value in own.items() if _MONEY.search(key) and value % 1 == 0)
        figures = {f"{key}.{path}": value for key, found in members.items() for path, value in found.items() if path}
        figures |= own
        for quantity in [key for key in own if _QUANTITY.search(key)][:2]:
            self.counts.append(own[quantity])
            figures |= {f"{key}*{quantity}": value * own[quantity] for key, value in own.items() if key != quantity}
        if figures:
            for name in _labels(record).values():
                self.by_name[bare_id(name)].append(figures)
        return figures

    def _add_up(self, members: list[Any] | tuple[Any, ...], figures: list[Figures]) -> None:
        """Totals for all members, and for those that share a label, as in "all gift cards"."""
        groups: dict[tuple[str, str] | None, list[Figures]] = defaultdict(list, {None: figures})
        for member, found in zip(members, figures, strict=True):
            self.figures += [found[""]] if "" in found else []
            for label in _labels(member).items() if isinstance(member, dict) else ():
                groups[label].append(found)
        self.counts.append(len(members))
        for group in groups.values():
            if len(group) > 1:
                self.totals += sums(group).values()


def sums(records: Sequence[Figures], *, shared: bool = False) -> Figures:
    """The total of each path or, with `shared`, of each that all records have."""
    totals: Figures = defaultdict(float)
    for record in records:
        for path, value in record.items():
            totals[path] += value
    return {path: total for path, total in totals.items() if not shared or all(path in one for one in records)}


def _labels(record: dict[Any, Any]) -> dict[str, str]:
    return {key: value for key, value in record.items() if isinstance(value, str) and len(value) <= 60}


def _parsed(text: str) -> Any:
    if text[:20].lstrip()[:1] not in ("{", "["):
        return None
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    if len(text) <= _MAX_REPR and "\\" not in text:  # a stray backslash would make the parser print a warning
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"Decimal\('([0-9.-]+)'\)|(?:\w+\.)?date(?:time)?\([^()]*\)", r"(\1)", text))
    return None
