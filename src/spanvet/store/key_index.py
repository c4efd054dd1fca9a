"""Finds the files of a table that hold some keys, without opening the others.

It is only a cache of what the files hold. Its shards are sorted keys with the number of each one's file, mapped into
memory. Any process may add, merge or delete them; a file that no shard covers is read again.
"""

from __future__ import annotations

import contextlib
import json
import threading
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spanvet.store.files import LocalFolder

Keys = NDArray[np.int64]

_FILES_PER_SHARD = 16  # at the least
_MOST_KEYS = 2 << 20  # in a shard, which bounds the memory of a merge


@dataclass(frozen=True)
class _Shard:
    files: list[str]
    keys: Keys
    owners: NDArray[np.int32]

    def holding(self, wanted: Keys) -> list[str]:
        first, end = (np.searchsorted(self.keys, wanted, side) for side in ("left", "right"))
        owners = set(self.owners[first[first < end]].tolist())
        for index in np.flatnonzero(end - first > 1):  # a key that several files hold
            owners.update(self.owners[first[index] : end[index]].tolist())
        return [self.files[owner] for owner in owners]


def _of_file(name: str, keys: Keys) -> _Shard:
    """`keys` has each one once."""
    return _Shard([name], np.sort(keys), np.zeros(len(keys), np.int32))


def _merged(shards: Collection[_Shard], live: Collection[str]) -> _Shard:
    places: dict[str, int] = {}
    keys, owners = [], []
    for shard in shards:
        new = [places.setdefault(f, len(places)) if f in live and f not in places else -1 for f in shard.files]
        renumbered = np.array(new, np.int32)[shard.owners]
        keys.append(shard.keys[renumbered >= 0])
        owners.append(renumbered[renumbered >= 0])
    order = np.argsort(all_keys := np.concatenate(keys), kind="stable")
    return _Shard(list(places), all_keys[order], np.concatenate(owners)[order])


class KeyIndex:
    """Of one column. `read` gives a file's keys. It is thread-safe."""

    def __init__(self, folder: LocalFolder, read: Callable[[str], Keys]) -> None:
        self._folder, self._read, self._lock = folder, read, threading.Lock()
        self._saved: dict[str, _Shard] = {}  # by the shard's own name
        self._loose: dict[str, _Shard] = {}  # by the name of its one file

    def add(self, name: str, keys: Keys) -> None:
        """Spares reading a file that this process has written."""
        with self._lock:
            self._loose[name] = _of_file(name, keys)

    def holding(self, live: Collection[str], wanted: Keys) -> set[str]:
        """Those of the files `live` that have one of the keys."""
        with self._lock:
            self._loose = {name: shard for name, shard in self._loose.items() if name in live}
            if self._uncovered(live):
                self._load()
            self._save_when_due(live)
            while missing := self._uncovered(live):  # saving also forgets the shards that others have deleted
                for name in missing:
                    self._save_when_due(live)
                    self._loose[name] = _of_file(name, self._read(name))
            shards = [*self._saved.values(), *self._loose.values()]
        wanted = np.sort(wanted)
        return {name for shard in shards for name in shard.holding(wanted) if name in live}

    def _uncovered(self, live: Collection[str]) -> list[str]:
        return sorted(set(live).difference(self._loose, *(shard.files for shard in self._saved.values())))

    def _load(self) -> None:
        known, self._saved = self._saved, {}
        for name in (name for name in self._folder.children() if name.endswith(".arrow")):
            with contextlib.suppress(OSError, pa.ArrowInvalid):
                self._saved[name] = known.get(name) or self._mapped(name)

    def _mapped(self, name: str) -> _Shard:
        rows = pa.ipc.open_file(pa.memory_map(str(self._folder.locate(name)))).get_batch(0)
        return _Shard(json.loads(rows.schema.metadata[b"files"]), *(column.to_numpy() for column in rows.columns))

    def _save_when_due(self, live: Collection[str]) -> None:
        """Merges the loose files with each shard that is not much larger, so a key is rewritten only a few times."""
        if len(self._loose) < _FILES_PER_SHARD:
            return
        self._load()
        size, replaced = sum(len(shard.keys) for shard in self._loose.values()), []
        sizes = {
            name: len(shard.keys) * sum(file in live for file in shard.files) // max(len(shard.files), 1)
            for name, shard in self._saved.items()
        }
        for name in sorted(sizes, key=sizes.__getitem__):
            if not sizes[name] or sizes[name] <= min(2 * size, _MOST_KEYS - size):
                replaced.append(name)
                size += sizes[name]
        merged = _merged([*self._loose.values(), *(self._saved[name] for name in replaced)], live)
        rows = pa.record_batch(
            {"key": merged.keys, "owner": merged.owners}, metadata={"files": json.dumps(merged.files)}
        )
        with pa.ipc.new_file(sink := pa.BufferOutputStream(), rows.schema) as writer:
            writer.write_batch(rows)
        with contextlib.suppress(OSError):  # a full disk, or a store that is read-only here
            self._folder.write(name := f"{uuid.uuid4().hex}.arrow", sink.getvalue())
            self._saved[name], self._loose = self._mapped(name), {}
            for old in replaced:
                del self._saved[old]
                self._folder.delete(old)
