"""The receiver's background jobs, in a process of their own so that they never slow ingest or hold its memory."""

from __future__ import annotations

import json
import logging
import math
import os
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from spanvet.errors import SpanvetError
from spanvet.store import Store
from spanvet.store.tidy import if_free

if TYPE_CHECKING:
    from spanvet.ingest.receiver import Receiver

_QUIET_SECONDS = 3  # a burst of requests gets the machine to itself,
_LONGEST_WAIT_SECONDS = 30  # but not for longer than this
_LONGEST_REST_SECONDS = 3600
_AFTER_CRASH_SECONDS = 10
_log = logging.getLogger("spanvet.worker")


@dataclass(frozen=True)
class Orders:
    """What a worker is told. It keeps one config for its whole life, and answers in the state `worker`."""

    config: str
    text: str | None = None  # what that file holds
    last_good_text: str | None = None
    known_batch: int = 0  # the last that had arrived before this text was seen
    name: str = field(default_factory=lambda: uuid.uuid4().hex)


def changes(store: Store) -> list[float]:
    """Differs whenever spans or log records were stored, by this receiver or by another process."""
    return [store.spans.changed_at(), store.logs.changed_at()]


def is_forgetting(store: Store) -> bool:
    """No job may run meanwhile, since it could write back what it has read."""
    return bool(store.read_state("forgetting"))


class _Config:
    """Follows the config's file. One that has gone missing leaves things as they are."""

    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._path = store, path
        self._stamp: tuple[int, int] | None = None
        self.orders = Orders(str(path))

    def has_changed(self) -> bool:
        try:
            found = self._path.stat()
        except OSError:
            return False
        if self._stamp == (stamp := (found.st_mtime_ns, found.st_size)):
            return False
        from spanvet.documents import read_text

        known_batch, self._stamp = Store(self._store.path).spans.refresh().last_batch(), stamp
        try:
            text = read_text(self._path)
        except SpanvetError as error:
            _log.error("%s The settings stay as they were.", error)
            return False
        self.orders = replace(self.orders, text=text, known_batch=known_batch)
        return True


class Supervisor:
    """Create it before requests come: a new judge scores only what arrives from then on."""

    def __init__(self, store: Store, config: Path) -> None:
        self._store, self._config = store, _Config(store, config.absolute())
        self._wake_at = time.time() + (0 if self._config.has_changed() else _LONGEST_REST_SECONDS)
        self._seen = changes(store)
        # The config that `serve` starts with has been read without fault.
        self._config.orders = replace(self._config.orders, last_good_text=self._config.orders.text)

    def run(self, receiver: Receiver, stopped: threading.Event) -> None:
        """Keeps a worker running while there is work, until `stopped` is set. No fault of the store ends it."""
        while not stopped.is_set():
            try:
                self._watch(receiver, stopped)
            except (OSError, SpanvetError) as error:
                _log.error("Cannot run the worker: %s (trying again in %d s)", error, _AFTER_CRASH_SECONDS)
                stopped.wait(_AFTER_CRASH_SECONDS)

    def _watch(self, receiver: Receiver, stopped: threading.Event) -> None:
        began, due_since = time.monotonic(), math.inf
        while not stopped.wait(0.5):
            if self._config.has_changed():
                self._wake_at = 0
            now = time.monotonic()
            if changes(self._store) != self._seen or self._wake_at <= time.time() or is_forgetting(self._store):
                due_since = min(due_since, now)
            is_quiet = now - (receiver.last_accepted or began) > _QUIET_SECONDS
            if now - due_since > (-1 if is_quiet else _LONGEST_WAIT_SECONDS) and self._is_our_turn():
                due_since = math.inf
                self._work(stopped)

    def _is_our_turn(self) -> bool:
        """While another receiver's worker has the lock, the work stays due here, in case that one dies."""
        with if_free(self._store.lock("worker")) as is_free:
            return is_free

    def _work(self, stopped: threading.Event) -> None:
        """Runs one worker until it has nothing to do, the config changes, or `stopped` is set."""
        orders, is_outdated = replace(self._config.orders, name=uuid.uuid4().hex), False
        command = [sys.executable, "-P", "-m", "spanvet.worker", str(self._store.path)]
        # The worker ends when its standard input does, so it cannot outlive a receiver that was killed.
        with (
            suppress(BrokenPipeError),
            subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as worker,
        ):
            os.setpriority(os.PRIO_PROCESS, worker.pid, os.nice(0) + 10)
            assert worker.stdin is not None
            worker.stdin.write(json.dumps(asdict(orders)).encode() + b"\n")
            worker.stdin.flush()
            while worker.poll() is None and not is_outdated and not stopped.wait(0.5):
                is_outdated = self._config.has_changed()
        answer = self._store.read_state("worker")
        answer = answer if answer.get("name") == orders.name else {}
        self._seen = answer.get("seen", [])
        if answer.get("took_text"):
            self._config.orders = replace(self._config.orders, last_good_text=orders.text)
        if worker.wait():
            _log.error("The worker ended with status %d. Another will take over.", worker.returncode)
            stopped.wait(_AFTER_CRASH_SECONDS)
        self._wake_at = 0 if is_outdated else min(answer.get("wake_at", 0), time.time() + _LONGEST_REST_SECONDS)
