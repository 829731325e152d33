"""Communication, waits and checkpoints under DDP, FSDP and HSDP, on two real ranks."""

import json

import pytest

from support.ranks import (
    checks,
    result_in,
    run_attempts,
    write_job,
)
from support.wrapped_scripts import DELAY_S, WEIGHT_BYTES

pytestmark = pytest.mark.slow

WITH_CHECKPOINT = ["buckets", "fsdp", "hsdp", "fsdp_1"]
SCRIPTS = [
    *WITH_CHECKPOINT,
    "averages_again",
    "one_slow_loader",
    "slow_rank_that_logs",
    "slow_ranks_in_turn",
    "second_model",
    "many_collectives",
    "fails_after_the_window",
    "validates_on_rank_0",
    "two_models",
    "static_graph",
    "unused_weights",
    "trainer_with_one_slow_loader",
    "partly_frozen_fsdp_1",
    "trainer_that_splits_batches",
    "trainer_with_its_own_batches",
    "trainer_that_starts_again",
    "compiled_trainer",
]
WARNINGS = {"fails_after_the_window": {"late-error"}}
PLANTED = pytest.approx(DELAY_S, rel=0.15)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrapped")
    (root / "scratch").mkdir()
    for name in SCRIPTS:
        measure = {"warmup_steps": 2, "steps": 4, "communication_steps": 3}
        measure["communication_steps"] += name == "slow_ranks_in_turn"
        measure["checkpoint"] = name in WITH_CHECKPOINT and str(root / "scratch")
        write_job(root / name, ranks=2, measure=measure, batch={"per_device": 2})
    run_attempts(2, "wrapped_scripts", [root / name for name in SCRIPTS])
    return root


def seen(folder, rank=0):
    return json.loads((folder / f"seen-{rank}.json").read_text())


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_is_valid_and_has_the_batch_of_its_spec(root, name):
    result = result_in(root / name)
    assert (result.invalid, checks(result.warnings)) == ([], WARNINGS.get(name, set()))
    assert result.observed.global_batch == 4


def test_the_exchange_of_a_second_model_counts_too(root):
    assert result_in(root / "second_model").metrics.comm_s == PLANTED


def test_ranks_that_are_slow_in_turn_are_not_communication(root):
    result = result_in(root / "slow_ranks_in_turn")
    assert result.metrics.step_time_s >= DELAY_S and result.metrics.comm_share < 0.25
    assert all(rank.comm_wait_s > DELAY_S / 4 for rank in result.observed.ranks)
    assert result.straggler is None and result.metrics.comm_share_error is not None


def test_a_scripts_own_collectives_are_counted(root):
    names = ["buckets", "fsdp", "hsdp", "many_collectives"]
    assert [result_in(root / name).observed.other_collectives for name in names] == [0, 0, 0, 20]


def test_an_error_after_the_window_costs_only_what_follows_it(root):
    result = result_in(root / "fails_after_the_window")
    assert (result.metrics.samples, result.metrics.comm_share) == (16, None)
    assert "rank 1 failed" in result.warnings[-1].message
    assert "AssertionError: the replicas differ" in result.warnings[-1].message
    assert seen(root / "fails_after_the_window", 1) == {"raised": True, "recorded": True}


def test_the_parameters_are_those_of_the_whole_model_under_fsdp_1(root):
    whole, frozen = (result_in(root / name) for name in ("fsdp_1", "partly_frozen_fsdp_1"))
    assert whole.parameters == frozen.parameters == WEIGHT_BYTES / 4
    assert frozen.metrics.gradient_bytes == 4 * frozen.trainable_parameters == WEIGHT_BYTES / 2


def test_gradients_that_are_averaged_twice_are_counted_twice(root):
    (exchange,) = result_in(root / "averages_again").exchanges
    assert (exchange.calls, exchange.bytes) == (3, 2 * WEIGHT_BYTES)


