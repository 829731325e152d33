"""For `driver.py`, on two ranks: the model of `split_scripts` under DeepSpeed."""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn
from torch.utils.data import TensorDataset

from hpcbench.launch.rank_guards import requiring_steps
from hpcbench.probe.attach import session
from support.split_scripts import BATCH, ITEMS, LENGTH, VOCABULARY, layers, loss_of

# It would take minutes to compile this operator, and gloo does its work.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None


def attempt(folder):
    deepspeed.init_distributed("gloo")
    with requiring_steps(session.start()):
        globals()[folder.name]()


def engine_of(model, **config):
    ids = torch.randint(VOCABULARY, (ITEMS, LENGTH))
    config |= {"train_micro_batch_size_per_gpu": BATCH, "gradient_accumulation_steps": 3}
    engine, _, loader, _ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        training_data=TensorDataset(ids, ids),
        config=config | {"steps_per_print": 1},
    )
    return engine, loader


def zero(stage):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    engine, loader = engine_of(
        nn.Sequential(*layers()), zero_optimization={"stage": stage} | buckets
    )
    while True:
        for ids, _ in loader:
            engine.backward(loss_of(engine(ids)))
            engine.step()


def zero_2():
    zero(2)


def zero_3():
    zero(3)


def pipeline():
    engine, _ = engine_of(PipelineModule(layers(), num_stages=2, loss_fn=loss_of))
    while True:
        engine.train_batch()
