"""Calling a function as soon as a module has been imported, without importing it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` takes longer to import than all of the guard
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    OnImport = Callable[[Any], None]


def on_import(callbacks: Mapping[str, OnImport]) -> None:
    """Pass each named module to its callback, before the importer can take names from it."""
    for name, callback in callbacks.items():
        if name in sys.modules:
            callback(sys.modules[name])
    finder: Any = _Finder(callbacks)
    sys.meta_path.insert(0, finder)


class _Finder:
    def __init__(self, callbacks: Mapping[str, OnImport]) -> None:
        self._callbacks = callbacks
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        # A later finder may ask all finders again, which must not give the callback a second call.
        if name not in self._callbacks or name in self._finding:
            return None
        finders: list[Any] = sys.meta_path
        self._finding.add(name)
        try:
            for finder in finders[finders.index(self) + 1 :]:
                spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    spec.loader = spec.loader and _Loader(spec, self._callbacks[name])
                    return spec
        finally:
            self._finding.discard(name)
        return None


class _Loader:
    def __init__(self, spec: ModuleSpec, callback: OnImport) -> None:
        self._loader: Any = spec.loader
        self._spec, self._callback = spec, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
