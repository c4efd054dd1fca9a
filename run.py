#!/usr/bin/env python3
"""Runs spanvet from this checkout, setting up `.venv` first if need be.

python3 run.py demo           or any other spanvet command
python3 run.py test [ARGS]    the tests; ARGS go to pytest, and `-m slow` picks the slow ones
python3 run.py lint           ruff, mypy, and the direction of imports
python3 run.py docs           rewrites docs/reference/ from the code
python3 run.py bench [ARGS]   the benchmarks
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = ROOT / ".venv" / "bin"
TASKS = {
    "test": [["pytest", "-q", "-n", "auto", "--dist", "loadfile", "--no-loadscope-reorder"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    "docs": [["python", "docs/reference/generate.py"]],
    "bench": [["python", "-m", "benchmarks"]],
}


def install(extras):
    """Installs once for each state of pyproject.toml. The tools of `dev` include all that running needs."""
    state = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    stamps = [BIN.parent / f"installed-{state}{wanted}" for wanted in (extras, "[dev]")]
    if not any(stamp.exists() for stamp in stamps):
        print("Installing into .venv ...", file=sys.stderr)
        venv.create(BIN.parent, with_pip=True)
        subprocess.run([BIN / "python", "-m", "pip", "install", "--quiet", "-e", f"{ROOT}{extras}"], check=True)
        stamps[0].touch()


def main(arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("spanvet needs Python 3.11 or later.")
    os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    task = TASKS.get(arguments[0]) if arguments else None
    install("[dev]" if task else "")
    if not task:
        os.execv(BIN / "spanvet", ["spanvet", *arguments])
    for command in task:
        subprocess.run([*command, *arguments[1:]], cwd=ROOT, check=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
