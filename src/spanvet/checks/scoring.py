"""Brings the stored scores of some sessions up to date: adds what is missing, and lowers weights that are too high."""

from __future__ import annotations

import time
from dataclasses import dataclass

import polars as pl

from spanvet.checks.evaluation import SCORES, STATE, UNIT, Evaluation
from spanvet.store import Store, by_session
from spanvet.store.banned import sessions_forgotten

col = pl.col
_READ = [*STATE, "trace_id", "layer", "status", "weight", "scored_ns"]


@dataclass(frozen=True)
class Scored:
    considered: int  # of the given sessions, from the first
    sessions: pl.Series  # the keys of those that were scored
    had_errors: bool


@dataclass(frozen=True)
class Scorer:
    """Scores sessions whose items were listed at `listed_ns`. Errors from before `retry_before_ns` are due.

    Its methods take `sessions` with a session_key, a fingerprint, a draw and a chance. With a dry panel, nothing is
    stored.
    """

    store: Store
    evaluation: Evaluation
    cases: pl.DataFrame | None
    listed_ns: int
    retry_before_ns: int

    @property
    def _is_ours(self) -> pl.Expr:
        """No other scoring touches a run's scores."""
        return col("run_id").eq_missing(pl.lit(self.evaluation.run_id, pl.String))

    def score(self, sessions: pl.DataFrame, most: int | None = None, ready: pl.DataFrame | None = None) -> Scored:
        """Takes sessions in order, until `most` have been scored.

        `ready` has scores that were made ahead. Those that another process has stored since are not stored again.
        """
        stored = self._stored(sessions)
        units, dropped = self._units(sessions, stored)
        places = units.filter("is_due")["place"].unique().sort()
        considered = places[most] if most is not None and most < len(places) else len(sessions)
        units = units.filter(col("place") < considered)
        due = units.filter("is_due")
        lowered = self._weights(stored, units).filter(col("least") < col("weight"))
        if due.is_empty() and dropped.is_empty() and lowered.is_empty():
            return Scored(considered, due["session_key"], had_errors=False)
        fresh = SCORES.to_frame() if ready is None else ready
        fresh = fresh.join(due, on=UNIT, how="semi", nulls_equal=True, maintain_order="left")
        left = due.join(fresh, on=UNIT, how="anti", nulls_equal=True, maintain_order="left")
        if not left.is_empty():
            passed_over = stored.join(units.filter(~col("is_due")), on=UNIT, how="semi", nulls_equal=True)
            fresh = pl.concat([fresh, self.evaluation.scores(left, pl.concat([passed_over, fresh.select(_READ)]))])
        if not (self.evaluation.panel and self.evaluation.panel.is_dry):
            self._commit(units, pl.concat([due.select(UNIT), dropped]), fresh)
        return Scored(considered, due["session_key"].unique(), bool(fresh["status"].eq_missing("error").any()))

    def due(self, sessions: pl.DataFrame) -> pl.DataFrame:
        """The units that lack a current score, with the `place` of each one's session."""
        return self._units(sessions, self._stored(sessions))[0].filter("is_due")

    def _stored(self, sessions: pl.DataFrame) -> pl.DataFrame:
        """Their scores, without the reasons."""
        scores, keys = self.store.scores.refresh(), sessions["session_key"]
        if not (files := by_session.holding(scores, "session_key", keys)):
            return SCORES.to_frame().select(_READ)
        stored = by_session.scan(scores, files).filter(self._is_ours, col("session_key").is_in(keys.implode()))
        return stored.select(_READ).collect()

    def _units(self, sessions: pl.DataFrame, stored: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        """A row for each check on each session, with `is_due`; and the units of checks that a case no longer has."""
        sessions = sessions.select("session_key", "fingerprint", "chance", is_drawn=col("draw") < col("chance"))
        units = self.evaluation.units(sessions.with_row_index("place"), self.cases)
        if stored.is_empty():
            return units.with_columns(is_due="is_drawn"), stored.select(UNIT)
        broke = col("status").eq_missing("error") & (col("scored_ns") < self.retry_before_ns)
        had = stored.select(*STATE, broke=broke).group_by(STATE).agg(col("broke").any())
        units = units.join(had, on=STATE, how="left", nulls_equal=True).with_columns(
            is_due=pl.coalesce("broke", "is_drawn")
        )
        if self.cases is None:
            return units, had.select(UNIT).clear()
        # A case's checks are scored together, since a judge depends on the others.
        dropped = had.join(units, on=UNIT[:2], how="semi").join(units, on=UNIT, how="anti").select(UNIT)
        edited = dropped.select(UNIT[:2]).unique().with_columns(was_edited=True)
        has_changed = (col("is_due") | col("was_edited").fill_null(False)).any().over(UNIT[:2])
        units = units.join(edited, on=UNIT[:2], how="left")
        return units.with_columns(is_due=col("is_due") | ((col("layer") == "judge") & has_changed)), dropped

    def _weights(self, stored: pl.DataFrame, units: pl.DataFrame) -> pl.DataFrame:
        """For sampled scores that are current, the `least` weight: that of the largest sample that has covered them."""
        rows = stored.filter(col("weight") > 1).select(*STATE, "trace_id", "weight")
        if rows.is_empty():
            return rows.with_columns(least="weight")
        sampled = rows.lazy().unique().join(units.lazy().select(*STATE, "chance"), on=STATE, nulls_equal=True)
        weighed = self.evaluation.with_weight(sampled, "least")
        return weighed.with_columns(least=pl.min_horizontal("least", "weight")).collect()

    def _commit(self, units: pl.DataFrame, gone: pl.DataFrame, fresh: pl.DataFrame) -> None:
        scores = self.store.scores
        with scores.lock:
            fresh = fresh.filter(~col("session_key").is_in(sessions_forgotten(self.store, self.listed_ns)))
            # Stamped under the lock, and each apart, so that an export can go on from the last stamp that it sent.
            fresh = fresh.with_columns(scored_ns=time.time_ns() + pl.int_range(pl.len()))
            if files := by_session.holding(scores.refresh(), "session_key", units["session_key"]):
                fresh = self._merged(by_session.scan(scores, files).collect(), units, gone, fresh)
            by_session.swap(scores, files, fresh)

    def _merged(
        self, stored: pl.DataFrame, units: pl.DataFrame, gone: pl.DataFrame, fresh: pl.DataFrame
    ) -> pl.DataFrame:
        """The rows that replace those of some files."""
        current, subject = units.select("session_key", current="fingerprint").unique(), [*STATE, "trace_id"]
        marked = stored.join(current, on="session_key", how="left", maintain_order="left").join(
            gone.unique().with_columns(is_gone=True), on=UNIT, how="left", nulls_equal=True, maintain_order="left"
        )
        # A score of another state of the session is stale, unless it is so new that ours may be the older state.
        is_other = (col("fingerprint") != col("current")).fill_null(False)
        goes = pl.when(is_other).then(col("scored_ns") < self.listed_ns).otherwise(col("is_gone").is_not_null())
        rows = pl.concat([marked.filter(~(self._is_ours & goes)).select(fresh.columns), fresh])
        # An error that is tried again keeps the weight of the sample that drew it.
        ours = stored.filter(self._is_ours).select(_READ)
        retried = ours.join(gone, on=UNIT, how="semi", nulls_equal=True).select(*subject, least="weight")
        least = pl.concat([self._weights(ours, units).drop("weight"), retried]).group_by(subject).min()
        rows = rows.join(least, on=subject, how="left", nulls_equal=True, maintain_order="left")
        is_lower = self._is_ours & (col("least") < col("weight"))
        return rows.with_columns(weight=pl.when(is_lower).then("least").otherwise("weight")).drop("least")
