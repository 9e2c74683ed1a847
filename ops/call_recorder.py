"""Calls the compiled library's functions, or records the calls for a replay on the CPU."""

import threading
from collections.abc import Callable
from typing import Any

from tandem.ops.tensor import Module

Call = tuple[object, ...]  # a function, and then its arguments


class CallRecorder(threading.local):
    """Has the library's functions as attributes. It is thread-local, so while one thread records,
    the others' calls still run."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._recorded: list[Call] | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function, recorded = getattr(self._module, name), self._recorded
        if recorded is not None:
            return lambda *arguments: recorded.append((function, *arguments))
        setattr(self, name, function)  # so that the next call skips __getattr__
        return function

    def record(self, work: Callable[[], None]) -> list[Call]:
        module = self._module
        vars(self).clear()
        self._module, self._recorded = module, []
        try:
            work()
            return self._recorded
        finally:
            self._recorded = None
