"""sampling.yaml in a real Collector, and what spanvet makes of its marks."""

import json
import random
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

import spanvet
from collector.kit import CONFIGS, RECORDINGS, Collector, Spanvet, read_requests, wait_for
from ingest.kit import column, logs
from spanvet import marks, sampling
from spanvet.sessions.dialects import DIALECTS
from support import load, request, span, sql, turn

slow = pytest.mark.slow
NAMES = [f"chat-{number}" for number in range(80)]
KEPT = [name for name in NAMES if sampling.draw(name) < 0.25]
DROPPED = [name for name in NAMES if name not in KEPT]
ID = "gen_ai.conversation.id"


@contextmanager
def sampler(percent=25, **environment):
    """On leaving, the Collector is stopped, which decides the traces that wait, and started to empty its queue."""
    with (
        Spanvet() as server,
        Collector("sampling", SPANVET_URL=server.url, SPANVET_SAMPLE_PERCENT=percent, **environment) as collector,
    ):
        server.start()
        yield collector.start()
        collector.stop()
        collector.start().drain()
    assert "transform/draw" not in collector.log.read_text()


def marked(spans, state):
    for one in spans:
        one.trace_state = state
    return spans


def named_by(session, key, places, **options):
    """A turn of a tool's, a model's and a root span, of which only those at `places` name the session."""
    spans = turn(None, calls=["get_order"], **options)
    for place in places:
        spans[place].attributes.add(key=key, value={"string_value": session})
    return spans


def sessions():
    return sql("SELECT session_id, turns, weight, complete FROM sessions ORDER BY 1")


def whole(names, turns=1, weight=4):
    return [(name, turns, weight, True) for name in sorted(names)]


def test_the_config_knows_the_session_attributes_and_test_marks_that_spanvet_does():
    config = (CONFIGS / "sampling.yaml").read_text()
    listed = re.findall(r'^ +span\.attributes\["(.*)"\],?$', config, re.M)
    sources = [source for dialect in DIALECTS for source in dialect.facts.get("session", ())]
    assert listed == [source for source in sources if isinstance(source, str)]
    (prefix,) = re.findall(r'HasPrefix\(span.trace_id.string, "(\w+)"', config)
    (pattern,) = re.findall(r'IsMatch\(span.cache\["session"\], "(.*)"', config)
    assert marks.new_trace_id(marks.new_run_id()).startswith(prefix)
    assert re.match(pattern, marks.new_session_id(marks.new_run_id()))


def test_a_trace_that_lost_its_draw_and_came_anyway_has_no_weight():
    for name in (KEPT[0], DROPPED[0]):
        load(marked(turn(name), f"ot=th:c;rv:{sampling.randomness(name):014x}"))
    for view in ("sessions", "traces"):
        assert dict(sql(f"SELECT session_id, weight FROM {view}")) == {KEPT[0]: 4, DROPPED[0]: None}


@slow
def test_sessions_stay_whole_wherever_their_id_stands():
    layouts = [(ID, [0, 1, 2]), (ID, [2]), (ID, [0]), ("session.id", [1]), ("langfuse.session.id", [2])]
    turns = {
        name: [named_by(name, *layout, at=1000 * number) for number, layout in enumerate(layouts)]
        + [turn("", at=6000, attributes={"session.id": name})]
        + [named_by(f"inner of {name}", ID, [0, 1], at=7000, attributes={ID: name})]
        for name in NAMES
    }
    spans = [one for found in turns.values() for spans in found for one in spans]
    random.Random(1).shuffle(spans)
    with sampler() as collector:
        collector.send(*(spans[start : start + 50] for start in range(0, len(spans), 50)))
    assert sessions() == whole(KEPT, turns=7)
    expected = [one.span_id.hex() for name in KEPT for spans in turns[name] for one in spans]
    assert column("SELECT span_id FROM spans") == sorted(expected)


