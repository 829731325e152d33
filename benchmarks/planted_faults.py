"""Plant faults on a real Slurm with rate-limited links, and judge the causes and remedies given.

    python benchmarks/planted_faults.py [--clusters 2] [--keep DIR] [PATTERN ...]

A pattern, such as `fsdp-*`, chooses cases. Each measures a baseline and two nodes, follows the
first remedy, and measures both again. Where the remedy is a change of the program, it is followed
by taking out the planted fault that it names.

Needs root, for network namespaces. The ranks are CPU ranks, which run real collectives through
gloo and sleep in place of computing, so that they fit on a small machine.
"""

import argparse
import json
import shlex
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from queue import SimpleQueue
from statistics import median

from hpcbench.analysis import analyze
from hpcbench.analysis.loss.remedies import remedies
from hpcbench.errors import InputError

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.fabric import Fabric
from support.preloaded import preloaded_environment

MBIT = {"eth0": 4, "ib0": 80}
CORES = 8
TORCH = ("torch",)
SCRIPT = """
import contextlib, json, socket, sys, time
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

sync, faults = sys.argv[1], json.loads(sys.argv[2])
micro_batch, accumulation, workers = map(int, sys.argv[3:6])
dist.init_process_group("gloo")
rank, world, host = dist.get_rank(), dist.get_world_size(), socket.gethostname()
STEP_S, SAMPLES, LENGTH, WIDTH = 1.0, 8, 48, 256 if sync == "tp" else 8

# A fault's strength is the time that it adds, as a share of a healthy step.
speed = 1 + faults.get("node", 0) * (host == "n2") + faults.get("contention", 0) * (world > 1)
load = faults.get("disk", 0) * (host == "n2") + faults.get("storage", 0) * (world - 1)
length = LENGTH
if world > 1:
    length = round(LENGTH * (1 + faults.get("lengths", 0) * (1 if rank % 2 else -1)))
ballast = (0.4 + 10 * faults.get("gradients", 0)) * 2**18 * {"fsdp": 2 / 3, "tp": 0}.get(sync, 1)
fixed = faults.get("overhead", 0)

class Samples(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.full((length, WIDTH), index / 1e5)

def collate(rows):
    time.sleep(load * STEP_S * len(rows) / SAMPLES)
    return torch.stack(rows)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, 8), torch.nn.Linear(8, WIDTH)
        self.ballast = torch.nn.Parameter(torch.zeros(int(ballast) + 8))

    def forward(self, x):
        work = x.shape[0] * x.shape[1] / SAMPLES / LENGTH / (world if sync == "tp" else 1)
        seconds = STEP_S * (work + fixed) * speed
        time.sleep(seconds / 3)
        y = self.down(self.up(x)) + self.ballast[0]
        y.register_hook(lambda _: time.sleep(2 * seconds / 3))
        return y

torch.manual_seed(0)
model = Net()
if sync == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif sync == "fsdp":
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (world,)), reshard_after_forward=True)
elif sync == "tp":
    from torch.distributed.tensor import parallel as tp
    plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
    tp.parallelize_module(model, dist.init_device_mesh("cpu", (world,)), plan)
optimizer = torch.optim.SGD(model.parameters(), 1e-3, foreach=False)
data = Samples()
sampler = DistributedSampler(data, *((1, 0) if sync == "tp" else (world, rank)), shuffle=False)
loader = DataLoader(
    data, micro_batch, sampler=sampler, collate_fn=collate, num_workers=workers
)
for number, batch in enumerate(loader, 1):
    is_last = number % accumulation == 0
    with model.no_sync() if sync == "ddp" and not is_last else contextlib.nullcontext():
        model(batch).square().mean().backward()
    if is_last:
        for weight in model.parameters() if sync == "hand" else ():
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
"""
CAUSES = {
    "disk": "data",  # One node reads slowly.
    "storage": "data",  # All nodes share a file system, which slows with their number.
    "interface": "communication",  # The traffic goes over the slow network.
    "gradients": "communication",  # The model is large for the fast one.
    "node": "imbalance",  # One node computes slowly.
    "lengths": "imbalance",  # One rank gets the long samples.
    "contention": "compute",  # Every rank computes slowly beside the others.
    "overhead": "compute",  # In strong scaling, a pass has a cost that does not shrink.
}
"""The cause that each fault should be charged to."""


