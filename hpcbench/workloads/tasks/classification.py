"""Giving a label to a text or a pair of texts, as BERT does on GLUE."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcbench.workloads.data.columns import find_column, find_pair
from hpcbench.workloads.data.samples import Columns
from hpcbench.workloads.tasks.base import Draw, Task, Tensors


class Classification(Task):
    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"
    own_keys = ("data.pair_column", "data.label_column", "data.labels")
    takes_pairs = has_new_head = True

    def columns(self, names: Sequence[str]) -> dict[str, str]:
        data = self.workload.data
        label = find_column("label", data.label_column, names)
        others = [name for name in names if name != label]
        if not (data.text_column or data.pair_column) and (pair := find_pair(others)):
            return {"text": pair[0], "pair": pair[1], "label": label}
        found = {"text": find_column("text", data.text_column, others), "label": label}
        if data.pair_column:
            found["pair"] = find_column("pair", data.pair_column, others)
        return found

    def encode(self, tokenizer: Any, documents: Columns) -> Columns:
        texts = [list(documents[role]) for role in ("text", "pair") if role in documents]
        encoded = tokenizer(
            *texts, truncation=True, max_length=self.workload.seq_len, return_attention_mask=False
        )
        return {**encoded, "label": documents["label"]}

    def synthetic(self, draw: Draw) -> Columns:
        rows = draw(self.workload.seq_len)
        return {"input_ids": rows, "label": [row[0] % len(self.info.labels) for row in rows]}

    def batch(self, samples: Columns) -> Tensors:
        batch = self.inputs(samples["input_ids"])
        if "token_type_ids" in samples:
            batch["token_type_ids"] = self.pad(samples["token_type_ids"], 0)
        return batch | {"labels": batch["input_ids"].new_tensor(np.ravel(samples["label"]))}

    def config(self) -> Any:
        config = super().config()
        config.num_labels = len(self.info.labels)
        config.problem_type = "single_label_classification"
        if getattr(config.get_text_config(), "pad_token_id", None) is None:
            config.get_text_config().pad_token_id = self.info.pad_id  # decoders pool up to it
        return config

    def score(self, predictions: Any, labels: Any) -> dict[str, float]:
        """Accuracy and F1: of the second label if there are two, else the mean over labels."""
        count = len(self.info.labels)
        hits = labels[predictions == labels].bincount(minlength=count)
        seen = labels.bincount(minlength=count) + predictions.bincount(minlength=count)
        f1 = 2 * hits / seen.clamp(min=1)
        mean = f1[1] if count == 2 else f1[seen > 0].mean()
        return super().score(predictions, labels) | {"f1": float(mean)}


TASK = Classification
