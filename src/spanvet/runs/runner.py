"""A run from start to end: play the cases to the agent, wait for the spans, score them, and keep the record."""

from __future__ import annotations

import hashlib
import json
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from filelock import Timeout

from spanvet import marks
from spanvet.errors import SpanvetError
from spanvet.ingest.access import SEND, Access, Tokens
from spanvet.ingest.server import NeedsToken, Server
from spanvet.models import Chat, ChatModel
from spanvet.runs import arrival, attempts, record, verdicts
from spanvet.runs.agent import Agent
from spanvet.runs.attempts import Planned
from spanvet.runs.dataset import Dataset, is_named
from spanvet.runs.function_target import FunctionTarget
from spanvet.runs.record import Record, Run, Trial
from spanvet.runs.targets import CommandTarget, HttpTarget, Target
from spanvet.sdk.sealing.state import Lab
from spanvet.store import Store
from spanvet.wording import some

Progress = Callable[[int, int], None]
MAX_TRIALS = 1_000_000
_SAVE_SECONDS = 1  # trials that end within it go to disk together


@dataclass(frozen=True)
class Order:
    """What to run."""

    dataset: Dataset
    agent: Agent
    trials: int = 1
    user_model: ChatModel | None = None
    resume: bool | str = False  # the latest unfinished run of the dataset, or this one


def chosen(dataset: Dataset, patterns: Sequence[str]) -> Dataset:
    """With only the cases that have one of these ids or tags, if any are given."""
    kept = set()
    for wanted in patterns:
        if not (found := {case.id for case in dataset.cases if is_named(wanted, case.id, case.tags)}):
            raise SpanvetError(f"No case of {dataset.name} has the id or tag {wanted!r}.")
        kept |= found
    return replace(dataset, cases=[case for case in dataset.cases if case.id in kept]) if patterns else dataset


def execute(store: Store, order: Order, progress: Progress | None = None) -> Record:
    """`progress` goes through the trials, and then again through their scoring."""
    _check(order)
    agent = order.agent
    target = (FunctionTarget if agent.function else CommandTarget if agent.command else HttpTarget)(agent)
    run = _begun(store, order)
    lock = store.lock(f"run-{run.run_id}")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise SpanvetError(f"The run {run.run_id} is still going on in another process.") from None
    try:
        trials = _played(store, run, order, target, progress)
        unscored = [trial for trial in trials if trial.status is None or trial.error]
        items = verdicts.score(store, run, order.dataset, unscored, progress)
        record.save_trials(store, unscored)
        verdicts.describe(run, items, trials)
        run.end_ns = time.time_ns()
        record.save_run(store, run)
    finally:
        lock.release()
        store.folder.delete(f"run-{run.run_id}.lock")
    return record.read(store, run)


def _check(order: Order) -> None:
    cases = order.dataset.cases
    if not 1 <= order.trials <= MAX_TRIALS // max(len(cases), 1):
        raise SpanvetError(f"A run has at least one trial of each case, and at most {MAX_TRIALS:,} in all.")
    if silent := [
        case.id for case in cases if not (case.script or case.user) or any(t.input is None for t in case.turns)
    ]:
        raise SpanvetError(
            f"Some cases have no input to send: {some(silent)}. `spanvet eval --cases` scores the sessions that they "
            "name, and `spanvet case` makes a session into a case that can be run."
        )
    if len({case.id for case in cases}) < len(cases):
        raise SpanvetError("Several cases have the same id. Give each its own; --trials repeats a case.")
    if not order.user_model and (goals := [case.id for case in cases if case.user]):
        raise SpanvetError(
            f"In some cases a model plays the user: {some(goals)}. Name it in the config: `user_model: {{model: ...}}`."
        )
    for case in cases:
        order.dataset.checks_of(case)


def _git(folder: Path, *arguments: str) -> bytes | None:
    try:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _begun(store: Store, order: Order) -> Run:
    """A new run, or the one to resume."""
    dataset, agent = order.dataset, order.agent
    commit = (_git(agent.folder, "rev-parse", "--verify", "HEAD") or b"").decode().strip() or None
    changes = _git(agent.folder, "diff", "--no-ext-diff", "--no-textconv", "HEAD") if commit else None
    described = [
        *(dataset.version, sorted((case.id, case.version_with(case.metadata)) for case in dataset.cases)),
        *(order.trials, commit, (changes or b"").hex()),
        *(agent.shown, agent.url, agent.command, agent.body, agent.output),
    ]
    plan = hashlib.sha256(json.dumps(described).encode()).hexdigest()[:12]
    earlier = record.list_runs(store, dataset.name)
    if order.resume:
        unfinished = [run for run in earlier if not run.finished]
        if order.resume is True and not unfinished:
            raise SpanvetError(f"There is no unfinished run of {dataset.name} to resume.")
        run = unfinished[-1] if order.resume is True else record.find_run(store, str(order.resume))
        if run.finished:
            raise SpanvetError(f"The run {run.run_id} has finished.")
        if run.plan != plan:
            raise SpanvetError(
                f"The run {run.run_id} cannot be resumed: its cases, checks, number of trials, agent or files in git "
                "have changed since, and one run must not mix two versions. Start a new one."
            )
        return run
    if earlier and not earlier[-1].finished and earlier[-1].plan == plan:
        warnings.warn(f"The run {earlier[-1].run_id} did not finish; --resume would go on with it.", stacklevel=4)
    return Run(
        run_id=marks.new_run_id(),
        dataset=dataset.name,
        dataset_version=dataset.version,
        start_ns=time.time_ns(),
        cases=len(dataset.cases),
        trials_per_case=order.trials,
        dataset_path=str(dataset.path) if dataset.path else None,
        agent=agent.shown,
        plan=plan,
        git_commit=commit,
        git_dirty=None if changes is None else bool(changes),
        spanvet_version=metadata.version("spanvet"),
    )


