"""A pass rate and its interval, with the session as the unit of chance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)  # every interval is for 95%


@dataclass(frozen=True)
class Rate:
    value: float
    low: float
    high: float


def wilson(rate: float, n: float) -> Rate:
    centre, spread = rate + Z**2 / (2 * n), Z * math.sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2))
    low, high = ((centre + sign * spread) / (1 + Z**2 / n) for sign in (-1, 1))
    return Rate(rate, 0.0 if rate == 0 else low, 1.0 if rate == 1 else high)


def clustered(*, passed: float, decided: float, pp: float, pd: float, dd: float, most: float) -> Rate | None:
    """Wilson's interval at the number of independent verdicts that would be as precise as these.

    With p and d a session's weighted counts of passes and of verdicts, the arguments are the sums over sessions
    of p, d, p*p, p*d and d*d. Verdicts in one session tend to agree, and unequal weights cost precision; both widen
    the interval. `most` caps that number: it is what the verdicts would be worth if they were independent.
    """
    if not decided:
        return None
    rate = min(passed / decided, 1.0)
    sessions = decided**2 / dd
    variance = (pp - 2 * rate * pd + rate**2 * dd) / decided**2
    # The spread between sessions cannot be told from few of them, so each is then worth one verdict.
    n = rate * (1 - rate) / variance if variance > 1e-15 and sessions >= 30 else sessions
    # Nor from few of the rarer outcome: those seen are pooled with one more that fills a whole session.
    seen = sessions * min(rate, 1 - rate)
    n = min(n, (seen + 1) / (seen / n + 1 / sessions))
    return wilson(rate, min(n, most))


@dataclass(frozen=True)
class Corrected:
    """A check's pass rate as people would give it. `summary` says it in words, with what it rests on."""

    rate: Rate | None  # None while the labels say too little
    labels: int  # from random samples, with a verdict of both people and the check
    unsettled: int  # drawn and reached, but lacking one of the two. Each widens the interval
    assumed: float  # the share of this traffic that no labels were drawn from
    width: float  # the wanted distance between the interval's ends
    more_labels: int | None  # that would bring it down to that; None if labels alone cannot
    summary: str
