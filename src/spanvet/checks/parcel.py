"""Packs checks for another machine, with the user's files that their Python functions need."""

from __future__ import annotations

import importlib
import inspect
import io
import pickle
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from spanvet.checks.base import Check
from spanvet.checks.custom import PythonCheck, file_of, run_file
from spanvet.credentials import without_secrets
from spanvet.errors import SpanvetError

MAX_BYTES = 100 << 20


@dataclass
class _Parcel:
    checks: bytes
    working_folder: Path
    roots: set[Path] = field(default_factory=set)  # the folders that the user's modules are imported from
    files: dict[Path, bytes] = field(default_factory=dict)
    scripts: dict[str, tuple[Path, str]] = field(default_factory=dict)  # the files that a config names, as they ran


def pack(checks: Sequence[Check]) -> bytes:
    """With a function go its `uses`, the Python files beside its own, and the packages there that were imported."""
    parcel = _Parcel(_pickled(checks), Path.cwd())
    paths: set[Path] = set()
    for check in (part for outer in checks for part in outer.with_parts() if isinstance(part, PythonCheck)):
        paths.update(check.uses)
        module = sys.modules.get(getattr(check.function, "__module__", ""))
        if (source := getattr(module, "__source__", None)) and module and module.__file__:
            parcel.scripts[module.__name__] = Path(module.__file__), source
            paths.update(path for one in vars(module).values() if isinstance(one, PythonCheck) for path in one.uses)
        if root := _root_of(module) or _root_of(inspect.getmodule(None, file_of(check.function))):
            parcel.roots.add(root)
    for module in list(sys.modules.values()) if parcel.roots else []:
        if _root_of(module) in parcel.roots:
            paths.update(Path(str(module.__file__)).absolute().parent.glob("*.py"))
    if sum(path.stat().st_size for path in paths) > MAX_BYTES:
        raise SpanvetError(
            f"The checks' Python files and their `uses` are over {MAX_BYTES >> 20} MiB, which is too much to send to "
            "Ray. Put large files on every node, and leave them out of `uses`."
        )
    parcel.files = {path: path.read_bytes() for path in paths}
    return pickle.dumps(parcel)


def _root_of(module: Any) -> Path | None:
    """None for what is installed, which a node must have too."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not (isinstance(file, str) and file.endswith(".py")) or module.__name__.partition(".")[0] == "spanvet":
        return None
    path = Path(file).absolute()
    if any(path.is_relative_to(folder) for folder in _installed()):
        return None
    depth = module.__name__.count(".") + (path.stem == "__init__")
    return path.parents[depth] if depth < len(path.parents) else None


@cache
def _installed() -> list[str]:
    return [sysconfig.get_path("stdlib"), *(folder for folder in sys.path if folder.endswith("-packages"))]


def _pickled(checks: Sequence[Check]) -> bytes:
    from ray.cloudpickle import CloudPickler

    class Pickler(CloudPickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            """A decorated function goes by name, as others do. By value it would drag along its module's clients."""
            if inspect.isfunction(value) and value.__module__ != "__main__":
                named = getattr(sys.modules.get(value.__module__), value.__name__, None)
                if isinstance(named, PythonCheck) and named.function is value:
                    return _decorated, (value.__module__, value.__name__)
            return super().reducer_override(value)

    try:
        Pickler(sink := io.BytesIO()).dump(list(checks))
    except (pickle.PicklingError, TypeError) as error:
        raise SpanvetError(
            f"A Python check cannot be sent to Ray: {error}. Define its function at the top level of a file that "
            "the config names, or that you import."
        ) from None
    return sink.getvalue()


def _decorated(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name).function


@contextmanager
def unpacked(packed: bytes) -> Iterator[list[Check]]:
    """The checks, in a copy of the sender's folders."""
    _, working_folder, checks = _opened(packed)
    with chdir(working_folder):
        yield checks


@cache
def _opened(packed: bytes) -> tuple[TemporaryDirectory[str], Path, list[Check]]:
    """Once in a process. The copy lasts as long as the first of these is kept."""
    parcel: _Parcel = pickle.loads(packed)
    copy = TemporaryDirectory(prefix="spanvet-checks-")

    def here(path: Path) -> Path:
        return Path(copy.name, *path.parts[1:])

    for path, content in parcel.files.items():
        here(path).parent.mkdir(parents=True, exist_ok=True)
        here(path).write_bytes(content)
    (working_folder := here(parcel.working_folder)).mkdir(parents=True, exist_ok=True)
    sys.path += [str(here(root)) for root in parcel.roots]
    try:
        with chdir(working_folder), redirect_stdout(sys.stderr):
            for name, (path, source) in parcel.scripts.items():
                run_file(name, here(path), source)
            return copy, working_folder, pickle.loads(parcel.checks)
    except (Exception, SystemExit) as error:
        cause = without_secrets(f"{type(error).__name__}: {error}").replace(copy.name, "")
        raise SpanvetError(
            f"loading a Python check raised {cause}. Every node needs the packages that it imports and the variables "
            "that it reads. List the files that it opens under `uses`."
        ) from None
