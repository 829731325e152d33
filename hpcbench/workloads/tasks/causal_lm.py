"""Predicting the next token: GPT-2, Llama, and any causal model that transformers knows."""

from collections.abc import Sequence
from typing import Any

from hpcbench.workloads.data.columns import find_column
from hpcbench.workloads.data.samples import Columns
from hpcbench.workloads.tasks.base import IGNORED, Draw, Task, Tensors


class CausalLm(Task):
    auto_class = "AutoModelForCausalLM"
    peft_task = "CAUSAL_LM"
    predicts_next_token = True

    @classmethod
    def supports(cls, config: Any) -> bool:
        from transformers import MODEL_FOR_MASKED_LM_MAPPING

        # transformers also offers BERT, which would see the token it predicts, and half a BART.
        masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING
        encoder = masked and not getattr(config, "is_decoder", True)
        return super().supports(config) and not (encoder or config.is_encoder_decoder)

    def adapted(self, model: Any) -> Any:
        # GPT-2 does not name its loss, so Trainer would count one label too many in each sample.
        if vars(model).get("loss_type", "") is None:
            model.loss_type = "ForCausalLM"
        return super().adapted(model)

    def columns(self, names: Sequence[str]) -> dict[str, str]:
        return {"text": find_column("text", self.workload.data.text_column, names)}

    def encode(self, tokenizer: Any, documents: Columns) -> Columns:
        rows = tokenizer(list(documents["text"]), return_attention_mask=False, verbose=False)
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        ended = [row if row[-1:] == end else row + end for row in rows["input_ids"]]
        longest = None if self.layout == "packed" else self.workload.seq_len
        return {"input_ids": [row[:longest] for row in ended]}

    def synthetic(self, draw: Draw) -> Columns:
        return {"input_ids": draw(self.workload.seq_len)}

    def batch(self, samples: Columns) -> Tensors:
        if self.layout == "packed":
            # Without a mask, SDPA can use its causal kernel.
            input_ids = self.pad(samples["input_ids"], self.info.pad_id)
            return {"input_ids": input_ids, "labels": input_ids.clone()}
        batch = self.inputs(samples["input_ids"])
        return batch | {"labels": self.pad(samples["input_ids"], IGNORED)}

    def predict(self, outputs: Any, batch: Tensors) -> tuple[Any, Any]:
        following = batch["labels"][:, 1:]
        counted = following != IGNORED
        return outputs.logits.argmax(-1)[:, :-1][counted], following[counted]


TASK = CausalLm
