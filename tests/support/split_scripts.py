"""For `driver.py`, on four ranks: one model in many layouts. The folder's name is the script's."""

import os
import sys
import types

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

from hpcbench.launch.rank_guards import requiring_steps
from hpcbench.probe.attach import session

BATCH, LENGTH, WIDTH, HIDDEN, VOCABULARY, BLOCKS, ITEMS = 8, 6, 4, 16, 10, 4, 640
PARAMETERS = 2 * VOCABULARY * WIDTH + BLOCKS * 2 * WIDTH * HIDDEN
FLOPS = 3 * 2 * LENGTH * (PARAMETERS - VOCABULARY * WIDTH)
RANK = int(os.environ.get("RANK", 0))


def attempt(folder):
    dist.init_process_group("gloo")
    with requiring_steps(session.start()):
        globals()[folder.name]()


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def layers():
    """The embedding, the blocks and the head."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)) for _ in range(BLOCKS)]
    return [nn.Embedding(VOCABULARY, WIDTH), *blocks, linear(WIDTH, VOCABULARY)]


def stage_of(number, stages):
    first, *blocks, last = layers()
    each = BLOCKS // stages
    own = blocks[number * each : (number + 1) * each]
    return nn.Sequential(
        *[first] * (number == 0), *own, nn.Tanh(), *[last] * (number == stages - 1)
    )


def batches(replica=0, replicas=1):
    data = torch.randint(VOCABULARY, (ITEMS, LENGTH), generator=torch.Generator().manual_seed(0))
    return DataLoader(data, BATCH, sampler=DistributedSampler(data, replicas, replica))


def loss_of(output, target=None):
    return output.square().mean()


def train(model, data):
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in data:
        loss_of(model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()


def split_blocks(model, mesh):
    """The embedding and the head stay whole, so every rank does their work."""
    for block in model:
        if isinstance(block, nn.Sequential):
            parallelize_module(block, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return model


def data_parallel():
    train(DDP(nn.Sequential(*layers())), batches(RANK, 4))


def hybrid_sharded():
    model = fully_shard(nn.Sequential(*layers()), mesh=grid("replicate", "shard"))
    train(model, batches(RANK, 4))


def grid(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def tensor_parallel():
    train(split_blocks(nn.Sequential(*layers()), init_device_mesh("cpu", (4,))), batches())


def slices_from_one_seed():
    """As when a model is built on the meta device, and each rank then fills in its own slices."""
    model = split_blocks(nn.Sequential(*layers()), init_device_mesh("cpu", (4,)))
    torch.manual_seed(0)
    for weight in model[1:-1].parameters():
        weight.detach().to_local().normal_(std=0.1)
    train(model, batches())


def tensor_parallel_on_different_data():
    train(split_blocks(nn.Sequential(*layers()), init_device_mesh("cpu", (4,))), batches(RANK, 4))


def sequence_parallel():
    """As PyTorch's example has it: each rank brings samples of its own."""
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0)),
        "1": RowwiseParallel(output_layouts=Shard(0)),
    }
    model = parallelize_module(layers()[1], init_device_mesh("cpu", (4,)), plan)
    torch.manual_seed(RANK)
    train(model, iter(lambda: torch.rand(BATCH, WIDTH), None))


