"""Scores sessions as they finish: once they have ended, or no span has arrived for them in a while."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spanvet.checks import Check, engine
from spanvet.store import Store

_RETRY_SECONDS = (60, 300, 1800, 7200)
_CAPPED_SECONDS = 60  # a pass under a cap looks at the whole day


@dataclass(frozen=True)
class Progress:
    """How far the sessions have been rebuilt, and the last batch of spans that is old enough to count as idle."""

    items: str
    version: int
    idle_batch: int


class Arrivals:
    """When each batch of spans arrived, by this machine's clock."""

    def __init__(self, store: Store, idle_seconds: float) -> None:
        state = store.read_state("arrivals")
        self._store, self._idle_seconds = store, idle_seconds
        self._idle_batch: int = state.get("idle_batch", 0)
        self._waiting: list[list[Any]] = state.get("waiting", [])  # a batch, and a time by which it had arrived

    def idle_batch(self, listed_at: float, rebuilt_batch: int) -> int:
        """For sessions that are rebuilt up to `rebuilt_batch`, and the spans as the store has last listed them."""
        before = self._idle_batch, len(self._waiting)
        last = self._waiting[-1][0] if self._waiting else self._idle_batch
        self._waiting += [[f.high["batch"], f.written] for f in self._store.spans.files if f.high["batch"] > last]
        for entry in self._waiting:
            entry[1] = min(entry[1], time.time())  # the clock may have been set back
        # A session that looks idle may have spans in a batch that is not rebuilt yet.
        rebuilt_at = min([listed_at, *(at for batch, at in self._waiting if batch > rebuilt_batch)])
        while self._waiting and self._waiting[0][1] + self._idle_seconds <= rebuilt_at:
            self._idle_batch = self._waiting.pop(0)[0]
        if (self._idle_batch, len(self._waiting)) != before:
            self._store.write_state("arrivals", {"idle_batch": self._idle_batch, "waiting": self._waiting})
        return self._idle_batch

    def due_at(self) -> float | None:
        return self._waiting[0][1] + self._idle_seconds if self._waiting else None


class Scoring:
    """Keeps the scores of one group of checks up to date, at its own pace.

    The state `continuous` has, for each group, its errors' next retry and the batch after which a judge began.
    """

    def __init__(self, store: Store, group: list[Check], checks: Sequence[Check], idle_seconds: float) -> None:
        own = group[0]
        self.name = f"score {own.name}" if own.runs_alone() else "score sessions"
        self._store, self._is_judge = Store(store.path), own.own_layer == "judge"
        self._identity = [own.version, repr(own.sample)]
        suspects = [check for check in checks if check.is_cheap()] if own.sample and own.sample.suspicious else []
        self._checks = [*suspects, *group]
        self._rest_seconds = min(_CAPPED_SECONDS, idle_seconds) if own.sample and own.sample.daily_cap else 0
        self._state: dict[str, Any] = {}
        self._seen: Progress | None = None
        self._rested_at = 0.0

    def resume(self, state: dict[str, Any], known_batch: int) -> dict[str, Any]:
        """A judge costs money, so a new or edited one does not go back over the past unasked."""
        if self._is_judge and state.get("identity") != self._identity:
            after = min(state.get("reached", known_batch), known_batch)
            state = {"identity": self._identity, "after": after, "reached": after}
        self._state = state if self._is_judge or "identity" not in state else {}
        return self._state

    def due_at(self, progress: Progress) -> float | None:
        return self._rested_at if progress != self._seen else self._state.get("retry", {}).get("at")

    def run(self, progress: Progress, is_stopped: Callable[[], bool]) -> None:
        state = dict(self._state)
        selection = engine.Selection(after_batch=state.get("after", 0))
        job = engine.Job(
            self._checks, selection, idle_batch=progress.idle_batch, retries_errors=False, is_stopped=is_stopped
        )
        engine.run(self._store, self._store.items(), job)
        if job.had_errors and "retry" not in state:
            state["retry"] = {"after": state.get("reached", 0), "tries": 0, "at": time.time() + _RETRY_SECONDS[0]}
        elif (retry := state.get("retry")) and retry["at"] <= time.time():
            recent = engine.Selection(after_batch=max(retry["after"], selection.after_batch))
            again = replace(job, selection=recent, retries_errors=True, had_errors=False)
            engine.run(self._store, self._store.items(), again)
            del state["retry"]
            if again.had_errors and (tries := retry["tries"] + 1) < len(_RETRY_SECONDS):
                state["retry"] = retry | {"tries": tries, "at": time.time() + _RETRY_SECONDS[tries]}
        if not is_stopped():
            state["reached"] = max(progress.idle_batch, selection.after_batch)
        if state != self._state:
            with self._store.lock("continuous"):
                self._store.write_state("continuous", self._store.read_state("continuous") | {self.name: state})
        self._state, self._seen, self._rested_at = state, progress, time.time() + self._rest_seconds


def scorings(store: Store, checks: Sequence[Check], idle_seconds: float, known_batch: int) -> list[Scoring]:
    """One for the quick checks, and one for each other. `known_batch` is the last that came before these checks."""
    found = [Scoring(store, group, checks, idle_seconds) for group in engine.groups(checks)]
    with store.lock("continuous"):
        states = store.read_state("continuous")
        store.write_state("continuous", {one.name: one.resume(states.get(one.name, {}), known_batch) for one in found})
    return found
