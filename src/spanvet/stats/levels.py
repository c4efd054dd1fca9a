"""A metric's level over some sessions, with its 95% interval."""

from __future__ import annotations

import math
from dataclasses import dataclass

from spanvet.stats.hourly import Floats
from spanvet.stats.rates import Z, clustered


@dataclass(frozen=True)
class Level:
    value: float
    low: float
    high: float
    sessions: int  # that were seen, whatever they stand for


def shown(value: float, scale: str) -> float:
    return math.exp(value) if scale == "log" else float(value)


def level(values: Floats, weights: Floats, scale: str) -> Level | None:
    """The weighted mean; for logarithms, the geometric mean of the amounts."""
    if not len(values):
        return None
    mass, squared = float(weights.sum()), weights**2
    if scale == "share":
        return share(weights * values, weights, mass**2 / float(squared.sum()))
    mean = float((weights * values).sum()) / mass
    error = math.sqrt(float((squared * (values - mean) ** 2).sum()) * len(values) / max(len(values) - 1, 1)) / mass
    middle, low, high = (shown(mean + sign * Z * error, scale) for sign in (0, -1, 1))
    return Level(middle, low, high, len(values))


def share(passed: Floats, decided: Floats, most: float) -> Level | None:
    """From each session's weighted counts of passes and of verdicts. `most` is as for `clustered`."""
    pp, pd, dd = (float((a * b).sum()) for a, b in ((passed, passed), (passed, decided), (decided, decided)))
    rate = clustered(passed=float(passed.sum()), decided=float(decided.sum()), pp=pp, pd=pd, dd=dd, most=most)
    return Level(rate.value, rate.low, rate.high, len(passed)) if rate else None