@contextmanager
def _receiver(store: Store, target: Target) -> Iterator[tuple[str, str]]:
    """Its address, and advice for when no spans come."""
    listen = target.agent.listen
    host, _, port = (listen or "4318").rpartition(":")
    host = "127.0.0.1" if target.is_local else host.strip("[]") or "127.0.0.1"
    ports = (0, 0) if target.is_local else (int(port), 0 if listen else 4317)
    access = Access() if target.is_local else Access(Tokens.from_environment(SEND))
    with ExitStack() as listening:
        try:
            server = listening.enter_context(Server(Store(store.path), host, *ports, access=access))
        except SpanvetError as error:
            # The usual cause is `spanvet serve`, which may be writing to this very store.
            advice = f"{str(error).partition(' Choose')[0]} If `spanvet serve` is there, give the run its --store"
            if target.is_local or isinstance(error, NeedsToken):
                raise
            address = ""
        else:
            address = f"http://{host}:{server.http_port}"
            token = f" with the token in {SEND}" if access.send else ""
            advice = f"The agent must export to {address}{token}, and pass on `traceparent` or the session id"
        traced = "Trace the agent: put @spanvet.agent on it, or export with OpenTelemetry before it exits"
        yield address, traced if target.is_local else advice


def _played(store: Store, run: Run, order: Order, target: Target, progress: Progress | None) -> list[Trial]:
    """All trials of the run. Each has its spans in the store, or says why not."""
    kept = record.read_trials(store, run.run_id)
    first_batch = 0 if kept else store.spans.refresh().version
    if kept and not target.is_local:  # spans that were sent while no run listened are lost
        kept = [one.trial for one in arrival.look(store, run, kept) if one.trial.status or not one.lack()]
    done = {(trial.case_id, trial.trial) for trial in kept}
    planned = [
        Planned(case, position, number)
        for number in range(1, order.trials + 1)
        for position, case in enumerate(order.dataset.cases, 1)
        if (case.id, number) not in done
    ]
    with _receiver(store, target) as (address, advice):
        lab = Lab(run.run_id, address, order.agent.safe)
        with ExitStack() as playing:
            folder = Path(
                playing.enter_context(tempfile.TemporaryDirectory(prefix="spanvet-", ignore_cleanup_errors=True))
            )
            user = playing.enter_context(Chat(order.user_model)) if order.user_model else None
            playing.enter_context(target.opened(lab))
            ended = playing.enter_context(closing(attempts.play(attempts.Stage(target, lab, folder, user), planned)))
            trials = _kept(store, run, target, ended, kept, progress)
        if lab.orphans:
            warnings.warn(
                f"Tools were called outside any turn, so no check saw those calls: {some(sorted(lab.orphans))}.",
                stacklevel=4,
            )
        seconds = 0 if target.is_local else order.agent.wait_for_spans.total_seconds()
        arrived = arrival.wait(store, run, [t for t in trials if t.status is None or t.error], seconds, first_batch)
    for one in arrived:
        if not one.trial.error and not target.traces_its_tools and (lack := one.lack()):
            one.trial.status, one.trial.error = "unknown", f"{lack}. {advice}"
    arrival.add_turn_spans(store, arrived, stand_in=target.traces_its_tools)
    return trials


def _kept(
    store: Store,
    run: Run,
    target: Target,
    ended: Iterator[Trial | None],
    earlier: Sequence[Trial],
    progress: Progress | None,
) -> list[Trial]:
    """Stores trials as they end, each after its spans. Those that have ended survive an interrupt."""
    trials, saved, saved_at = list(earlier), len(earlier), 0.0

    def save() -> None:
        nonlocal saved, saved_at
        if fresh := trials[saved:]:
            if not target.flush():
                raise SpanvetError("Some spans could not be stored. Is the disk full? Then go on with --resume.")
            if not saved:
                record.save_run(store, run)
            record.save_trials(store, fresh)
            saved, saved_at = len(trials), time.monotonic()

    try:
        for trial in ended:
            trials += [trial] if trial else []
            if progress:
                progress(len(trials), run.cases * run.trials_per_case)
            if time.monotonic() - saved_at > _SAVE_SECONDS:
                save()
    finally:
        save()
    return trials
