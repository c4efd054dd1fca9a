"""A check that asks a model to apply a rubric."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from spanvet.checks.base import VERDICTS, Check, Texts
from spanvet.checks.judges import prompts
from spanvet.checks.judges.panel import Panel
from spanvet.checks.judges.rubric import UNSURE, Example, Grade, JudgeModel, ScaleSetting, grade_of, grades
from spanvet.checks.judges.transcript import Entry, Row, Transcript, Transcripts, escaped, in_parts, shown, size_of
from spanvet.checks.scope import Scope
from spanvet.endpoints import EndpointError
from spanvet.errors import SpanvetError
from spanvet.models import BYTES_PER_TOKEN
from spanvet.replies import schema_of

MAX_PARTS = 20
_MAX_REASON = 1000  # characters for each criterion
_PLAIN_BYTES = 1000  # for the words around a transcript
Shape = type[BaseModel]
# Gets a request's own text and the reply's shape. Gives the reply, or None where calls are only being counted.
Ask = Callable[[str, Shape], Any]
Words = Annotated[str, Field(pattern=r"\S")]


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


Criteria = Annotated[
    list[Words] | dict[str, Words],
    Field(max_length=30),
    BeforeValidator(_listed, json_schema_input_type=str | list[str] | dict[str, str]),
]


@dataclass(frozen=True)
class Finding:
    status: str
    reason: str
    score: float | None = None
    steps: Sequence[int] = field(default=())


class Judge(Check):
    """A model reads the transcript and rules on each of your criteria. All must pass."""

    default_layer = "judge"
    reads_earlier_turns = True
    type: Literal["judge"] = "judge"
    criteria: Criteria = Field(default_factory=list)
    """What must be true: a sentence, a list, or names with a sentence each. A built-in judge adds them to its own."""
    scale: ScaleSetting = "pass_fail"
    """`pass_fail`, `1_to_5`, or labels: a list, or each with its meaning."""
    min_rating: int = Field(4, ge=2, le=5)
    """On the scale `1_to_5`: the least that passes."""
    passing: Texts | None = None
    """On a scale of labels: those that pass."""
    background: str | None = None
    """What the judge should know about your product and its users."""
    examples: list[Example] = Field(default_factory=list, max_length=50)
    """Good and bad cases that show where you draw the line."""
    use_gold: bool = False
    """Show the judge the case's gold answers. Without any, the check is skipped."""
    gold: Texts | None = None
    """Gold answers, in place of the case's."""
    needs_tools: bool = True
    """Whether a tool call whose arguments or result were not recorded makes the verdict unknown."""
    judge: JudgeModel | None = Field(None, exclude=True)
    """By default the config's `judge`."""

    @model_validator(mode="after")
    def _usable(self) -> Judge:
        if not self.named_criteria():
            raise ValueError("a judge needs `criteria`, such as: The agent confirms before it cancels an order.")
        if "min_rating" in self.model_fields_set and self.scale != "1_to_5":
            raise ValueError("`min_rating` needs `scale: 1_to_5`")
        scale = self.grades
        for example in self.examples:
            grade_of(example, scale)
        return self

    @property
    def example_ids(self) -> list[str]:
        """The stored sessions and traces whose right verdicts the judge is shown. They say nothing of its accuracy."""
        return [example.id for example in self.examples if example.id]

    @property
    def grades(self) -> tuple[Grade, ...]:
        return grades(self.scale, self.passing, self.min_rating)

    @property
    def model(self) -> JudgeModel:
        if self.judge is None:
            raise SpanvetError(
                f"The check {self.name!r} needs a model to judge with, and transcripts will be sent to it. "
                "Name one in the config or in the check:\n"
                "  judge: {model: gpt-5-mini}                                     # OpenAI's, with OPENAI_API_KEY\n"
                "  judge: {model: qwen3, base_url: 'http://localhost:11434/v1'}   # any compatible server"
            )
        return self.judge

    def own_criteria(self) -> dict[str, str]:
        """Those of a built-in judge."""
        return {}

    def named_criteria(self) -> list[tuple[str, str]]:
        given = self.criteria.items() if isinstance(self.criteria, dict) else [(text, text) for text in self.criteria]
        return [*self.own_criteria().items(), *given]

    def task(self) -> str:
        """The part of the prompt that says what to decide, and how."""
        criteria = [f"{number}. {text}" for number, (_, text) in enumerate(self.named_criteria(), 1)]
        scale = [f"- {grade.name}: {grade.meaning}".removesuffix(": ") for grade in self.grades]
        return "\n".join(["The criteria:", *criteria, "", "The verdicts for a criterion:", *scale, "", prompts.METHOD])

    def shape(self) -> Shape:
        return prompts.rulings(self.grades, len(self.named_criteria()))

    def reply_tokens(self) -> int:
        """How long a reply is taken to be, in an estimate."""
        return 150 * len(self.named_criteria())

    def sources(self) -> list[Entry]:
        """Steps to put before the transcript's."""
        return []

    def why_skipped(self, transcript: Transcript) -> str | None:
        return None if any(entry.is_judged for entry in transcript.entries) else "there is nothing to judge"

    def finding(self, reply: Any, transcript: Transcript) -> Finding:
        """The criteria that failed decide; else those that the judge could not tell; else all."""
        names, scale = [name for name, _ in self.named_criteria()], {grade.name: grade for grade in self.grades}
        ruled = list(zip(names, [reply] if len(names) == 1 else dict(reply).values(), strict=True))
        failed = [pair for pair in ruled if pair[1].verdict != UNSURE and not scale[pair[1].verdict].passes]
        unsure = [pair for pair in ruled if pair[1].verdict == UNSURE]
        deciding = failed or unsure or ruled
        reasons = []
        for name, ruling in deciding:
            verdict = f"{ruling.verdict} of 5" if self.scale == "1_to_5" else ruling.verdict
            verdict = "" if self.scale == "pass_fail" else verdict
            verdict = "the judge can't tell" if ruling.verdict == UNSURE else verdict
            lead = [f"[{brief(name, 60)}]"] * (len(names) > 1) + [f"{verdict}:"] * bool(verdict)
            reasons.append(" ".join([*lead, brief(ruling.reasoning) or "the judge gave no reason"]))
        return Finding(
            "fail" if failed else "unknown" if unsure else "pass",
            " ".join(reasons),
            None if unsure and not failed else fmean(scale[r.verdict].score for _, r in ruled if r.verdict != UNSURE),
            [step for _, ruling in deciding for step in ruling.steps],
        )

    def gold_field(self) -> str | None:
        return "gold" if self.use_gold and not self.gold else None

    def calls_endpoint(self) -> bool:
        return True

    def depends_on(self) -> str:
        words = [value for name, value in vars(prompts).items() if name.isupper() and isinstance(value, str)]
        model = self.judge and [self.judge.identity, self.judge.max_input_tokens]
        return json.dumps([model, words, self.task(), [entry.text for entry in self.sources()]])

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        panel, model, transcripts = scope.panel, self.model, Transcripts(scope)
        assert panel is not None
        rubric = self._rubric(panel)
        taken = size_of(rubric + self._gold() + json.dumps(schema_of(self.shape()))) + _PLAIN_BYTES
        if (room := int(model.max_input_tokens * BYTES_PER_TOKEN) - taken) < _PLAIN_BYTES:
            raise SpanvetError(
                f"The rubric of {self.name!r} and its examples take about {taken / BYTES_PER_TOKEN:,.0f} tokens, which "
                f"leaves no room for a transcript. Shorten them, or raise the judge's `max_input_tokens`."
            )

        def verdict(subject: Row) -> tuple[Any, ...]:
            def ask(text: str, shape: Shape) -> Any:
                messages = [{"role": "system", "content": rubric}, {"role": "user", "content": text}]
                if reply := panel.ask(model, messages, shape, self.reply_tokens()):
                    scope.receipts.append((subject["session_key"], subject["subject"], reply.model, reply.cost_usd))
                return reply and reply.value

            transcript = transcripts.of(subject, self.sources())
            try:
                found = self._judged(transcript, ask, room)
            except EndpointError as error:
                advice = ". Lower the judge's `max_input_tokens`" * ("too long" in str(error))
                found = Finding("error", f"no verdict from {model.model}: {error}{advice}")
            spans = {entry.number: entry.span_id for entry in transcript.entries}
            unreal = ", ".join(str(step) for step in dict.fromkeys(found.steps) if step not in spans)
            reason = found.reason + f" (It cited steps that don't exist: {brief(unreal, 40)}.)" * bool(unreal)
            evidence = list(dict.fromkeys(filter(None, map(spans.get, found.steps))))
            return subject["subject"], found.status, found.score, reason, evidence or None

        # In the order of the sessions, so that few answers are left over where a spending cap ends the work.
        began = pl.col("start_ns").min().over("session_key")
        subjects = scope.subjects.sort(began, "session_key", "row").drop("input", "output").iter_rows(named=True)
        return pl.DataFrame(panel.each(model, verdict, subjects), VERDICTS, orient="row")

    def _judged(self, transcript: Transcript, ask: Ask, room: int) -> Finding:
        if gap := transcript.gap or (self.needs_tools and transcript.tool_gap):
            return Finding("unknown", gap)
        if why := self.why_skipped(transcript):
            return Finding("skipped", why)
        closing = f"{self._gold()}{prompts.AGAIN} {transcript.focus()}"
        if size_of(whole := shown(transcript.entries)) > room:
            return self._judged_in_parts(transcript, ask, room, closing)
        reply = ask(f"{whole}\n\n{closing}", self.shape())
        return self.finding(reply, transcript) if reply else Finding("pass", "")

    def _judged_in_parts(self, transcript: Transcript, ask: Ask, room: int, closing: str) -> Finding:
        """Each part but the last becomes notes, and a fault that they report rules out a pass."""
        *earlier, last = parts = in_parts(transcript.entries, room * 2 // 3)
        spare = room - size_of(shown(last))
        if len(parts) > MAX_PARTS:
            return Finding("unknown", f"the transcript is too long: it would take over {MAX_PARTS} readings")
        final = next(entry for entry in reversed(transcript.entries) if entry.is_judged)
        ending = shown([replace(final, body=final.body.encode()[-(room // 5) :].decode(errors="ignore"))])
        words = min(spare // len(earlier) // 12, 600)
        notes = []
        for number, part in enumerate(earlier, 1):
            demand = prompts.PART.format(number=number, count=len(parts), words=words)
            notes.append(ask(f"{shown(part)}\n\n{prompts.ENDING}\n{ending}\n\n{closing}\n\n{demand}", prompts.Notes))
        noted = "\n".join(f'<notes part="{n}">{escaped(one.notes)}</notes>' for n, one in enumerate(notes, 1) if one)
        if size_of(noted) > spare:
            return Finding("unknown", "the transcript is too long: the judge's notes on its parts don't fit together")
        reply = ask(f"{prompts.NOTES}\n{noted}\n\n{shown(last)}\n\n{closing}", self.shape())
        found = self.finding(reply, transcript) if reply else Finding("pass", "")
        faults = [one.notes for one in notes if one and one.fault_found]
        if faults and found.status in ("pass", "skipped"):
            found = Finding("unknown", f"the judge saw a fault in one part, but not in the end: {brief(faults[0])}")
        return replace(found, reason=f"{found.reason} (Read in {len(parts)} parts.)")

    def _gold(self) -> str:
        answers = "".join(f"<gold_answer>{escaped(answer)}</gold_answer>\n" for answer in self.gold or ())
        return answers and f"{prompts.GOLD}\n{answers}\n"

    def _rubric(self, panel: Panel) -> str:
        sections = [prompts.ROLE, self.background and f"Background:\n{self.background}", self.task()]
        if self.examples:
            sections += [prompts.EXAMPLES, *(self._example(example, panel) for example in self.examples)]
        return "\n\n".join(filter(None, sections))

    def _example(self, example: Example, panel: Panel) -> str:
        if example.id:
            try:
                stored = panel.example(example)
            except SpanvetError as error:
                raise SpanvetError(f"An example of the check {self.name!r} cannot be read. {error}") from None
            if stored.gap:
                raise SpanvetError(f"The example {example.id} of the check {self.name!r} is of no use: {stored.gap}.")
            record = f"{shown(stored.entries)}\n{stored.focus()}"
        else:
            said = {"user": example.input, "agent": example.reply, "conversation": example.transcript}
            given = [(kind, text) for kind, text in said.items() if text]
            record = shown([Entry(number, kind, escaped(text)) for number, (kind, text) in enumerate(given, 1)])
        why = f"\nWhy: {example.why}" if example.why else ""
        return f"<example>\n{record}\nVerdict: {grade_of(example, self.grades).name}{why}\n</example>"


def judges_in(checks: Iterable[Check]) -> list[Judge]:
    """The judges among some checks, and inside them."""
    return [one for check in checks for one in check.with_parts() if isinstance(one, Judge)]


def require_models(checks: Iterable[Check]) -> list[JudgeModel]:
    """The models that these checks ask. Raises if a judge has none."""
    return [judge.model for judge in judges_in(checks)]


def brief(text: str, most: int = _MAX_REASON) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 1] + "…"
