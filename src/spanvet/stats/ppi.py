"""The pass rate that people would give, from a judge's rate and a random sample that both have seen.

This is PPI++ (Angelopoulos, Duchi and Zrnic, arXiv 2311.01453): the labels' mean, plus λ times the gap between the
judge's rate and its rate on the labelled items. With pass/fail verdicts, and the labelled items among the judged, the
best λ is p1 - p0, where p1 and p0 are the shares that people pass of what the judge passed and failed. The estimate is
then q·p1 + (1 - q)·p0 for a judge's rate q. The paper's normal interval collapses when a share is near 0 or 1, as it is
for any good judge, so a score interval stands in its place.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from spanvet.stats.hourly import Flags, Floats, Ints
from spanvet.stats.rates import Rate, Z

_MOST_LABELS = 1_000_000


@dataclass(frozen=True)
class Pairs:
    """1 for a pass and 0 for a fail. `human` is NaN where a drawn item has no verdict. `unit` numbers the sessions."""

    human: Floats
    judge: Floats
    weight: Floats
    unit: Ints

    def where(self, kept: Flags) -> Pairs:
        return Pairs(self.human[kept], self.judge[kept], self.weight[kept], self.unit[kept])

    def decided(self) -> Pairs:
        return self.where(~np.isnan(self.human))

    def sessions_worth(self) -> float:
        return worth(np.bincount(self.unit, self.weight).astype(float))

    def filled(self, human: ArrayLike) -> Pairs:
        return replace(self, human=np.where(np.isnan(self.human), human, self.human))


def worth(weight: Floats) -> float:
    """How many items of equal weight would be as precise."""
    return float(weight.sum() ** 2 / (weight**2).sum()) if weight.any() else 0.0


def crowding(errors: Floats, unit: Ints) -> float:
    """By how much the variance of a sum of errors grows because those of one unit go together. Never below 1."""
    alone = float((errors**2).sum())
    return max(1.0, float((np.bincount(unit, errors) ** 2).sum()) / alone) if alone > 1e-18 else 1.0


def _shares(outcome: Floats, given: Floats, pairs: Pairs, mix: float) -> tuple[Floats, Floats]:
    """The share of `outcome` where `given` is 0 and where it is 1, and what each is worth in independent items.

    A side with no item takes `given` at its word, and is worth none.
    """
    shares, counts, errors = np.array([0.0, 1.0]), np.zeros(2), np.zeros(len(outcome))
    for side, part in enumerate((1 - mix, mix)):
        if (own := given == side).any():
            weight = pairs.weight[own] / pairs.weight[own].sum()
            shares[side], counts[side] = min(weight @ outcome[own], 1), worth(weight)
            errors[own] = part * weight * (outcome[own] - shares[side])
    if not errors.any() and len(outcome):  # with no spread to go by, a session counts once
        return shares, counts * pairs.sessions_worth() / worth(pairs.weight)
    return shares, counts / crowding(errors, pairs.unit)


def _least(shares: Floats, counts: Floats, parts: Floats) -> Floats:
    """The lower score limit of Σ parts·shares, over the last axis. For one share it is Wilson's.

    The likeliest shares that give a lower sum lie on a path with one parameter, a Lagrange multiplier t, along which
    the squared score is t times the fall of the sum.
    """
    shares, pull = np.where(counts > 0, shares, 0), parts / np.maximum(counts, 1e-9)
    seen = (parts * shares).sum(-1)
    low, high = np.full(seen.shape, -10.0), np.full(seen.shape, 25.0)
    for _ in range(36):
        middle = (low + high) / 2
        a = np.exp(middle)[..., None] * pull
        total = (parts * 2 * shares / (1 + a + np.sqrt((1 - a) ** 2 + 4 * a * (1 - shares)))).sum(-1)
        is_within = np.exp(middle) * (seen - total) < Z**2
        low, high = np.where(is_within, middle, low), np.where(is_within, high, middle)
    return np.asarray(total)


def _mixed(shares: Floats, counts: Floats, mix: ArrayLike) -> tuple[Floats, Floats, Floats]:
    parts = np.stack([1 - np.asarray(mix), np.asarray(mix)], -1)
    return (parts * shares).sum(-1), _least(shares, counts, parts), 1 - _least(1 - shares, counts, parts)


def interval(
    shares: Floats, counts: Floats, raw: tuple[ArrayLike, ArrayLike, ArrayLike]
) -> tuple[Floats, Floats, Floats]:
    """The corrected rate and its 95% limits, from (p0, p1), their counts, and the judge's rate with its limits.

    Leading axes hold as many such problems as there are.
    """
    q, q_low, q_high = map(np.asarray, raw)
    value, low, high = _mixed(shares, counts, q)
    moves = [(shares[..., 1] - shares[..., 0]) * (end - q) for end in (q_low, q_high)]
    down, up = np.hypot(value - low, np.minimum(*moves)), np.hypot(high - value, np.maximum(*moves))
    return value, np.maximum(value - down, 0), np.minimum(value + up, 1)


def corrected(pairs: Pairs, raw: Rate) -> Rate:
    """For labels drawn from the traffic that `raw` is about. An item with no verdict counts against each limit."""
    value, low, high = (
        float(interval(*_shares(one.human, one.judge, one, raw.value), (raw.value, raw.low, raw.high))[end])
        for end, one in enumerate((pairs.decided(), pairs.filled(0), pairs.filled(1)))
    )
    return Rate(value, min(low, value), max(high, value))


def carried_over(pairs: Pairs, raw: Rate) -> Rate:
    """For other traffic, on which the judge is taken to have the same sensitivity and specificity.

    p0 and p1 would not carry over: they move with the true rate, and so would hide a part of any change in it. The
    estimate is Rogan and Gladen's, and the interval holds each true rate under which `raw` would be no surprise. If
    there is none, the judge does err otherwise here, and nothing is known.
    """
    rates, fits = np.linspace(0, 1, 1001), np.zeros(1001, bool)
    decided = pairs.decided()
    fillings: list[ArrayLike] = [0, 1, pairs.judge, 1 - pairs.judge] if len(decided.human) < len(pairs.human) else []
    for one in (decided, *map(pairs.filled, fillings)):
        expected, low, high = _mixed(*_shares(one.judge, one.human, one, raw.value), rates)
        fits |= (expected - raw.value <= np.hypot(expected - low, raw.high - raw.value)) & (
            raw.value - expected <= np.hypot(high - expected, raw.value - raw.low)
        )
    (when_bad, when_good), _ = _shares(decided.judge, decided.human, decided, raw.value)
    value = (
        float(np.clip((raw.value - when_bad) / (when_good - when_bad), 0, 1)) if when_good != when_bad else raw.value
    )
    if not fits.any():
        return Rate(value, 0.0, 1.0)
    return Rate(
        value, min(max(float(rates[fits][0]) - 0.001, 0), value), max(min(float(rates[fits][-1]) + 0.001, 1), value)
    )


def labels_needed(pairs: Pairs, raw: Rate, width: float) -> int | None:
    """About how many labels in all, drawn from this traffic, would make the interval that narrow.

    None if no number would, since the judge has seen too little.
    """
    decided = pairs.decided()
    shares, counts = _shares(decided.human, decided.judge, decided, raw.value)
    shares = (shares * counts + 0.5) / (counts + 1)  # more labels will bring some disagreement, if these have none
    totals = np.geomspace(10, _MOST_LABELS, 600)
    each = counts.sum() / len(decided.human) * np.array([1 - raw.value, raw.value])
    _, low, high = interval(np.tile(shares, (len(totals), 1)), totals[:, None] * each, (raw.value, raw.low, raw.high))
    return next((math.ceil(total) for total in totals[high - low <= width]), None)
