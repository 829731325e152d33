"""What the probe adds to a Python process that does not train: with and without it, in turns."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

PROGRAMS = {"pass": 200, "import torch": 100}
"""Each program, and how many pairs of runs to time."""


def seconds(code: str, environment: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    return time.perf_counter() - began


def measure(out: str) -> None:
    """In a job, whose environment brings the probe to every Python."""
    from hpcbench.launch.launchers import PROBE_FOLDER

    in_job = dict(os.environ)
    folders = in_job["PYTHONPATH"].split(os.pathsep)
    folders.remove(str(PROBE_FOLDER))
    usual = in_job | {"PYTHONPATH": os.pathsep.join(folders)}
    medians = {}
    for code, count in PROGRAMS.items():
        pairs = [(seconds(code, usual), seconds(code, in_job)) for _ in range(count)]
        usual_s = median(without for without, _ in pairs)
        medians[code] = usual_s, median(with_probe - without for without, with_probe in pairs)
    Path(out).write_text(json.dumps(medians))


if sys.argv[1:2] == ["job"]:
    measure(sys.argv[2])
else:
    import tempfile

    from local_runs import run_spec

    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, str(Path(__file__).resolve()), "job", file.name]
        workload = {"command": command, "device": "cpu", "writes": file.name}
        run_spec(workload=workload, grid={"cpus_per_gpu": 1})
        for code, (usual_s, added_s) in json.load(file).items():
            print(f"{code}: {usual_s * 1e3:.1f} ms, and {added_s * 1e3:.1f} ms more in a job")
