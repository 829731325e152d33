"""What Accelerate, Trainer, Lightning and checkpoint writers do that torch's hooks cannot see."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpcbench.probe.attach.hooks import TorchHooks

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")

SAVERS: dict[str, dict[str, str | None]] = {
    "torch.serialization": {"save": "f"},
    "torch.distributed.checkpoint.state_dict_saver": {
        "save": "checkpoint_id",
        "async_save": None,
    },
    "safetensors.torch": {"save_file": "filename"},
    "accelerate.accelerator": {"Accelerator.save_state": "output_dir"},
    "transformers.modeling_utils": {"PreTrainedModel.save_pretrained": "save_directory"},
    "transformers.trainer": {"Trainer._save_checkpoint": None},
    "deepspeed.runtime.engine": {"DeepSpeedEngine.save_checkpoint": None},
    **{f"{name}.trainer.trainer": {"Trainer.save_checkpoint": "filepath"} for name in _LIGHTNING},
    "lightning.fabric.fabric": {"Fabric.save": "path"},
}
"""By module, the functions that write a checkpoint, each with the argument that says where.

Without such an argument, the files are those of the other savers that it calls.
"""


def hook_installers(hooks: Callable[[], TorchHooks | None]) -> dict[str, Callable[[Any], None]]:
    """By module name, what to do once it is imported. `hooks` gives None until torch is."""

    def install(hook: Callable[[TorchHooks, Any], None], module: Any) -> None:
        if torch_hooks := hooks():
            hook(torch_hooks, module)

    installers: dict[str, Any] = dict.fromkeys(SAVERS, hook_savers)
    installers["accelerate.data_loader"] = _hook_accelerate
    installers |= {f"{name}.strategies.strategy": _hook_lightning for name in _LIGHTNING}
    return {name: partial(install, hook) for name, hook in installers.items()}


def hook_savers(hooks: TorchHooks, module: Any) -> None:
    for name, argument in SAVERS[module.__name__].items():
        holder, _, function = name.rpartition(".")
        owner = getattr(module, holder, None) if holder else module
        if hasattr(owner, function):
            hooks.watch_saver(owner, function, argument)


def _hook_accelerate(hooks: TorchHooks, module: Any) -> None:
    """Its loaders fetch one batch ahead, and may fetch for all ranks: time what they yield."""
    hooks.watch_loader_wrapper(module.DataLoaderShard)
    hooks.watch_loader_wrapper(module.DataLoaderDispatcher)


def _hook_lightning(hooks: TorchHooks, module: Any) -> None:
    """A LightningModule is not called; `training_step` is its forward pass."""
    hooks.watch_model_method(module.Strategy, "training_step", "model")
