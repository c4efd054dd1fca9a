"""A stored session as a conversation, with each failed check marked where the spans show it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from spanvet.runs.results import STATUSES as WORST_FIRST
from spanvet.sessions.objects import Session, Step, Trace, sessions_of
from spanvet.store.by_session import scan_paths
from spanvet.web.snapshot import Snapshot
from spanvet.web.visit import NotFound

col = pl.col
_QUOTED = re.compile(r"“([^”]+)”|\"((?:[^\"\\]|\\.)+)\"")


@dataclass
class Score:
    check_name: str
    status: str
    reason: str | None = None
    evidence: Sequence[str] | None = None
    trace_id: str | None = None
    step: int | None = None
    case_id: str | None = None
    score: float | None = None
    anchor: str | None = None  # the id of the first element that is marked for it


@dataclass
class Text:
    value: str
    marked: list[tuple[int, int]] = field(default_factory=list)

    def pieces(self) -> Iterator[tuple[str, bool]]:
        """All of the text in order, each piece with whether it is marked."""
        done = 0
        for start, end in sorted(self.marked):
            if end > done:
                yield self.value[done : max(start, done)], False
                yield self.value[max(start, done) : end], True
                done = end
        yield self.value[done:], False


@dataclass
class Entry:
    """`role` is system, user, assistant, tool, retrieval, or step: any other, shown if it failed or is marked."""

    role: str
    text: Text | None  # a message, or a step's result
    given: Text | None = None  # a step's arguments
    step: Step | None = None
    failures: list[Score] = field(default_factory=list)
    anchor: str = ""

    def texts(self) -> list[Text]:
        return [text for text in (self.given, self.text) if text]


@dataclass
class Turn:
    trace: Trace
    entries: list[Entry]
    failures: list[Score] = field(default_factory=list)  # those that point at nothing inside it


@dataclass
class Transcript:
    """What the macro `conversation` of transcript.html draws."""

    session: Session
    turns: list[Turn]
    scores: list[Score]  # the worst first

    @property
    def has_agents(self) -> bool:
        return len({step.agent for step in self.session.tool_calls + self.session.model_calls}) > 1

    @property
    def turn_numbers(self) -> dict[str, int]:
        return {trace.trace_id: trace.turn for trace in self.session.traces}

    def grouped_scores(self) -> list[tuple[Score, int]]:
        """Each score that needs attention, and of a check's others the first with their number."""
        groups: dict[object, list[Score]] = {}
        for score in self.scores:
            is_quiet = score.status in ("pass", "skipped")
            groups.setdefault((score.check_name, score.status, score.case_id) if is_quiet else id(score), []).append(
                score
            )
        return [(scores[0], len(scores)) for scores in groups.values()]


@dataclass
class Stored:
    session: Session
    row: dict[str, Any]  # of the snapshot's `sessions`
    items: pl.DataFrame

    @property
    def trace_keys(self) -> list[int]:
        return self.items["trace_key"].drop_nulls().unique().to_list()


def matching(data: Snapshot, wanted: str, service: str | None) -> pl.DataFrame:
    """The snapshot's sessions that have this id or, failing that, a trace with it."""
    sessions = data.sessions if service is None else data.sessions.filter(col("service") == service)
    found = sessions.filter(col("session_id") == wanted)
    if found.is_empty() and re.fullmatch("[0-9a-fA-F]{32}", wanted):
        keys = data.traces.filter(col("trace_id") == wanted.lower())["session_key"]
        found = sessions.filter(col("session_key").is_in(keys.implode()))
    return found


def load(data: Snapshot, wanted: str, service: str | None) -> Stored:
    found = matching(data, wanted, service)
    if len(found) != 1:
        late = " Its spans may still be on their way into sessions." if data.behind_since else ""
        several = f"Several services have a session {wanted!r}. Name one."
        raise NotFound(several if len(found) else f"No session or trace has the id {wanted!r}.{late}")
    row = found.row(0, named=True)
    items = scan_paths(row["file"]).filter(col("session_key") == row["session_key"]).collect()
    return Stored(next(sessions_of(items)), row, items)


def scores_of(data: Snapshot, stored: Stored, run_id: str | None = None) -> list[Score]:
    """The session's current scores. With `run_id`, only that run's."""
    is_current = (col("fingerprint") == stored.row["fingerprint"]) & (col("case_id").is_not_null() | data.is_current())
    rows = (
        scan_paths(*data.score_files)
        .filter(col("session_key") == stored.row["session_key"], col("status").is_not_null())
        .filter(col("run_id") == run_id if run_id else is_current | col("run_id").is_not_null())
        .select("check_name", "status", "reason", "evidence", "trace_id", "step", "case_id", "score")
    )
    return [Score(*row) for row in rows.collect().rows()]


