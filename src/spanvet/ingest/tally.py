"""What a receiver has taken and refused. Nothing in it quotes a request."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter

from spanvet.ingest.otlp import SIGNALS, Incomplete, Refusals, Refused, Signal, Unavailable, gist
from spanvet.store import Store

_QUIET_SECONDS = 60
_log = logging.getLogger("spanvet.ingest")


class Tally:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._accepted = Counter({(signal.table,): 0 for signal in SIGNALS})
        self._records: Counter[tuple[str, str]] = Counter()
        self._requests = Counter({(kind.label,): 0 for kind in _kinds(Refused)})
        self._unsaved: Counter[str] = Counter()
        self._said_at: dict[str, float] = {}

    def add(self, signal: Signal, accepted: int, refusals: Refusals) -> None:
        with self._lock:
            self._accepted[signal.table,] += accepted
            for reason, count in refusals.counts.items():
                self._records[signal.table, gist(reason)] += count
                self._unsaved[f"{signal.noun} refused: {gist(reason)}"] += count

    def refuse(self, error: Refused) -> None:
        with self._lock:
            self._requests[error.label,] += 1
            if not isinstance(error, Unavailable | Incomplete):  # those are sent again
                self._unsaved[f"request refused: {gist(str(error))}"] += 1

    def counts(self) -> list[dict[tuple[str, ...], int]]:
        """Records accepted by table, records refused by table and reason, and requests refused by label."""
        with self._lock:
            return [dict(counted.items()) for counted in (self._accepted, self._records, self._requests)]

    def save(self, store: Store) -> None:
        """Exporters do not show refusals, so the store keeps count of them for `spanvet doctor`."""
        with self._lock:
            unsaved = self._unsaved.copy()
        for reason in unsaved:
            self.say(reason)
        store.count_refusals(unsaved)
        with self._lock:
            self._unsaved -= unsaved

    def say(self, trouble: str) -> None:
        """Logs each kind of trouble once a minute at most."""
        with self._lock:
            if (now := time.monotonic()) < self._said_at.get(gist(trouble), -_QUIET_SECONDS) + _QUIET_SECONDS:
                return
            self._said_at[gist(trouble)] = now
        _log.warning("%s", trouble)


def _kinds(base: type[Refused]) -> list[type[Refused]]:
    return [kind for child in base.__subclasses__() for kind in (child, *_kinds(child))]
