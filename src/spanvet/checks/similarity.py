"""How close a reply is to gold answers or to the question: in its spelling, or in its meaning."""

from __future__ import annotations

from typing import Literal

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from spanvet.checks import values
from spanvet.checks.base import ERROR, verdicts
from spanvet.checks.scope import Scope
from spanvet.checks.text.rule import HOLDS, TEXT, TextRule, Turns
from spanvet.checks.text.words import Phrases, plain
from spanvet.embeddings import Embeddings
from spanvet.endpoints import EndpointError
from spanvet.errors import SpanvetError

col = pl.col
_TEXTS_AT_ONCE = 2048


class _Similarity(TextRule):
    turns: Turns = "last"
    """Which of a session's turns must pass."""
    min_score: float = Field(gt=0, le=1)
    """The least similarity that passes."""

    def _scored(self, texts: pl.DataFrame, scores: np.ndarray, names: list[str]) -> pl.DataFrame:
        """`scores` has a row for each text, and a column for each of the things in `names`. The closest counts."""
        closest = pl.Series(names).gather(np.nan_to_num(scores).argmax(axis=1))
        best = pl.Series(scores.max(axis=1), dtype=pl.Float64).fill_nan(None).clip(0, 1).round(6)
        texts = texts.with_columns(score=pl.when(TEXT.is_not_null()).then(best), closest=closest)
        short = pl.when(HOLDS).then(pl.lit("")).otherwise(pl.lit(f", below {self.min_score:g}"))
        shown = (col("score") * 1000 + 1e-6).floor().truediv(1000).round(3)  # never rounded up to the threshold
        return texts.with_columns(holds=col("score") >= self.min_score).with_columns(
            said=pl.format("has a similarity of {} to {}{}", shown, "closest", short)
        )


class StringSimilarity(_Similarity):
    """The reply must be spelled almost like a gold answer."""

    type: Literal["string_similarity"] = "string_similarity"
    to: Phrases | None = None
    """The gold answer, or several, of which the closest counts. By default the case's."""
    min_score: float = Field(0.8, gt=0, le=1)
    """The least similarity that passes."""
    unit: Literal["characters", "words"] = "characters"
    """Compare characters, by their edit distance, or words, by the longest sequence in common."""
    case_sensitive: bool = False
    """Tell upper case from lower."""

    def gold_field(self) -> str | None:
        return None if self.to else "to"

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        from rapidfuzz.distance import Indel, Levenshtein
        from rapidfuzz.process import cdist

        units = plain(TEXT.fill_null(""), case_sensitive=self.case_sensitive)
        units = units.str.extract_all(r"\w+") if self.unit == "words" else units
        replies, gold = (
            frame.select(units).to_series().to_list() for frame in (texts, pl.DataFrame({"text": self.to}))
        )
        scorer = Indel.normalized_similarity if self.unit == "words" else Levenshtein.normalized_similarity
        return self._scored(texts, cdist(replies, gold, scorer=scorer), [values.shown(text) for text in self.to or ()])


class Similarity(_Similarity):
    """The reply must mean much the same as a gold answer, or be about the question: the cosine of their embeddings."""

    default_layer = "facts"
    may_be_slow = True
    type: Literal["similarity"] = "similarity"
    to: Phrases | None = None
    """The gold answer, or several, of which the closest counts. By default the case's."""
    to_question: bool = False
    """In place of `to`: compare each reply with its turn's input."""
    embeddings: Embeddings | None = Field(None, exclude=True)
    """By default the config's `embeddings`."""

    @model_validator(mode="after")
    def _one_target(self) -> Similarity:
        if self.to and self.to_question:
            raise ValueError("give either `to`, with gold answers, or `to_question: true`")
        if self.to_question and self.of == "input":
            raise ValueError("`to_question` with `of: input` would compare the input with itself")
        return self

    def gold_field(self) -> str | None:
        return None if self.to or self.to_question else "to"

    def depends_on(self) -> str:
        return self.embeddings.identity if self.embeddings else ""

    def calls_endpoint(self) -> bool:
        return not (self.embeddings and self.embeddings.local) or super().calls_endpoint()

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        try:
            return super().evaluate(scope)
        except EndpointError as error:
            return verdicts(scope.subjects, ERROR, pl.lit(f"no embeddings: {error}"))

    def read(self, texts: pl.DataFrame, scope: Scope) -> pl.DataFrame:
        if self.embeddings is None:
            raise SpanvetError(
                f"The check {self.name!r} needs an embedding model. Name one in the config or in the check:\n"
                "  embeddings: {model: text-embedding-3-small}    # OpenAI's, or that of a `base_url`\n"
                "  embeddings: {local: Xenova/all-MiniLM-L6-v2}   # on this machine, with spanvet[local]"
            )
        is_asked = col("input").is_not_null() | (not self.to_question)
        pairs = texts.select(pl.when(is_asked & TEXT.is_not_null()).then(col("text", "input")).fill_null(""))
        scores: list[np.ndarray] = [np.zeros((0, len(self.to or [0])))]
        for part in pairs.iter_slices(_TEXTS_AT_ONCE):
            vectors = self.embeddings.embed([*part["text"], *(self.to or part["input"])], scope.cache)
            replies, others = vectors[: len(part)], vectors[len(part) :]
            scores.append(replies @ others.T if self.to else (replies * others).sum(axis=1, keepdims=True))
        names = [values.shown(text) for text in self.to] if self.to else ["the question"]
        return self._scored(texts, np.concatenate(scores), names).with_columns(
            holds=pl.when(is_asked).then(HOLDS),
            score=pl.when(is_asked).then("score"),
            said=pl.when(is_asked)
            .then(col("said").fill_null("could not be compared: the embedding endpoint refused a text"))
            .otherwise(pl.lit("answers a question that was not recorded")),
        )
