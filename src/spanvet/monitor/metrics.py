"""What is watched: a row of facts for each session, and the metrics that are read from them and from the scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import polars as pl

from spanvet.checks.base import Check
from spanvet.checks.engine import Selection
from spanvet.checks.pieces import chunks
from spanvet.checks.scope import attribute
from spanvet.monitor.dates import EARLIEST_NS
from spanvet.monitor.report import Unit
from spanvet.monitor.session_facts import SEVERAL, with_facts
from spanvet.stats.changes import Series
from spanvet.store import by_session
from spanvet.store.table import Table

col = pl.col
HOUR_NS = 3600 * 10**9
_MOST_TOOLS = 100
SEPARATOR = "\x1f"  # between the values of a field of which a session has several
FIELD = "field:"  # starts the name of a column that may hold a cause
RELEASE_FIELDS = ("service.version", "model", "prompt", "tool set", "agent")
# The column, the unit, the value that stands for zero, and which way is better.
_AMOUNTS: dict[str, tuple[str, Unit, float, int]] = {
    "cost per session": ("cost_usd", "usd", 1e-6, -1),
    "latency per turn": ("latency_ms", "ms", 1, -1),
    "input tokens per session": ("input_tokens", "tokens", 1, -1),
    "output tokens per session": ("output_tokens", "tokens", 1, -1),
    "turns per session": ("turns", "number", 1, 0),
    "reply length": ("reply_chars", "characters", 1, 0),
}


@dataclass(frozen=True)
class Source:
    """A metric. `read` gives `row` (in its service's sessions), `hour`, `value` and `weight`, in order of row."""

    name: str
    series: str
    unit: Unit
    scale: Literal["share", "log", "plain"]
    better: int  # 1 if more is better, -1 if less is, else 0
    first_hour: int | None  # None without any value
    read: Callable[[], pl.DataFrame]
    check: Check | None = None
    is_traffic: bool = False  # it describes the users and not the agent


def as_series(values: pl.DataFrame, scale: Literal["share", "log", "plain"]) -> Series:
    return Series(values["hour"].to_numpy(), values["value"].to_numpy(), values["weight"].to_numpy(), scale)


def read_sessions(items: Table, selection: Selection, attributes: Sequence[str]) -> pl.DataFrame:
    """In order of their end. It reads no text, and a few files at a time."""
    groups = list(chunks(items.files, with_text=False)) or [[]]
    parts = [_facts(by_session.scan(items, files), selection, attributes).collect() for files in groups]
    return pl.concat(parts).sort("end_ns", "session_key")


def _facts(items: pl.LazyFrame, selection: Selection, attributes: Sequence[str]) -> pl.LazyFrame:
    sets = {
        name: col(column).cast(pl.List(pl.String)).list.sort().list.join(SEPARATOR) for name, column in SEVERAL.items()
    }
    fields = {name: attribute(name) for name in attributes}
    fields |= {name: sets.get(name, col("service_version")) for name in RELEASE_FIELDS}
    knows_tools, has_failed = col("complete") & col("tools_known"), col("tool_errors") > 0
    amounts = col("turns", "input_tokens", "output_tokens", "cost_usd").cast(pl.Float32)
    return with_facts(items.filter(selection.in_window()), items).select(
        *("session_key", "fingerprint", "session_id", "start_ns", "end_ns", "weight"),
        col("service").cast(pl.Categorical),
        col("draw", "reply_chars", "latency_ms").cast(pl.Float32),
        pl.when("complete").then(amounts).name.keep(),
        *(value.replace("", None).cast(pl.Categorical).alias(FIELD + name) for name, value in fields.items()),
        tools=pl.when(knows_tools).then(sets["tool"]).cast(pl.Categorical),
        tool_failed=pl.when(knows_tools & (has_failed | (col("unsure_calls") == 0))).then(has_failed),
    )


def built_in(sessions: pl.DataFrame) -> list[Source]:
    """The metrics that need no check. `sessions` are one service's, with `row` and `hour`."""

    def source(name: str, value: pl.Expr, unit: Unit, better: int, first: pl.Expr | None = None) -> Source:
        def read() -> pl.DataFrame:
            return sessions.select("row", "hour", "weight", value=value.cast(pl.Float64)).drop_nulls("value")

        first_hour = sessions.select(col("hour").filter(value.is_not_null() if first is None else first).first()).item()
        return Source(name, name, unit, "share" if unit == "share" else "log", better, first_hour, read)

    found = [source("sessions with a tool error", col("tool_failed"), "share", -1)]
    for name, (column, unit, zero, better) in _AMOUNTS.items():
        found.append(source(name, col(column).cast(pl.Float64).clip(zero).log(), unit, better))
    # Tools are taken in the order in which three sessions had called them, so that later traffic displaces none.
    sets = sessions.group_by("tools").agg(col("row").head(3)).with_columns(tool=col("tools").cast(pl.String))
    uses = sets.with_columns(col("tool").str.split(SEPARATOR)).explode("tool").filter(col("tool") != "")
    tools = uses.explode("row").group_by("tool").agg(col("tools").unique(), col("row").sort().slice(2, 1).first())
    for tool, holders, _ in tools.drop_nulls("row").sort("row", "tool").head(_MOST_TOOLS).rows():
        calls = col("tools").is_in(holders)
        found.append(source(f"sessions that call {tool}", calls, "share", 0, calls))
    return found


def of_traffic(scores: Table, checks: Sequence[Check]) -> pl.LazyFrame:
    """These checks' scores, without those of cases and runs. Some may be stale."""
    is_current = [(col("check_name") == check.name) & (col("check_version") == check.version) for check in checks]
    return by_session.scan(scores, scores.files).filter(
        col("run_id").is_null(), col("case_id").is_null(), pl.any_horizontal(*is_current, False)
    )


def survey(scores: Table, checks: Sequence[Check]) -> pl.DataFrame:
    """For each service and check: since when it has verdicts, and scores that say more than they do."""
    passed, score = col("status") == "pass", col("score")
    return (
        of_traffic(scores, checks)
        .filter(col("status").is_in(["pass", "fail"]), col("start_ns") >= EARLIEST_NS)
        .with_columns(hour=col("start_ns") // HOUR_NS)
        .group_by("service", "check_name")
        .agg(
            first=col("hour").min(),
            graded=pl.when(score != passed.cast(pl.Float64)).then("hour").min(),
            low=score.min(),
            high=score.max(),
            passing=pl.when(passed).then(score).mean(),
            failing=pl.when(~passed).then(score).mean(),
        )
        .collect(engine="streaming")
    )


def verdicts(scores: Table, check: Check, sessions: pl.DataFrame) -> pl.DataFrame:
    """For those of a service's `sessions` with current scores: `row`, `hour`, `end_ns`, `weight`, `score`, counts."""
    counts = [(col("status") == status).sum().alias(status) for status in ("pass", "fail", "unknown", "error")]
    graded = pl.when(col("status").is_in(["pass", "fail"]) & col("score").is_finite()).then("score")
    own = of_traffic(scores, [check]).filter(col("service") == sessions["service"][0])
    summed = own.group_by("fingerprint").agg(*counts, col("weight").max(), score=graded.mean())
    known = sessions.lazy().select("fingerprint", "row", "hour", "end_ns")
    return known.join(summed, on="fingerprint", maintain_order="left").drop("fingerprint").collect(engine="streaming")


def of_checks(
    checks: Sequence[Check], surveyed: pl.DataFrame, read: Callable[[Check], pl.DataFrame]
) -> Iterator[Source]:
    """Each check's pass rate and, if it gives more than 0 and 1, its score. `surveyed` is one service's."""

    def values(check: Check, value: pl.Expr) -> pl.DataFrame:
        return read(check).select("row", "hour", "weight", value=value.fill_nan(None)).drop_nulls()

    facts = surveyed.rows_by_key("check_name", named=True, unique=True)
    for check in checks:
        known, series = facts.get(check.name, {}), f"{check.name}@{check.version}"
        rate = partial(values, check, col("pass") / (col("pass") + col("fail")))
        yield Source(f"{check.name} pass rate", series, "share", "share", 1, known.get("first"), rate, check)
        if known.get("graded") is not None:
            is_penalty = None not in (known["passing"], known["failing"]) and known["passing"] < known["failing"]
            yield Source(
                f"{check.name} score",
                f"{series} score",
                "number",
                "share" if known["low"] >= 0 and known["high"] <= 1 else "plain",
                -1 if is_penalty else 1,
                known["graded"],
                partial(values, check, col("score")),
                check,
            )
