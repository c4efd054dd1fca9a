import random
from datetime import UTC, datetime
from pathlib import Path

import genai_prices
import pytest
from genai_prices.data import providers

from support import START_NS, load, request, span, sql, turn


def usage(tokens_in=None, tokens_out=None, *, operation="chat", model="gpt-4o-mini", read=None, write=None, **others):
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": tokens_in,
        "gen_ai.usage.output_tokens": tokens_out,
        "gen_ai.usage.cache_read.input_tokens": read,
        "gen_ai.usage.cache_write.input_tokens": write,
        **others,
    }


def totals():
    return sql("SELECT input_tokens, output_tokens, cost_usd FROM sessions")


@pytest.mark.parametrize("operation", ["invoke_agent", "chat"])
@pytest.mark.parametrize("batches", [1, 3])
def test_a_roll_up_is_not_added_to_its_calls(operation, batches):
    root = span("all", usage(30, 3, operation=operation, model=None), at=(0, 9))
    spans = [root, span("a", usage(10, 1), parent=root, at=(1, 2)), span("b", usage(20, 2), parent=root, at=(3, 4))]
    for first in range(batches):
        load(spans[first::batches])
        totals()
    assert totals() == [(30, 3, pytest.approx((30 * 0.15 + 3 * 0.6) / 1e6))]
    assert sql("SELECT count(*) FROM model_calls") == [(2,)]


def test_an_agent_with_usage_and_no_model_spans_still_has_its_tokens():
    load([span("remote", usage(30, 3, operation="invoke_agent"))])
    assert totals()[0][:2] == (30, 3)


def test_a_wrapper_gives_its_tokens_to_the_one_attempt_that_succeeded():
    root = span("retrying", usage(30, 3), at=(0, 9))
    load([root, span("a", usage(), parent=root, at=(1, 2), failed=True), span("b", usage(), parent=root, at=(3, 4))])
    assert sql("SELECT failed, input_tokens FROM model_calls ORDER BY step") == [(True, None), (False, 30)]
    assert totals()[0][:2] == (30, 3)


def test_equal_calls_at_one_time_from_one_library_are_two_calls():
    load([span("chat", usage(10, 1), at=(0, 5)) for _ in range(2)])
    assert sql("SELECT count(*), sum(input_tokens) FROM model_calls") == [(2, 20)]


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_instrumentation_s_own_trace_is_dropped_whichever_comes_first(order):
    twin, unrelated = (span("ChatCompletion", usage(100, 10), at=at) for at in [(2, 100), (500, 600)])
    for sent in [request(turn("s")), request([twin, unrelated], scope="other")][::order]:
        load(sent)
        totals()
    assert {row[0] for row in sql("SELECT session_id FROM model_calls")} == {"s", unrelated.trace_id.hex()}
    assert len(totals()) == 2


def test_a_repeat_stays_hidden_when_a_later_trace_overlaps_it_and_not_its_twin():
    root = span("agent", {"gen_ai.operation.name": "invoke_agent", "session.id": "s"}, at=(0, 100))
    load([root, span("chat", usage(100, 10), parent=root, at=(0, 100))])
    load(request([span("ChatCompletion", usage(100, 10), at=(20, 130))], scope="other"))
    assert len(totals()) == 1
    load(turn("later", at=120, tokens=(7, 7)))
    assert sql("SELECT session_id FROM sessions ORDER BY 1") == [("later",), ("s",)]


@pytest.mark.parametrize(
    ("count", "read"), [("25", 25), (25.0, 25), ([25], None), ("many", None), (-1, None), (2.5, None)]
)
def test_a_count_that_is_no_number_is_unknown(count, read):
    load([span("chat", usage(count, 1))])
    assert sql("SELECT input_tokens FROM model_calls") == [(read,)]


def test_a_total_with_an_unknown_part_is_unknown():
    load(turn("s") + turn("s", at=500, tokens=(None, 5)))
    assert totals() == [(None, 15, None)]


def test_cached_tokens_are_part_of_the_input_and_have_their_own_price():
    Path("spanvet.yaml").write_text("prices: {ours: {input: 1000000, output: 0, cache_read: 1, cache_write: 10}}")
    load([span("chat", usage(130_213, 0, model="ours", read=128_955, write=1_253))])
    assert totals() == [(130_213, 0, pytest.approx(5 + 0.128955 + 0.01253))]


def test_a_cache_bucket_with_no_price_costs_as_input():
    Path("spanvet.yaml").write_text("prices: {'Ours-*': {input: 2, output: 0}}")
    load([span("chat", usage(1_000_000, 0, model="ours-7b", read=900_000))])
    assert totals() == [(1_000_000, 0, 2.0)]


def test_an_input_count_smaller_than_the_cache_leaves_the_cache_out():
    load([span("chat", usage(12, 1, read=4000, write=100))])
    assert totals()[0][0] == 4112


def test_an_own_price_covers_dated_versions_but_no_other_model():
    Path("spanvet.yaml").write_text("prices: {gpt-4o: {input: 1, output: 1}}")
    load([span("chat", usage(10**6, 0, model=model)) for model in ("gpt-4o-2024-08-06", "gpt-4o-mini", "nobody-knows")])
    assert sql("SELECT cost_usd FROM model_calls ORDER BY model") == [(1.0,), (0.15,), (None,)]


@pytest.mark.parametrize(
    ("model", "others", "cost"),
    [
        ("gpt-4o-2024-05-13", "", 1),
        ("gpt-4o-2024-08-06", "'*': {input: 2, output: 0}", 1),
        ("gpt-4o-2024-08-06", "'gpt-4*': {input: 2, output: 0}", 1),
        ("openai/gpt-4o-2024-05-13", "'*': {input: 2, output: 0}", 1),
        ("gpt-4o-2024-08-06", "'gpt-4o-2024-*': {input: 2, output: 0}", 2),
        ("azure/gpt-4o", "'azure/*': {input: 2, output: 0}", 2),
    ],
)
def test_the_closest_own_price_counts(model, others, cost):
    Path("spanvet.yaml").write_text(f"prices:\n  gpt-4o: {{input: 1, output: 0}}\n  {others}")
    load([span("chat", usage(10**6, 0, model=model))])
    assert totals()[0][2] == cost


def test_costs_equal_those_of_genai_prices():
    rng, when, spans, expected = random.Random(3), datetime.fromtimestamp(START_NS / 1e9, UTC), [], []
    for provider in (
        p for p in providers if p.id in ("openai", "anthropic", "google", "deepseek", "mistral", "perplexity")
    ):
        for model in provider.models:
            price = model.get_prices(when)
            if price.input_mtok is None or price.output_mtok is None or not model.is_match(model.id):
                continue
            tokens_in, tokens_out = rng.choice([900, 400_000]), rng.randint(1, 999)
            read, write = rng.randint(0, 400), rng.randint(0, 400)
            counted = genai_prices.Usage(
                input_tokens=tokens_in, output_tokens=tokens_out, cache_read_tokens=read, cache_write_tokens=write
            )
            expected.append(
                float(
                    genai_prices.calc_price(
                        counted, model.id, provider_id=provider.id, genai_request_timestamp=when
                    ).total_price
                )
            )
            attributes = usage(
                tokens_in, tokens_out, model=model.id, read=read, write=write, **{"gen_ai.provider.name": provider.id}
            )
            spans.append(span("chat", attributes, at=(len(spans), len(spans) + 1)))
    load(spans)
    assert len(expected) > 100
    assert [cost for (cost,) in sql("SELECT cost_usd FROM model_calls ORDER BY start_time")] == pytest.approx(expected)
