"""Seal a process for a run, and carry the seal into its threads and the processes that it starts."""

import functools
import json
import multiprocessing.process
import os
import shlex
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opentelemetry import context

from spanvet.errors import SpanvetError
from spanvet.sdk._imports import after_import
from spanvet.sdk._session import LOAN
from spanvet.sdk._threads import is_lasting_worker, run_in, watch_daemons
from spanvet.sdk.sealing import guard, spans
from spanvet.sdk.sealing.state import Lab, Loan, Process, Seal, claimed, current, living_threads, under
from spanvet.sdk.sealing.stubs import Stubs

VARIABLE = "SPANVET_TEST_RUN"
_DISABLED = "OTEL_SDK_DISABLED"
_KEPT = ("OTEL_SERVICE_NAME", "OTEL_RESOURCE_ATTRIBUTES", "OTEL_SEMCONV_", "OTEL_INSTRUMENTATION_", "OTEL_PYTHON_")
_one_run = threading.Lock()


@functools.cache
def _arm() -> None:
    spans.divert()
    guard.watch_clients()
    _carry_into_threads()
    _carry_into_processes()
    after_import("multiprocessing.pool", _carry_into_pools)
    Process.is_armed = True


def _prepare(lab: Lab) -> None:
    _arm()
    spans.processor()  # now, before two threads could each make one
    if reason := guard.blind_spot(lab):
        raise SpanvetError(reason)


def allow_test_mode(is_allowed: bool) -> None:
    Process.allows_test_mode = is_allowed
    if is_allowed:
        _arm()


@contextmanager
def sealed(lab: Lab) -> Iterator[None]:
    """Seal all code in the process. Afterwards the threads that it started stay sealed, and so do its turns."""
    if not _one_run.acquire(blocking=False):
        raise SpanvetError("Another test run is under way in this process. Start this one when it has ended.")
    disabled = os.environ.pop(_DISABLED, None)
    try:
        _prepare(lab)
        Process.lab, os.environ[VARIABLE] = lab, describe(Seal(lab))
        yield
    finally:
        lab.earlier_threads, lab.is_over = living_threads(), True
        if disabled is not None:
            os.environ[_DISABLED] = disabled
        _tidy(lab)
        _one_run.release()


@contextmanager
def working_on(seal: Seal) -> Iterator[None]:
    """The agent works on a turn."""
    assert seal.lab is not None
    seal.lab.turns.add(seal)
    try:
        with under(seal):
            yield
    finally:
        seal.lab.turns.discard(seal)
        _tidy(seal.lab)


def _tidy(lab: Lab) -> None:
    if lab.is_over and not lab.turns and Process.lab is lab:
        os.environ.pop(VARIABLE, None)


def stay_sealed() -> None:
    """For a process that ends with its run: exit handlers and leftover threads execute no tool either."""
    if Process.lab:
        Process.threads.update(dict.fromkeys(threading.enumerate(), Process.lab))


def has_hanging_turns() -> bool:
    return bool(Process.lab and Process.lab.turns)


def describe(seal: Seal) -> str:
    """A seal as another process on this machine reads it."""
    assert seal.lab is not None
    folder = seal.stubs.folder and str(seal.stubs.folder)
    lab = [seal.lab.run_id, seal.lab.endpoint, seal.lab.safe]
    return json.dumps([lab, folder, seal.session_id, seal.trace_id, seal.span_id])


def enter(description: str) -> None:
    """Seal this process for good, as `describe` says."""
    from spanvet.sdk._setup import trace_for_run

    fields, folder, *ids = json.loads(description)
    _prepare(lab := Lab(*fields))
    Process.lab = lab
    Process.own = Seal(lab, Stubs.read(Path(folder)) if folder else Stubs(), *ids)
    os.environ[VARIABLE] = description
    os.environ.pop(_DISABLED, None)
    trace_for_run()


def enter_if_started_by_a_run() -> None:
    if description := os.environ.get(VARIABLE):
        enter(description)


def environment(seal: Seal, given: Mapping[str, str]) -> dict[str, str]:
    """For a process of a run. Whatever it is written in, its OpenTelemetry sends all spans to the run."""
    assert seal.lab is not None
    kept = {name: value for name, value in given.items() if not name.startswith("OTEL_") or name.startswith(_KEPT)}
    turn = {"TRACEPARENT": f"00-{seal.trace_id}-{seal.span_id}-01", "SPANVET_SESSION_ID": seal.session_id}
    direct = ",".join(filter(None, ["127.0.0.1", given.get("no_proxy") or given.get("NO_PROXY")]))
    return {
        **kept,
        **(turn if seal.trace_id else {}),
        **dict.fromkeys(["no_proxy", "NO_PROXY"], direct),
        **dict.fromkeys(["SPANVET_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"], seal.lab.endpoint),
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_TRACES_SAMPLER": "always_on",
        VARIABLE: describe(seal),
    }


