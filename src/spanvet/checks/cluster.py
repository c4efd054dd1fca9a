"""Has the nodes of a Ray cluster evaluate chunks ahead of the loop that stores their scores.

A node only reads. All that is drawn, weighted, paid for or stored is so in the one process that runs the job, and a
task that is run twice therefore doubles nothing.
"""

from __future__ import annotations

import hashlib
import logging
import os
import pickle
import socket
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import polars as pl

from spanvet.checks import parcel
from spanvet.checks.evaluation import SCORES, Evaluation
from spanvet.checks.pieces import Pace, Piece
from spanvet.errors import SpanvetError
from spanvet.store import Store, by_session
from spanvet.store.table import DataFile

col = pl.col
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

    def run(self, packed_checks: bytes) -> tuple[pl.DataFrame, float]:
        """On a node: the scores, and the seconds that they took."""
        try:
            items = by_session.scan(_opened(self.store).items(self.reading), self.chunk)
            items.select(pl.len()).collect()
        except (SpanvetError, OSError, pl.exceptions.ComputeError) as error:
            raise SpanvetError(
                f"it cannot read the store {self.store} ({str(error).partition('. ')[0]}). Every node needs the store "
                "at that same address: on S3, with credentials in its own environment, or on a shared disk."
            ) from None
        with parcel.unpacked(packed_checks) as checks:
            began = time.monotonic()
            found = Evaluation(items, checks, self.of_cases, self.run_id).scores(self.due, SCORES.to_frame().lazy())
        return found, time.monotonic() - began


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


class Cluster:
    """Use `connected`."""

    def ahead(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """The same sessions in the same order, with the scores `ready` that need no model's endpoint."""
        import ray

        flying: deque[tuple[Piece, Any]] = deque()
        pace = Pace()
        try:
            for started in self._started(pieces, pace):
                flying.append(started)
                most = min(_TASKS_PER_CPU * max(ray.cluster_resources().get("CPU", 0), 1), _MOST_TASKS)
                while flying and (len(flying) >= most or flying[0][1] is None):
                    yield self._landed(flying, pace)
            while flying:
                yield self._landed(flying, pace)
        finally:
            for _, task in flying:
                if task is not None and ray.is_initialized():
                    ray.cancel(task, force=True)

    def _started(self, pieces: Iterator[Piece], pace: Pace) -> Iterator[tuple[Piece, Any]]:
        """Each piece with its task, if it needs one. A chunk is cut up further for a check that may be slow."""
        import ray

        remote, packed = ray.remote(max_retries=_TRIES - 1)(_entry_point()), None
        for piece in pieces:
            scorer, evaluation = piece.scorer, piece.scorer.evaluation
            # On a case, the judge layer waits for the verdicts of the others.
            sent = {
                index: check
                for index, check in enumerate(evaluation.checks)
                if not check.calls_endpoint() and not (evaluation.of_cases and check.own_layer == "judge")
            }
            due = scorer.due(piece.sessions).filter(col("check").is_in(list(sent))) if sent else None
            if due is None or due.is_empty():
                yield piece, None
                continue
            packed = packed or ray.put(parcel.pack(list(sent.values())))
            due = due.with_columns(col("check").replace(list(sent), range(len(sent))))
            may_be_slow = any(part.may_be_slow for check in sent.values() for part in check.with_parts())
            places, start = due["place"].unique().sort(), 0
            while not places.is_empty():
                places = places.slice(pace.most if may_be_slow else len(places))
                end = len(piece.sessions) if places.is_empty() else places[0]
                task = _Task(
                    str(scorer.store.path),
                    piece.table.folder.name.removeprefix("items-"),
                    piece.chunk,
                    due.filter(col("place").is_between(start, end, closed="left")),
                    evaluation.of_cases,
                    evaluation.run_id,
                )
                share = piece.share * (end - start) / len(piece.sessions)
                part = replace(piece, sessions=piece.sessions[start:end], share=share)
                yield part, remote.remote(build(), packed, pickle.dumps(task))
                start = end

    def _landed(self, flying: deque[tuple[Piece, Any]], pace: Pace) -> Piece:
        import ray

        piece, task = flying[0]
        try:
            result = None if task is None else ray.get(task)
        except ray.exceptions.RayError as error:
            is_lost = isinstance(error, ray.exceptions.WorkerCrashedError | ray.exceptions.NodeDiedError)
            cause = f"its worker died in each of {_TRIES} tries" if is_lost else str(error).strip().splitlines()[-1]
            raise SpanvetError(
                f"A Ray task failed: {cause.rstrip('.')}. What was scored is kept: repeat the command to go on."
            ) from None
        flying.popleft()
        if isinstance(result, str):
            raise SpanvetError(result)
        if result is None:
            return piece
        ready, seconds = result
        pace.note(ready["session_key"].n_unique(), seconds)
        return replace(piece, ready=ready)


@contextmanager
def connected(address: str | None) -> Iterator[Cluster | None]:
    """To a cluster that is running; it never starts one. A connection that this process has already is used as is."""
    if address is None:
        yield None
        return
    try:
        import ray
    except ImportError:
        raise SpanvetError('Scoring on Ray needs the extra `ray`. In the clone: pip install ".[ray]"') from None
    if is_ours := not ray.is_initialized():
        _knock(address)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
            ray.shutdown()
            raise SpanvetError(f"Cannot join the Ray cluster at {address}: {' '.join(str(error).split())}") from None
    try:
        if not ray.cluster_resources().get("CPU"):
            warnings.warn("The Ray cluster has no CPU yet, so scoring waits for a node that has one.", stacklevel=3)
        yield Cluster()
    finally:
        if is_ours:
            ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself would try a dead address for many minutes."""
    if address == "auto":
        return
    try:
        place = urlsplit(address if address.startswith("ray://") else f"//{address}")
        if not (place.hostname and place.port):
            raise ValueError(address)
        socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise SpanvetError(f"{address!r} is no Ray address. Give HOST:PORT, ray://HOST:PORT or auto.") from None
    except OSError as error:
        raise SpanvetError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. `ray start --head` prints the address."
        ) from None
