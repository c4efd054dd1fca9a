import contextlib
import http.client
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import pytest
from playwright.sync_api import sync_playwright

from spanvet.ingest.server import Server
from spanvet.store import Store
from spanvet.web import Pages

# Chromium calls Google's hosts unless told not to.
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str


@dataclass
class Served:
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def ask(self, method, path, body=None, headers=()):
        """Follows no redirect."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as client:
            client.request(method, path, body, dict(headers))
            answer = client.getresponse()
            return Answer(answer.status, answer.headers, answer.read().decode(errors="replace"))

    def get(self, path, headers=(), **query):
        return self.ask("GET", f"{path}?{urlencode(query)}" if query else path, headers=headers)

    def post(self, path, headers=(), **form):
        headers = {"Content-Type": "application/x-www-form-urlencoded", **dict(headers)}
        return self.ask("POST", path, urlencode(form, doseq=True), headers)


@pytest.fixture
def serve():
    """`serve()` serves the test's own store and spanvet.yaml, or the given ones.

    Pages show published sessions: after `load(...)`, call `spanvet.evaluate(...)` or `spanvet.connect()`.
    """
    with contextlib.ExitStack() as running:

        def start(store=None, config=None, **options):
            opened = Store(store, create=True)
            pages = Pages(opened.path, config and Path(config), **{"patience_seconds": 60, **options})
            running.enter_context(pages)
            server = Server(opened, http_port=0, grpc_port=0, pages=pages)
            return Served(running.enter_context(server).http_port)

        yield start


@pytest.fixture(scope="module")
def browser():
    """For one module at a time: while Playwright runs, its thread can start no other event loop."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH (apt-get install chromium)")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """A tab. The test fails if a script breaks in it, or if a page needs what the security policy forbids."""
    with contextlib.closing(browser.new_context(viewport={"width": 1366, "height": 800})) as context:
        tab, problems = context.new_page(), []
        tab.on("pageerror", lambda error: problems.append(str(error)))
        tab.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
        yield tab
        assert problems == []
