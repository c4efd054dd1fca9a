"""The overview's numbers: each for a whole period, and for each stretch of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from spanvet.checks.sums import STATUSES, over_units, rate_of
from spanvet.monitor.dates import EARLIEST_NS, is_well_dated
from spanvet.monitor.metrics import HOUR_NS
from spanvet.monitor.report import Point
from spanvet.stats.levels import Level, level
from spanvet.stats.rates import Rate
from spanvet.times import from_ns
from spanvet.web.selection import Filter
from spanvet.web.snapshot import Known, Snapshot

col = pl.col
_MOST_STRETCHES = 45
_MOST_RELEASES = 12


@dataclass(frozen=True)
class CheckFigures:
    check: Known
    sessions: int  # that it has scored
    counts: dict[str, int]
    rate: Rate | None
    points: list[Point]


@dataclass(frozen=True)
class Figures:
    sessions: int
    stands_for: float  # with those that samplers upstream dropped
    scored: int
    failing: int
    priced: int
    cost_usd: float
    latency: Level | None
    checks: list[CheckFigures]
    volumes: list[Point]
    failures: list[Point]
    costs: list[Point]
    latencies: list[Point]
    releases: list[tuple[int, str]]  # when each version was first seen
    step_hours: int


def figures(data: Snapshot, wanted: Filter) -> Figures | None:
    """None if no session fits."""
    sessions = wanted.sessions(data).select("fingerprint", "start_ns", "end_ns", "cost_usd", "latency_ms", "weight")
    if sessions.is_empty():
        return None
    # A session with a wrong date counts in the totals. It has no place in a chart, and no latency to go by.
    sessions = sessions.with_columns(is_dated=is_well_dated(data.sessions["end_ns"]))
    sessions = sessions.with_columns(latency_ms=pl.when("is_dated").then("latency_ms"))
    starts = sessions["start_ns"].filter(sessions["is_dated"] | (not sessions["is_dated"].any()))
    first, last = starts[-1], starts[0]
    steps = itertools.chain([1, 3, 6, 24, 48, 96], (168 * 2**power for power in itertools.count()))
    hours = next(step for step in steps if (last - first) / (step * HOUR_NS) < _MOST_STRETCHES)
    step, (since, until) = hours * HOUR_NS, wanted.window
    sessions = sessions.with_columns(stretch=col("start_ns") // step)

    charted = range(first // step, last // step + 1)

    def point(stretch: int, found: Level) -> Point:
        start, end = stretch * step, (stretch + 1) * step
        return Point(from_ns(max(start, since or start)), from_ns(min(end, until or end)), found)

    verdicts = data.verdicts.join(sessions.select("fingerprint", "stretch").with_row_index("place"), on="fingerprint")

    def has_any(places: pl.Series) -> pl.Series:
        return pl.Series(np.bincount(places.to_numpy(), minlength=len(sessions)) > 0)

    sessions = sessions.with_columns(has_failed=has_any(verdicts["place"].filter(verdicts["fail"] > 0)))
    parts = {stretch: part for (stretch,), part in sessions.reverse().partition_by("stretch", as_dict=True).items()}
    parts = {stretch: part for stretch, part in parts.items() if stretch in charted}

    def totals(value: Callable[[pl.DataFrame], float]) -> list[Point]:
        sums = {stretch: value(part) for stretch, part in parts.items()}
        return [point(stretch, Level(total, total, total, len(parts[stretch]))) for stretch, total in sums.items()]

    return Figures(
        sessions=len(sessions),
        stands_for=float(sessions["weight"].sum()),
        scored=int(has_any(verdicts["place"]).sum()),
        failing=int(sessions["has_failed"].sum()),
        priced=sessions["cost_usd"].count(),
        cost_usd=float(sessions["cost_usd"].sum()),
        latency=_latency(sessions),
        checks=_checks(data, verdicts, charted, point),
        volumes=totals(len),
        failures=totals(lambda part: int(part["has_failed"].sum())),
        costs=totals(lambda part: float(part["cost_usd"].sum())),
        latencies=[point(stretch, found) for stretch, part in parts.items() if (found := _latency(part))],
        releases=_releases(data, wanted, first, last),
        step_hours=hours,
    )


def _latency(sessions: pl.DataFrame) -> Level | None:
    """As drift has it: the geometric mean over sessions."""
    timed = sessions.select(col("latency_ms").clip(1).log(), "weight").drop_nulls()
    return level(timed["latency_ms"].to_numpy(), timed["weight"].to_numpy(), "log")


def _checks(
    data: Snapshot, verdicts: pl.DataFrame, charted: range, point: Callable[[int, Level], Point]
) -> list[CheckFigures]:
    """The sums are over sessions, so those of the stretches add up to the period's."""
    count = len(data.checks)
    units = verdicts.with_columns(
        scored=pl.lit(1), check_name=col("stretch") * count + col("check"), sessions=(col("decided") > 0).cast(pl.Int32)
    )
    sums = over_units(units.drop("stretch", "check", "place").rename({"fingerprint": "unit"})).sort("check_name")
    found = []
    for place, check in enumerate(data.checks):
        own = sums.filter(col("check_name") % count == place)
        points = [
            point(row["check_name"] // count, Level(rate.value, rate.low, rate.high, row["sessions"]))
            for row in own.rows(named=True)
            if row["check_name"] // count in charted and (rate := rate_of(row))
        ]
        whole = own.sum().row(0, named=True)
        if check.is_configured or len(own):
            found.append(
                CheckFigures(
                    check, whole["scored"], {status: whole[status] for status in STATUSES}, rate_of(whole), points
                )
            )
    return found


def _releases(data: Snapshot, wanted: Filter, first: int, last: int) -> list[tuple[int, str]]:
    ever = wanted.but(since=None, until=None).sessions(data).filter(col("start_ns") >= EARLIEST_NS)
    seen = ever.group_by("service", "service_version").agg(col("start_ns").min())
    is_later = col("start_ns") > col("start_ns").min().over("service")
    new = seen.filter(is_later, col("service_version").is_not_null(), col("start_ns").is_between(first, last))
    return new.sort("start_ns").tail(_MOST_RELEASES).select("start_ns", "service_version").rows()
