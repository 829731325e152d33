"""A step's samples are the inputs that its weights' gradients came from, in any kind of loop."""

import pytest

from support.ranks import checks, errors_in, result_in, run_attempts, write_job
from support.trained_on_scripts import BATCH, EDGES, PAUSE_S, PRODUCT

pytestmark = pytest.mark.slow

STEPS = 8
EXACT = (
    *("direct_backward", "all_forward_then_all_backward", "rollouts", "hardest_examples"),
    *("two_passes_over_each_batch", "packed_in_the_loop", "validation_with_gradients"),
    *("validation_without_a_loader", "attack_in_every_step", "graphs", "unused_compiled_function"),
    "labels_from_another_loader",
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, folders = tmp_path_factory.mktemp("trained"), []
    for name in (*EXACT, "epochs_with_such_validation", "batches_that_go_unseen"):
        measure = {"epochs": 3} if name.startswith("epochs") else {"steps": STEPS}
        folders.append(write_job(root / name, measure=measure | {"warmup_steps": 2}))
    run_attempts(1, "trained_on_scripts", folders)
    return root


@pytest.mark.parametrize("name", EXACT)
def test_samples_are_those_that_were_trained_on(root, name):
    assert not errors_in(root / name)
    result = result_in(root / name)
    metrics, batch = result.metrics, result.observed.global_batch
    assert (result.invalid, batch, metrics.samples) == ([], BATCH, STEPS * BATCH)
    assert metrics.samples_per_s == pytest.approx(batch / metrics.step_time_s)


@pytest.mark.parametrize(
    ("name", "products"),
    [
        ("direct_backward", 2),
        ("all_forward_then_all_backward", 2),
        ("validation_without_a_loader", 2),
        ("unused_compiled_function", 2),
        ("attack_in_every_step", 4),
        ("validation_with_gradients", 5 * 3),
        ("graphs", 2 * (3 * EDGES + 50) / BATCH),
    ],
)
def test_flops_are_those_of_a_mean_training_step(root, name, products):
    result = result_in(root / name)
    assert result.metrics.flops_per_sample == pytest.approx(products * PRODUCT), result.unknown


@pytest.mark.parametrize("name", ["validation_with_gradients", "validation_without_a_loader"])
def test_validation_that_leaves_gradients_on_is_in_no_step(root, name):
    result = result_in(root / name)
    assert result.metrics.window_s < PAUSE_S <= result.left_out_s["validation"]


def test_rollouts_and_attacks_are_part_of_the_steps(root):
    assert result_in(root / "rollouts").metrics.window_s >= 2 * PAUSE_S
    assert result_in(root / "attack_in_every_step").metrics.step_time_s >= PAUSE_S / 10


def test_epochs_are_passes_over_the_training_data_alone(root):
    result = result_in(root / "epochs_with_such_validation")
    assert (result.steps.stopped_by, len(result.steps.time_s)) == ("epochs", 3 * 4 - 2)


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("validation_with_gradients", 4 * BATCH),
        ("rollouts", 80 * 2),
        ("hardest_examples", 3200 // 4),
        ("two_passes_over_each_batch", 160 * 2),
    ],
)
def test_an_epoch_has_the_samples_that_its_steps_train_on(root, name, samples):
    assert result_in(root / name).samples_per_epoch == samples


def test_a_count_that_does_not_fit_the_loaders_is_not_given(root):
    result = result_in(root / "batches_that_go_unseen")
    assert result.metrics.samples_per_s is None and "samples" in checks(result.warnings)
    assert "gave 8" in result.unknown["samples_per_s"]
