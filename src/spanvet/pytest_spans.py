"""Checks on the spans of any test. The test is sealed as a case of a run is, and its spans go to a temporary store."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import pytest

from spanvet import config, marks
from spanvet.checks import Check, engine
from spanvet.checks.cases import plan
from spanvet.documents import Document
from spanvet.errors import SpanvetError
from spanvet.ingest.server import Server
from spanvet.runs import stored, summary
from spanvet.runs.dataset import Case, Dataset
from spanvet.sdk import session
from spanvet.sdk._setup import trace_for_run
from spanvet.sdk.sealing import process, spans
from spanvet.sdk.sealing.state import Halted, Lab, Seal
from spanvet.sdk.sealing.stubs import Stubs
from spanvet.sessions import catch_up
from spanvet.sessions.objects import Session, find
from spanvet.store import Store, by_session

_FLUSH_SECONDS = 60


@dataclass(frozen=True)
class Bench:
    """What all tests of a process share."""

    store: Store
    address: str
    settings: config.Config

    @classmethod
    @contextmanager
    def opened(cls, folder: Path, config_file: Path | None) -> Iterator[Bench]:
        store = Store(folder / "store", create=True)
        settings = config.load(config_file, store) if config_file else config.Config()
        with Server(Store(store.path), "127.0.0.1", 0, 0) as server:
            yield cls(store, f"http://127.0.0.1:{server.http_port}", settings)

    def spans(self, *checks: Any, safe: bool | list[str] | None = None, **columns: Any) -> Spans:
        declared = self.settings.agent.safe if self.settings.agent else False
        return Spans(
            self, _case(checks, columns), Lab(marks.new_run_id(), self.address, declared if safe is None else safe)
        )


def _case(checks: tuple[Any, ...], columns: dict[str, Any]) -> Case:
    given = {**columns, "id": "test", "session_id": "test", "checks": list(checks)}
    try:
        case = Document(Path("spanvet"), given).as_model(Case)
    except SpanvetError as error:
        raise SpanvetError(str(error).replace(", line 1", "")) from None
    if unknown := [*case.metadata, *(["state"] if any(part.state for part in (case, *case.turns)) else [])]:
        raise SpanvetError(f"spanvet: a test's spans cannot be checked for {unknown[0]!r}.")
    return case


class Spans:
    """The spans that a test has made so far."""

    def __init__(self, bench: Bench, marked: Case, lab: Lab) -> None:
        self._bench, self._marked, self._lab = bench, marked, lab
        self._session_id = marks.new_session_id(lab.run_id)
        self._was_checked = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        given = self._marked.model_dump(mode="json", include={"stubs"}, exclude_defaults=True)
        stubs = Stubs.written(given, self._bench.store.scratch.parent / self._session_id)
        with process.sealed(self._lab):
            trace_for_run()
            with process.working_on(Seal(self._lab, stubs, self._session_id)), session(self._session_id):
                try:
                    yield
                finally:
                    spans.processor().sender.flush(_FLUSH_SECONDS)

    @contextmanager
    def checked_afterwards(self, *, is_marked: bool) -> Iterator[None]:
        """Applies the marker's checks once the test has passed. A marker with none asks for the config's."""
        __tracebackhide__ = True
        try:
            yield
        except Halted:
            if not self._lab.refusal:
                raise
        if self._lab.refusal:
            pytest.fail(f"The agent was stopped. {self._lab.refusal}", pytrace=False)
        if _asks(self._marked) or (
            is_marked and not self._was_checked and (self._bench.settings.checks or not self._marked.stubs)
        ):
            self._check(self._marked)

    @property
    def sessions(self) -> list[Session]:
        """One, with a turn for each call of the agent, unless the test or the agent names sessions of its own."""
        found = self._stored()
        return [find(self._bench.store.items(), session_id, service) for session_id, service in found]

    def check(self, *checks: Check | dict[str, Any], **columns: Any) -> None:
        """Fails the test unless each session passes these checks, those that `columns` stand for, and the config's."""
        __tracebackhide__ = True
        self._check(_case(checks, columns))

    def _stored(self) -> list[tuple[str, str]]:
        if not spans.processor().sender.flush(_FLUSH_SECONDS):
            raise SpanvetError("The test's spans could not be stored.")
        items = catch_up(self._bench.store)
        ours = by_session.scan(items, items.files).filter(pl.col("item") == "session", run_id=self._lab.run_id)
        return ours.sort("start_ns").select("session_id", "service").collect().rows()

    def _check(self, case: Case) -> None:
        __tracebackhide__ = True
        store, settings, self._was_checked = self._bench.store, self._bench.settings, True
        if not (found := self._stored()):
            raise AssertionError("The test made no spans to check. Is the agent traced?")
        name = secrets.token_hex(4)  # so that no stored score stands in for this one
        cases = [case.model_copy(update={"id": name, "session_id": one, "service": service}) for one, service in found]
        dataset = Dataset("test", cases).under(settings.checks, settings.supplied)
        items, selection = catch_up(store), engine.Selection(with_tests=True)
        planned = plan(items, stored.wanted(dataset, None))
        engine.run(store, items, engine.Job(planned.checks, selection, planned.units))
        (result,) = summary.summarise(stored.as_record(dataset, planned, selection, items, store.scores)).cases
        if result.status != "pass":
            raise AssertionError("\n".join(fault for trial in result.trials for fault in trial.faults()))


def _asks(case: Case) -> bool:
    return any(part.checks or part.gold for part in (case, *case.turns))
