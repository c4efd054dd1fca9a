"""Evaluate AI agents from their OpenTelemetry spans.

Names load on first use, so that an agent that only decorates its functions never imports the data libraries.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spanvet.api import (
        compare,
        connect,
        diagnose,
        drift,
        evaluate,
        export_scores,
        get_session,
        import_files,
        make_case,
        run,
        send_alerts,
        suggest,
    )
    from spanvet.checks.custom import Result, check
    from spanvet.checks.judges.judging import judging
    from spanvet.errors import SpanvetError
    from spanvet.labelling import Labels
    from spanvet.sdk import ToolSealed, agent, end_session, feedback, flush, incoming, init, model, session, step, tool
    from spanvet.sessions.objects import Session, Step, Trace
    from spanvet.upkeep import backup, forget, run_upkeep

__all__ = [
    "Labels",
    "Result",
    "Session",
    "SpanvetError",
    "Step",
    "ToolSealed",
    "Trace",
    "agent",
    "backup",
    "check",
    "compare",
    "connect",
    "diagnose",
    "drift",
    "end_session",
    "evaluate",
    "export_scores",
    "feedback",
    "flush",
    "forget",
    "get_session",
    "import_files",
    "incoming",
    "init",
    "judging",
    "make_case",
    "model",
    "run",
    "run_upkeep",
    "send_alerts",
    "session",
    "step",
    "suggest",
    "tool",
]

_HOMES = {
    **dict.fromkeys(["compare", "connect", "diagnose", "evaluate", "get_session", "import_files", "suggest"], "api"),
    **dict.fromkeys(["agent", "end_session", "flush", "init", "model", "session", "step", "tool"], "sdk"),
    **dict.fromkeys(["Session", "Step", "Trace"], "sessions.objects"),
    **dict.fromkeys(["Result", "check"], "checks.custom"),
    **dict.fromkeys(["ToolSealed", "feedback", "incoming"], "sdk"),
    **dict.fromkeys(["drift", "export_scores", "make_case", "run", "send_alerts"], "api"),
    **dict.fromkeys(["backup", "forget", "run_upkeep"], "upkeep"),
    "judging": "checks.judges.judging",
    "Labels": "labelling",
    "SpanvetError": "errors",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'spanvet' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"spanvet.{_HOMES[name]}"), name)
        return globals()[name]
