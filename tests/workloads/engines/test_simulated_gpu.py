"""The engines' CUDA path on two ranks of the simulated device. Its times are virtual."""

import itertools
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

DELAY_S = 0.2
ENGINES = ["loop", "trainer"]
SETUPS = {
    f"{engine}-{parallel}-{precision}": {
        "engine": engine,
        "parallel": parallel,
        "precision": precision,
    }
    for engine, parallel, precision in itertools.product(
        ENGINES, ["ddp", "fsdp"], ["fp32", "tf32", "fp16", "bf16"]
    )
}
OTHER_LOOPS = {
    "loop-bert": {"task": "classification", "model": models.tiny_bert},
    "loop-t5": {"task": "seq2seq", "model": models.tiny_t5, "config": {"num_layers": 1}},
    "loop-padded": {"lora": {"r": 2}, "data": {"layout": "dynamic"}, "evaluate": True},
    "loop-inference": {"mode": "inference"},
}
DELAYS = ["slow_loader_of_rank_1", "slow_gpu_of_rank_1", "slow_exchange"]
BUGS = ["no_record_stream", "no_wait_stream", "event_read_early", "tensor_left_on_host"]
PLANTS = [
    *itertools.product(ENGINES, DELAYS),
    *itertools.product(["loop"], [*BUGS, "loss_read_in_step", "shared_gpu", "mixed_devices"]),
    ("loop", "no_cupti"),
]


def small_gpt2(folder):
    # The vocabulary is one that has to be padded.
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return models.tiny_gpt2(folder, n_layer=1, vocab_size=67, **still)


@pytest.fixture(scope="module")
def attempts(tmp_path_factory, cache):
    root = tmp_path_factory.mktemp("simulated")
    table = models.table_file(root / "data.csv", text=models.sentences(100), label=[0, 1] * 50)
    jobs = SETUPS | OTHER_LOOPS
    jobs |= {f"{engine}-{plant}": {"engine": engine, "plant": plant} for engine, plant in PLANTS}
    tf32 = {"plant": "tf32_by_default", "precision": "fp32", "compile": True}
    jobs |= {f"{engine}-tf32_by_default": tf32 | {"engine": engine} for engine in ENGINES}
    for name, settings in jobs.items():
        workload = {"device": "cuda", "weights": "random", "seq_len": 16} | settings
        plant, make = workload.pop("plant", None), workload.pop("model", small_gpt2)
        data = {"source": str(table)} | workload.get("data", {})
        write_job(
            root / name,
            ranks=2,
            cache=cache,
            workload=workload | {"model": str(make(root)), "data": data},
            batch={"per_device": 2, "grad_accum": 2 if name.endswith("fp16") else 1},
            measure={"warmup_steps": 1, "steps": 4},
        )
        if plant:
            (root / name / "plant.txt").write_text(plant)
    run_attempts(2, "simulated_attempts", [root / name for name in jobs], timeout=1200)
    return root


@pytest.fixture
def attempt(attempts):
    def read(name):
        """The result, and each rank's faults and syncs."""
        for error in (attempts / name).glob("error-*"):
            pytest.fail(error.read_text())
        ranks = [json.loads((attempts / name / f"gpu-{rank}.json").read_text()) for rank in (0, 1)]
        faults, syncs = (ranks[0][key] | ranks[1][key] for key in ("faults", "syncs"))
        return result_in(attempts / name), faults, syncs

    return read


@pytest.mark.parametrize("name", [*SETUPS, *OTHER_LOOPS])
def test_the_cuda_path_runs_as_asked_without_a_fault(attempt, name):
    result, faults, _ = attempt(name)
    assert (checks(result.invalid), faults) == (set(), {})
    assert result.observed.device == "cuda"
    assert result.observed.dtype == result.asked.workload["precision"]
    assert 0 < result.metrics.forward_s < result.metrics.step_time_s
    assert result.memory["train"].device_peak > 0
    assert "comm_share" not in result.unknown


