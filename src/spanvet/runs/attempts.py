"""Plays the trials of a run to the agent, several at once, each in a thread of its own."""

from __future__ import annotations

import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanvet import marks
from spanvet.checks.values import MISSING
from spanvet.credentials import Secrets, without_secrets
from spanvet.errors import SpanvetError
from spanvet.models import Chat, EndpointError
from spanvet.runs import simulated_user, templates
from spanvet.runs.dataset import Case
from spanvet.runs.function_target import described
from spanvet.runs.record import Exchange, Trial
from spanvet.runs.targets import AgentError, Conversation, Target
from spanvet.sdk._capture import MAX_VALUE_CHARS, Capture, Copier, well_formed
from spanvet.sdk.sealing.state import Lab, Seal, under
from spanvet.sdk.sealing.stubs import Stubs

_BACKGROUND_SECONDS = 5  # for threads and tasks that a turn leaves running
_TICK_SECONDS = 0.1
_IN_DOUBT = "a call from a thread that had lost its case may be this case's, or that of one which timed out"


@dataclass(frozen=True)
class Planned:
    case: Case
    position: int
    number: int


@dataclass(frozen=True)
class Stage:
    """What the trials of a run share."""

    target: Target
    lab: Lab
    folder: Path  # for stubs, which other processes read too
    user: Chat | None


class Attempt:
    """The trial's thread writes to it, until the runner has taken its result."""

    def __init__(self, stage: Stage, planned: Planned, *, is_alone: bool) -> None:
        self.stage, self.planned, self.is_alone = stage, planned, is_alone
        case, run_id = planned.case, stage.lab.run_id
        self._trial = Trial(run_id, case.id, planned.number, marks.new_session_id(run_id), time.time_ns())
        self._trial.position, self._trial.tags = planned.position, case.tags
        self._trial.case_version = case.version_with(stage.target.given(case.metadata))
        values = {"session_id": self._trial.session_id, "case_id": case.id, "metadata": case.metadata, "messages": []}
        self._conversation = Conversation(values)
        self._seals: list[Seal] = []
        self._beside: list[list[Seal]] = []  # of the attempts that were under way at the same time
        self._is_stopped = False
        self.deadline: float | None = None  # while the agent has a message
        self.fatal: SpanvetError | None = None

    def runs_beside(self, others: Iterable[Attempt]) -> None:
        for other in others:
            self._beside.append(other._seals)
            other._beside.append(self._seals)

    @property
    def is_settled(self) -> bool:
        """False while a job of another trial may yet turn out to be a worker that made this one's calls."""
        return not any(not seal.is_closed and seal.has_worker for seals in self._beside for seal in seals)

    @property
    def is_in_doubt(self) -> bool:
        shares_a_worker = any(seal.left_a_worker for seals in self._beside for seal in (*seals, *self._seals))
        return shares_a_worker or any(seal.is_in_doubt for seal in self._seals)

    def play(self) -> None:
        try:
            stubs = self._stubs()
            for message in self._messages():
                if self._is_stopped or self._trial.error:
                    break
                self._turn(message, stubs)
            if not self._trial.turns:
                self._fail("error", "the simulated user had nothing to say")
        except EndpointError as error:
            self._fail("error", f"the model that plays the user failed: {error}")
        except SpanvetError as error:
            self.fatal = error
        except Exception as error:
            self._fail("error", f"the case could not be played: {described(error)}")

    def _stubs(self) -> Stubs:
        case = self.planned.case
        given = case.model_dump(mode="json", include={"stubs"}, exclude_defaults=True)
        if "recording" in case.model_fields_set:  # even an empty one seals every tool
            given["recording"] = [call.model_dump(mode="json") for call in case.recording]
        return Stubs.written(given, self.stage.folder / self._trial.session_id) if given else Stubs()

    def _messages(self) -> Iterator[Any]:
        case, chat = self.planned.case, self.stage.user
        yield from (turn.input for turn in case.script)
        while case.user and chat and not (self._trial.error or self._is_stopped):
            with under(Seal(Lab(self._trial.run_id, "", safe=True, is_over=True))):  # not the agent's own call
                message = simulated_user.next_message(chat, case.user, self._trial.turns)
            if message is None:
                return
            yield message

    def _turn(self, message: Any, stubs: Stubs) -> None:
        trial, values, target = self._trial, self._conversation.values, self.stage.target
        seal = Seal(self.stage.lab, stubs, trial.session_id, marks.new_trace_id(trial.run_id), secrets.token_hex(8))
        values.update(input=message, turn=len(trial.turns) + 1)
        values["messages"].append({"role": "user", "content": message})
        turn = Exchange(seal.trace_id, seal.span_id, time.time_ns(), 0, well_formed(templates.as_text(message)))
        self._seals.append(seal)
        trial.turns.append(turn)
        self.deadline = time.monotonic() + target.agent.timeout.total_seconds()
        try:
            answer = target.ask(self._conversation, seal)
        except BaseException as error:
            cause = str(error) if isinstance(error, AgentError) else f"the agent raised {described(error)}"
            answer = None
            self._fail("error", cause)
        turn.end_ns, self.deadline = time.time_ns(), None
        if answer:
            turn.output = answer.text and well_formed(answer.text)
            turn.state = None if answer.state is MISSING else _as_json(answer.state)
            values["messages"].append({"role": "assistant", "content": answer.text or ""})
        patience = time.monotonic() + _BACKGROUND_SECONDS
        while (seal.open_spans or seal.open_jobs) and time.monotonic() < patience and not self._is_stopped:
            time.sleep(0.002)
        seal.close()
        if seal.open_spans:
            self._fail("unknown", f"a span was still open {_BACKGROUND_SECONDS} s after the agent had answered")

    def _fail(self, status: Any, cause: str) -> None:
        trial = self._trial
        if not trial.error:
            cause = without_secrets(cause, self.stage.target.agent.secrets())
            is_one_of_several = len(self.planned.case.script) > 1 or self.planned.case.user
            place = f"in turn {len(trial.turns)}, " if trial.turns and is_one_of_several else ""
            trial.status, trial.error = status, place + well_formed(cause)
            if trial.turns and status == "error" and not trial.turns[-1].end_ns:
                trial.turns[-1].error = trial.error

    def stop(self, cause: str) -> None:
        """Whatever goes on in its threads is sealed, and is halted at its next decorated call or model request."""
        self._is_stopped = True
        self._fail("error", cause)
        for seal in self._seals:
            seal.has_timed_out = True
        self._conversation.cancel()

    def result(self) -> Trial:
        if self.is_in_doubt:
            self._fail("unknown", _IN_DOUBT)
        trial = deepcopy(self._trial) if self._is_stopped else self._trial
        for turn in trial.turns:
            turn.end_ns = turn.end_ns or time.time_ns()
        trial.latency_ms = sum(turn.end_ns - turn.start_ns for turn in trial.turns) / 1e6 if trial.turns else None
        return trial


