"""Has threads, or a cluster's nodes, evaluate pieces ahead of the loop that stores their scores.

All that is drawn, weighted, paid for or stored stays in that loop, so the scores are the same with any helpers.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

import polars as pl

from spanvet.checks.base import Check
from spanvet.checks.evaluation import Evaluation
from spanvet.checks.pieces import Pace, Piece

col = pl.col
Made = tuple[pl.DataFrame, float]  # scores, and the seconds that they took
_MOST_THREADS = 4  # each holds a chunk in memory


class Task(Protocol):
    def result(self) -> Made: ...

    def cancel(self) -> object: ...


class Helpers(Protocol):
    least_chunks: int  # for which they are worth asking

    def takes(self, check: Check) -> bool: ...

    def room(self) -> int:
        """How many tasks may be under way."""

    def start(self, piece: Piece, checks: Sequence[Check], due: pl.DataFrame) -> Task:
        """Begins to `make` the scores of the units `due`. Their `check` is an index into all that it takes of a job."""


def make(evaluation: Evaluation, due: pl.DataFrame) -> Made:
    began = time.monotonic()
    return evaluation.scores(due), time.monotonic() - began


class Threads(ThreadPoolExecutor):
    """One chunk leaves cores idle, between Polars' operations and in the small ones."""

    least_chunks = 2

    def __init__(self) -> None:
        self._count = min(os.cpu_count() or 1, _MOST_THREADS)
        super().__init__(self._count, "spanvet-scoring")

    def takes(self, check: Check) -> bool:
        """The user's own code need not be safe for threads."""
        return not (check.calls_endpoint() or _may_be_slow(check))

    def room(self) -> int:
        return self._count + 1

    def start(self, piece: Piece, checks: Sequence[Check], due: pl.DataFrame) -> Future[Made]:
        return self.submit(make, replace(piece.scorer.evaluation, checks=checks), due)


def ahead(pieces: Iterator[Piece], helpers: Helpers, checks: Sequence[Check]) -> Iterator[Piece]:
    """The same sessions in the same order, with the scores `ready` that helpers can make. `checks` are the job's."""
    flying: deque[tuple[Piece, Task | None]] = deque()
    pace = Pace()

    def landed() -> Piece:
        piece, task = flying[0]
        if task:
            ready, seconds = task.result()
            pace.note(ready["session_key"].n_unique(), seconds)
            piece = replace(piece, ready=ready)
        flying.popleft()
        return piece

    try:
        for started in _started(pieces, helpers, [check for check in checks if helpers.takes(check)], pace):
            flying.append(started)
            while flying and (flying[0][1] is None or len(flying) >= helpers.room()):
                yield landed()
        while flying:
            yield landed()
    finally:
        for task in filter(None, (task for _, task in flying)):
            task.cancel()


def _started(
    pieces: Iterator[Piece], helpers: Helpers, taken: Sequence[Check], pace: Pace
) -> Iterator[tuple[Piece, Task | None]]:
    """Each piece with its task, if it needs one. A chunk is cut up further for a check that may be slow."""
    places_of = {id(check): place for place, check in enumerate(taken)}
    for piece in pieces:
        evaluation = piece.scorer.evaluation
        # On a case, the judge layer waits for the verdicts of the others.
        sent = {
            index: places_of[id(check)]
            for index, check in enumerate(evaluation.checks)
            if id(check) in places_of and not (evaluation.of_cases and check.own_layer == "judge")
        }
        if not sent or (due := piece.scorer.due(piece.sessions).filter(col("check").is_in(list(sent)))).is_empty():
            yield piece, None
            continue
        due, is_cut = due.with_columns(col("check").replace(sent)), any(_may_be_slow(taken[i]) for i in sent.values())
        places, start = due["place"].unique().sort(), 0
        while not places.is_empty():
            places = places.slice(pace.most) if is_cut else places.clear()
            end = len(piece.sessions) if places.is_empty() else places[0]
            share = piece.share * (end - start) / len(piece.sessions)
            part = replace(piece, sessions=piece.sessions[start:end], share=share)
            yield part, helpers.start(part, taken, due.filter(col("place").is_between(start, end, closed="left")))
            start = end


def _may_be_slow(check: Check) -> bool:
    return any(part.may_be_slow for part in check.with_parts())