@pytest.mark.parametrize("name", ["one_slow_loader", "trainer_with_one_slow_loader"])
def test_one_slow_loader_is_a_wait_for_data_on_that_rank(root, name):
    result = result_in(root / name)
    assert result.metrics.data_wait_s == PLANTED
    assert result.observed.ranks[0].data_wait_s < DELAY_S / 4
    assert result.metrics.backward_s < DELAY_S / 2 and result.metrics.comm_s < DELAY_S / 2
    assert (result.straggler.rank, result.straggler.delay_s) == (1, PLANTED)


def test_a_collective_for_logging_does_not_hide_a_slow_rank(root):
    straggler = result_in(root / "slow_rank_that_logs").straggler
    assert (straggler.rank, straggler.delay_s) == (1, PLANTED)


def test_a_pause_on_one_rank_is_in_no_step_of_any(root):
    result = result_in(root / "validates_on_rank_0")
    assert result.left_out_s == {"validation": pytest.approx(10 * DELAY_S, rel=0.15)}
    assert result.metrics.window_s < 5 * DELAY_S


def test_a_delay_in_the_collectives_of_fsdp_is_communication(root):
    assert result_in(root / "fsdp").metrics.comm_s == pytest.approx(2 * DELAY_S, rel=0.25)


@pytest.mark.parametrize(
    ("name", "parallel", "expected"),
    [
        ("buckets", "ddp", {"all-reduce": (1, 1)}),
        ("static_graph", "ddp", {"all-reduce": (1, 1)}),
        (
            "unused_weights",
            "ddp",
            {"all-reduce": (2, 1 + 12 / WEIGHT_BYTES)},
        ),  # and which were used
        ("two_models", "ddp", {"all-reduce": (2, 1)}),
        ("fsdp", "fsdp", {"all-gather": (4, 2), "reduce-scatter": (2, 1)}),
        ("fsdp_1", "fsdp", {"all-gather": (2, 2), "reduce-scatter": (1, 1)}),
        ("hsdp", "hsdp", {"all-reduce": (2, 1)}),
    ],
)
def test_the_exchanges_of_a_step_are_counted_and_timed(root, name, parallel, expected):
    result = result_in(root / name)
    metrics = result.metrics
    assert {x.name: (x.calls, x.bytes / WEIGHT_BYTES) for x in result.exchanges} == expected
    assert (result.observed.parallel, metrics.gradient_bytes) == (parallel, WEIGHT_BYTES)
    assert metrics.exchange_alone_s == pytest.approx(sum(x.alone_s for x in result.exchanges))
    assert metrics.comm_share is not None
    assert 0 <= metrics.overlap_share <= 1 and all(x.time_s > 0 for x in result.exchanges)
    assert metrics.node_allreduce_latency_s == metrics.allreduce_latency_s > 0


def test_fsdp_gives_a_script_the_real_weights_in_every_step(root):
    assert seen(root / "fsdp_1")["halves_differ"] == [True] * 10


@pytest.mark.parametrize(("name", "files"), list(zip(WITH_CHECKPOINT, [1, 2, 1, 2], strict=True)))
def test_a_checkpoint_holds_the_weights_and_two_moments_once(root, name, files):
    checkpoint = result_in(root / name).checkpoint
    assert (checkpoint.source, checkpoint.files) == ("measured", files)
    assert checkpoint.bytes == pytest.approx(3 * WEIGHT_BYTES, rel=0.08)
    assert checkpoint.save_s > 0 and checkpoint.load_s > 0
    assert checkpoint.folder == str(root / "scratch") and not list((root / "scratch").iterdir())


def test_the_callback_breaks_no_graph(root):
    breaks = seen(root / "compiled_trainer")["breaks"]
    assert [reason for reason in breaks if "BenchmarkCallback" in reason] == []
    result = result_in(root / "compiled_trainer")
    assert result.observed.dtype == "fp32" and result.metrics.comm_share is not None


def test_the_checkpoints_of_a_trainer_are_reported(root):
    folder = root / "trainer_with_one_slow_loader"
    result, files = result_in(folder), list((folder / "out/checkpoint-8").iterdir())
    assert (result.checkpoint.source, result.checkpoint.count) == ("script", 2)
    assert result.checkpoint.files == len(files)
    assert result.checkpoint.bytes == pytest.approx(sum(f.stat().st_size for f in files), rel=0.01)
    assert result.left_out_s["checkpoint"] > 0
