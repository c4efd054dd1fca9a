"""Imports files, through the decoding that the receiver uses."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from spanvet.errors import SpanvetError
from spanvet.ingest.decode import decode
from spanvet.ingest.files import containers
from spanvet.ingest.files.pieces import PIECE_BYTES, Found, Piece, Remark
from spanvet.ingest.files.scratch import Scratch
from spanvet.ingest.otlp import SIGNALS, Signal
from spanvet.ingest.redaction import redactor
from spanvet.store import Store
from spanvet.store.received import BATCH_BYTES, add_new

_MAX_PROBLEMS = 20  # named for one file
# A name never decides how a file is read, only whether one that cannot be read at all may be passed over.
_DATA_SUFFIXES = {".pb", ".binpb", ".protobuf", ".otlp", ".json", ".jsonl", ".ndjson"}


@dataclass
class Imported:
    """What an import did."""

    files: int = 0  # that held spans or log records
    spans: int = 0  # added
    logs: int = 0  # added
    duplicates: int = 0  # spans and log records that the store already had
    refused: int = 0  # spans and log records that were found but are invalid
    problems: list[str] = field(default_factory=list)  # what could not be read, each with its place and cause
    skipped: list[str] = field(default_factory=list)  # what was passed over without harm, and why


@dataclass
class Input:
    """A file to import, and what has been found in it."""

    path: Path | None  # None is standard input
    is_named: bool  # rather than found in a folder
    has_records: bool = False
    remarks: dict[str, list[Remark]] = field(default_factory=dict)  # the first few of each kind

    def note(self, remark: Remark) -> None:
        if len(kept := self.remarks.setdefault(remark.kind, [])) <= _MAX_PROBLEMS:
            kept.append(remark)

    @property
    def is_full(self) -> bool:
        return len(self.remarks.get("damaged", ())) > _MAX_PROBLEMS


def find_files(paths: Iterable[str | os.PathLike[str]]) -> list[Input]:
    """The files that paths name or hold. The string `-` is standard input."""
    found: list[Input] = []
    for given in paths:
        path = Path(given).expanduser()
        if given == "-":
            found.append(Input(None, True))
        elif not path.exists():
            raise SpanvetError(f"There is no file or folder {path}.")
        elif _is_store(path):
            raise SpanvetError(f"{path} is a store, not an export. To import into it, name it with --store.")
        else:
            found += _walk(path, set()) if path.is_dir() else [Input(path, True)]
    return found


def _is_store(path: Path) -> bool:
    return os.path.isfile(path / "format.json") and os.path.isdir(path / "journal")  # noqa: PTH112, PTH113 (never raise)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Input]:
    if folder.resolve() in seen or _is_store(folder):
        return
    seen.add(folder.resolve())
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        yield Input(folder, False)  # opening it fails in the same way, and is reported
        return
    for entry in entries:
        if not entry.name.startswith("."):
            if entry.is_dir():
                yield from _walk(Path(entry), seen)
            elif entry.is_file() or entry.is_symlink():
                yield Input(Path(entry), False)


def import_all(store: Store, files: Sequence[Input], advance: Callable[[int, int], None] | None) -> Imported:
    result = Imported()
    done, total = 0, sum(file.path.stat().st_size for file in files if file.path and os.access(file.path, os.F_OK))

    def report(more_done: int, more_work: int) -> None:
        nonlocal done, total
        done += more_done
        total = max(total + more_work, done)
        if advance:
            advance(done, total)

    with ThreadPoolExecutor(1, "import") as thread:
        batches = _Batches(store, result, thread)
        for file in files:
            for found in _read(file, Scratch(None if batches.redact.current() else store.scratch, report)):
                if isinstance(found, Piece):
                    file.has_records = True
                    batches.add(file, found)
                else:
                    file.note(found)
                    result.refused += found.refused
        batches.finish()
    report(total - done, 0)
    for file in files:
        _conclude(file, result)
    if not result.files and not result.problems:
        result.problems.append("Found no traces, logs or chat logs to import.")
    return result


def _read(file: Input, scratch: Scratch) -> Iterator[Found]:
    try:
        opened = file.path.open("rb") if file.path else nullcontext(sys.stdin.buffer)
    except OSError as error:
        yield Remark("", "damaged", f"cannot be opened ({error.strerror})")
        return
    with opened as stream:

        def next_bytes(size: int) -> bytes:
            scratch.report(len(data := stream.read(size)), 0)
            return data

        yield from containers.read(next_bytes, scratch)


def _conclude(file: Input, result: Imported) -> None:
    """Words a file's remarks. One in which nothing is of a known form is a single problem, or is passed over."""
    name = str(file.path or "standard input")
    faults = [remark for kind in ("illegible", "foreign", "damaged") for remark in file.remarks.get(kind, ())]
    metrics = file.remarks.get("metrics", [])
    result.files += file.has_records
    if not file.has_records and "damaged" not in file.remarks:
        is_data = file.path and not _DATA_SUFFIXES.isdisjoint(map(str.lower, file.path.suffixes))
        if "illegible" in file.remarks and (file.is_named or is_data):
            faults = faults[:1]
        else:
            cause = next((remark.cause for remark in metrics or faults), "")
            (result.problems if file.is_named and cause else result.skipped).append(f"{name}: {cause or 'is empty'}")
            return
    if metrics:
        result.skipped.append(f"{name}: {metrics[0].cause}")
    faults.sort(key=lambda remark: (not remark.place, len(first := remark.place.split(", ")[0]), first))
    result.problems += [f"{name}{r.place and ', '}{r.place}: {r.cause}" for r in faults[:_MAX_PROBLEMS]]
    if len(faults) > _MAX_PROBLEMS:
        result.problems.append(f"{name}: has more problems than these {_MAX_PROBLEMS}")


