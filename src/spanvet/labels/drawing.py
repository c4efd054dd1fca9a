"""Chooses the items of a new queue, and stores them."""

from __future__ import annotations

import time
import uuid
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import polars as pl

from spanvet.checks.engine import Selection
from spanvet.checks.pieces import chunks
from spanvet.errors import SpanvetError
from spanvet.labels import records, subjects, verdicts
from spanvet.labels.records import FEEDBACK, OVERALL
from spanvet.labels.verdicts import IS_RULED
from spanvet.store import Store, by_session
from spanvet.store.table import Table

col = pl.col
KINDS = ("random", "failures", "disagreements")
MAX_SIZE = 100_000


@dataclass(frozen=True)
class Plan:
    """A queue's settings. A random one stands for `population` subjects, in the sessions that `holds` picks."""

    name: str
    check: str
    kind: str
    level: str
    size: int = 0
    labellers: int = 1  # how many are asked about each item
    services: list[str] = field(default_factory=list)
    since_ns: int = 0
    until_ns: int = 0
    population: float = 0
    population_variance: float = 0  # where it is estimated from a sample of scores or of spans
    is_in_order: bool = True  # whether the first items are a random sample too, which those of a file need not be
    queue_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created_ns: int = field(default_factory=time.time_ns)

    def holds(self) -> pl.Expr:
        """On rows with a session's `service` and `start_ns`."""
        return col("service").is_in(self.services) & col("start_ns").is_between(self.since_ns, self.until_ns)


def plans(store: Store) -> dict[str, Plan]:
    """Oldest first."""
    return {name: Plan(**settings) for name, settings in store.read_state("queues").items()}


def random_plans(store: Store, check: str) -> list[Plan]:
    return [plan for plan in plans(store).values() if (plan.check, plan.kind) == (check, "random")]


def save(store: Store, plan: Plan, chosen: pl.DataFrame) -> Plan:
    """`chosen` has the subjects in order, with their `weight`. An empty name becomes the next that is free."""
    records.require_writable(store)
    with store.lock("queues"):
        known = store.read_state("queues")
        if plan.name in known:
            raise SpanvetError(f"There is a queue named {plan.name!r} already.")
        names = (f"{plan.check}-{plan.kind}-{number}" for number in range(1, len(known) + 2))
        name = plan.name or next(name for name in names if name not in known)
        plan = replace(plan, name=name, size=len(chosen))
        numbered = chosen.with_columns(queue_id=pl.lit(plan.queue_id), position=pl.int_range(1, pl.len() + 1))
        records.append(store.queued, numbered)
        store.write_state("queues", known | {name: asdict(plan)})
    return plan


def candidates(items: Table, level: str, selection: Selection) -> pl.DataFrame:
    """The subjects in the selected sessions. A file has whole sessions, so a few are read at a time."""
    found = []
    for files in list(chunks(list(filter(selection.overlaps, items.files)), with_text=False)) or [[]]:
        part = by_session.scan(items, files)
        chosen = part.filter(selection.in_window()).select("session_key")
        found.append(subjects.at_level(part, level).join(chosen, on="session_key", how="semi").collect())
    return pl.concat(found)


def draw(store: Store, items: Table, plan: Plan, version: str | None, among: pl.DataFrame, seed: int | None) -> Plan:
    """Takes up to `plan.size` of the subjects `among`, in random order. `version` is the check's, if it is known."""
    is_overall = plan.check == OVERALL
    scored = among.clear() if is_overall and plan.kind == "random" else among
    scores = verdicts.scores_on(store, scored, None if is_overall else [plan.check], with_reasons=False)
    scores = scores.filter(version is None or col("check_version") == version).unique(["check_name", "subject"])
    if plan.kind == "random":
        # A pass rate is about the subjects that passed or failed, so the labels are spent on those.
        decided = scores.filter(IS_RULED)
        pool = (among if decided.is_empty() else decided).drop_nulls("weight")
    else:
        pool = among.filter(col("subject").is_in(_notable(store, among, scores, plan).implode()))
    if pool.is_empty():
        lack = {"random": "No stored session matches", "failures": "No failure is left to label"}
        raise SpanvetError(f"{lack.get(plan.kind, 'There is no disagreement to read')}, so the queue would be empty.")
    order = np.random.default_rng(seed).permutation(len(pool))[: plan.size]
    chosen = pool[pool["subject"].arg_sort().gather(order)]
    plan = save(store, framed(plan, pool), chosen)
    verdicts.keep_scores(store, items, chosen.with_columns(check_name=pl.lit(plan.check)))
    return plan


def framed(plan: Plan, pool: pl.DataFrame) -> Plan:
    """Notes what a queue was drawn from."""
    start, weight = col("start_ns"), col("weight")
    frame = pool.select(
        services=col("service").unique().sort().implode(),
        since_ns=start.min(),
        until_ns=start.max(),
        population=weight.sum(),
        population_variance=(weight * (weight - 1)).sum(),
    )
    return replace(plan, **frame.row(0, named=True))


def _notable(store: Store, among: pl.DataFrame, scores: pl.DataFrame, plan: Plan) -> pl.Series:
    people = records.settled(records.standing(store).filter(check_name=plan.check))
    thumbs = _thumbs(store, among)
    if plan.kind == "failures":
        failed = pl.concat([scores.filter(status="fail")["subject"], thumbs.filter(verdict="fail")["subject"]])
        return failed.filter(~failed.is_in(people["subject"].implode()))
    judged = scores.filter(IS_RULED).group_by("subject").agg(col("status").min())  # without a check: fail if any did
    others = pl.concat(
        [
            people.select("subject", verdict="human").filter(records.IS_DECIDED),
            thumbs.join(people, on="subject", how="anti"),
        ]
    )
    differing = judged.join(others, on="subject").filter(col("status") != col("verdict"))
    return pl.concat([differing["subject"], people.filter(human="tie")["subject"]])


def _thumbs(store: Store, among: pl.DataFrame) -> pl.DataFrame:
    """A thumb on a session goes for all that is in it, and one on a turn for its session too."""
    thumbs = records.latest(records.standing(store, col("source") == FEEDBACK)).filter(records.IS_DECIDED)
    thumbs = thumbs.select("verdict", "session_id", "trace_id", named="service")
    items = store.items().refresh()
    traces = by_session.scan(items, items.files if thumbs["trace_id"].count() else []).filter(col("item") == "trace")
    turns = traces.select("trace_id", "session_key", of_turn="turn").join(thumbs.lazy(), on="trace_id").collect()
    on_turns = among.join(turns, on="session_key").filter(col("turn").is_null() | (col("turn") == col("of_turn")))
    on_sessions = among.join(thumbs.filter(col("trace_id").is_null()), on="session_id")
    on_sessions = on_sessions.filter(col("named").is_null() | (col("named") == col("service")))
    return pl.concat(found.select("subject", "verdict") for found in (on_turns, on_sessions))
