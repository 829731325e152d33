"""Scripts that know nothing of hpcbench, measured from outside on two real ranks."""

import json

import pytest

from support.ranks import (
    checks,
    errors_in,
    result_in,
    run_attempts,
    write_job,
)
from support.unchanged_scripts import BATCH, DELAY_S, LENGTH, PAUSE_S, VOCABULARY, WIDTH

pytestmark = pytest.mark.slow

STEPS = 4
PLANTED = pytest.approx(DELAY_S, rel=0.15)
PARAMETERS = 2 * VOCABULARY * WIDTH + VOCABULARY
FLOPS = 3 * 2 * LENGTH * WIDTH * VOCABULARY
# By script: its micro-batches in a step, and the tokens in a sample.
COUNTS = {
    "planted_delays": (1, LENGTH),
    "slow_exchange": (1, LENGTH),
    "accumulation": (3, LENGTH),
    "dict_batches": (1, 5),
    "two_optimizers": (1, LENGTH),
    "gan": (1, None),
    "scaled": (1, LENGTH),
    "scaled_fused": (1, LENGTH),
    "validation_on_one_rank": (1, LENGTH),
    "validation_of_a_copy": (1, LENGTH),
    "teacher": (1, LENGTH),
    "never_back_to_train_mode": (1, LENGTH),
    "two_views": (1, 2 * LENGTH),
    "sequence_first": (1, None),
    "recomputation": (1, LENGTH),
    "fsdp": (1, LENGTH),
    "compiled_in_ddp": (1, LENGTH),
    "compiled_in_place": (1, LENGTH),
    "compiled_function": (1, LENGTH),
    "background_checkpoint": (1, LENGTH),
    "sharded_checkpoint": (1, LENGTH),
    "parts_called_one_by_one": (1, LENGTH),
    "loop_inside_a_module": (1, LENGTH),
    "accelerate": (2, LENGTH),
    "trainer": (2, 6),
    "lightning": (2, LENGTH),
    "lightning_gan": (1, None),
    "encoder_decoder": (1, LENGTH + 2),
    "compiled_optimizer": (1, LENGTH),
    "compiled_whole_step": (1, LENGTH),
    "iterable_dataset": (1, LENGTH),
    "images": (1, None),
    "replayed_batches": (1, 2 * LENGTH),
    "gradients_without_backward": (1, LENGTH),
    "validation_cut_short": (1, 2 * LENGTH),
    "accuracy_on_the_training_set": (1, 2 * LENGTH),
    "gan_generator_first": (1, None),
    "gan_with_a_rare_generator_update": (1, None),
    "sampling_after_the_first_step": (1, LENGTH),
    "moving_average": (2, LENGTH),
}
OTHERS = (
    *("epochs", "short_script", "two_calls_without_loader", "same_data"),
    *("lists_of_one_image", "a_batch_for_each_optimizer"),
)
FAILING = {
    "updates_by_hand": "no training step was seen: 100 backward passes",
    "updates_that_cease": "no training step was seen: 2,048 backward passes",
    "inference": "no training step was seen: the script ended without",
    "epochs_without_loader": "set measure.steps",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("unchanged")
    folders = []
    for name in (*OTHERS, *COUNTS, *FAILING):
        measure = {"epochs": 2} if name.startswith("epochs") else {"steps": STEPS}
        measure["warmup_steps"] = 2
        measure["communication_steps"] = 3 if name in ("slow_exchange", "fsdp", "gan") else 0
        size = 1 if name == "lists_of_one_image" else BATCH
        batch = {"per_device": size, "grad_accum": COUNTS.get(name, [1])[0]}
        folders.append(write_job(root / name, ranks=2, measure=measure, batch=batch))
    run_attempts(2, "unchanged_scripts.attempts", folders)
    return root


@pytest.mark.parametrize("name", COUNTS)
def test_steps_samples_and_tokens_are_counted_exactly(root, name):
    assert not errors_in(root / name)
    result, (micro_batches, tokens) = result_in(root / name), COUNTS[name]
    samples = 2 * STEPS * micro_batches * BATCH
    assert (result.invalid, result.observed.world_size) == ([], 2)
    assert (len(result.steps.time_s), result.steps.stopped_by) == (STEPS, "steps")
    assert (result.metrics.samples, result.metrics.tokens) == (samples, tokens and tokens * samples)
    assert {"model", "step", "sample"} <= set(result.observed.taken_as)


def test_each_planted_delay_is_put_in_its_phase(root):
    metrics = result_in(root / "planted_delays").metrics
    phases = metrics.data_wait_s, metrics.forward_s, metrics.backward_s, metrics.optimizer_s
    assert phases == (PLANTED,) * 4
    assert metrics.step_time_s / 4 == PLANTED
    assert result_in(root / "slow_exchange").metrics.comm_s == PLANTED


@pytest.mark.parametrize("name", ["validation_on_one_rank", "validation_of_a_copy", "lightning"])
def test_validation_is_left_out_and_reported_apart(root, name):
    result = result_in(root / name)
    assert (
        result.metrics.forward_s == PLANTED and result.metrics.step_time_s < DELAY_S + PAUSE_S / 8
    )
    assert result.left_out_s["validation"] == pytest.approx(PAUSE_S, rel=0.3)


@pytest.mark.parametrize("name", ["validation_cut_short", "accuracy_on_the_training_set"])
def test_what_follows_a_validation_pass_is_no_wait_for_data(root, name):
    result = result_in(root / name)
    assert result.metrics.window_s < PAUSE_S <= result.left_out_s["validation"]


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("iterable_dataset", "data_wait_s"),
        ("gan_generator_first", "forward_s"),
        ("gradients_without_backward", "backward_s"),
        ("compiled_optimizer", "optimizer_s"),
    ],
)
def test_work_that_every_step_does_stays_in_it(root, name, part):
    assert getattr(result_in(root / name).metrics, part) == PLANTED


