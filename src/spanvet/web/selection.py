"""Which sessions an address asks for. The overview's numbers and the list that they link to both come from here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from spanvet.checks.scope import attribute
from spanvet.checks.sums import STATUSES
from spanvet.errors import SpanvetError
from spanvet.labels.records import FEEDBACK
from spanvet.monitor.session_facts import SEVERAL
from spanvet.store.by_session import scan_paths
from spanvet.times import parse_time, to_ns
from spanvet.web import search
from spanvet.web.rendering import url
from spanvet.web.snapshot import Snapshot

col = pl.col
_IS_THUMB = col("source") == FEEDBACK
LABELS = {
    "fail": ~_IS_THUMB & (col("verdict") == "fail"),
    "pass": ~_IS_THUMB & (col("verdict") == "pass"),
    "any": ~_IS_THUMB,
    "none": ~_IS_THUMB,
    "thumbs down": _IS_THUMB & (col("verdict") == "fail"),
    "thumbs up": _IS_THUMB & (col("verdict") == "pass"),
}
_HAS = {
    "cost": col("cost_usd").is_not_null(),
    "latency": col("latency_ms").is_not_null(),
    "tokens": col("has_tokens"),
    "reply": col("has_reply"),
    "tool error": col("tool_errors") > 0,
}
ORDERS = {
    "newest": "start_ns",
    "oldest": "start_ns",
    "turns": "turns",
    "tools": "tool_calls",
    "latency": "latency_ms",
    "cost": "cost_usd",
}
_CHOICES = {
    "by": ["end"],
    "status": [*STATUSES, "decided"],
    "of": ["cases"],
    "label": list(LABELS),
    "has": list(_HAS),
    "spans": ["complete"],
    "traffic": ["tests", "all"],
    "not": ["version", "attribute", *SEVERAL],
}
_NAMES = [
    "q",
    "since",
    "until",
    "service",
    "version",
    "check",
    "mode",
    "run",
    "attribute",
    "value",
    *SEVERAL,
    *_CHOICES,
]


def among(column: str, values: pl.Series) -> pl.Expr:
    return col(column).is_in(values.implode())


@dataclass(frozen=True)
class Filter:
    """docs/web.md lists the names. With none, it is production's traffic, as `eval` sees it."""

    given: Mapping[str, str]

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Filter:
        given = {name: query[name] for name in _NAMES if query.get(name)}
        for name, choices in _CHOICES.items():
            if given.get(name, choices[0]) not in choices:
                raise SpanvetError(f"`{name}` cannot be {given[name][:40]!r}. It is one of: {', '.join(choices)}.")
        return cls(given)

    def get(self, name: str) -> str | None:
        return self.given.get(name)

    def but(self, **changes: str | None) -> Filter:
        """None takes a filter off."""
        return Filter({name: value for name, value in {**self.given, **changes}.items() if value})

    def url(self, path: str = "/sessions", **changes: object) -> str:
        """A new value for a filter ends its negation."""
        positive = {"not": None} if self.get("not") in changes else {}
        return url(path, **{**self.given, **positive, **changes})

    @cached_property
    def window(self) -> tuple[int | None, int | None]:
        since, until = (to_ns(parse_time(text)) if (text := self.get(name)) else None for name in ("since", "until"))
        return since, until

    @property
    def is_of_cases(self) -> bool:
        """Whether `check` and `status` mean the verdicts of cases, which are in no rate of production's."""
        return bool(self.get("of") or self.get("run") or self.get("traffic") == "tests")

    def sessions(self, data: Snapshot) -> pl.DataFrame:
        """The newest first."""
        return data.sessions.filter(*self._conditions(data))

    def in_order(self, data: Snapshot, order: str) -> pl.DataFrame:
        """Each session's keys and its `place` in the snapshot, kept for paging and stepping through."""
        if order not in ORDERS:
            raise SpanvetError(f"`sort` cannot be {order[:40]!r}. It is one of: {', '.join(ORDERS)}.")

        def listed() -> pl.DataFrame:
            found = data.sessions.lazy().with_row_index("place").filter(*self._conditions(data))
            if order != "newest":
                found = found.sort(ORDERS[order], descending=order != "oldest", nulls_last=True, maintain_order=True)
            return found.select("session_key", "fingerprint", "place").collect()

        minutes = [time and time // (60 * 10**9) for time in self.window]  # they move, if given as a time ago
        return data.remember((order, *self.given.items(), *minutes), listed)

    def _conditions(self, data: Snapshot) -> list[pl.Expr]:
        traffic, time, (since, until) = self.get("traffic"), col(f"{self.get('by') or 'start'}_ns"), self.window
        found = [pl.lit(True)]
        if run := self.get("run"):
            found.append(col("run_id") == run)
        elif traffic != "all":
            found.append(col("run_id").is_null() != bool(traffic))
        if service := self.get("service"):
            found.append(col("service") == service)
        elif data.left_out and not traffic and not run:
            found.append(col("service") != data.left_out)
        if data.outlived and not self.is_of_cases and not any(map(self.get, ("traffic", "label", "mode", "q"))):
            found.append(~col("session_key").is_in(data.outlived))
        found += [time >= since] if since is not None else []
        found += [time < until] if until is not None else []
        found += [_HAS[has]] if (has := self.get("has")) else []
        found += [col("complete")] if self.get("spans") else []
        fields = {"version": col("service_version").eq_missing(version)} if (version := self.get("version")) else {}
        for name, column in SEVERAL.items():
            if value := self.get(name):
                fields[name] = col(column).list.contains(pl.lit(value, pl.Categorical)).fill_null(False)
        if key := self.get("attribute"):
            values = data.remember(("attribute", key), lambda: _values_of(data, key))
            holders = values.filter(col("value") == self.given.get("value", ""))
            fields["attribute"] = among("session_key", holders["session_key"])
        found += [~has_it if name == self.get("not") else has_it for name, has_it in fields.items()]
        if self.get("check") or self.get("status"):
            found.append(among("fingerprint", self.verdicts(data)["fingerprint"]))
        if label := self.get("label"):
            labelled = among("session_key", data.labels.filter(LABELS[label])["session_key"].drop_nulls())
            found.append(~labelled if label == "none" else labelled)
        if mode := self.get("mode"):
            found.append(among("session_key", data.labels.filter(col("modes").list.contains(mode))["session_key"]))
        if words := self.get("q"):
            found.append(among("session_key", search.sessions_with(data, words)))
        return found

    def verdicts(self, data: Snapshot) -> pl.DataFrame:
        """Of all sessions: the `fingerprint` of each that has such verdicts, and their `count`."""
        name, status = self.get("check"), self.get("status")
        wanted = ["pass", "fail"] if status == "decided" else [status] if status else list(STATUSES)
        if self.is_of_cases:
            rows = data.case_verdicts.filter(col("status").is_in(wanted), name is None or col("check_name") == name)
            return rows.select("fingerprint", count=pl.lit(1))
        places = [place for place, check in enumerate(data.checks) if name in (None, check.name)]
        counts = data.verdicts.lazy().filter(col("check").is_in(places))
        return counts.select("fingerprint", count=pl.sum_horizontal(wanted)).filter(col("count") > 0).collect()


def _values_of(data: Snapshot, key: str) -> pl.DataFrame:
    sessions = scan_paths(*data.item_files).filter(col("item") == "session")
    return sessions.select("session_key", value=attribute(key)).drop_nulls().collect()