def _run_under(seal: Seal | None, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with under(seal or "free"):
        return task(*args, **kwargs)


def _as_caller(task: Callable[..., Any]) -> Callable[..., Any]:
    """`task` with the seal, the session and the span of this moment, whichever thread runs it."""
    return functools.partial(run_in, context.get_current(), _run_under, current(), task)


def _carry_into_threads() -> None:
    watch_daemons()
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
    start, add_callback = threading.Thread.start, Future.add_done_callback

    @functools.wraps(submit)
    def submit_sealed(pool: ThreadPoolExecutor, task: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if type(pool).__name__ == "InterpreterPoolExecutor":
            return submit(pool, task, *args, **kwargs)
        seal = current()
        with under(Seal(seal.lab) if seal and seal.lab else "free"):  # a new worker will serve other cases too
            future = submit(pool, functools.partial(_run_under, seal, task), *args, **kwargs)
        if seal:
            seal.open_job(future)
            add_callback(future, seal.open_jobs.discard)
        return future

    @functools.wraps(add_callback)
    def add_callback_sealed(future: Future[Any], fn: Callable[..., Any]) -> None:
        callback = _as_caller(fn)
        add_callback(future, callback)
        if seal := current():
            seal.open_jobs.add(callback)
            add_callback(future, lambda _: seal.open_jobs.discard(callback))

    @functools.wraps(start)
    def start_sealed(thread: threading.Thread) -> None:
        if (seal := current()) and seal.lab:
            Process.threads[thread] = seal.lab
        if seal and not is_lasting_worker(thread) and (seal.trace_id or not seal.lab):
            is_lent = thread.daemon and not seal.lab
            body = thread.run
            spans_context = context.set_value(LOAN, Loan(seal)) if is_lent else context.get_current()

            def run() -> None:
                vars(thread)["run"] = body
                context.attach(spans_context)
                try:
                    _run_under(None if is_lent else seal, body)
                finally:
                    seal.open_jobs.discard(thread)

            vars(thread)["run"] = run
            seal.open_job(thread)
        start(thread)

    ThreadPoolExecutor.submit = submit_sealed  # type: ignore[method-assign, assignment]
    Future.add_done_callback = add_callback_sealed  # type: ignore[method-assign, assignment]
    threading.Thread.start = start_sealed  # type: ignore[method-assign, assignment]


class _Entering:
    """Seals the process that unpickles it."""

    def __init__(self, description: str) -> None:
        self._description = description

    def __reduce__(self) -> tuple[Any, ...]:
        return enter, (self._description,)


def _job(description: str, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    enter(description)
    try:
        with under(Process.own):
            return task(*args, **kwargs)
    finally:
        spans.processor().sender.drain()


def _carry_into_pools() -> None:
    from multiprocessing.pool import Pool, ThreadPool

    def sealing(hand_over: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(hand_over)
        def hand_over_sealed(pool: Pool, func: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(pool, ThreadPool):
                func = _as_caller(func)
            elif (seal := claimed()) and seal.lab:
                func = functools.partial(_job, describe(seal), func)
            return hand_over(pool, func, *args, **kwargs)

        return hand_over_sealed

    for name in ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"):
        setattr(Pool, name, sealing(getattr(Pool, name)))


def _carry_into_processes() -> None:
    submit: Callable[..., Future[Any]] = ProcessPoolExecutor.submit
    start = multiprocessing.process.BaseProcess.start
    popen: Any = subprocess.Popen.__init__
    system = os.system

    @functools.wraps(submit)
    def submit_sealed(pool: ProcessPoolExecutor, task: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if (seal := claimed()) and seal.lab:
            task = functools.partial(_job, describe(seal), task)
        return submit(pool, task, *args, **kwargs)

    @functools.wraps(start)
    def start_sealed(child: multiprocessing.process.BaseProcess) -> None:
        if (seal := claimed()) and seal.lab:
            vars(child)["_spanvet_seal"] = _Entering(describe(seal))
        start(child)

    @functools.wraps(popen)
    def popen_sealed(child: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) <= 10:  # else `env` is among them
            given = os.environ if kwargs.get("env") is None else kwargs["env"]
            if (seal := current()) and seal.lab:
                kwargs["env"] = environment(seal, {os.fsdecode(k): os.fsdecode(v) for k, v in given.items()})
            elif given is os.environ and VARIABLE in given:  # it is still set for a turn that timed out
                kwargs["env"] = {name: value for name, value in given.items() if name != VARIABLE}
        popen(child, *args, **kwargs)

    @functools.wraps(system)
    def system_sealed(command: Any) -> int:
        if (seal := current()) and seal.lab and os.name == "posix":
            command = f"export {VARIABLE}={shlex.quote(describe(seal))}\n{os.fsdecode(command)}"
        return system(command)

    os.system = system_sealed
    ProcessPoolExecutor.submit = submit_sealed  # type: ignore[method-assign, assignment]
    multiprocessing.process.BaseProcess.start = start_sealed  # type: ignore[method-assign, assignment]
    subprocess.Popen.__init__ = popen_sealed  # type: ignore[method-assign, assignment]
