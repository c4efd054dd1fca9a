"""Tells the sessions that a wrong clock has dated. One from 2200 would make all others look long past."""

from __future__ import annotations

import time

import numpy as np
import polars as pl

_DAY_NS = 86400 * 10**9
EARLIEST_NS = 946_684_800 * 10**9  # the year 2000; a time that is unset, or in a coarser unit, lies before it
_FAR_DAYS, _GAP_DAYS = 3650, 7


def is_well_dated(ends: pl.Series) -> pl.Expr:
    """For sessions with these ends.

    Traffic as a whole may be ahead of our clock. A minority that a week of silence parts from the rest may not.
    """
    now = time.time_ns()
    latest = now + _FAR_DAYS * _DAY_NS
    if len(ahead := ends.filter(ends.is_between(now, latest)).sort().to_numpy()):
        before = int(ends.is_between(EARLIEST_NS, now, closed="left").sum())
        gaps = np.flatnonzero(np.diff(ahead, prepend=now) > _GAP_DAYS * _DAY_NS)
        if len(gaps := gaps[before + gaps >= len(ahead) - gaps]):
            latest = int(ahead[gaps[0]]) - 1
    return (pl.col("start_ns") >= EARLIEST_NS) & pl.col("end_ns").is_between(EARLIEST_NS, latest)
