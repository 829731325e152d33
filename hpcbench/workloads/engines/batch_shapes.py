"""The FLOPs of a typical sample, where batches differ in length."""

import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch


class BatchShapes:
    """The mean shape of the batches that a model was given."""

    def __init__(self) -> None:
        self._seen: Counter[tuple[Any, ...]] = Counter()

    def add(self, batch: Mapping[str, Any]) -> None:
        tensors = ((name, value) for name, value in batch.items() if getattr(value, "ndim", 0))
        self._seen[tuple((name, value.dtype, value.shape) for name, value in tensors)] += 1

    def flops_per_sample(self, model: torch.nn.Module, *, training: bool) -> float | None:
        """Counted on one sample of that shape. None for a model that cannot be counted."""
        from hpcbench.probe.flops.counting import count_flops  # slow to import

        total = self._seen.total()
        sizes: dict[tuple[str, torch.dtype], Any] = defaultdict(float)
        try:
            for tensors, count in self._seen.items():
                for name, dtype, shape in tensors:
                    sizes[name, dtype] += torch.tensor(shape[1:]).double() * count / total
            sample = {
                name: torch.zeros([1, *size.round().long().tolist()], dtype=dtype)
                for (name, dtype), size in sizes.items()
            }
            flops = count_flops(model, sample)
        except Exception as error:
            # Such as a model whose shapes depend on its data. The measurement is still good.
            print(f"hpcbench: FLOPs could not be counted: {error!r:.200}", file=sys.stderr)
            return None
        return float(flops.forward + (flops.backward if training else 0)) or None
