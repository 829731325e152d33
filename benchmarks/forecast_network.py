"""Forecast 4 and 8 nodes from 1 and 2 on a real Slurm with rate-limited links, then measure them.

    python benchmarks/forecast_network.py [--mbit 10 20 40] [--megabytes 1 2.5]

Needs root, for network namespaces. The ranks exchange real gradients through DDP and gloo, and
sleep in place of computing, so that eight of them fit on a small machine. The links are slow
and the steps long for the same reason: otherwise, waiting for a core would pass for the network.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from hpcbench.analysis import analyze
from hpcbench.analysis.series import Series
from hpcbench.store.attempt_files import Ended

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.fabric import Fabric
from support.preloaded import preloaded_environment

SCRIPT = """
import sys, time
import torch
import torch.distributed as dist
from hpcbench import Recorder

LAYERS, FORWARD_S, BACKWARD_S = 4, 0.3, 0.6
megabytes = float(sys.argv[1])

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(int(megabytes * 2**18 / LAYERS)))

    def forward(self, x):
        y = x + self.weight.mean()
        y.register_hook(lambda _: time.sleep(BACKWARD_S / LAYERS))
        return y

dist.init_process_group("gloo")
layers = torch.nn.Sequential(*(Layer() for _ in range(LAYERS)))
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=megabytes / LAYERS)
data = torch.randn(1000, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
with Recorder(model) as recorder:
    for batch in recorder.timed(data):
        time.sleep(FORWARD_S)
        model(batch).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
                weight.grad = None
        recorder.step(samples=len(batch))
dist.destroy_process_group()
"""


def measure(fabric: Fabric, folder: Path, megabytes: float, sizes: list[int]) -> Series:
    """Add these sizes to the folder's campaign, one job at a time."""
    spec = {
        "workload": {"script": "ranks.py", "args": [str(megabytes)], "device": "cpu"},
        "batch": {"per_device": 8, "grad_accum": 1},
        "grid": {"gpus": sizes, "cpus_per_gpu": 1, "repeats": 1},
        "measure": {"warmup_steps": 2, "steps": 5, "communication_steps": 3},
        "slurm": {"gpus_per_node": 1, "time": "5m", "pack": True, "shared_paths": ["/"]},
    }
    (folder / "ranks.py").write_text(SCRIPT)
    (folder / "bench.yaml").write_text(json.dumps(spec))
    fabric.hpcbench(
        "submit",
        "bench.yaml",
        "--out",
        "campaign",
        "--wait",
        cwd=folder,
        env=preloaded_environment(),
    )
    return analyze(folder / "campaign").headline


def node_seconds(series: Series) -> float:
    ends = [(e.size, e.attempt and Ended.read(e.attempt.folder)) for e in series.measurements]
    return sum(size * ended.elapsed_s for size, ended in ends if ended)


def trial(fabric: Fabric, folder: Path, megabytes: float) -> str:
    small = measure(fabric, folder, megabytes, [1, 2])
    assert [ahead.basis for ahead in small.forecast] == ["network"] * 2, small.forecast
    full = measure(fabric, folder, megabytes, [4, 8])
    line = " ".join(f"{1000 * (point.time_s or 0):5.0f}" for point in full.points)
    for ahead, real in zip(small.forecast, full.points[2:], strict=True):
        inside = ahead.low <= real.speedup <= ahead.high
        line += f"{ahead.speedup / real.speedup - 1:+8.1%}{' ' if inside else '*'}"
    return f"{line}{node_seconds(small) / node_seconds(full):6.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=float, nargs="+", default=[10, 20, 40])
    parser.add_argument("--megabytes", type=float, nargs="+", default=[1, 2.5])
    parser.add_argument("--keep", type=Path, help="a folder to keep the campaigns in")
    args = parser.parse_args()
    print("Mbit/s  MiB   ms a step on 1, 2, 4, 8  error at 4 and 8  cost   (*: outside the band)")
    preloaded_environment()  # Starts the one process that imports torch for all ranks.
    with ExitStack() as stack:
        home = args.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        clusters = {
            mbit: stack.enter_context(Fabric(nodes=8, cpus=1, mbit={"eth0": mbit}))
            for mbit in args.mbit
        }

        def at_rate(mbit: float) -> None:
            for megabytes in args.megabytes:
                folder = home.resolve() / f"{mbit:g}-mbit-{megabytes:g}-mib"
                folder.mkdir(parents=True)
                line = trial(clusters[mbit], folder, megabytes)
                print(f"{mbit:6g} {megabytes:4g}   {line}", flush=True)

        list(stack.enter_context(ThreadPoolExecutor(len(clusters))).map(at_rate, clusters))


if __name__ == "__main__":
    main()
