"""DeepSpeed's ZeRO and its pipeline, on two real ranks."""

from importlib.util import find_spec

import pytest

from support.ranks import errors_in, result_in, run_attempts, write_job
from support.split_scripts import BATCH, FLOPS, LENGTH, PARAMETERS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed"),
]

STEPS, MICRO_BATCHES = 4, 3
LAYOUTS = {"zero_2": {"dp_replicate": 2}, "zero_3": {"dp_shard": 2}, "pipeline": {"pp": 2}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, measure = tmp_path_factory.mktemp("deepspeed"), {"steps": STEPS, "warmup_steps": 2}
    folders = [write_job(root / name, ranks=2, measure=measure) for name in LAYOUTS]
    run_attempts(2, "deepspeed_scripts", folders)
    return root


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_and_all_counts_are_exact(root, name):
    assert not errors_in(root / name)
    result = result_in(root / name)
    layout = dict.fromkeys(("dp_replicate", "dp_shard", "tp", "pp", "cp"), 1) | LAYOUTS[name]
    assert (result.invalid, result.observed.layout) == ([], layout)
    samples = STEPS * MICRO_BATCHES * BATCH * layout["dp_replicate"] * layout["dp_shard"]
    assert (result.metrics.samples, result.metrics.tokens) == (samples, samples * LENGTH)
    assert result.parameters == PARAMETERS
    assert result.metrics.flops_per_sample == pytest.approx(FLOPS), result.unknown
