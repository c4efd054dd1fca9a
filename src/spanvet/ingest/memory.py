"""Keeps the receiver's process from holding on to the memory of the largest request that it ever had."""

from __future__ import annotations

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def economise() -> None:
    """Has Arrow and all threads share one heap, which big blocks bypass. Call it before either has started."""
    if _GLIBC:
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        for option, value in [(_ARENA_MAX, 1), (_MMAP_THRESHOLD, 8 << 20), (_TRIM_THRESHOLD, 64 << 20)]:
            _GLIBC.mallopt(option, value)


def give_back() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
