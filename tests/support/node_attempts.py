"""One node's two ranks of several attempts, like many_attempts.py: `NODE FOLDER...`.

The ranks are forked, so that they share their imports. Each attempt gets `sent-NODE.txt`, the
bytes that the node sent over eth0 in its second and third step.
"""

import multiprocessing
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch.distributed.fsdp
import transformers.models.gpt2.modeling_gpt2  # noqa: F401
from many_attempts import run_each

from hpcbench.probe.measurement import Measurement

NODE = int(sys.argv[1])


@contextmanager
def counting_bytes(folder):
    step, sent = Measurement.step, []

    def counted_step(*args):
        step(*args)
        if len(sent) < 3:
            torch.distributed.barrier()  # or another rank may be in its next step already
            sent.append(psutil.net_io_counters(pernic=True)["eth0"].bytes_sent)
            torch.distributed.barrier()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Measurement, "step", counted_step)
        yield
    Path(folder, f"sent-{NODE}.txt").write_text(str(sent[2] - sent[0]))


def rank(local):
    place = {"RANK": 2 * NODE + local, "LOCAL_RANK": local, "GROUP_RANK": NODE}
    place |= {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in place.items()})
    run_each(sys.argv[2:], counting_bytes)


ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(n,)) for n in (0, 1)]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
sys.exit(any(process.exitcode for process in ranks))
