"""Holds each version of a check against people's labels."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from spanvet.checks.engine import Selection
from spanvet.errors import SpanvetError
from spanvet.labels import records, sample, subjects, verdicts
from spanvet.labels.correction import Corrector
from spanvet.labels.verdicts import IS_RULED, IS_SETTLED
from spanvet.spreadsheets import heading
from spanvet.stats.agreement import Agreement, agreement, share_agreeing
from spanvet.stats.paired import Difference, paired
from spanvet.stats.rates import Corrected, Rate
from spanvet.store import Store
from spanvet.store.table import Table
from spanvet.times import from_ns
from spanvet.wording import counted

col = pl.col
_AGREES = col("human") == col("status")
_MOST_VERSIONS = 5


@dataclass(frozen=True)
class Figures(Agreement):
    version: str
    sample: str  # random: weighted, and true of the traffic. other: true only of these items
    group: str | None  # the value of the column that `by` names


@dataclass(frozen=True)
class Disagreement:
    version: str
    human: str
    judge: str
    item: str  # the session's id, or for an item without spans its name
    service: str | None
    trace_id: str | None
    span_id: str | None
    note: str | None
    reason: str | None


@dataclass(frozen=True)
class Version:
    version: str
    is_current: bool
    first_used: datetime
    examples: int  # labelled items that its rubric shows the judge, which are left out
    without_verdict: int  # labelled items on which it gave no pass or fail
    raw: Rate | None = None  # its pass rate in all that it has judged
    corrected: Corrected | None = None


@dataclass(frozen=True)
class Contrast:
    """Two versions on the items that both ruled on. Each session weighs the same."""

    before: str
    after: str
    sample: str
    items: int
    mended: list[str]  # now agree with people
    broke: list[str]
    agreement: Difference


@dataclass
class Calibration:
    check: str
    labelled: int  # items on which people have settled
    versions: list[Version] = field(default_factory=list)  # the current one last
    figures: list[Figures] = field(default_factory=list)
    contrasts: list[Contrast] = field(default_factory=list)  # of the last two versions
    disagreements: list[Disagreement] = field(default_factory=list)
    between_people: float | None = None  # of the pairs of verdicts on one item, the share that agree
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    check: str
    current: str | None  # the config's version
    versions: Sequence[str]
    by: str | None
    width: float
    selection: Selection  # the traffic whose rate is corrected


def calibrate(store: Store, items: Table, request: Request) -> Calibration:
    labels = records.standing(store, col("check_name") == request.check)
    drawn = sample.random_sample(store, items, request.check)
    people = _people(items, labels, drawn, request.by)
    found = Calibration(request.check, len(people.filter(IS_SETTLED)), notes=_notes(store, people, request.check))
    passes, fails = people["passes"].cast(pl.Int64), people["fails"].cast(pl.Int64)
    if pairs := ((passes + fails) * (passes + fails - 1)).sum():
        found.between_people = float((passes * (passes - 1) + fails * (fails - 1)).sum()) / float(pairs)
    kept, ruled = verdicts.kept(store, request.check), []
    for version in _chosen(kept, request):
        own = kept.filter(check_version=version)
        rows = people.filter(IS_SETTLED).join(
            own.select("subject", "status", "reason"), on="subject", how="left", maintain_order="left"
        )
        fair = rows.filter(~sample.is_example(store, items, version))
        ruled.append(fair.filter(IS_RULED))
        counts = len(rows) - len(fair), len(fair) - len(ruled[-1])
        rates = _rates(Corrector(store, items, request.check, version, request.width, drawn), request.selection, own)
        found.versions.append(Version(version, version == request.current, from_ns(own["kept_ns"][0]), *counts, *rates))
        ordered = ruled[-1].sort("sample", descending=True, maintain_order=True)
        for (kind, group), part in ordered.group_by("sample", "group", maintain_order=True):
            found.figures.append(
                Figures(**vars(agreement(sample.pairs(part))), version=version, sample=kind, group=group)
            )
        differing = ordered.filter(~_AGREES).select(
            "human", "status", "item", "service", "trace_id", "span_id", "note", "reason"
        )
        found.disagreements += [Disagreement(version, *row) for row in differing.rows()]
    if len(ruled) > 1:
        found.contrasts = _contrasts(ruled[-2], ruled[-1], [one.version for one in found.versions[-2:]])
    if not found.versions:
        found.notes.append(
            f"No judge has ruled on these items. Add a check named {request.check} to the config, or import an outside "
            "judge's verdicts with `spanvet label import --judge COLUMN`."
        )
    return found


def _people(items: Table, labels: pl.DataFrame, drawn: sample.Sample, by: str | None) -> pl.DataFrame:
    """A row for each item with a verdict."""
    weights = drawn.rows.drop_nulls("human").select("subject", "weight")
    by_subject = subjects.followed(items, records.latest(labels)).group_by("subject")
    about = by_subject.agg(
        col("level", "service", "session_id", "session_key", "trace_id", "span_id", "outdated").last(),
        col("fields", "note").drop_nulls().last(),
    )
    rows = records.settled(labels).join(about, on="subject", maintain_order="left")
    rows = rows.join(weights, on="subject", how="left", maintain_order="left")
    return rows.with_columns(
        _groups(rows, by).alias("group"),
        sample=pl.when(col("weight").is_null()).then(pl.lit("other")).otherwise(pl.lit("random")),
        weight=col("weight").fill_null(1),
        item=pl.when(col("level") == "item").then(col("subject").str.strip_prefix("item:")).otherwise("session_id"),
        trace_id=pl.when(col("level") != "session").then("trace_id"),
    )


def _groups(rows: pl.DataFrame, by: str | None) -> pl.Series:
    if by is None or rows.is_empty():
        return pl.Series([None] * len(rows), dtype=pl.String)
    cells = [
        {"service": service, **json.loads(text or "{}")} for service, text in rows.select("service", "fields").rows()
    ]
    names = {heading(name): name for row in cells for name, value in row.items() if value is not None}
    if heading(by) not in names:
        raise SpanvetError(f"The labels have no column {by!r}. They have: {', '.join(names.values()) or 'none'}.")
    values = [next((v for name, v in row.items() if v and heading(name) == heading(by)), "(none)") for row in cells]
    spellings = {records.folded(value): value for value, _ in reversed(Counter(values).most_common())}
    return pl.Series([spellings[records.folded(value)] for value in values], dtype=pl.String)


def _chosen(kept: pl.DataFrame, request: Request) -> list[str]:
    known = kept["check_version"].unique(maintain_order=True).to_list()
    if not request.versions:
        return sorted(known, key=lambda version: version == request.current)[-_MOST_VERSIONS:]
    chosen = []
    for given in request.versions:
        fitting = [one for one in known if one == given] or [one for one in known if one.startswith(given)]
        if len(fitting) != 1:
            raise SpanvetError(
                f"{given!r} names no one version of {request.check}. It has: {', '.join(known) or 'none'}."
            )
        chosen += fitting
    return list(dict.fromkeys(chosen))


def _rates(corrector: Corrector, selection: Selection, own: pl.DataFrame) -> tuple[Rate | None, Corrected | None]:
    if not own["is_imported"].any():
        return corrector.with_raw(selection)
    # The share of an outside judge's verdicts that agree with a pass is its pass rate.
    judged = own.filter(IS_RULED).with_columns(human=pl.lit("pass"), weight=1.0, service=pl.lit(""))
    raw = share_agreeing(sample.pairs(judged))
    if raw is None or not corrector.drawn.plans:
        return raw, None
    is_own = any(len(judged) <= round(plan.population) for plan in corrector.drawn.plans)
    return raw, corrector.of_own(raw, corrector.rows) if is_own else corrector.of_other(raw)


def _contrasts(before: pl.DataFrame, after: pl.DataFrame, names: list[str]) -> list[Contrast]:
    both = after.join(before.select("subject", agreed=_AGREES), on="subject", maintain_order="left")
    both = both.with_columns(change=_AGREES.cast(pl.Float64) - col("agreed").cast(pl.Float64))
    found = []
    for (kind,), rows in both.sort("sample", descending=True, maintain_order=True).group_by(
        "sample", maintain_order=True
    ):
        changes = rows.group_by("service", pl.coalesce("session_id", "subject")).agg(col("change").mean())["change"]
        mended, broke = (rows.filter(change=sign)["item"].to_list() for sign in (1, -1))
        found.append(Contrast(names[0], names[1], kind, len(rows), mended, broke, paired(changes.to_list(), 0.05)))
    return found


def _notes(store: Store, people: pl.DataFrame, check: str) -> list[str]:
    history = records.scan(store.labels).filter(records.IS_DECIDED, check_name=check).sort("labelled_ns")
    changed = history.group_by("subject", "labeller").agg(is_changed=col("verdict").first() != col("verdict").last())
    changed_subjects = changed.filter("is_changed").collect()["subject"].implode()
    is_random = col("sample") == "random"
    remarks = {
        "People are tied on {}, which the figures leave out.": col("human") == "tie",
        "Nobody could tell on {}, which the figures leave out.": col("human") == "skip",
        "The session of {} has grown since. Such a label is held only against a verdict on what was read.": col(
            "outdated"
        ),
        "People changed their verdict on {} of the random sample. If they looked again only where the judge differed, "
        "the figures flatter it.": is_random & col("subject").is_in(changed_subjects),
    }
    notes = [text.format(counted(n, "item")) for text, where in remarks.items() if (n := len(people.filter(where)))]
    if people.filter(is_random).is_empty():
        notes.append(
            "No label is from a random sample, so the figures describe only these items, and no rate is corrected."
        )
    return notes
