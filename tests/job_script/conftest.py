import os
from pathlib import Path

import pytest

from support.job_scripts import activated_path


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working folder, in a shell whose `python` has torch. Every process starts afresh."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", activated_path())
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in [name for name in os.environ if name.startswith("PRELOADED_")]:
        monkeypatch.delenv(name)
    return Path.cwd()
