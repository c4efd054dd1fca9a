"""Carry the session and the current span into threads, so that tools run in parallel stay in their turn."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from opentelemetry.context import Context, attach, detach, get_current

from spanvet.sdk._call import IN_CALL
from spanvet.sdk._session import current_session

_INHERITED = "_spanvet_inherits_daemon"


def run_in(context: Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = attach(context)
    try:
        return function(*args, **kwargs)
    finally:
        detach(token)


def _is_ours(context: Context) -> bool:
    return IN_CALL in context or current_session(context) is not None


@functools.cache
def watch_daemons() -> None:
    """Note the threads that are daemons only because their maker is one, as are a web server's."""
    init: Callable[..., None] = threading.Thread.__init__
    daemon = vars(threading.Thread)["daemon"]

    @functools.wraps(init)
    def init_noted(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> None:
        vars(thread)[_INHERITED] = kwargs.get("daemon") is None
        init(thread, *args, **kwargs)

    def set_daemon(thread: threading.Thread, is_daemon: bool) -> None:
        daemon.fset(thread, is_daemon)
        vars(thread)[_INHERITED] = False

    threading.Thread.__init__ = init_noted  # type: ignore[method-assign, assignment]
    threading.Thread.daemon = daemon.setter(set_daemon)


def is_lasting_worker(thread: threading.Thread) -> bool:
    """A thread that was declared a daemon. Its later jobs are not those of the code that starts it."""
    return thread.daemon and not vars(thread).get(_INHERITED)


def carry_context_into_threads() -> None:
    """Only work handed over inside a session or a decorated call is affected."""
    watch_daemons()
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
    start = threading.Thread.start

    @functools.wraps(submit)
    def submit_in_context(pool: ThreadPoolExecutor, task: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if not _is_ours(context := get_current()) or type(pool).__name__ == "InterpreterPoolExecutor":
            return submit(pool, task, *args, **kwargs)
        # The pool may start a worker now, which will go on to serve other sessions.
        future: Future[Any] = run_in(Context(), submit, pool, run_in, context, task, *args, **kwargs)
        return future

    @functools.wraps(start)
    def start_in_context(thread: threading.Thread) -> None:
        if not is_lasting_worker(thread) and "run" not in vars(thread) and _is_ours(context := get_current()):

            def run() -> None:
                del vars(thread)["run"]
                run_in(Context(get_current() | context), thread.run)

            vars(thread)["run"] = run
        start(thread)

    ThreadPoolExecutor.submit = submit_in_context  # type: ignore[method-assign, assignment]
    threading.Thread.start = start_in_context  # type: ignore[method-assign, assignment]
