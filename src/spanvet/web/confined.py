"""Does the playground's work in a process with limits, so that a visitor's check cannot stall the receiver."""

from __future__ import annotations

import os
import pickle
import resource
from collections.abc import Callable
from typing import Any, TypeVar, cast

from spanvet.errors import SpanvetError
from spanvet.web.processes import Processes, take_order

T = TypeVar("T")
SECONDS, PAID_SECONDS = 60, 900  # without and with calls to a model
CPU_SECONDS, MEMORY_MIB = 60, 3072
# Each thread's buffers count as memory.
PROCESSES = Processes("spanvet.web.confined", "tries", {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"})


def run(work: Callable[[], T], *, is_paid: bool) -> T:
    """`work` and its result must pickle. Call it only from a POST."""
    ended = PROCESSES.run(work, seconds := PAID_SECONDS if is_paid else SECONDS)
    with ended.answer:
        if ended.status is None:
            raise SpanvetError(f"The try was stopped after {seconds:g} s. Choose fewer sessions.")
        if ended.status:
            raise SpanvetError(
                f"The try ended abruptly, most likely past {CPU_SECONDS} s of computing or {MEMORY_MIB:,} MiB. "
                "Choose fewer sessions, or simplify the check."
            )
        is_done, result = pickle.load(ended.answer)
    if not is_done:
        raise SpanvetError(result)
    return cast(T, result)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get into the answer
    import spanvet.web.playing  # noqa: F401

    work = take_order()
    for limit, most in (("CORE", 0), ("CPU", CPU_SECONDS), ("DATA", MEMORY_MIB << 20)):
        resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (most, most))
    answer: tuple[bool, Any]
    try:
        answer = True, work()
    except SpanvetError as error:
        answer = False, str(error)
    with answers:
        pickle.dump(answer, answers)
    os._exit(0)


if __name__ == "__main__":
    _serve()
