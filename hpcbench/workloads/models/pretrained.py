"""A model's weights and tokenizer, from the hub or a local folder."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open

from hpcbench.errors import SettingError
from hpcbench.spec.workload import Workload
from hpcbench.workloads.data import hub, local_files
from hpcbench.workloads.tasks import task_class

_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@contextmanager
def quiet(*, progress: bool = False) -> Iterator[None]:
    """Hold back transformers' advice, and its download bars unless `progress`."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if bars and not progress:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars and not progress:
            logging.enable_progress_bar()


def write_checkpoint(workload: Workload, config: Path, folder: Path) -> None:
    """Put the model's config and weights in `folder`, as real files that a container can see."""
    if "quantization_config" in json.loads((config / "config.json").read_bytes()):
        raise SettingError(
            "workload.model", f"{workload.model} is quantized; use the original, or random weights"
        )
    shutil.copyfile(config / "config.json", folder / "config.json")
    if local := local_files.local_path("workload.model", workload.model):
        for path in local_files.weight_files(local):
            _check_intact(path)
            shutil.copyfile(path, folder / path.name)
        return
    with hub.explained("workload.model", workload.model):
        downloaded = _download_weights(workload.model)
    for path in downloaded:
        try:
            # The hub's cache never changes a file in place, so one copy can serve both.
            os.link(path.resolve(), folder / path.name)
        except OSError:
            shutil.copyfile(path, folder / path.name)


def load_tokenizer(workload: Workload) -> Any:
    name = workload.tokenizer or workload.model
    key = "workload.tokenizer"
    missing = SettingError(key, f"{name} has no tokenizer; name one, or use synthetic data")
    local = local_files.local_path(key, name)
    if name == workload.config.get("model_type") and not workload.tokenizer:
        raise missing
    if local and {path.name for path in local_files.tokenizer_files(local)} <= {"config.json"}:
        raise missing
    with hub.explained(key, name):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without vocabulary files, transformers builds a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise missing
    for length in ("seq_len", "target_len"):
        special = tokenizer.num_special_tokens_to_add(pair=task_class(workload.task).takes_pairs)
        if (getattr(workload, length) or special + 1) <= special:
            raise SettingError(
                f"workload.{length}", f"leaves no room beside {special} special tokens; raise it"
            )
    return tokenizer


def _check_intact(path: Path) -> None:
    """Catch a copy that was cut short, or a clone made without Git LFS."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt"):
                pass
    except SafetensorError as error:
        raise SettingError(
            "workload.model", f"{path}: the weights are damaged ({error}); fetch them again"
        ) from None


def _download_weights(model: str) -> list[Path]:
    failures = []
    for name in _CHECKPOINTS:
        try:
            path = Path(hf_hub_download(model, name))
        except EntryNotFoundError as error:
            failures.append(error)
            continue
        shards = json.loads(path.read_bytes())["weight_map"] if path.suffix == ".json" else {}
        return [path, *(Path(hf_hub_download(model, shard)) for shard in {*shards.values()})]
    if isinstance(failures[0], FileNotFoundError):  # the hub did not answer
        raise failures[0]
    raise SettingError("workload.model", f"{model} has no PyTorch weights; use weights: random")
