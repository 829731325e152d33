"""Producing one text from another, as T5 and BART do."""

from collections.abc import Mapping, Sequence
from typing import Any

from hpcbench.workloads.data.columns import find_column
from hpcbench.workloads.data.samples import Columns
from hpcbench.workloads.tasks.base import IGNORED, Draw, Task, Tensors


class Seq2Seq(Task):
    auto_class = "AutoModelForSeq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"
    own_keys = ("data.target_column", "target_len")
    has_decoder = True

    @property
    def target_len(self) -> int:
        return self.workload.target_len or self.workload.seq_len

    def columns(self, names: Sequence[str]) -> dict[str, str]:
        data = self.workload.data
        text = find_column("text", data.text_column, names)
        others = [name for name in names if name != text]
        if not others and not data.target_column:
            return {"text": text}
        return {"text": text, "target": find_column("target", data.target_column, others)}

    def encode(self, tokenizer: Any, documents: Columns) -> Columns:
        texts, targets = documents["text"], documents.get("target")
        if targets is None:  # plain text: learn each document's second half from its first
            texts, targets = zip(*map(_halves, texts), strict=True)
        inputs = tokenizer(list(texts), truncation=True, max_length=self.workload.seq_len)
        labels = tokenizer(text_target=list(targets), truncation=True, max_length=self.target_len)
        return {"input_ids": inputs["input_ids"], "labels": labels["input_ids"]}

    def synthetic(self, draw: Draw) -> Columns:
        return {"input_ids": draw(self.workload.seq_len), "labels": draw(self.target_len)}

    def batch(self, samples: Columns) -> Tensors:
        labels = self.pad(samples["labels"], IGNORED, self.target_len)
        return self.inputs(samples["input_ids"]) | {"labels": labels}

    def inference_inputs(self, batch: Mapping[str, Any]) -> Tensors:
        """With the labels, from which the model makes its decoder's input."""
        return dict(batch)


def _halves(text: str) -> tuple[str, str]:
    """Cut at a space where there is one. A single letter has to serve as both halves."""
    middle = max(text.rfind(" ", 1, len(text) // 2 + 1), 0) or len(text) // 2
    return text[:middle] or text, text[middle:]


TASK = Seq2Seq
