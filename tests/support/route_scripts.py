"""One T5 training, for `driver.py`. An attempt's folder is named after the route to measure by."""

import os

import torch
import transformers

from hpcbench.probe.attach import session

ROWS, SOURCE, PADDING, TARGET = 2, 8, 2, 4


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def samples(count):
    mask = torch.tensor([1] * (SOURCE - PADDING) + [0] * PADDING)
    ids = torch.randint(1, 32, (count, SOURCE), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "attention_mask": mask, "labels": row[:TARGET]} for row in ids]


def attempt(folder):
    probe = session.start()
    torch.distributed.init_process_group("gloo")
    arguments = transformers.TrainingArguments(
        os.environ["HPCBENCH_ATTEMPT"] + "/out",
        per_device_train_batch_size=ROWS,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(t5(), arguments, train_dataset=samples(400))
    if folder.name == "callback":
        from hpcbench.callback import BenchmarkCallback

        trainer.add_callback(BenchmarkCallback())
    if folder.name == "recorder":
        train_with_recorder(trainer)
    else:
        trainer.train()
    probe.program_ended(None)


def train_with_recorder(trainer):
    from hpcbench import Recorder

    model = torch.nn.parallel.DistributedDataParallel(trainer.model)
    optimizer = torch.optim.AdamW(model.parameters())
    with Recorder(model) as recorder:
        for batch in recorder.timed(trainer.get_train_dataloader()):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step()