def test_an_average_is_updated_within_the_step_and_validated_outside_it(root):
    result = result_in(root / "moving_average")
    assert DELAY_S <= result.metrics.step_time_s < DELAY_S + PAUSE_S / STEPS
    assert result.left_out_s["validation"] >= PAUSE_S


def test_samples_are_the_datasets_items_where_the_input_misleads(root):
    assert result_in(root / "lists_of_one_image").observed.global_batch == 2
    assert result_in(root / "a_batch_for_each_optimizer").observed.global_batch == 2 * 2 * BATCH


def test_an_epochs_size_is_known_if_the_ranks_share_out_a_dataset(root):
    assert result_in(root / "images").samples_per_epoch == 600
    assert result_in(root / "iterable_dataset").samples_per_epoch is None


def test_flops_are_null_where_one_step_does_not_stand_for_all(root):
    unknown = result_in(root / "gan_with_a_rare_generator_update").unknown
    assert "some steps make passes" in unknown["flops_per_sample"]
    assert "inside a module's call" in result_in(root / "lightning_gan").unknown["flops_per_sample"]


def test_a_teacher_is_part_of_the_step(root):
    result = result_in(root / "teacher")
    assert (result.metrics.forward_s, result.parameters) == (PLANTED, PARAMETERS)
    assert result.metrics.flops_per_sample == FLOPS * 4 / 3


def test_trainers_evaluation_is_left_out(root):
    result = result_in(root / "trainer")
    assert result.metrics.window_s < PAUSE_S <= result.left_out_s["validation"]
    assert result.metrics.flops_per_sample == 3 * 8 * (2 * 12 * 8**2 + 4 * 8 * 8 + 2 * 8 * 32)


def test_a_checkpoint_is_reported_with_its_size_and_time(root):
    folder = root / "validation_on_one_rank"
    checkpoint = result_in(folder).checkpoint
    assert (checkpoint.bytes, checkpoint.files) == ((folder / "last.pt").stat().st_size, 1)
    assert checkpoint.save_s == pytest.approx(PAUSE_S, rel=0.15)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("accelerate", "state/*"),
        ("trainer", "out/checkpoint-3/*"),
        ("lightning", "*/*.ckpt"),
        ("sharded_checkpoint", "shards/*"),
    ],
)
def test_a_librarys_checkpoint_is_seen_whole(root, name, pattern):
    checkpoint, files = result_in(root / name).checkpoint, list((root / name).glob(pattern))
    assert checkpoint.files == len(files)
    assert checkpoint.bytes == pytest.approx(sum(path.stat().st_size for path in files), rel=0.01)


def test_the_stop_waits_for_a_checkpoint_that_another_thread_writes(root):
    assert json.loads((root / "background_checkpoint/read-back.json").read_text()) == {"slow": 0}