@pytest.mark.parametrize("name", [name for name in SETUPS | OTHER_LOOPS if "loop" in name])
def test_a_step_of_the_loop_never_makes_the_host_wait(attempt, name):
    assert attempt(name)[2] == {}


@pytest.mark.parametrize("name", [name for name in SETUPS if "trainer" in name])
def test_trainer_has_only_its_own_syncs(attempt, name):
    libraries = ("transformers/", "accelerate/", "utils/operations.py")
    syncs = attempt(name)[2]
    assert syncs and [s for s in syncs if not s.partition(" at ")[2].startswith(libraries)] == []


@pytest.mark.parametrize("name", SETUPS)
def test_every_setup_has_the_same_losses(attempt, name):
    precision = SETUPS[name]["precision"]
    expected = attempt(f"loop-ddp-{precision}")[0].steps.loss
    tolerance = 1e-5 if precision.endswith("32") else 1e-3
    assert attempt(name)[0].steps.loss == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("engine", ENGINES)
def test_fp32_stays_fp32_where_compile_or_a_container_would_allow_tf32(attempt, engine):
    result = attempt(f"{engine}-tf32_by_default")[0]
    assert (checks(result.invalid), result.observed.dtype) == (set(), "fp32")


@pytest.mark.parametrize("engine", ENGINES)
def test_one_ranks_slow_loader_shows_as_a_wait_for_data(attempt, engine):
    result = attempt(f"{engine}-slow_loader_of_rank_1")[0]
    assert result.metrics.data_wait_s == pytest.approx(DELAY_S, rel=0.25)
    assert result.metrics.comm_s < DELAY_S / 10
    waits = [rank.data_wait_s for rank in result.observed.ranks]
    assert waits[0] < DELAY_S / 10 < waits[1]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_slow_gpu_shows_as_a_straggler(attempt, engine):
    result = attempt(f"{engine}-slow_gpu_of_rank_1")[0]
    assert result.straggler.rank == 1
    assert result.metrics.data_wait_share < 0.05 and result.metrics.comm_share < 0.1


@pytest.mark.parametrize("engine", ENGINES)
def test_a_slow_exchange_shows_as_communication(attempt, engine):
    result = attempt(f"{engine}-slow_exchange")[0]
    assert result.metrics.comm_s > 0.9 * DELAY_S and result.metrics.data_wait_share < 0.05
    assert result.straggler is None


def test_without_the_profilers_kernels_communication_is_null_with_the_reason(attempt):
    result = attempt("loop-no_cupti")[0]
    assert result.metrics.samples_per_s > 0 and result.metrics.comm_s is None
    assert "CUPTI" in result.unknown["comm_share"]


@pytest.mark.parametrize(
    ("plant", "fault"),
    [("no_record_stream", "without record_stream"), ("no_wait_stream", "without waiting for it")],
)
def test_a_planted_race_is_caught(attempt, plant, fault):
    assert any(fault in found for found in attempt(f"loop-{plant}")[1])


@pytest.mark.parametrize(
    ("plant", "error"),
    [("event_read_early", "must be completed"), ("tensor_left_on_host", "on the same device")],
)
def test_a_planted_error_is_raised(attempts, plant, error):
    assert error in (attempts / f"loop-{plant}" / "error-0.txt").read_text()


def test_a_planted_sync_is_counted_at_its_line(attempt):
    [(place, count)] = attempt("loop-loss_read_in_step")[2].items()
    assert ("simulated_attempts.py" in place, count) == (True, 2)


def test_two_ranks_on_one_gpu_are_invalid(attempt):
    assert checks(attempt("loop-shared_gpu")[0].invalid) == {"shared-gpu"}


def test_different_gpus_get_a_warning(attempt):
    assert "mixed-devices" in checks(attempt("loop-mixed_devices")[0].warnings)
