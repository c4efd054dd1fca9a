"""Brings the stored scores of some sessions up to date: adds what is missing, and lowers weights that are too high."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from spanvet.checks import chances, together
from spanvet.checks.base import LAYERS, SKIPPED, Check, verdicts
from spanvet.checks.judges import judges_in, require_models
from spanvet.checks.judges.panel import Panel, with_receipts
from spanvet.checks.scope import Scope, prepared
from spanvet.store import Store, by_session

col = pl.col
_UNIT = ["session_key", "case_id", "check_name"]  # the scores that are made, and replaced, together
_STATE = [*_UNIT, "check_version", "fingerprint"]


@dataclass(frozen=True)
class Scored:
    considered: int  # of the given sessions, from the first
    sessions: pl.Series  # the keys of those that were scored
    had_errors: bool


@dataclass(frozen=True)
class Scorer:
    """Scores sessions of `items`, which were listed at `listed_ns`. Errors from before `retry_before_ns` are due."""

    store: Store
    items: pl.LazyFrame
    checks: Sequence[Check]
    cases: pl.DataFrame | None
    listed_ns: int
    retry_before_ns: int
    run_id: str | None = None
    panel: Panel | None = None  # with a dry one, nothing is stored

    @property
    def _is_ours(self) -> pl.Expr:
        """No other scoring touches a run's scores."""
        return col("run_id").eq_missing(pl.lit(self.run_id, pl.String))

    def score(self, sessions: pl.DataFrame, most: int | None = None) -> Scored:
        """Takes `sessions` (session_key, fingerprint, draw, chance) in order, until `most` of them have been scored."""
        stored = self._stored(sessions)
        units, dropped = self._units(sessions.with_row_index("place"), stored)
        places = units.filter("is_due")["place"].unique().sort()
        considered = places[most] if most is not None and most < len(places) else len(sessions)
        units = units.filter(col("place") < considered)
        due = units.filter("is_due")
        lowered = self._weights(stored, units).filter(col("least") < col("weight")).drop("weight").collect()
        if due.is_empty() and dropped.is_empty() and lowered.is_empty():
            return Scored(considered, due["session_key"], had_errors=False)
        passed_over = stored.join(units.filter(~col("is_due")).lazy(), on=_UNIT, how="semi", nulls_equal=True)
        fresh = self._scores(due, passed_over)
        if not (self.panel and self.panel.is_dry):
            self._commit(units, pl.concat([due.select(_UNIT), dropped]), fresh)
        return Scored(considered, due["session_key"].unique(), bool(fresh["status"].eq_missing("error").any()))

    def count_due(self, sessions: pl.DataFrame) -> int:
        units, _ = self._units(sessions.with_row_index("place"), self._stored(sessions))
        return units.filter("is_due")["place"].n_unique()

    def _stored(self, sessions: pl.DataFrame) -> pl.LazyFrame:
        files = by_session.holding(self.store.scores.refresh(), "session_key", sessions["session_key"])
        return by_session.scan(self.store.scores, files).filter(self._is_ours)

    def _units(self, sessions: pl.DataFrame, stored: pl.LazyFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """A row for each check on each session, with `is_due`; and the units of checks that a case no longer has."""
        described = pl.DataFrame(
            [(check.name, check.version, check.own_layer) for check in self.checks],
            {"check_name": pl.String, "check_version": pl.String, "layer": pl.String},
            orient="row",
        ).with_row_index("check")
        sessions = sessions.select(
            "place", "session_key", "fingerprint", "chance", is_drawn=col("draw") < col("chance")
        )
        if self.cases is None:
            units = sessions.join(described, how="cross").with_columns(case_id=pl.lit(None, pl.String))
        else:
            units = sessions.join(self.cases, on="session_key").join(described, on="check")
        broke = col("status").eq_missing("error") & (col("scored_ns") < self.retry_before_ns)
        had = stored.select(*_STATE, broke=broke).group_by(_STATE).agg(col("broke").any()).collect()
        units = units.join(had, on=_STATE, how="left", nulls_equal=True).with_columns(
            is_due=pl.coalesce("broke", "is_drawn")
        )
        if self.cases is None:
            return units, had.select(_UNIT).clear()
        # A case's checks are scored together, since a judge depends on the others.
        dropped = had.join(units, on=_UNIT[:2], how="semi").join(units, on=_UNIT, how="anti").select(_UNIT)
        edited = dropped.select(_UNIT[:2]).unique().with_columns(was_edited=True)
        has_changed = (col("is_due") | col("was_edited").fill_null(False)).any().over(_UNIT[:2])
        units = units.join(edited, on=_UNIT[:2], how="left")
        return units.with_columns(is_due=col("is_due") | ((col("layer") == "judge") & has_changed)), dropped

    @cached_property
    def _upstream(self) -> pl.LazyFrame:
        """The upstream weight of each session, which has no `trace_id`, and of each trace. A case stands for itself."""
        wholes = self.items.filter(col("item").is_in(["session", "trace"]), col("sampled_by").is_not_null())
        found = wholes.select("session_key", "trace_id", "sampled_by", upstream="weight")
        return found.filter(self.cases is None).collect().lazy()

    def _with_weight(self, rows: pl.LazyFrame, name: str) -> pl.LazyFrame:
        """On scores with their `chance`."""
        rows = rows.join(
            self._upstream, on=["session_key", "trace_id"], how="left", nulls_equal=True, maintain_order="left"
        ).with_columns(upstream=pl.when(col("sampled_by").is_null()).then(1.0).otherwise("upstream"))
        return rows.with_columns(chances.weight(col("chance")).alias(name)).drop("upstream", "sampled_by", "chance")

    def _weights(self, stored: pl.LazyFrame, units: pl.DataFrame) -> pl.LazyFrame:
        """For sampled scores that are current, the `least` weight: that of the largest sample that has covered them."""
        rows = stored.filter(col("weight") > 1).select(*_STATE, "trace_id", "weight").unique()
        rows = rows.join(units.lazy().select(*_STATE, "chance"), on=_STATE, nulls_equal=True)
        return self._with_weight(rows, "least").with_columns(least=pl.min_horizontal("least", "weight"))

    def _commit(self, units: pl.DataFrame, gone: pl.DataFrame, fresh: pl.DataFrame) -> None:
        scores, subject = self.store.scores, [*_STATE, "trace_id"]
        current = units.select("session_key", current="fingerprint").unique()
        with scores.lock:
            files = by_session.holding(scores.refresh(), "session_key", current["session_key"])
            stored = by_session.scan(scores, files).collect()
            # Stamped under the lock, and each apart, so that an export can go on from the last stamp that it sent.
            fresh = fresh.with_columns(scored_ns=time.time_ns() + pl.int_range(pl.len()))
            marked = stored.join(current, on="session_key", how="left", maintain_order="left").join(
                gone.unique().with_columns(is_gone=True), on=_UNIT, how="left", nulls_equal=True, maintain_order="left"
            )
            # A score of another state of the session is stale, unless it is so new that ours may be the older state.
            is_other = (col("fingerprint") != col("current")).fill_null(False)
            goes = pl.when(is_other).then(col("scored_ns") < self.listed_ns).otherwise(col("is_gone").is_not_null())
            rows = pl.concat([marked.filter(~(self._is_ours & goes)).select(fresh.columns), fresh])
            # An error that is tried again keeps the weight of the sample that drew it.
            ours = stored.lazy().filter(self._is_ours)
            retried = ours.join(gone.lazy(), on=_UNIT, how="semi", nulls_equal=True).select(*subject, least="weight")
            least = pl.concat([self._weights(ours, units).drop("weight"), retried]).group_by(subject).min().collect()
            rows = rows.join(least, on=subject, how="left", nulls_equal=True, maintain_order="left")
            is_lower = self._is_ours & (col("least") < col("weight"))
            rows = rows.with_columns(weight=pl.when(is_lower).then("least").otherwise("weight")).drop("least")
            by_session.swap(scores, files, rows)

    def _scores(self, due: pl.DataFrame, current: pl.LazyFrame) -> pl.DataFrame:
        """The rows for the units that are due. `current` has the stored scores of the same cases' other checks."""
        schema = by_session.schema_of(self.store.scores)
        found = [schema.to_frame()]
        by_check = {int(index): units for (index,), units in due.partition_by("check", as_dict=True).items()}
        with_text = any(self.checks[index].needs_text() for index in by_check)
        wanted = self.items.filter(col("session_key").is_in(due["session_key"].unique().implode()))
        items = prepared(wanted, with_text=with_text)
        sessions = items.filter(col("item") == "session").select(
            "session_key", "service", "session_id", "start_ns", is_cut=col("weight").is_null()
        )

        def scope_of(items: pl.DataFrame, check: Check) -> Scope:
            return replace(Scope.of(items, check.level, check.step, check.kind), cache=self.store.cache)

        scopes: dict[str, Scope] = {}
        asking: list[tuple[Check, Scope, pl.DataFrame]] = []
        work = together.by_form(self.checks, dict(sorted(by_check.items())))
        for check, units in sorted(work, key=lambda pair: LAYERS.index(pair[0].own_layer)):
            if units["session_key"].n_unique() < len(sessions):
                scope = scope_of(items.filter(col("session_key").is_in(units["session_key"].implode())), check)
            else:  # checks at one level share their frames
                key = repr((check.level, check.step, check.kind))
                scope = scopes[key] = scopes.get(key) or scope_of(items, check)
            if self.cases is not None and check.own_layer == "judge" and not check.always:
                cheaper = pl.concat([current.collect(), *found], how="diagonal").filter(
                    col("layer") != "judge", col("status") == "fail"
                )
                spared = units.join(cheaper, on=_UNIT[:2], how="semi")
                units = units.join(spared, on=_UNIT[:2], how="anti")
                skipped = verdicts(scope.subjects, SKIPPED, pl.lit("a cheaper check already failed"))
                found.append(self._rows(check, scope, skipped, spared, sessions))
                scope = scope.without(scope.subjects.join(units, on="session_key", how="anti")["subject"])
            if judges_in([check]):
                scope = replace(scope, panel=self.panel, receipts=[])
            if scope.panel and check.own_layer == "judge":
                asking.append((check, scope, units))
            else:
                found.append(self._rows(check, scope, check.verdicts_on(scope), units, sessions))
        if asking and self.panel:  # side by side, since a case with a gold answer has a check of its own
            model = require_models([asking[0][0]])[0]
            ruled = self.panel.each(model, lambda one: one[0].verdicts_on(one[1]), asking)
            found += [
                self._rows(check, scope, rulings, units, sessions)
                for (check, scope, units), rulings in zip(asking, ruled, strict=True)
            ]
        return (
            pl.concat(found, how="diagonal_relaxed")
            .with_columns(run_id=pl.lit(self.run_id, pl.String))
            .select(schema.names())
            .cast(schema)
        )

    def _rows(
        self, check: Check, scope: Scope, found: pl.DataFrame, units: pl.DataFrame, sessions: pl.DataFrame
    ) -> pl.DataFrame:
        """A row for each verdict, and one with no status for a session in which the check has no subject."""
        span_id = pl.when(pl.lit(check.level == "step")).then("span_id")
        subjects = scope.subjects.select(
            "subject", "session_key", "trace_id", "step", span_id=span_id, subject_ns="start_ns"
        )
        if scope.receipts:  # a check on sessions may have asked about their turns
            subjects = with_receipts(subjects, scope.receipts, "session_key" if check.level == "session" else "subject")
        rows = (
            units.select(*_STATE, "chance", "layer")
            .join(sessions, on="session_key")
            .join(subjects.join(found, on="subject"), on="session_key", how="left")
            .with_columns(level=pl.lit(check.level), start_ns=pl.coalesce("subject_ns", "start_ns"))
            .sort("start_ns", "subject")
        )
        rows = self._with_weight(rows.lazy(), "weight").collect()
        if check.level != "session" and check.looks_back():
            # A dropped turn may excuse a failure. The passes alone would make a rate of 100%, so none has a weight.
            is_open = col("is_cut") & (col("status") == "fail")
            rows = rows.with_columns(
                status=pl.when(is_open).then(pl.lit("unknown")).otherwise("status"),
                score=pl.when(~is_open).then("score"),
                reason=pl.when(is_open)
                .then(col("reason") + ", but sampling may have dropped an earlier turn")
                .otherwise("reason"),
                weight=pl.when(~col("is_cut") | (self.cases is not None)).then("weight"),
            )
        return rows.drop("subject", "subject_ns", "is_cut")
