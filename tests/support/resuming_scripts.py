"""Scripts that resume from `out/` and save there: `resuming_scripts.py NAME LAST_STEP`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

IDS = torch.randint(32, (400, 8), generator=torch.Generator().manual_seed(0))


def trainer(last_step):
    from tokenizers import Tokenizer, models
    from transformers import (
        GPT2Config,
        GPT2LMHeadModel,
        PreTrainedTokenizerFast,
        Trainer,
        TrainingArguments,
        default_data_collator,
    )
    from transformers.trainer_utils import get_last_checkpoint

    latest = get_last_checkpoint("out") if Path("out").exists() else None
    print("resumed at", latest and latest.rpartition("-")[2])
    Trainer(
        GPT2LMHeadModel(GPT2Config(vocab_size=32, n_layer=1, n_embd=8, n_head=2, n_positions=8)),
        TrainingArguments(
            "out",
            max_steps=last_step,
            per_device_train_batch_size=4,
            save_steps=4,
            save_total_limit=2,
            use_cpu=True,
            push_to_hub=last_step > 100,
            hub_model_id="me/model",
        ),
        data_collator=default_data_collator,
        train_dataset=[{"input_ids": row, "labels": row} for row in IDS],
        processing_class=PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())),
    ).train(resume_from_checkpoint=latest)


def lightning(last_step):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(32, 8)

        def on_train_start(self):
            print("resumed at", self.global_step)

        def training_step(self, ids):
            loss = self.table(ids).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.Trainer(
        accelerator="cpu",
        max_steps=last_step,
        log_every_n_steps=1,
        logger=CSVLogger("out", flush_logs_every_n_steps=2),
        callbacks=[ModelCheckpoint("out/models", every_n_train_steps=4, save_last=True)],
    ).fit(Model(), torch.utils.data.DataLoader(IDS, 4), ckpt_path="last")


def loop(last_step):
    """It saves through a temporary name, keeps the one before, and has every rank read it back."""
    net, step, rank = torch.nn.Embedding(32, 8), 0, int(os.environ.get("RANK", 0))
    if Path("out/last.pt").exists():
        state = torch.load("out/last.pt")
        net.load_state_dict(state["net"])
        step = state["step"]
    print("resumed at", step)
    model = net
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())
    Path("out").mkdir(exist_ok=True)
    Path("out/log.txt").write_text("started\n")
    while step < last_step:
        step += 1
        model(IDS[step % 90 + rank :][:4]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 4:
            continue
        if rank == 0:
            torch.save({"net": net.state_dict(), "step": step}, "out/unfinished")
            if Path("out/last.pt").exists():
                Path("out/last.pt").replace("out/previous.pt")
            Path("out/unfinished").replace("out/last.pt")
        if dist.is_initialized():
            dist.barrier()
        assert torch.load("out/last.pt", mmap=True)["step"] == step
        if dist.is_initialized():
            dist.barrier()


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
