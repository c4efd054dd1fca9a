"""The `spanvet` command. Each subcommand parses, calls the Python API and renders; it imports the rest when run."""

from __future__ import annotations

import gc
import importlib
import logging
import sys
import warnings
from typing import Any

import click

from spanvet.errors import SpanvetError

# Each command, in the order of the help, and the module that has it as `command`.
_COMMANDS = {
    "demo": "demo",
    "init": "init",
    "serve": "serve",
    "import": "import_files",
    "doctor": "doctor",
    "show": "show",
    "sql": "sql",
    "eval": "evaluate",
    "drift": "drift",
    "alerts": "alerts",
    "export-scores": "export_scores",
    "run": "run",
    "case": "case",
    "compare": "compare",
    "label": "label",
    "calibrate": "calibrate",
    "suggest": "suggest",
    "redact": "redact",
    "upkeep": "upkeep",
    "forget": "forget",
    "backup": "backup",
    "schema": "schema",
}


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        return importlib.import_module(f"spanvet.cli.{_COMMANDS[cmd_name]}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except (SpanvetError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:  # click would exit with 1, which means that a gate failed
            sys.exit(130)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="spanvet")
def main() -> None:
    """Evaluate AI agents from their OpenTelemetry spans. Start with `spanvet demo`."""
    gc.set_threshold(100_000)  # loading libraries and parsing JSON make many objects, and few cycles
    logging.basicConfig(format="%(message)s")
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
