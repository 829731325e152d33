"""Pythons as users have them: with torch, and nothing of hpcbench's."""

import os
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

OLDEST = os.environ.get("OLDEST_PYTHON")
"""Python 3.9 with torch 2.1, if there is one. `.ci/run` installs it."""


def _needed_by(name):
    yield name
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from _needed_by(requirement.name)


def torch_only(folder):
    """A new environment with links to this torch, and to what `pip install torch` brings."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for distribution in map(metadata.distribution, set(_needed_by("torch"))):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return str(folder / "bin" / "python")
