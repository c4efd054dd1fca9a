"""Where alerts go."""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator

from spanvet.credentials import hosts_only
from spanvet.documents import Settings, folder_of, not_among, spelled
from spanvet.errors import SpanvetError
from spanvet.monitor.endpoint import Endpoint, Recipient

_COMMAND_SECONDS = 60
_SLACK_CHARS = 2_900  # of 3,000 in a block
Alert = dict[str, Any]  # id, kind, title, text, and `alarms`


class Webhook(Endpoint):
    """Posts each alert as JSON."""

    type: Literal["webhook"] = "webhook"

    def send(self, alert: Alert) -> None:
        self.post(json.dumps(alert).encode(), {"Content-Type": "application/json", "Idempotency-Key": alert["id"]})


class Slack(Endpoint):
    """Posts each alert as a message to an incoming webhook of Slack's."""

    type: Literal["slack"] = "slack"

    def send(self, alert: Alert) -> None:
        # As plain text, a value from a span can neither mention a channel nor pass for a link.
        def plain(text: str, most: int) -> dict[str, Any]:
            return {"type": "plain_text", "text": text if len(text) <= most else text[: most - 1] + "…", "emoji": False}

        message = {
            "text": alert["title"].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
            "mrkdwn": False,
            "blocks": [
                {"type": "header", "text": plain(alert["title"], 150)},
                {"type": "section", "text": plain(alert["text"], _SLACK_CHARS)},
            ],
        }
        self.post(json.dumps(message).encode(), {"Content-Type": "application/json"})


def _words(given: Any) -> Any:
    return shlex.split(given) if isinstance(given, str) else given


class Command(Recipient):
    """Runs a program, without a shell, and gives it each alert as JSON on standard input."""

    type: Literal["command"] = "command"
    run: Annotated[list[str], BeforeValidator(_words, json_schema_input_type=str | list[str]), Field(min_length=1)]
    """The program and its arguments. It runs in the config's folder, and must exit with 0 within a minute."""
    _folder: Path = PrivateAttr()

    @model_validator(mode="after")
    def _with_folder(self, info: ValidationInfo) -> Command:
        self._folder = folder_of(info)
        return self

    @property
    def shown(self) -> str:
        return hosts_only(self.run[0]).partition("=")[0]  # its arguments may hold a secret, and so may what it prints

    def send(self, alert: Alert) -> None:
        quiet = subprocess.DEVNULL
        try:
            program = subprocess.Popen(
                self.run, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd=self._folder, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise SpanvetError(f"it cannot be run: {getattr(error, 'strerror', error)}") from None
        with program:
            try:
                program.communicate(json.dumps(alert).encode() + b"\n", _COMMAND_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(program.pid, signal.SIGKILL)
                raise SpanvetError(f"it did not end within {_COMMAND_SECONDS} seconds") from None
        if program.returncode:
            raise SpanvetError(f"it exited with status {program.returncode}")


_TYPES: dict[str, type[Settings]] = {"webhook": Webhook, "slack": Slack, "command": Command}


def _by_type(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, dict):
        if isinstance(value, Settings):
            return value
        raise ValueError("write a destination as {type: webhook, url: ...}")
    name = next((value[key] for key in value if spelled(key) == "type"), None)
    if spelled(name) not in _TYPES:
        raise not_among("destination type", name, _TYPES, "type")
    return _TYPES[spelled(name)].model_validate(value, context=info.context)


Destination = Annotated[Webhook | Slack | Command, BeforeValidator(_by_type)]
