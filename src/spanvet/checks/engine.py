"""Runs checks over stored sessions, a chunk at a time, and stores the scores that are missing or out of date."""

from __future__ import annotations

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import polars as pl

from spanvet.checks import chances
from spanvet.checks.ahead import Helpers, ahead
from spanvet.checks.base import Check
from spanvet.checks.chances import DAY_NS
from spanvet.checks.evaluation import Evaluation
from spanvet.checks.judges import judges_in, require_models
from spanvet.checks.judges.judging import Judging, current
from spanvet.checks.judges.panel import Panel, todays_panel
from spanvet.checks.judges.rubric import least_cap
from spanvet.checks.pieces import Pace, Piece, chunks
from spanvet.checks.scoring import Scored, Scorer
from spanvet.errors import SpanvetError
from spanvet.ingest.redaction import kept_by
from spanvet.spending import CapReachedError
from spanvet.store import Store, by_session
from spanvet.store.table import GRACE_HOURS, DataFile, Table
from spanvet.times import parse_time, to_ns
from spanvet.wording import dollars

col = pl.col
_SESSION_COLUMNS = ["session_key", "fingerprint", "start_ns", "batch", "draw"]
CASES = pl.Schema({"session_key": pl.Int64, "case_id": pl.String, "check": pl.UInt32})


@dataclass(frozen=True)
class Selection:
    """Which sessions to score: those that started in a window, and of them a share."""

    since_ns: int | None = None
    until_ns: int | None = None
    share: float = 1.0
    service: str | None = None
    other_than: str | None = None  # a service to leave out
    after_batch: int = 0  # only those that a later batch of spans added to
    with_tests: bool = False  # the sessions of test runs too
    outlived: tuple[int, ...] = ()  # the keys of sessions to leave out

    @classmethod
    def between(cls, since: str | datetime | None, until: str | datetime | None, **others: Any) -> Selection:
        """From times as users give them."""
        since_ns, until_ns = (None if given is None else to_ns(parse_time(given)) for given in (since, until))
        return cls(since_ns, until_ns, **others)

    def overlaps(self, file: DataFile) -> bool:
        """Whether a file of items may have sessions in the window."""
        return self._spans(file.high["start_ns"], file.low["start_ns"])

    def covers(self, file: DataFile) -> bool:
        """Whether all its sessions are in the window."""
        return self._spans(file.low["start_ns"], file.high["start_ns"])

    def _spans(self, first_ns: int, last_ns: int) -> bool:
        return (self.since_ns is None or first_ns >= self.since_ns) and (
            self.until_ns is None or last_ns < self.until_ns
        )

    def in_window(self) -> pl.Expr:
        """On session items."""
        after = True if self.since_ns is None else col("start_ns") >= self.since_ns
        before = True if self.until_ns is None else col("start_ns") < self.until_ns
        chosen = col("service") == self.service if self.service else col("service").ne_missing(self.other_than)
        chosen &= col("run_id").is_null() | self.with_tests
        if self.outlived:
            chosen &= ~col("session_key").is_in(self.outlived)
        return (col("item") == "session") & after & before & chosen & (col("batch") > self.after_batch)


@dataclass
class Job:
    """`checks` on every selected session or, with `cases`, each on the sessions for which that frame lists its index.

    With `idle_batch`, a session waits until it has ended, or has no span from a later batch.
    """

    checks: Sequence[Check]
    selection: Selection = field(default_factory=Selection)
    cases: pl.DataFrame | None = None
    idle_batch: int | None = None
    retries_errors: bool = True
    run_id: str | None = None  # the test run whose cases these are
    helpers: Helpers | None = None
    is_stopped: Callable[[], bool] = lambda: False
    had_errors: bool = False
    scored: list[pl.Series] = field(default_factory=list)  # the sessions' keys
    judging: Judging = field(default_factory=current)
    unscored: Counter[str] = field(default_factory=Counter)  # by check: the sessions past the judges' spending cap

    @property
    def sessions_scored(self) -> int:
        return pl.concat(self.scored).n_unique() if self.scored else 0


def groups(checks: Sequence[Check]) -> list[list[Check]]:
    """The checks that are run together. Those that can make a session suspicious come before those that ask."""
    alone = sorted((check for check in checks if check.runs_alone()), key=lambda check: not check.is_cheap())
    together = [check for check in checks if not check.runs_alone()]
    return [group for group in (together, *([check] for check in alone)) if group]


