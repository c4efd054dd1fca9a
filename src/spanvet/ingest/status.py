"""`/healthz` and `/metrics`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from spanvet.errors import SpanvetError
from spanvet.ingest.otlp import SIGNALS
from spanvet.ingest.receiver import Receiver
from spanvet.store import Store

if TYPE_CHECKING:
    from prometheus_client import Metric

Lags = Callable[[], Mapping[str, float]]
_COUNTERS = [
    ("accepted_records", "Spans and log records acknowledged, duplicates included.", ["table"]),
    ("refused_records", "Records left out of requests that were otherwise taken.", ["table", "reason"]),
    ("refused_requests", "Requests refused whole.", ["reason"]),
]


class Status:
    def __init__(self, receiver: Receiver, store: Store, lags: Lags) -> None:
        self._receiver, self._store, self._lags = receiver, store, lags
        self._collecting = threading.Lock()
        self.routes = [Route("/healthz", self._health), Route("/metrics", self._metrics)]

    def _health(self, _: Request) -> Response:
        """A damaged segment is no reason to take a receiver out of service."""
        problem = self._receiver.problem()
        details = {"problem": problem, "damaged_segments": self._receiver.damaged_segments}
        said = {"status": "failing" if problem else "ok"} | {name: value for name, value in details.items() if value}
        return JSONResponse(said, 503 if problem else 200)

    def _metrics(self, _: Request) -> Response:
        from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

        with self._collecting:
            return Response(generate_latest(self), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        from prometheus_client import PROCESS_COLLECTOR
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        def family(
            name: str, meaning: str, labels: list[str], values: Mapping[tuple[str, ...], float], *, is_counter: bool
        ) -> Metric:
            made = (CounterMetricFamily if is_counter else GaugeMetricFamily)(f"spanvet_{name}", meaning, labels=labels)
            for key, value in values.items():
                made.add_metric(key, value)
            return made

        receiver = self._receiver
        for described, counts in zip(_COUNTERS, receiver.tally.counts(), strict=True):
            yield family(*described, counts, is_counter=True)
        yield GaugeMetricFamily("spanvet_healthy", "1 if /healthz answers 200.", int(not receiver.problem()))
        yield GaugeMetricFamily("spanvet_journal_bytes", "Acknowledged, and not yet in the tables.", receiver.backlog)
        yield GaugeMetricFamily("spanvet_damaged_segments", "Journal files set aside.", receiver.damaged_segments)
        yield from PROCESS_COLLECTOR.collect()
        with suppress(OSError, SpanvetError):  # the rest matters most when the store cannot be read
            found = self._store.read_state("duplicates")
            duplicates: dict[tuple[str, ...], float] = {(one.table,): found.get(one.table, 0) for one in SIGNALS}
            yield family("duplicate_records", "Records that the store had.", ["table"], duplicates, is_counter=True)
            lags: dict[tuple[str, ...], float] = {(name,): seconds for name, seconds in self._lags().items()}
            yield family("scoring_lag_seconds", "Age of the oldest unscored spans.", ["checks"], lags, is_counter=False)
