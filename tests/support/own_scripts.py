"""Users' scripts of many shapes, for `driver.py` on two ranks.

An attempt's folder is named after the function to run in it.
"""

import contextlib
import itertools
import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from hpcbench import Recorder
from support.slow_network import slow_down

DELAY_S = 0.3
RANK = int(os.environ.get("RANK", 0))


def join():
    dist.init_process_group("gloo")


def make(*, together=True):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    model = DistributedDataParallel(model) if together else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(batch, *, update=True):
        loss = model(batch).square().mean()
        loss.backward()
        if update:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return model, train


def data(batches, seed=RANK):
    rows = torch.randn(2 * batches, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(rows, batch_size=2)


def loop(model, train, loader):
    with Recorder(model) as recorder:
        for batch in recorder.timed(loader):
            recorder.step(samples=len(batch), loss=train(batch))


def three_lines():
    join()
    _, train = make()
    with Recorder() as recorder:
        for batch in recorder.timed(data(100)):
            train(batch)
            recorder.step(samples=2, tokens=8)


def group_inside():
    with Recorder() as recorder:
        join()
        _, train = make()
        for batch in recorder.timed(data(100)):
            train(batch)
            recorder.step(samples=2)
        dist.destroy_process_group()


def many_epochs():
    join()
    model, train = make()
    with Recorder(model) as recorder:
        for _ in range(20):
            for batch in recorder.timed(data(3)):
                recorder.step(samples=2, loss=train(batch))
            dist.barrier()


def short_loader():
    join()
    loop(*make(), data(4))


def uneven_loaders():
    join()
    model, train = make()
    with Recorder(model) as recorder:
        for _ in range(8):
            with model.join():
                for batch in recorder.timed(data(2 + 3 * RANK)):
                    recorder.step(samples=2, loss=train(batch))


def one_loader_ends_first():
    join()
    model, train = make()
    with Recorder(model) as recorder, model.join():
        for batch in recorder.timed(data(5 + 2 * RANK)):
            recorder.step(samples=2, loss=train(batch))


def no_data_to_trace():
    join()
    loop(*make(), data(9))


def accumulation():
    join()
    model, train = make()
    with Recorder(model) as recorder:
        for number, batch in enumerate(recorder.timed(data(100)), 1):
            last = number % 3 == 0
            with contextlib.nullcontext() if last else model.no_sync():
                train(batch, update=last)
            if last:
                recorder.step(samples=6)


def never_timed():
    join()
    _, train = make()
    with Recorder() as recorder:
        while not recorder.done:
            train(torch.ones(2, 4))
            recorder.step(samples=2)


def automatic():
    join()
    loop(*make(), itertools.cycle(data(10)))


def no_group():
    loop(*make(together=False), data(100))


def no_exchange():
    join()
    loop(*make(together=False), data(100))


def same_data():
    join()
    loop(*make(), data(100, seed=0))


def wrong_device_and_dtype():
    join()
    loop(*make(), data(100))


def one_node_for_two():
    join()
    loop(*make(), data(100))


def slow_loader():
    def slow(rows):
        time.sleep(DELAY_S)
        return torch.stack(rows)

    join()
    loop(*make(), DataLoader(data(100).dataset, batch_size=2, collate_fn=slow, num_workers=1))


def slow_rank():
    join()
    model, train = make()
    model.register_forward_pre_hook(lambda *_: time.sleep(DELAY_S * RANK))
    loop(model, train, data(100))


def slow_exchange():
    join()
    model, train = make()
    slow_down("allreduce_", DELAY_S)
    loop(model, train, data(100))


def trainer_script():
    import transformers

    from hpcbench.callback import BenchmarkCallback

    join()
    config = transformers.GPT2Config(vocab_size=32, n_layer=1, n_embd=8, n_head=1, n_positions=8)
    mask = torch.tensor([1] * 6 + [0] * 2)
    rows = torch.randint(32, (12, 8), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": row, "attention_mask": mask, "labels": row} for row in rows]
    arguments = transformers.TrainingArguments(
        os.environ["HPCBENCH_ATTEMPT"] + "/out",
        per_device_train_batch_size=2,
        num_train_epochs=1000,
        use_cpu=True,
        eval_strategy="epoch",
        save_strategy="no",
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=samples,
        eval_dataset=samples[:4],
        compute_metrics=lambda _: time.sleep(1.5) or {},
    )
    trainer.add_callback(BenchmarkCallback())
    trainer.train()
    trainer.evaluate()


def attempt(folder):
    globals()[folder.name]()
