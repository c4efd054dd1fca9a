"""Prices model calls: the user's own prices first, then those of genai-prices."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import polars as pl

col = pl.col
# How a dated version's name ends: -2024-08-06, -20241022, @20241022, -0613 or -2411.
DATE = r"[-@](\d{4}-\d\d-\d\d|\d{8}|[0-2]\d[0-3]\d)$"
_BUCKETS = ("input", "output", "cache_read", "cache_write")
_RATES = pl.Schema({"group": pl.UInt32, "above": pl.Int64, **dict.fromkeys((*_BUCKETS, "request"), pl.Float64)})
_PERIOD_SECONDS = 1800  # some prices depend on the date or on the time of day
# By the id of a price in genai-prices, which cannot be hashed. Keeping the price keeps its id taken.
_known_tiers: dict[int, tuple[Any, list[tuple[Any, ...]]]] = {}


class Prices:
    def __init__(self, own: Mapping[str, Mapping[str, float | None]]) -> None:
        """`own` maps a model's name, or a pattern with `*`, to dollars per million tokens of each bucket."""
        self._own = own

    def add_cost(self, calls: pl.DataFrame) -> pl.DataFrame:
        """Adds `cost_usd`: NULL if the model or a count is unknown. A cache bucket with no price costs as input."""
        key = ["provider", "model", "period"]
        calls = calls.with_columns(period=col("start_ns") // (_PERIOD_SECONDS * 10**9))
        groups = calls.select(key).drop_nulls("model").unique().with_row_index("group")
        rates = pl.DataFrame(
            [(group, *tier) for group, *rest in groups.iter_rows() for tier in self._tiers(*rest)], _RATES, orient="row"
        )
        read, written = col("cached_tokens").fill_null(0), col("cache_write_tokens").fill_null(0)
        per_million = (
            (col("input_tokens") - read - written).clip(0) * col("input")
            + read * pl.coalesce("cache_read", "input")
            + written * pl.coalesce("cache_write", "input")
            + pl.when(col("output_tokens") == 0).then(0).otherwise(col("output_tokens") * col("output"))
        )
        costs = (
            calls.select("span", "input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", *key)
            .join(groups, on=key, nulls_equal=True)
            .join(rates, on="group")
            .filter(col("input_tokens") > col("above"))
            .sort("above")
            .unique("span", keep="last")
            .select("span", cost_usd=per_million / 1e6 + col("request").fill_null(0))
        )
        return calls.join(costs, on="span", how="left", maintain_order="left")

    def _tiers(self, provider: str | None, model: str, period: int) -> list[tuple[Any, ...]]:
        """The rates for calls with more than some number of input tokens, from -1 up."""
        name = model.lower()
        undated, listed = re.sub(DATE, "", name), _listed(provider, name)
        matching = [key for key in self._own if fnmatchcase(name, key.lower()) or key.lower() == undated]
        if listed and matching in ([], ["*"]):  # it may be another name for a model that has a price
            matching += [key for key in self._own if key.lower() in (listed.id, re.sub(DATE, "", listed.id))]
        if matching:
            closest = max(matching, key=lambda key: (key.lower() == name, len(key.replace("*", "")), "*" not in key))
            own = self._own[closest]
            return [(-1, *(own.get(bucket) for bucket in _BUCKETS), None)]
        if listed is None:
            return []
        price = listed.get_prices(datetime.fromtimestamp(period * _PERIOD_SECONDS, UTC))
        if id(price) not in _known_tiers:
            _known_tiers[id(price)] = price, _listed_tiers(price)
        return _known_tiers[id(price)][1]


def _listed_tiers(price: Any) -> list[tuple[Any, ...]]:
    rates = [getattr(price, f"{bucket}_mtok") for bucket in _BUCKETS]
    starts = sorted({-1, *(tier.start for rate in rates for tier in getattr(rate, "tiers", ()))})
    request = price.requests_kcount and float(price.requests_kcount) / 1000
    return [(start, *(_rate(rate, start) for rate in rates), request) for start in starts]


def _rate(rate: Any, start: int) -> float | None:
    if hasattr(rate, "tiers"):
        rate = [rate.base, *(tier.price for tier in rate.tiers if tier.start <= start)][-1]
    return None if rate is None else float(rate)


@cache
def _listed(provider: str | None, model: str) -> Any:
    """The model in genai-prices. Stacks often give their own name as the provider, or put it before the model's."""
    from genai_prices.data_snapshot import get_snapshot

    prefix, _, rest = model.partition("/")
    guesses = [(provider, model), (provider and provider.partition(".")[0], model), (None, model)]
    for provider_id, name in [*guesses, *([(prefix, rest), (None, rest)] if rest else [])]:
        try:
            return get_snapshot().find_provider_model(name, None, provider_id, None)[1]
        except LookupError:
            continue
    return None
