"""A queue as one person works through it."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import polars as pl

from spanvet.errors import SpanvetError
from spanvet.labels import records, subjects, verdicts
from spanvet.labels.drawing import Plan, plans
from spanvet.labels.records import Label
from spanvet.labels.verdicts import IS_SETTLED, Verdict
from spanvet.sessions.objects import Session, sessions_of
from spanvet.store import Store
from spanvet.store.table import Table

col = pl.col
_CLAIM_SECONDS = 15 * 60
_IS_UNSETTLED = col("human").is_in(["skip", "tie"])


@dataclass(frozen=True)
class Item:
    """What to show. It holds nothing of the judge's, and nothing of other people's."""

    position: int  # from 1
    subject: str  # names exactly what is shown: give it to `answer`
    level: str
    session: Session
    turn: int | None  # below the session level: the one to judge
    trace_id: str | None  # at the step level, with `step`: the one to judge
    step: int | None
    own: Label | None  # this person's standing label on it
    has_grown: bool  # it was answered before, when it had fewer turns

    @property
    def focus(self) -> str:
        """What the verdict is to be about, in words."""
        steps = (step for step in self.session.steps if (step.trace_id, step.step) == (self.trace_id, self.step))
        if step := next(steps, None):
            return f"the {step.kind} step {step.name} in turn {self.turn}"
        return "the whole session" if self.level == "session" else f"turn {self.turn}"


@dataclass(frozen=True)
class Progress:
    size: int
    done: int  # with a pass or a fail, from as many people as are asked
    skipped: int  # nobody could tell, people are tied, or its spans are gone
    left: int  # for this person
    own: int  # this person's answers


@dataclass(frozen=True)
class Answer:
    label: Label
    judge: Verdict | None  # shown only now, and None if no judge has seen the item


def state(store: Store, items: Table, plan: Plan, labels: pl.DataFrame) -> pl.DataFrame:
    """A queue's items in order, each as the subject that it is now, with what people say of that.

    `labels` are the check's standing ones. `answered_by` lists those who were asked through a queue of this kind: a
    label given beside the judge's verdict, or on an item that someone picked, does not answer a random one.
    """
    queued = records.scan(store.queued).filter(queue_id=plan.queue_id).sort("position").collect()
    now = subjects.located(items, queued).drop("weight")
    rows = queued.select("position", "weight", was="subject").join(now, on="was", how="left", maintain_order="left")
    rows = rows.with_columns(subject=pl.coalesce("subject", "was"))
    alike = [name for name, other in plans(store).items() if other.kind == plan.kind == "random" or name == plan.name]
    answers = labels.filter(col("queue").is_in(alike)).group_by("subject").agg(answered_by=col("labeller").unique())
    reached = labels.filter(queue=plan.name)["position"]
    return (
        rows.join(answers, on="subject", how="left", maintain_order="left")
        .join(records.settled(labels).select("subject", "human"), on="subject", how="left", maintain_order="left")
        .with_columns(
            col("answered_by").fill_null([]),
            human=pl.when(col("answered_by").is_not_null()).then("human"),
            was_answered=col("position").is_in(reached.implode()),
        )
    )


def row_at(rows: pl.DataFrame, position: int, name: str) -> dict[str, Any]:
    """`rows` come from `state`."""
    if not 1 <= position <= len(rows):
        raise SpanvetError(f"The queue {name} has the items 1 to {len(rows)}, and no item {position}.")
    row = rows.row(position - 1, named=True)
    if row["session_key"] is None:
        raise SpanvetError(f"The store has no spans for item {position} of the queue {name}.")
    return row


class Queue:
    """Each call sees what others have done since the last. Nothing is lost by stopping at any point."""

    def __init__(self, store: Store, plan: Plan, labeller: str) -> None:
        self.plan, self.labeller, self._store = plan, labeller, store
        self._known: tuple[object, pl.DataFrame, pl.DataFrame] | None = None

    @property
    def name(self) -> str:
        return self.plan.name

    def next(self, held: Collection[int] = ()) -> Item | None:
        """The first item that this person is still needed for, or None. For a while it is not offered to others.

        A client that reads ahead gives the positions that it has `held`, which are then kept from others too.
        """
        self._state()  # is worked out before others have to wait for the lock
        with self._store.lock("claims") if self._store.writable else nullcontext():
            position, until = self.first_open(held), time.time() + _CLAIM_SECONDS
            own = {"queue_id": self.plan.queue_id, "labeller": self.labeller, "until": until}
            if self._store.writable:
                claims = [*self._others_claims(), own | {"positions": list(filter(None, [*held, position]))}]
                self._store.write_state("claims", {"claims": claims})
        return None if position is None else self.item(position)

    def first_open(self, besides: Collection[int] = ()) -> int | None:
        """The position that `next` would give, if possible one that nobody else holds. It changes nothing."""
        waiting = self._state()[1].filter(self._is_open(), ~col("position").is_in(list(besides)))["position"]
        taken = [n for one in self._others_claims() if one["queue_id"] == self.plan.queue_id for n in one["positions"]]
        free = waiting if self.plan.labellers > 1 else waiting.filter(~waiting.is_in(taken))
        return next(iter(waiting if free.is_empty() else free), None)

    def item(self, position: int) -> Item:
        """One item, to look at again or to change its answer."""
        labels, rows = self._state()
        return self._item(row_at(rows, position, self.name), labels)

    def open_items(self) -> list[Item]:
        """All that this person is still needed for."""
        labels, rows = self._state()
        return [self._item(row, labels) for row in rows.filter(self._is_open()).iter_rows(named=True)]

    def answer(
        self,
        position: int,
        verdict: str | bool,
        note: str | None = None,
        modes: str | Iterable[str] = (),
        *,
        subject: str | None = None,
    ) -> Answer:
        """Stores `pass`, `fail` or `skip`, unless it repeats this person's standing answer.

        With the item's `subject`, turns that came since are not taken as seen.
        """
        if (given := records.verdict_of(verdict)) is None:
            raise SpanvetError("An answer needs a verdict: pass, fail or skip.")
        said = {
            "queue": self.name,
            "position": position,
            "verdict": given,
            "note": records.text_of("note", note, records.MAX_NOTE),
            "modes": records.modes_of(modes),
        }
        records.require_writable(self._store)
        with self._store.labels.lock:
            labels, rows = self._state()
            row = row_at(rows, position, self.name) | said
            own = labels.filter(subject=subject or row["subject"], labeller=self.labeller).tail(1)
            if own.select(*said).to_dicts() == [said]:
                return self._answer(Label.of(own.row(0, named=True)))
            if subject not in (None, row["subject"]):
                raise SpanvetError("The session has changed since it was shown. Read it again.")
            row |= {"check_name": self.plan.check, "source": "queue", "labeller": self.labeller}
            (label,) = records.write(self._store, [row])
        if (answer := self._answer(label)).judge or self.plan.check == records.OVERALL:
            return answer
        # The check may have scored the item since the queue was drawn.
        verdicts.keep_scores(self._store, self._store.items(), records.frame(self._store.labels, [row]))
        return self._answer(label)

    def last_answer(self) -> Answer | None:
        """This person's, in this queue."""
        own = self._state()[0].filter(queue=self.name, labeller=self.labeller)
        return self._answer(Label.of(own.row(-1, named=True))) if len(own) else None

    def recorded(self, label_id: str) -> Label | None:
        """One of this person's answers here, even if it is withdrawn."""
        own = records.scan(self._store.labels).filter(label_id=label_id, queue=self.name, labeller=self.labeller)
        return next(map(Label.of, own.collect().iter_rows(named=True)), None)

    def withdraw(self, label: Label) -> None:
        """Does nothing if it is withdrawn already."""
        records.require_writable(self._store)
        with self._store.labels.lock:
            if label.label_id in self._state()[0]["label_id"]:
                records.undo(self._store, label.label_id, self.labeller)

    def undo(self) -> Item | None:
        """Withdraws this person's last answer here, and gives its item again, with that answer as `own`."""
        labels, rows = self._state()
        if (last := self.last_answer()) is None:
            return None
        self.withdraw(last.label)
        return self._item(row_at(rows, last.label.position or 0, self.name), labels)

    def progress(self) -> Progress:
        rows = self._state()[1]
        is_asked = col("answered_by").list.len() >= self.plan.labellers
        counts = rows.select(
            size=pl.len(),
            done=(IS_SETTLED & is_asked).sum(),
            skipped=(_IS_UNSETTLED | (col("session_key").is_null() & col("human").is_null())).sum(),
            left=self._is_open().sum(),
            own=col("answered_by").list.contains(self.labeller).sum(),
        )
        return Progress(*counts.row(0))

    def skipped(self) -> list[int]:
        """The positions that were answered but not settled. Each widens a corrected rate until it is."""
        return self._state()[1].filter(_IS_UNSETTLED)["position"].to_list()

    def _state(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The check's standing labels and the queue's `state`, worked out again when labels or sessions change."""
        items, table = self._store.items().refresh(), self._store.labels
        stamp = items.folder, items.version, table.exists() and table.refresh().version
        if self._known is None or self._known[0] != stamp:
            labels = records.standing(self._store, col("check_name") == self.plan.check)
            self._known = stamp, labels, state(self._store, items, self.plan, labels)
        return self._known[1:]

    def _others_claims(self) -> list[dict[str, Any]]:
        """Those that still hold, in all queues, but for this person's in this one."""
        claims, own = self._store.read_state("claims").get("claims", []), (self.plan.queue_id, self.labeller)
        return [one for one in claims if one["until"] > time.time() and (one["queue_id"], one["labeller"]) != own]

    def _answer(self, label: Label) -> Answer:
        return Answer(label, verdicts.last_on(self._store, self.plan.check, label.subject))

    def _is_open(self) -> pl.Expr:
        is_wanted = (col("answered_by").list.len() < self.plan.labellers) | _IS_UNSETTLED
        is_new = ~col("answered_by").list.contains(self.labeller)
        return (col("session_key").is_not_null() & is_new & is_wanted).fill_null(False)

    def _item(self, row: dict[str, Any], labels: pl.DataFrame) -> Item:
        stored = subjects.of_sessions(self._store.items(), pl.Series([row["session_key"]])).collect()
        own = labels.filter(subject=row["subject"], labeller=self.labeller).tail(1)
        return Item(
            row["position"],
            row["subject"],
            row["level"],
            next(sessions_of(stored)),
            row["turn"],
            None if row["level"] == "session" else row["trace_id"],
            row["step"],
            next(map(Label.of, own.iter_rows(named=True)), None),
            has_grown=row["was_answered"] and not row["answered_by"],
        )
