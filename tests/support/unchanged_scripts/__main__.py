"""For two ranks. Each argument is an attempt's folder, named after the script to run in it."""

import contextlib
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

sys.path[0] = str(Path(__file__).parents[2])
from hpcbench.probe.attach.session import Session  # noqa: E402
from support.unchanged_scripts import RANK, here, libraries, loops, pauses  # noqa: E402

scripts = vars(libraries) | vars(loops) | vars(pauses)
for attempt in sys.argv[1:]:
    os.environ["HPCBENCH_ATTEMPT"] = attempt
    if not dist.is_initialized():
        dist.init_process_group("gloo", f"file://{attempt}/store", rank=RANK, world_size=2)
    torch.manual_seed(1 + RANK)
    try:
        with contextlib.suppress(SystemExit), Session(print):
            scripts[here().name]()
    except Exception:
        (here() / "error.txt").write_text(traceback.format_exc())
        dist.destroy_process_group()
