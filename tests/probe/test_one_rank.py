"""The engines on one rank: against a plain loop, and without the GPU that the job asks for."""

import itertools
import sys

import pytest
import torch
import transformers

from hpcbench import HpcbenchError, Recorder
from hpcbench.store.job import Job
from hpcbench.workloads.engines import dataloader, engine
from hpcbench.workloads.tasks import load_task
from support.ranks import (
    enter_job,
    result_in,
    torchrun,
    write_job,
)

pytestmark = pytest.mark.slow

TEXT = """The ferry left at six, and the harbour lights went out one by one behind it.
Nobody on the upper deck spoke until the island was a low grey line.
By noon the wind had turned, and the cook brought up bread, cheese and a pot of tea.
"""


@pytest.mark.hub
def test_pretrained_gpt2_has_the_loss_of_a_plain_transformers_loop(tmp_path, cache):
    from huggingface_hub import snapshot_download

    # The real weights and tokenizer. Dropout is off, since two loops cannot share its masks.
    files = ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "config.json"]
    source = snapshot_download("openai-community/gpt2", allow_patterns=files)
    folder = tmp_path / "gpt2"
    still = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    transformers.AutoConfig.from_pretrained(source, **still).save_pretrained(folder)
    for name in files[:3]:
        (folder / name).symlink_to(f"{source}/{name}")
    (tmp_path / "text.txt").write_text(TEXT * 3)
    attempt = write_job(
        tmp_path / "attempt",
        cache=cache,
        workload={"model": str(folder), "seq_len": 16, "data": str(tmp_path / "text.txt")},
        batch={"per_device": 2},
        measure={"warmup_steps": 0, "steps": 3},
    )
    torchrun(1, "-m", "hpcbench.workloads", attempt=attempt)
    result, job = result_in(attempt), Job.load(attempt)

    task = load_task(job.workload, job.prepared)
    samples, losses = task.dataset(), []
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True)
    for indices in itertools.islice(dataloader.Shuffled(result.samples_per_epoch, 2, 0, 1, 42), 3):
        loss = model(**task.collate([samples[index] for index in indices])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert (result.invalid, result.parameters) == ([], 124_439_808)
    assert result.steps.loss == pytest.approx(losses, rel=1e-4)
    assert max(losses) < 7  # random weights give 11


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform == "darwin", reason="has a GPU")
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_job_that_finds_no_gpu_fails(tmp_path, monkeypatch, device):
    job = Job.load(
        write_job(tmp_path, threads=torch.get_num_threads(), workload={"device": device})
    )
    enter_job(monkeypatch, tmp_path)
    with pytest.raises(HpcbenchError, match="no GPUs found"), Recorder() as recorder:
        engine.run(job, recorder)


def test_ranks_share_out_each_epoch_and_a_tiny_data_set_fills_a_step():
    ranks = [list(itertools.islice(dataloader.Shuffled(12, 2, rank, 3, 0), 4)) for rank in range(3)]
    first, second = (
        [n for rank in ranks for batch in rank[at : at + 2] for n in batch] for at in (0, 2)
    )
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    assert list(dataloader.whole_steps(range(7), 3)) == [0, 1, 2, 3, 4, 5]
    assert list(dataloader.whole_steps(range(2), 5)) == [0, 1, 0, 1, 0]
