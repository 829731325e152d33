"""Whether the Python that runs a job's ranks has what they need. Nothing here imports torch."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from hpcbench.errors import SettingError
from hpcbench.spec import Spec
from hpcbench.text import listing

Release = tuple[int, ...]
"""A version's first two numbers. No more count: NGC numbers its 2.6 as 2.6.0a0+ecf3bae40a."""

OLDEST_PYTHON = (3, 9)
OLDEST_TORCH = (2, 1)

_FOR_BUILT_IN_WORKLOADS = ("accelerate", "beautifulsoup4", "psutil", "pydantic", "transformers")
"""Of hpcbench's dependencies, those besides torch that every built-in workload imports."""

_REPORT = """
import sys
sys.path = [folder for folder in sys.path if folder]  # without the working directory
import importlib.util, json
torch = importlib.util.find_spec("torch")
versions = {}
for name in sys.argv[1:]:
    try:
        from importlib.metadata import version
        versions[name] = version(name)
    except ImportError:
        pass
print(json.dumps([sys.version_info[:2], torch and torch.origin, versions]))
"""
"""Prints a Python's version, where its torch is, and the versions of the named packages."""


@dataclass(frozen=True)
class _Installed:
    """What a Python has."""

    python: Release
    torch_file: str | None
    versions: dict[str, str]


def runs_hpcbenchs_python(spec: Spec) -> bool:
    """Whether the ranks run this Python, and not one that the spec names or a command starts."""
    slurm, workload = spec.slurm, spec.workload
    set_up_may_choose = not workload.built_in and (slurm.modules or slurm.setup)
    return not (slurm.container or slurm.python or workload.brings_its_python or set_up_may_choose)


def check_hpcbenchs_python(device: str) -> None:
    """Raise `SettingError` if its torch cannot use the device. Installing settled the rest."""
    found = find_spec("torch")
    _check_torch_build(sys.executable, _version_file(found.origin if found else None), device)


def check_named_python(spec: Spec, python: str, device: str) -> None:
    """Raise `SettingError` if `python`, as it starts on this machine, cannot run the ranks."""
    installed = _ask(python, spec.slurm.env)
    if installed is None:  # it may be built for the compute nodes' processors
        return
    if installed.python < OLDEST_PYTHON:
        raise SettingError(
            "slurm.python",
            f"{python} is Python {_dotted(installed.python)}; name one from "
            f"{_dotted(OLDEST_PYTHON)} on",
        )
    if installed.torch_file is None:
        raise SettingError(
            "slurm.python", f"{python} has no torch; name the Python that you train with"
        )
    version_file = _version_file(installed.torch_file)
    torch = _release(version_file.partition("__version__ =")[2])
    if torch and torch < OLDEST_TORCH:
        raise SettingError(
            "slurm.python",
            f"{python} has torch {_dotted(torch)}; name a Python with torch "
            f"{_dotted(OLDEST_TORCH)} or later",
        )
    if spec.workload.built_in:
        _check_dependencies(python, installed, torch)
    _check_torch_build(python, version_file, device)


def _check_dependencies(python: str, installed: _Installed, torch: Release) -> None:
    """A built-in workload is hpcbench's own code, and needs what installing hpcbench would."""
    releases = {"Python": installed.python, "torch": torch}
    for name, version in installed.versions.items():
        releases[name] = _release(version)
    required = _required_releases()
    too_old = []
    for name, release in releases.items():
        if release and release < required.get(name, ()):
            too_old.append(f"{name} {_dotted(release)} (needs {_dotted(required[name])})")
    missing = [name for name in _FOR_BUILT_IN_WORKLOADS if name not in releases]

    problems = []
    if too_old:
        problems.append(f"has {listing(too_old, most=len(too_old))}")
    if missing:
        problems.append(f"lacks {listing(missing, most=len(missing))}")
    if not problems:
        return
    remedy = "leave slurm.python out"
    if installed.python >= required.get("Python", ()) and torch >= required.get("torch", ()):
        remedy += (
            f"; to keep its torch, install hpcbench in an environment made with `{python} -m venv "
            "--system-site-packages`"
        )
    raise SettingError(
        "slurm.python",
        f"a built-in workload needs hpcbench's dependencies, and {python} "
        f"{', and '.join(problems)}; {remedy}",
    )


def _required_releases() -> dict[str, Release]:
    """The oldest Python, and the oldest of each dependency, that hpcbench installs with."""
    try:
        own = metadata.distribution("hpcbench")
    except metadata.PackageNotFoundError:  # run from a source tree
        return {}
    required = {}
    for requirement in [f"Python{own.metadata['Requires-Python']}", *(own.requires or ())]:
        found = re.match(r"([\w.-]+)[^;]*>=([\d.]+)", requirement)
        if found:
            required[found[1]] = _release(found[2])
    return required


def _ask(python: str, variables: dict[str, str]) -> _Installed | None:
    """None if it does not answer."""
    try:
        done = subprocess.run(
            [python, "-c", _REPORT, *_FOR_BUILT_IN_WORKLOADS],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=6,
            check=True,
        )
        last_line = done.stdout.strip().rpartition("\n")[2]  # a site's wrapper may print a banner
        version, torch_file, versions = json.loads(last_line)
        return _Installed(tuple(version), torch_file, dict(versions))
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


def _check_torch_build(python: str, version_file: str, device: str) -> None:
    toolkits = re.findall(r"(?m)^(?:cuda|hip)\b[^=\n]*= *(\S+)", version_file)
    if device == "cuda" and set(toolkits) == {"None"}:
        raise SettingError(
            "workload.device",
            f"the jobs need a GPU, and the torch of {python} is built for CPUs only; install a "
            "CUDA or ROCm build, name another Python in slurm.python, or set workload.device "
            "to cpu",
        )


def _release(version: str | None) -> Release:
    """Empty if the text does not start with a version."""
    found = re.match(r"\W*(\d+)\.(\d+)", version or "")
    return (int(found[1]), int(found[2])) if found else ()


def _dotted(release: Release) -> str:
    return ".".join(map(str, release))
