"""Each session's chance of being scored by a check. It is scored if its `draw` is lower.

A session's own draw never bears on its chance, so one over the chance is a weight that leaves rates unbiased.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from spanvet.checks.base import Check
from spanvet.checks.sample import Sample
from spanvet.store import by_session
from spanvet.store.table import Table

col = pl.col
DAY_NS = 86_400 * 10**9
# The part of a cap that follows the clock and not the day before, so that an hour that was quiet then has some.
_BY_THE_CLOCK = 0.25


def uncapped(sample: Sample | None, share: float) -> pl.Expr:
    """On sessions, with `is_suspicious` if the sample has a rate for those. `share` limits all chances."""
    if sample is None or sample.suspicious is None:
        return pl.lit(min(share, sample.rate if sample else 1.0), pl.Float64)
    return pl.when("is_suspicious").then(min(share, sample.suspicious)).otherwise(min(share, sample.rate))


def weight(chance: pl.Expr) -> pl.Expr:
    """Joins a chance with the subject's `upstream` weight. Samples that share the draw nest, and others multiply."""
    is_nested = col("sampled_by").eq_missing("session")
    return pl.when(is_nested).then(pl.max_horizontal("upstream", 1 / chance)).otherwise(col("upstream") / chance)


def current_scores(scores: Table, sessions: pl.DataFrame, checks: Iterable[Check]) -> pl.LazyFrame:
    """What these checks have said of these sessions as they now are, outside runs and cases."""
    stored = by_session.scan(scores, by_session.holding(scores.refresh(), "session_key", sessions["session_key"]))
    is_theirs = [(col("check_name") == check.name) & (col("check_version") == check.version) for check in checks]
    return stored.filter(
        col("run_id").is_null(),
        col("case_id").is_null(),
        col("fingerprint").is_in(sessions["fingerprint"].implode()),
        pl.any_horizontal(pl.lit(False), *is_theirs),
    )


def with_suspicion(sessions: pl.DataFrame, items: pl.LazyFrame, scores: Table, cheap: Sequence[Check]) -> pl.DataFrame:
    errors = items.filter("failed", ~col("hidden")).select("session_key")
    failures = current_scores(scores, sessions, cheap).filter(col("status") == "fail").select("session_key")
    keys = pl.concat([errors, failures]).unique().collect()["session_key"]
    return sessions.with_columns(is_suspicious=col("session_key").is_in(keys.implode()))


@dataclass(frozen=True)
class Day:
    """One day of traffic under a cap.

    `sessions` has all of them, with `start_ns`, `batch`, `draw`, their `chance` without the cap, `is_scored`, and
    `is_ready` for those that may be scored now.
    """

    cap: int
    sessions: pl.DataFrame
    starts_before: pl.Series  # of the sessions of the day before
    is_over: bool
    closed_at: int | None = None  # the last batch that had arrived when the whole cap was handed out

    def released(self) -> int:
        """The cap is handed out as the day's traffic goes on. The last place is kept for the day's end."""
        if self.is_over:
            return self.cap
        now = self.sessions.select(col("start_ns").max()).item() % DAY_NS
        passed = now / DAY_NS
        if len(self.starts_before):
            by_then = (self.starts_before % DAY_NS <= now).sum() / len(self.starts_before)
            passed = _BY_THE_CLOCK * passed + (1 - _BY_THE_CLOCK) * by_then
        return min(max(1, math.ceil(self.cap * passed)), self.cap - 1)

    def chances(self) -> pl.DataFrame:
        """The ready sessions, with each `chance` lowered by one factor, so that those newly drawn just fill the room.

        This is priority sampling: the factor is the lowest priority that does not fit. A day may be drawn from again
        and again as room is released, and the highest chance that a session was ever given is its true one.
        """
        is_late = pl.lit(False) if self.closed_at is None else col("batch") > self.closed_at
        sessions = self.sessions.with_columns(priority=col("draw") / col("chance"), is_late=is_late)
        ready = sessions.filter("is_ready")
        # What arrives after the cap is spent must still have a chance: the one that the whole day would give it.
        late_factor = _first_left_out(sessions["priority"], self.cap)
        is_taken = col("is_scored") | (col("is_late") & col("is_ready") & (col("priority") < late_factor))
        room = min(
            self.released() * len(ready) // len(sessions) - len(ready.filter(is_taken)),
            self.cap - len(sessions.filter(is_taken)),
        )
        factor = _first_left_out(ready.filter(~is_taken)["priority"], room)
        factors = pl.when("is_late").then(max(factor, late_factor)).otherwise(factor)
        # Rounding must not move a session across the line on which it was placed.
        chance = pl.when(col("priority") < factors).then(col("chance") * factors).otherwise(0.0)
        return ready.with_columns(chance=chance)


def _first_left_out(priorities: pl.Series, room: int) -> float:
    if room <= 0:  # no draw could have won, so no chance may rise
        return 0.0
    return min(1.0, priorities.sort()[room]) if room < len(priorities) else 1.0
