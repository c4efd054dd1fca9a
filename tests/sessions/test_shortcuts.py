"""Each quick way gives what the plain way gives."""

import json

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from spanvet.sessions import columns, messages

col = pl.col
WORDS = st.sampled_from(["yes", "naïve ✓", '}, {"role": "user"}]', "\\", ""])
CHAT = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": WORDS}), max_size=3)
PART = st.fixed_dictionaries({"type": st.just("text"), "text": WORDS}) | st.fixed_dictionaries(
    {"type": st.just("tool_call"), "name": st.just("hand_over"), "arguments": CHAT}
)
ROLE = st.sampled_from(["user", "assistant", "tool"])
MESSAGE = st.one_of(
    st.tuples(ROLE, WORDS).map(lambda drawn: {"role": drawn[0], "content": drawn[1]}),
    st.tuples(ROLE, st.lists(PART, max_size=3)).map(lambda drawn: {"role": drawn[0], "parts": drawn[1]}),
    st.lists(PART, max_size=3).map(lambda parts: {"type": "ai", "content": parts}),
    PART,
)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.lists(MESSAGE, min_size=1, max_size=4), st.booleans(), st.booleans()), min_size=1, max_size=6)
)
def test_lists_that_are_cut_apart_read_as_those_that_are_parsed_whole(drawn):
    """Each is drawn with whether it is compact, and whether it ends in broken JSON."""

    def read(write):
        texts = [write(chat, is_compact) for chat, is_compact, _ in drawn]
        texts = [text[:-1] + ', {"role": "}]' if row[2] else text for text, row in zip(texts, drawn, strict=True)]
        return messages.read(pl.Series(texts), "input").with_columns(col("index").rank("dense")).rows()

    on_one_line = read(lambda chat, is_compact: json.dumps(chat, separators=(",", ":") if is_compact else None))
    assert on_one_line == read(lambda chat, _: "[ " + json.dumps(chat)[1:])


TEXT = st.sampled_from([None, "", "short", "long enough to be kept in a buffer"])


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 2), TEXT, TEXT, TEXT), max_size=12))
def test_column_operations_equal_those_of_polars(drawn):
    rows = pl.DataFrame(drawn, {"group": pl.Int64, "a": pl.String, "b": pl.String, "c": pl.String}, orient="row")
    assert rows.select(columns.first_text("a", "b", "c")).equals(rows.select(pl.coalesce("a", "b", "c")))
    assert list(columns.per_distinct(rows["a"], pl.first().str.to_uppercase())) == list(rows["a"].str.to_uppercase())
    for reverse in (False, True):
        expected = rows.with_columns(place=col("group").cum_count(reverse=reverse).over("group", "a"))
        assert columns.with_place(rows, ["group", "a"], "place", reverse=reverse).rows() == expected.rows()
    rows, is_short = rows.sort("group"), col("a") == "short"
    counted = rows.select(columns.running_count(is_short, "group"))
    assert counted.rows() == rows.select(is_short.fill_null(False).cum_sum().over("group")).rows()
