"""What engines and preparation need from a task."""

from __future__ import annotations

import copy
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from hpcbench.spec.workload import Workload
from hpcbench.store.job import Prepared
from hpcbench.workloads.data.cache import DataInfo
from hpcbench.workloads.data.samples import Array, Columns, Samples, as_columns

if TYPE_CHECKING:
    import torch

Tensors = dict[str, "torch.Tensor"]
Draw = Callable[[int], list[Array]]
"""Gives a random sequence of tokens of this length for each sample of a chunk."""

IGNORED = -100
"""The label that transformers leaves out of the loss."""


class Task(ABC):
    """A model and its data, read from prepared files alone."""

    auto_class: ClassVar[str]
    """The class in transformers that builds the model."""
    peft_task: ClassVar[str]
    own_keys: ClassVar[tuple[str, ...]] = ()
    """Keys under `workload` that apply to this task alone."""
    predicts_next_token: ClassVar[bool] = False
    """Its labels are its inputs, shifted. Documents can then be packed, and the loss fused."""
    has_decoder: ClassVar[bool] = False
    """Its labels are a second text, whose tokens count too."""
    takes_pairs: ClassVar[bool] = False
    """One input may hold two texts."""
    has_new_head: ClassVar[bool] = False
    """Its output layer need not fit that of a pretrained checkpoint."""

    def __init__(self, workload: Workload, prepared: Prepared) -> None:
        self.workload = workload
        self.prepared = prepared

    @abstractmethod
    def columns(self, names: Sequence[str]) -> dict[str, str]:
        """Which of a source's columns hold the `text`, and the `pair`, `target` or `label`."""

    @abstractmethod
    def encode(self, tokenizer: Any, documents: Columns) -> Columns:
        """Documents as samples, not yet padded."""

    @abstractmethod
    def synthetic(self, draw: Draw) -> Columns:
        """Random samples with the fields that `encode` gives."""

    @abstractmethod
    def batch(self, samples: Columns) -> Tensors:
        """Encoded samples as the model's arguments."""

    @classmethod
    def supports(cls, config: Any) -> bool:
        """Whether an architecture can do this task."""
        return type(config) in _transformers(cls.auto_class)._model_mapping

    @property
    def layout(self) -> str:
        """`data.layout`, with `auto` resolved."""
        data = self.workload.data
        packs = self.predicts_next_token and data.tokenize == "prepare"
        return data.layout if data.layout != "auto" else "packed" if packs else "padded"

    def model(self) -> torch.nn.Module:
        """The model in fp32 on the CPU, the same on every rank: `model(**batch).loss` trains it."""
        import torch

        torch.manual_seed(self.workload.seed)
        if self.workload.weights == "random":
            return self.adapted(self.from_config())
        _transformers("logging").disable_progress_bar()
        model = _transformers(self.auto_class).from_pretrained(
            self.prepared.model,
            config=self.config(),
            dtype=torch.float32,
            ignore_mismatched_sizes=self.has_new_head,
        )
        return self.adapted(model.train())

    def skeleton(self) -> torch.nn.Module:
        """The same model on the meta device: its shapes, with no memory for weights."""
        import torch

        with torch.device("meta"):
            return self.adapted(self.from_config())

    def config(self) -> Any:
        config = copy.deepcopy(self._saved_config)
        # A forward pass that nothing continues would fill the key-value cache for nothing.
        config.get_text_config().use_cache = False
        if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = config.pad_token_id  # T5's rule, but not its default
        return config

    def from_config(self) -> Any:
        """The bare model with random weights. Attention is SDPA wherever transformers has it."""
        auto_class = _transformers(self.auto_class)
        return auto_class.from_config(self.config(), dtype="float32", trust_remote_code=False)

    def adapted(self, model: Any) -> torch.nn.Module:
        """`model` with the workload's LoRA adapters, if it has any."""
        if lora := self.workload.lora:
            import peft  # takes a second, which other workloads need not pay

            targets = list(lora.target_modules or ())
            settings = peft.LoraConfig(
                task_type=self.peft_task,
                r=lora.r,
                lora_alpha=lora.alpha,
                target_modules="all-linear" if targets == ["all-linear"] else targets or None,
            )
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it itself
                model = peft.get_peft_model(model, settings)
        return cast("torch.nn.Module", model)

    def dataset(self) -> Samples:
        """All training samples, with a length. The engine shuffles and shards them."""
        return self._samples("train")

    def eval_dataset(self) -> Samples | None:
        """The samples for `workload.evaluate`; None without it."""
        return self._samples("eval") if self.info.eval_samples else None

    def collate(self, samples: list[Any]) -> Tensors:
        """The model's arguments for these samples, with `labels` that are -100 at padding."""
        columns = as_columns(self.info.fields, samples)
        if self.workload.data.tokenize == "loader":
            columns = self.encode(self._tokenizer, columns)
        return self.batch(columns)

    def tokens(self, batch: Tensors) -> Any:
        """The tokens that are not padding: a number, or a tensor that stays on its device."""
        from hpcbench.probe.sensors.batches import count_tokens  # It imports torch.

        return count_tokens(batch["input_ids"], batch, has_decoder=self.has_decoder)[0]

    def targets(self, batch: Tensors) -> torch.Tensor:
        """The number of labels that the batch's loss is a mean over."""
        labels = batch["labels"][:, 1:] if self.predicts_next_token else batch["labels"]
        return (labels != IGNORED).count_nonzero()

    def inference_inputs(self, batch: Mapping[str, torch.Tensor]) -> Tensors:
        """A batch for a forward pass that needs no loss."""
        return {name: tensor for name, tensor in batch.items() if name != "labels"}

    def predict(self, outputs: Any, batch: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """Predictions and their labels without padding, flat, so that batches can be joined."""
        counted = batch["labels"] != IGNORED
        return outputs.logits.argmax(-1)[counted], batch["labels"][counted]

    def score(self, predictions: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
        """The evaluation's figures, from all of its predictions."""
        return {"accuracy": int((predictions == labels).sum()) / len(labels)}

    def random_samples(self, count: int, generator: np.random.Generator) -> Columns:
        """Samples of full length that hold no special token, but end as the model expects."""
        config = self.config().get_text_config()
        pad, start, end = (_token(config, name) for name in ("pad", "bos", "eos"))
        ordinary = np.setdiff1d(np.arange(config.vocab_size), [pad or 0, start or 0, end or 0])

        def draw(length: int) -> list[Array]:
            rows = generator.choice(ordinary, (count, length))
            if end is not None and length > 1:
                rows[:, -1] = end  # BART classifies by it
            return list(rows)

        return self.synthetic(draw)

    def pad(self, rows: Sequence[Any], fill: int, length: int | None = None) -> torch.Tensor:
        """Rows filled on the right to `length` or `seq_len`; in a dynamic layout, the longest."""
        import torch

        width = max(map(len, rows)) if self.layout == "dynamic" else length or self.workload.seq_len
        padded = np.full((len(rows), width), fill, np.int64)
        for into, row in zip(padded, rows, strict=True):
            into[: len(row)] = row
        return torch.from_numpy(padded)

    def inputs(self, rows: Sequence[Any]) -> Tensors:
        """Rows of tokens, padded, with the mask that marks the padding."""
        mask = self.pad([np.ones(len(row)) for row in rows], 0)
        return {"input_ids": self.pad(rows, self.info.pad_id), "attention_mask": mask}

    @cached_property
    def info(self) -> DataInfo:
        return DataInfo.load(str(self.prepared.data))

    @cached_property
    def _saved_config(self) -> Any:
        return _transformers("AutoConfig").from_pretrained(str(self.prepared.model))

    @cached_property
    def _tokenizer(self) -> Any:
        # Its own thread pool would give a worker every core of the rank, and falsify the CPU axis.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        return _transformers("AutoTokenizer").from_pretrained(f"{self.prepared.data}/tokenizer")

    def _samples(self, split: str) -> Samples:
        if self.workload.data.tokenize == "loader":
            _ = self._tokenizer  # loaded once, before the workers are forked
        return Samples(Path(str(self.prepared.data), split), self.info.fields)


def _transformers(name: str) -> Any:
    import transformers

    return getattr(transformers, name)


def _token(config: Any, name: str) -> int | None:
    token = getattr(config, f"{name}_token_id", None)
    return token if isinstance(token, int) and 0 <= token < config.vocab_size else None
