"""Joins the pages into one application, with their assets and their error pages."""

from __future__ import annotations

import asyncio
import importlib
import logging
from concurrent.futures import ThreadPoolExecutor

from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from spanvet.errors import SpanvetError
from spanvet.web.guard import read_form
from spanvet.web.rendering import assets
from spanvet.web.site import Site
from spanvet.web.visit import NotFound, Page, Visit

# The modules of spanvet.web.pages, in the order of the navigation. Each has a list `PAGES`.
MODULES = [
    "overview",
    "sessions",
    "session",
    "labelling",
    "runs",
    "drift",
    "playground",
    "sql",
]
MAX_FORM_BYTES = 4 << 20
_THREADS = 8
_log = logging.getLogger("spanvet.web")


def application(site: Site) -> Starlette:
    pages: list[Page] = [
        page for name in MODULES for page in importlib.import_module(f"spanvet.web.pages.{name}").PAGES
    ]
    menu = [page for page in pages if page.menu]
    pool = ThreadPoolExecutor(_THREADS, "page")  # its own, so that slow pages never hold up the receiver's threads

    def problem(request: Request, status: int, message: str) -> Response:
        return Visit(site, request, QueryParams(), menu).render("problem.html", status, code=status, message=message)

    def answer(page: Page, visit: Visit) -> Response:
        try:
            return page.show(visit)
        except SpanvetError as error:
            return problem(visit.request, 404 if isinstance(error, NotFound) else 400, str(error))
        except BaseException:  # a panic in a data library is no Exception
            _log.exception("The page %s broke.", page.path)
            return problem(
                visit.request, 500, "This is a fault in spanvet. The terminal that serves it has the details."
            )
        finally:
            if page.method == "POST":
                site.note_change()

    def route(page: Page) -> Route:
        async def endpoint(request: Request) -> Response:
            visit = Visit(site, request, await _form(request), menu)
            return await asyncio.get_running_loop().run_in_executor(pool, answer, page, visit)

        return Route(page.path, endpoint, methods=[page.method])

    async def refused(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        said = {404: "There is no page at this address.", 405: "This address is not meant to be opened this way."}
        return problem(request, error.status_code, said.get(error.status_code, error.detail))

    routes = [*map(route, pages), Route("/static/{name}", _asset)]
    return Starlette(routes=routes, exception_handlers={HTTPException: refused})


async def _form(request: Request) -> QueryParams:
    if (form := await read_form(request, MAX_FORM_BYTES)) is None:
        raise HTTPException(413, f"The form is larger than {MAX_FORM_BYTES >> 20} MiB.")
    return form


async def _asset(request: Request) -> Response:
    if (asset := assets().get(request.path_params["name"])) is None:
        raise HTTPException(404)
    return asset.response()
