import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from hpcbench.spec.loading import load_spec
from hpcbench.workloads.data import cache as caching
from hpcbench.workloads.preparation import sample_count
from hpcbench.workloads.prepare import prepare
from support.commands import hpcbench, write_spec
from support.models import sentences, text_file, tiny_bart, tiny_bert, tiny_gpt2, tiny_t5
from support.workloads import batch_of, refusal, task_of

pytestmark = pytest.mark.slow


@pytest.fixture
def gpt2(tmp_path):
    return tiny_gpt2(tmp_path)


def test_the_key_follows_the_content_and_not_the_place(gpt2, tmp_path):
    text = text_file(tmp_path)
    first = task_of(gpt2, text).prepared
    (tmp_path / "elsewhere").mkdir()
    assert (
        task_of(tiny_gpt2(tmp_path / "elsewhere"), text_file(tmp_path / "elsewhere")).prepared
        == first
    )
    text.write_text(text.read_text().replace("ba", "be"))
    edited = task_of(gpt2, text).prepared
    assert (edited.model, edited.data != first.data) == (first.model, True)


def test_models_with_one_tokenizer_share_their_data(gpt2, tmp_path):
    text = text_file(tmp_path)
    deep, shallow = (task_of(gpt2, text, config={"n_layer": n}).prepared for n in (3, 1))
    assert (deep.data, deep.model != shallow.model) == (shallow.data, True)


def test_a_large_file_is_known_by_its_size_and_time(tmp_path):
    path = tmp_path / "model.safetensors"
    with path.open("wb") as stream:
        stream.truncate(2**40)
    before = caching.fingerprint([path])
    os.utime(path, (0, 0))
    assert caching.fingerprint([path]) != before


def test_prepared_weights_outlive_their_source(gpt2):
    original = task_of(gpt2).model()
    original.save_pretrained(gpt2)
    task = task_of(gpt2, weights="pretrained", seed=1)
    (gpt2 / "model.safetensors").write_bytes(b"overwritten")
    assert torch.equal(task.model().lm_head.weight, original.lm_head.weight)
    assert "weights are damaged" in refusal(gpt2, weights="pretrained")


def test_what_is_prepared_is_found_without_the_libraries(gpt2, tmp_path):
    workload = {"model": gpt2, "weights": "random", "seq_len": 16, "data": text_file(tmp_path)}
    spec = write_spec(tmp_path, workload=workload, grid={"vary": {"workload.seq_len": [16, 32]}})
    counts = [sample_count(prepared) for prepared in prepare(spec)]
    tokens = sum(len(line.split()) + 1 for line in sentences(400))
    assert counts == [tokens // 16, tokens // 32]
    done = hpcbench("prepare", spec, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert f"Prepared {counts[1]} samples from 400 documents." in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "datasets", "huggingface_hub"}


def test_a_refusal_names_the_file_and_line(tmp_path):
    spec = tmp_path / "bench.yaml"
    spec.write_text("workload:\n  data: synthetic\n  model: ./nowhere\n")
    assert f"{spec}:3: workload.model:" in hpcbench("prepare", spec, status=2).stderr
    assert prepare(load_spec(spec, ["workload.command=true"])) == []


def test_a_purged_folder_is_made_again(gpt2):
    task = task_of(gpt2, seed=7)
    before = batch_of(task, 2)
    Path(task.prepared.data, "train", "input_ids.values").unlink()
    assert torch.equal(batch_of(task_of(gpt2, seed=7), 2)["input_ids"], before["input_ids"])


def test_two_builders_at_once_leave_one_whole_folder(tmp_path):
    both_building = threading.Barrier(2)

    def build(draft):
        (draft / "file").write_text("content")
        both_building.wait(60)

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: caching.ensure(tmp_path / "key", build), range(2)))
    assert [path.name for path in tmp_path.iterdir()] == ["key"]
    assert caching.is_whole(tmp_path / "key")


def test_a_killed_or_failed_builder_leaves_nothing_that_counts(tmp_path):
    folder = tmp_path / caching.content_key()
    script = (
        "import os, sys, pathlib; from hpcbench.workloads.data.cache import ensure\n"
        "ensure(pathlib.Path(sys.argv[1]), lambda draft: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == -9
    [abandoned] = tmp_path.iterdir()
    assert abandoned != folder

    def fill_the_disk(draft):
        raise OSError(errno.ENOSPC, "No space left on device")

    os.utime(abandoned, (0, 0))
    with pytest.raises(OSError, match="No space"):
        caching.ensure(folder, fill_the_disk)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (tiny_gpt2, {"seq_len": 129}, "seq_len: 129 tokens are more than the model's 128"),
        (tiny_bart, {"task": "seq2seq", "target_len": 200}, "target_len: 200 tokens are more"),
        (tiny_gpt2, {"config": {"n_layers": 1}}, "n_layers: gpt2 has no such setting; did you"),
        (tiny_gpt2, {"config": {"n_head": 5}}, "config: transformers cannot build this model"),
        (tiny_gpt2, {"config": {"n_layer": "two"}}, "config: transformers cannot build"),
        (tiny_gpt2, {"config": {"n_layer": 10**6}}, "limit of 1,000 layers"),
        (tiny_gpt2, {"config": {"model_type": "llama"}}, "is a gpt2; remove workload.model"),
        (tiny_gpt2, {"task": "seq2seq"}, "task: gpt2 is no seq2seq model"),
        (tiny_bert, {}, "task: bert is no causal-lm model; try classification"),
        (tiny_bart, {}, "task: bart is no causal-lm model; try seq2seq"),
        (tiny_t5, {}, "task: t5 is no causal-lm model; try seq2seq"),
        (tiny_gpt2, {"lora": {"target_modules": ["c_fc", "c_atn"]}}, "did you mean c_attn?"),
        (tiny_gpt2, {"lora": {"target_modules": "ln_1"}}, "choose from c_attn, c_fc, c_proj"),
        (tiny_gpt2, {"weights": "pretrained"}, "holds no model.safetensors"),
        (tiny_gpt2, {"data": {"documents": 10**9}}, "documents: would make over"),
    ],
)
def test_a_model_that_cannot_do_it_is_refused(tmp_path, make, settings, message):
    assert message in refusal(make(tmp_path), **settings)


def test_sizes_that_only_clash_in_a_forward_pass_are_refused():
    config = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 3}
    assert "sizes do not fit together" in refusal("llama", config=config)


def test_roberta_has_two_positions_less_than_its_config_says():
    config = {"model_type": "roberta", "num_hidden_layers": 1, "max_position_embeddings": 514}
    assert "512 positions" in refusal("roberta", task="classification", config=config, seq_len=513)


def test_a_tokenizer_must_exist_and_fit(gpt2, tmp_path):
    text = text_file(tmp_path)
    assert "64 tokens and the model only 50" in refusal(gpt2, text, config={"vocab_size": 50})
    for path in gpt2.glob("tokenizer*"):
        path.unlink()
    assert "has no tokenizer" in refusal(gpt2, text)
    assert task_of(gpt2, text, tokenizer=str(tiny_t5(tmp_path))).info.samples > 0
