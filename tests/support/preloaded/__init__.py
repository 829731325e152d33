"""Sharing the imports of torch and transformers among the ranks that tests start."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent


@cache
def _server(packages):
    folder = tempfile.mkdtemp(prefix="preloaded-")  # a socket's path must be short
    atexit.register(shutil.rmtree, folder)
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    server = subprocess.Popen(
        [sys.executable, "-u", FOLDER / "server.py", f"{folder}/socket", *packages],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | offline,
    )
    assert server.stdout.readline() == b"listening\n"
    return server, f"{folder}/socket"


def preloaded_environment(packages=("torch", "transformers")):
    """Variables under which torchrun and its ranks start with their libraries imported."""
    if sys.platform != "linux" or Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists():
        return {}  # a GPU's driver does not survive a fork
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")])),
        "PRELOADED_PYTHON": sys.executable,
        "PRELOADED_SOCKET": _server(packages)[1],
    }
