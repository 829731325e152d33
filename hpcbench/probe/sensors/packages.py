"""The packages that the program's own code imported, as against those that they import."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_MOST_FILES = 200
_STANDARD = f"{Path(os.__file__).parent}{os.sep}"
_INSTALLED = ("site-packages", "dist-packages")


def imported_packages() -> dict[str, str]:
    """The version of each package that the program's files name, and that was really loaded."""
    files = {name: _file_of(module) for name, module in list(sys.modules.items())}
    own = [file for name, file in files.items() if file and _is_own(name, file)]
    # A launcher that runs the script with runpy has put its own `__main__` back by now.
    scripts = [name for name in (files.get("__main__"), *sys.argv[:1]) if name]
    sources = [name for name in dict.fromkeys([*scripts, *own]) if name.endswith(".py")]
    names = {name for source in sources[:_MOST_FILES] for name in _imports(source)}
    found = {}
    for name in sorted(names):
        file = files.get(name)
        if file and not _is_standard(file) and (version := _version(name, file)):
            found[name] = version
    return found


def may_use(packages: Iterable[str], library: str) -> bool:
    """Whether one of `packages` is the library, or declares it as a dependency."""
    from importlib import metadata

    for name in packages:
        with suppress(Exception):  # Its metadata may be missing or broken.
            if name == library or any(
                re.match(rf"{library}(?![\w-])", r) for r in metadata.requires(name) or ()
            ):
                return True
    return False


def _file_of(module: object) -> str | None:
    """Without the module's own `__getattr__`, which may import something."""
    with suppress(AttributeError, KeyError):
        file = object.__getattribute__(module, "__dict__")["__file__"]
        return file if isinstance(file, str) else None
    return None


def _is_installed(file: str) -> bool:
    return any(folder in file for folder in _INSTALLED)


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and not _is_installed(file)


def _is_own(name: str, file: str) -> bool:
    return not (_is_installed(file) or _is_standard(file) or name.partition(".")[0] == "hpcbench")


def _imports(source: str) -> Iterator[str]:
    try:
        tree = ast.parse(Path(source).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _version(name: str, file: str) -> str | None:
    from importlib import metadata

    with suppress(Exception):  # It may be any code of the package's.
        version = vars(sys.modules[name]).get("__version__")
        if isinstance(version, str):
            return str(version)
        if _is_installed(file):
            return metadata.version(name)
    return None
