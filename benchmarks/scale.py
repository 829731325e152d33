"""How the commands scale with the number of runs, against real Slurm daemons on this machine.

    python benchmarks/scale.py

Times are medians of 5, each beside a bare `python -c pass` from the same run.
"""

import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import hpcbench
from hpcbench.store.attempt_files import Ended
from hpcbench.store.folder import Campaign
from support.cluster import Cluster
from support.commands import write_spec
from support.models import tiny_gpt2

RESULT = next((Path(__file__).parents[1] / "tests/fixtures/format-1").glob("runs/*/*/result.json"))
HPCBENCH = (sys.executable, "-m", "hpcbench")


def measure(*argv: object, times: int = 5, status: int = 0) -> tuple[float, float]:
    """A command's median seconds, and its peak memory in MB."""
    seconds, peak_kb = [], 0
    for _ in range(times):
        start = time.perf_counter()
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(list(map(str, argv)), stdout=quiet, stderr=quiet)
        _, code, usage = os.wait4(process.pid, 0)
        seconds.append(time.perf_counter() - start)
        peak_kb = max(peak_kb, usage.ru_maxrss)
        assert os.waitstatus_to_exitcode(code) == status, argv
    return statistics.median(seconds), peak_kb / 1000


def scheduler_calls(folder: Path) -> int:
    """How many of SLURM's programs `status` starts."""
    shims, log = Path("shims").absolute(), Path("calls").absolute()
    shims.mkdir(exist_ok=True)
    log.write_text("")
    for name in ("squeue", "sacct", "scontrol", "sinfo", "sacctmgr"):
        (shims / name).write_text(f'#!/bin/sh\necho >> {log}\nexec {shutil.which(name)} "$@"\n')
        (shims / name).chmod(0o755)
    path = {"PATH": f"{shims}:{os.environ['PATH']}"}
    subprocess.run([*HPCBENCH, "status", folder], env=os.environ | path, capture_output=True)
    return len(log.read_text().splitlines())


def finish(folder: Path, every: int) -> None:
    """Give each n-th run a copy of a real result, stretched to 100 steps."""
    result = json.loads(RESULT.read_text())
    for key, values in result["steps"].items():
        result["steps"][key] = (values * 100)[:100] if isinstance(values, list) else values
    campaign = Campaign.open(folder)
    for run in campaign.runs[::every]:
        attempt = campaign.attempt(run.id, 1).folder
        (attempt / "result.json").write_text(json.dumps(result))
        (attempt / Ended.FILE).write_text(Ended(time=0, elapsed_s=60, status=0).model_dump_json())


def main() -> None:
    compileall.compile_dir(Path(hpcbench.__file__).parent, quiet=1)  # as an install does
    bare_s, _ = measure(sys.executable, "-c", "pass")

    def show(what: str, seconds: float, megabytes: float, note: str = "") -> None:
        print(f"{what:44}{seconds:7.2f} s{seconds / bare_s:7.0f}× bare{megabytes:6.0f} MB  {note}")

    def spec(name: str, **grid: object) -> Path:
        workload = {"model": tiny_gpt2(Path.cwd()), "weights": "random", "device": "cpu"}
        slurm = {"gpus_per_node": 4, "options": {"begin": "now+1day"}}
        return write_spec(Path.cwd(), name, workload=workload, grid=grid, slurm=slurm)

    show("python -c pass", bare_s, 0)
    show("--help", *measure(*HPCBENCH, "--help"))
    huge = spec("huge", gpus=[2**n for n in range(13)], scaling=["weak", "strong"], repeats=3)
    show("plan, up to 4,096 GPUs", *measure(*HPCBENCH, "plan", huge))
    over = spec("over", repeats=100_001)
    show("plan, refusing 100,001 runs", *measure(*HPCBENCH, "plan", over, status=2))
    with Cluster(gpus=4, cpus=32) as cluster:
        for runs in (1_000, 10_000):
            path = spec(
                f"n{runs}", gpus=[1, 2, 4, 8], cpus_per_gpu=[1, 2, 3, 4, 5], repeats=runs // 20
            )
            folder = Path("runs", path.stem)
            measure(*HPCBENCH, "prepare", path, times=1)
            show(
                f"submit, {runs:,} runs in 20 shapes (once)",
                *measure(*HPCBENCH, "submit", path, times=1),
            )
            for state, every in (("pending", 0), ("half done", 2), ("done", 1)):
                if every:
                    finish(folder, every)
                calls = f"{scheduler_calls(folder)} scheduler call(s)"
                show(f"status, {runs:,} runs {state}", *measure(*HPCBENCH, "status", folder), calls)
            cluster.run("scancel", "--partition=gpu")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["HPCBENCH_CACHE"] = str(Path(scratch, "cache"))
        os.environ.pop("SLURM_CONF", None)
        main()
