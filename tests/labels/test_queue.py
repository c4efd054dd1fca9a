import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

import spanvet
from spanvet import Labels, SpanvetError
from spanvet.cli import main
from support import Call, cli, load, sql, turn


def test_changes_and_undos_are_new_records(labels):
    first = labels.add("s1", "pass", check="looked", note="fine", modes="Wrong Tool; made_up")
    second = labels.add("s1", False, check="looked")
    assert (second.verdict, second.note, second.modes) == ("fail", "fine", ["wrong-tool", "made-up"])
    assert labels.current("s1") == [second]
    Labels(labeller="bob").undo(second.label_id)
    assert labels.current("s1") == [first]
    assert sql("SELECT labeller, verdict, current, undoes FROM labels ORDER BY labelled_at") == [
        ("ann", "pass", True, None),
        ("ann", "fail", False, None),
        ("bob", None, False, second.label_id),
    ]
    with pytest.raises(SpanvetError, match="withdrawn already"):
        labels.undo(second.label_id)


def test_a_label_survives_a_kill(labels):
    code = "import os, spanvet; spanvet.Labels().add('s2', 'fail'); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert [(label.session_id, label.verdict) for label in labels.current()] == [("s2", "fail")]


def test_many_writers_lose_nothing_and_leave_few_files(labels):
    def work(name):
        own = Labels(labeller=name)
        return [own.add(f"s{n}", "pass").label_id for n in range(8)]

    with ThreadPoolExecutor(3) as pool:
        written = [label_id for ids in pool.map(work, "abc") for label_id in ids]
    assert sorted(label.label_id for label in labels.current()) == sorted(written)
    assert len(spanvet.store.Store().labels.refresh().files) <= 16


def test_labels_follow_a_trace_into_another_session():
    *early, root = turn(None, at=5000)
    root.attributes.add(key="gen_ai.conversation.id", value={"string_value": "chat"})
    load(early, turn("chat"))
    labels, trace_id = Labels(), root.trace_id.hex()
    labels.add(trace_id, "fail", turn=1)
    labels.add(trace_id, "fail", check="whole")
    load([root])
    expected = [("trace", "chat", False), ("session", "chat", True)]  # nobody has read the other turn
    assert [(label.level, label.session_id, label.outdated) for label in labels.current("chat")] == expected
    assert sql("SELECT level, session_id, outdated FROM labels ORDER BY labelled_at") == expected


def test_turns_and_steps_are_found_by_what_people_know(labels):
    load(turn("s0", calls=["a", "b"], at=90_000))
    with pytest.raises(SpanvetError, match="has 2 that fit"):
        labels.add("s0", "pass", check="each-turn")
    second = labels.add("s0", "pass", check="each-turn", turn=2)
    assert labels.add(second.trace_id, "pass", check="looked").level == "session"
    step = labels.add(second.trace_id, "fail", step=2)
    assert sql(f"SELECT name FROM steps WHERE span_id = '{step.span_id}'") == [("a",)]
    assert labels.add("s0", "fail", span_id=step.span_id).subject == step.subject


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("nobody", "pass"), "No session or trace has the id 'nobody'"),
        (("s1", "maybe"), "'maybe' is no verdict"),
        (("s1",), "needs a verdict, a note or a failure mode"),
    ],
)
def test_bad_labels(labels, given, message):
    with pytest.raises(SpanvetError, match=message):
        labels.add(*given)


def test_a_queue_shows_the_judge_only_after_the_answer(labels):
    queue = labels.new_queue("looked", size=4)
    seen = []
    while item := queue.next():
        answer = queue.answer(item.position, "pass", subject=item.subject)
        assert answer.judge.status == ("pass" if item.session.tool_calls else "fail")
        seen.append(item.session.session_id)
    assert len(set(seen)) == 4
    again = queue.undo()
    assert (again.position, again.own.verdict, queue.next().position) == (4, "pass", 4)
    progress = labels.queue("looked-random-1").progress()
    assert (progress.size, progress.done, progress.left, progress.own) == (4, 3, 1, 3)