def transcript(session: Session, scores: Sequence[Score] = (), prefix: str = "") -> Transcript:
    """Without `scores` it gives no verdict away. Two transcripts on one page need a `prefix` each."""
    turns = [Turn(trace, list(_entries(trace))) for trace in session.traces]
    for number, turn in enumerate(turns, 1):
        for place, entry in enumerate(turn.entries):
            entry.anchor = f"{prefix}turn-{number}-{place}"
    by_trace = {turn.trace.trace_id: turn for turn in turns}
    for score in scores:
        if score.status == "fail":
            own = by_trace.get(score.trace_id or "")
            _mark(score, [turn for turn in turns if own is None or turn.trace.turn == own.trace.turn], own)
    for turn in turns:
        turn.entries = [e for e in turn.entries if e.role != "step" or e.failures or (e.step and e.step.failed)]
    return Transcript(
        session, turns, sorted(scores, key=lambda score: (WORST_FIRST.index(score.status), score.check_name))
    )


def _text(value: str | None) -> Text | None:
    return None if value is None else Text(value)


def _readable(value: str | None) -> Text | None:
    """JSON with its escaped letters spelt out, so that a person and a quotation can find them."""
    if value and "\\u" in value and value.startswith(("{", "[")):
        value = re.sub(r"\\\\|(?:\\u(?!00[01]|002[2]|005[cC])[0-9a-fA-F]{4})+", _unescaped, value)
    return _text(value)


def _unescaped(found: re.Match[str]) -> str:
    return found[0] if found[0] == "\\\\" else str(json.loads(f'"{found[0]}"'))


def _entries(trace: Trace) -> Iterator[Entry]:
    for role in ("system", "user"):
        yield from (Entry(role, Text(message.content)) for message in trace.messages if message.role == role)
    if trace.input is None and not any(message.role == "user" for message in trace.messages):
        yield Entry("user", None)
    last_said = ""
    for step in trace.steps:
        if step.kind in ("tool", "retrieval"):
            yield Entry(step.kind, _readable(step.output), _readable(step.input), step)
        elif step.kind == "model" and step.output and not step.failed:
            yield Entry("assistant", Text(last_said := step.output), step=step)
        else:
            yield Entry("step", _text(step.output), _text(step.input), step)
    if trace.output is not None and trace.output.strip() != last_said.strip():
        yield Entry("assistant", Text(trace.output))


def _mark(score: Score, turns: list[Turn], own: Turn | None) -> None:
    """Marks the steps of a failure's evidence, and in them the words that its reason quotes."""
    evidence, named = set(score.evidence or ()), []
    for turn in turns:
        replies = [entry for entry in turn.entries if entry.role == "assistant"][-1:]
        for entry in turn.entries:
            if not (step := entry.step):
                continue
            is_subject = turn is own and score.step == step.step
            if is_subject or step.span_id in evidence:
                # The span around a whole turn stands for its reply.
                is_whole = entry.role == "step" and step.parent_step is None and not is_subject
                named += replies if is_whole and replies else [entry]
    # A call with no span of its own has the id of the model's span, as have its siblings.
    calls = {int(number) for number in re.findall(r"\bcall (\d+)", score.reason or "")}
    if meant := [entry for entry in named if entry.step and entry.step.position in calls]:
        shared = {entry.step.span_id for entry in meant if entry.step}
        named = [e for e in named if not e.step or e.step.span_id not in shared or e.step.position in calls]
    entries = [entry for turn in turns for entry in turn.entries]
    # With evidence, the same words elsewhere may be innocent.
    pools = [named] if named else [[entry for entry in entries if entry.role == role] for role in ("assistant", "tool")]
    for quote in _quotes(score.reason or ""):
        for pool in pools:
            if holders := [entry for entry in pool if _mark_words(entry, quote)]:
                named = named + holders
                break
    for entry in {id(entry): entry for entry in named}.values():
        entry.failures.append(score)
        score.anchor = score.anchor or entry.anchor
    if not named and own and own.entries:
        own.failures.append(score)
        score.anchor = own.entries[0].anchor


def _quotes(reason: str) -> Iterator[re.Pattern[str]]:
    for found in _QUOTED.finditer(reason):
        if words := (found[1] or found[2].replace('\\"', '"')).strip("… ").split():
            start, end = (r"(?<!\w)" * words[0][0].isalnum()), (r"(?!\w)" * words[-1][-1].isalnum())
            yield re.compile(start + r"\s+".join(map(re.escape, words)) + end * ("…" not in found[0]), re.IGNORECASE)


def _mark_words(entry: Entry, quote: re.Pattern[str]) -> bool:
    places = [(text, found.span()) for text in entry.texts() for found in quote.finditer(text.value)]
    for text, place in places:
        text.marked.append(place)
    return bool(places)
