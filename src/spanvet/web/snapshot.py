"""A row for each session and its scores, in memory. A table's files never change, so few are read twice."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import polars as pl

from spanvet.api import DEMO_SERVICE
from spanvet.checks.pieces import chunks
from spanvet.checks.sums import by_unit
from spanvet.config import Config
from spanvet.labels import modes, records
from spanvet.monitor.session_facts import SEVERAL, with_facts
from spanvet.runs.results import STATUSES as WORST_FIRST
from spanvet.store import Store
from spanvet.store.by_session import scan_paths
from spanvet.store.files import Address
from spanvet.store.removal import outlived
from spanvet.store.table import Table

col = pl.col
T = TypeVar("T")
Paths = tuple[Address, ...]
_OPENING_CHARACTERS = 140
_REMEMBERED = 48
_FRESH_SECONDS = 5


@dataclass(frozen=True)
class Known:
    """A check with scores, or in the config."""

    name: str
    version: str  # the config's, or else the one that scored last
    is_configured: bool
    description: str | None = None


@dataclass
class Snapshot:
    """`sessions` is the newest first, test runs' too; `file` is the one of `item_files` that has each.

    `verdicts` has the sums that `eval` makes, for each session (its `fingerprint`) and current check. `case_verdicts`
    has the worst `status` of each check of a case or a run. `labels` has the standing labels and thumbs.
    """

    config: Config
    item_files: list[Address]
    score_files: list[Address]
    sessions: pl.DataFrame
    traces: pl.DataFrame  # each one's `trace_id` and `session_key`
    verdicts: pl.DataFrame
    case_verdicts: pl.DataFrame
    labels: pl.DataFrame
    checks: list[Known]
    outlived: tuple[int, ...]  # the sessions that retention spared, which are in no rate
    spans: int  # that are stored
    behind_since: float | None  # if some of them are in no session yet: when the sessions were published
    checked_at: float  # when the store was last seen to be in this state
    _remembered: OrderedDict[Hashable, Any] = field(default_factory=OrderedDict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returns, worked out once for this state of the store."""
        with self._lock:
            if key in self._remembered:
                self._remembered.move_to_end(key)
                found: T = self._remembered[key]
                return found
        made = make()
        with self._lock:
            self._remembered[key] = made
            while len(self._remembered) > _REMEMBERED:
                self._remembered.popitem(last=False)
        return made

    @property
    def as_of(self) -> int | None:
        """The time that it shows, in nanoseconds, if the store may hold more by now."""
        since = self.behind_since or (self.checked_at if time.time() - self.checked_at > _FRESH_SECONDS else None)
        return None if since is None else int(since * 1e9)

    @cached_property
    def services(self) -> list[str]:
        """Those with traffic outside test runs, the demo among them."""
        return sorted(self.sessions.filter(col("run_id").is_null())["service"].unique())

    @cached_property
    def has_tests(self) -> bool:
        return self.sessions["run_id"].count() > 0

    @cached_property
    def queued_checks(self) -> set[str]:
        """Those that have a label from a queue, which may be a random sample."""
        return set(self.labels.drop_nulls("queue")["check_name"].unique())

    def is_current(self) -> pl.Expr:
        """On scores: whether one is the traffic's, by the current version of its check."""
        versions = [f"{check.name}@{check.version}" for check in self.checks]
        return col("case_id").is_null() & pl.format("{}@{}", "check_name", "check_version").is_in(versions)

    @property
    def left_out(self) -> str | None:
        """The demo counts only while there is no other traffic."""
        return DEMO_SERVICE if set(self.services) - {DEMO_SERVICE} else None


def _sessions_in(items: pl.LazyFrame) -> list[pl.DataFrame]:
    """The sessions, and their traces."""
    is_trace, shown = col("item") == "trace", items.filter(~col("hidden"))
    openings = (
        shown.filter(is_trace, col("input").is_not_null())
        # Joining copies the text. A slice would keep all of the files' text in memory.
        .select("session_key", opening=pl.concat_str(col("input").str.head(_OPENING_CHARACTERS), pl.lit(" ")))
        .unique("session_key", keep="first")
    )
    sessions = with_facts(shown.filter(col("item") == "session"), items).select(
        *("session_key", "fingerprint", "session_id", "start_ns", "end_ns", "turns", "complete", "cost_usd", "weight"),
        *("latency_ms", "tool_calls", "tool_errors", *SEVERAL.values()),
        col("service", "service_version", "run_id", "file").cast(pl.Categorical),
        has_tokens=col("input_tokens").is_not_null() | col("output_tokens").is_not_null(),
        has_reply=col("reply_chars").is_not_null(),
    )
    sessions = sessions.join(openings, on="session_key", how="left")
    return [sessions.collect(engine="streaming"), items.filter(is_trace).select("trace_id", "session_key").collect()]