def fsdp_and_tp(replica=RANK // 2):
    mesh = grid("outer", "inner")
    model = fully_shard(split_blocks(nn.Sequential(*layers()), mesh["inner"]), mesh=mesh["outer"])
    train(model, batches(replica, 2))


def replicas_with_the_same_data():
    fsdp_and_tp(replica=0)


def context_parallel():
    mesh = grid("dp", "cp")
    halves = (batch.chunk(2, 1)[mesh["cp"].get_local_rank()] for batch in batches(RANK // 2, 2))
    model = fully_shard(nn.Sequential(*layers()), mesh=init_device_mesh("cpu", (4,)))
    # In place of the keys and values that attention passes between a sequence's ranks.
    group = mesh["cp"].get_group()
    model[1].register_forward_pre_hook(lambda *_: dist.all_reduce(torch.ones(WIDTH), group=group))
    train(model, halves)


def run_pipeline(kind, modules, stages, data, group=None):
    """`modules` are this rank's, by stage."""
    own = [
        pipelining.PipelineStage(m, n, stages, torch.device("cpu"), group=group)
        for n, m in modules.items()
    ]
    schedule = kind(own if len(own) > 1 else own[0], 4, loss_fn=loss_of)
    optimizer = torch.optim.AdamW(nn.ModuleList(modules.values()).parameters())
    for batch in data:
        inputs = [batch] if 0 in modules else []
        schedule.step(*inputs, target=batch if stages - 1 in modules else None)
        optimizer.step()
        optimizer.zero_grad()


def pipeline():
    run_pipeline(pipelining.ScheduleGPipe, {RANK: stage_of(RANK, 4)}, 4, batches())


def pipeline_and_fsdp():
    mesh, stage = grid("pp", "dp"), RANK // 2
    modules = {stage: fully_shard(stage_of(stage, 2), mesh=mesh["dp"])}
    run_pipeline(pipelining.Schedule1F1B, modules, 2, batches(RANK % 2, 2), mesh["pp"].get_group())


def interleaved_pipeline_and_tp(kind=pipelining.ScheduleInterleaved1F1B):
    mesh = grid("pp", "tp")
    modules = {n: split_blocks(stage_of(n, 4), mesh["tp"]) for n in (RANK // 2, RANK // 2 + 2)}
    run_pipeline(kind, modules, 4, batches(), mesh["pp"].get_group())


def zero_bubble_pipeline():
    """It takes the inputs' and the weights' gradients in separate passes."""
    interleaved_pipeline_and_tp(pipelining.ScheduleInterleavedZeroBubble)


def pairs():
    """This rank's group of neighbours, and its group of those two apart."""
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    return groups[RANK // 2], groups[2 + RANK % 2]


class Summed(torch.autograd.Function):
    """An all-reduce in the forward pass or in the backward pass."""

    @staticmethod
    def forward(context, tensor, group, now):
        context.group, context.now, tensor = group, now, tensor.clone()
        if now:
            dist.all_reduce(tensor, group=group)
        return tensor

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if not context.now:
            dist.all_reduce(gradient, group=context.group)
        return gradient, None, None


def split_by_hand(neighbours):
    class Block(nn.Sequential):
        def forward(self, hidden):
            part = super().forward(Summed.apply(hidden, neighbours, False))
            return Summed.apply(part, neighbours, True)

    first, *_, last = layers()
    torch.manual_seed(1 + RANK % 2)
    blocks = [Block(linear(WIDTH, HIDDEN // 2), linear(HIDDEN // 2, WIDTH)) for _ in range(BLOCKS)]
    return nn.Sequential(first, *blocks, last)


def tp_by_hand():
    neighbours, apart = pairs()
    train(DDP(split_by_hand(neighbours), process_group=apart), batches(RANK // 2, 2))


def megatron_groups():
    """Only a replica's first rank has a loader, and it sends the batch to the other."""
    neighbours, apart = pairs()
    state = sys.modules["megatron.core.parallel_state"] = types.ModuleType("parallel_state")
    state.get_tensor_model_parallel_group = lambda: neighbours

    def shared():
        for batch in (
            iter(lambda: torch.zeros(BATCH, LENGTH).long(), None)
            if RANK % 2
            else batches(RANK // 2, 2)
        ):
            dist.broadcast(batch, RANK // 2 * 2, neighbours)
            yield batch

    train(DDP(split_by_hand(neighbours), process_group=apart), shared())


def pipeline_by_hand():
    """The second stages see no data."""
    neighbours, _ = pairs()
    model = DDP(stage_of(RANK // 2, 2), process_group=neighbours)
    optimizer, data = torch.optim.AdamW(model.parameters()), iter(batches(RANK % 2, 2))
    while True:
        message = torch.empty(BATCH, LENGTH, WIDTH)
        if RANK < 2:
            hidden = model(next(data))
            dist.send(hidden.detach(), RANK + 2)
            dist.recv(message, RANK + 2)
            hidden.backward(message)
        else:
            dist.recv(message, RANK - 2)
            loss_of(model(message.requires_grad_())).backward()
            dist.send(message.grad, RANK - 2)
        optimizer.step()
        optimizer.zero_grad()


def no_gradient_sync():
    """Four models that have nothing to do with each other but their data."""
    model = nn.Sequential(*layers())
    nn.init.normal_(model[-1].weight, std=1 + RANK)
    train(model, batches())


def stated():
    """The Recorder sees neither calls nor backward passes, so nothing shows the layout."""
    from hpcbench import Recorder

    neighbours, apart = pairs()
    model = DDP(split_by_hand(neighbours), process_group=apart)
    with Recorder(model) as recorder:
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in recorder.timed(batches(RANK // 2, 2)):
            loss_of(model(batch)).backward()
            optimizer.step()
            recorder.step(len(batch), batch.numel())


def stated_wrongly():
    tensor_parallel()
