"""How well a judge agrees with people, and whether that has fallen."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spanvet.stats.hourly import Floats, Ints
from spanvet.stats.ppi import Pairs, worth
from spanvet.stats.rates import Rate, clustered

_DRAWS = 4000
LEAST_ON_A_SIDE = 20


@dataclass(frozen=True)
class Agreement:
    """Counts are of items, and the rest is weighted. Each interval is for 95%."""

    items: int
    both_pass: int
    both_fail: int
    too_kind: int  # the judge passed what people failed
    too_harsh: int
    agreement: Rate
    kappa: Rate | None  # Cohen's; None if all verdicts are the same
    sensitivity: Rate | None  # of what people passed, the share that the judge passed
    specificity: Rate | None  # of what people failed, the share that the judge failed


def agreement(pairs: Pairs) -> Agreement:
    """`pairs` are all decided, and at least one."""
    cell = (2 * pairs.human + pairs.judge).astype(int)
    both_fail, too_kind, too_harsh, both_pass = np.bincount(cell, minlength=4).tolist()
    whole = share_agreeing(pairs)
    assert whole is not None
    kappa = _kappa_with_limits(np.bincount(cell, pairs.weight, 4) / pairs.weight.sum(), pairs)
    sides = (share_agreeing(pairs.where(pairs.human == side)) for side in (1, 0))
    return Agreement(len(cell), both_pass, both_fail, too_kind, too_harsh, whole, kappa, *sides)


def share_agreeing(pairs: Pairs) -> Rate | None:
    p, d = (np.bincount(pairs.unit, pairs.weight * part) for part in (pairs.human == pairs.judge, 1))
    sums = {"passed": p.sum(), "decided": d.sum(), "pp": p @ p, "pd": p @ d, "dd": d @ d}
    return clustered(**{name: float(value) for name, value in sums.items()}, most=worth(pairs.weight))


def _kappa(cells: Floats) -> Floats:
    _, too_kind, too_harsh, both_pass = cells.T
    human, judge = too_harsh + both_pass, too_kind + both_pass
    return np.asarray(1 - (too_kind + too_harsh) / (human * (1 - judge) + judge * (1 - human)))


def _kappa_with_limits(cells: Floats, pairs: Pairs) -> Rate | None:
    """The limits come from Jeffreys' posterior of the four cells, which a table with an empty cell does not upset.

    A session counts as one item, however many of its turns are labelled.
    """
    if max(cells[0], cells[3]) > 1 - 1e-12:
        return None
    counts = cells * pairs.sessions_worth()
    low, high = np.quantile(_kappa(np.random.default_rng(0).dirichlet(counts + 0.5, 5 * _DRAWS)), [0.025, 0.975])
    value = round(float(_kappa(cells)), 12) + 0.0  # never -0
    return Rate(value, min(float(low), value), max(float(high), value))


def fall(values: Floats, weights: Floats, alpha: float) -> int | None:
    """The index from which the weighted mean of a series is lower, if its order shows that beyond chance `alpha`.

    The clearest split of the series is held against the clearest splits of its shuffles, which pays for the search.
    """
    if len(values) < 2 * LEAST_ON_A_SIDE:
        return None
    sides = slice(LEAST_ON_A_SIDE - 1, len(values) - LEAST_ON_A_SIDE)
    spread = weights * (values - np.average(values, weights=weights))

    def clarity(order: Ints) -> Floats:
        before, weight = (series[order].cumsum(-1)[..., sides] for series in (spread, weights))
        return np.asarray(before / np.sqrt(weight * (weights.sum() - weight)))

    order, random = np.arange(len(values)), np.random.default_rng(0)
    seen, as_clear = clarity(order), 1
    for _ in range(_DRAWS // 100):
        as_clear += (clarity(random.permuted(np.tile(order, (100, 1)), axis=1)).max(1) >= seen.max() - 1e-12).sum()
        if as_clear > alpha * (_DRAWS + 1):
            return None
    return int(seen.argmax()) + LEAST_ON_A_SIDE
