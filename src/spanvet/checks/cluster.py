"""Has the nodes of a Ray cluster evaluate pieces. A node only reads, so a task that runs twice doubles nothing."""

from __future__ import annotations

import hashlib
import logging
import os
import pickle
import re
import socket
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import polars as pl

from spanvet.checks import parcel
from spanvet.checks.ahead import Helpers, Made, make
from spanvet.checks.base import Check
from spanvet.checks.evaluation import Evaluation
from spanvet.checks.pieces import Piece
from spanvet.credentials import without_secrets
from spanvet.errors import SpanvetError
from spanvet.ingest.redaction import kept_by
from spanvet.store import Store, by_session
from spanvet.store.table import DataFile

_TASKS_PER_CPU = 2
_MOST_TASKS = 512  # each holds its scores until those before it are stored
_TRIES = 4
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class _Task:
    store: str
    reading: str
    chunk: Sequence[DataFile]
    due: pl.DataFrame
    of_cases: bool
    run_id: str | None

    def run(self, packed_checks: bytes) -> Made:
        """On a node. It gets no cache, since `forget` could not reach one there."""
        try:
            store = _opened(self.store)
            items, redaction = by_session.scan(store.items(self.reading), self.chunk), kept_by(store)
            items.select(pl.len()).collect()
        except (SpanvetError, OSError, pl.exceptions.ComputeError) as error:
            raise SpanvetError(
                f"it cannot read the store {self.store} ({str(error).partition('. ')[0]}). Every node needs the store "
                "at that same address: on S3, with credentials in its own environment, or on a shared disk."
            ) from None
        with parcel.unpacked(packed_checks) as checks:
            return make(Evaluation(items, checks, self.of_cases, self.run_id, redaction=redaction), self.due)


_opened = cache(Store)


@cache
def build() -> str:
    """Two machines with the same build give the same verdicts, and can read what the other has pickled."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
    libraries = " and ".join(f"{name} {metadata.version(name)}" for name in ("polars", "pydantic"))
    return f"spanvet {metadata.version('spanvet')} ({digest}) with {libraries}"


def _entry_point() -> Callable[..., Any]:
    """A local function travels by value, so it runs even on a node that has no spanvet, and can say so."""

    def spanvet_eval(wanted: str, packed_checks: bytes, task: bytes) -> Any:
        os.environ.setdefault("POLARS_MAX_THREADS", "1")  # a task has one CPU
        node = f"The Ray node {socket.gethostname()} cannot score:"
        try:
            from spanvet.checks import cluster
            from spanvet.errors import SpanvetError
        except ImportError as error:
            return f"{node} {error}. Install {wanted} on every node."
        if cluster.build() != wanted:
            return f"{node} it has {cluster.build()}, and this machine has {wanted}. Install the same on every node."
        try:
            return pickle.loads(task).run(packed_checks)
        except SpanvetError as error:
            return f"{node} {error}"

    return spanvet_eval


class _Cluster:
    least_chunks = 1

    def __init__(self, store: Store) -> None:
        import ray

        self._store, self._remote = store, ray.remote(max_retries=_TRIES - 1)(_entry_point())
        self._packed: Any = None

    def takes(self, check: Check) -> bool:
        return not check.calls_endpoint()

    def room(self) -> int:
        """More tasks than CPUs, so that none idles, and a cluster that can grow does."""
        import ray

        return min(_TASKS_PER_CPU * max(int(ray.cluster_resources().get("CPU", 0)), 1), _MOST_TASKS)

    def start(self, piece: Piece, checks: Sequence[Check], due: pl.DataFrame) -> _Running:
        import ray

        self._packed = self._packed or ray.put(parcel.pack(checks))
        evaluation, reading = piece.scorer.evaluation, piece.table.folder.name.removeprefix("items-")
        task = _Task(str(self._store.path), reading, piece.chunk, due, evaluation.of_cases, evaluation.run_id)
        return _Running(self._remote.remote(build(), self._packed, pickle.dumps(task)))


@dataclass(frozen=True)
class _Running:
    reference: Any

    def result(self) -> Made:
        import ray

        try:
            made: Made | str = ray.get(self.reference)
        except ray.exceptions.RayError as error:
            is_lost = isinstance(error, ray.exceptions.WorkerCrashedError | ray.exceptions.NodeDiedError)
            cause = f"its worker died in each of {_TRIES} tries" if is_lost else str(error).strip().splitlines()[-1]
            raise SpanvetError(
                f"A Ray task failed: {without_secrets(cause).rstrip('.')}. What was scored is kept: repeat the command "
                "to go on."
            ) from None
        if isinstance(made, str):
            raise SpanvetError(made)
        return made

    def cancel(self) -> None:
        import ray

        if ray.is_initialized():
            ray.cancel(self.reference, force=True)


@contextmanager
def connected(address: str, store: Store) -> Iterator[Helpers]:
    """For one job, to a cluster that is running. A connection that this process already has is used as it is."""
    try:
        import ray
    except ImportError:
        raise SpanvetError('Scoring on Ray needs the extra `ray`. In the clone: pip install ".[ray]"') from None
    with ExitStack() as ending:
        ending.enter_context(redirect_stdout(sys.stderr))  # Ray prints there that a worker has died
        if not ray.is_initialized():
            _knock(address)
            ending.callback(ray.shutdown)
            try:
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
                cause = " ".join(str(error).split())
                raise SpanvetError(f"Cannot join the Ray cluster at {address}: {cause}") from None
        if not ray.cluster_resources().get("CPU"):
            warnings.warn("The Ray cluster has no CPU yet, so scoring waits for a node that has one.", stacklevel=3)
        yield _Cluster(store)


def _knock(address: str) -> None:
    """Ray itself would try a dead address, or another program's, for many minutes."""
    import grpc

    if address == "auto":
        return
    if not (place := re.fullmatch(r"(?:ray://)?([\w.-]+:\d{1,5}|\[[\w:]+\]:\d{1,5})", address)):
        raise SpanvetError(f"{address!r} is no Ray address. Give HOST:PORT, ray://HOST:PORT or auto.")
    if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):  # such a cluster answers no plain knock
        return
    with grpc.insecure_channel(place[1], [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            grpc.channel_ready_future(channel).result(_CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            raise SpanvetError(
                f"No Ray cluster answers at {address}. `ray start --head` prints its address, whose port is as a rule "
                "6379, and never the dashboard's."
            ) from None
