"""Both engines on two real ranks, with tiny models."""

import gzip
import json

import pytest

from support import models
from support.ranks import (
    checks,
    result_in,
    run_attempts,
    write_job,
)

pytestmark = pytest.mark.slow

NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
FROM_THE_START = {"warmup_steps": 0, "steps": 6}
EVERYTHING = {"warmup_steps": 2, "steps": 4, "peak_tflops": 0.1, "profile": {"ranks": [1, 7]}}

WORKLOADS = {
    "plain": {},
    "sgd": {"optimizer": "sgd", "learning_rate": 0.3},
    "fsdp": {"parallel": "fsdp", "evaluate": True},
    "checkpointing": {"activation_checkpointing": True},
    "lora": {"lora": {"r": 2}},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "inference": {"mode": "inference"},
}
ONLY_LOOP = {
    "fsdp-fp16": {"parallel": "fsdp", "precision": "fp16"},
    "fsdp-inference": {"parallel": "fsdp", "mode": "inference"},
    "lora-checkpointing": {"lora": {"r": 2}, "activation_checkpointing": True},
    "evaluated": {"evaluate": True},
    "diverging": {"optimizer": "sgd", "learning_rate": 1e30},
    "overflowing": {"precision": "fp16", "config": {"initializer_range": 3.0}},
}


