"""Does a visitor's work in a process of its own. Loading libraries takes longer than most work, so one starts ahead."""

from __future__ import annotations

import atexit
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

from spanvet.errors import SpanvetError

_IDLE_SECONDS = 900


@dataclass(frozen=True)
class Ended:
    status: int | None  # None if it was stopped at its time limit
    answer: IO[bytes]  # its standard output, in a temporary file that goes when it is closed


class Processes:
    """Each runs `module`, which takes one order with `take_order`. At most two work at once."""

    def __init__(self, module: str, plural: str, env: Mapping[str, str] | None = None) -> None:
        self._module, self._plural, self._env = module, plural, dict(env or {})
        self._at_once, self._lock = threading.BoundedSemaphore(2), threading.Lock()
        self._spare: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        atexit.register(self._dismiss)

    def get_ready(self) -> None:
        with self._lock:
            self._waiting()

    def run(self, order: object, seconds: float) -> Ended:
        """`order` must pickle. Call it only from a POST."""
        if not self._at_once.acquire(blocking=False):
            raise SpanvetError(f"Two {self._plural} are running already. Try again when one has finished.")
        try:
            with self._lock:
                (process, answer), self._spare = self._waiting(), None
            with process:
                try:
                    process.communicate(pickle.dumps((order, seconds)), seconds)
                except subprocess.TimeoutExpired:
                    process.kill()
                    return Ended(None, answer)
        finally:
            self._at_once.release()
            self.get_ready()
        answer.seek(0)
        return Ended(process.returncode, answer)

    def _waiting(self) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        if self._spare is None or self._spare[0].poll() is not None:
            self._dismiss()
            command, answer = [sys.executable, "-P", "-m", self._module], tempfile.TemporaryFile()  # noqa: SIM115
            env = os.environ | self._env
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=answer, env=env, start_new_session=True)
            self._spare = process, answer
        return self._spare

    def _dismiss(self) -> None:
        if self._spare:
            with self._spare[0] as process, self._spare[1]:
                process.kill()


def take_order() -> Any:
    """In such a process. It ends by itself when the server does, when no order comes, or at the order's time limit."""
    signal.alarm(_IDLE_SECONDS)
    if not (given := sys.stdin.buffer.read()):
        os._exit(0)
    order, seconds = pickle.loads(given)
    signal.alarm(math.ceil(seconds) + 2)
    return order
