"""From the FLOPs of one step to those of a mean step, where batches differ in size.

A product whose operands have a dimension of the input, such as the number of edges in a batch of
graphs or of tokens in a batch of texts, is taken to grow in proportion to it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from hpcbench.probe.flops.counting import Product

Shapes = tuple[Sequence[int], ...]
"""Those of one call's input tensors."""
_Dimension = tuple[int, int]
"""An input's position, and one of its dimensions; or -1 for its first two together."""

_LEAST_FACTOR = 16
"""A smaller size divides a layer's width too often to mean anything."""


def growth(
    products: Sequence[Product], counted: Sequence[Shapes], later: Counter[Shapes], otherwise: float
) -> float:
    """The FLOPs of a mean `later` call over those of a mean `counted` one.

    `otherwise` is the ratio for the products that have no dimension of the input.
    """
    if not (products and counted and later):
        return otherwise
    seen: defaultdict[_Dimension, Counter[int]] = defaultdict(Counter)
    for shapes, calls in later.items():
        for dimension, size in _sizes(shapes):
            seen[dimension][size] += calls
    varying: dict[int, float] = {}
    fixed = set()
    for shapes in counted:
        for dimension, size in _sizes(shapes):
            sizes = seen[dimension]
            if sizes.keys() - {size}:
                mean = sum(each * calls for each, calls in sizes.items()) / sum(sizes.values())
                varying.setdefault(size, mean / size)
            elif dimension[1] == 0 and size >= _LEAST_FACTOR:
                fixed.add(size)
    if not varying:
        return otherwise
    by_sizes: Counter[frozenset[int]] = Counter()
    for product in products:
        by_sizes[product.sizes] += product.flops
    grown = 0.0
    for sizes_of_product, flops in by_sizes.items():
        size = _driving_size(sizes_of_product, varying)
        if size:
            grown += flops * varying[size]
        else:
            grown += flops * (1 if sizes_of_product & fixed else otherwise)
    return grown / sum(by_sizes.values())


def _sizes(shapes: Shapes) -> Iterator[tuple[_Dimension, int]]:
    for position, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if size:
                yield (position, axis), size
        if len(shape) > 1 and shape[0] * shape[1]:
            yield (position, -1), shape[0] * shape[1]


def _driving_size(sizes: frozenset[int], varying: dict[int, float]) -> int:
    """The largest varying size that a product has, or else that divides one of its sizes; or 0."""
    large = [size for size in varying if size >= _LEAST_FACTOR]
    exact = [size for size in large if size in sizes]
    factors = [size for size in large if any(own and own % size == 0 for own in sizes)]
    return max(exact or factors, default=0)
