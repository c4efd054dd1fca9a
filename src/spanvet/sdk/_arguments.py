"""Name a call's arguments, leaving out the instance and what a framework injects."""

import inspect
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any

_INJECTED = re.compile(
    r"\b(RunContext|RunContextWrapper|ToolContext|ToolRuntime|RunnableConfig|Injected[A-Z]\w+"
    r"|(Async)?CallbackManager\w*)\b"
)
_FRAMEWORKS_WITH_A_CONTEXT = ("mcp", "fastmcp", "llama_index", "workflows")
_class_of = attrgetter("__class__")  # unlike `type`, it sees through a proxy


@lru_cache(maxsize=1024)
def _is_injected(kind: type) -> bool:
    return any(
        _INJECTED.fullmatch(base.__name__.partition("[")[0])
        or (base.__name__ == "Context" and base.__module__.partition(".")[0] in _FRAMEWORKS_WITH_A_CONTEXT)
        for base in kind.__mro__
    )


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        if sys.version_info >= (3, 14):  # annotations are evaluated on demand, and may name what is not defined yet
            from annotationlib import Format

            return inspect.signature(function, annotation_format=Format.FORWARDREF)
        return inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return inspect.Signature()


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = _signature(function).parameters.values()
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        self._injected = {p.name for p in parameters if _INJECTED.search(str(p.annotation))}
        self.is_method = self._positional[:1] in (["self"], ["cls"])
        if self.is_method:
            self._injected.add(self._positional[0])
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were passed. Defaults are left out, and `**kwargs` stand under their own names."""
        arguments = dict(zip(self._positional, args, strict=False))
        if len(args) > len(self._positional):
            arguments[self._rest] = list(args[len(self._positional) :])
        arguments |= kwargs
        if self._injected or any(map(_is_injected, map(_class_of, arguments.values()))):
            return {
                name: value
                for name, value in arguments.items()
                if name not in self._injected and not _is_injected(_class_of(value))
            }
        return arguments
