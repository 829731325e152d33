"""Try hpcbench on this machine's GPU: the GPU tests, then the loop against Trainer.

It needs no network, no SLURM and no installed hpcbench, and writes one JSON file.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {
    "torch": "torch",
    "transformers": "transformers",
    "accelerate": "accelerate",
    "peft": "peft",
    "pytest": "pytest",
    "pydantic": "pydantic",
    "psutil": "psutil",
    "rich": "rich",
    "ruamel.yaml": "ruamel",
    "beautifulsoup4": "bs4",
}
"""What it needs, with the name that each is imported by."""
TESTS_SHARE = 0.45
"""The most of the time limit that the tests may take."""
RUNS: dict[str, dict[str, Any]] = {
    "trainer": {"engine": "trainer"},
    "loop": {},
    "loop-compiled": {"compile": True},
}
FIGURES = {
    "tokens_per_s", "step_time_s", "step_time_error", "window_s", "mfu", "flops_per_s", "forward_s",
    "backward_s", "optimizer_s", "data_wait_s", "compile_s", "gpu_utilization", "energy_j",
    "queued_s", "gc_s",
}  # fmt: skip


def run_until(deadline: float, *arguments: str | Path, **variables: str) -> str | None:
    """Run Python on this source tree. Returns why it failed, or None."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"} | variables,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return "stopped at the time limit"
        finally:
            # After an interrupt, pytest still writes its report, and torchrun ends its ranks.
            for number in (signal.SIGINT, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, number)
                    child.wait(5)
        log.seek(0)
        return log.read()[-4000:] if child.returncode else None


def run_tests(device: str, folder: Path, deadline: float) -> dict[str, Any]:
    report = folder / "tests.xml"
    options = ["-m", "gpu", "--device", device, "-q", "-p", "no:cacheprovider"]
    error = run_until(deadline, "-m", "pytest", *options, f"--junitxml={report}")
    found: dict[str, Any] = {"passed": [], "skipped": {}, "failed": {}}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        name = case.get("name")
        if problems := [*case.iter("failure"), *case.iter("error")]:
            found["failed"][name] = (problems[0].text or "")[-4000:]
        elif skips := case.findall("skipped"):
            found["skipped"][name] = skips[0].get("message")
        elif name:
            found["passed"].append(name)
    if error and not found["failed"]:
        found["failed"]["pytest"] = error
    return found


def gpt2(device: str) -> tuple[dict[str, Any], int]:
    """The workload and its micro-batch: GPT-2 124M at 1,024 tokens, or a toy to rehearse with."""
    import torch

    workload = {"device": device, "config": {"model_type": "gpt2"}, "data": {"documents": 1024}}
    if device == "cpu":
        toy = {"model_type": "gpt2", "n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 1001}
        return workload | {"config": toy, "seq_len": 64}, 4
    # Trainer needs about 1.5 GiB a sample.
    gib = torch.cuda.get_device_properties(0).total_memory / 2**30
    return workload | {"seq_len": 1024}, 16 if gib > 38 else 8 if gib > 20 else 4


def run_benchmark(name: str, device: str, folder: Path, deadline: float) -> dict[str, Any]:
    from support.ranks import job_environment, result_in, write_job

    workload, size = gpt2(device)
    attempt = write_job(
        folder / name,
        cache=folder / "cache",
        workload=workload | RUNS[name],
        batch={"per_device": size},
        grid={"gpus": 1, "cpus_per_gpu": len(os.sched_getaffinity(0))},
        measure={"max_time": "15s"} if device == "cuda" else {"warmup_steps": 3, "steps": 20},
    )
    if error := run_until(deadline, "-m", "hpcbench.workloads", **job_environment(attempt)):
        return {"error": error}
    result = result_in(attempt)
    if result.invalid:
        return {"error": str(result.invalid[0])}
    return {
        "device_name": result.observed.device_name,
        "precision": result.observed.dtype,
        "parameters": result.parameters,
        "micro_batch": size,
        "seq_len": workload["seq_len"],
        **result.metrics.model_dump(include=FIGURES),
        "device_peak_bytes": result.memory["train"].device_peak,
        "graph_breaks": result.observed.graph_breaks,
        "first_and_last_loss": [result.steps.loss[0], result.steps.loss[-1]],
        "optimizations": result.optimizations,
        "warnings": [finding.message for finding in result.warnings],
        "versions": result.versions,
        "hardware": result.hardware,
    }


def describe(name: str, run: dict[str, Any]) -> str:
    if "error" in run:
        return f"{name}: failed: {run['error'].strip().splitlines()[-1]}"
    parts = [f"{run['tokens_per_s']:,.0f} tokens/s in {run['precision']}"]
    if run["mfu"]:
        parts.append(f"MFU {run['mfu']:.1%}")
    if run["device_peak_bytes"]:
        parts.append(f"{run['device_peak_bytes'] / 2**30:.1f} GiB")
    if run["over_trainer"] and name != "trainer":
        parts.append(f"{run['over_trainer']:.2f}× Trainer")
    return f"{name}: {', '.join(parts)}"


def check(device: str, limit_s: float) -> dict[str, Any]:
    import hpcbench

    began = time.monotonic()
    versions = {"hpcbench": hpcbench.__version__, "python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    report: dict[str, Any] = {
        "device": device,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        print("Running the GPU tests, then three benchmarks. This takes minutes.", flush=True)
        tests = report["tests"] = run_tests(device, folder, began + TESTS_SHARE * limit_s)
        print("Tests:", ", ".join(f"{len(tests[key])} {key}" for key in tests), flush=True)
        print(*(f"  failed: {name}\n" for name in tests["failed"]), sep="", end="")
        runs = report["benchmarks"] = {}
        for name in RUNS:
            try:
                run = runs[name] = run_benchmark(name, device, folder, began + limit_s)
            except Exception:  # the file is most useful when something is broken
                run = runs[name] = {"error": traceback.format_exc()}
            rate, baseline = run.get("tokens_per_s"), runs["trainer"].get("tokens_per_s")
            run["over_trainer"] = rate / baseline if rate and baseline else None
            print(describe(name, run), flush=True)
    report["ok"] = not (tests["failed"] or any("error" in run for run in runs.values()))
    return report | {"elapsed_s": round(time.monotonic() - began)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit")
    given = parser.parse_args()
    if missing := [name for name, module in PACKAGES.items() if not find_spec(module)]:
        parser.exit(2, f"gpu-check needs more packages: pip install {' '.join(missing)}\n")
    if not os.access(given.out.resolve().parent, os.W_OK) or given.out.is_dir():
        parser.exit(2, f"{given.out}: cannot be written; give --out another file\n")
    import torch

    if given.device == "cuda" and not torch.cuda.is_available():
        parser.exit(2, "torch finds no GPU here; use a GPU node, or rehearse with --device cpu\n")
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    if given.device == "cpu":
        print("A rehearsal on the CPU with a toy model: its figures say nothing of a GPU.")
    report = check(given.device, 60 * given.minutes)
    given.out.write_text(json.dumps(report, indent=1) + "\n")
    print(f"Wrote {given.out} after {report['elapsed_s']} s.")
    sys.exit(0 if report["ok"] else 1)


if __name__ == "__main__":
    main()
