"""Plain training loops."""

import contextlib
import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import grad
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

from support.unchanged_scripts import (
    BATCH,
    DELAY_S,
    LENGTH,
    RANK,
    WIDTH,
    Language,
    adam,
    ids,
    loader,
    slow_collate,
    update,
)


def planted_delays():
    model = DDP(Language(DELAY_S))
    optimizer = adam(model)
    model.module.head.weight.register_hook(lambda _: time.sleep(DELAY_S))
    optimizer.register_step_pre_hook(lambda *_: time.sleep(DELAY_S))
    for batch in loader(collate_fn=slow_collate):
        update(optimizer, model(batch))


def slow_exchange():
    from support.slow_network import slow_down

    model = DDP(Language())
    slow_down("allreduce_", DELAY_S)
    optimizer = adam(model)
    while True:
        model.require_backward_grad_sync = True
        update(optimizer, model(ids()))


def accumulation():
    model = DDP(Language())
    optimizer = adam(model)
    for number, batch in enumerate(loader(), 1):
        with contextlib.nullcontext() if number % 3 == 0 else model.no_sync():
            model(batch).backward()
        if number % 3 == 0:
            optimizer.step()


def dict_batches():
    model = DDP(Language())
    optimizer = adam(model)
    mask = torch.tensor([1] * 5 + [0] * (LENGTH - 5))
    rows = [{"attention_mask": mask, "ids": row} for row in ids(300)]
    for batch in DataLoader(rows, BATCH, num_workers=1):
        update(optimizer, model(batch["ids"], batch["attention_mask"]))


def two_optimizers():
    model = DDP(Language())
    optimizers = adam(model.module.embed), torch.optim.SGD(model.module.head.parameters(), 0.1)
    while True:
        model(ids()).backward()
        for optimizer in optimizers:
            optimizer.step()


def gan():
    torch.manual_seed(0)
    generator, critic = DDP(nn.Linear(2, WIDTH)), DDP(nn.Linear(WIDTH, 1))
    torch.manual_seed(1 + RANK)
    for_generator, for_critic = adam(generator), adam(critic)
    for real in DataLoader(torch.randn(300, WIDTH), BATCH):
        critic(real).mean().backward()
        fake = generator(torch.randn(BATCH, 2))
        update(for_critic, -critic(fake.detach()).mean())
        update(for_generator, critic(fake).mean())


def scaled(**options):
    model = DDP(Language())
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    for step, batch in enumerate(loader()):
        with torch.autocast("cpu", torch.float16):
            loss = model(batch) * (float("inf") if step == 3 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def scaled_fused():
    scaled(fused=True)


def epochs():
    model = DDP(Language())
    optimizer, data = adam(model), DataLoader(ids(3 * BATCH + 1), BATCH)
    while True:
        for batch in data:
            update(optimizer, model(batch))


def short_script():
    model = DDP(Language())
    optimizer = adam(model)
    for batch in loader(4):
        update(optimizer, model(batch))
    dist.destroy_process_group()
    sys.exit(0)


def two_views():
    model = DDP(Language())
    optimizer = adam(model)
    for batch in loader():
        update(optimizer, model(torch.cat([batch, batch.flip(1)])))


def two_calls_without_loader():
    model = DDP(Language())
    optimizer = adam(model)
    while True:
        update(optimizer, model(ids(5)) + model(ids(5)))


def sequence_first():
    torch.manual_seed(0)
    model = DDP(nn.GRU(WIDTH, WIDTH))
    torch.manual_seed(1 + RANK)
    optimizer = adam(model)
    while True:
        update(optimizer, model(torch.randn(LENGTH, BATCH, WIDTH))[0].mean())


def recomputation():
    from torch.utils.checkpoint import checkpoint

    class Recomputed(Language):
        def forward(self, ids):
            return checkpoint(super().forward, ids, use_reentrant=False)

    model = DDP(Recomputed())
    optimizer = adam(model)
    for batch in loader():
        update(optimizer, model(batch))


def parts_called_one_by_one():
    """After a pass over some data for its statistics, and with an optimizer that uses a closure."""
    model = Language()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))
    optimizer = adam(model)
    assert sum(batch.sum() for batch in loader(20))
    while True:
        batch = ids()
        optimizer.step(lambda: model.head(model.embed(batch)).mean().backward())  # noqa: B023
        optimizer.zero_grad()


def loop_inside_a_module():
    """Its positions are embedded first, and its last product is outside any module."""

    class Training(Language):
        def forward(self):
            for _ in itertools.count():
                positions = self.embed(torch.arange(LENGTH))
                logits = (positions + self.embed(ids())) @ self.head.weight.T
                update(optimizer, logits.mean())

    model = Training()
    model.embed.weight.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad))
    model.head.weight.register_post_accumulate_grad_hook(lambda w: dist.all_reduce(w.grad))
    optimizer = adam(model)
    model()


def epochs_without_loader():
    two_optimizers()


def same_data():
    model = DDP(Language())
    optimizer = adam(model)
    torch.manual_seed(0)
    while True:
        update(optimizer, model(ids()))


def updates_by_hand():
    model = Language()
    while True:
        model(ids()).backward()


def inference():
    Language()(ids())


def iterable_dataset():
    """It makes its own batches, and has no end."""

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(DELAY_S)
                yield {"ids": ids()}

    model = DDP(Language())
    optimizer = adam(model)
    for batch in DataLoader(Stream(), batch_size=None):
        update(optimizer, model(**batch))


def images():
    model = DDP(nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten()))
    optimizer, criterion = torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss()
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(600, 2, 3, 3), torch.randint(4, (600,)))
    sampler = torch.utils.data.DistributedSampler(data)
    for pixels, labels in DataLoader(data, BATCH, sampler=sampler):
        update(optimizer, criterion(model(pixels), labels))


def lists_of_one_image():
    """As detectors take them. The first dimension is the channels."""

    class Detector(nn.Conv2d):
        def forward(self, images):
            return super().forward(torch.stack(images)).mean()

    model = DDP(Detector(3, 1, 1))
    optimizer = adam(model)
    for batch in DataLoader(torch.randn(100, 3, 2, 2), 1, collate_fn=list):
        update(optimizer, model(batch))


def replayed_batches():
    model = DDP(Language())
    optimizer = adam(model)
    for batch in itertools.cycle(loader(3)):
        update(optimizer, model(torch.cat([batch, batch])))


def a_batch_for_each_optimizer():
    model = DDP(Language())
    optimizers = adam(model.module.embed), adam(model.module.head)
    for optimizer, batch in zip(itertools.cycle(optimizers), loader()):
        update(optimizer, model(batch))


def gradients_without_backward():
    model = Language()
    optimizer, weights = adam(model), list(model.parameters())
    model.head.weight.register_hook(lambda _: time.sleep(DELAY_S))
    for batch in loader():
        for weight, gradient in zip(weights, grad(model(batch), weights), strict=True):
            dist.all_reduce(gradient)
            weight.grad = gradient
        optimizer.step()


def updates_that_cease():
    model = Language()
    optimizer = adam(model)
    update(optimizer, model(ids()))
    updates_by_hand()
