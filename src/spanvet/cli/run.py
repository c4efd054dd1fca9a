"""`spanvet run`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import click

from spanvet.cli.common import config_option, format_option, print_json, progress_bar, sheet_option, store_option
from spanvet.cli.judging import judge_options, judges_told
from spanvet.cli.results import Files, file_options, gate_options, print_report, taken_gate


@click.command("run")
@click.argument("dataset")
@click.option(
    "--agent", metavar="TARGET", help="A function such as app:answer, a URL or a command.  [default: the config's]"
)
@click.option("--safe", is_flag=True, default=None, help="Run the agent although its tools cannot all be sealed.")
@click.option(
    "--trials", type=click.IntRange(1), default=1, show_default=True, metavar="N", help="How often each case is run."
)
@click.option("--only", multiple=True, metavar="ID_OR_TAG", help="Only these cases. Repeatable; * stands for any text.")
@sheet_option
@click.option(
    "--concurrency",
    type=click.IntRange(1),
    metavar="N",
    help="How many trials run at once.  [default: the config's, or 4]",
)
@click.option("--timeout", metavar="DURATION", help="How long one turn may take.  [default: the config's, or 2m]")
@click.option("--resume", is_flag=True, help="Go on with the dataset's last unfinished run.")
@judge_options
@gate_options
@file_options
@store_option
@config_option
@format_option()
def command(output_format: str, **options: Any) -> None:
    """Send test cases to the agent, and score its spans.

    Tools that are not declared read-only do not execute. The exit status is 1 if the gate fails.

    \b
    Example:
      spanvet run cases.yaml --agent app:answer --trials 3
    """
    from spanvet.api import run
    from spanvet.sdk.sealing.process import has_hanging_turns

    gate, files = taken_gate(options), Files.taken(options, [options["dataset"]])
    try:
        with judges_told(options, output_format), progress_bar("Running") as advance, _agent_apart():
            report = run(gate=gate, progress=advance, **options)
    except KeyboardInterrupt:
        click.echo("\nInterrupted. Add --resume to go on from the trials that have ended.", err=True)
        raise
    files.write(report, report.gate)
    if output_format == "json":
        print_json(report)
    else:
        print_report(report, options["store"])
    if _is_own_process() and has_hanging_turns():  # Python would wait for their threads
        sys.stdout.flush()
        os._exit(int(report.failed_gate))
    if report.failed_gate:
        sys.exit(1)


def _is_own_process() -> bool:
    """False where another program, such as a test, calls the command with streams of its own."""
    return sys.stdout is sys.__stdout__


@contextmanager
def _agent_apart() -> Iterator[None]:
    """What the agent prints goes to standard error, and what it leaves behind stays sealed until the process ends."""
    from spanvet.sdk.sealing import process

    if is_own_process := _is_own_process():
        sys.stdout.flush()
        output = os.dup(1)
        os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if is_own_process:
            process.stay_sealed()
            os.dup2(output, 1)
            os.close(output)
