"""The built-in engine for `driver.py`, on several nodes.

Each attempt gets `sent-NODE.txt`, the bytes that the node sent over eth0 in its second and third
step.
"""

import os
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch.distributed.fsdp
import transformers.models.gpt2.modeling_gpt2  # noqa: F401

from hpcbench.probe.measurement import Measurement
from support import engine_attempts

NODE = int(os.environ["GROUP_RANK"])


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


def attempt(folder):
    with counting_bytes(folder):
        engine_attempts.attempt(folder)
