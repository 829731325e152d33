"""On the simulated device, each way to use a GPU gives the device's own step time."""

import json

import pytest

from support.ranks import result_in, run_attempts, write_job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("style", ["second_stream"])
def test_a_step_takes_what_it_takes_on_the_device(tmp_path, style):
    folder = write_job(
        tmp_path / style,
        workload={"device": "cuda", "precision": "fp32"},
        measure={"warmup_steps": 4, "steps": 10},
        batch={"per_device": 8},
    )
    run_attempts(1, "simulated_styles", [folder])
    result, seen = result_in(folder), json.loads((folder / "seen.json").read_text())
    assert (result.invalid, seen["faults"], result.metrics.samples) == ([], {}, 10 * 8)
    assert result.metrics.step_time_s == pytest.approx(seen["step_s"], rel=0.02)
