"""Calling a function as soon as a module has been imported, without importing it."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

OnImport = Callable[[Any], None]


@contextmanager
def on_import(callbacks: Mapping[str, OnImport]) -> Iterator[None]:
    """Pass each named module to its callback, before the importer can take names from it."""
    for name, callback in callbacks.items():
        if name in sys.modules:
            callback(sys.modules[name])
    finder = _Finder(callbacks)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder(MetaPathFinder):
    def __init__(self, callbacks: Mapping[str, OnImport]) -> None:
        self._callbacks = callbacks

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec, self._callbacks[name])
                return spec
        return None


class _Loader(Loader):
    def __init__(self, spec: ModuleSpec, callback: OnImport) -> None:
        self._loader: Any = spec.loader
        self._spec, self._callback = spec, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