def _as_json(state: Any) -> str:
    copy = Copier(Capture(Secrets((), ()), MAX_VALUE_CHARS), MAX_VALUE_CHARS).copy(state)
    return well_formed(templates.as_text([copy])[1:-1])


def play(stage: Stage, planned: Iterable[Planned]) -> Generator[Trial | None, None, None]:
    """Yields each trial as it ends, and None now and then. Closing the iterator stops those under way."""
    agent, waiting = stage.target.agent, deque(planned)
    running: set[Attempt] = set()
    held: list[Attempt] = []
    ended: queue.SimpleQueue[Attempt] = queue.SimpleQueue()
    most = agent.concurrency

    def work(attempt: Attempt) -> None:
        # It was started as a daemon, so as not to hold up the exit. The agent's own threads must not inherit that.
        vars(threading.current_thread())["_daemonic"] = False
        try:
            attempt.play()
        finally:
            ended.put(attempt)

    try:
        while waiting or running:
            while waiting and len(running) < most:
                attempt = Attempt(stage, waiting.popleft(), is_alone=most == 1)
                attempt.runs_beside(running)
                running.add(attempt)
                threading.Thread(target=work, args=[attempt], name="spanvet-trial", daemon=True).start()
            try:
                over = [ended.get(timeout=_TICK_SECONDS)]
            except queue.Empty:
                over = []
            if stage.lab.refusal:
                raise SpanvetError(f"The run was stopped. {stage.lab.refusal}")
            for attempt in running:
                if (deadline := attempt.deadline) and deadline < time.monotonic():
                    attempt.stop(f"the agent gave no answer within {agent.timeout.total_seconds():g} s")
                    over.append(attempt)
            for attempt in running.intersection(over):
                running.remove(attempt)
                if attempt.fatal:
                    raise attempt.fatal
                held.append(attempt)
            for attempt in [attempt for attempt in held if not running or attempt.is_settled]:
                held.remove(attempt)
                if attempt.is_in_doubt and not attempt.is_alone:
                    most = 1  # the only way to tell whose such calls are
                    waiting.appendleft(attempt.planned)
                else:
                    yield attempt.result()
            yield None
    finally:
        for attempt in running:
            attempt.stop("the run was stopped")
