"""Corrects a check's pass rates by the labels of its random samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import polars as pl

from spanvet.checks.base import Check
from spanvet.checks.engine import Selection
from spanvet.checks.summary import Summary
from spanvet.checks.sums import rate_of
from spanvet.checks.tally import Tally
from spanvet.labels import records, sample, subjects, verdicts
from spanvet.labels.drawing import Plan
from spanvet.labels.verdicts import IS_RULED, IS_SETTLED
from spanvet.stats import ppi
from spanvet.stats.rates import Corrected, Rate
from spanvet.store import Store
from spanvet.store.table import Table
from spanvet.wording import counted, percent

col = pl.col
LEAST_LABELS = 20
WIDTH = 0.1
_TOO_WIDE = 0.75  # the middle of such an interval would only mislead
_NEGLIGIBLE = 0.01  # of the traffic


def with_limits(rate: Rate) -> str:
    return f"{percent(rate.value)}, between {percent(rate.low)} and {percent(rate.high)}"


def keep_up(store: Store, items: Table, checks: Sequence[Check]) -> None:
    """Keeps the checks' current verdicts on the labelled subjects, before a new version can replace them."""
    if store.writable:
        sample.note_examples(store, list(checks))
        labelled = records.standing(store, col("check_name").is_in([check.name for check in checks]))
        if not labelled.is_empty():
            verdicts.keep_scores(store, items, labelled)


def add_to(summary: Summary, store: Store, items: Table, checks: Sequence[Check], selection: Selection) -> None:
    versions = {check.name: check.version for check in checks}
    for one in summary.checks:
        if one.rate:
            one.corrected = Corrector(store, items, one.name, versions[one.name]).of_sessions(selection)


