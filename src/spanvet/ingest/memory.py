"""Keeps the receiver's process from holding on to the memory of the largest request that it ever had."""

from __future__ import annotations

import ctypes
import os
import platform
import threading
import traceback

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def economise() -> None:
    """Has Arrow and all threads share one heap, which big blocks bypass. Call it before either has started."""
    threading.stack_size(2 << 20)  # a limit on the data segment counts stacks whole
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # and NumPy would reserve 40 MB for each core
    if _GLIBC:
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        for option, value in [(_ARENA_MAX, 1), (_MMAP_THRESHOLD, 8 << 20), (_TRIM_THRESHOLD, 64 << 20)]:
            _GLIBC.mallopt(option, value)


def let_go(error: BaseException | None) -> None:
    """Frees the variables of the calls that an error has ended. Its traceback may live until the next collection."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def give_back() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
