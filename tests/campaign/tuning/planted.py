"""A training program whose best micro-batch is 16, and which needs 10 MB for each sample."""

import resource
import sys
import time
from pathlib import Path

batch, fused = int(sys.argv[1]), sys.argv[2] == "on"
resource.setrlimit(resource.RLIMIT_DATA, (500 * 2**20,) * 2)
with Path("starts").open("a") as starts:
    print(batch, sys.argv[2], file=starts)
while batch == 16 and Path("hold").exists():
    time.sleep(0.1)
activations = bytearray(batch * 10 * 2**20)
samples_per_s = 100 * min(batch / 16, 16 / batch) ** 0.5 * (1.5 if fused else 1)
for step in range(5):
    print(f"iter {step}: loss 1.0, time {1000 * batch / samples_per_s:.3f}ms")
