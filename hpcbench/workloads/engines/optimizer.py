"""From a loss to new weights: loss scaling, clipping and the optimizer."""

import torch

from hpcbench.workloads.engines.context import EngineContext
from hpcbench.workloads.engines.step import MAX_GRAD_NORM, make_optimizer


class Updater:
    """The backward pass and the optimizer's step, the same code on every device."""

    def __init__(self, context: EngineContext, model: torch.nn.Module) -> None:
        workload = context.job.workload
        self._optimizer = make_optimizer(workload, model)
        self._parameters = self._optimizer.param_groups[0]["params"]
        fused = self._optimizer.defaults["fused"]
        self._scaler = torch.amp.GradScaler(
            context.device.type, enabled=workload.precision == "fp16"
        )
        self._clips_in_kernel = fused and not (context.sharded or self._scaler.is_enabled())
        if fused:
            context.note(f"fused-{workload.optimizer}")
        if self._clips_in_kernel:
            context.note("clipping-in-optimizer")

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def update(self) -> torch.Tensor | bool:
        """Apply and clear the gradients. Returns whether an fp16 overflow skipped the update."""
        if self._clips_in_kernel:
            gradients = [p.grad for p in self._parameters if p.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients)
            # A fused optimizer divides by this as it reads the gradients, which saves a pass.
            self._optimizer.grad_scale = ((norm + 1e-6) / MAX_GRAD_NORM).clamp(min=1)
        else:
            self._scaler.unscale_(self._optimizer)
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRAD_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        if not self._scaler.is_enabled():
            return False
        return ~(norm.full_tensor() if hasattr(norm, "full_tensor") else norm).isfinite()
