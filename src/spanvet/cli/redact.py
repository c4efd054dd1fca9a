"""`spanvet redact`."""

from __future__ import annotations

import click

from spanvet.cli.common import config_option, format_option, print_json, printable, store_option


@click.command("redact")
@click.argument("text", required=False)
@click.option("--reset", is_flag=True, help="Drop the store's rules that the config no longer has.")
@store_option
@config_option
@format_option()
def command(text: str | None, reset: bool, store: str | None, config: str | None, output_format: str) -> None:
    """Show what the store redacts, or what it makes of TEXT.

    The store keeps every rule that a config has given it, so that no command lets raw text in by oversight. To drop a
    rule, remove it from `redact:` and run this with --reset. What is already stored is never rewritten.

    \b
    Example:
      spanvet redact '{"to": "ann@example.com", "password": "hunter2"}'
    """
    from spanvet.api.privacy import redaction

    found = redaction(store, config=config, text=text, reset=reset)
    if output_format == "json":
        print_json(found)
    elif found.text is not None:
        click.echo(printable(found.text))
    else:
        lines = [f"Redacted from now on: {found.rules}." if found.rules else "Nothing is redacted."]
        if found.not_in_config:
            lines.append(f"Not in the config, but kept until `spanvet redact --reset`: {found.not_in_config}.")
        click.echo(printable("\n".join(lines)))
