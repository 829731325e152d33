"""For `driver.py`, on one rank: loops in which not all that is fetched or called is trained on."""

import itertools
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

from hpcbench.launch.rank_guards import requiring_steps
from hpcbench.probe.attach import session

BATCH, WIDTH, PAUSE_S, EDGES = 8, 20, 0.5, 300
PRODUCT = 2 * WIDTH * WIDTH
"""The FLOPs of one row in a square layer."""


def attempt(folder):
    with requiring_steps(session.start()):
        globals()[folder.name]()


def square():
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    return model, torch.optim.SGD(model.parameters(), 1e-4)


def rows(count=BATCH):
    return torch.randn(count, WIDTH)


def update(optimizer, loss):
    loss.mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def direct_backward():
    """Four micro-batches, with the engine called by keyword as Megatron calls it."""
    model, optimizer = square()
    batches = iter(DataLoader(rows(), batch_sampler=itertools.repeat(range(2))))
    while True:
        for batch in itertools.islice(batches, 4):
            loss = model(batch).sum()
            torch.autograd.Variable._execution_engine.run_backward(
                tensors=(loss,),
                grad_tensors=(torch.ones_like(loss),),
                keep_graph=False,
                create_graph=False,
                inputs=(),
                allow_unreachable=True,
                accumulate_grad=True,
            )
        optimizer.step()


def all_forward_then_all_backward():
    model, optimizer = square()
    while True:
        for loss in [model(rows(2)).sum() for _ in range(4)]:
            loss.backward()
        optimizer.step()


def rollouts():
    """As in GRPO: each of 80 prompts comes twice in a batch, and each batch four times."""
    model, optimizer = square()
    order = [n * 16 + i // 2 for n in range(5) for _ in range(4) for i in range(32)]
    prompts = [{"prompt": f"question {number}"} for number in range(80)]
    for step, batch in enumerate(DataLoader(prompts, 32, sampler=order, collate_fn=list)):
        if step % 4 == 0:
            with torch.no_grad():
                answers = model.eval()(rows(len(batch)))
                time.sleep(PAUSE_S)
            model.train()
        update(optimizer, model(answers.chunk(4)[step % 4]))


def hardest_examples():
    model, optimizer = square()
    for batch in DataLoader(rows(3200), 32):
        with torch.no_grad():
            hardest = model(batch).sum(1).topk(BATCH).indices
        update(optimizer, model(batch[hardest]))


def two_passes_over_each_batch():
    """As in PPO."""
    model, optimizer = square()
    for batch in DataLoader(rows(160), 2 * BATCH):
        for part in batch.chunk(2) * 2:
            update(optimizer, model(part))


def packed_in_the_loop():
    model, optimizer = square()
    for batch in DataLoader(rows(800), BATCH):
        update(optimizer, model(batch.view(2, -1, WIDTH)))


def labels_from_another_loader():
    model, optimizer = square()
    for batch, labels in zip(*(DataLoader(rows(800), BATCH) for _ in range(2)), strict=True):
        update(optimizer, model(batch) - labels)


def forces(model, positions, *, create_graph):
    # The energy's own output is in no loss: only its gradient is.
    energy = model(positions.requires_grad_())
    return torch.autograd.grad(energy.sum(), positions, create_graph=create_graph)[0]


def validation_with_gradients():
    """Over a loader of its own, also before the first step. A sample has five rows."""
    model, optimizer = square()
    molecules = [rows(5) for _ in range(4 * BATCH)]
    train = DataLoader(molecules, BATCH, collate_fn=torch.cat)
    held_out = DataLoader(molecules[:20], 10, collate_fn=torch.cat)
    while True:
        for batch in held_out:
            forces(model, batch, create_graph=True)
            time.sleep(PAUSE_S / 2)
        for batch in train:
            update(optimizer, forces(model, batch, create_graph=True).square())


def epochs_with_such_validation():
    validation_with_gradients()


def validation_without_a_loader():
    """It also follows the first step, and so is in the one whose FLOPs are counted."""
    model, optimizer = square()
    for step in itertools.count():
        update(optimizer, model(rows()))
        if step % 5 == 0:
            forces(model, rows(100), create_graph=False)
            time.sleep(PAUSE_S * bool(step))


def attack_in_every_step():
    model, optimizer = square()
    while True:
        batch = rows()
        attacked = batch + forces(model, batch, create_graph=False).sign()
        time.sleep(PAUSE_S / 10)
        update(optimizer, model(attacked.detach()))


def graphs():
    """The cost is by the edge, but for one layer by the node. The counted batch has few edges."""

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.edge, self.node = square()[0], square()[0]

        def forward(self, graph):
            by_edge = self.edge(graph["nodes"][graph["edges"][0]].expand(3, -1, -1))
            return by_edge.sum() + self.node(graph["nodes"]).sum()

    def collate(items):
        edges = torch.randint(50, (2, 70 if items[0] == BATCH else EDGES))
        return {"edges": edges, "nodes": rows(50)}

    model = Network()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for graph in DataLoader(range(800), BATCH, collate_fn=collate):
        update(optimizer, model(graph))


def unused_compiled_function():
    """Libraries make these as they are imported. A copy of this model could not run."""
    torch.compile(torch.sin)
    model, optimizer = square()
    model.register_forward_hook(lambda module, inputs, output: output * output.max().item())
    while True:
        update(optimizer, model(rows()))


def batches_that_go_unseen():
    """From the fourth step on, half of the batches bypass the module."""
    model, optimizer = square()
    for number, batch in enumerate(DataLoader(rows(800), BATCH // 2)):
        bypass = number > 5 and number % 2
        (batch @ model.weight if bypass else model(batch)).sum().backward()
        if number % 2:
            optimizer.step()