def run(store: Store, items: Table, job: Job, advance: Callable[[int, int], None] | None = None) -> None:
    """Scores what `job` asks for and the store lacks. Any number of runs may share a store, and its work."""
    terms, models = job.judging, require_models(job.checks)
    cap = least_cap(models) if terms.max_cost_usd is None else terms.max_cost_usd
    if terms.on_estimate:
        dry = Panel(store, None, is_dry=True)
        if models:
            _rehearse(store, items, job, dry)
        terms.on_estimate(dry.estimate(), cap if models else None)
    if models:
        terms.panel = Panel(store, cap, terms.panel) if job.idle_batch is None else todays_panel(store, cap)
    try:
        _run(store, items, job, advance)
    except CapReachedError:
        reached = f"The judges' spending cap of {dollars(cap or 0)}"
        if job.cases is None:
            raise SpanvetError(f"{reached} a day is reached. The other sessions wait for the next day.") from None
        raise SpanvetError(
            f"{reached} was reached before every case was judged, so there is no result. What was paid for is kept: "
            f"repeat the command{' with --resume' * bool(job.run_id)} to go on, or raise --max-judge-cost."
        ) from None
    finally:
        if terms.panel:
            terms.panel.close()


def _rehearse(store: Store, items: Table, job: Job, dry: Panel) -> None:
    """Goes through the judges' work, and stores none of it. A sample may lean on the cheap checks, so they are run."""
    if job.cases is None and any(check.sample and check.sample.suspicious for check in job.checks):
        cheap = [check for check in job.checks if check.is_cheap() and not judges_in([check])]
        _run(store, items, replace(job, checks=cheap), None)
    _run(store, items, replace(job, judging=Judging(panel=dry), scored=[]), None)


def _run(store: Store, items: Table, job: Job, advance: Callable[[int, int], None] | None) -> None:
    ordered = groups(job.checks) if job.cases is None else [list(job.checks)]
    retry_before_ns = time.time_ns() if job.retries_errors else 0
    while not job.is_stopped():
        job.unscored.clear()
        listing = _Listing(time.time_ns(), items.refresh(), items.files, items.version)
        steps = (
            index + done
            for index, group in enumerate(ordered)
            for done in _Pass(store, listing, job, group, retry_before_ns).steps()
        )
        for done in steps:
            if advance:
                advance(round(done * 1000), len(ordered) * 1000)
            # Replaced files are deleted in time, so a long run lists them again.
            if job.is_stopped() or time.time_ns() - listing.listed_ns > GRACE_HOURS * 1800 * 10**9:
                break
        else:
            return


def has_other_services(items: Table, service: str) -> bool:
    """It stops at the first chunk that has one."""
    is_other = (col("item") == "session") & col("run_id").is_null() & (col("service") != service)
    found = (by_session.scan(items, chunk).filter(is_other) for chunk in chunks(items.files, with_text=False))
    return any(not others.select("service").head(1).collect().is_empty() for others in found)


