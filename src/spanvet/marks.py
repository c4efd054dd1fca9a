"""How test traffic is told from production's: the trace ids and the session ids of a run contain the run's id.

So the mark survives an agent that passes on only one of them, and any receiver finds it in the spans alone.
"""

import re
import secrets

_TRACE_PREFIX = "7e57ca5e5d"  # a random id starts so once in 10^12
TRACE = rf"^{_TRACE_PREFIX}([0-9a-f]{{8}})"
SESSION = r"spanvet-([0-9a-f]{8})-"
TURN_SCOPE = "spanvet.run"  # of the span that the runner puts around each turn
BLANKS = ("", "None", "null", "undefined", "unknown")  # what code writes for an id or a name that it does not have


def new_run_id() -> str:
    return secrets.token_hex(4)


def new_trace_id(run_id: str) -> str:
    """It ends in the seven random bytes that samplers read."""
    return f"{_TRACE_PREFIX}{run_id}{secrets.token_hex(7)}"


def new_session_id(run_id: str) -> str:
    return f"spanvet-{run_id}-{secrets.token_hex(6)}"


def run_of(trace_id: int, session_id: str = "") -> str | None:
    found = re.search(SESSION, session_id) or re.match(TRACE, f"{trace_id:032x}")
    return found[1] if found else None
