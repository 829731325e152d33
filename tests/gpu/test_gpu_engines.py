"""The engines on a real GPU, with tiny models. Nothing here needs the hub or a login node."""

import pytest

from support import models
from support.ranks import checks, result_in, run_attempts, write_job

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.slow]

STEPS = {"warmup_steps": 3, "steps": 8}
BERT = {"task": "classification", "model": models.tiny_bert}
T5 = {"task": "seq2seq", "model": models.tiny_t5}
SETUPS = {
    **{f"loop-{name}": {"precision": name} for name in ("fp32", "tf32", "fp16", "bf16")},
    **{f"trainer-{name}": {"engine": "trainer", "precision": name} for name in ("fp32", "fp16")},
    "loop-lora": {"lora": {"r": 2}, "activation_checkpointing": True},
    "loop-inference": {"mode": "inference"},
    "loop-traced": {"evaluate": True, "measure": STEPS | {"profile": True}, "workers": 1},
}
WITHOUT_SYNCS = {"gpt2": {}, "inference": {"mode": "inference"}, "bert": BERT, "t5": T5}
ONE_RANK = {
    **SETUPS,
    **{f"syncs-{name}": {"plant": "syncs_raise"} | one for name, one in WITHOUT_SYNCS.items()},
    "wall-clock": {"plant": "wall_clock", "measure": {"warmup_steps": 3, "steps": 50}},
    "nvml": {"measure": {"max_time": "15s"}},
    # Last, since the group outlives them.
    "nccl-ddp": {"plant": "group_of_one", "precision": "fp16"},
    "nccl-fsdp": {"plant": "group_of_one", "precision": "fp16", "parallel": "fsdp"},
}
TWO_RANKS = {
    f"{engine}-{parallel}": {"engine": engine, "parallel": parallel, "precision": "fp16"}
    for engine in ("loop", "trainer")
    for parallel in ("ddp", "fsdp")
}


def still_gpt2(folder):
    """Without dropout, and with a vocabulary that has to be padded."""
    return models.tiny_gpt2(folder, vocab_size=1001, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)


def why_not(name, settings, device):
    """Why this machine cannot run an attempt; None if it can."""
    precision = settings.get("precision")
    if device == "cuda":
        old = precision in ("tf32", "bf16") and torch.cuda.get_device_capability()[0] < 8
        return (
            "needs Ampere or later" if old or (precision == "tf32" and torch.version.hip) else None
        )
    trainer_in_fp16 = settings.get("engine") == "trainer" and precision == "fp16"
    return "needs a GPU" if name == "nvml" or precision == "tf32" or trainer_in_fp16 else None


def run_all(root, jobs, ranks, device, cache):
    """Run the attempts in one start of the ranks. Returns a function that gives each result."""
    for name, settings in jobs.items():
        if why_not(name, settings, device):
            continue
        workload = {"device": device, "weights": "random", "seq_len": 32} | settings
        workload["model"] = str(workload.get("model", still_gpt2)(root))
        workload["data"] = {"documents": 256, "eval_documents": 16}
        plant, measure = workload.pop("plant", None), workload.pop("measure", STEPS)
        options = {"ranks": ranks, "workers": workload.pop("workers", 0), "cache": cache}
        write_job(root / name, workload=workload, measure=measure, **options)
        if plant:
            (root / name / "plant.txt").write_text(plant)
    folders = [root / name for name in jobs if (root / name).exists()]
    run_attempts(ranks, "gpu_attempts", folders, one_process=True, fresh=device == "cuda")

    def result(name):
        if reason := why_not(name, jobs[name], device):
            pytest.skip(reason)
        for error in (root / name).glob("error-*"):
            pytest.fail(error.read_text())
        found = result_in(root / name)
        assert (checks(found.invalid), found.observed.device) == (set(), device)
        assert found.observed.dtype == found.asked.workload["precision"]
        return found

    return result


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("one-rank")


@pytest.fixture(scope="module")
def result(root, device, cache):
    return run_all(root, ONE_RANK, 1, device, cache)


@pytest.fixture(scope="module")
def result_of_two(tmp_path_factory, device, cache):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return run_all(tmp_path_factory.mktemp("two-ranks"), TWO_RANKS, 2, device, cache)


@pytest.mark.parametrize("name", SETUPS)
def test_a_setup_runs_as_asked(result, device, name):
    found = result(name)
    assert 0 < found.metrics.forward_s <= found.metrics.step_time_s
    assert device == "cpu" or found.memory["train"].device_peak > 0


@pytest.mark.parametrize("name", ["loop-tf32", "loop-fp16", "loop-bf16", "trainer-fp16"])
def test_a_lower_precision_keeps_the_losses(result, name):
    assert result(name).steps.loss == pytest.approx(result("loop-fp32").steps.loss, rel=0.01)


def test_the_engines_have_the_same_losses(result):
    assert result("loop-fp32").steps.loss == pytest.approx(result("trainer-fp32").steps.loss, 1e-4)


def test_traces_and_evaluation(result):
    found = result("loop-traced")
    assert found.traces and found.operators and found.evaluation["samples"] == 16


@pytest.mark.parametrize("name", WITHOUT_SYNCS)
def test_a_step_makes_no_sync_that_torch_can_detect(result, name):
    assert len(result(f"syncs-{name}").steps.time_s) == STEPS["steps"]


def test_event_times_agree_with_the_wall_clock(result, root):
    window_s = result("wall-clock").metrics.window_s
    assert window_s == pytest.approx(float((root / "wall-clock" / "wall.txt").read_text()), 0.03)


def test_nvml_gives_power_and_utilization(result):
    found = result("nvml")
    if torch.version.hip or "MIG" in found.observed.device_name:
        pytest.skip("needs a whole NVIDIA GPU")
    metrics = found.metrics
    assert metrics.window_s >= 10
    assert metrics.energy_j, f"NVML gave no energy: {found.unknown}"
    assert 10 < metrics.energy_j / metrics.window_s < 2000
    assert 0 < metrics.gpu_utilization <= 1


@pytest.mark.parametrize("name", ["nccl-ddp", "nccl-fsdp"])
def test_a_group_of_one_has_the_losses_of_the_bare_model(result, name):
    found = result(name)
    assert found.steps.loss == pytest.approx(result("loop-fp16").steps.loss, rel=1e-3)
    assert ("ddp-bucket-views" in found.optimizations) == (name == "nccl-ddp")


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_gpus(result_of_two, name):
    found = result_of_two(name)
    assert found.observed.world_size == 2 and found.metrics.allreduce_bytes_per_s > 0
    assert found.steps.loss == pytest.approx(result_of_two("loop-ddp").steps.loss, rel=1e-3)
