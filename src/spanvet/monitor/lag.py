"""How far continuous scoring is behind. It is told from the store, so it also shows a worker that hangs or is gone."""

from __future__ import annotations

import time

from spanvet.store import Store


class Lag:
    """Not thread-safe."""

    def __init__(self, store: Store) -> None:
        self._store = Store(store.path)
        self._stored_at: dict[int, float] = {}  # by batch; remembered, since merging files makes them new

    def __call__(self) -> dict[str, float]:
        """For each group of checks, the age in seconds of the oldest spans that it has not reached."""
        groups = self._store.read_state("continuous") if self._store.read_state("worker").get("has_checks") else {}
        if not (reached := {name.removeprefix("score "): state.get("reached", 0) for name, state in groups.items()}):
            return {}
        for file in self._store.spans.refresh().files:
            self._stored_at[file.high["batch"]] = min(
                file.written, self._stored_at.get(file.high["batch"], time.time())
            )
        slowest, now = min(reached.values()), time.time()
        self._stored_at = {batch: when for batch, when in self._stored_at.items() if batch > slowest}
        return {
            name: now - min((when for batch, when in self._stored_at.items() if batch > last), default=now)
            for name, last in reached.items()
        }
