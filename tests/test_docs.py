"""The manual says what the product does. test_walks.py runs its walks."""

import ast
import json
import pkgutil
import re
import runpy
import shlex
from pathlib import Path
from typing import get_args

import click
import jsonschema_rs
import pytest

import spanvet
from manual import PAGES, blocks
from spanvet.checks import Judge, Similarity
from spanvet.cli import main
from spanvet.cli.schema import json_schema
from spanvet.config import load as load_config
from spanvet.documents import read_yaml
from spanvet.runs.dataset_files import read_dataset
from spanvet.sessions.dialects.base import Fact
from support import ROOT, Call, cli, load, sql, turn

REFERENCE = runpy.run_path(ROOT / "docs/reference/generate.py")
COMMANDS = list(REFERENCE["every_command"]())
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
each_command = pytest.mark.parametrize("context", COMMANDS, ids=lambda one: one.command_path)
READERS_FILES = {
    "prices.csv": "Product,SKU,Price,Discount\nKettle,K-1,$39.90,10%\n",
    "delivery.csv": "Country,Method,Delivery\nGermany,Standard,3-5\n",
}
UNITS = {"million": 10**6, "MiB": 2**20, "GiB": 2**30, "minutes": 60}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", page.read_text()))
    return [((page.parent / target if target else page).resolve(), anchor) for target, anchor in found]


@each_page
def test_links_lead_somewhere(page):
    for to, anchor in links(page):
        assert to.exists(), to
        assert not anchor or anchor in anchors(to), f"{to}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(ROOT.resolve().glob("docs/**/*.md")) <= {to for to, _ in links(ROOT / "README.md")}


def test_the_pages_that_the_source_names_exist():
    files = [file for pattern in ("src/**/*.py", "src/**/*.sql", "*.yaml", "*/*.yaml") for file in ROOT.glob(pattern)]
    named = {name for file in files for name in re.findall(r"(?<![\w/])docs/[\w/]+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", REFERENCE["PAGES"], ids=lambda page: page.name)
def test_the_reference_is_current(page):
    assert page.read_text("utf-8") == REFERENCE["text_of"](page), "Run `python3 run.py docs`."


def test_every_fact_is_described():
    assert [fact for fact in get_args(Fact) if f"`{fact}`" not in (ROOT / "docs/sessions.md").read_text()] == []


def test_the_limits_are_the_codes():
    stated = re.findall(r"(\d[\d,.]*) ?(\w*)[a-z ]*<!-- ([\w.]+) -->", text := (ROOT / "docs/limits.md").read_text())
    assert len(stated) == text.count("<!--") - 1
    for figure, unit, name in stated:
        constant = pkgutil.resolve_name(f"spanvet.{name}") * (2**20 if name.endswith("_MIB") else 1)
        assert float(figure.replace(",", "")) * UNITS.get(unit, 1) == constant, name


@each_page
def test_commands_have_the_options_shown(page):
    for line in re.findall(r"(?:^ *|`|\$ )(?:spanvet|python3 run\.py) ([a-z][^`#|\n]*)", page.read_text(), re.M):
        name, *words = line.split()
        if command := main.get_command(None, name):
            if words and words[0] in getattr(command, "commands", {}):
                command = command.commands[words[0]]
            options = {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}
            assert set(re.findall(r"(?<= )--[a-z-]+", re.sub(r'".*"', "", line))) <= options, line


@each_command
def test_a_commands_help_is_whole_and_its_example_parses(context):
    command = context.command
    assert not command.get_short_help_str(59).endswith("..."), "its first sentence is cut in the list of commands"
    assert [one.name for one in command.params if isinstance(one, click.Option) and not one.help] == []
    examples = re.findall(rf"^ +{context.command_path}\b([^>\n]*)", command.help.partition("Example")[2], re.M)
    assert examples
    for arguments in examples:
        command.make_context(context.info_name, shlex.split(arguments))


@pytest.mark.parametrize("flag", ["--store", "--config", "--service", "--since", "--until", "--check", "--to"])
def test_an_option_has_one_form_in_all_commands(flag):
    forms = {option.metavar for context in COMMANDS for option in context.command.params if flag in option.opts}
    assert len(forms) == 1


@pytest.fixture(scope="module")
def validator():
    return jsonschema_rs.validator_for(json_schema())


def as_dataset(shown):
    """None for a config. A part of a dataset gets what it lacks."""
    if isinstance(shown, list) or "cases" in shown:
        return shown
    return {**shown, "cases": [{"input": "Hello"}]} if "stubs" in shown else None


def run_unless_it_needs_a_model(checks):
    if checks := [check for check in checks if not isinstance(check, Judge | Similarity)]:
        load(turn("chat-17", calls=["get_order", Call("refund_order", {"order_id": "7", "amount": 150})]))
        assert [check.name for check in spanvet.evaluate(checks).checks if check.counts["error"]] == []


@each_page
def test_the_yaml_and_python_shown_are_valid(page, validator):
    for name, text in READERS_FILES.items():
        Path(name).write_text(text)
    for language, text in blocks(page):
        if language == "python":
            ast.parse(text)
            if text.startswith("# checks.py"):
                Path("checks.py").write_text(text)
        elif language == "yaml":
            Path("shown.yaml").write_text(text)
            if dataset := as_dataset(shown := read_yaml(Path("shown.yaml")).value):
                Path("cases.json").write_text(json.dumps(dataset))
                assert read_dataset("cases.json").cases
            else:
                validator.validate(shown)
                run_unless_it_needs_a_model(load_config("shown.yaml").checks)


def test_the_sql_shown_runs():
    load(turn("chat-17", calls=["get_order"]))
    found = [block for page in PAGES for block in blocks(page)]
    queries = [text for language, text in found if language == "sql"]
    queries += [query for _, text in found for query in re.findall(r'spanvet sql "([^"]+)"', text)]
    assert queries
    connection = spanvet.connect()
    for query in queries:
        connection.execute(query).fetchall()


def test_the_files_shown_are_read():
    (chat,) = [text for language, text in blocks(ROOT / "docs/stacks.md") if language == "json"]
    Path("chat.json").write_text(chat)
    assert cli("import", "chat.json").exit_code == 0
    assert sql("SELECT session_id, name, result FROM tool_calls") == [("c1", "get_order", "shipped")]
    (sheet,) = [text for language, text in blocks(ROOT / "docs/datasets.md") if language == "csv"]
    Path("cases.csv").write_text(sheet)
    assert [case.id for case in read_dataset("cases.csv").cases] == ["status", "greeting"]
