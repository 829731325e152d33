"""Each example runs for real, on a tiny model and local data."""

import json
import math
import sys
from pathlib import Path

import pytest

from hpcbench.spec.grid import expand
from hpcbench.spec.loading import load_spec
from hpcbench.store.result import read_result
from hpcbench.workloads.data.local_files import data_files
from hpcbench.workloads.prepare import prepare
from support.commands import hpcbench
from support.models import sentences, table_file, tiny_bart, tiny_bert, tiny_gpt2, tiny_t5

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_POINT = {
    "grid": {"gpus": 2, "cpus_per_gpu": 1},
    "workload.device": "cpu",
    "measure.epochs": None,
    "measure.warmup_steps": 1,
    "measure.steps": 3,
}
TEXTS, OTHERS = sentences(80), sentences(80, seed=1)


@pytest.fixture
def run(tmp_path):
    def run_example(name, model=None, data=None, cwd=tmp_path, **changes):
        settings = dict(ONE_POINT)
        if model:
            settings |= {"workload.model": str(model(tmp_path)), "workload.weights": "random"}
            settings |= {"workload.seq_len": 32, "workload.precision": "fp32"}
            settings |= {"batch.per_device": 4, "workload.data.documents": 80}
        if data:
            settings["workload.data.source"] = str(table_file(tmp_path / "data.csv", **data))
        settings |= {key.replace("__", "."): value for key, value in changes.items()}
        flags = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
        spec, out = EXAMPLES / f"{name}.yaml", tmp_path / "campaign"
        prepare(load_spec(spec, flags))  # here, where torch is loaded already
        hpcbench("submit", spec, "--local", "--out", out, *(f"--set={f}" for f in flags), cwd=cwd)
        [result] = map(read_result, out.glob("runs/*/*/result.json"))
        assert not result.invalid
        if result.timing == "recorder":
            assert result.observed.world_size == result.asked.run.gpus
            assert result.metrics.samples_per_s > 0
        return result

    return run_example


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_example_is_a_valid_grid_and_is_listed(path):
    assert expand(load_spec(path))
    assert f"[{path.name}]" in (EXAMPLES.parent / "docs" / "workloads.md").read_text()


def test_the_demo_reads_the_manual():
    source = Path(load_spec(EXAMPLES / "demo.yaml").workload.data.source)
    assert {path.suffix for path in data_files(source)} == {".md"}


def test_gpt2_openwebtext(run):
    changes = {"measure__steps": None, "measure__epochs": 2, "workload__precision": "fp16"}
    result = run("gpt2-openwebtext", tiny_gpt2, {"text": TEXTS}, **changes)
    assert (result.observed.dtype, result.samples_per_epoch) == ("fp16", 80)
    assert len(result.steps.warmup_time_s + result.steps.time_s) == 2 * 80 / (4 * 2 * 2)
    assert result.metrics.tokens < 21 * result.metrics.samples  # the longest text, unpadded


def test_bert_yelp(run):
    data = {"label": [0, 1, 2, 3, 4] * 16, "text": TEXTS}
    result = run("bert-yelp", tiny_bert, data, workload__data__sample=48)
    assert result.samples_per_epoch == 48
    assert result.trainer["train_samples_per_second"] > 0


def test_bert_mrpc(run):
    data = {"sentence1": TEXTS, "sentence2": OTHERS, "label": [0, 1] * 40, "idx": range(80)}
    result = run("bert-mrpc", tiny_bert, data, workload__data__subset=None)
    assert result.evaluation["samples"] == 8
    assert {"accuracy", "f1", "samples_per_s"} <= set(result.evaluation)
    assert "eval" in result.memory


def test_t5_xsum(run):
    data = {"document": TEXTS, "summary": OTHERS, "id": range(80)}
    result = run("t5-xsum", tiny_t5, data, workload__precision="bf16")
    assert result.observed.dtype == "bf16"
    assert all(map(math.isfinite, result.steps.loss))


def test_bart_loader(run):
    data = {"document": TEXTS, "summary": OTHERS, "id": range(80)}
    result = run("bart-loader", tiny_bart, data, grid__gpus=1, workload__loader_workers=1)
    assert result.observed.ranks[0].loader_workers == 1
    assert result.metrics.loader_batch_s > 0


def test_llama_7b_fsdp(run):
    config = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    result = run("llama-7b-fsdp", lambda _: "llama", workload__config=config)
    layer = 4 * 32 * 32 + 3 * 32 * 64 + 2 * 32
    assert result.parameters == 2 * layer + 2 * 64 * 32 + 32


def test_gpt2_lora(run):
    result = run("gpt2-lora", tiny_gpt2, {"text": TEXTS})
    assert result.trainable_parameters == 2 * 8 * (32 + 96) < result.parameters


def test_gpt2_inference(run):
    def one_layer(folder):
        return tiny_gpt2(folder, n_layer=1)

    metrics = run("gpt2-inference", one_layer, grid__gpus=1, workload__compile=True).metrics
    assert 0 < metrics.latency_s["p50"] <= metrics.latency_s["p90"] <= metrics.latency_s["p99"]
    assert metrics.compile_s > metrics.step_time_s


def test_gpt2_traces(run, tmp_path):
    assert run("gpt2-traces", tiny_gpt2).operators
    assert len(list(tmp_path.rglob("*.pt.trace.json*"))) == 2 * 2


def test_gpt2_mps_on_a_cpu(run):
    assert "fused-sgd" in run("gpt2-mps", tiny_gpt2, grid__gpus=1).optimizations


def test_own_loop(run):
    assert run("own-loop").metrics.samples == 3 * 2 * 64


def test_own_trainer(run):
    assert run("own-trainer", batch__per_device=2).metrics.tokens == 3 * 2 * (2 * 2) * 64


def test_unchanged_wall(run):
    result = run("unchanged-wall", batch={"per_device": 100})
    assert (result.timing, result.metrics.program_time_s > 0) == ("wall", True)


def test_unchanged_output(run, tmp_path):
    command = [sys.executable, "unchanged.py", "{global_batch}"]
    result = run("unchanged-output", cwd=EXAMPLES, grid__gpus=1, workload__command=command)
    logs = "".join(path.read_text() for path in tmp_path.rglob("*.log"))
    assert f"took {result.metrics.program_time_s:.3f} s" in logs
