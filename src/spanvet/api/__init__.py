"""The Python interface to a store. The commands call these functions too.

`store` is a folder: by default SPANVET_STORE, or `.spanvet`. `config` is a file: by default `spanvet.yaml`, if there
is one. `progress` is called with how much is done and how much there is.
"""

from spanvet.api.monitoring import drift, drift_report, export_scores, send_alerts
from spanvet.api.scoring import evaluate, suggest
from spanvet.api.stores import (
    DEMO_SERVICE,
    PathLike,
    connect,
    diagnose,
    get_session,
    import_files,
    open_store,
    without_demo,
)
from spanvet.api.testing import compare, make_case, run

__all__ = [
    "DEMO_SERVICE",
    "PathLike",
    "compare",
    "connect",
    "diagnose",
    "drift",
    "drift_report",
    "evaluate",
    "export_scores",
    "get_session",
    "import_files",
    "make_case",
    "open_store",
    "run",
    "send_alerts",
    "suggest",
    "without_demo",
]