@pytest.mark.parametrize("name", ["scaled", "scaled_fused"])
def test_a_step_that_the_scaler_skips_is_still_a_step(root, name):
    result = result_in(root / name)
    (warning,) = [found for found in result.warnings if found.check == "skipped-steps"]
    assert f"1 of {STEPS}" in warning.message and result.observed.dtype == "fp16"


@pytest.mark.parametrize(
    "name",
    [
        "accumulation",
        "recomputation",
        "fsdp",
        "compiled_in_ddp",
        "accelerate",
        "lightning",
        "parts_called_one_by_one",
        "gradients_without_backward",
        "sampling_after_the_first_step",
        "moving_average",
    ],
)
def test_parameters_and_flops_are_those_of_the_whole_model(root, name):
    result = result_in(root / name)
    assert (result.parameters, result.metrics.flops_per_sample) == (PARAMETERS, FLOPS)


@pytest.mark.parametrize("name", ["compiled_in_ddp", "compiled_in_place", "compiled_function"])
def test_a_compiled_model_keeps_its_one_graph(root, name):
    assert [(root / name / f"graphs-{rank}").read_text() for rank in (0, 1)] == ["1", "1"]
    assert result_in(root / name).observed.dtype == "fp32"


def test_it_says_what_it_measured(root):
    result = result_in(root / "gan")
    assert result.parameters == 3 * WIDTH + WIDTH + 1
    assert result_in(root / "gan_generator_first").parameters == result.parameters
    assert "DataLoader" in result.observed.taken_as["sample"]
    taken = result_in(root / "two_optimizers").observed.taken_as
    assert taken["model"] == "Language in DistributedDataParallel"
    assert "AdamW and SGD" in taken["step"] and f"[{BATCH}, {LENGTH}]" in taken["sample"]


def test_what_cannot_be_known_is_null_with_the_line_to_add(root):
    result = result_in(root / "two_calls_without_loader")
    assert result.metrics.step_time_s > 0
    assert (result.metrics.samples_per_s, result.metrics.data_wait_share) == (None, None)
    assert "5 samples or 10" in result.unknown["samples_per_s"]
    assert "timed(batches)" in result.unknown["data_wait_share"]
    assert "step(samples" in result_in(root / "gan").unknown["tokens_per_s"]
    assert result_in(root / "parts_called_one_by_one").metrics.data_wait_share is None
    assert (
        "outside an nn.Module"
        in result_in(root / "loop_inside_a_module").unknown["flops_per_sample"]
    )
    assert result_in(root / "compiled_function").metrics.flops_per_sample is None


def test_epochs_are_passes_over_the_loader_with_their_short_batches(root):
    result = result_in(root / "epochs")
    assert (result.steps.stopped_by, len(result.steps.time_s)) == ("epochs", 6)
    assert result.metrics.samples == 2 * (4 * BATCH + 2)


def test_a_script_that_ends_early_still_gives_a_result(root):
    result = result_in(root / "short_script")
    assert (len(result.steps.time_s), checks(result.warnings)) == (2, {"short"})


def test_the_self_checks_apply(root):
    assert checks(result_in(root / "same_data").invalid) == {"data"}


@pytest.mark.parametrize("name", FAILING)
def test_a_script_that_cannot_be_measured_fails_and_says_why(root, name):
    assert FAILING[name] in errors_in(root / name)


def test_on_the_simulated_gpu_the_host_never_waits_for_the_hooks(tmp_path):
    workload, measure = {"device": "cuda", "precision": "fp16"}, {"warmup_steps": 2, "steps": 8}
    write_job(tmp_path, ranks=2, workload=workload, measure=measure, batch={"per_device": BATCH})
    run_attempts(2, "simulated_script", [tmp_path])
    result, seen = result_in(tmp_path), json.loads((tmp_path / "gpu-1.json").read_text())
    metrics = result.metrics
    assert (result.invalid, seen["faults"], seen["syncs"]) == ([], {}, {})
    assert (result.observed.device, result.observed.dtype) == ("cuda", "fp16")
    assert (metrics.samples, metrics.tokens) == (2 * 8 * BATCH, 2 * 8 * BATCH * 5)
    assert metrics.step_time_s == pytest.approx(seen["step_s"], rel=0.02)
    assert (metrics.data_wait_s, result.straggler.rank) == (PLANTED, 1)
    assert metrics.flops_per_sample == FLOPS and metrics.mfu > 0
    assert result.memory["train"].device_peak > 0
