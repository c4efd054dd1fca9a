"""The templates, what they may call, and the assets. Every value that a template prints is escaped."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from importlib.resources import files
from urllib.parse import quote, urlencode

from jinja2 import ChoiceLoader, Environment, PackageLoader
from starlette.responses import Response

from spanvet import wording
from spanvet.monitor import report_words
from spanvet.monitor.report_formats import environment
from spanvet.times import from_ns, iso

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@dataclass(frozen=True)
class Asset:
    content: bytes
    media_type: str
    url: str  # changes with the content

    def response(self) -> Response:
        return Response(self.content, 200, {"Cache-Control": "max-age=31536000, immutable"}, self.media_type)


@cache
def assets() -> dict[str, Asset]:
    found = {file.name: file.read_bytes() for file in (files("spanvet.web") / "static").iterdir()}
    found["report.css"] = (files("spanvet.monitor") / "templates" / "style.css").read_bytes()
    return {
        name: Asset(content, media_type, url(f"/static/{name}", v=hashlib.sha256(content).hexdigest()[:10]))
        for name, content in found.items()
        if (media_type := _MEDIA_TYPES.get(name.rpartition(".")[2]))
    }


def url(path: str, /, **query: object) -> str:
    """Leaves out what is None."""
    given = {name: iso(v) if isinstance(v, datetime) else v for name, v in query.items() if v is not None}
    return f"{path}?{urlencode(given, safe=':', errors='replace', quote_via=quote)}" if given else path


def session_url(session_id: str, service: str | None, **query: object) -> str:
    return url("/session", id=session_id, service=service, **query)


def _moment(time: datetime | int | None, form: str = "%b %Y, %H:%M") -> str:
    time = from_ns(time) if isinstance(time, int) else time
    return "-" if time is None else f"{time.day} {time:{form}}"


@cache
def templates() -> Environment:
    """They can also use the drift report's templates, filters and functions."""
    reports = environment()
    assert reports.loader is not None
    pages = reports.overlay(loader=ChoiceLoader([PackageLoader("spanvet.web"), reports.loader]), auto_reload=False)
    pages.filters = reports.filters | {
        "number": lambda value: "-" if value is None else f"{value:,.0f}",
        "percent": lambda value: "-" if value is None else wording.percent(value),
        "dollars": lambda value: "-" if value is None else wording.dollars(value),
        "ms": lambda value: report_words.amount(value, "ms"),
        "counted": wording.counted,
        "moment": _moment,
    }
    pages.globals = reports.globals | {"url": url, "session_url": session_url, "asset": lambda name: assets()[name].url}
    return pages
