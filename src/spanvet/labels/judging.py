"""Runs a check on the labelled subjects alone, so that trying a rubric costs no more than that."""

from __future__ import annotations

from contextlib import closing

import polars as pl

from spanvet.checks.base import Check
from spanvet.checks.evaluation import Evaluation
from spanvet.checks.judges import require_models
from spanvet.checks.judges.judging import current
from spanvet.checks.judges.panel import Panel
from spanvet.checks.judges.rubric import least_cap
from spanvet.errors import SpanvetError
from spanvet.ingest.redaction import kept_by
from spanvet.labels import subjects, verdicts
from spanvet.spending import CapReachedError
from spanvet.store import Store
from spanvet.store.banned import holding_off_forget
from spanvet.store.table import Table
from spanvet.wording import dollars

col = pl.col
_SESSIONS_AT_ONCE = 200


def judge_missing(store: Store, items: Table, check: Check, labelled: pl.DataFrame) -> None:
    """Keeps a verdict of this version for each subject that labels are about, as it is now. `scores` is untouched."""
    known = verdicts.kept(store, check.name).filter(col("status") != "error", check_version=check.version)
    due = subjects.located(items, labelled).filter(level=check.level).unique("subject").sort("start_ns", "subject")
    due = due.join(known, on="subject", how="anti", maintain_order="left")
    terms, models = current(), [] if due.is_empty() else require_models([check])
    cap = least_cap(models) if terms.max_cost_usd is None else terms.max_cost_usd
    if terms.on_estimate:
        dry = Panel(store, None, is_dry=True)
        _judge(store, items, check, due if models else due.clear(), dry)
        terms.on_estimate(dry.estimate(), cap if models else None)
    terms.panel = Panel(store, cap, terms.panel)
    try:
        with closing(terms.panel):
            _judge(store, items, check, due, terms.panel)
    except CapReachedError:
        raise SpanvetError(
            f"The judges' spending cap of {dollars(cap or 0)} was reached before every labelled item was judged. "
            "What was paid for is kept: repeat the command to go on, or raise --max-judge-cost."
        ) from None


def _judge(store: Store, items: Table, check: Check, due: pl.DataFrame, panel: Panel) -> None:
    keys, place = due["session_key"].unique(maintain_order=True), ["session_key", "trace_id", "step"]
    # A session's label names its first trace, and its score none.
    due = due.select(*place, "subject").with_columns(
        trace_id=pl.when(pl.lit(check.level != "session")).then("trace_id")
    )
    for start in range(0, len(keys), _SESSIONS_AT_ONCE):
        with holding_off_forget(store, check.version):
            stored = subjects.of_sessions(items.refresh(), keys.slice(start, _SESSIONS_AT_ONCE)).collect().lazy()
            evaluation = Evaluation(
                stored, [check], panel=panel, cache=store.cache, redaction=kept_by(store), only=due.select(place)
            )
            found = evaluation.of_all().join(due, on=place, nulls_equal=True)
            if not panel.is_dry:
                verdicts.keep(store, found)
