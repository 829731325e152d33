"""An unchanged fp16 script on the simulated CUDA device, for `driver.py`. Its times are virtual.

Each rank leaves `gpu-RANK.json`: the device's faults, and what the script saw in four timed steps.
"""

import json
import os
import time
from contextlib import suppress

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from support import simulated_cuda

gpu = simulated_cuda.install()

from hpcbench.probe.attach import session  # noqa: E402
from support.unchanged_scripts import DELAY_S, LENGTH, RANK, Language, loader  # noqa: E402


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


def attempt(folder):
    seen = []
    session.start()
    with suppress(session.EnoughMeasured):
        train(lambda: seen.append((time.perf_counter(), gpu.syncs.copy())))
    (start, syncs_before), (end, syncs_after) = seen[2], seen[6]
    syncs, step_s = syncs_after - syncs_before, (end - start) / 4
    report = {"faults": gpu.faults, "syncs": syncs, "step_s": step_s}
    (folder / f"gpu-{RANK}.json").write_text(json.dumps(report))
