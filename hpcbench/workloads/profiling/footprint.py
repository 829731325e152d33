"""The record of a step's memory, which can be read without torch."""

from hpcbench.files import Record


class Footprint(Record):
    """The memory in tensors that one step needs on one device."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    """What the forward pass keeps for the backward pass."""
    peak_bytes: int | None
    after_load_bytes: int | None = None
    after_forward_bytes: int | None = None
    after_backward_bytes: int | None = None
