"""The worker's process. It rebuilds sessions, and gives each other job a thread, so that none waits for another."""

from __future__ import annotations

import gc
import json
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from spanvet import config as configs
from spanvet.errors import SpanvetError
from spanvet.monitor.continuous import Arrivals, Progress
from spanvet.sessions import catch_up
from spanvet.store import Store
from spanvet.store.tidy import if_free
from spanvet.upkeep import finish_forgetting, unattended_round
from spanvet.worker import Orders, changes, is_forgetting
from spanvet.worker.jobs import Job, jobs_of

_TICK_SECONDS = 0.5
_ROUND_SECONDS = 5
_UPKEEP_SECONDS = 60
# Each round replaces the files of the sessions that grew, and replaced files stay for an hour: 1.8 GB at this pace.
_REPLACED_BYTES_PER_SECOND = 500_000
_LINGER_SECONDS = 60
_STOPPING_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 900
_log = logging.getLogger("spanvet.worker")


class _Lane:
    """Runs a job in a thread. After a failure it pauses, each time for twice as long."""

    def __init__(self, name: str) -> None:
        self._name, self._pause_seconds = name, 0.0
        self._thread: threading.Thread | None = None
        self.paused_until = 0.0

    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def is_due(self, at: float) -> bool:
        return not self.is_busy() and max(at, self.paused_until) <= time.time()

    def start(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._run, args=[work], daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            self._pause_seconds = 0
        except BaseException as error:  # a panic in a data library is no Exception
            self._pause_seconds = min(max(_ROUND_SECONDS, 2 * self._pause_seconds), _LONGEST_PAUSE_SECONDS)
            self.paused_until = time.time() + self._pause_seconds
            _log.error("Cannot %s: %s (trying again in %d s)", self._name, error, self._pause_seconds)


class _Rebuilding:
    """The job on which all others build."""

    name = "bring the sessions up to date"

    def __init__(self, store: Store, idle_seconds: float) -> None:
        self._store, self._watched, self._telling = Store(store.path), Store(store.path), threading.Lock()
        self.arrivals = Arrivals(self._watched, idle_seconds)
        self._round_seconds = min(_ROUND_SECONDS, max(idle_seconds / 2, _TICK_SECONDS))
        self._longest_seconds = min(_LINGER_SECONDS / 2, idle_seconds / 2)
        self.next_at, self.tell_at = 0.0, math.inf
        self.seen: list[float] = []
        self.progress: Progress | None = None

    def run(self) -> None:
        began, self.seen = time.time(), changes(self._store)
        self.tell_at, before = began + _ROUND_SECONDS, self._store.items().files
        live = {file.name for file in catch_up(self._store, threads=1).files}
        self.tell()
        paced = sum(file.size for file in before if file.name not in live) / _REPLACED_BYTES_PER_SECOND
        self.next_at = began + max(self._round_seconds, min(paced, self._longest_seconds))

    def tell(self) -> None:
        """It is also called during a long round, or while another process rebuilds, so that scoring need not wait."""
        with self._telling:
            now, items = time.time(), self._watched.items().refresh()
            self._watched.spans.refresh()
            self.progress = Progress(
                items.folder.name, items.version, self.arrivals.idle_batch(now, items.progress("spans"))
            )
            self.tell_at = time.time() + _ROUND_SECONDS


def _config(store: Store, orders: Orders) -> tuple[configs.Config, bool]:
    """The config, and whether it is the newest."""
    for text in dict.fromkeys(text for text in (orders.text, orders.last_good_text) if text is not None):
        try:
            return configs.load(orders.config, store, text), text == orders.text
        except SpanvetError as error:
            _log.error("%s\nThese settings are not used until that is mended.", error)
    return configs.Config(), False


def _work(store: Store, orders: Orders, stopped: threading.Event) -> None:
    """Returns only once no job runs."""
    config, is_newest = _config(store, orders)
    answer = {"name": orders.name, "took_text": is_newest, "has_checks": bool(config.checks)}
    store.write_state("worker", answer)
    rebuilding, first = _Rebuilding(store, config.idle.total_seconds()), _Lane(_Rebuilding.name)
    lanes: dict[Job, _Lane] = {
        job: _Lane(job.name) for job in jobs_of(store, config, orders.known_batch, orders.config)
    }
    midway, upkeep, upkeep_at = _Lane(_Rebuilding.name), _Lane("do the store's upkeep"), 0.0
    tidying, everything = partial(unattended_round, Store(store.path), config), (first, upkeep, *lanes.values())
    seen, active_at = None, time.monotonic()
    while not stopped.is_set():
        if first.is_due(rebuilding.next_at):
            first.start(rebuilding.run)
        elif rebuilding.progress and first.is_busy() and midway.is_due(rebuilding.tell_at):
            midway.start(rebuilding.tell)
        if upkeep.is_due(upkeep_at):
            upkeep.start(tidying)
            upkeep_at = time.time() + _UPKEEP_SECONDS
        progress = rebuilding.progress
        times = [rebuilding.arrivals.due_at() if config.checks else None]
        for job, lane in lanes.items():
            if progress and not lane.is_busy() and (due_at := job.due_at(progress)) is not None:
                times.append(due_at := max(due_at, lane.paused_until))
                if due_at <= time.time():
                    lane.start(partial(job.run, progress, stopped.is_set))
        if progress is None or progress != seen or any(lane.is_busy() for lane in lanes.values()):
            seen, active_at = progress, time.monotonic()
        wake_at = min((when for when in times if when is not None), default=math.inf)
        is_failing = any(lane.paused_until > time.time() for lane in (first, *lanes.values()))
        is_needed = first.is_busy() or upkeep.is_busy() or is_failing or wake_at < time.time() + _LINGER_SECONDS
        if not is_needed and time.monotonic() - active_at > _LINGER_SECONDS:
            store.write_state("worker", answer | {"wake_at": wake_at, "seen": rebuilding.seen})
            return
        stopped.wait(_TICK_SECONDS)
    # Every job commits atomically, so it may stop anywhere; but what a slow check has done is worth a short wait.
    stopped_at = time.monotonic()
    for awaited, seconds in ((lanes.values(), _STOPPING_SECONDS), (everything, _STOPPING_SECONDS / 5)):
        while any(lane.is_busy() for lane in awaited) and time.monotonic() < stopped_at + seconds:
            time.sleep(0.05)
    if any(lane.is_busy() for lane in everything):
        _end()  # the lock is let go only with the jobs


def _end(status: int = 0) -> NoReturn:
    sys.stdout.flush()
    os._exit(status)  # without waiting for a check's threads


def _until_forgetting(store: Store) -> None:
    while True:
        with suppress(OSError):
            if is_forgetting(store):
                return
        time.sleep(_TICK_SECONDS)


def main() -> None:
    gc.set_threshold(100_000)
    logging.basicConfig(format="%(message)s")
    # Checks and the programs that they start must not read from the receiver's pipe.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    orders, stopped = Orders(**json.loads(pipe.readline())), threading.Event()

    def stop_after(wait: Callable[[], object]) -> None:
        wait()
        stopped.set()
        time.sleep(_STOPPING_SECONDS + 1)
        os._exit(0)  # the user's code may hang while it loads

    threading.Thread(target=stop_after, args=[pipe.read], daemon=True).start()
    try:
        finish_forgetting(Store(sys.argv[1]))
        with if_free((store := Store(sys.argv[1])).lock("worker")) as is_our_turn:
            if is_our_turn:
                threading.Thread(target=stop_after, args=[partial(_until_forgetting, store)], daemon=True).start()
                _work(store, orders, stopped)
    except (OSError, SpanvetError) as error:
        _log.error("The worker cannot go on: %s", error)
        _end(1)
    _end()


main()
