"""Recorder scripts under DDP, FSDP and HSDP, for `driver.py` on two ranks.

An attempt's folder is named after the function to run in it.
"""

import contextlib
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from hpcbench import Recorder
from support.slow_network import slow_down

DELAY_S = 0.2
WIDTH = 64
WEIGHT_BYTES = 2 * WIDTH * WIDTH * 4
RANK = int(os.environ.get("RANK", 0))


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))


def batches(delay_s=0.0):
    generator = torch.Generator().manual_seed(RANK)
    for _ in range(100):
        time.sleep(delay_s)
        yield torch.randn(2, WIDTH, generator=generator)


def train(model, *, loader=None, before=lambda _: None, after=lambda _: None):
    optimizer = torch.optim.AdamW(model.parameters())
    with Recorder(model) as recorder:
        for batch in recorder.timed(loader or batches()):
            before(recorder)
            loss = model(batch).square().mean()
            recorder.mark("forward")
            loss.backward()
            recorder.mark("backward")
            after(recorder)
            optimizer.step()
            optimizer.zero_grad()
            recorder.step(samples=2, loss=loss)


def note(**facts):
    Path(os.environ["HPCBENCH_ATTEMPT"], f"seen-{RANK}.json").write_text(json.dumps(facts))


def buckets():
    train(DistributedDataParallel(layers(), gradient_as_bucket_view=True))


def averages_again():
    model = DistributedDataParallel(layers())
    train(model, after=lambda _: [dist.all_reduce(p.grad) for p in model.parameters()])


def one_slow_loader():
    train(DistributedDataParallel(layers()), loader=batches(DELAY_S * RANK))


def slow_rank_that_logs():
    model = DistributedDataParallel(layers())
    model.register_forward_pre_hook(lambda *_: time.sleep(DELAY_S * RANK))
    train(model, after=lambda _: dist.all_reduce(torch.ones(1)))


def slow_ranks_in_turn():
    """As with batches of uneven length."""
    model, steps = DistributedDataParallel(layers()), iter(range(RANK, 100))
    train(model, before=lambda _: time.sleep(DELAY_S * (next(steps) % 2)))


def second_model():
    """The Recorder is not told of it."""

    other = DistributedDataParallel(layers())
    model = DistributedDataParallel(layers())
    slow_down("allreduce_", DELAY_S / 2)
    train(model, after=lambda _: other(torch.ones(WIDTH)).sum().backward())


def many_collectives():
    model = DistributedDataParallel(layers())
    train(model, after=lambda _: [dist.all_reduce(torch.ones(1)) for _ in range(20)])


def fails_after_the_window():
    steps = iter(range(100))

    def check(_):
        assert next(steps) < 7 or RANK == 0, "the replicas differ"

    with contextlib.suppress(AssertionError):
        train(DistributedDataParallel(layers()), before=check)
        return
    reports = Path(os.environ["HPCBENCH_ATTEMPT"], "facts").glob("rank-*-of-2.window.json")
    note(raised=True, recorded=len(list(reports)) == 2)


def validates_on_rank_0():
    steps = iter(range(100))

    def validate(recorder):
        if next(steps) == 3 and RANK == 0:
            with recorder.paused("validation"):
                time.sleep(10 * DELAY_S)

    train(DistributedDataParallel(layers()), before=validate)


def two_models():
    pair = torch.nn.Sequential(*map(DistributedDataParallel, layers()))
    train(pair)


def static_graph():
    train(DistributedDataParallel(layers(), static_graph=True))


def unused_weights():
    model = layers()
    model.spare = torch.nn.Parameter(torch.zeros(0))
    train(DistributedDataParallel(model, find_unused_parameters=True))


def sharded(shape):
    names = ("replicas", "shards")[-len(shape) :]
    model, mesh = layers(), init_device_mesh("cpu", shape, mesh_dim_names=names)
    for part in [*model, model]:
        fully_shard(part, mesh=mesh)
    return model


def fsdp():
    restore = slow_down("_reduce_scatter_base_", DELAY_S)
    steps = iter(range(100))
    # Only the steps are slowed, which spares the wait in the collectives that are timed alone.
    train(sharded((2,)), after=lambda _: next(steps) == 9 and restore())


def hsdp():
    train(sharded((2, 1)))


def fsdp_1():
    model = FullyShardedDataParallel(layers(), device_id=torch.device("cpu"))
    halves_differ = []

    def look(_):
        with FullyShardedDataParallel.summon_full_params(model, writeback=False):
            halves_differ.append(not torch.equal(model.module[0].weight, model.module[1].weight))

    train(model, before=look)
    note(halves_differ=halves_differ)


def partly_frozen_fsdp_1():
    model = layers()
    model[0].requires_grad_(False)
    train(FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True))


def trainer_with_one_slow_loader(delay_s=DELAY_S, model=None, change=None, **options):
    import transformers

    from hpcbench.callback import BenchmarkCallback

    def collate(samples):
        time.sleep(delay_s * RANK)
        return transformers.default_data_collator(samples)

    config = transformers.GPT2Config(vocab_size=32, n_layer=1, n_embd=8, n_head=1, n_positions=8)
    rows = torch.randint(32, (200, 8), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        os.environ["HPCBENCH_ATTEMPT"] + "/out",
        use_cpu=True,
        save_steps=4,
        disable_tqdm=True,
        **{"per_device_train_batch_size": 2} | options,
    )
    trainer = transformers.Trainer(
        model or transformers.GPT2LMHeadModel(config),
        arguments,
        data_collator=collate,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[BenchmarkCallback()],
    )
    if change:
        change(trainer)
    trainer.train()


class Regression(torch.nn.Sequential):
    def forward(self, input_ids, labels):
        return {"loss": super().forward(input_ids.float()).square().mean()}


def small_trainer(**options):
    trainer_with_one_slow_loader(0, Regression(torch.nn.Linear(8, 1)), **options)


def trainer_that_splits_batches():
    small_trainer(per_device_train_batch_size=4, accelerator_config={"split_batches": True})


def trainer_with_its_own_batches():
    def change(trainer):
        pairs = [[row, row + 1] for row in range(2 * RANK, 200, 4)]
        trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(
            trainer.train_dataset, batch_sampler=pairs, collate_fn=trainer.data_collator
        )

    small_trainer(per_device_train_batch_size=16, change=change)


def trainer_that_starts_again():
    def change(trainer):
        hook = trainer.model.register_forward_hook(lambda *_: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            trainer.train()
        hook.remove()

    small_trainer(change=change)


def compiled_trainer():
    small_trainer(torch_compile_backend="eager")
    note(breaks=list(torch._dynamo.utils.counters["graph_break"]))


def attempt(folder):
    dist.init_process_group("gloo")
    globals()[folder.name]()
