"""Plant a delay in the loader, in one rank and in the gradient exchange, and find each again."""

import sys
import time
from pathlib import Path
from statistics import median

DELAY_S = 0.05


def train(place: str, device: str) -> None:
    """In the job: a small DDP loop with the delay in `place`."""
    import torch
    import torch.distributed as dist

    from hpcbench import Recorder

    def pause(here: str) -> None:
        if here == place:
            time.sleep(DELAY_S)

    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    rank = dist.get_rank()
    if device == "cuda":
        torch.cuda.set_device(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).to(device))
    # Below the probe, as a slow network is. A sleep would not lengthen one of NCCL's kernels.
    all_reduce = torch.library.get_kernel("c10d::allreduce_", "CPU")
    network = torch.library.Library("c10d", "IMPL")
    network.impl(
        "allreduce_",
        lambda *args: pause("exchange") or all_reduce.call_boxed(*args),
        "CPU",
        with_keyset=True,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    loader = torch.utils.data.DataLoader(
        torch.randn(64 * 200, 256), 64, collate_fn=lambda rows: pause("loader") or torch.stack(rows)
    )
    with Recorder(model) as recorder:
        for batch in recorder.timed(loader):
            pause(f"rank{rank}")
            model(batch.to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step(samples=len(batch))
    dist.destroy_process_group()


def compare() -> None:
    from local_runs import parser, run_spec

    given = parser(__doc__).parse_args()
    places = ("none", "loader", "rank1") + (("exchange",) if given.device == "cpu" else ())
    results = run_spec(
        workload={"script": str(Path(__file__).resolve()), "device": given.device},
        grid={
            "gpus": 2,
            "cpus_per_gpu": 1,
            "repeats": given.repeats,
            "vary": {"workload.args": [f"rank {place} {{device}}" for place in places]},
        },
        measure={"warmup_steps": 3, "steps": 30},
    )
    print(f"{DELAY_S * 1000:.0f} ms in    data wait   straggler   communication (ms a step)")
    for place in places:
        runs = [result for result in results if place in result.asked.workload["args"]]
        found = [
            median(run.metrics.data_wait_s for run in runs),
            median(run.straggler.delay_s if run.straggler else 0 for run in runs),
            median(run.metrics.comm_s for run in runs),
        ]
        print(f"{place:9}" + "".join(f"{seconds * 1000:12.1f}" for seconds in found))


if sys.argv[1:2] == ["rank"]:
    train(*sys.argv[2:])
else:
    compare()
