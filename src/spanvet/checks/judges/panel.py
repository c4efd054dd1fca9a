"""The judges' models for the length of one job: their connections, their spending, and the stored examples."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import polars as pl
from pydantic import BaseModel

from spanvet.checks.judges.rubric import Example, JudgeModel
from spanvet.checks.judges.transcript import Transcript, Transcripts
from spanvet.checks.scope import Scope, prepared
from spanvet.errors import SpanvetError
from spanvet.models import Chat, Messages, Reply, tokens_in, with_schema
from spanvet.sessions.objects import find
from spanvet.spending import Bill, Meter, Usage
from spanvet.store import Store, by_session

col = pl.col
T = TypeVar("T")
R = TypeVar("R")


class Panel:
    """It goes on from the spending of an `earlier` one. One that `is_dry` only notes what it would have asked."""

    def __init__(
        self, store: Store, cap_usd: float | None, earlier: Panel | None = None, *, is_dry: bool = False
    ) -> None:
        prices = store.read_state("settings").get("settings", {}).get("prices")
        self.meter: Meter = earlier.meter if earlier else Meter(prices, cap_usd)
        self.is_dry = is_dry
        self._store, self._lock = Store(store.path), threading.Lock()
        self._chats: dict[str, Chat] = {}
        self._examples: dict[Example, Transcript] = {}
        self._unasked: dict[Chat, dict[int, Usage]] = {}

    def ask(self, model: JudgeModel, messages: Messages, shape: type[BaseModel], tokens: int) -> Reply[Any] | None:
        """None only from a dry panel, which takes the reply to need `tokens`."""
        chat = self._chat(model)
        if not self.is_dry:
            return chat.ask(messages, shape)
        if known := chat.known(messages, shape):
            self.meter.count_reuse()
        else:
            usage = Usage(tokens_in(with_schema(messages, shape)), min(tokens, model.max_output_tokens))
            self._unasked.setdefault(chat, {})[hash(repr(messages))] = usage
        return known

    def each(self, model: JudgeModel, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(map(work, items)) if self.is_dry else self._chat(model).each(work, items)

    def estimate(self) -> Bill:
        """Of a dry panel: what its questions would cost."""
        bill = replace(self.meter.bill)
        for chat, questions in self._unasked.items():
            usages = list(questions.values())
            bill.add(usages, self.meter.price(chat.model, usages), is_estimate=True)
        return bill

    def close(self) -> None:
        for chat in self._chats.values():
            chat.close()

    def example(self, example: Example) -> Transcript:
        """A stored session or, if the id is a trace's, its session up to that turn."""
        with self._lock:
            if example not in self._examples:
                table, wanted = self._store.items().refresh(), str(example.id)
                session = find(table, wanted, example.service)
                stored = by_session.scan(table, table.files)
                items = prepared(stored.filter(service=session.service, session_id=session.session_id), with_text=True)
                turns = [trace.turn for trace in session.traces if trace.trace_id == wanted.lower()]
                scope = Scope.of(items, "session" if session.session_id == wanted or not turns else "trace")
                subjects = scope.subjects if scope.level == "session" else scope.subjects.filter(turn=turns[0])
                self._examples[example] = Transcripts(scope).of(subjects.row(0, named=True))
            return self._examples[example]

    def _chat(self, model: JudgeModel) -> Chat:
        with self._lock:
            if (key := model.model_dump_json()) not in self._chats:
                self._chats[key] = Chat(model, self.meter, self._store.cache)
            return self._chats[key]


class DailyPanel(Panel):
    """What the threads of a worker share. The state `judging` keeps the day's spending through a restart."""

    def __init__(self, store: Store, cap_usd: float | None, day: str) -> None:
        super().__init__(store, cap_usd)
        self._day = day
        self._saved = self.meter.bill.cost_usd = store.read_state("judging").get(day, 0.0)

    def each(self, model: JudgeModel, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        try:
            return super().each(model, work, items)
        except SpanvetError:
            self._chats.pop(model.model_dump_json(), None)  # a chat that has given up stays so
            raise
        finally:
            with self._lock, self._store.lock("judging"):
                if (spent := self.meter.bill.cost_usd or 0) > self._saved:
                    before = self._store.read_state("judging").get(self._day, 0)
                    self._store.write_state("judging", {self._day: before + spent - self._saved})
                    self._saved = spent

    def close(self) -> None:
        """Other threads may still use it."""


_making = threading.Lock()


def todays_panel(store: Store, cap_usd: float | None) -> Panel:
    with _making:
        day = time.strftime("%Y-%m-%d", time.gmtime())
        return _daily(store.path, cap_usd, day, repr(store.read_state("settings")))


@lru_cache(8)
def _daily(path: Path, cap_usd: float | None, day: str, _prices: str) -> Panel:
    return DailyPanel(Store(path), cap_usd, day)


def with_receipts(rows: pl.DataFrame, receipts: Sequence[tuple[int, int, str, float | None]], by: str) -> pl.DataFrame:
    """Adds to scores the models that were asked about each `session_key` or `subject`, and what that cost."""
    schema = {"session_key": pl.Int64, "subject": pl.UInt32, "judge_model": pl.String, "judge_cost_usd": pl.Float64}
    cost = col("judge_cost_usd")
    used = (
        pl.DataFrame(receipts, schema, orient="row")
        .group_by(by)
        .agg(col("judge_model").unique().sort().str.join(", "), pl.when(~cost.has_nulls()).then(cost.sum()))
    )
    return rows.join(used, on=by, how="left", maintain_order="left")
