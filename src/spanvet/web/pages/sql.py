"""The SQL editor. An address can fill in a query, and only the form can run it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import cache

from starlette.responses import Response, StreamingResponse

from spanvet.errors import SpanvetError
from spanvet.store import Store
from spanvet.store.files import Address
from spanvet.store.sql import VIEWS, open_views, saved_queries
from spanvet.web import guarded_sql
from spanvet.web.visit import Page, Visit

_FIRST_QUERY = "SELECT session_id, start_time, turns, cost_usd\nFROM sessions\nORDER BY start_time DESC\nLIMIT 100"


@cache
def _schema(path: Address) -> dict[str, list[tuple[str, str]]]:
    """Each view's columns and their types."""
    with open_views(Store(path), VIEWS, empty=True) as database:
        return {view: [row[:2] for row in database.execute(f"DESCRIBE {view}").fetchall()] for view in VIEWS}


def _page(
    visit: Visit, query: str, result: guarded_sql.Result | None = None, seconds: float = 0, error: str | None = None
) -> Response:
    guarded_sql.PROCESSES.get_ready()
    saved = [(name, text.partition("\n")[0].removeprefix("-- "), text) for name, text in saved_queries().items()]
    return visit.render(
        "sql.html",
        400 if error else 200,
        query=query,
        result=result,
        seconds=seconds,
        error=error,
        saved=saved,
        schema=_schema(visit.site.store),
        limits=guarded_sql,
    )


def editor(visit: Visit) -> Response:
    query = visit.query.get("q", _FIRST_QUERY)
    return _page(visit, saved_queries().get(query, query))


def run(visit: Visit) -> Response:
    query, began = visit.form.get("q", ""), time.monotonic()
    query = saved_queries().get(query.strip(), query)
    try:
        if "csv" in visit.form:
            return _download(visit, query)
        result = guarded_sql.select(visit.site.store, query)
    except SpanvetError as error:
        return _page(visit, query, error=str(error))
    return _page(visit, query, result, time.monotonic() - began)


def _download(visit: Visit, query: str) -> Response:
    answer = guarded_sql.select_csv(visit.site.store, query)

    def parts() -> Iterator[bytes]:
        with answer:
            yield from iter(lambda: answer.read(1 << 20), b"")

    headers = {"Content-Disposition": 'attachment; filename="spanvet.csv"'}
    return StreamingResponse(parts(), media_type="text/csv", headers=headers)


PAGES = [Page("/sql", editor, menu="SQL", key="q"), Page("/sql", run, "POST")]