@dataclass(frozen=True)
class Case:
    sync: str
    faults: dict[str, float]
    """The stronger one first. That of `interface` follows from the links, and is about 0.8."""

    @property
    def name(self) -> str:
        return "-".join([self.sync, *self.faults])

    def planted_s(self) -> dict[str, float]:
        """What the sleeps add to a step on two ranks, by cause. Transfers are real."""
        strength = defaultdict(float, self.faults)
        compute_s = 0.5 if self.sync == "tp" else 1.0
        lengths = round(48 * strength["lengths"]) / 48 * (1 + strength["contention"])
        return {
            "data": strength["disk"] + strength["storage"],
            "imbalance": compute_s * (strength["node"] + lengths),
            "compute": compute_s * strength["contention"] + strength["overhead"] / 2,
        }

    def spec(self, without: str | None = None) -> dict[str, object]:
        faults = {name: size for name, size in self.faults.items() if CAUSES[name] != without}
        placeholders = ["{micro_batch}", "{grad_accum}", "{loader_workers}"]
        workload = {"script": "train.py", "device": "cpu", "loader_workers": 0}
        workload["args"] = [self.sync, json.dumps(faults), *placeholders]
        is_strong = self.sync == "tp" or "overhead" in self.faults
        if self.sync == "tp":
            workload["ranks_per_replica"] = "{gpus}"
        slurm = {"gpus_per_node": 1, "cpus_per_node": CORES, "time": "5m", "pack": True}
        slurm |= {"shared_paths": ["/"], "interconnect_gbit_per_s": MBIT["ib0"] / 1000}
        slurm["env"] = {"GLOO_SOCKET_IFNAME": "eth0" if "interface" in faults else "ib0"}
        return {
            "workload": workload,
            "batch": {"per_device": 16, "global": 8} if is_strong else {"per_device": 8},
            "grid": {
                "gpus": [1, 2],
                "cpus_per_gpu": 1,
                "scaling": "strong" if is_strong else "weak",
            },
            "measure": {"warmup_steps": 3, "steps": 6, "communication_steps": 4},
            "slurm": slurm,
        }


CASES = [
    Case("ddp", {"node": 0.6}),
    Case("fsdp", {"disk": 0.6}),
    Case("tp", {"interface": 1}),
    Case("hand", {"gradients": 0.6}),
    Case("ddp", {"storage": 0.8, "gradients": 0.3}),
    Case("fsdp", {"gradients": 0.8, "node": 0.3}),
    Case("tp", {"node": 1.0}),
    Case("hand", {"lengths": 0.6}),
    Case("ddp", {"interface": 1}),
    Case("fsdp", {"node": 0.6}),
    Case("tp", {"disk": 0.6}),
    Case("hand", {"node": 0.8, "disk": 0.3}),
    Case("ddp", {"overhead": 1.0}),
    Case("fsdp", {"gradients": 0.6}),
    Case("tp", {"storage": 0.8, "node": 0.5}),
    Case("hand", {"interface": 1, "lengths": 0.3}),
    Case("ddp", {"gradients": 0.8, "disk": 0.3}),
    Case("fsdp", {"contention": 0.6}),
    Case("tp", {"interface": 1, "disk": 0.25}),
    Case("hand", {"storage": 0.6}),
    Case("ddp", {"lengths": 0.7, "contention": 0.2}),
    Case("fsdp", {"interface": 1, "storage": 0.3}),
    Case("ddp", {"disk": 0.6}),
    Case("hand", {"contention": 0.8, "gradients": 0.3}),
]


@dataclass
class Outcome:
    case: Case
    efficiency: float | None = None
    bottleneck: str | None = None
    unexplained: float | None = None
    """The loss that the four named causes leave."""
    error: float | None = None
    """The largest difference between a share and what was planted for it."""
    predicted: float | None = None
    reached: float | None = None
    by_command: bool = False

    @property
    def is_right(self) -> bool:
        return self.bottleneck == CAUSES[next(iter(self.case.faults))]

    @property
    def miss(self) -> float | None:
        if self.predicted is None or self.reached is None:
            return None
        return abs(self.predicted - self.reached)

    def __str__(self) -> str:
        figures = (self.efficiency, self.unexplained, self.error, self.predicted, self.reached)
        cells = "".join(f"{'-' if each is None else f'{100 * each:.1f}':>8}" for each in figures)
        cause = f"{self.bottleneck}{'' if self.is_right else ' (wrong)'}"
        return f"{self.case.name:26}{cause:22}{cells}  {'command' if self.by_command else 'edit'}"


