"""A queue for a client that reads ahead, and that may send a request twice when the first got no answer."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from dataclasses import replace

import polars as pl

from spanvet.labels import records, verdicts
from spanvet.labels.drawing import Plan
from spanvet.labels.queue import _CLAIM_SECONDS, Answer, Item, Queue
from spanvet.labels.records import Label
from spanvet.store import Store

col = pl.col


class Sitting(Queue):
    """It works out the queue's state again only when labels or sessions have changed."""

    def __init__(self, store: Store, plan: Plan, labeller: str) -> None:
        super().__init__(store, plan, labeller)
        self._known: tuple[object, tuple[pl.DataFrame, pl.DataFrame]] | None = None

    def first_open(self, besides: Collection[int] = ()) -> int | None:
        """The position to label next, if possible one that nobody else holds. It changes nothing."""
        waiting = self._state()[1].filter(self._is_open(), ~col("position").is_in(list(besides)))["position"]
        claims = self._store.read_state("claims")
        taken = [
            claim["position"]
            for key, claim in claims.items()
            if key.startswith(self.plan.queue_id) and not self._is_own(key) and claim["until"] > time.time()
        ]
        free = waiting if self.plan.labellers > 1 else waiting.filter(~waiting.is_in(taken))
        return next(iter(waiting if free.is_empty() else free), None)

    def ahead(self, held: Collection[int]) -> Item | None:
        """The item after those that the client holds. For a while, none of them is offered to others."""
        records.require_writable(self._store)
        self._state()
        with self._store.lock("claims"):
            position, now = self.first_open(held), time.time()
            claims = self._store.read_state("claims")
            claims = {key: claim for key, claim in claims.items() if claim["until"] > now and not self._is_own(key)}
            for one in filter(None, [*held, position]):
                claims[f"{self._claimant}\n{one}"] = {"position": one, "until": now + _CLAIM_SECONDS}
            self._store.write_state("claims", claims)
        return None if position is None else self.item(position)

    def answer_once(self, position: int, subject: str, verdict: str, note: str, modes: Iterable[str]) -> Answer:
        """`answer`, except that one that repeats this person's standing label is not stored again."""
        said = records.verdict_of(verdict), records.text_of("note", note, records.MAX_NOTE), records.modes_of(modes)
        records.require_writable(self._store)
        with self._store.labels.lock:
            own = self._state()[0].filter(subject=subject, labeller=self.labeller).tail(1)
            if own.select("queue", "position", "verdict", "note", "modes").rows() == [(self.name, position, *said)]:
                return self._answer_of(own)
            answer = self.answer(position, verdict, note, said[2], subject=subject)
        if answer.judge or self.plan.check == records.OVERALL:
            return answer
        # The check may have scored the item since the queue was drawn.
        own = self._state()[0].filter(label_id=answer.label.label_id)
        verdicts.keep_scores(self._store, self._store.items(), own)
        return replace(answer, judge=verdicts.last_on(self._store, self.plan.check, subject))

    def last_answer(self) -> Answer | None:
        own = self._state()[0].filter(queue=self.name, labeller=self.labeller).tail(1)
        return None if own.is_empty() else self._answer_of(own)

    def recorded(self, label_id: str) -> Label | None:
        """One of this person's answers here, even if it is withdrawn."""
        own = records.scan(self._store.labels).filter(label_id=label_id, queue=self.name, labeller=self.labeller)
        return next(map(Label.of, own.collect().iter_rows(named=True)), None)

    def withdraw(self, label: Label) -> None:
        """Does nothing if it is withdrawn already."""
        with self._store.labels.lock:
            if label.label_id in self._state()[0]["label_id"]:
                records.undo(self._store, label.label_id, self.labeller)

    @property
    def _claimant(self) -> str:
        return f"{self.plan.queue_id} {self.labeller}"

    def _is_own(self, key: str) -> bool:
        return key.partition("\n")[0] == self._claimant

    def _answer_of(self, own: pl.DataFrame) -> Answer:
        label = Label.of(own.row(0, named=True))
        return Answer(label, verdicts.last_on(self._store, self.plan.check, label.subject))

    def _state(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        items, labels = self._store.items().refresh(), self._store.labels
        stamp = items.folder, items.version, labels.exists() and labels.refresh().version
        if self._known is None or self._known[0] != stamp:
            self._known = stamp, super()._state()
        return self._known[1]