class Corrector:
    """For one version of one check. Each method gives None if people have labelled no random sample for the check."""

    def __init__(
        self,
        store: Store,
        items: Table,
        check: str,
        version: str,
        width: float = WIDTH,
        drawn: sample.Sample | None = None,
    ) -> None:
        self._store, self._items, self._check, self._version, self._width = store, items, check, version, width
        self.drawn = drawn or sample.random_sample(store, items, check)

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The sample, without what the check ruled on in no way and so is in no rate. `status` is NULL if unjudged."""
        kept = verdicts.kept(self._store, self._check).filter(check_version=self._version)
        rows = self.drawn.rows.join(kept.select("subject", "status"), on="subject", how="left", maintain_order="left")
        # An example was as a rule chosen for being hard. To drop it would flatter the judge, and so would counting it.
        is_example = sample.is_example(self._store, self._items, self._version)
        rows = rows.with_columns(human=pl.when(~is_example).then("human"), status=col("status").replace("error", None))
        return rows.filter(IS_RULED | col("status").is_null())

    def _tally(self, among: Selection | pl.Expr, part: pl.Expr) -> Tally:
        return Tally(self._store, self._items, {self._check: self._version}, among, part)

    def _stands_for_its_frame(self, plan: Plan) -> bool:
        """Not if more has come under the check there since the draw: by a late import, or by a wider filter."""
        framed = self._tally(Selection(plan.since_ns, plan.until_ns + 1), plan.holds()).of_checks(part=True)
        now, squares = framed.select(col("decided", "squares").sum()).row(0)
        noise = math.sqrt(max(squares - now, 0) + plan.population_variance)
        return bool(now <= plan.population * (1 + 2 * _NEGLIGIBLE) + 3 * noise)

    def of_sessions(self, among: Selection | pl.Expr) -> Corrected | None:
        """For the stored sessions that a selection, or an expression on session items, picks."""
        return self.with_raw(among)[1] if self.drawn.plans else None

    def with_raw(self, among: Selection | pl.Expr) -> tuple[Rate | None, Corrected | None]:
        """The check's own rate in those sessions, which needs no labels, and the corrected one."""
        frames = [plan.holds() for plan in self.drawn.plans if self._stands_for_its_frame(plan)]
        is_framed = pl.any_horizontal(pl.lit(False), *frames)
        raw = _rate((tally := self._tally(among, is_framed)).of_checks())
        return raw, self._of_tally(tally, raw, among, is_framed) if raw and self.drawn.plans else None

    def _of_tally(self, tally: Tally, raw: Rate, among: Selection | pl.Expr, is_framed: pl.Expr) -> Corrected | None:
        scored, inside, outside = (tally.of_checks(part=part) for part in (None, True, False))
        where = among.in_window() if isinstance(among, Selection) else among
        labelled = subjects.of_sessions(self._items, self.rows["session_key"]).filter(col("item") == "session")
        near = self.rows.join(labelled.filter(where, is_framed).select("session_key").collect(), "session_key", "semi")
        share = float(outside["decided"].sum()) / float(scored["decided"].sum())
        if _settled(near) < LEAST_LABELS or (raw_inside := _rate(inside)) is None:
            return self.of_other(raw)
        if share < _NEGLIGIBLE or (raw_outside := _rate(outside)) is None:
            return self.of_own(raw, near)
        own, other = _estimate(near, raw_inside, is_own=True), _estimate(self.rows, raw_outside, is_own=False)
        # The same labels are behind both parts, so their limits are added, not their squares.
        ends = ((1 - share) * getattr(own, end) + share * getattr(other, end) for end in ("value", "low", "high"))
        return self._worded(Rate(*ends), raw, self.rows, share, _settled(near))

    def of_own(self, raw: Rate, rows: pl.DataFrame) -> Corrected:
        """The rate in the traffic that `rows` were drawn from."""
        rate = _estimate(rows, raw, is_own=True) if _settled(rows) >= LEAST_LABELS else None
        return self._worded(rate, raw, rows, 0, _settled(rows))

    def of_other(self, raw: Rate, ruled: float = 1) -> Corrected | None:
        """For other traffic, such as a test run. Only the share `ruled` of it can pass, and `raw` is of that."""
        if not self.drawn.plans:
            return None
        rate = _estimate(self.rows, raw, is_own=False) if _settled(self.rows) >= LEAST_LABELS else None
        return self._worded(
            rate and Rate(rate.value * ruled, rate.low * ruled, rate.high * ruled), raw, self.rows, 1, 0
        )

    def _worded(self, rate: Rate | None, raw: Rate, rows: pl.DataFrame, assumed: float, own: int) -> Corrected:
        settled, unjudged = _settled(rows), rows["status"].null_count()
        unsettled = len(rows) - settled
        advice = f"`spanvet calibrate` judges the {unjudged:,} that this version has not seen." if unjudged else ""
        if rate is None:
            lack = f"No corrected rate yet: it takes {LEAST_LABELS} labelled and judged items of a random sample"
            words = f"{lack}, and there are {settled}. {advice}"
            return Corrected(None, settled, unsettled, assumed, self._width, None, words.strip())
        if assumed and rate.high - rate.low > _TOO_WIDE:
            words = f"No corrected rate: the labels are from other traffic, and say too little about this. {advice}"
            return Corrected(None, settled, unsettled, assumed, self._width, None, words.strip())
        sentences = [f"Corrected by {counted(settled, 'label')}: {with_limits(rate)}."]
        if assumed:
            what = "from this traffic" if assumed == 1 else f"from {percent(assumed)} of this traffic"
            sentences.append(
                f"Too few were drawn {what}, so this assumes the same sensitivity and specificity there as on theirs."
            )
        if unsettled:
            sentences += [f"The interval counts {counted(unsettled, 'unsettled item')} both ways.", advice]
        more: int | None = 0
        if rate.high - rate.low > self._width:
            needed = ppi.labels_needed(sample.pairs(rows.filter(IS_RULED)), raw, self._width)
            more = needed and max(needed - math.floor(own * (1 - assumed)), 0)
            goal = f"narrow it to {self._width * 100:g} points"
            if more is None:
                sentences.append(f"Labels alone cannot {goal}: too little is judged.")
            elif more:
                sentences.append(f"About {more:,} more labels{' from this traffic' * bool(assumed)} would {goal}.")
        return Corrected(rate, settled, unsettled, assumed, self._width, more, " ".join(filter(None, sentences)))


def _settled(rows: pl.DataFrame) -> int:
    return len(rows.filter(IS_RULED, IS_SETTLED))


def _rate(sums: pl.DataFrame) -> Rate | None:
    return None if sums.is_empty() else rate_of(sums.row(0, named=True))


def _estimate(rows: pl.DataFrame, raw: Rate, *, is_own: bool) -> Rate:
    """What the judge has not seen could be anything, so its share is added at both ends."""
    rate = (ppi.corrected if is_own else ppi.carried_over)(sample.pairs(rows.filter(IS_RULED)), raw)
    unseen = float(rows.filter(col("status").is_null())["weight"].sum()) / float(rows["weight"].sum())
    return Rate(rate.value, max(rate.low - unseen, 0), min(rate.high + unseen, 1))
