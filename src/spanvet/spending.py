"""Counts what spanvet's own model calls cost, and holds them to a cap."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from spanvet.errors import SpanvetError
from spanvet.sessions.cost import Prices
from spanvet.wording import dollars

if TYPE_CHECKING:
    from spanvet.models import ChatModel


class CapReachedError(SpanvetError):
    """The call was not made, since it could have taken the spending past the cap."""


class Usage(NamedTuple):
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0


@dataclass
class Bill:
    """What calls have cost, or are expected to."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0  # None if a model has no price
    estimated: int = 0  # the calls whose tokens no server counted
    reused: int = 0  # answers from the cache, which are no calls

    def add(self, usages: Sequence[Usage], cost_usd: float | None, *, is_estimate: bool) -> None:
        self.calls += len(usages)
        self.estimated += len(usages) * is_estimate
        self.input_tokens += sum(usage.input_tokens for usage in usages)
        self.output_tokens += sum(usage.output_tokens for usage in usages)
        self.cost_usd = None if cost_usd is None or self.cost_usd is None else self.cost_usd + cost_usd


class Meter:
    """Any number of threads and models may share one. `prices` are the user's own, as `Prices` takes them."""

    def __init__(
        self, prices: Mapping[str, Mapping[str, float | None]] | None = None, cap_usd: float | None = None
    ) -> None:
        self.bill = Bill()
        self.cap_usd = cap_usd
        self.is_exhausted = False  # once the cap has refused a call it refuses all, or short texts would slip past it
        self._prices = Prices(prices or {})
        self._held: list[float] = []
        self._changed = threading.Condition()

    def price(self, model: ChatModel, usages: Sequence[Usage]) -> float | None:
        calls = pl.DataFrame(usages, dict.fromkeys(Usage._fields, pl.Int64), orient="row").with_columns(
            provider=pl.lit(_provider(model.url), pl.String),
            model=pl.lit(model.model),
            start_ns=time.time_ns(),
            cache_write_tokens=0,
        )
        costs = self._prices.add_cost(calls.with_row_index("span"))["cost_usd"]
        return None if costs.has_nulls() else float(costs.sum())

    @contextmanager
    def holding(self, model: ChatModel, most: Usage) -> Iterator[None]:
        """Sets aside the most that a call can cost. If that needs what other calls hold, it waits for them to end."""
        if self.cap_usd is None:
            yield
            return
        cap, cost = self.cap_usd, self.price(model, [most])
        if cost is None:
            raise SpanvetError(
                f"A spending cap needs the price of {model.model}. Add it to the config, in dollars per million "
                f"tokens:\n  prices: {{{model.model!r}: {{input: 0.15, output: 0.60}}}}"
            )
        with self._changed:
            while not self.is_exhausted and (self.bill.cost_usd or 0) + sum(self._held) + cost > cap:
                if self._held:
                    self._changed.wait()
                else:
                    self.is_exhausted = True
            if self.is_exhausted:
                raise CapReachedError(f"The spending cap of {dollars(cap)} leaves no room for another call.")
            self._held.append(cost)
        try:
            yield
        finally:
            with self._changed:
                self._held.remove(cost)
                self._changed.notify_all()

    def charge(self, model: ChatModel, usage: Usage, *, is_estimate: bool) -> float | None:
        """Counts a call, and returns its cost."""
        try:
            cost = self.price(model, [usage])
        except KeyboardInterrupt:  # Polars raises it in every thread, and this answer is paid for
            if threading.current_thread() is threading.main_thread():
                raise
            cost = self.price(model, [usage])
        with self._changed:
            self.bill.add([usage], cost, is_estimate=is_estimate)
        return cost

    def count_reuse(self) -> None:
        with self._changed:
            self.bill.reused += not self.is_exhausted  # after that, answers just paid for are read again


@cache
def _provider(url: str) -> str | None:
    """Hosts of the same open model charge differently."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider(None, None, url).id
    except LookupError:
        return None
