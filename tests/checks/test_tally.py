"""The sums that are kept between runs of `spanvet eval`."""

import random
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

import spanvet
from spanvet.checks import ToolCalled, tally
from spanvet.store import by_session
from spanvet.times import from_ns
from support import START_NS, load, request, sql, turn

CHECKS = [ToolCalled(name="whole", tool="a"), ToolCalled(name="turns", tool="a", level="trace", sample="50%")]


@pytest.fixture(autouse=True)
def _many_files(monkeypatch):
    monkeypatch.setattr(by_session, "_FILE_BYTES", 8_000)
    monkeypatch.setattr(by_session, "_SMALL_ROWS", 0)


def test_kept_sums_give_what_the_view_gives_as_sessions_come_change_and_are_scored_in_part():
    rng = random.Random(3)
    for step in range(4):
        numbers = [*range(12 * step, 12 * step + 12), *rng.sample(range(12 * step + 1), min(step, 2))]
        turns = [turn(f"s{n}", calls=["a"] * (rng.random() < 0.6), at=60_000 * n + 1000 * step) for n in numbers]
        load(request([span for spans in turns for span in spans], rng.choice(["shop", "shop", "travel"])))
        since = from_ns(START_NS + rng.choice([0, rng.randrange(12 * step + 1)]) * 60 * 10**9)
        asked = {"since": since, "sample": rng.choice([0.5, 1]), "gate": {"min_pass_rate": 0.5}}
        found = spanvet.evaluate(CHECKS, **asked)
        within = f"(SELECT service, session_id FROM sessions WHERE start_time >= '{since}')"
        assert [(found.sessions,)] == sql(f"SELECT count(*) FROM {within}")
        for check in found.checks:
            own = f"scores JOIN {within} USING (service, session_id) WHERE check_name = '{check.name}'"
            ((fails, rate, first),) = sql(
                "SELECT count_if(status = 'fail'), sum(weight * (status = 'pass')::INT) / sum(weight), "
                f"list(session_id ORDER BY start_time) FILTER (status = 'fail') FROM {own}"
            )
            assert (check.counts["fail"], check.rate and check.rate.value) == (fails, pytest.approx(rate))
            assert [example.session_id for example in check.examples] == (first or [])[:3]
    shutil.rmtree(".spanvet/tallies")
    assert asdict(spanvet.evaluate(CHECKS, **asked)) == asdict(found) | {"sessions_scored": 0}


def test_only_new_files_are_added_up_and_no_text_is_kept(monkeypatch):
    load(request([span for n in range(40) for span in turn(f"secret-{n}", at=1000 * n)], "secret-shop"))
    spanvet.evaluate(CHECKS, service="secret-shop")
    load(request(turn("secret-new", at=90_000), "secret-shop"))
    read, add_up = [], tally.Tally._of_chunk
    monkeypatch.setattr(tally.Tally, "_of_chunk", lambda self, files: read.extend(files) or add_up(self, files))
    assert spanvet.evaluate(CHECKS, service="secret-shop").checks[0].counts["fail"] == 41
    assert len(read) == 1
    (kept,) = Path(".spanvet/tallies").iterdir()
    assert "secret" not in repr(tally.pl.read_ipc(kept.read_bytes()).rows())
    kept.write_bytes(kept.read_bytes()[:100])
    assert spanvet.evaluate(CHECKS, service="secret-shop").checks[0].counts["fail"] == 41