@dataclass(frozen=True)
class _Listing:
    listed_ns: int
    table: Table
    files: Sequence[DataFile]
    version: int

    def scan(self, files: Sequence[DataFile]) -> pl.LazyFrame:
        return by_session.scan(self.table, files)

    def of_day(self, day: int) -> pl.LazyFrame:
        """All items of the sessions that began on a day, and some others."""
        return self.scan([f for f in self.files if f.low["start_ns"] // DAY_NS <= day <= f.high["start_ns"] // DAY_NS])


class _Pass:
    """One group of checks over the sessions that have changed, or become ready, since its last pass.

    The state `scoring` says for each check how far it got. That only saves looking: the scores themselves decide.
    """

    def __init__(self, store: Store, listing: _Listing, job: Job, checks: list[Check], retry_before_ns: int) -> None:
        self._store, self._listing, self._job, self._checks = store, listing, job, checks
        self._retry_before_ns = retry_before_ns
        self._sample = checks[0].sample if job.cases is None else None
        self._is_alone = job.cases is None and checks[0].runs_alone()
        self._cheap = [check for check in job.checks if check.is_cheap()]
        self._mode = f"{'once' if job.idle_batch is None else 'idle'}{'-retry' * job.retries_errors}"
        suspects = [check.version for check in self._cheap] if self._sample and self._sample.suspicious else []
        picked = repr(replace(job.selection, since_ns=None))
        self._key = [listing.table.folder.name, picked, repr(self._sample), *suspects]  # as JSON gives it back
        self._is_idle = pl.lit(True) if job.idle_batch is None else (col("batch") <= job.idle_batch) | col("ended")
        self._is_ready = job.selection.in_window() & self._is_idle
        self._days: dict[str, int | None] = {}  # under a cap: the batch at which each was closed
        self._had_errors = False
        self._panel = job.judging.panel if judges_in(checks) else None
        self._is_dry = job.judging.panel is not None and job.judging.panel.is_dry

    def steps(self) -> Iterator[float]:
        """Does the work, and yields the share that is done after each commit."""
        job, files = self._job, self._listing.files
        if self._is_dry and not self._panel:
            return
        if job.cases is not None:
            yield from self._score(self._holding(job.cases), lambda items: self._sessions(items, self._is_ready))
            return
        with self._states() as states:
            marks = [self._reached(state.get(self._mode)) for state in states]
            self._days = dict(states[0].get("days", {})) if states[0].get("sample") == repr(self._sample) else {}
        revision, batch = map(min, zip(*marks, strict=True))
        # Without waiting, no session is left for later; and a wait is over only for the batches that are now idle.
        waited = (batch, batch if job.idle_batch is None else job.idle_batch)
        is_new = (col("revision") > revision) | col("batch").is_between(*waited, closed="right")
        files = [
            file
            for file in files
            if (file.high["revision"] or 0) > revision
            or max(file.low["batch"] - 1, waited[0]) < min(file.high["batch"], waited[1])
        ]
        if not files:
            return
        if self._sample and self._sample.daily_cap:
            drawn = self._capped(self._sample.daily_cap, self._listing.scan(files).filter(self._is_ready, is_new))

            def among(items: pl.LazyFrame) -> pl.DataFrame:
                return drawn.join(items.select("session_key").collect(), on="session_key", how="semi")

            yield from self._score(self._holding(drawn), among)
        else:
            files = list(filter(job.selection.overlaps, files))
            yield from self._score(files, lambda items: self._sessions(items, self._is_ready & is_new))
        with self._states() as states:
            for state in states:
                state.update(days=self._days, sample=repr(self._sample))
                if not (self._had_errors and job.retries_errors) and not job.unscored[self._checks[0].name]:
                    state[self._mode] = [self._key, self._listing.version, waited[1], job.selection.since_ns]

    def _reached(self, mark: list[Any] | None) -> tuple[int, int]:
        """The revision and the batch of an earlier pass. It may have begun earlier, as the last `--since 7d` did."""
        key, revision, batch, was_since_ns = mark or (None, 0, 0, None)
        since_ns = self._job.selection.since_ns
        is_covered = was_since_ns is None or (since_ns is not None and was_since_ns <= since_ns)
        return (revision, batch) if key == self._key and is_covered else (0, 0)

    @contextmanager
    def _states(self) -> Iterator[list[dict[str, Any]]]:
        """Each check's state, to change in place. Another version's is void, as its scores are being replaced."""
        with self._store.lock("scoring"):
            before, after = self._store.read_state("scoring"), self._store.read_state("scoring")
            for check in self._checks:
                if after.get(check.name, {}).get("version") != check.version:
                    after[check.name] = {"version": check.version}
            yield [after[check.name] for check in self._checks]
            if after != before and not self._is_dry:
                self._store.write_state("scoring", after)

    def _holding(self, sessions: pl.DataFrame) -> list[DataFile]:
        return by_session.holding(self._listing.table, "session_key", sessions["session_key"])

    def _sessions(self, items: pl.LazyFrame, where: pl.Expr, **more: pl.Expr) -> pl.DataFrame:
        """With their chances before any cap. A case is never sampled."""
        sessions = items.filter(where).select(*_SESSION_COLUMNS, **more).collect()
        if self._sample and self._sample.suspicious:
            sessions = chances.with_suspicion(sessions, items, self._store.scores, self._cheap)
        share = self._job.selection.share if self._job.cases is None else 1.0
        return sessions.with_columns(chance=chances.uncapped(self._sample, share))

    def _capped(self, cap: int, new: pl.LazyFrame) -> pl.DataFrame:
        """The sessions that are or were drawn, on the days that have new ones and on those that are still open."""
        listing = self._listing
        is_counted = Selection(other_than=self._job.selection.other_than).in_window()
        touched = new.select((col("start_ns") // DAY_NS).unique()).collect().to_series().to_list()
        recent = [max(listing.files, key=lambda file: file.high["start_ns"])]
        last_day = listing.scan(recent).select(col("start_ns").filter(col("item") == "session").max()).collect().item()
        drawn = [
            self._sessions(listing.scan([]), is_counted).select(
                "session_key", "fingerprint", "start_ns", "draw", "chance"
            )
        ]
        for day in sorted({*touched, *(int(day) for day, closed in self._days.items() if closed is None)}):
            on_day = is_counted & (col("start_ns") // DAY_NS == day)
            sessions = self._sessions(listing.of_day(day), on_day, is_ready=self._is_ready, is_idle=self._is_idle)
            if sessions.is_empty():
                continue
            scored = chances.current_scores(self._store.scores, sessions, self._checks).select("session_key").collect()
            sessions = sessions.with_columns(is_scored=col("session_key").is_in(scored.to_series().implode()))
            before = listing.of_day(day - 1).filter(is_counted, col("start_ns") // DAY_NS == day - 1).select("start_ns")
            # One sender's wrong clock must not end today.
            is_over = day < (last_day or 0) // DAY_NS and day != time.time_ns() // DAY_NS
            closed_at = self._days.setdefault(str(day), None)
            ready = chances.Day(cap, sessions, before.collect().to_series(), is_over, closed_at).chances()
            drawn.append(ready.filter((col("chance") > 0) | col("is_scored")).select(drawn[0].columns))
            if closed_at is None and is_over and sessions["is_idle"].all():
                self._days[str(day)] = sessions.select(col("batch").max()).item()
        return pl.concat(drawn)

    def _score(self, files: Sequence[DataFile], sessions_in: Callable[[pl.LazyFrame], pl.DataFrame]) -> Iterator[float]:
        job, done = self._job, 0.0
        name = self._checks[0].name if self._is_alone else str(job.cases is None)
        lock = self._store.lock(f"scoring-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:12]}")
        # A slice must keep a slow judge's connections busy.
        pace = Pace(max((4 * model.concurrency for model in require_models(self._checks)), default=1))
        cut = list(chunks(files, with_text=any(check.needs_text() for check in self._checks)))
        pieces = self._pieces(cut, sessions_in)
        if job.helpers and len(cut) >= job.helpers.least_chunks:
            pieces = ahead(pieces, job.helpers, job.checks)
        for piece in pieces:
            left = piece.sessions
            while not left.is_empty():
                with lock:
                    began, most = time.monotonic(), pace.most if self._is_alone and piece.ready is None else None
                    scored = self._within_cap(piece, left, most)
                    pace.note(len(scored.sessions), time.monotonic() - began)
                job.scored.append(scored.sessions)
                if scored.had_errors:
                    job.had_errors = self._had_errors = True
                left = left.slice(scored.considered)
                if job.idle_batch is not None:
                    time.sleep(4 * lock.poll_interval)  # a command that waits for the lock gets it
                yield done + piece.share * (1 - len(left) / len(piece.sessions))
            done += piece.share

    def _pieces(
        self, cut: Sequence[Sequence[DataFile]], sessions_in: Callable[[pl.LazyFrame], pl.DataFrame]
    ) -> Iterator[Piece]:
        job, listing, total = self._job, self._listing, sum(file.rows for chunk in cut for file in chunk)
        of_store = self._store.cache, kept_by(self._store)
        for chunk in cut:
            items = listing.scan(chunk)
            evaluation = Evaluation(items, self._checks, job.cases is not None, job.run_id, self._panel, *of_store)
            scorer = Scorer(self._store, evaluation, job.cases, listing.listed_ns, self._retry_before_ns)
            # In order of time, never of draw: wherever a run stops, what it has scored is a fair sample of a period.
            sessions = sessions_in(items).sort("start_ns", "session_key")
            yield Piece(scorer, listing.table, chunk, sessions, sum(file.rows for file in chunk) / total)

    def _within_cap(self, piece: Piece, sessions: pl.DataFrame, most: int | None) -> Scored:
        """Past the judges' spending cap it scores the first sessions, whose answers are cached, and counts the rest."""
        job, name = self._job, self._checks[0].name
        while not job.unscored[name]:
            try:
                return piece.scorer.score(sessions, most, piece.ready)
            except CapReachedError:
                if most is None or (most == 1 and job.idle_batch is not None):
                    raise
                if not (most := most // 2):
                    break
        job.unscored[name] += piece.scorer.due(sessions)["place"].n_unique()
        return Scored(len(sessions), sessions["session_key"].clear(), had_errors=False)
