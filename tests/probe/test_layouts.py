"""One model under tensor, pipeline and context parallelism, on four real ranks."""

import pytest

from support.ranks import checks, errors_in, result_in, run_attempts, write_job
from support.split_scripts import BATCH, FLOPS, ITEMS, LENGTH, PARAMETERS

pytestmark = pytest.mark.slow

STEPS = 3
LAYOUTS = {
    "data_parallel": {"dp_replicate": 4},
    "hybrid_sharded": {"dp_replicate": 2, "dp_shard": 2},
    "tensor_parallel": {"tp": 4},
    "slices_from_one_seed": {"tp": 4},
    "fsdp_and_tp": {"dp_shard": 2, "tp": 2},
    "context_parallel": {"dp_shard": 2, "cp": 2},
    "pipeline": {"pp": 4},
    "pipeline_and_fsdp": {"dp_shard": 2, "pp": 2},
    "interleaved_pipeline_and_tp": {"tp": 2, "pp": 2},
    "zero_bubble_pipeline": {"tp": 2, "pp": 2},
    "tp_by_hand": {"dp_replicate": 2, "tp": 2},
    "megatron_groups": {"dp_replicate": 2, "tp": 2},
    "pipeline_by_hand": {"dp_replicate": 2, "pp": 2},
    "stated": {"dp_replicate": 2, "tp": None, "pp": None, "cp": None},
}
INVALID = {
    "replicas_with_the_same_data": {"data"},
    "tensor_parallel_on_different_data": {"data"},
    "no_gradient_sync": {"data", "weights"},
    "stated_wrongly": {"layout"},
}
STATED = {"ranks_per_replica": 2, "flops_per_sample": FLOPS}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, measure = tmp_path_factory.mktemp("layouts"), {"steps": STEPS, "warmup_steps": 2}
    folders = [
        write_job(
            root / name,
            ranks=4,
            workload=STATED if name.startswith("stated") else {},
            measure=measure | {"communication_steps": 2},
            batch={"per_device": BATCH},
        )
        for name in (*LAYOUTS, *INVALID, "sequence_parallel")
    ]
    run_attempts(4, "split_scripts", folders)
    return root


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_is_seen_and_each_sample_counts_once(root, name):
    assert not errors_in(root / name)
    result = result_in(root / name)
    layout = dict.fromkeys(("dp_replicate", "dp_shard", "tp", "pp", "cp"), 1) | LAYOUTS[name]
    replicas, observed = layout["dp_replicate"] * layout["dp_shard"], result.observed
    assert (result.invalid, observed.layout, observed.replicas) == ([], layout, replicas)
    assert observed.global_batch == replicas * BATCH
    samples = STEPS * replicas * BATCH
    assert (result.metrics.samples, result.metrics.tokens) == (samples, samples * LENGTH)
    assert "batch" not in checks(result.warnings)


@pytest.mark.parametrize("name", LAYOUTS)
def test_parameters_and_flops_are_those_of_the_whole_model(root, name):
    result = result_in(root / name)
    assert (result.parameters, result.trainable_parameters) == (PARAMETERS, PARAMETERS)
    assert result.metrics.flops_per_sample == pytest.approx(FLOPS), result.unknown


@pytest.mark.parametrize("name", ["tensor_parallel", "fsdp_and_tp", "pipeline_by_hand"])
def test_an_epoch_is_shared_among_the_replicas(root, name):
    assert result_in(root / name).samples_per_epoch == ITEMS


@pytest.mark.parametrize("name", ["fsdp_and_tp", "tp_by_hand", "context_parallel"])
def test_the_collectives_of_every_axis_are_communication(root, name):
    result = result_in(root / name)
    assert result.metrics.comm_share > 0 and result.observed.other_collectives > 0


def test_ranks_whose_inputs_are_gathered_each_bring_samples(root):
    result = result_in(root / "sequence_parallel")
    assert (result.invalid, result.observed.global_batch) == ([], 4 * BATCH)
    assert result.observed.layout["tp"] == 4


@pytest.mark.parametrize("name", INVALID)
def test_ranks_that_do_not_make_one_job_are_still_caught(root, name):
    assert checks(result_in(root / name).invalid) == INVALID[name]
