"""Whether the Python that runs a job's ranks has what they need. Nothing here imports torch."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from hpcbench.errors import SettingError
from hpcbench.spec import Spec
from hpcbench.text import listing

OLDEST_PYTHON = (3, 9)
OLDEST_TORCH = (2, 1)

_FOR_BUILT_IN_WORKLOADS = ("pydantic", "transformers")
"""Of hpcbench's dependencies, those that every built-in workload imports."""

_REPORT = """
import importlib.util, json, sys
specs = {name: importlib.util.find_spec(name) for name in sys.argv[1:]}
print(json.dumps([sys.version_info[:2], {name: s.origin for name, s in specs.items() if s}]))
"""
"""Prints a Python's version, and the file of each of the named packages that it has."""


def runs_hpcbenchs_python(spec: Spec) -> bool:
    """Whether the ranks run this Python, and not one that the spec names or a command starts."""
    return not (spec.slurm.container or spec.slurm.python or spec.workload.command)


def check_hpcbenchs_python(device: str) -> None:
    """Raise `SettingError` if its torch cannot use the device. Installing settled the rest."""
    found = find_spec("torch")
    _check_torch_build(sys.executable, _version_file(found.origin if found else None), device)


def check_named_python(spec: Spec, python: str, device: str) -> None:
    """Raise `SettingError` if `python`, as it starts on this machine, cannot run the ranks."""
    report = _ask(python, spec.slurm.env)
    if report is None:  # it may be built for the compute nodes' processors
        return
    version, packages = report
    if version < OLDEST_PYTHON:
        raise SettingError(
            "slurm.python",
            f"{python} is Python {_dotted(version)}; name one from {_dotted(OLDEST_PYTHON)} on",
        )
    if "torch" not in packages:
        raise SettingError(
            "slurm.python", f"{python} has no torch; name the Python that you train with"
        )
    version_file = _version_file(packages["torch"])
    _check_torch_release(python, version_file)
    _check_torch_build(python, version_file, device)
    missing = [name for name in _FOR_BUILT_IN_WORKLOADS if name not in packages]
    if missing and spec.workload.built_in:
        raise SettingError(
            "slurm.python",
            f"a built-in workload needs hpcbench's dependencies, and {python} lacks "
            f"{listing(missing)}; install hpcbench in an environment made with `{python} -m venv "
            "--system-site-packages`, and leave slurm.python out",
        )


def _ask(
    python: str, variables: dict[str, str]
) -> tuple[tuple[int, ...], dict[str, str | None]] | None:
    """A Python's version, and where its packages are; None if it does not answer."""
    try:
        done = subprocess.run(
            [python, "-c", _REPORT, "torch", *_FOR_BUILT_IN_WORKLOADS],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=6,
            check=True,
        )
        last_line = done.stdout.strip().rpartition("\n")[2]  # a site's wrapper may print a banner
        version, packages = json.loads(last_line)
        return tuple(version), dict(packages)
    except (OSError, subprocess.SubprocessError, ValueError, TypeError):
        return None


def _version_file(torch_init: str | None) -> str:
    """The text of torch's version.py, or nothing. Importing torch would take seconds."""
    if torch_init is None:
        return ""
    try:
        return Path(torch_init).with_name("version.py").read_text(encoding="utf-8")
    except (OSError, ValueError):
        return ""


def _check_torch_release(python: str, version_file: str) -> None:
    # Only the first two numbers count: NGC numbers its 2.6 as 2.6.0a0+ecf3bae40a.nv25.01.
    found = re.search(r"""(?m)^__version__\b[^=\n]*= *['"](\d+)\.(\d+)""", version_file)
    if not found:
        return
    release = (int(found[1]), int(found[2]))
    if release < OLDEST_TORCH:
        raise SettingError(
            "slurm.python",
            f"{python} has torch {_dotted(release)}; name a Python with torch "
            f"{_dotted(OLDEST_TORCH)} or later",
        )


def _check_torch_build(python: str, version_file: str, device: str) -> None:
    toolkits = re.findall(r"(?m)^(?:cuda|hip)\b[^=\n]*= *(\S+)", version_file)
    if device == "cuda" and set(toolkits) == {"None"}:
        raise SettingError(
            "workload.device",
            f"the jobs need a GPU, and the torch of {python} is built for CPUs only; name "
            "another Python in slurm.python, install a CUDA or ROCm build, or set "
            "workload.device to cpu",
        )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
