"""Runs checks on the items of some sessions, and gives rows of scores. It neither reads nor writes stored ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from spanvet.checks import chances, redacted, together
from spanvet.checks.base import LAYERS, SKIPPED, Check, verdicts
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


@dataclass(frozen=True)
class Evaluation:
    items: pl.LazyFrame
    checks: Sequence[Check]
    of_cases: bool = False
    run_id: str | None = None
    panel: Panel | None = None
    cache: Cache | None = None
    redaction: Kept | None = None  # the store's rules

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
        return self.scores(self.units(sessions), SCORES.to_frame().lazy()).filter(col("status").is_not_null())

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

    def scores(self, due: pl.DataFrame, current: pl.LazyFrame) -> pl.DataFrame:
        """The rows for some `units` with their `chance`. `current` has the scores of the same cases' other checks."""
        found = [SCORES.to_frame()]
        by_check = {int(index): units for (index,), units in due.partition_by("check", as_dict=True).items()}
        with_text = any(self.checks[index].needs_text() for index in by_check)
        wanted = self.items.filter(col("session_key").is_in(due["session_key"].unique().implode()))
        items = prepared(wanted, with_text=with_text)
        sessions = items.filter(col("item") == "session").select(
            "session_key", "service", "session_id", "start_ns", is_cut=col("weight").is_null()
        )

        def scope_of(items: pl.DataFrame, check: Check) -> Scope:
            return replace(Scope.of(items, check.level, check.step, check.kind), cache=self.cache)

        scopes: dict[str, Scope] = {}
        asking: list[tuple[Check, Scope, pl.DataFrame]] = []
        work = together.by_form(self.checks, dict(sorted(by_check.items())))
        for check, units in sorted(work, key=lambda pair: LAYERS.index(pair[0].own_layer)):
            if units["session_key"].n_unique() < len(sessions):
                scope = scope_of(items.filter(col("session_key").is_in(units["session_key"].implode())), check)
            else:  # checks at one level share their frames
                key = repr((check.level, check.step, check.kind))
                scope = scopes[key] = scopes.get(key) or scope_of(items, check)
            if self.of_cases and check.own_layer == "judge" and not check.always:
                cheaper = pl.concat([current.collect(), *found], how="diagonal").filter(
                    col("layer") != "judge", col("status") == "fail"
                )
                spared = units.join(cheaper, on=UNIT[:2], how="semi")
                units = units.join(spared, on=UNIT[:2], how="anti")
                skipped = verdicts(scope.subjects, SKIPPED, pl.lit("a cheaper check already failed"))
                found.append(self._rows(check, scope, skipped, spared, sessions))
                scope = scope.without(scope.subjects.join(units, on="session_key", how="anti")["subject"])
            if judges_in([check]):
                scope = replace(scope, panel=self.panel, receipts=[])
            if scope.panel and check.own_layer == "judge":
                asking.append((check, scope, units))
            else:
                found.append(
                    self._rows(check, scope, redacted.verdicts_on(check, scope, self.redaction), units, sessions)
                )
        if asking and self.panel:  # side by side, since a case with a gold answer has a check of its own
            model = require_models([asking[0][0]])[0]
            ruled = self.panel.each(model, lambda one: redacted.verdicts_on(one[0], one[1], self.redaction), asking)
            found += [
                self._rows(check, scope, rulings, units, sessions)
                for (check, scope, units), rulings in zip(asking, ruled, strict=True)
            ]
        return (
            pl.concat(found, how="diagonal_relaxed")
            .with_columns(run_id=pl.lit(self.run_id, pl.String))
            .select(SCORES.names())
            .cast(SCORES)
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
            units.select(*STATE, "chance", "layer")
            .join(sessions, on="session_key")
            .join(subjects.join(found, on="subject"), on="session_key", how="left")
            .with_columns(level=pl.lit(check.level), start_ns=pl.coalesce("subject_ns", "start_ns"))
            .sort("start_ns", "subject")
        )
        rows = self.with_weight(rows.lazy(), "weight").collect()
        if check.level != "session" and check.looks_back():
            # A dropped turn may excuse a failure. The passes alone would make a rate of 100%, so none has a weight.
            is_open = col("is_cut") & (col("status") == "fail")
            rows = rows.with_columns(
                status=pl.when(is_open).then(pl.lit("unknown")).otherwise("status"),
                score=pl.when(~is_open).then("score"),
                reason=pl.when(is_open)
                .then(col("reason") + ", but sampling may have dropped an earlier turn")
                .otherwise("reason"),
                weight=pl.when(~col("is_cut") | self.of_cases).then("weight"),
            )
        return rows.drop("subject", "subject_ns", "is_cut")