class _Batches:
    """Decodes small pieces together, and stores one batch of rows in a thread while the next is decoded."""

    def __init__(self, store: Store, result: Imported, thread: ThreadPoolExecutor) -> None:
        self._store, self._result, self._thread = store, result, thread
        self._pieces: dict[Signal, list[tuple[Input, Piece]]] = {signal: [] for signal in SIGNALS}
        self._rows: dict[Signal, list[pa.Table]] = {signal: [] for signal in SIGNALS}
        self._piece_bytes, self._row_bytes = dict.fromkeys(SIGNALS, 0), dict.fromkeys(SIGNALS, 0)
        self.redact = redactor(store)
        self._writing: Future[None] | None = None

    def add(self, file: Input, piece: Piece) -> None:
        signal = piece.signal
        self._pieces[signal].append((file, piece))
        self._piece_bytes[signal] += len(piece.request) + 100
        if self._piece_bytes[signal] >= PIECE_BYTES:
            self._decode_waiting(signal)
            if self._row_bytes[signal] >= BATCH_BYTES:
                self._write_waiting(signal)

    def finish(self) -> None:
        for signal in SIGNALS:
            self._decode_waiting(signal)
            self._write_waiting(signal)
        self._wait()

    def _decode_waiting(self, signal: Signal) -> None:
        if pieces := self._pieces[signal]:
            self._pieces[signal], self._piece_bytes[signal] = [], 0
            self._decode(signal, pieces)

    def _decode(self, signal: Signal, pieces: list[tuple[Input, Piece]]) -> None:
        """Where something is refused, halves the pieces until the place is known."""
        (file, first), is_single = pieces[0], len(pieces) == 1
        try:
            decoded = decode(signal, b"".join(piece.request for _, piece in pieces))
        except SpanvetError as error:
            if is_single:
                file.note(Remark(first.place, "damaged", str(error)))
                return
        else:
            refused = decoded.refusals.counts.total()
            if is_single or not refused or all(file.is_full for file, _ in pieces):
                if refused:
                    file.note(Remark(first.place, "damaged", decoded.refusals.explain()))
                self._result.refused += refused
                if decoded.rows.num_rows:
                    self._rows[signal].append(decoded.rows)
                    self._row_bytes[signal] += decoded.rows.get_total_buffer_size()
                return
        self._decode(signal, pieces[: len(pieces) // 2])
        self._decode(signal, pieces[len(pieces) // 2 :])

    def _write_waiting(self, signal: Signal) -> None:
        if parts := self._rows[signal]:
            self._rows[signal], self._row_bytes[signal] = [], 0
            self._wait()
            self._writing = self._thread.submit(self._write, signal.table, parts)

    def _write(self, table: str, parts: list[pa.Table]) -> None:
        added = add_new(getattr(self._store, table), [self.redact(table, part) for part in parts])
        setattr(self._result, table, getattr(self._result, table) + added)
        self._result.duplicates += sum(part.num_rows for part in parts) - added

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()