@pytest.fixture(scope="module")
def attempts(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("engines")
    base = {
        "model": str(models.tiny_gpt2(root)),
        "config": NO_DROPOUT,
        "seq_len": 16,
        "learning_rate": 0.01,
        "data": {"source": str(models.text_file(root, lines=100))},
    }
    jobs = {f"loop-{name}": (changes, FROM_THE_START) for name, changes in ONLY_LOOP.items()}
    for engine in ("loop", "trainer"):
        for name, changes in WORKLOADS.items():
            jobs[f"{engine}-{name}"] = changes | {"engine": engine}, FROM_THE_START
        jobs[f"{engine}-epochs"] = {"engine": engine}, {"epochs": 2}
        dropout = {"engine": engine, "config": {"resid_pdrop": 0.1}, "evaluate": True}
        jobs[f"{engine}-everything"] = dropout, EVERYTHING
    del jobs["trainer-fsdp"]  # Accelerate shards only on GPUs.
    for name, (changes, measure) in jobs.items():
        write_job(
            root / name,
            ranks=2,
            workers=int(name.endswith("everything")),
            cache=cache,
            workload=base | changes,
            batch={"per_device": 2, "grad_accum": 2},
            measure=measure,
        )
    run_attempts(2, "engine_attempts", [root / name for name in jobs])
    return root


@pytest.fixture
def result(attempts):
    def read(name, invalid=()):
        for error in (attempts / name).glob("error-*"):
            pytest.fail(error.read_text())
        found = result_in(attempts / name)
        assert checks(found.invalid) == set(invalid)
        return found

    return read


both_engines = pytest.mark.parametrize("engine", ["loop", "trainer"])


@both_engines
def test_ranks_end_with_equal_weights_from_different_data(result, engine):
    observed = result(f"{engine}-everything").observed
    one, other = observed.ranks
    assert (observed.world_size, observed.nodes) == (2, 1)
    assert (observed.device, observed.dtype) == ("cpu", "fp32")
    assert one.weights_checksum and one.weights_checksum == other.weights_checksum
    assert one.data_checksum and one.data_checksum != other.data_checksum
    assert (one.threads, one.loader_workers) == (1, 1)


@both_engines
def test_the_figures_follow_from_the_steps(result, engine):
    found = result(f"{engine}-everything")
    steps, metrics = found.steps, found.metrics
    assert (len(steps.warmup_time_s), len(steps.time_s), steps.stopped_by) == (2, 4, "steps")
    assert (metrics.samples, metrics.tokens) == (4 * 8, 4 * 8 * 16)
    assert metrics.samples_per_s == pytest.approx(32 / sum(steps.time_s))
    parts = metrics.data_wait_s, metrics.forward_s, metrics.backward_s, metrics.optimizer_s
    assert min(parts) > 0 and sum(parts) <= metrics.step_time_s
    assert 0 <= metrics.comm_share < 1
    assert metrics.loader_startup_s > 0 and metrics.loader_batch_s > 0
    assert metrics.allreduce_bytes_per_s > 0
    # Two layers of width 32 on 16 tokens, and 64 words; backward takes twice the forward pass.
    per_token = 2 * (2 * 12 * 32**2 + 4 * 16 * 32) + 2 * 32 * 64
    assert metrics.flops_per_sample == 3 * 16 * per_token
    assert metrics.mfu == pytest.approx(metrics.samples_per_s * 48 * per_token / (2 * 0.1e12))
    assert (metrics.energy_j, metrics.gpu_utilization, metrics.compile_s) == (None, None, None)
    assert set(found.memory) == {"init", "train", "eval"}


@pytest.mark.parametrize("name", ["plain", "sgd", "checkpointing", "lora"])
def test_the_engines_have_the_same_losses(result, name):
    loop, trainer = result(f"loop-{name}"), result(f"trainer-{name}")
    assert loop.steps.loss == pytest.approx(trainer.steps.loss, rel=1e-5)
    assert loop.optimizations and not trainer.optimizations


@pytest.mark.parametrize(("name", "without"), [("fsdp", "evaluated"), ("checkpointing", "plain")])
def test_saving_memory_changes_no_loss(result, name, without):
    found, plain = result(f"loop-{name}"), result(f"loop-{without}")
    assert found.steps.loss == pytest.approx(plain.steps.loss, rel=1e-5)
    assert found.parameters == plain.parameters
    assert found.metrics.flops_per_sample == plain.metrics.flops_per_sample


def test_the_optimizer_is_the_one_asked_for(result):
    adamw, sgd = result("loop-plain").steps.loss, result("loop-sgd").steps.loss
    assert adamw[0] == sgd[0] and adamw[1:] != pytest.approx(sgd[1:], rel=1e-4)


@pytest.mark.parametrize("name", ["loop-bf16", "loop-fp16", "loop-fsdp-fp16", "trainer-bf16"])
def test_half_precision_really_runs(result, name):
    found, plain = result(name), result("loop-plain")
    assert found.observed.dtype == name[-4:]
    assert found.steps.loss != plain.steps.loss
    assert found.steps.loss == pytest.approx(plain.steps.loss, rel=0.01)


def test_trainer_ignoring_fp16_on_a_cpu_is_caught(result):
    assert result("trainer-fp16", invalid={"dtype"}).observed.dtype == "fp32"


def test_updates_that_fp16_overflow_skipped_get_a_warning(result):
    assert checks(result("loop-overflowing").warnings) == {"skipped-steps"}
    assert checks(result("loop-fp16").warnings) == set()


def test_a_diverging_run_is_invalid_and_ends_early(result):
    assert result("loop-diverging", invalid={"loss"}).steps.stopped_by == "invalid"


def test_trainers_own_figures_stand_beside_ours(result):
    found = result("trainer-everything")
    assert found.trainer["train_runtime"] > found.metrics.window_s
    assert found.trainer["train_samples_per_second"] > 0


def test_lora_trains_few_parameters(result):
    found = result("loop-lora-checkpointing")
    assert found.trainable_parameters == 2 * 2 * (32 + 96) < found.parameters
    assert found.steps.loss == pytest.approx(result("loop-lora").steps.loss, rel=1e-5)


@pytest.mark.parametrize("name", ["loop-inference", "trainer-inference", "loop-fsdp-inference"])
def test_inference_gives_latencies_and_no_backward_pass(result, name):
    metrics = result(name).metrics
    assert 0 < metrics.latency_s["p50"] <= metrics.latency_s["p90"] <= metrics.latency_s["p99"]
    assert (metrics.samples, metrics.backward_s) == (6 * 8, None)
    assert (metrics.comm_share is None) == ("fsdp" not in name)  # which gathers its weights
    assert 3 * metrics.flops_per_sample == result("loop-plain").metrics.flops_per_sample


@both_engines
def test_epochs_give_the_time_to_solution(result, engine):
    found = result(f"{engine}-epochs")
    times = found.steps.warmup_time_s + found.steps.time_s
    assert (found.steps.stopped_by, len(times)) == ("epochs", 2 * found.samples_per_epoch // 8)

    assert found.metrics.time_to_solution_s >= sum(times) * (1 - 1e-9)


def test_evaluation_sees_each_sample_once(result, attempts):
    from hpcbench.store.job import Job
    from hpcbench.workloads.tasks import load_task

    job = Job.load(attempts / "loop-fsdp")
    held_out = load_task(job.workload, job.prepared).eval_dataset()
    for name in ("loop-fsdp", "loop-evaluated", "trainer-everything"):
        figures = result(name).evaluation
        assert figures["samples"] == len(held_out)
        assert figures["tokens_per_s"] == pytest.approx(16 * len(held_out) / figures["time_s"])
        assert 0 <= figures["accuracy"] <= 1 and 3 < figures["loss"] < 6


@both_engines
def test_traces_are_written_for_the_chosen_ranks(result, attempts, engine):
    found = result(f"{engine}-everything")
    assert found.traces == [f"traces/rank1.{cycle}.pt.trace.json.gz" for cycle in (1, 2)]
    packed = (attempts / f"{engine}-everything" / found.traces[0]).read_bytes()
    events = json.loads(gzip.decompress(packed))["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep") for event in events) == 2
    assert any("Input Dims" in event.get("args", {}) for event in events)
    times = [operator.self_time_s for operator in found.operators]
    assert times == sorted(times, reverse=True) and len(times) == 15
    assert 0 < sum(operator.share for operator in found.operators) <= 1
