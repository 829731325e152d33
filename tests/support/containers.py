"""A container image for real Apptainer."""

import sys
from pathlib import Path

import pytest

import hpcbench as package


def make_sandbox(folder):
    """An image whose `python` is the one that runs the tests, and the mounts that this needs."""
    for name in ("etc", "usr", "opt/bin", ".singularity.d/env"):
        (folder / name).mkdir(parents=True)
    for name in ("etc/passwd", "etc/group", "etc/hosts", "etc/image"):
        (folder / name).touch()
    for name in ("bin", "lib", "lib64"):
        (folder / name).symlink_to(f"usr/{name}")
    (folder / ".singularity.d/env/90-environment.sh").write_text(
        "export PATH=/opt/bin:/usr/bin CHOSEN=image OMP_NUM_THREADS=64\n"
    )
    (folder / "opt/bin/python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (folder / "opt/bin/python").chmod(0o755)
    homes = [str(Path(module.__file__).parents[1]) for module in (package, pytest)]
    return ["/usr", sys.prefix, sys.base_prefix, *homes]
