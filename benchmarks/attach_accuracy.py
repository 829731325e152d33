"""An unchanged script's step time and counts, beside the script's own clock."""

import json
import sys
import tempfile
import time
from pathlib import Path

BATCH, LENGTH, WARMUP, STEPS = 8, 32, 20, 200


def make_loop(device: str, width: int, layers: int):
    """A generator that trains one step, with a DataLoader, each time that it is advanced."""
    import torch

    blocks = [torch.nn.Linear(width, width) for _ in range(layers)]
    model = torch.nn.Sequential(torch.nn.Embedding(64, width), *blocks).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    ids = torch.randint(64, (BATCH, LENGTH))
    for batch in torch.utils.data.DataLoader(range(10**8), BATCH, collate_fn=lambda _: ids):
        model(batch.to(device)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def train(device: str, out: str) -> None:
    """In the job: a script that notes when each step ends."""
    import torch

    ends = []
    try:
        for _ in make_loop(device, 256, 8):
            if device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())
    finally:
        Path(out).write_text(json.dumps(ends))


def run_script(script: str, device: str, steps: int):
    """The result of a job with this script, and what the script itself wrote down."""
    from local_runs import run_spec

    with tempfile.NamedTemporaryFile("r") as out:
        workload = {"script": str(Path(script).resolve()), "args": ["rank", "{device}", out.name]}
        (result,) = run_spec(
            workload=workload | {"device": device, "writes": out.name},
            batch={"per_device": BATCH},
            grid={"gpus": 1, "cpus_per_gpu": 1},
            measure={"warmup_steps": WARMUP, "steps": steps},
        )
        return result, json.load(out)


def main() -> None:
    from local_runs import parser

    given = parser(__doc__).parse_args()
    for _ in range(given.repeats):
        result, ends = run_script(__file__, given.device, STEPS)
        # The script is ended inside the last timed step, before it notes that one's end.
        own_s = (ends[-1] - ends[WARMUP - 1]) / (len(ends) - WARMUP)
        metrics, samples = result.metrics, STEPS * BATCH
        exact = (metrics.samples, metrics.tokens) == (samples, samples * LENGTH)
        print(
            f"a step: {metrics.step_time_s * 1000:.2f} ms, and by the script {own_s * 1000:.2f} ms "
            f"({metrics.step_time_s / own_s - 1:+.2%}); counts {'exact' if exact else 'WRONG'}"
        )


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main()
