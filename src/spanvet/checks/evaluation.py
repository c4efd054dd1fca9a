"""Runs checks on the items of some sessions, and gives rows of scores. It neither reads nor writes stored ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from spanvet.checks import chances, redacted, together
from spanvet.checks.base import SKIPPED, Check, verdicts
from spanvet.checks.judges import judges_in, require_models
from spanvet.checks.judges.panel import Panel, with_receipts
from spanvet.checks.scope import Scope, prepared
from spanvet.ingest.redaction import Kept
from spanvet.store.cache import Cache
from spanvet.store.schemas import SCHEMAS

col = pl.col
SCORES = pl.Schema(SCHEMAS["scores"])
UNIT = ["session_key", "case_id", "check_name"]  # the scores that are made, and replaced, together
STATE = [*UNIT, "check_version", "fingerprint"]
_Ruled = tuple[pl.DataFrame, pl.DataFrame]  # a check's units, and its verdicts with their subjects


@dataclass(frozen=True)
class Evaluation:
    items: pl.LazyFrame
    checks: Sequence[Check]
    of_cases: bool = False
    run_id: str | None = None
    panel: Panel | None = None
    cache: Cache | None = None
    redaction: Kept | None = None  # the store's rules
    only: pl.DataFrame | None = None  # the `session_key`, `trace_id` and `step` of the only subjects to rule on

    def units(self, sessions: pl.DataFrame, cases: pl.DataFrame | None = None) -> pl.DataFrame:
        """A row for each check on each session or, with `cases`, on those for which that frame lists its index."""
        described = pl.DataFrame(
            [(check.name, check.version, check.own_layer) for check in self.checks],
            {"check_name": pl.String, "check_version": pl.String, "layer": pl.String},
            orient="row",
        ).with_row_index("check")
        if cases is None:
            return sessions.join(described, how="cross").with_columns(case_id=pl.lit(None, pl.String))
        return sessions.join(cases, on="session_key").join(described, on="check")

    def of_all(self) -> pl.DataFrame:
        """The scores of every check on every session, whatever the checks' samples."""
        sessions = self.items.filter(item="session").select("session_key", "fingerprint", chance=1.0).collect()
        return self.scores(self.units(sessions)).filter(col("status").is_not_null())

    @cached_property
    def _upstream(self) -> pl.LazyFrame:
        """The upstream weight of each session, which has no `trace_id`, and of each trace. A case stands for itself."""
        wholes = self.items.filter(col("item").is_in(["session", "trace"]), col("sampled_by").is_not_null())
        found = wholes.select("session_key", "trace_id", "sampled_by", upstream="weight")
        return found.filter(not self.of_cases).collect().lazy()

    def with_weight(self, rows: pl.LazyFrame, name: str) -> pl.LazyFrame:
        """On scores with their `chance`."""
        rows = rows.join(
            self._upstream, on=["session_key", "trace_id"], how="left", nulls_equal=True, maintain_order="left"
        ).with_columns(upstream=pl.when(col("sampled_by").is_null()).then(1.0).otherwise("upstream"))
        return rows.with_columns(chances.weight(col("chance")).alias(name)).drop("upstream", "sampled_by", "chance")

    def scores(self, due: pl.DataFrame, current: pl.DataFrame | None = None) -> pl.DataFrame:
        """The rows for some `units` with their `chance`. `current` has the scores of the same cases' other checks."""
        by_check = {int(index): units for (index,), units in due.partition_by("check", as_dict=True).items()}
        wanted = self.items.filter(col("session_key").is_in(due["session_key"].unique().implode()))
        items = prepared(wanted, with_text=any(self.checks[index].needs_text() for index in by_check))
        sessions = items.filter(col("item") == "session")
        shared: dict[str, Scope] = {}  # checks at one level share their frames

        def scope_of(items: pl.DataFrame, check: Check) -> Scope:
            scope = replace(Scope.of(items, check.level, check.step, check.kind), cache=self.cache)
            if self.only is None:
                return scope
            others = scope.subjects.join(self.only, on=self.only.columns, how="anti", nulls_equal=True)
            return scope.without(others["subject"])

        def work_on(check: Check, units: pl.DataFrame) -> _Work:
            level = repr((check.level, check.step, check.kind))
            if units["session_key"].n_unique() < len(sessions):
                scope = scope_of(items.filter(col("session_key").is_in(units["session_key"].implode())), check)
            else:
                scope = shared[level] = shared.get(level) or scope_of(items, check)
            return _Work(check, replace(scope, panel=self.panel, receipts=[]) if judges_in([check]) else scope, units)

        merged = together.by_form(self.checks, dict(sorted(by_check.items())))
        works = (work_on(check, units) for check, units in merged if check.own_layer != "judge")
        found = self._rows([self._ruled(work) for work in works], sessions)
        if judges := [work_on(check, units) for check, units in merged if check.own_layer == "judge"]:
            others = found if current is None else pl.concat([current, found.select(current.columns)])
            found = pl.concat([found, self._rows(self._judged(judges, others), sessions)])
        return found

    def _ruled(self, work: _Work) -> _Ruled:
        return work.ruled(redacted.verdicts_on(work.check, work.scope, self.redaction))

    def _judged(self, works: Sequence[_Work], others: pl.DataFrame) -> list[_Ruled]:
        """On a case, a judge is spared what a cheaper check has failed."""
        found, left = [], []
        failed = others.filter(col("layer") != "judge", col("status") == "fail", self.of_cases)
        for work in works:
            if self.of_cases and not work.check.always:
                spared, units = (work.units.join(failed, on=UNIT[:2], how=how) for how in ("semi", "anti"))
                skipped = verdicts(work.scope.subjects, SKIPPED, pl.lit("a cheaper check already failed"))
                found.append(replace(work, units=spared).ruled(skipped))
                unasked = work.scope.subjects.join(units, on="session_key", how="anti")["subject"]
                work = _Work(work.check, work.scope.without(unasked), units)
            if work.scope.panel:
                left.append(work)
            else:
                found.append(self._ruled(work))
        if left and self.panel:  # side by side, since a case with a gold answer has a check of its own
            found += self.panel.each(require_models([left[0].check])[0], self._ruled, left)
        return found

    def _rows(self, ruled: Sequence[_Ruled], sessions: pl.DataFrame) -> pl.DataFrame:
        """A row for each verdict, and one with no status for a session in which a check has no subject."""
        if not ruled:
            return SCORES.to_frame()
        units, found = (
            pl.concat((frame.with_columns(work=number) for number, frame in enumerate(frames)), how="diagonal").lazy()
            for frames in zip(*ruled, strict=True)
        )
        wholes = sessions.lazy().select(
            "session_key", "service", "session_id", "start_ns", is_cut=col("weight").is_null()
        )
        rows = (
            units.join(wholes, on="session_key")
            .join(found, on=["work", "session_key"], how="left")
            .with_columns(start_ns=pl.coalesce("subject_ns", "start_ns"), is_cut=col("is_cut") & col("looks_back"))
            .sort("work", "start_ns", "subject")
        )
        # A dropped turn may excuse a failure. The passes alone would make a rate of 100%, so none has a weight.
        is_open = col("is_cut") & (col("status") == "fail")
        doubt = pl.when(is_open).then(col("reason") + ", but sampling may have dropped an earlier turn")
        rows = self.with_weight(rows, "weight").with_columns(
            status=pl.when(is_open).then(pl.lit("unknown")).otherwise("status"),
            score=pl.when(~is_open).then("score"),
            reason=doubt.otherwise("reason"),
            weight=pl.when(~col("is_cut") | self.of_cases).then("weight"),
            run_id=pl.lit(self.run_id, pl.String),
        )
        return rows.match_to_schema(SCORES, missing_columns="insert", extra_columns="ignore").collect(
            engine="in-memory"
        )


@dataclass(frozen=True)
class _Work:
    check: Check
    scope: Scope
    units: pl.DataFrame

    def ruled(self, found: pl.DataFrame) -> _Ruled:
        check, scope = self.check, self.scope
        subjects = scope.subjects.select(
            *("subject", "session_key", "trace_id", "step"),
            span_id=pl.when(pl.lit(check.level == "step")).then("span_id"),
            subject_ns="start_ns",
        )
        if scope.receipts:  # a check on sessions may have asked about their turns
            subjects = with_receipts(subjects, scope.receipts, "session_key" if check.level == "session" else "subject")
        looks_back = check.level != "session" and check.looks_back()
        units = self.units.select(*STATE, "chance", "layer", level=pl.lit(check.level), looks_back=looks_back)
        return units, subjects.join(found, on="subject")