def submit(fabric: Fabric, folder: Path, *words: str) -> None:
    done = fabric.hpcbench(
        *words, "--wait", cwd=folder, env=preloaded_environment(TORCH), status=None
    )
    if done.returncode:
        print(f"{folder.name}: {done.stdout}{done.stderr}", file=sys.stderr)


def submit_spec(fabric: Fabric, folder: Path, name: str, spec: dict[str, object]) -> Path:
    (folder / f"{name}.yaml").write_text(json.dumps(spec))
    submit(fabric, folder, "submit", f"{name}.yaml", "--out", name)
    return folder / name


def trial(fabric: Fabric, folder: Path, outcome: Outcome) -> None:
    """Fills in `outcome` as far as the runs allow."""
    case = outcome.case
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(SCRIPT)
    series = analyze(submit_spec(fabric, folder, "planted", case.spec())).headline
    if len(series.points) < 2:
        return
    point = series.points[-1]
    outcome.efficiency, outcome.bottleneck = point.efficiency, point.bottleneck
    outcome.unexplained = point.loss.shares["other"]
    if point.time_s and not point.loss.why_incomplete:
        shares, planted = point.loss.known, case.planted_s()
        outcome.error = max(abs(shares[cause] - planted[cause] / point.time_s) for cause in planted)
    if not (found := remedies(series)):
        return
    first = found[0]
    outcome.predicted, outcome.by_command = first.efficiency_after, bool(first.command)
    if first.command:
        words = shlex.split(first.command)
        submit(fabric, folder, *words[words.index("submit") :])
        followed = Path(words[words.index("--out") + 1])
    else:
        followed = submit_spec(fabric, folder, "edited", case.spec(without=first.cause))
    points = analyze(followed).headline.points
    outcome.reached = points[-1].efficiency if len(points) > 1 else None


def summarize(outcomes: list[Outcome]) -> None:
    total = len(outcomes)
    whole = [each for each in outcomes if each.unexplained is not None]
    within = sum(abs(each.unexplained or 0) <= 0.02 for each in whole)
    print(f"The four named causes are within 2 points of the loss in {within} of {total}.")
    errors = [each.error for each in outcomes if each.error is not None]
    exact = sum(error <= 0.02 for error in errors)
    print(f"Every share is within 2 points of the sleeps planted for it in {exact} of {total}.")
    print(f"The top cause is right in {sum(each.is_right for each in outcomes)} of {total}.")
    misses = [each.miss for each in outcomes if each.miss is not None]
    near = sum(miss <= 0.05 for miss in misses)
    print(f"The first remedy lands within 5 points of its prediction in {near} of {total}.")
    if misses:
        print(
            f"Its median miss is {100 * median(misses):.1f}, and its worst {100 * max(misses):.1f}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--clusters", type=int, default=3, help="the cases that run at once")
    parser.add_argument(
        "--keep", type=Path, help="a folder to keep the campaigns in, or go on with"
    )
    args = parser.parse_args()
    cases = [case for case in CASES if any(fnmatch(case.name, each) for each in args.patterns)]
    print(f"{'Case':26}{'Bottleneck':22}  Effic.   Other   Error  Expect     Got  Followed by")
    preloaded_environment(TORCH)  # Starts the one process that imports torch for all ranks.
    with ExitStack() as stack:
        home = args.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        idle: SimpleQueue[Fabric] = SimpleQueue()
        for _ in range(args.clusters):
            idle.put(stack.enter_context(Fabric(nodes=3, cpus=CORES, mbit=MBIT)))

        def run(case: Case) -> Outcome:
            fabric, outcome = idle.get(), Outcome(case)
            try:
                trial(fabric, home.resolve() / case.name, outcome)
            except InputError as error:
                print(f"{case.name}: {error}", file=sys.stderr)
            finally:
                idle.put(fabric)
            print(outcome, flush=True)
            return outcome

        summarize(list(stack.enter_context(ThreadPoolExecutor(args.clusters)).map(run, cases)))


if __name__ == "__main__":
    main()