def test_two_people_share_a_queue_and_a_third_settles_ties(labels):
    ann = labels.new_queue("looked", size=3)
    bob, cat = (Labels(labeller=name).queue(ann.name) for name in ("bob", "cat"))
    assert (ann.next().position, bob.next().position, ann.next().position) == (1, 2, 1)
    ann.answer(1, "pass")
    bob.answer(1, "fail")
    bob.answer(2, "skip")
    assert bob.next().position == 3
    assert (ann.skipped(), ann.next().position, cat.next().position) == ([1, 2], 2, 1)
    cat.answer(1, "fail")
    assert ann.skipped() == [2]


def test_a_session_that_grows_is_asked_about_again(labels):
    queue = labels.new_queue("looked", size=1)
    item = queue.next()
    queue.answer(1, "pass")
    load(turn(item.session.session_id, at=90_000))
    grown = labels.queue(queue.name).next()
    assert (grown.position, grown.has_grown, len(grown.session.traces)) == (1, True, 2)
    with pytest.raises(SpanvetError, match="has changed since it was shown"):
        queue.answer(1, "fail", subject=item.subject)
    assert queue.answer(1, "pass", subject=item.subject).label.subject == item.subject  # sent twice, stored once
    assert len(labels.current()) == 1 and queue.progress().left == 1
    queue.answer(1, "fail", subject=grown.subject)
    assert [(label.verdict, label.outdated) for label in labels.current()] == [("pass", True), ("fail", False)]


def sessions_in(queue):
    return {queue.item(n + 1).session.session_id for n in range(queue.plan.size)}


def test_failures_and_disagreements(labels):
    labels.add("s1", "pass", check="looked")
    labels.add("s3", "fail", check="looked")
    assert sessions_in(labels.new_queue("looked", "failures")) == {"s5", "s7", "s9"}
    assert sessions_in(labels.new_queue("looked", "disagreements")) == {"s1"}
    with pytest.raises(SpanvetError, match="no disagreement"):
        labels.new_queue("each-turn", "disagreements")


def test_labelling_in_the_terminal(labels):
    keys = "p" + "u" + "nRude\nmTone, too long\nf" + "s" + "q"
    shown = CliRunner().invoke(main, ["label", "next", "--check", "looked", "--as", "bob"], keys).stdout
    before, _, after = shown.partition("You: pass.")
    assert "1 of 10" in before and "The check" not in before and after.startswith(" The check: ")
    assert "1 of 10 done, 8 left for you" in shown
    stored = [(label.verdict, label.note, label.modes, label.labeller) for label in labels.current()]
    assert stored == [("fail", "Rude", ["tone", "too-long"], "bob"), ("skip", None, [], "bob")]
    CliRunner().invoke(main, ["label", "next", "--skipped", "--as", "bob"], "p")
    assert cli("label", "queues").stdout.split()[-8:] == [
        "looked-random-1",
        "looked",
        "random",
        "10",
        "2",
        "0",
        "8",
        "0",
    ]


def test_a_new_queue_can_be_printed_as_json(labels):
    made = json.loads(cli("label", "queue", "--size", 2, "--format", "json").stdout)
    assert (made["name"], made["size"]) == (labels.queues()[0].name, 2)


def test_a_queue_for_a_misspelt_check_is_refused(labels):
    refused = cli("label", "queue", "--check", "loked")
    assert refused.exit_code == 2 and "choose from: overall, looked, each-turn" in refused.stderr
    assert labels.queues() == []
    Path("spanvet.yaml").unlink()
    assert spanvet.Labels().new_queue("each-turn").plan.level == "trace"  # it still has scores


@pytest.mark.parametrize("level", ["session", "trace", "step"])
def test_calibrating_gives_the_labelled_items_the_verdicts_that_eval_would(level):
    Path("spanvet.yaml").write_text(f"checks: [{{name: fine, type: budget, max_tool_errors: 0, level: {level}}}]")
    calls = [[Call("look", failed=n % 3 == 0)] for n in range(8)]
    load([span for n in range(8) for span in turn(f"s{n // 2}", calls=calls[n], at=n * 1000)])
    labels = spanvet.Labels()
    queue = labels.new_queue("fine", size=3, seed=1)
    for position in (1, 2, 3):
        queue.answer(position, "pass")
    (before,) = labels.calibrate("fine").figures
    assert before.items == 3 and sql("FROM scores") == []
    spanvet.evaluate()
    assert labels.calibrate("fine").figures == [before]
