"""For the benchmarks that train: their common options, and running a spec on this machine."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hpcbench.store.result import Result, read_result


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options.add_argument("--repeats", type=int, default=3)
    return options


def run_spec(**spec: Any) -> list[Result]:
    """The spec's results. A whole repeat runs before the next, so its variants alternate."""
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "bench.yaml"), Path(folder, "runs")
        path.write_text(json.dumps(spec))
        command = [sys.executable, "-m", "hpcbench", "submit", path, "--local", "--out", out]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return [read_result(found) for found in sorted(out.glob("runs/*/*/result.json"))]
