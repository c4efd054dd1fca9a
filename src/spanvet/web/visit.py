"""What a page is: a function from a visit to a response. It runs in a thread, so it may block."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from spanvet.errors import SpanvetError
from spanvet.store import Store
from spanvet.web.rendering import templates
from spanvet.web.site import Site
from spanvet.web.snapshot import Snapshot


class NotFound(SpanvetError):
    """Shown with status 404. Any other SpanvetError is shown with 400."""


def whole_number(name: str, text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,8}", text := text.strip()[:40]):
        raise SpanvetError(f"`{name}` must be a whole number from 1 up, not {text!r}.")
    return int(text)


@dataclass(frozen=True)
class Page:
    """A POST is reached only by a form of these pages, URL-encoded. A GET must change nothing and run no SQL.

    With a `menu` text the page is in the navigation, and opens with `g` and then its `key`. Names from users' data
    go in the query and never in the path, where a browser would rewrite some.
    """

    path: str
    show: Callable[[Visit], Response]
    method: Literal["GET", "POST"] = "GET"
    menu: str | None = None
    key: str | None = None


@dataclass
class Visit:
    site: Site
    request: Request
    form: QueryParams
    menu: list[Page]

    @property
    def query(self) -> QueryParams:
        return self.request.query_params

    @cached_property
    def data(self) -> Snapshot:
        """The sessions and scores, as last published. It never waits for sessions to be rebuilt."""
        return self.site.snapshot()

    @cached_property
    def store(self) -> Store:
        """This visit's own. `store.items().refresh()` is the published table of items."""
        return Store(self.site.store)

    def number(self, name: str, default: int) -> int:
        """From the query."""
        return whole_number(name, self.query.get(name, "").strip() or str(default))

    def paging(self, rows: int, at_once: int) -> tuple[slice, dict[str, int]]:
        """The rows of the query's `page`, and for a template the `page`, and how many `pages` and rows in `total`."""
        pages = max(1, -(-rows // at_once))
        page = min(self.number("page", 1), pages)
        return slice((page - 1) * at_once, page * at_once), {"page": page, "pages": pages, "total": rows}

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        page = templates().get_template(template).render(visit=self, **values)
        return HTMLResponse(page.encode(errors="replace"), status)

    def redirect(self, url: str) -> Response:
        return RedirectResponse(url, 303)
