"""`spanvet init`."""

from __future__ import annotations

import json
import re
import shlex
from importlib import metadata, resources
from pathlib import Path

import click

from spanvet.errors import SpanvetError

_WORKFLOW = ".github/workflows/spanvet.yml"
_FILES = ("spanvet.yaml", "example_agent.py", "cases.csv", ".gitignore", _WORKFLOW)
_FROM_A_VARIABLE = "${{ vars.SPANVET_SOURCE }}"


@click.command("init")
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--source", metavar="URL", help="Where the workflow's pip finds spanvet: a git+https address or a wheel.")
def command(folder: Path, source: str | None) -> None:
    """Start a test suite that runs as it is, with no key.

    It has a config, an example agent, some cases and a workflow for GitHub Actions. A file that exists is left alone.

    \b
    Example:
      spanvet init evals
    """
    source = source or _installed_from()
    if source and (not re.search(r"/|\.whl$", source) or "${{" in source or source.startswith("-")):
        raise SpanvetError(f"{source!r} is not an address or a path. spanvet is in no package index.")
    kept = [name for name in _FILES if not _create(folder / name, source)]
    for name in _FILES:
        click.echo(f"{'Kept your own' if name in kept else 'Wrote'} {folder / name}")
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    click.echo(f"\nRun the cases with: {enter}spanvet run cases.csv")
    if "spanvet.yaml" in kept:
        click.echo("If your spanvet.yaml names no agent, add: --agent example_agent:answer")
    if ".gitignore" in kept and b".spanvet" not in (folder / ".gitignore").read_bytes():
        click.echo("Add .spanvet/ to your .gitignore: that folder will hold what users and agents say.")
    if _WORKFLOW not in kept:
        if not source:
            click.echo(
                "The workflow installs spanvet from the repository variable SPANVET_SOURCE. "
                "Set that to a git+https address, or to the path of a wheel."
            )
        if not (folder / ".git").exists() and any((above / ".git").exists() for above in folder.resolve().parents):
            click.echo(
                "GitHub reads workflows only at a repository's top. Move it there, and set its working-directory."
            )


def _installed_from() -> str | None:
    """The commit from which pip installed this copy, without any password in its address."""
    origin = json.loads(metadata.distribution("spanvet").read_text("direct_url.json") or "{}")
    if origin.get("vcs_info", {}).get("vcs") != "git" or not origin["url"].startswith("https://"):
        return None
    return f"git+{re.sub('//[^/]*@', '//', origin['url'])}@{origin['vcs_info']['commit_id']}"


def _create(path: Path, source: str | None) -> bool:
    text = (
        resources.files("spanvet.cli").joinpath("scaffold", f"{path.name.lstrip('.')}.txt").read_text(encoding="utf-8")
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text.replace("@SOURCE@", json.dumps(source) if source else _FROM_A_VARIABLE))
    except FileExistsError:
        return False
    return True