@slow
def test_traces_without_a_session_test_runs_and_earlier_samplers():
    lone = [turn(None) for _ in range(80)]
    trials = [marks.new_session_id("0123abcd") for _ in range(20)]
    traced = [turn(name) for name in DROPPED[:5]]
    for spans in traced:
        trace_id = bytes.fromhex(marks.new_trace_id("0123abcd"))
        for one in spans:
            one.trace_id = trace_id

    def drawn_before(share, state):
        names = [name for name in NAMES if sampling.draw(name) < share]
        return [one for name in names for one in marked(turn(name), state.format(sampling.randomness(name)))]

    with sampler() as collector:
        collector.send(
            request([one for spans in lone for one in spans], "lone"),
            request([one for spans in [*map(turn, trials), *traced] for one in spans], "tests"),
            request(drawn_before(0.5, "other=1,ot=th:8;rv:{:014x}"), "half"),
            request(drawn_before(0.125, "other=1,ot=rv:{:014x};th:e"), "eighth"),
            request(drawn_before(1, "ot=th:0"), "all"),
            request(drawn_before(1, "ot=th:8"), "by trace"),
            request([one for number in range(40) for one in turn(number)], "numbers"),
        )
    found = sql(
        "SELECT service, weight, list(session_id ORDER BY session_id) FROM traces WHERE run_id IS NULL GROUP BY ALL"
    )

    def sample(names, share=0.25):
        return sorted(name for name in names if sampling.draw(name) < share)

    assert {service: rest for service, *rest in found} == {
        "lone": [4, sample(spans[0].trace_id.hex() for spans in lone)],
        "half": [4, sample(NAMES)],
        "eighth": [8, sample(NAMES, 0.125)],
        "all": [4, sample(NAMES)],
        "by trace": [2, sorted(NAMES)],
        "numbers": [4, sample(map(str, range(40)))],
    }
    assert len(found) == 6
    assert sql("SELECT weight, count(*) FROM sessions WHERE run_id = '0123abcd' GROUP BY 1") == [(1, 25)]
    assert sql("SELECT bool_and(trace_state LIKE '%other=1%') FROM spans WHERE service = 'half'") == [(True,)]


@slow
def test_spans_that_come_after_the_wait_bias_nothing():
    names = KEPT[:5] + DROPPED[:5]
    stragglers = [named_by(name, ID, [2]) for name in names]
    long_turns = [named_by(name, ID, [2]) for name in names]
    jobs = [(span("POST /jobs", {"http.route": "/jobs"}), turn(name)) for name in names]
    for root, spans in jobs:
        spans[-1].parent_span_id = root.span_id
        for one in spans:
            one.trace_id = root.trace_id
    with sampler(COLLECTOR_WAIT_AFTER_ROOT="1s", COLLECTOR_WAIT_FOR_ROOT="2s") as collector:
        collector.send(
            request([one for spans in stragglers for one in spans[1:]], "stragglers"),
            request([one for spans in long_turns for one in spans[:2]], "long"),
            request([root for root, _ in jobs], "jobs"),
        )
        wait_for(lambda: collector.metric("processor_tail_sampling_count_traces_sampled", "unmarked") == 30)
        collector.send(
            request([spans[0] for spans in stragglers], "stragglers"),
            request([spans[2] for spans in long_turns], "long"),
            request([one for _, spans in jobs for one in spans], "jobs"),
        )
    counts = dict(sql("SELECT service, count(*) FROM spans GROUP BY 1"))
    assert counts == {"stragglers": 15, "long": 30, "jobs": 30}
    for view in ("sessions", "traces"):
        weighed = sql(f"SELECT service, session_id, weight, complete FROM {view} WHERE weight IS NOT NULL")
        assert sorted(weighed) == sorted((service, name, 4, True) for service in counts for name in KEPT[:5])


@slow
def test_real_stacks_are_drawn_by_the_session_that_spanvet_finds(recordings):
    spanvet.import_files(RECORDINGS, "direct")
    with sampler(50) as collector:
        collector.send(*recordings, logs("of no trace"))
    query = "SELECT * EXCLUDE (weight) FROM sessions ORDER BY ALL"
    kept = {name for (name,) in sql("SELECT session_id FROM sessions", "direct") if sampling.draw(name) < 0.5}
    assert sql(query) == [row for row in sql(query, "direct") if kept & set(row)] != sql(query, "direct")
    assert sql("SELECT DISTINCT weight FROM sessions") == [(2,)]
    assert sql("SELECT count(*) - 1 FROM logs") == sql("SELECT count(*) FROM logs", "direct")


@slow
def test_rates_equal_those_of_spanvets_own_sample_and_nest_with_it(workload):
    check = {"type": "tool_requires", "tool": "refund_order", "after": "get_order"}
    spanvet.import_files(workload / "otlp", "direct")
    with sampler(30) as collector:
        collector.send(*read_requests(workload / "otlp"))

    def scored(name, share, store):
        Path("checks.yaml").write_text(json.dumps({"checks": [check | {"name": name, "sample": share}]}))
        (found,) = spanvet.evaluate(store=store, config="checks.yaml").checks
        query = f"SELECT session_id, status, round(weight, 9) FROM scores WHERE check_name = '{name}' ORDER BY 1"
        return round(found.rate.value, 9), sql(query, store)

    for name, share, overall in [("all", "100%", "30%"), ("larger", "50%", "30%"), ("smaller", "10%", "10%")]:
        assert scored(name, share, None) == scored(name, overall, "direct")
    assert sql("SELECT DISTINCT weight FROM scores WHERE check_name = 'smaller'") == [(10,)]
