"""How the work of scoring is cut up, alike for one machine and for a cluster."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from spanvet.checks.scoring import Scorer
from spanvet.store.table import DataFile, Table

_CHUNK_ROWS = 100_000
_CHUNK_ROWS_WITHOUT_TEXT = 200_000
_CHUNK_BYTES = 16 << 20  # as stored. It is the limit that long texts reach first
# A slow check stores its scores, and lets others have its lock, about this often.
_SLICE_SECONDS = 5
_FIRST_SLICE_SESSIONS = 8


@dataclass(frozen=True)
class Piece:
    """Some sessions of a chunk, in order of time. They are `share` of the whole work."""

    scorer: Scorer
    table: Table
    chunk: Sequence[DataFile]
    sessions: pl.DataFrame
    share: float
    ready: pl.DataFrame | None = None  # scores that were made elsewhere, and are not stored yet


class Pace:
    """The `most` sessions that a check of unknown speed gets at once."""

    def __init__(self, least: int = 1) -> None:
        self._least, self.most = least, max(_FIRST_SLICE_SESSIONS, least)

    def note(self, sessions: int, seconds: float) -> None:
        if sessions:
            self.most = max(self._least, min(16 * self.most, int(sessions * _SLICE_SECONDS / seconds)))


def chunks(files: Sequence[DataFile], *, with_text: bool) -> Iterator[list[DataFile]]:
    """Files of items in order of time, as many at once as fit in memory."""
    chunk: list[DataFile] = []
    rows = size = 0
    most_rows = _CHUNK_ROWS if with_text else _CHUNK_ROWS_WITHOUT_TEXT
    for file in sorted(files, key=lambda file: file.low["start_ns"]):
        if chunk and (rows + file.rows > most_rows or (with_text and size + file.size > _CHUNK_BYTES)):
            yield chunk
            chunk, rows, size = [], 0, 0
        chunk.append(file)
        rows, size = rows + file.rows, size + file.size
    if chunk:
        yield chunk