def _scores_in(scores: pl.LazyFrame) -> list[pl.DataFrame]:
    """The sums of the traffic's scores, when each version of a check last scored, and the verdicts of cases."""
    scores = scores.filter(col("status").is_not_null())
    is_traffic = col("run_id").is_null() & col("case_id").is_null()
    own = scores.filter(is_traffic)
    series = pl.format("{}@{}", "check_name", "check_version").cast(pl.Categorical)
    sums = by_unit(own.with_columns(check_name=series, session_key="fingerprint"), by_case=False)
    worst = col("status").cast(pl.Enum(WORST_FIRST)).min()
    return pl.collect_all(
        [
            sums.rename({"check_name": "series", "unit": "fingerprint"}).with_columns(
                col(pl.Int64).exclude("fingerprint").cast(pl.Int32)
            ),
            own.group_by("check_name", "check_version").agg(col("scored_ns").max()),
            scores.filter(~is_traffic).group_by("session_key", "fingerprint", "run_id", "check_name").agg(worst),
        ]
    )


class Reader:
    """Makes snapshots, from what it kept of the files that are still there. It is for one thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sessions: dict[Paths, list[pl.DataFrame]] = {}
        self._scores: dict[Paths, list[pl.DataFrame]] = {}
        self._last: tuple[Hashable, object, Snapshot] | None = None

    def read(self, config: Config) -> Snapshot:
        now, store = time.time(), self._store
        items = store.items().refresh()
        if set(items.schema.names) - set(scan_paths(items.empty_file).collect_schema()):
            items = store.items("none").refresh()  # another release derived it, and it is about to be replaced
        scores, spans = store.scores.refresh(), store.spans.refresh()
        spared, merged = outlived(store), modes.merges(store)
        state = items.folder.name, items.version, scores.version, id(config), spared
        labelled = store.labels.refresh().version, merged
        if self._last is None or self._last[0] != state:
            self._last = state, None, self._snapshot(items, scores, config, spared)
        snapshot = self._last[2]
        if self._last[1] != labelled:
            labels = _labels(store, snapshot).with_columns(modes.renamed(merged))
            snapshot = replace(snapshot, labels=labels, _remembered=OrderedDict())
        self._last = state, labelled, snapshot
        is_behind = spans.last_batch() > items.progress("spans")
        snapshot.behind_since = items.committed_at() if is_behind else None
        snapshot.spans, snapshot.checked_at = sum(file.rows for file in spans.files), now
        return snapshot

    def _snapshot(self, items: Table, scores: Table, config: Config, spared: tuple[int, ...]) -> Snapshot:
        self._sessions = _updated(self._sessions, items, _sessions_in)
        self._scores = _updated(self._scores, scores, _scores_in)
        sessions, traces = (pl.concat(parts) for parts in zip(*self._sessions.values(), strict=True))
        sessions = sessions.sort("start_ns", "session_key", descending=True)
        sums, versions, of_cases = (pl.concat(parts) for parts in zip(*self._scores.values(), strict=True))
        checks = {check.name: Known(check.name, check.version, True, check.description) for check in config.checks}
        for name, version, _ in versions.sort("check_name", "scored_ns", descending=[False, True]).rows():
            checks.setdefault(name, Known(name, version, False))
        places = {f"{check.name}@{check.version}": place for place, check in enumerate(checks.values())}
        place = col("series").replace_strict(
            pl.Series(list(places), dtype=pl.Categorical), pl.Series(places.values(), dtype=pl.Int32), default=None
        )
        of_cases = of_cases.join(sessions.select("session_key", now="fingerprint"), on="session_key")
        is_standing = col("run_id").is_not_null() | (col("fingerprint") == col("now"))  # late spans don't void a run's
        return Snapshot(
            config=config,
            item_files=[path for paths in self._sessions for path in paths],
            score_files=[path for paths in self._scores for path in paths],
            sessions=sessions,
            traces=traces,
            verdicts=sums.with_columns(check=place).drop("series").drop_nulls("check"),
            case_verdicts=of_cases.filter(is_standing).select(col("now").alias("fingerprint"), "check_name", "status"),
            labels=pl.DataFrame(),
            checks=list(checks.values()),
            outlived=spared,
            spans=0,
            behind_since=None,
            checked_at=0,
        )


def _labels(store: Store, snapshot: Snapshot) -> pl.DataFrame:
    """With the `session_key` of the session that has each one's trace now. A thumb may name only a session."""
    given = records.latest(records.standing(store, pl.lit(True)))
    traces = snapshot.traces.filter(col("trace_id").is_in(given["trace_id"].implode())).unique("trace_id")
    named = snapshot.sessions.filter(col("session_id").is_in(given["session_id"].implode()))
    named = named.select("session_id", col("service").cast(pl.String), named="session_key")
    found = given.join(traces, on="trace_id", how="left", maintain_order="left")
    found = found.join(named, on=["service", "session_id"], how="left", maintain_order="left")
    return found.with_columns(session_key=pl.coalesce("session_key", "named")).drop("named")


def _updated(kept: dict[Paths, T], table: Table, read: Callable[[pl.LazyFrame], T]) -> dict[Paths, T]:
    """Reads several files at a time, which is cheaper. When one of them goes, the others are read again."""
    live = {file.path for file in table.files}
    kept = {paths: made for paths, made in kept.items() if live.issuperset(paths)}
    known = {path for paths in kept for path in paths}
    new = chunks([file for file in table.files if file.path not in known], with_text=False)
    groups = [tuple(file.path for file in files) for files in new] if live else [(table.empty_file,)]
    return kept | {paths: read(scan_paths(*paths, path_as="file")) for paths in groups}
