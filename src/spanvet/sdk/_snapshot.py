"""Hold a value as it is now, at the speed of C, so that the sending thread can mask and format it later."""

import pickle
import sys
from typing import Any

from spanvet.sdk._capture import MAX_VALUE_CHARS, StandIn, stand_in

Snapshot = str | bytes  # a string is its own; the bytes never leave this process

# Python 3.11 guards the C stack by the recursion limit alone, so a raised limit would let a deep value overflow it.
_SAFE_RECURSION_LIMIT = 5000 if sys.version_info < (3, 12) else sys.maxsize


class _Sink:
    """A pickler writes every 64 kB, so a huge value is given up early."""

    data = b""

    def write(self, frame: bytes) -> None:
        if self.data and len(self.data) + len(frame) > MAX_VALUE_CHARS:
            raise OverflowError
        self.data += frame


class _Pickler(pickle.Pickler):
    """No object is asked how to pickle itself, as that may do anything."""

    flattens = False

    def __init__(self) -> None:
        self.sink = _Sink()
        super().__init__(self.sink, 4)
        self.fast = True  # what is repeated is written again, so the size says how much work is left

    def reducer_override(self, value: Any) -> Any:
        if value is StandIn or value is str:
            return NotImplemented
        if not self.flattens or (plain := stand_in(value)) is NotImplemented:
            raise TypeError
        return str if isinstance(value, str) else StandIn, (plain,)


_idle: list[_Pickler] = []  # making one costs more than a small value does


def take(value: object, *, flatten: bool) -> Snapshot | None:
    """None unless the value is built-in data, of usual size and with no cycle. `flatten` admits stand-ins too."""
    if type(value) is str:
        return value if len(value) <= MAX_VALUE_CHARS else None
    if sys.getrecursionlimit() > _SAFE_RECURSION_LIMIT:
        return None
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = _Pickler()
    pickler.flattens = flatten
    try:
        pickler.dump(value)
    except Exception:
        return None
    data, pickler.sink.data = pickler.sink.data, b""
    _idle.append(pickler)
    return data


def restore(snapshot: Snapshot) -> Any:
    return snapshot if isinstance(snapshot, str) else pickle.loads(snapshot)
