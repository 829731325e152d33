"""An unchanged fp16 script on the simulated CUDA device, for torchrun. Its times are virtual.

Each rank leaves `gpu-RANK.json`: the device's faults, and what the script saw in four timed steps.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

sys.path[0] = str(Path(__file__).parents[1])
from support import simulated_cuda  # noqa: E402

gpu = simulated_cuda.install()

from hpcbench.probe.attach.session import Session  # noqa: E402
from support.unchanged_scripts import DELAY_S, LENGTH, RANK, Language, here, loader  # noqa: E402


def collate(rows):
    gpu.sleep(DELAY_S * RANK)
    mask = torch.tensor([1] * 5 + [0] * (LENGTH - 5))
    return {"ids": torch.stack(rows), "attention_mask": mask.repeat(len(rows), 1)}


def train(after_each_step):
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = DistributedDataParallel(Language().cuda())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=4)
    for batch in loader(collate_fn=collate):
        batch = {name: x.pin_memory().cuda(non_blocking=True) for name, x in batch.items()}
        with torch.autocast("cuda", torch.float16):
            loss = model(**batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        after_each_step()


seen = []
with Session(print):
    train(lambda: seen.append((time.perf_counter(), gpu.syncs.copy())))
(start, syncs_before), (end, syncs_after) = seen[2], seen[6]
report = {"faults": gpu.faults, "syncs": syncs_after - syncs_before, "step_s": (end - start) / 4}
(here() / f"gpu-{RANK}.json").write_text(json.dumps(report))
