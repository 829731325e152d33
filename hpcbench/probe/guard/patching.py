"""Putting a function of ours in the place of another, wherever a program can reach that one."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

_BINDS_IN_CLASSES = ("pathlib", "glob")


def like_builtin(original: Any, function: Callable[..., Any], home: str) -> Any:
    """`function`, which like `original` is not bound as a method, and is pickled by its name."""
    name = original.__name__
    members = {"__call__": staticmethod(function), "__reduce__": lambda _: name}
    replacement = type(name, (), members)()
    vars(replacement).update(
        __name__=name,
        __qualname__=name,
        __module__=home,
        __doc__=original.__doc__,
        __wrapped__=original,
    )
    return replacement


def rebind(replacements: dict[int, Any], modules: Iterable[str]) -> None:
    """In these modules, replace each name whose value has an id in `replacements`."""
    for module_name in modules:
        module = sys.modules.get(module_name)
        if module_name == "posix" or module_name.startswith("hpcbench.probe.guard"):
            continue
        owners: list[Any] = [module]
        if module_name.partition(".")[0] in _BINDS_IN_CLASSES:
            owners += [value for value in vars(module).values() if isinstance(value, type)]
        elif replacements.keys().isdisjoint(map(id, getattr(module, "__dict__", {}).values())):
            continue  # Thousands of modules may be loaded, and nearly all have no such name.
        for owner in owners:
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                function = value.__func__ if type(value) is staticmethod else value
                if id(function) in replacements:
                    setattr(owner, name, replacements[id(function)])


def wrap(module: Any, name: str, wrapper_of: Callable[[Any], Any], earlier: set[str]) -> None:
    """Wrap a library's function or `Class.method`, if this release of the library has it.

    `earlier` are the modules that were imported before the guard, and may have their own names
    for the function.
    """
    from functools import wraps

    *holders, attribute = name.split(".")
    owner = module
    for holder in holders:
        owner = getattr(owner, holder, None)
    original = getattr(owner, attribute, None)
    if original is None:
        return
    wrapper = wraps(original, updated=())(wrapper_of(original))
    is_static = isinstance(vars(owner).get(attribute), staticmethod)
    setattr(owner, attribute, staticmethod(wrapper) if is_static else wrapper)
    if module.__name__ in earlier:
        rebind({id(original): wrapper}, earlier)
