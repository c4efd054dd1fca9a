"""Keep faults in tracing away from the application."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

log = logging.getLogger("spanvet")
_reported: set[tuple[str, type]] = set()


def guarded(function: Callable[P, R]) -> Callable[P, R | None]:
    """A fault in tracing is logged, once, and never reaches the application."""

    @functools.wraps(function)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except RecursionError:  # the application is at its limit, and logging would fail as well
            return None
        except Exception as error:
            if (fault := (function.__qualname__, type(error))) not in _reported:
                _reported.add(fault)
                log.warning("spanvet could not record part of a span: %s in %s", fault[1].__name__, fault[0])
                log.debug("The cause", exc_info=True)
            return None

    return attempt
