"""What a rank records of its part in the work. `launch/results/` draws the conclusions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Axis = Literal["tp", "pp", "cp"]

SPLIT, BATCHED = "split ", "batched "
"""How a product's fingerprint begins if it is of a DTensor's slice, or of many heads at once."""


class WeightPart(NamedTuple):
    """A parameter that is an ordinary tensor: a whole weight, or this rank's slice of one."""

    fingerprint: str
    """Equal on ranks that hold the same values."""
    elements: int
    trains: bool
    may_be_tied: bool
    """Whether another pipeline stage may hold a copy, as of an embedding."""
    is_slice: bool
    """Whether Megatron marks it as one. Slices that began alike may look like copies."""


@dataclass
class Placement:
    """A rank's place among the others, as far as it can see without asking them."""

    groups: dict[Axis, list[int]] = field(default_factory=dict)
    """The ranks that it is declared to split tensors, layers or sequences with, itself included."""
    data_parallel: tuple[int, int] | None = None
    """Of the ranks that its wrapper averages gradients over: the lowest, and how many."""
    shards: int = 1
    """How many of those split the weights."""

    receives: bool = False
    """Whether the model's inputs all need gradients, as a later pipeline stage's do."""
    sends: bool = False
    """Whether a backward pass began at an activation, as an earlier stage's does."""
    communicates: bool = False
    """Whether it used a process group between a forward pass's start and the backward pass."""
    gathered_dimension: int | None = None
    """The dimension along which the first layer joined this rank's input with those of others."""
    input_checksum: str | None = None
    """Of the model's first input."""

    weights: list[WeightPart] = field(default_factory=list)
    """Only where the model may be split."""
    sharded_over_tp: bool = False
    """Whether the sizes of its other weights take in the slices of all tensor-parallel ranks."""
    products: dict[str, float] = field(default_factory=dict)
    """By a fingerprint of their operands, the matrix products' shares of its FLOPs."""


class Epoch(NamedTuple):
    """One rank's pass over the training data's loader."""

    items: int
    """Of the whole dataset."""
    batches: int
    batch_size: int


@dataclass
class Counts:
    """What the counter knows beside each step's samples and tokens."""

    given: list[int] = field(default_factory=list)
    """By step, the items that the loader gave."""
    trains_on_part: bool = False
    """Whether a step takes only some of a batch's rows."""
    several_datasets: bool = False
    """Then some batches may be only the labels or the companions of others."""
    epoch: Epoch | None = None
    flops_per_step: float | None = None
    """This rank's, from the operators that really ran."""
