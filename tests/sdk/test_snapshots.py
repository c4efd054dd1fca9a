"""Leaving work to the sending thread changes nothing that is recorded."""

import collections
import dataclasses
import datetime
import enum
import uuid

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spanvet
from spanvet.credentials import MASK, Secrets
from spanvet.sdk import _snapshot
from spanvet.sdk._capture import Capture

RANDOM = "f3A9x" * 8  # made up


@dataclasses.dataclass(frozen=True)
class Item:
    value: object
    password: str = "opensesame"


class Model(pydantic.BaseModel):
    value: object


class Text(str):
    pass


class Colour(enum.Enum):
    RED = "red"


NAMES = st.sampled_from(["key", "token", "name", "root", Text("api_key"), Colour.RED, Item(1), 3, (1, 2)])
OBJECTS = [RANDOM, Text(RANDOM), "say opensesame", uuid.UUID(int=2**127 + 10), datetime.date(2030, 1, 2), b"ab", str]
OBJECTS += [Colour.RED, np.float64(1.5), float("nan"), 10**2000, "half \ud83d", {Item(2)}]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(OBJECTS),
    lambda inner: st.one_of(
        st.lists(inner),
        st.dictionaries(NAMES, inner),
        st.tuples(NAMES, inner),
        inner.map(Item),
        inner.map(lambda value: Model(value=value)),
    ),
    max_leaves=10,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(VALUES)
def test_a_snapshot_is_recorded_as_its_value_is(value):
    restored = _snapshot.restore(_snapshot.take(value, flatten=True))
    assert Capture(Secrets(), 100_000).text(restored) == Capture(Secrets(), 100_000).text(value)


def test_no_object_is_asked_to_pickle_itself():
    asked = []

    class Client:
        def __reduce_ex__(self, protocol):
            asked.append(self)

    for value in (Client(), np.arange(2), collections.OrderedDict(a=1), ["x" * 1000] * 2000):
        assert _snapshot.take([value], flatten=True) is None
    assert not asked


@pytest.mark.parametrize("decorator", [spanvet.tool, spanvet.agent, spanvet.model, spanvet.step])
def test_values_are_recorded_as_they_were(traced, decorator):
    messages, result, piece = [{"role": "user", "content": "before"}], Item(["before"]), {"n": "before"}

    def stream(messages):
        yield "text"
        yield piece
        piece["n"] = "after"

    decorator(lambda messages: result)(messages)
    list(decorator(stream)(messages))
    messages[0]["content"] = result.value[0] = "after"
    assert [str(span).count("before") for span in traced.spans()] == [2, 2]
    assert not traced.saw("after")


@pytest.mark.parametrize("other", [1, object()])
def test_a_secret_is_masked_in_a_later_value_whichever_is_deferred(traced, other):
    spanvet.tool(lambda password, _: [password, 1])("opensesame", other)
    spanvet.tool(lambda password: [password, other])("opensesame")
    assert [span.json("gen_ai.tool.call.result")[0] for span in traced.spans()] == [MASK, MASK]


def test_a_long_stream_keeps_its_order(traced):
    pieces = [{"n": n} if n % 100 == 99 or n > 300 else str(n) for n in range(1500)]
    assert list(spanvet.step(lambda: (yield from pieces))()) == pieces
    assert traced.one().json("spanvet.output") == pieces


def test_requests_stay_bounded_when_text_grows_as_json(traced):
    note = spanvet.tool(lambda text: None)
    for _ in range(8):
        note("\x01" * 150_000)
    assert len(traced.spans()) == 8
    assert max(len(request["bytes"]) for request in traced.listener.requests) < 4 * 2**20
