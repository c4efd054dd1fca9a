"""The playground's orders, which `confined` carries out. Each first gives its cost, unless that is agreed or nil."""

from __future__ import annotations

from dataclasses import dataclass

from spanvet.checks import Check
from spanvet.checks.judges import JudgeModel, judges_in
from spanvet.config import Config
from spanvet.embeddings import Embeddings
from spanvet.errors import SpanvetError
from spanvet.models import ChatModel
from spanvet.playground import calls, rerun, trying
from spanvet.spending import Bill
from spanvet.store import Store
from spanvet.store.files import Address
from spanvet.web import drafts


@dataclass(frozen=True)
class Order:
    store: Address
    yaml: str
    judge: JudgeModel | None
    embeddings: Embeddings | None
    is_agreed: bool

    def _checks(self) -> list[Check]:
        checks = drafts.read(self.yaml, Config(judge=self.judge, embeddings=self.embeddings))
        if judges_in(checks) and self.judge is None:
            raise SpanvetError(
                "A judge here asks only the model that the server's config names, and it names none. Add one:\n"
                "  judge: {model: gpt-5-mini}"
            )
        return checks

    def try_on(self, keys: list[int]) -> trying.Outcome | Bill:
        store, checks = Store(self.store), self._checks()
        if not self.is_agreed and (bill := trying.estimate(store, checks, keys)).calls:
            return bill
        return trying.try_checks(store, checks, keys)

    def run_again(self, call: calls.StoredCall, model: ChatModel, edits: dict[int, str]) -> rerun.Outcome | Bill:
        again = rerun.Rerun(Store(self.store), call, model, edits, self._checks() if self.yaml.strip() else [])
        return again.run() if self.is_agreed else again.estimate()
