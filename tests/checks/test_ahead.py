"""Chunks that are evaluated ahead of the loop that stores their scores."""

import spanvet
from spanvet.checks import ToolCalled, ahead, pieces
from spanvet.store import by_session
from support import load, sql, turn

CHECKS = [ToolCalled(name="whole", tool="a"), ToolCalled(name="turns", tool="a", level="trace", sample="50%")]
SCORES = "SELECT * EXCLUDE (scored_at) FROM scores ORDER BY check_name, session_id"


def test_they_give_the_same_scores_and_none_twice_though_another_run_stores_some_first(monkeypatch):
    monkeypatch.setattr(by_session, "_FILE_BYTES", 8_000)
    spans = [span for n in range(20) for span in turn(f"s{n}", calls=["a"] * (n % 3), at=1000 * n)]
    for store in ("whole", "cut"):
        load(spans, store=store)
    spanvet.evaluate(CHECKS, "whole")
    monkeypatch.setattr(pieces, "_CHUNK_ROWS_WITHOUT_TEXT", 1)
    start, stamped = ahead.Threads.start, []

    def overtaken(threads, piece, checks, due):
        assert piece.scorer.score(piece.sessions.head(1)).considered == 1
        stamped.extend(sql("SELECT check_name, session_id, scored_at FROM scores", "cut"))
        return start(threads, piece, checks, due)

    monkeypatch.setattr(ahead.Threads, "start", overtaken)
    spanvet.evaluate(CHECKS, "cut")
    assert sql(SCORES, "cut") == sql(SCORES, "whole")
    assert stamped and set(stamped) < set(sql("SELECT check_name, session_id, scored_at FROM scores", "cut"))
