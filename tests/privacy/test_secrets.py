"""No key, password or secret address is shown or stored, even where it is misplaced or a server quotes it."""

import json
from pathlib import Path

import pytest

from chat_server import Raw, chat_server, refused
from spanvet.credentials import is_variable
from spanvet.models import ChatModel
from support import cli, load, turn
from upkeep.kit import holding

CANARY = "c4n4ryZq81xw73Lp"


@pytest.mark.parametrize(
    "text",
    [
        "judge: {model: m, api_key_env: KEY}",
        "judge: {model: m, api_key_env: sk-KEY}",
        "judge: {model: m, api_key: KEY}",
        "judge: {model: m, api_key:KEY}",
        "judge: {model: m, base_url: 'me:KEY@host/v1'}",
        "judge: {model: m, base_url: ['https://me:KEY@host']}",
        "judge: {model: m, api_key_env: KEY, api_key_env: KEY}",
        "judge: [{model: m, api_key: KEY}]",
        "embeddings: https://host/KEY",
        "alerts: https://hooks.example.com/KEY",
        "alerts: {type: 'https://hooks.example.com/KEY'}",
        "alerts: {https://hooks.example.com/KEY}",
        "alerts: {type: slack, url: 'hooks.example.com/KEY'}",
        "alerts: {type: slack, url_env: 'https://hooks.example.com/KEY'}",
        "alerts: {type: slack, url_env: KEY}",
        "alerts: {type: command, run: {mail: KEY}}",
        "export: {url: 'http://127.0.0.1:1', headers: 'X-Team: KEY'}",
        "export: {url: 'http://127.0.0.1:1', headers_env: {X-Team: KEY}}",
        "export: [{url: 'http://127.0.0.1:1', headers: {X-Team: KEY}}]",
        "agent: {url: 'http://127.0.0.1:1', headers: [KEY]}",
        "agent: {url: 'http://me:KEY@127.0.0.1:1'}",
        "agent: {function: 'https://host/KEY'}",
        "agent: {command: [curl, 'x?k=KEY&q={{input}}']}",
    ],
)
def test_a_mistake_in_the_config_is_placed_but_not_quoted(text):
    Path("spanvet.yaml").write_text(text.replace("KEY", CANARY))
    result = cli("alerts", "--test")
    assert result.exit_code == 2
    assert "spanvet.yaml, line 1" in result.stderr
    assert CANARY[:8].lower() not in result.output.lower()


def test_settings_made_in_python_show_no_secret():
    assert CANARY not in repr(ChatModel(model="m", base_url=f"https://me:{CANARY}@host"))
    with pytest.raises(ValueError, match="not its value") as raised:
        ChatModel(model="m", api_key_env=CANARY)
    assert CANARY not in str(raised.value)


@pytest.mark.parametrize(
    "name", ["OPENAI_API_KEY", "gpt4o_key", "K8S_LLM_PROXY_TOKEN_2", "myOpenAIKey", "AZUREOPENAIKEY2"]
)
def test_usual_names_of_variables_are_taken(name):
    assert is_variable(name)


def test_servers_that_quote_every_secret_get_none_into_output_or_store(monkeypatch):
    for name in ("JUDGE", "HOOK_HEADER", "AGENT_HEADER", "SMTP_PASSWORD"):
        monkeypatch.setenv(name, f"{CANARY}{name}")
    load(turn("s"))
    Path("cases.jsonl").write_text('{"input": "Hi", "gold": "Hello"}')
    with chat_server() as server:
        address = f"127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HOOK", f"http://{address}/{CANARY}")
        model = {
            "model": "m",
            "base_url": f"http://me:{CANARY}@{address}/{CANARY}",
            "api_key_env": "JUDGE",
            "retries": 0,
        }
        sent = {"headers": {"X-Own": f"{CANARY}own"}, "headers_env": {"X-Env": "AGENT_HEADER"}}
        config = {
            "judge": model,
            "embeddings": model,
            "agent": {"url": f"http://{address}/?code={CANARY}", **sent, "safe": True, "output": "text"}
            | {"listen": "127.0.0.1:0", "wait_for_spans": "1ms"},
            "alerts": [
                {"type": "slack", "url_env": "HOOK"},
                {"type": "webhook", "url": f"http://{address}/{CANARY}", "headers_env": {"X-Env": "HOOK_HEADER"}},
                {"type": "command", "run": f"PASSWORD={CANARY} mail"},
            ],
        }

        def quoting(status):
            def answer(_):
                quoted = f"{config['agent']['url']} " + " ".join(server.headers[-1].values())
                return Raw(200, json.dumps({"echo": quoted})) if status == 200 else refused(status, quoted)

            return answer

        def output(status, *arguments, checks=()):
            server.answer = quoting(status)
            Path("spanvet.yaml").write_text(json.dumps(config | {"checks": checks}))
            result = cli(*arguments)
            assert "rror" in result.output
            assert "spanvet.yaml, line" not in result.output
            return result.output

        crashing = "import os\ndef check(session):\n    raise ValueError('535 for ' + os.environ['SMTP_PASSWORD'])"
        Path("own.py").write_text(crashing)
        shown = [
            output(400, "eval", checks=[{"type": "helpful"}]),
            output(401, "eval", checks=[{"type": "helpful"}]),
            output(401, "eval", checks=[{"type": "similarity", "to": "Hi", "min_score": 0.5}]),
            output(500, "alerts", "--report", "--format", "json"),
            output(200, "run", "cases.jsonl", "--format", "json"),
            output(200, "run", "cases.jsonl", "--safe", "--agent", f"env TOKEN={CANARY} false", "--format", "json"),
            output(200, "run", "cases.jsonl", "--safe", "--agent", f"htps://host/{CANARY}"),
        ]
        config["judge"] = model | {"base_url": f"http://me:{CANARY}/x@127.0.0.1"}
        shown.append(output(400, "eval", checks=[{"type": "helpful"}]))
        Path("spanvet.yaml").write_text("checks: [{type: python, function: 'own.py:check'}]")
        shown += [cli("eval").output, cli("show", "s").output, cli("sql", "FROM runs").output]
    assert any(CANARY in str(headers) for headers in server.headers)
    assert "535 for [masked]" in shown[-2]
    assert [text for text in shown if CANARY[:8] in text] == []
    assert holding(CANARY[:8]) == set()
