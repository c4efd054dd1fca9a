"""What all pages share: the latest snapshot, which a thread keeps up to date so that no page waits for it."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from spanvet import config as configs
from spanvet.errors import SpanvetError
from spanvet.store import Store
from spanvet.store.files import Address
from spanvet.web.snapshot import Reader, Snapshot

_REST_SECONDS = 15
_WATCHED_SECONDS = 600  # after the last visit; then the snapshot is dropped, and its memory with it
_BUSY_SECONDS = 4  # after a slow reading, so that a stream of spans leaves time for the pages
_OWN_CHANGE_SECONDS = 2
_CHORE_REST_SECONDS = 60  # between those that nobody asked for


class Site:
    def __init__(self, store: Address, config: Path, cases: Path, patience_seconds: float) -> None:
        self.store, self.config_file, self.cases = store, config, cases
        self.config_problem: str | None = None  # while there is one, the last good config is used
        self._patience_seconds = patience_seconds
        self._config, self._config_stamp = configs.Config(), (0, 0)
        self._latest: Snapshot | None = None
        self._failure: str | None = None
        self._begun = self._finished = self._needed = 0  # readings
        self._is_wanted, self._is_closed, self._rests_until = True, False, 0.0
        self._visited_at = time.monotonic()
        self._changed = threading.Condition()
        opened, self._spans_lock = Store(store), threading.Lock()
        self._spans, self._is_writable = opened.spans, opened.writable
        self._chore: subprocess.Popen[bytes] | None = None
        self._chore_errors, self._chores_rest_until = tempfile.TemporaryFile("a+b"), 0.0  # noqa: SIM115
        self._keeper = threading.Thread(target=self._keep, name="pages", daemon=True)
        self._keeper.start()

    @property
    def config(self) -> configs.Config:
        return self.snapshot().config

    @property
    def config_changed_at(self) -> float:
        """0 if there is no file."""
        return self._config_stamp[0] / 1e9

    def snapshot(self) -> Snapshot:
        with self._changed:
            wanted, self._visited_at = 0, time.monotonic()
            if time.monotonic() >= self._rests_until:
                wanted, self._is_wanted = self._begun + 1, True
                self._changed.notify_all()
            self._changed.wait_for(lambda: bool(self._latest or self._failure))
            self._changed.wait_for(lambda: self._finished >= self._needed, _OWN_CHANGE_SECONDS)
            self._changed.wait_for(lambda: self._finished >= wanted, self._patience_seconds)
            if self._failure or not self._latest:
                raise SpanvetError(f"The store {self.store} cannot be read: {self._failure}")
            return self._latest

    def note_change(self) -> None:
        """After a form was sent: the next page should show what it did."""
        with self._changed:
            self._needed, self._is_wanted = self._begun + 1, True
            self._changed.notify_all()

    def spans_of(self, trace_keys: Sequence[int], columns: Sequence[str]) -> pa.Table:
        """Stored spans, by the `trace_key` of their items."""
        with self._spans_lock:
            return self._spans.refresh().find("trace_key", np.array(trace_keys, np.int64), columns)

    def _keep(self) -> None:
        reader = Reader(Store(self.store))
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_wanted or self._is_closed, _REST_SECONDS)
                if not self._is_wanted and time.monotonic() - self._visited_at > _WATCHED_SECONDS:
                    self._latest, self._failure, reader = None, None, Reader(Store(self.store))
                    self._changed.wait_for(lambda: self._is_wanted or self._is_closed)
                if self._is_closed:
                    return
                self._begun, self._is_wanted = self._begun + 1, False
            latest, failure, began = self._latest, None, time.monotonic()
            try:
                latest = reader.read(self._current_config())
            except BaseException as error:  # a panic in a data library is no Exception
                failure = str(error).partition("\n")[0]
            is_first, is_new = self._latest is None, latest is not self._latest
            if latest and is_first and latest.behind_since:
                self.start_chore()  # the receiver's worker wakes only for spans that come after its start
            with self._changed:
                if is_new and time.monotonic() - began > self._patience_seconds:
                    self._rests_until = time.monotonic() + _BUSY_SECONDS
                self._latest, self._failure, self._finished = latest, failure, self._begun
                self._changed.notify_all()
            if is_new:
                threading.Thread(target=self.spans_of, args=([0], ["span_id"]), daemon=True).start()

    def _current_config(self) -> configs.Config:
        try:
            found = self.config_file.stat()
        except OSError:
            return self._config
        if self._config_stamp != (stamp := (found.st_mtime_ns, found.st_size)):
            self._config_stamp = stamp
            try:
                self._config, self.config_problem = configs.load(self.config_file), None
            except SpanvetError as error:
                self.config_problem = str(error)
        return self._config

    @property
    def is_busy(self) -> bool:
        """With a chore."""
        return self._chore is not None and self._chore.poll() is None

    @property
    def chore_problem(self) -> str | None:
        """The last words of the last chore, if it broke."""
        if self._chore is None or not self._chore.poll():
            return None
        said = os.pread(self._chore_errors.fileno(), 1 << 20, 0).decode(errors="replace").strip()
        return said.rpartition("\n")[2][:500] or f"status {self._chore.returncode}"

    def start_chore(self, *arguments: str, is_asked: bool = True) -> None:
        """Runs spanvet.web.chores, unless one runs already. Its own process keeps the receiver quick and small."""
        with self._changed:
            is_too_soon = not is_asked and time.monotonic() < self._chores_rest_until
            if self.is_busy or self._is_closed or is_too_soon or not self._is_writable:
                return
            if not is_asked:
                self._chores_rest_until = time.monotonic() + _CHORE_REST_SECONDS
            self._chore_errors.truncate(0)
            self._chore = subprocess.Popen(
                [sys.executable, "-P", "-m", "spanvet.web.chores", self.store, self.config_file, *arguments],
                stdin=subprocess.DEVNULL,
                stderr=self._chore_errors,
                start_new_session=True,
            )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._keeper.join()
        if self._chore:
            self._chore.kill()  # all that it writes, it writes atomically
            self._chore.wait()
        self._chore_errors.close()
