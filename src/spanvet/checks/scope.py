"""The columns that a check sees: a chunk of sessions, cut into subjects."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import polars as pl

from spanvet.sessions.objects import duration_ms
from spanvet.store.cache import Cache

if TYPE_CHECKING:
    from spanvet.checks.judges.panel import Panel

col = pl.col
Level = Literal["step", "trace", "session"]
Kind = Literal["agent", "model", "tool", "retrieval", "step"]
_TOTALS = ["input_tokens", "output_tokens", "cost_usd"]
_TRACE_FACTS = ["complete", "tools_known", "resource", "attributes", "service_version"]


def named(name: pl.Expr, patterns: Sequence[str]) -> pl.Expr:
    """Whether a name is one of `patterns`, in which `*` stands for any text."""
    if not any("*" in pattern for pattern in patterns):
        return name.is_in(list(patterns))
    options = (".*".join(re.sub(r"([\\.+?()|\[\]{}^$#&~-])", r"\\\1", part) for part in p.split("*")) for p in patterns)
    return name.str.contains(f"(?s)^(?:{'|'.join(options)})$")


def attribute(key: str) -> pl.Expr:
    """On subjects: the text of an attribute of their spans or, failing that, of their resource."""
    path = "$['" + key.replace("\\", "\\\\").replace("'", "\\'") + "']"
    return pl.coalesce(col(source).str.json_path_match(path) for source in ("attributes", "resource"))


@dataclass(frozen=True)
class Scope:
    """All frames have the columns of the `items` table (see store/schemas.py) and `duration_ms`, in stored order.

    `items` has every item of the subjects' sessions, and maybe of others. `row` numbers them, so that of two items
    in one session the one with the lower `row` came first.

    `subjects` has the session, trace or step items that get a verdict, numbered by `subject`. A step also has its
    trace's `complete`, `tools_known` and attributes. Where `complete` is false, spans are missing; where
    `tools_known` is false, there were tool calls that the spans don't show.
    """

    level: Level
    items: pl.DataFrame
    subjects: pl.DataFrame
    agents: tuple[Sequence[str], ...] = field(default=())
    excusing: Literal["pass", "fail"] = "pass"  # the verdict that raises no alarm; the other inside `not` and `when`
    cache: Cache | None = None  # the store's, for answers that are costly to get
    panel: Panel | None = None  # the judges' models
    # For each answer that a judge got: the session's key, the subject, the model's version and the cost.
    receipts: list[tuple[int, int, str, float | None]] = field(default_factory=list)

    @classmethod
    def of(
        cls, items: pl.DataFrame, level: Level, names: Sequence[str] | None = None, kind: Kind | None = None
    ) -> Scope:
        """`items` comes from `prepared`."""
        subjects = items.filter(col("item") == level)
        if level == "trace":
            subjects = _turns(subjects)
        elif level == "step":
            subjects = subjects.filter(named(col("name"), names)) if names else subjects
            subjects = subjects.filter(col("kind") == kind) if kind else subjects
            traces = items.filter(col("item") == "trace").select("trace_key", *_TRACE_FACTS)
            subjects = subjects.drop(_TRACE_FACTS).join(traces, on="trace_key", maintain_order="left")
        return cls(level, items, subjects.with_columns(subject=col("row")))

    def without(self, subjects: pl.Series) -> Scope:
        return (
            replace(self, subjects=self.subjects.filter(~col("subject").is_in(subjects.implode())))
            if len(subjects)
            else self
        )

    def of_agent(self, names: Sequence[str]) -> Scope:
        return replace(self, agents=(*self.agents, names))

    def within(self, items: pl.DataFrame) -> pl.DataFrame:
        """Those of some trace or step items that lie in a subject, with its `subject`. A step holds its sub-steps."""
        if self.level != "step":
            key = ["session_key"] if self.level == "session" else ["session_key", "turn"]
            return items.join(self.subjects.select(*key, "subject"), on=key, maintain_order="left")
        return items.join(self._descendants, on=["trace_key", "step"], maintain_order="left")

    @cached_property
    def _descendants(self) -> pl.DataFrame:
        links = self.items.select("trace_key", child="step", step="parent_step").drop_nulls()
        found = [self.subjects.select("subject", "trace_key", "step")]
        while not found[-1].is_empty():
            found.append(found[-1].join(links, on=["trace_key", "step"]).select("subject", "trace_key", step="child"))
        return pl.concat(found)

    def _steps(self, where: pl.Expr) -> pl.DataFrame:
        return self.within(self.items.filter(where, *(named(col("agent"), names) for names in self.agents)))

    @cached_property
    def steps(self) -> pl.DataFrame:
        """The steps in each subject; under `agent`, that agent's."""
        return self._steps(col("item") == "step")

    @cached_property
    def tool_calls(self) -> pl.DataFrame:
        """`input` is the arguments as JSON (an object if their names are known) and `output` the result.

        Call A is known to precede call B if A.ended_ns <= B.began_ns, with `position` breaking ties. If neither
        precedes the other, they are parallel. `failed` is NULL if unknown.
        """
        return self._steps(col("kind") == "tool")

    @cached_property
    def model_calls(self) -> pl.DataFrame:
        return self._steps(col("kind") == "model")

    @cached_property
    def replies(self) -> pl.DataFrame:
        """What a check on text reads: `output` is each turn's final reply, or a step's output, and NULL if unknown.

        `input` is the user's text, or the step's input. Under `agent`, a reply is the last that this agent's model
        said in a turn or, with no model call, what the agent returned. Turns with neither are left out.
        """
        if self.level == "step":
            return self.subjects
        turns = self.within(self.items.filter(col("item") == "trace", ~col("continued")))
        if not self.agents:
            return turns
        is_model = col("kind") == "model"
        speakers = self._steps(is_model | (col("kind") == "agent")).filter(is_model | ~is_model.any().over("trace_key"))
        said = speakers.group_by("trace_key").agg(col("output").drop_nulls().last(), col("span_id").last())
        return turns.drop("output", "span_id").join(said, on="trace_key", maintain_order="left")

    def is_cut(self, text: pl.Expr) -> pl.Expr:
        """On `replies`: whether a part of this text may not have been recorded."""
        in_turn = col("trace_key").is_in(self.items.filter("truncated")["trace_key"].implode())
        suspect = pl.when(col("truncated") if self.level == "step" else in_turn).then(text)
        return suspect.str.contains("…", literal=True).fill_null(False)


def _turns(traces: pl.DataFrame) -> pl.DataFrame:
    """The last trace of each turn, with the start and the totals of the whole turn."""
    if not traces["continued"].any():
        return traces
    turn = ["session_key", "turn"]
    is_known = {name: (col(name).is_not_null() | (col("shape") == "tool")).all().over(turn) for name in _TOTALS}
    whole = traces.with_columns(
        *(pl.when(known).then(col(name).sum().over(turn)).alias(name) for name, known in is_known.items()),
        col("start_ns").min().over(turn),
        col("complete", "tools_known").all().over(turn),
    )
    return whole.with_columns(duration_ms()).filter(~col("continued"))


def prepared(items: pl.LazyFrame, *, with_text: bool) -> pl.DataFrame:
    """Stored items, ready for `Scope.of`."""
    if not with_text:
        items = items.with_columns(input=pl.when(col("kind") == "tool").then("input"), output=pl.lit(None, pl.String))
    return items.filter(~col("hidden")).with_columns(duration_ms()).with_row_index("row").collect().rechunk()
