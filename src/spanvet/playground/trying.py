"""Runs checks on a few sessions, and holds the verdicts against the stored ones and against people's labels."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import polars as pl

from spanvet.api import without_demo
from spanvet.checks import Check, engine
from spanvet.checks.evaluation import Evaluation
from spanvet.checks.judges import require_models
from spanvet.checks.judges.panel import Panel
from spanvet.checks.judges.rubric import least_cap
from spanvet.checks.sums import STATUSES, by_unit, over_units, rate_of
from spanvet.errors import SpanvetError
from spanvet.ingest.redaction import kept_by
from spanvet.labels import records, sample, subjects, verdicts
from spanvet.labels.records import OVERALL
from spanvet.labels.verdicts import IS_RULED, IS_SETTLED
from spanvet.runs.results import STATUSES as WORST_FIRST
from spanvet.spending import Bill, CapReachedError
from spanvet.stats.agreement import Agreement, agreement
from spanvet.stats.rates import Rate
from spanvet.store import Store, by_session
from spanvet.store.banned import holding_off_forget
from spanvet.wording import some

col = pl.col
MAX_SESSIONS = 500
Among = Literal["latest", "random", "failing", "labelled", "named"]


@dataclass(frozen=True)
class Verdict:
    service: str
    session_id: str
    turn: int | None
    step: int | None
    status: str
    reason: str | None
    stored: str | None  # the status that the store has under the same name
    human: str | None  # pass or fail, if people have settled on one
    note: str | None


@dataclass(frozen=True)
class Tried:
    """One check. The figures describe the chosen sessions, each counted once, and not all traffic."""

    name: str
    level: str
    counts: dict[str, int]
    rate: Rate | None
    verdicts: list[Verdict]  # first those that people dispute, then those that changed, and the worst first
    labels_of: str  # the check whose labels were used
    agreement: Agreement | None  # without the rubric's own examples


@dataclass(frozen=True)
class Outcome:
    checks: list[Tried]
    spent: Bill | None  # None without a judge


def choose(
    store: Store, among: Among = "latest", count: int = 50, *, service: str | None = None, ids: Sequence[str] = ()
) -> list[int]:
    """The keys of some published sessions. `random` gives the same ones each time, so that two tries can be compared.

    `named` takes all `ids`, of sessions or of traces.
    """
    if not 1 <= (len(ids) if among == "named" else count) <= MAX_SESSIONS:
        raise SpanvetError(f"A check is tried on 1 to {MAX_SESSIONS} sessions. `spanvet eval` scores any number.")
    table = store.items().refresh()
    if among == "named":
        finder = subjects.Finder(table, list(ids))
        if unknown := [wanted for wanted in ids if not finder.knows(wanted)]:
            raise SpanvetError(f"No session or trace has the id {some([repr(wanted) for wanted in unknown])}.")
        return list(dict.fromkeys(finder.find(wanted, service, "session")["session_key"] for wanted in ids))
    selection = without_demo(engine.Selection(service=service, with_tests=among == "labelled"), table)
    sessions = by_session.scan(table, table.files).filter(selection.in_window())
    if among == "labelled":
        labelled = subjects.located(table, records.standing(store).filter(records.IS_DECIDED))
        sessions = sessions.filter(col("session_key").is_in(labelled["session_key"].implode()))
    elif among == "failing":
        failed = by_session.scan(store.scores, store.scores.refresh().files).filter(status="fail")
        sessions = sessions.join(failed.select("fingerprint"), on="fingerprint", how="semi")
    order = col("draw") if among == "random" else -col("start_ns")
    keys = sessions.select("session_key", order=order).sort("order", "session_key").head(count).collect()["session_key"]
    if keys.is_empty():
        which = {"labelled": " has a label", "failing": " has failed a check"}.get(among, " is stored")
        raise SpanvetError(f"No session{f' of {service}' if service else ''}{which} yet.")
    return keys.to_list()


def scores(store: Store, items: pl.DataFrame, checks: Sequence[Check], panel: Panel | None) -> pl.DataFrame:
    """Rows as the table `scores` would get them, for the items of whole sessions."""
    try:
        return Evaluation(items.lazy(), checks, panel=panel, cache=store.cache, redaction=kept_by(store)).of_all()
    except CapReachedError as error:
        raise SpanvetError(
            f"{error} What was paid for is kept, so trying again goes on from there. Or raise `max_cost_usd`."
        ) from None


def estimate(store: Store, checks: Sequence[Check], keys: Sequence[int]) -> Bill:
    """What `try_checks` would spend on judges. It sends them nothing."""
    dry = Panel(store, None, is_dry=True)
    if require_models(checks):
        scores(store, _items(store, keys), checks, dry)
    return dry.estimate()


def try_checks(store: Store, checks: Sequence[Check], keys: Sequence[int]) -> Outcome:
    """`keys` come from `choose`. The judges' answers go to the cache, so a later `eval` does not pay for them again."""
    models, version = require_models(checks), max((check.version for check in checks), default="")
    with holding_off_forget(store, version), closing(Panel(store, least_cap(models))) as panel:
        found = scores(store, items := _items(store, keys), checks, panel)
    labels = records.standing(store)
    tried = [_tried(store, items, check, found.filter(check_name=check.name), labels) for check in checks]
    return Outcome(tried, panel.meter.bill if models else None)


def _items(store: Store, keys: Sequence[int]) -> pl.DataFrame:
    return subjects.of_sessions(store.items().refresh(), pl.Series(keys, dtype=pl.Int64)).collect()


def _tried(store: Store, items: pl.DataFrame, check: Check, found: pl.DataFrame, labels: pl.DataFrame) -> Tried:
    labels_of = check.name if (labels["check_name"] == check.name).any() else OVERALL
    labels, named = labels.filter(check_name=labels_of), subjects.at_level(items.lazy(), check.level).collect()
    people = records.settled(labels).filter(IS_SETTLED).select("subject", "human")
    notes = records.latest(labels).group_by("subject").agg(col("note").drop_nulls().last())
    stored = (
        verdicts.scores_on(store, named, [check.name], with_reasons=False)
        .unique("subject")
        .select("subject", stored="status")
    )
    place = {"session": ["session_key"], "trace": ["trace_id"], "step": ["trace_id", "step"]}[check.level]
    rows = found.join(named.select(*place, "subject", "turn"), on=place, how="left")
    for more in (people, notes, stored):
        rows = rows.join(more, on="subject", how="left")
    rows = rows.with_columns(weight=1.0).sort(
        ~(IS_RULED & (col("human") != col("status"))).fill_null(False),
        ~(col("stored") != col("status")).fill_null(False),
        col("status").cast(pl.Enum(WORST_FIRST)),
        -col("start_ns"),
    )
    examples = items.filter(subjects.is_named(sample.example_ids(check)))
    fair = rows.filter(IS_RULED, col("human").is_not_null()).join(examples, on="session_key", how="anti")
    sums = over_units(by_unit(rows.lazy(), by_case=False).collect()).rows(named=True)
    return Tried(
        check.name,
        check.level,
        {status: sums[0][status] if sums else 0 for status in STATUSES},
        rate_of(sums[0]) if sums else None,
        [Verdict(*row) for row in rows.select(*Verdict.__dataclass_fields__).rows()],
        labels_of,
        None if fair.is_empty() else agreement(sample.pairs(fair)),
    )
