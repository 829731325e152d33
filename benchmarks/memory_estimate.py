"""How near `profile`'s memory estimate is to a measurement, and what a 7B estimate costs.

python benchmarks/memory_estimate.py [cpu|cuda]
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

from hpcbench.spec import Spec

SEVEN_B = Path(__file__).parents[1] / "examples" / "llama-7b-fsdp.yaml"
CASES = {
    "GPT-2, loop": {"config": {"model_type": "gpt2"}},
    "GPT-2, Trainer": {"config": {"model_type": "gpt2"}, "engine": "trainer"},
    "GPT-2, LoRA": {"config": {"model_type": "gpt2"}, "lora": {}},
    "BERT base, checkpointing": {
        "task": "classification",
        "config": {"model_type": "bert"},
        "activation_checkpointing": True,
    },
    "T5 small": {"task": "seq2seq", "config": {"model_type": "t5"}},
}


def estimate_7b() -> None:
    began = time.perf_counter()
    command = [sys.executable, "-m", "hpcbench", "profile", str(SEVEN_B), "--estimate"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"7B estimate: {time.perf_counter() - began:.1f} s, {peak:.2f} GiB of host memory")


def compare(device: str) -> None:
    from hpcbench.workloads.profile import (
        profile,  # only now, to keep it out of the child's peak
    )

    for name, workload in CASES.items():
        spec = Spec.model_validate(
            {"workload": workload | {"device": device}, "batch": {"per_device": 4}}
        )
        memory = profile(spec).memory
        assert memory.measured
        parts = []
        for part in ("activations", "peak"):
            estimated, measured = (getattr(one, f"{part}_bytes") / 2**20 for _, one in memory)
            parts.append(f"{part} {estimated:,.1f} / {measured:,.1f} = {estimated / measured:.3f}")
        print(f"{name:<26}{', '.join(parts)}", flush=True)


if __name__ == "__main__":
    estimate_7b()
    print("Estimated / measured MiB, for 4 samples of 128 tokens:")
    compare(sys.argv[1] if sys.argv[1:] else "cpu")
