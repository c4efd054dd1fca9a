"""Requests past the limits are refused, and none takes the receiver past 1 GB. benchmarks/limits.py has the times."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ingest.kit import named, names, post, serving
from ingest.oversized import CAP_BYTES, PAST, WITHIN, cap_memory, peak_bytes
from spanvet.ingest import census
from spanvet.ingest.otlp import FULL, TRACES, TooLarge
from spanvet.store import Store
from support import request, span

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="caps another process's memory")
_CHEAP = ["size", "inflated size", "records", "items of a list", "control characters", "nesting", "nesting of groups"]
_CHEAP += ["repeated resource", "repeated control characters", "JSON records", "JSON values", "JSON nesting"]
_WITH_MARKS = st.text('ab",[{\\', max_size=6)
_VALUES = st.recursive(
    _WITH_MARKS | st.integers(0, 9),
    lambda inner: st.lists(inner, min_size=1, max_size=4) | st.dictionaries(_WITH_MARKS, inner, min_size=1, max_size=4),
)


def held_by(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + held_by(item) for item in inner)


@given(_VALUES)
def test_values_are_counted_exactly_wherever_a_chunk_ends(value):
    encoded = request([span("s", {"key": value})]).SerializeToString()
    checks = [
        (lambda: census.check_json(json.dumps([value]).encode()), 1 + held_by(value)),
        (lambda: census.check_protobuf(TRACES, encoded), 5 + held_by(value)),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(census, "_CHUNK_BYTES", 7)
        for check, count in checks:
            patch.setattr(census, "FULL", replace(FULL, values=count))
            check()
            patch.setattr(census, "FULL", replace(FULL, values=count - 1))
            with pytest.raises(TooLarge):
                check()


@on_linux
@pytest.mark.parametrize("kinds", [_CHEAP, pytest.param(PAST, marks=pytest.mark.slow)], ids=["cheap", "all"])
def test_each_limit_refuses_and_the_receiver_goes_on(kinds):
    with serving() as server:
        cap_memory(server.pid)
        for name in kinds:
            sent = PAST[name]()
            assert sent.over_http(server.http_port) == (400 if "nesting" in name else 413), name
            if sent.suits_grpc:
                expected = "INVALID_ARGUMENT" if "nesting" in name else "RESOURCE_EXHAUSTED"
                assert sent.over_grpc(server.grpc_port) == expected, name
        assert post(server.http_port, named("next")).status == 200
    assert names() == ["next"]


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("is_capped", [True, False], ids=["data segment", "resident"])
def test_what_is_built_to_expand_fits_too_even_all_at_once(is_capped):
    """A cap on the data segment also counts what is only reserved. Under it, only refusals are sent all at once."""
    everything = {name: make() for name, make in WITHIN.items()}
    with serving() as server:
        if is_capped:
            cap_memory(server.pid)
        for name, sent in everything.items():
            assert sent.over_http(server.http_port) == 200, name
        together = [*([] if is_capped else everything.values()), *(make() for make in PAST.values())]
        calls = [partial(sent.zipped().over_http, server.http_port) for sent in together]
        calls += [partial(sent.over_grpc, server.grpc_port) for sent in together if sent.suits_grpc]
        with ThreadPoolExecutor(len(calls)) as senders:
            answers = set(senders.map(lambda send: send(), calls))
        assert answers <= {200, 400, 413, 503, "OK", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}
        assert post(server.http_port, named("next")).status == 200
        assert peak_bytes(server.pid) < CAP_BYTES
        server.terminate()
        assert server.wait() == 0
    assert Store().journal.is_empty()
