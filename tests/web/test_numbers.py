"""The pages' numbers are those of `eval`, and each leads to the sessions behind it."""

import html
import re
from pathlib import Path

import spanvet
from spanvet.wording import dollars, percent
from support import load, request, sql, turn

CONFIG = """checks:
  - {name: lookup-first, type: tool_requires, tool: refund_order, after: get_order}
  - {name: brief, type: length, unit: words, max: 50, level: trace}
  - {name: no-tool-errors, type: budget, max_tool_errors: 0, sample: 40%}
"""


def links(text):
    return [(html.unescape(href), inner) for href, inner in re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', text)]


def counts_at(served, address):
    """The sessions that a list has, and the verdicts."""
    said = re.search(r'id="total">(.*?)<', served.get(address).text)[1]
    numbers = [int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", said)]
    return numbers[0], numbers[-1]


def test_rates_are_evals_and_every_count_leads_to_its_sessions(workload, serve):
    Path("spanvet.yaml").write_text(CONFIG)
    spanvet.import_files(workload / "otlp")
    ((since,),) = sql("SELECT strftime(quantile_disc(start_time, 0.3), '%Y-%m-%dT%H:%M:%SZ') FROM sessions")
    spanvet.evaluate()
    summary, served = spanvet.evaluate(since=since), serve()
    totals, *cards = served.get("/", since=since).text.split("data-check=")
    for check, card in zip(summary.checks, cards, strict=True):
        value, low, high = map(percent, (check.rate.value, check.rate.low, check.rate.high))
        assert f'{value}</a> <span class="soft">{low} to {high}' in card
        found = {text: counts_at(served, href)[1] for href, text in links(card) if re.fullmatch(r"[\d,]+ \w+", text)}
        assert found == {f"{count:,} {status}": count for status, count in check.counts.items() if count}
    assert [f"of {summary.sessions} sessions" in card for card in cards] == [False, False, True]
    stretches = [
        (href, int(re.search(r"(\d+) sessions<", text)[1])) for href, text in links(cards[2]) if "<title>" in text
    ]
    assert sum(count for _, count in stretches) == summary.checks[2].counts["pass"] + summary.checks[2].counts["fail"]
    assert all(counts_at(served, href)[0] == count for href, count in stretches)
    ((cost, failing),) = sql(
        "SELECT sum(cost_usd), count(*) FILTER (session_id IN (SELECT session_id FROM scores WHERE status = 'fail')) "
        f"FROM sessions WHERE start_time >= '{since}'"
    )
    leads = {text: href for href, text in links(totals)}
    for text, count in [
        (str(summary.sessions), summary.sessions),
        (str(failing), failing),
        (dollars(cost), summary.sessions),
    ]:
        assert counts_at(served, leads[text])[0] == count


def test_an_edited_check_shows_none_of_its_old_scores(serve):
    config = Path("spanvet.yaml")
    config.write_text("checks: [{name: calls, type: tool_called, tool: a}]")
    load(turn("one", calls=["b"]))
    spanvet.evaluate()
    served = serve()
    assert "1 fail" in served.get("/").text
    config.write_text("checks: [{name: calls, type: tool_called, tool: bb}]")
    assert "No session of this period is scored yet" in served.get("/").text
    assert "No check has scored" in served.get("/session", id="one").text
    config.write_text("checks: [{name: calls, type: tool_caled}]")
    assert "The config has a mistake" in served.get("/").text


def test_test_runs_and_the_demo_stay_out_of_production(serve):
    load(request(turn("made-up") + turn("made-up-too"), "spanvet-demo"))
    spanvet.connect()
    served = serve()
    assert counts_at(served, "/sessions")[0] == 2
    load(turn("real"))
    Path("cases.yaml").write_text("- {id: a, input: Hi, checks: [{type: contains, text: Bye}]}")
    spanvet.run("cases.yaml", spanvet.agent(lambda text: "Hello"), safe=True)
    spanvet.connect()
    queries = ["", "service=spanvet-demo", "traffic=tests", "traffic=all", "status=fail", "traffic=tests&status=fail"]
    assert [counts_at(served, f"/sessions?{query}")[0] for query in queries] == [1, 2, 1, 4, 0, 1]
    assert re.search(r"Sessions</h3>\s*<a[^>]*>(\d+)<", served.get("/").text)[1] == "1"


def test_the_overview_has_evals_corrected_rate(serve):
    Path("spanvet.yaml").write_text("checks: [{name: looked, type: tool_called, tool: look}]")
    load([span for n in range(60) for span in turn(f"s{n}", calls=["look"] * (n % 5 > 0), at=n * 3_600_000)])
    spanvet.evaluate()
    served, labels = serve(), spanvet.Labels()
    assert "data-later" not in served.get("/").text
    queue = labels.new_queue("looked", size=50, seed=1)
    rows = [f"{queue.name},{n},{'pass' if n % 2 else 'fail'}" for n in range(1, 51)]
    Path("answers.csv").write_text("\n".join(["queue,position,verdict", *rows]))
    labels.import_sheet("answers.csv")
    rates = []
    for since in (None, "2027-01-02"):
        rates.append(rate := spanvet.evaluate(since=since).checks[0].corrected.rate)
        (address,) = re.findall(r'data-later="(.*?)"', served.get("/", since=since or "all").text)
        shown = served.get(html.unescape(address)).text
        assert f'<b>{percent(rate.value)}</b> <span class="soft">{percent(rate.low)} to {percent(rate.high)}' in shown
    assert rates[0] != rates[1]


def test_each_drift_tile_leads_to_its_own_sessions(serve):
    Path("spanvet.yaml").write_text("checks: [{name: looked, type: tool_called, tool: look}]")
    sessions = [turn(f"s{n}", calls=["look"] * (n % 3 > 0), at=n * 4 * 3_600_000) for n in range(60)]
    load([span for n, spans in enumerate(sessions) for span in spans if n % 7 or span.parent_span_id])
    labels = spanvet.Labels()
    labels.new_queue("looked", size=1).answer(1, "pass")
    metrics = {metric.name: metric for metric in spanvet.drift().metrics if metric.points}
    served = serve()
    tiles = re.findall(r'<h3 class="soft">(.*?)</h3>(.*?)</section>', served.get("/drift").text, re.DOTALL)
    assert [name for name, _ in tiles] == list(metrics) and "looked agreement with people" in metrics
    for name, tile in tiles:
        recent = metrics[name].recent
        wanted = round(recent.sessions * (recent.value if name.startswith("sessions") else 1))
        found = [counts_at(served, href)[0] for href, _ in links(tile)[:1]]
        assert found == ([] if "agreement" in name else [wanted]), name


def test_a_merged_mode_leads_to_the_sessions_of_both(serve):
    load(turn("one") + turn("two") + turn("three"))
    labels = spanvet.Labels()
    for session, mode in [("one", "rude"), ("two", "curt"), ("three", "slow")]:
        labels.add(session, "fail", modes=mode)
    served = serve()
    assert counts_at(served, "/sessions?mode=rude")[0] == 1
    labels.merge_modes("curt", "rude")
    assert counts_at(served, "/sessions?mode=rude")[0] == labels.modes().modes[0].sessions == 2
