"""A lock on S3: a small file that names its holder, changed only by conditional writes.

The holder renews it, and another may take it once it has not for `SECONDS`. A holder that was only paused then still
believes that it has the lock. That cannot harm a table, whose commits fail unless they follow the version they read.
"""

from __future__ import annotations

import contextlib
import random
import threading
import time
import uuid
from typing import TYPE_CHECKING

from filelock import Timeout

if TYPE_CHECKING:
    from spanvet.store.bucket import Bucket

SECONDS = 20


class Lease:
    poll_interval = 0.05

    def __init__(self, folder: Bucket, name: str) -> None:
        self._folder, self._name = folder, name
        self._threads, self._depth = threading.RLock(), 0
        self._holder, self._released = b"", threading.Event()
        self._clock_offset: float | None = None

    def acquire(self, *, blocking: bool = True) -> None:
        if not self._threads.acquire(blocking):
            raise Timeout(self._name)
        try:
            if not self._depth:
                self._take(blocking)
        except BaseException:
            self._threads.release()
            raise
        self._depth += 1

    def _take(self, blocking: bool) -> None:
        self._holder, self._released, began = uuid.uuid4().hex.encode(), threading.Event(), time.monotonic()
        while not self._claim(self._holder, is_new=True):
            if not blocking:
                raise Timeout(self._name)
            time.sleep(self.poll_interval * random.uniform(0.5, 1.5) + min(time.monotonic() - began, 20) / 20)
        self._renewer = threading.Thread(target=self._renew, args=[self._holder, self._released], daemon=True)
        self._renewer.start()

    def _claim(self, holder: bytes, *, is_new: bool = False, is_last: bool = False) -> bool:
        """Takes, renews or frees the lock. Each write differs from all before it, and so does its ETag."""
        try:
            text, tag, written = self._folder.read_tagged(self._name)
        except FileNotFoundError:
            text, tag, written = b"free", None, 0
        # A write whose answer was lost may have left our own name there.
        if not text.startswith(holder) and not (is_new and (text.startswith(b"free") or self._age(written) > SECONDS)):
            return False
        try:
            self._folder.write_if(self._name, (b"free" if is_last else holder) + uuid.uuid4().hex.encode(), tag)
        except FileExistsError:
            return False
        return True

    def _age(self, written: float) -> float:
        """By the service's clock, since those of the machines may differ."""
        if self._clock_offset is None:
            self._clock_offset = self._folder.now() - time.monotonic()
        return time.monotonic() + self._clock_offset - written

    def _renew(self, holder: bytes, released: threading.Event) -> None:
        while not released.wait(SECONDS / 5):
            with contextlib.suppress(OSError):
                self._claim(holder)

    def release(self) -> None:
        try:
            self._depth -= 1
            if not self._depth:
                self._released.set()
                self._renewer.join()
                with contextlib.suppress(OSError):  # it then runs out
                    self._claim(self._holder, is_last=True)
        finally:
            self._threads.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
