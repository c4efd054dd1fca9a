"""Follows the README and the five walks as a reader would, block by block, in an empty folder.

A block that begins with `# NAME` or `# add to NAME` is a file. Any other is run, and must print what the page shows,
where `...` stands for any text. A command must exit with 0, unless its line says `# exits with 1`.
"""

import doctest
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from manual import blocks
from support import ROOT, cli

WALKS = [
    ("README.md",),
    ("docs/instrument.md", "docs/sample.md"),
    ("docs/query.md", "docs/drift.md"),
    ("docs/gate.md",),
]
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


@pytest.fixture
def serve(monkeypatch):
    """Starts a receiver on free ports, since the usual ones may be taken, and points the agents at it."""

    def start():
        command = ["spanvet", "serve", "--http-port=0", "--grpc-port=0"]
        process = running.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        running.callback(process.terminate)
        monkeypatch.setenv("SPANVET_ENDPOINT", re.search(r"http://\S+", process.stderr.readline())[0])

    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with ExitStack() as running:
        yield start


def run(line, shown, serve):
    words = shlex.split(line, comments=True)
    if words[:2] == ["python3", "run.py"]:  # it would install a second copy, and run these tests again
        return
    if words == ["spanvet", "serve"]:
        serve()
        return
    # In this process a command saves loading the libraries. `run` needs its own, to import the agent anew.
    if words[0] == "spanvet" and words[1] != "run":
        done = cli(*words[1:])
        status = done.exit_code
    else:
        done = subprocess.run(["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True, timeout=300)
        status = done.returncode
    story = f"$ {line}\n{done.stdout}{done.stderr}"
    assert status == int(line.endswith("# exits with 1")), story
    assert shown is None or doctest.OutputChecker().check_output(shown, done.stdout, LOOSELY), story


def follow(language, text, serve):
    if file := re.match(r"(?:#|--) (add to )?(\S+\.\w+)\n", text):
        with Path(file[2]).open("a" if file[1] else "w", encoding="utf-8") as opened:
            opened.write(text)
    elif language == "sh":
        for line in text.splitlines():
            run(line, None, serve)
    elif language == "console":
        for step in re.split(r"(?m)^\$ ", text)[1:]:
            run(*step.split("\n", 1), serve)
    else:
        assert language == "pycon", f"A reader would not know what to do with:\n{text}"
        example = doctest.DocTestParser().get_doctest(text, {}, "the page", None, 0)
        assert not doctest.DocTestRunner(optionflags=LOOSELY).run(example).failed


@pytest.mark.parametrize("pages", WALKS, ids=" then ".join)
def test_a_reader_gets_what_the_pages_show(pages, serve):
    for page in pages:
        found = blocks(ROOT / page)
        assert found
        for language, text in found:
            follow(language, text, serve)
