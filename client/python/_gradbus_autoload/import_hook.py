"""Calls a function once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

Callback = Callable[[ModuleType], None]


class _Finder:
    """An entry of `sys.meta_path` that watches for one module, which the other entries find."""

    def __init__(self, name: str, callback: Callback) -> None:
        self._name, self._callback, self._searching = name, callback, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        # Other kinds of loader may serve many modules.
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                self._callback(module)

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


def after_import(name: str, callback: Callback) -> None:
    """Calls `callback(module)` at the end of the module's import, or now if that has begun."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))
