"""For `driver.py`, on two ranks. An attempt's folder is named after the script to run in it."""

import torch
import torch.distributed as dist

from hpcbench.launch.rank_guards import requiring_steps
from hpcbench.probe.attach import session
from support.unchanged_scripts import RANK, libraries, loops, pauses


def attempt(folder):
    dist.init_process_group("gloo")
    torch.manual_seed(1 + RANK)
    with requiring_steps(session.start()):
        (vars(libraries) | vars(loops) | vars(pauses))[folder.name]()
