"""Disk space for the parts of a file that are too large to hold in memory.

A request may name its resource, scope or schema after its spans, so those spans have to wait somewhere.
"""

from __future__ import annotations

import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

_IN_MEMORY_BYTES = 32 << 20


@dataclass(frozen=True)
class Scratch:
    folder: Path | None  # None keeps all in memory, for text that must not reach a disk unredacted
    report: Callable[[int, int], None]  # is told of bytes done, and of bytes added to the work

    def file(self) -> IO[bytes]:
        """A file with no name, which is gone once it is closed or the process ends."""
        return tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(self.folder)) if self.folder else io.BytesIO()
