"""The list of sessions, with its filters and its search."""

from __future__ import annotations

from typing import Any

import polars as pl
from starlette.datastructures import QueryParams
from starlette.responses import Response

from spanvet.checks.sums import FAULTS
from spanvet.labels.records import FEEDBACK
from spanvet.store.by_session import scan_paths
from spanvet.web import search
from spanvet.web.selection import LABELS, Filter, among
from spanvet.web.snapshot import Snapshot
from spanvet.web.visit import Page, Visit

col = pl.col
PAGE_ROWS = 50
_MOST_OPTIONS = 200


def kept(visit: Visit, path: str) -> Response | None:
    """A form sends the rest of its page's query as one field, `keep`, since browsers alter line breaks in fields."""
    if "keep" not in visit.query:
        return None
    return visit.redirect(Filter.of({**QueryParams(visit.query["keep"]), **visit.query}).url(path))


def show(visit: Visit) -> Response:
    if response := kept(visit, "/sessions"):
        return response
    data, wanted, order = visit.data, Filter.of(visit.query), visit.query.get("sort") or "newest"
    found = wanted.in_order(data, order)
    places, paging = visit.paging(len(found), PAGE_ROWS)
    shown = data.sessions[found["place"][places]]
    verdicts = None
    if wanted.get("check") and not wanted.is_of_cases:
        verdicts = wanted.verdicts(data).filter(among("fingerprint", found["fingerprint"]))["count"].sum()
    return visit.render(
        "sessions.html",
        wanted=wanted,
        verdicts=verdicts,
        rows=_rows(data, shown, wanted),
        order=order,
        first=places.start + 1,
        options=data.remember("options", lambda: _options(data)),
        labels=LABELS,
        **paging,
    )


def _rows(data: Snapshot, shown: pl.DataFrame, wanted: Filter) -> list[dict[str, Any]]:
    rows: dict[int, dict[str, Any]] = {
        row["fingerprint"]: row | {"outcomes": {}, "labels": set()} for row in shown.rows(named=True)
    }
    is_shown = among("fingerprint", shown["fingerprint"])
    worst = pl.coalesce(pl.when(col(status) > 0).then(pl.lit(status)) for status in (*FAULTS, "pass"))
    for fingerprint, name, status in data.case_verdicts.filter(is_shown).sort("check_name").rows():
        rows[fingerprint]["outcomes"][name] = status
    for fingerprint, place, status in data.verdicts.filter(is_shown).select("fingerprint", "check", worst).rows():
        outcomes, name = rows[fingerprint]["outcomes"], data.checks[place].name
        outcomes[name] = outcomes.get(name, status) if wanted.is_of_cases else status
    labels = data.labels.drop_nulls("verdict").join(shown, on="session_key").select("fingerprint", "verdict", "source")
    for fingerprint, verdict, source in labels.rows():
        rows[fingerprint]["labels"].add((verdict, source == FEEDBACK))
    excerpts = search.excerpts(data, shown, wanted.get("q") or "")
    reasons = _reasons(data, shown, wanted)
    return [
        row | {"excerpt": excerpts.get(row["session_key"]), "reason": reasons.get(fingerprint)}
        for fingerprint, row in rows.items()
    ]


def _reasons(data: Snapshot, shown: pl.DataFrame, wanted: Filter) -> dict[int, str]:
    """By fingerprint: why each is in a list of failures, errors or unknowns."""
    name, status = wanted.get("check"), wanted.get("status")
    if status not in FAULTS:
        return {}
    scores = scan_paths(*data.score_files).filter(
        among("fingerprint", shown["fingerprint"]),
        col("status") == status,
        name is None or col("check_name") == name,
        col("case_id").is_not_null() if wanted.is_of_cases else data.is_current(),
    )
    return dict(scores.select("fingerprint", col("reason").str.head(300)).reverse().collect().rows())


def _options(data: Snapshot) -> dict[str, list[str]]:
    """The values that the filters offer. Past the limit, those of the most recent sessions."""

    def distinct(values: pl.Series) -> list[str]:
        return sorted(values.drop_nulls().unique(maintain_order=True).head(_MOST_OPTIONS))

    return {
        "service": distinct(data.sessions["service"]),
        "version": distinct(data.sessions["service_version"]),
        "tool": distinct(data.sessions["tools"].explode(empty_as_null=False)),
        "mode": distinct(data.labels["modes"].explode(empty_as_null=False)),
        "case check": distinct(data.case_verdicts["check_name"]),
    }


PAGES = [Page("/sessions", show, menu="Sessions", key="s")]
