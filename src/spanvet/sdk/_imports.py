"""Act on a module without importing it: some take long."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, callback: Callable[[], object]) -> None:
    """Call back now if the module is imported, else when it is."""
    if name in sys.modules:
        callback()
    elif waiting := [finder for finder in sys.meta_path if isinstance(finder, _AfterImport) and finder.name == name]:
        waiting[0].callbacks[callback] = None
    else:
        sys.meta_path.insert(0, _AfterImport(name, callback))


class _AfterImport:
    """An import hook that calls back once a module has run."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self.name = name
        self.callbacks = {callback: None}  # in order, and each once
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_call_back(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # one loader may serve many modules
                    for callback in list(self.callbacks):
                        callback()

            spec.loader.exec_module = run_and_call_back  # type: ignore[method-assign]
        return spec
