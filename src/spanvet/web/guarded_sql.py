"""Runs a visitor's SQL: one SELECT over the store's views, in a process that is killed at its limits."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import IO, Any

from spanvet.errors import SpanvetError
from spanvet.store.files import Address
from spanvet.web.processes import Processes

SECONDS = 30
MEMORY_MIB = 1024
ROWS = 1000
CELL_CHARACTERS = 2000
CSV_MIB = 512
PROCESSES = Processes("spanvet.web.guarded_sql_process", "queries")


@dataclass(frozen=True)
class Result:
    names: list[str]
    rows: list[list[Any]]  # values as JSON holds them
    is_cut: bool  # there are more rows


def select(store: Address, query: str, *, rows: int = ROWS, seconds: float = SECONDS) -> Result:
    """The first rows, with long texts cut. It sees the last published sessions. Call it only from a POST."""
    with _run(store, query, seconds, rows) as answer:
        return Result(**json.load(answer))


def select_csv(store: Address, query: str, *, seconds: float = SECONDS) -> IO[bytes]:
    """All rows, whole, in a temporary file that goes when it is closed."""
    return _run(store, query, seconds, None)


def _run(store: Address, query: str, seconds: float, rows: int | None) -> IO[bytes]:
    order = {"store": str(store), "query": query, "rows": rows}
    order |= {"memory_mib": MEMORY_MIB, "answer_mib": CSV_MIB, "cell_characters": CELL_CHARACTERS}
    ended = PROCESSES.run(order, seconds)
    if ended.status == 0:
        return ended.answer
    with ended.answer:
        if ended.status is None:
            raise SpanvetError(f"The query was stopped after {seconds:g} s. `spanvet sql` has no such limit.")
        if ended.status == 2:
            raise SpanvetError(ended.answer.read().decode(errors="replace"))
        raise SpanvetError(f"The query ended abruptly, most likely past {MEMORY_MIB} MiB.")
